//! Quotas, LimitRanges and the cap on one pod's share.

use std::sync::Arc;

use k8s_openapi::api::core::v1::LimitRange;
use serde_json::{Value, from_value, json};
use vramshare_shared::{
    admission::{Decision, Proposal, decide},
    api::{Group, Request},
    cluster::{GPU_QUOTA, PodFacts},
};

use crate::{
    site::{Site, annotated, manifest},
    support::{at, gib, node, pod},
};

const GPU: &str = "nvidia.com/gpu";
const OURS: &str = "vramshare.io/gpu-mem";

fn sized(size: &str, patch: Value) -> Value {
    manifest(&[json!({OURS: size})], patch)
}

fn with_range(item: Value) -> Site {
    let mut site = Site::new(&[("a", &[16; 4])]).with_every_spelling();
    let range: LimitRange =
        from_value(json!({"metadata": {"namespace": "ns", "name": "r"}, "spec": {"limits": [item]}}))
            .expect("it is a LimitRange");
    site.cluster.apply(&range);
    site
}

/// What applying a workload of this spec would warn of.
fn at_apply(site: &Site, template: Value, spec: Value) -> String {
    let mut proposal = Proposal::read(template, "ns", &site.settings).expect("it is a pod");
    proposal.vet(&site.cluster, &site.settings);
    proposal.vet_workload(&site.cluster, &json!({"spec": spec}), &site.settings);
    proposal.warnings(&site.cluster, &site.settings).expect("it is admitted").join("; ")
}

#[test]
fn a_waiting_fraction_is_charged_for_the_cards_that_it_can_get() {
    let mut site = Site::new(&[("a", &[16]), ("b", &[40])]);
    site.join("a");
    site.run("full", "a0", gib(16), json!({}));
    site.run("also", "b0", gib(40), json!({}));
    let charges = [json!({"pool": "t4"}), json!({})].map(|selector| {
        let mut half = manifest(&[json!({})], annotated(json!({"vramshare.io/fraction": "0.5"})));
        half["spec"]["nodeSelector"] = selector;
        site.admit(half).unwrap().object["spec"]["containers"][0]["resources"]["limits"][OURS].clone()
    });
    assert_eq!(charges, ["8Gi", "20Gi"]);

    site.cluster
        .apply_node(&node("b", json!({"spec": {"taints": [{"key": "large", "effect": "NoSchedule"}]}})));
    let half =
        site.admit(manifest(&[json!({})], annotated(json!({"vramshare.io/fraction": "0.5"})))).unwrap();
    assert_eq!(half.object["spec"]["containers"][0]["resources"]["limits"][OURS], "8Gi");
}

#[test]
fn nothing_is_booked_for_a_create_that_a_quota_will_refuse() {
    for hard in [json!({GPU_QUOTA: "8Gi"}), json!({"pods": "1"})] {
        let mut site = Site::new(&[("a", &[16; 4])]);
        site.quota(hard, json!({}));
        let booked = (0..8).filter(|n| {
            let pod = Arc::new(PodFacts::proposed(&pod("p", json!({})), &format!("p{n}"), gib(7)));
            let decision = decide(&site.cluster, &pod, &site.settings, at(0), None).unwrap();
            let Decision::Reserve(placement) = decision else { return false };
            site.cluster.hold(&pod, &placement, at(0));
            true
        });
        assert_eq!(booked.count(), 1);
    }
}

#[test]
fn a_pod_that_names_its_node_is_denied_by_its_quotas_name() {
    let mut site = Site::new(&[("a", &[16])]);
    site.quota(json!({GPU_QUOTA: "8Gi"}), json!({GPU_QUOTA: "7Gi"}));
    assert!(
        site.denial(sized("2Gi", json!({"spec": {"nodeName": "a"}}))).contains("the quota ns/q has 1 GiB of")
    );
}

#[test]
fn a_quota_that_another_spelling_escapes_gets_a_warning() {
    let mut site = Site::new(&[("a", &[16])]).with_every_spelling();
    for key in ["limits.vramshare.io/gpu-mem", "limits.nvidia.com/gpumem", "requests.aliyun.com/gpu-mem"] {
        site.quota(json!({key: "8"}), json!({}));
        assert!(site.warnings(sized("1Gi", json!({}))).contains("write requests.vramshare.io/gpu-mem there"));
    }
    assert!(!site.warnings(manifest(&[json!({"aliyun.com/gpu-mem": "1"})], json!({}))).contains("quota"));
}

#[test]
fn a_denial_names_the_limit_range_that_is_behind_it() {
    let mut site = with_range(json!({"type": "Container", "max": {OURS: "4Gi"}}));
    assert!(site.denial(sized("8Gi", json!({}))).contains("allows 4 GiB of vramshare.io/gpu-mem, not 8 GiB"));
    let note = annotated(
        json!({"kubernetes.io/limit-ranger": "LimitRanger plugin set: nvidia.com/gpu limit for container c1"}),
    );
    let with_sidecar = manifest(&[json!({GPU: "1", "nvidia.com/gpumem": "2000"}), json!({GPU: "2"})], note);
    assert!(site.denial(with_sidecar).contains("a LimitRange has given nvidia.com/gpu to a container"));
}

#[test]
fn a_limit_range_on_a_resource_that_is_taken_off_is_kept_all_the_same() {
    let asking = |cards: &str| manifest(&[json!({GPU: cards, "nvidia.com/gpumem": "2000"})], json!({}));
    let mut site = with_range(json!({"type": "Container", "max": {GPU: "2"}}));
    assert_eq!(
        site.admit(asking("1")).unwrap().object["spec"]["containers"][0]["resources"]["limits"][GPU],
        "0"
    );
    assert!(site.denial(asking("3")).contains("the LimitRange ns/r allows 2 of nvidia.com/gpu, not 3"));
    assert!(
        with_range(json!({"type": "Pod", "min": {GPU: "1"}}))
            .denial(asking("1"))
            .ends_with("remove that min")
    );
}

#[test]
fn a_namespaces_label_caps_one_pods_share_in_any_spelling() {
    let capped = |most: &str| {
        let mut site = Site::new(&[("a", &[16, 16])]);
        site.label_namespace(json!({"vramshare.io/enabled": "true", "vramshare.io/max-gpu-mem": most}));
        site
    };
    assert!(capped("8Gi").admit(sized("8Gi", json!({}))).is_ok());
    for over in [
        sized("9Gi", json!({})),
        sized("5Gi", annotated(json!({"vramshare.io/cards": "2"}))),
        manifest(&[json!({})], annotated(json!({"vramshare.io/fraction": "0.6"}))),
    ] {
        assert!(capped("8Gi").denial(over).contains("allows one pod 8 GiB"));
    }
    assert!(capped("8").denial(sized("1Gi", json!({}))).contains("a size with a unit"));
}

#[test]
fn a_group_that_its_quota_or_its_job_keeps_incomplete_is_told_so() {
    let mut site = Site::new(&[("a", &[16, 16])]);
    let member = sized("1Gi", annotated(json!({"vramshare.io/group": "g", "vramshare.io/group-size": "4"})));
    assert_eq!(at_apply(&site, member.clone(), json!({"parallelism": 4})), "");
    assert!(at_apply(&site, member.clone(), json!({"parallelism": 2})).contains("this runs 2 pods at once"));

    site.quota(json!({GPU_QUOTA: "1Gi"}), json!({GPU_QUOTA: "1Gi"}));
    assert!(
        at_apply(&site, member, json!({"parallelism": 4}))
            .contains("needs 4 GiB at once, but the quota ns/q allows 1 GiB")
    );
    site.wait("first", Request { group: Some(Group::new("g", 4)), ..gib(1) }, json!({}));
    site.pass(5);
    assert!(site.told["first"].ends_with("too little for another member"), "{:?}", site.told);
}

#[test]
fn a_workload_that_only_excluded_nodes_could_hold_gets_a_warning() {
    let mut site = Site::new(&[("a", &[16]), ("b", &[40])]);
    site.join("a");
    let on_a = |size| sized(size, json!({"spec": {"nodeSelector": {"pool": "t4"}}}));
    assert_eq!(at_apply(&site, on_a("16Gi"), json!({})), "");
    assert!(at_apply(&site, on_a("20Gi"), json!({})).starts_with("no node that its pods may use has 20 GiB"));
}
