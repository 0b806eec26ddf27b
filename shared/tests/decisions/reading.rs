//! Every spelling, as people write it.

use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};
use vramshare_shared::{
    Mib, Unit,
    api::{Amount, Policy},
    request::{self, Asked, Denial, Spellings},
};

use crate::support::pod;

const ALL: Spellings = Spellings { aliyun_unit: Unit::GiB, hami: true, kai: true, nvidia: false };
const OURS: &str = "vramshare.io/gpu-mem";
const ALIYUN: &str = "aliyun.com/gpu-mem";

fn container(name: &str, limits: Value) -> Value {
    json!({"name": name, "resources": {"limits": limits}})
}

fn read_with(spellings: Spellings, patch: Value) -> Result<Option<Asked>, Denial> {
    request::read(&pod("p", patch), spellings)
}

fn limits(limits: Value) -> Value {
    json!({"spec": {"containers": [container("main", limits)]}})
}

fn annotations(annotations: Value) -> Value {
    json!({"metadata": {"annotations": annotations}})
}

fn labels(labels: Value) -> Value {
    json!({"metadata": {"labels": labels}})
}

fn both(mut a: Value, b: Value) -> Value {
    crate::support::merge(&mut a, b);
    a
}

fn asked(patch: Value) -> Asked {
    read_with(ALL, patch).expect("it is allowed").expect("it asks for a share")
}

#[test]
fn each_spelling_yields_its_request() {
    for (patch, request) in [
        (limits(json!({OURS: "4Gi"})), "4 GiB on one card"),
        (limits(json!({OURS: "4096Mi"})), "4 GiB on one card"),
        (limits(json!({OURS: "1.5Gi"})), "1.5 GiB on one card"),
        (limits(json!({OURS: "4G"})), "3815 MiB on one card"),
        (limits(json!({ALIYUN: "3"})), "3 GiB on one card"),
        (limits(json!({ALIYUN: "3000m"})), "3 GiB on one card"),
        (limits(json!({ALIYUN: "3", OURS: "3Gi"})), "3 GiB on one card"),
        (annotations(json!({"vramshare.io/fraction": "0.5"})), "50% of one card"),
        (annotations(json!({"vramshare.io/fraction": ".5"})), "50% of one card"),
        (annotations(json!({"vramshare.io/fraction": " 50 % "})), "50% of one card"),
        (annotations(json!({"vramshare.io/fraction": "1"})), "1 whole card"),
        (annotations(json!({"vramshare.io/cards": "2"})), "2 whole cards"),
        (
            both(limits(json!({OURS: "4Gi"})), annotations(json!({"vramshare.io/cards": "2"}))),
            "4 GiB on each of 2 cards",
        ),
        (
            annotations(json!({"vramshare.io/cards": "1", "vramshare.io/models": " nvidia tesla t4, A10 ,"})),
            "1 whole card (model TESLA-T4 or A10)",
        ),
        (
            labels(json!({"sharedgpu/gpu_request": "0.5", "sharedgpu/gpu_limit": "1.0"})),
            "50% of one card with at least 50% compute",
        ),
        (labels(json!({"sharedgpu/gpu_request": "2.0", "sharedgpu/gpu_limit": "2"})), "2 whole cards"),
        (
            labels(json!({"sharedgpu/gpu_request": "0.2", "sharedgpu/gpu_mem": "1073741824"})),
            "1 GiB on one card with at least 20% compute",
        ),
        (
            labels(json!({"sharedgpu/gpu_request": "0.2", "sharedgpu/gpu_mem": "0"})),
            "20% of one card with at least 20% compute",
        ),
        (limits(json!({"nvidia.com/gpu": "2", "nvidia.com/gpumem": "3k"})), "3000 MiB on each of 2 cards"),
        (limits(json!({"nvidia.com/gpumem-percentage": "25"})), "25% of one card"),
        (
            limits(json!({"nvidia.com/gpu": "1", "nvidia.com/gpucores": "30"})),
            "1 whole card with 30% compute",
        ),
        (
            annotations(json!({"gpu-fraction": "0.25", "gpu-fraction-num-devices": "2"})),
            "25% of each of 2 cards",
        ),
        (limits(json!({"nvidia.com/gpumem": "0", "nvidia.com/gpumem-percentage": "25"})), "25% of one card"),
        (
            limits(json!({"nvidia.com/gpumem": "1k", "nvidia.com/gpumem-percentage": "25"})),
            "1000 MiB on one card",
        ),
        (annotations(json!({"gpu-memory": "2000"})), "2000 MiB on one card"),
    ] {
        assert_eq!(asked(patch.clone()).request.to_string(), request, "{patch}");
    }
}

#[test]
fn bad_and_ambiguous_input_is_denied_with_a_line_that_works() {
    let requests_only =
        json!({"spec": {"containers": [{"name": "main", "resources": {"requests": {ALIYUN: "1"}}}]}});
    for (patch, message) in [
        (limits(json!({OURS: "4"})), "write vramshare.io/gpu-mem: 4Gi"),
        (limits(json!({OURS: "4096"})), "write vramshare.io/gpu-mem: 4096Mi"),
        (limits(json!({OURS: "512m"})), "write vramshare.io/gpu-mem: 512Mi"),
        (limits(json!({OURS: "-1Gi"})), "is negative"),
        (limits(json!({OURS: "4GB"})), "is not a number"),
        (limits(json!({OURS: "9223372036854775807"})), "is too large"),
        (limits(json!({ALIYUN: "4Gi"})), "takes no unit; write aliyun.com/gpu-mem: 4"),
        (limits(json!({ALIYUN: "512Mi"})), "write vramshare.io/gpu-mem: 512Mi in its place"),
        (limits(json!({ALIYUN: "500m"})), "write vramshare.io/gpu-mem: 512Mi in its place"),
        (limits(json!({ALIYUN: "1e30"})), "is too large"),
        (limits(json!({ALIYUN: "2", OURS: "3Gi"})), "asks for 3 GiB, but aliyun.com/gpu-mem asks for 2 GiB"),
        (requests_only, "move it under limits"),
        (
            both(limits(json!({OURS: "1Gi"})), annotations(json!({"gpu-fraction": "0.5"}))),
            "keep one of the two",
        ),
        (limits(json!({OURS: "1Gi", "nvidia.com/gpu": "1"})), "remove one of the two"),
        (limits(json!({"vramshare.io/gpumem": "1Gi"})), "did you mean vramshare.io/gpu-mem?"),
        (annotations(json!({"vramshare.io/fraction": "0,5"})), "write vramshare.io/fraction: \"0.5\""),
        (annotations(json!({"vramshare.io/fraction": "50"})), "write vramshare.io/fraction: \"50%\""),
        (
            annotations(json!({"vramshare.io/fracton": "0.5"})),
            "did you mean the annotation vramshare.io/fraction?",
        ),
        (
            annotations(json!({"vramshare.io/gpu-model": "T4"})),
            "did you mean the annotation vramshare.io/models?",
        ),
        (annotations(json!({OURS: "4Gi"})), "under a container's resources.limits"),
        (labels(json!({"vramshare.io/cards": "2"})), "did you mean the annotation vramshare.io/cards?"),
        (annotations(json!({"vramshare.io/cards": "33"})), "is not between 1 and 32"),
        (
            annotations(json!({"vramshare.io/cards": "1", "vramshare.io/containers": "mian"})),
            "choose from \"main\"",
        ),
        (
            annotations(json!({"vramshare.io/cards": "1", "vramshare.io/group": "g"})),
            "add vramshare.io/group-size",
        ),
        (labels(json!({"sharedgpu/gpu_request": "1.5"})), "write a whole number of cards"),
        (labels(json!({"sharedgpu/gpu_request": "0.6", "sharedgpu/gpu_limit": "0.5"})), "make it at least"),
        (labels(json!({"sharedgpu/gpu_mem": "4096"})), "write sharedgpu/gpu_mem: \"4294967296\""),
        (labels(json!({"sharedgpu/gpu_requests": "0.5"})), "did you mean sharedgpu/gpu_request?"),
        (limits(json!({"nvidia.com/gpumem": "4Gi"})), "write nvidia.com/gpumem: \"4096\""),
        (annotations(json!({"gpu-fraction": "0.5", "gpu-memory": "1000"})), "keep one of the two"),
    ] {
        let denial = read_with(ALL, patch.clone()).expect_err(&patch.to_string()).0;
        assert!(denial.contains(message), "{patch} gave: {denial}");
    }
}

#[test]
fn pods_that_ask_for_no_share_are_left_alone() {
    let off = Spellings::default();
    assert_eq!(read_with(ALL, limits(json!({"nvidia.com/gpu": "1"}))), Ok(None));
    assert_eq!(
        read_with(ALL, labels(json!({"sharedgpu/gpu_request": "0", "sharedgpu/gpu_limit": "0.0"}))),
        Ok(None)
    );
    assert_eq!(read_with(off, limits(json!({"nvidia.com/gpumem": "1000"}))), Ok(None));
    assert_eq!(read_with(off, annotations(json!({"gpu-fraction": "0.5"}))), Ok(None));
}

#[test]
fn containers_add_up_by_the_rule_for_effective_requests() {
    let sized = |name: &str, gib: u64| container(name, json!({ALIYUN: gib.to_string()}));
    let sidecar = |name, gib| both(sized(name, gib), json!({"restartPolicy": "Always"}));
    for (inits, mains, total) in [
        (vec![], vec![sized("a", 1), sized("b", 2), sized("none", 0)], 3),
        (vec![sized("i", 10), sized("j", 10), sized("k", 10)], vec![sized("a", 4)], 10),
        (vec![sidecar("s", 2), sized("i", 10)], vec![sized("a", 4)], 12),
        (vec![sized("i", 5), sidecar("s", 2)], vec![sized("a", 4)], 6),
    ] {
        let asked = asked(json!({"spec": {"initContainers": inits, "containers": mains}}));
        assert_eq!(asked.request.amount, Amount::Memory(Mib::gib(total)));
        assert!(!asked.shares.contains_key("none"));
    }
}

#[test]
fn every_spelling_of_a_compute_share_means_the_same_and_two_must_agree() {
    let sized = |more| both(limits(json!({OURS: "1Gi"})), annotations(more));
    let kubeshare =
        |request, limit| labels(json!({"sharedgpu/gpu_request": request, "sharedgpu/gpu_limit": limit}));
    let cores = |cores| limits(json!({"nvidia.com/gpumem": "1000", "nvidia.com/gpucores": cores}));
    let (least, most) = ("vramshare.io/compute", "vramshare.io/compute-limit");
    let two = ["a", "b"]
        .map(|name| container(name, json!({"nvidia.com/gpumem": "1", "nvidia.com/gpucores": "20"})));
    for (patch, compute) in [
        (sized(json!({least: "0.3", most: " 80 %"})), "30% to 80% compute"),
        (sized(json!({least: ".3", most: "1"})), "at least 30% compute"),
        (sized(json!({most: "25%"})), "at most 25% compute"),
        (kubeshare("0.3", "0.8"), "30% to 80% compute"),
        (kubeshare("0.5", "1.0"), "at least 50% compute"),
        (kubeshare("2", "2"), "no compute share"),
        (
            both(kubeshare("0.5", "1.0"), annotations(json!({least: "50%", most: "0.6"}))),
            "50% to 60% compute",
        ),
        (cores("30"), "30% compute"),
        (cores("0"), "no compute share"),
        (json!({"spec": {"containers": two}}), "40% compute"),
    ] {
        assert_eq!(asked(patch).request.compute.to_string(), compute);
    }
    for (patch, fix) in [
        (sized(json!({least: "30"})), "write vramshare.io/compute: \"30%\""),
        (sized(json!({most: "0,5"})), "write vramshare.io/compute-limit: \"0.5\""),
        (sized(json!({most: "0"})), "is not above 0"),
        (sized(json!({least: "0.6", most: "0.5"})), "raise the limit"),
        (
            sized(json!({"vramshare.io/compute_limit": "0.5"})),
            "did you mean the annotation vramshare.io/compute-limit?",
        ),
        (both(cores("30"), annotations(json!({least: "0.2"}))), "keep one of the two"),
    ] {
        let denial = read_with(ALL, patch).unwrap_err().0;
        assert!(denial.contains(fix), "{denial}");
    }
}

#[test]
fn kubeshare_groups_and_priorities_are_read() {
    let request = asked(labels(json!({
        "sharedgpu/gpu_request": "0.5",
        "sharedgpu/priority": "100",
        "sharedgpu/group_name": "train",
        "sharedgpu/group_headcount": "5",
        "sharedgpu/group_threshold": "0.5",
    })))
    .request;
    assert_eq!((request.policy, request.group.map(|group| group.size)), (Some(Policy::Spread), Some(3)));
}

#[test]
fn kai_gives_the_card_to_one_container() {
    let two = json!({"spec": {"containers": [{"name": "a"}, {"name": "b"}]}});
    let holders =
        |fields| asked(both(two.clone(), annotations(fields))).shares.into_keys().collect::<Vec<_>>();
    assert_eq!(holders(json!({"gpu-fraction": "0.5"})), ["a"]);
    assert_eq!(holders(json!({"gpu-fraction": "0.5", "gpu-fraction-container-name": "b"})), ["b"]);
}

/// Some of these keys, each with number-like or wholly arbitrary text.
fn fields(keys: &'static str) -> impl Strategy<Value = Value> {
    let key = prop::sample::select(keys.split_whitespace().map(str::to_owned).collect::<Vec<_>>());
    let key = prop_oneof![20 => key, 1 => "(vramshare.io|sharedgpu)/.{0,12}"];
    let text = prop_oneof![
        4 => "[12]|0\\.[1-9]",
        2 => "[-+ ]?[0-9]{0,42}[.,]?[0-9]{0,9}([kMGTPEmun%]|[KMGTPE]i|e-?[0-9]{1,11})?",
        1 => any::<String>(),
        1 => "[\\x00-\\x7f]{0,80}",
    ];
    prop::collection::btree_map(key, text, 0..3).prop_map(|fields| json!(fields))
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 4000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn no_text_panics_a_reader_or_reaches_a_message_raw(
        resources in fields("vramshare.io/gpu-mem aliyun.com/gpu-mem nvidia.com/gpu nvidia.com/gpumem
            nvidia.com/gpumem-percentage nvidia.com/gpucores"),
        notes in fields("vramshare.io/fraction vramshare.io/cards vramshare.io/containers vramshare.io/models
            vramshare.io/avoid-models vramshare.io/uuids vramshare.io/avoid-uuids vramshare.io/policy
            vramshare.io/group vramshare.io/group-size gpu-fraction gpu-memory gpu-fraction-num-devices
            gpu-fraction-container-name nvidia.com/use-gputype nvidia.com/use-gpuuuid hami.io/gpu-scheduler-policy"),
        tags in fields("sharedgpu/gpu_request sharedgpu/gpu_limit sharedgpu/gpu_mem sharedgpu/gpu_model
            sharedgpu/priority sharedgpu/group_name sharedgpu/group_headcount sharedgpu/group_threshold"),
        in_mib: bool,
    ) {
        let spellings = Spellings { aliyun_unit: if in_mib { Unit::MiB } else { Unit::GiB }, ..ALL };
        let messages = match read_with(spellings, both(both(limits(resources), annotations(notes)), labels(tags))) {
            Err(Denial(message)) => vec![message],
            Ok(None) => vec![],
            Ok(Some(asked)) => {
                prop_assert!(asked.request.cards >= 1 && !asked.request.amount.on(Mib::gib(16)).is_zero());
                [asked.warnings, vec![asked.request.to_string()]].concat()
            }
        };
        for message in messages {
            prop_assert!(message.len() < 1500 && !message.contains(char::is_control), "{message:?}");
        }
    }
}
