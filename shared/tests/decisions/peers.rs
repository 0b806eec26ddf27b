//! The less common fields of other projects: each means what it does there, or gets a denial or a warning by name.

use serde_json::{Value, json};
use vramshare_shared::{
    Mib,
    admission::Proposal,
    api::{Amount, Policy, Request},
};

use crate::{
    site::{Site, annotated, manifest},
    support::gib,
};

const GPUMEM: &str = "nvidia.com/gpumem";
const POLICY: &str = "hami.io/gpu-scheduler-policy";

fn site() -> Site {
    Site::new(&[("a", &[16, 16])]).with_every_spelling()
}

fn request(object: Value) -> Request {
    site().admit(object).expect("it is admitted").booking.expect("it asks for a share").request
}

fn labelled(labels: Value) -> Value {
    json!({"metadata": {"labels": labels}})
}

fn holders(object: Value) -> Vec<String> {
    let admitted = site().admit(object).expect("it is admitted").object;
    let containers = admitted["spec"]["containers"].as_array().expect("it has containers").iter();
    let holders = containers.filter(|it| it["resources"]["limits"].get("vramshare.io/share").is_some());
    holders.filter_map(|it| it["name"].as_str().map(String::from)).collect()
}

#[test]
fn hamis_policy_lists_go_by_their_first_order() {
    let policy =
        |list: &str| request(manifest(&[json!({GPUMEM: "1024"})], annotated(json!({POLICY: list})))).policy;
    assert_eq!(
        ["binpack,numa", "numa, spread", "numa", "topology-aware"].map(policy),
        [Some(Policy::Pack), Some(Policy::Spread), None, None]
    );
    assert!(
        site()
            .denial(manifest(&[json!({GPUMEM: "1"})], annotated(json!({POLICY: "binpak"}))))
            .contains(POLICY)
    );
}

#[test]
fn hamis_mutex_and_all_the_cores_get_an_idle_card_that_holds_the_size() {
    let mut site = Site::new(&[("a", &[16, 8, 16])]).with_every_spelling();
    site.run("neighbour", "a0", gib(1), json!({}));
    for (cores, notes) in [("0", json!({POLICY: "binpack,mutex"})), ("100", json!({})), ("150", json!({}))] {
        let object = manifest(&[json!({GPUMEM: "10240", "nvidia.com/gpucores": cores})], annotated(notes));
        let admitted = site.admit(object).unwrap();
        assert_eq!(admitted.booking.unwrap().request.amount, Amount::Whole);
        assert_eq!(admitted.object["metadata"]["annotations"]["vramshare.io/gpu-uuid"], "GPU-a2");
    }
    let too_large = manifest(&[json!({GPUMEM: "20000", "nvidia.com/gpucores": "100"})], json!({}));
    assert!(site.denial(too_large).contains("no matching card is that large"));
}

#[test]
fn hamis_mig_mode_is_denied_and_its_own_mode_is_not() {
    let mode =
        |mode: &str| manifest(&[json!({GPUMEM: "1024"})], annotated(json!({"nvidia.com/vgpu-mode": mode})));
    assert!(site().denial(mode("mig")).contains("nvidia.com/vgpu-mode"));
    assert_eq!(request(mode("hami-core,mig")), gib(1));
}

#[test]
fn a_percentage_beside_a_size_is_taken_of_the_smallest_card_that_holds_both() {
    let object =
        manifest(&[json!({"nvidia.com/gpumem-percentage": "50"}), json!({GPUMEM: "6144"})], json!({}));
    assert_eq!(request(object.clone()), gib(14));
    let admitted = Site::new(&[("a", &[8, 24, 40])]).with_every_spelling().admit(object).unwrap();
    assert_eq!(admitted.booking.unwrap().request, gib(18));
    assert!(admitted.warnings.iter().any(|it| it.contains("a percentage is taken of 24 GiB")));
}

#[test]
fn a_spelling_that_is_off_is_named_with_its_setting() {
    let site = Site::new(&[("a", &[16])]);
    let warning = |limits, patch| {
        let proposal = Proposal::read(manifest(&[limits], patch), "ns", &site.settings).unwrap();
        proposal.warnings(&site.cluster, &site.settings).unwrap().concat()
    };
    assert!(warning(json!({"nvidia.com/gpu": "1"}), json!({})).ends_with("spellings.nvidia=true"));
    assert!(warning(json!({GPUMEM: "1"}), json!({})).ends_with("spellings.hami=true"));
    assert!(warning(json!({}), annotated(json!({"gpu-memory": "1"}))).ends_with("spellings.kai=true"));
    assert_eq!(warning(json!({"cpu": "1"}), json!({})), "");
}

#[test]
fn acks_label_divides_the_memory_among_cards() {
    let (eight, label) =
        (json!({"aliyun.com/gpu-mem": "8"}), |n: &str| labelled(json!({"aliyun.com/gpu-count": n})));
    let with = |n| manifest(std::slice::from_ref(&eight), label(n));
    assert_eq!(request(with("2")), Request { cards: 2, ..gib(4) });
    assert!(site().denial(with("3")).contains("ask for a multiple of 3"));
}

#[test]
fn aliyuns_resources_that_give_nothing_are_taken_off_with_a_warning_or_denied_alone() {
    for key in ["aliyun.com/gpu-count", "aliyun.com/gpu-core.percentage"] {
        let admitted =
            site().admit(manifest(&[json!({"aliyun.com/gpu-mem": "5", key: "2"})], json!({}))).unwrap();
        assert!(admitted.warnings.concat().contains(key));
        assert_eq!(admitted.object["spec"]["containers"][0]["resources"]["limits"].get(key), None);
    }
    assert!(
        site()
            .denial(manifest(&[json!({"aliyun.com/gpu-count": "1"})], json!({})))
            .contains("vramshare.io/cards")
    );
}

#[test]
fn kais_fields_for_one_container_book_that_container() {
    let (size, limit) =
        ("nvidia.com/container.c1.gpu-memory.request", "nvidia.com/container.c1.gpu-memory.limit");
    let with = |notes| manifest(&[json!({}), json!({})], annotated(notes));
    assert_eq!(request(with(json!({size: "7680Mi"}))).amount, Amount::Memory(Mib::new(7680)));
    assert_eq!(
        (request(with(json!({limit: "2Gi"}))), holders(with(json!({limit: "2Gi"})))),
        (gib(2), vec!["c1".into()])
    );
    let borrower = site().admit(with(json!({size: "2Gi", limit: "4Gi"}))).unwrap();
    assert_eq!(borrower.object["metadata"]["annotations"]["vramshare.io/gpu-mem-limit"], "4Gi");
    assert!(
        site()
            .warnings(with(json!({size: "2Gi", "gpu-fraction": "0.5"})))
            .contains("gpu-fraction is ignored")
    );
    for (notes, cause) in [
        (json!({size: "4Gi", limit: "2Gi"}), "above the limit"),
        (json!({size: "4"}), "counted in bytes"),
        (json!({size: "4Gi", "gpu-memory": "1000"}), "keep one of the two"),
        (json!({size: "4Gi", "gpu-fraction-container-name": "c0"}), "several containers"),
        (json!({"nvidia.com/container.mian.gpu-memory.request": "4Gi"}), "choose from"),
    ] {
        let denial = site().denial(with(notes));
        assert!(denial.contains(cause), "{denial}");
    }
}

#[test]
fn a_meshs_sidecar_in_first_place_does_not_get_kais_card() {
    let mut object = manifest(&[json!({}), json!({})], annotated(json!({"gpu-fraction": "0.5"})));
    assert!(site().warnings(object.clone()).contains("only container \"c0\" gets the card"));
    object["spec"]["containers"][0]["name"] = "istio-proxy".into();
    assert_eq!(holders(object), ["c1"]);
}

#[test]
fn kubeshares_group_with_no_headcount_is_no_group_and_its_labels_yield_to_nvidias_resource() {
    let labels = labelled(
        json!({"sharedgpu/gpu_request": "0.5", "sharedgpu/group_name": "g", "sharedgpu/min_available": "2"}),
    );
    let alone = manifest(&[json!({})], labels.clone());
    assert_eq!(request(alone.clone()).group, None);
    assert!(site().warnings(alone).contains("placed by itself"));

    let whole = manifest(&[json!({"nvidia.com/gpu": "2"})], labels);
    assert_eq!(request(whole.clone()), Request { cards: 2, ..Request::of(Amount::Whole) });
    assert!(site().warnings(whole).contains("KubeShare's labels are ignored"));
}

#[test]
fn what_is_not_enforced_is_named() {
    let ours = [json!({"vramshare.io/gpu-mem": "1Gi"})];
    for key in
        ["kai.scheduler/batch-min-member", "kai.scheduler/topology", GPUMEM, "nvidia.com/use-gputype", POLICY]
    {
        assert!(site().warnings(manifest(&ours, annotated(json!({key: "2"})))).contains(key), "{key}");
    }
    let (empty, job) = (site(), annotated(json!({"kai.scheduler/batch-min-member": "2"})));
    let mut proposal = Proposal::read(manifest(&ours, json!({})), "ns", &empty.settings).unwrap();
    proposal.vet_workload(&empty.cluster, &job, &empty.settings);
    assert!(proposal.asked().unwrap().unwrap().warnings[0].ends_with("use vramshare.io/group"));

    let mut object = manifest(&[ours[0].clone(), json!({})], json!({}));
    object["spec"]["containers"][0]["env"] = json!([{"name": "CUDA_DISABLE_CONTROL", "value": "true"}]);
    object["spec"]["containers"][1]["securityContext"] = json!({"privileged": true});
    let warnings = site().warnings(object);
    assert!(
        warnings.contains("CUDA_DISABLE_CONTROL") && warnings.contains("container \"c1\" is privileged"),
        "{warnings}"
    );
}

#[test]
fn a_copy_for_debugging_keeps_a_share_that_only_its_metadata_asked_for() {
    for asking in
        [annotated(json!({"gpu-fraction": "0.5"})), labelled(json!({"sharedgpu/gpu_request": "0.5"}))]
    {
        let mut copy = site().admit(manifest(&[json!({})], asking)).unwrap().object;
        copy["metadata"] = json!({"name": "copy"});
        assert_eq!(request(copy.clone()).amount.on(Mib::gib(16)), Mib::gib(8));
        assert!(site().warnings(copy).contains("keeps the share of the pod that it copies"));
    }
    let two_cards =
        manifest(&[json!({"vramshare.io/gpu-mem": "1Gi"})], annotated(json!({"vramshare.io/cards": "2"})));
    let mut copy = site().admit(two_cards).unwrap().object;
    copy["metadata"] = json!({"name": "copy"});
    assert!(site().warnings(copy).contains("copies one that has 1 GiB on each of 2 cards"));
}

#[test]
fn a_pod_that_kueue_queues_loses_aliyuns_resource_so_that_it_is_counted_once() {
    let limits = |labels| {
        let pod = manifest(&[json!({"aliyun.com/gpu-mem": "5"})], json!({"metadata": {"labels": labels}}));
        let limits = site().admit(pod).unwrap().object["spec"]["containers"][0]["resources"]["limits"].take();
        (limits["vramshare.io/gpu-mem"].clone(), limits["aliyun.com/gpu-mem"].is_null())
    };
    assert_eq!(
        [limits(json!({})), limits(json!({"kueue.x-k8s.io/queue-name": "q"}))],
        [(json!("5Gi"), false), (json!("5Gi"), true)]
    );
}
