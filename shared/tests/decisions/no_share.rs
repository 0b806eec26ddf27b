//! Pods that ask for no GPU.

use serde_json::{Value, json};
use vramshare_shared::{
    Settings,
    admission::{Proposal, admit_without_share, deny_if_sharing, keep_decision},
};

use crate::site::{Site, annotated, manifest};

fn settings() -> Settings {
    Site::new(&[]).with_every_spelling().settings
}

fn admitted(mut object: Value) -> Value {
    admit_without_share(&mut object, &settings());
    object
}

fn hidden() -> Value {
    json!([{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}, {"name": "VRAMSHARE_NO_GPU", "value": "true"}])
}

fn with_devices(value: &str) -> Value {
    let mut object = manifest(&[json!({})], json!({}));
    object["spec"]["containers"][0]["env"] = json!([{"name": "NVIDIA_VISIBLE_DEVICES", "value": value}]);
    object
}

#[test]
fn a_zero_or_a_refinement_is_no_request_anywhere() {
    let site = Site::new(&[("a", &[16])]).with_every_spelling();
    let limits = [
        json!({"vramshare.io/gpu-mem": "0"}),
        json!({"aliyun.com/gpu-mem": "0", "aliyun.com/gpu-count": "0"}),
        json!({"nvidia.com/gpu": "0"}),
        json!({"nvidia.com/gpu": "0", "nvidia.com/gpumem": "0", "nvidia.com/gpucores": "0"}),
        json!({"nvidia.com/gpu": "0", "nvidia.com/gpumem": "4096"}),
    ];
    let inherited = [
        json!({}),
        annotated(
            json!({"vramshare.io/models": "t4", "vramshare.io/compute": "0.5", "vramshare.io/group": "g"}),
        ),
        annotated(json!({"vramshare.io/fraction": "0", "vramshare.io/cards": "2"})),
        annotated(json!({"vramshare.io/cards": "0", "gpu-fraction": "0.0", "gpu-memory": "0"})),
        annotated(
            json!({"nvidia.com/container.c0.gpu-memory.request": "0", "gpu-fraction-num-devices": "2"}),
        ),
        json!({"metadata": {"labels": {"sharedgpu/gpu_model": "T4", "sharedgpu/gpu_request": "0", "aliyun.com/gpu-count": "0"}}}),
    ];
    for (limits, patch) in limits.iter().flat_map(|limits| inherited.iter().map(move |patch| (limits, patch)))
    {
        let object = manifest(std::slice::from_ref(limits), patch.clone());
        let proposal = Proposal::read(object.clone(), "ns", &site.settings).unwrap();
        assert_eq!(proposal.asked(), Ok(None), "{object}");
        assert_eq!(deny_if_sharing(object.clone(), "ns", &site.settings), None, "{object}");
        let container = &admitted(object)["spec"]["containers"][0];
        assert_eq!(container["env"], hidden());
        assert!(
            container["resources"]["limits"].as_object().unwrap().values().all(|it| it == "0"),
            "{container}"
        );
    }

    let cards_of_nothing = manifest(&limits[..1], annotated(json!({"vramshare.io/cards": "2"})));
    let warnings = Proposal::read(cards_of_nothing, "ns", &site.settings)
        .unwrap()
        .warnings(&site.cluster, &site.settings);
    assert!(
        warnings.unwrap()[0]
            .starts_with("the annotation vramshare.io/cards is ignored, as the pod asks for no GPU")
    );
}

#[test]
fn every_container_is_told_to_see_no_card_and_one_that_asked_for_them_is_warned() {
    let mut object = with_devices("all");
    object["spec"]["initContainers"] = json!([{"name": "init"}]);
    let warnings = admit_without_share(&mut object, &settings());
    assert_eq!(
        warnings,
        ["container \"c0\": its NVIDIA_VISIBLE_DEVICES is dropped, as the pod asks for no GPU"]
    );
    assert_eq!(["containers", "initContainers"].map(|list| &object["spec"][list][0]["env"]), [&hidden(); 2]);
    assert_eq!(admitted(object.clone()), object, "a second review changes nothing");
    assert_eq!(admitted(with_devices("none")), with_devices("none"));
}

#[test]
fn a_privileged_init_container_shows_the_other_containers_no_card() {
    let init = json!([{"name": "network", "securityContext": {"privileged": true}}]);
    let mut object = manifest(&[json!({})], json!({"spec": {"initContainers": init}}));
    admit_without_share(&mut object, &Settings::default());
    assert_eq!(
        (&object["spec"]["containers"][0]["env"], &object["spec"]["initContainers"]),
        (&hidden(), &init)
    );
}

#[test]
fn privileged_pods_and_those_that_another_plugin_may_serve_are_left_alone() {
    let mut privileged = manifest(&[json!({}), json!({})], json!({}));
    privileged["spec"]["containers"][1]["securityContext"] = json!({"privileged": true});
    for object in [
        privileged,
        manifest(&[json!({}), json!({"nvidia.com/gpu": "1"})], json!({})),
        manifest(&[json!({"example.com/a100": "1"})], json!({})),
        manifest(&[json!({})], json!({"spec": {"resourceClaims": [{"name": "gpu"}]}})),
        manifest(&[json!({})], annotated(json!({"gpu-fraction": "0.5"}))),
    ] {
        let mut after = object.clone();
        admit_without_share(&mut after, &Settings::default());
        assert_eq!(after, object);
    }
}

#[test]
fn a_pod_that_is_given_a_device_or_a_share_afterwards_sees_it() {
    let given = |resource: &str, amount: &str| {
        let mut object = admitted(manifest(&[json!({})], json!({})));
        object["spec"]["containers"][0]["resources"]["limits"][resource] = amount.into();
        object
    };
    assert_eq!(admitted(given("example.com/gpu", "1"))["spec"]["containers"][0]["env"], json!([]));
    let shared = Site::new(&[("a", &[16])]).admit(given("vramshare.io/gpu-mem", "1Gi")).unwrap();
    assert!(shared.warnings.is_empty() && !shared.object.to_string().contains("void"));
}

#[test]
fn the_same_file_can_be_applied_again_and_a_debugger_sees_no_card() {
    let mut file = with_devices("all");
    file["spec"]["containers"][0]["resources"] = manifest(
        &[json!({"nvidia.com/gpu": "0", "nvidia.com/gpumem": "4096"})],
        json!({}),
    )["spec"]["containers"][0]["resources"]
        .take();
    let stored = admitted(file.clone());
    assert_eq!(keep_decision(file, stored.clone(), &settings()), Some(stored.clone()));

    let mut debugged = stored.clone();
    debugged["spec"]["ephemeralContainers"] = json!([{"name": "debugger"}]);
    let kept = keep_decision(debugged, stored, &settings()).unwrap();
    assert_eq!(kept["spec"]["ephemeralContainers"][0]["env"], json!([hidden()[0]]));
}
