//! A pod from end to end of the rewrite, and back.

use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use super::{
    proposal::Proposal,
    rewrite::{self, Decided},
    strip::strip,
};
use crate::{
    Mib, Settings,
    api::affinity::REQUIRED,
    cluster::PodFacts,
    request::{self, Spellings},
};

/// Rewrites a pod as if `node` had been reserved for it, with a charge of 8 GiB.
fn rewrite_and_warn(mut object: Value, node: Option<&str>) -> (Value, Vec<String>) {
    let settings = Settings {
        scheduler: Some("ours".into()),
        legacy_schedulers: vec!["legacy".into()],
        ..Default::default()
    };
    let (pod, _) = strip(&mut object).unwrap();
    let asked =
        request::read(&pod, Spellings { hami: true, kai: true, ..Default::default() }).unwrap().unwrap();
    let annotations = node.map(|node| ("vramshare.io/reserved-node", node.into())).into_iter().collect();
    let decided = Decided { id: "id".into(), node: node.map(Into::into), charge: Mib::gib(8), annotations };
    let warnings = rewrite::apply(&mut object, &pod, asked, decided, &settings);
    (object, warnings)
}

fn rewrite(object: Value, node: Option<&str>) -> Value {
    rewrite_and_warn(object, node).0
}

fn pod(patch: Value) -> Value {
    let container = json!({"name": "main", "resources": {"limits": {"aliyun.com/gpu-mem": "3"}}});
    let mut pod =
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {}, "spec": {"containers": [container]}});
    json_patch::merge(&mut pod, &patch);
    pod
}

fn with_terms(terms: Value) -> Value {
    pod(json!({"spec": {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}}}}))
}

/// The keys of each required term.
fn terms(pod: &Value) -> Vec<String> {
    let terms = pod["spec"]["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"].as_array().unwrap();
    let keys = |term: &Value| {
        let rules =
            ["matchFields", "matchExpressions"].into_iter().flat_map(|list| term[list].as_array()).flatten();
        rules.map(|rule| rule["key"].as_str().unwrap().to_owned()).collect::<Vec<_>>().join(" ")
    };
    terms.iter().map(keys).collect()
}

#[test]
fn only_a_missing_default_or_legacy_scheduler_is_replaced() {
    let scheduler = |name: Value| {
        rewrite(pod(json!({"spec": {"schedulerName": name}})), None)["spec"]["schedulerName"].take()
    };
    let names = [json!(null), json!("default-scheduler"), json!("legacy"), json!("volcano")];
    assert_eq!(names.map(scheduler), ["ours", "ours", "ours", "volcano"]);
}

#[test]
fn each_of_our_terms_narrows_each_of_the_users() {
    let rule = |key: &str| json!([{"key": key, "operator": "Exists"}]);
    let own =
        with_terms(json!([{"matchExpressions": rule("zone")}, {}, {"matchFields": rule("metadata.name")}]));
    assert_eq!(
        terms(&rewrite(own, Some("a"))),
        [
            "zone vramshare.io/node revoked.vramshare.io/id",
            "metadata.name vramshare.io/node revoked.vramshare.io/id",
            "zone invited.vramshare.io/id",
            "metadata.name invited.vramshare.io/id",
        ]
    );
    assert_eq!(
        terms(&rewrite(with_terms(json!([{}])), Some("a"))),
        [""],
        "a pod that may run nowhere stays so"
    );
}

#[test]
fn a_waiting_pod_has_only_the_invited_term_and_one_that_names_its_node_has_none() {
    assert_eq!(terms(&rewrite(pod(json!({})), None)), ["invited.vramshare.io/id"]);
    assert_eq!(rewrite(pod(json!({"spec": {"nodeName": "a"}})), Some("a"))["spec"].get("affinity"), None);
}

fn spellings() -> [(Value, u64); 5] {
    let containers =
        |limits: Value| json!([{"name": "main", "resources": {"limits": limits}}, {"name": "other"}]);
    let spec = |limits| json!({"containers": containers(limits)});
    let two_cards = json!({"annotations": {"vramshare.io/cards": "2"}});
    [
        (pod(json!({})), 3),
        (with_terms(json!([{"matchExpressions": [{"key": "vramshare.io/node", "operator": "Exists"}]}])), 3),
        (pod(json!({"metadata": two_cards, "spec": spec(json!({"vramshare.io/gpu-mem": "2Gi"}))})), 4),
        (pod(json!({"spec": spec(json!({"nvidia.com/gpu": "3", "nvidia.com/gpumem": "2048"}))})), 6),
        (pod(json!({"metadata": {"labels": {"sharedgpu/gpu_request": "0.5"}}, "spec": spec(json!({}))})), 8),
    ]
}

#[test]
fn the_charge_counts_every_spelling_and_every_card_once() {
    for (pod, gib) in spellings() {
        let rewritten = rewrite(pod, Some("a"));
        assert!(!rewritten["spec"]["containers"][0]["resources"].to_string().contains("nvidia.com"));
        let facts = PodFacts::of(&serde_json::from_value::<Pod>(rewritten).unwrap());
        assert_eq!(facts.sharing.unwrap().charged, Mib::gib(gib));
    }
}

#[test]
fn a_copy_of_a_rewritten_pod_comes_out_as_the_original_would() {
    for (pod, _) in spellings() {
        assert_eq!(rewrite(rewrite(pod.clone(), Some("old")), Some("new")), rewrite(pod, Some("new")));
    }
}

#[test]
fn an_edit_to_a_copy_is_kept() {
    let mut copy = rewrite(spellings()[2].0.clone(), Some("old"));
    let limits = json!({"vramshare.io/gpu-mem": "1Gi"});
    copy["spec"]["containers"][0]["resources"] = json!({"limits": limits, "requests": limits});
    let limits = rewrite(copy, None)["spec"]["containers"][0]["resources"]["limits"].take();
    assert_eq!(limits["vramshare.io/gpu-mem"], "2Gi", "1 GiB on each of two cards");
}

#[test]
fn required_spread_is_left_wholly_to_the_picker() {
    let rule =
        json!({"topologyKey": "zone", "maxSkew": 1, "minDomains": 3, "whenUnsatisfiable": "DoNotSchedule"});
    let rewritten = rewrite(pod(json!({"spec": {"topologySpreadConstraints": [rule]}})), None);
    assert_eq!(terms(&rewritten), ["invited.vramshare.io/id"]);
    assert_eq!(rewritten["spec"]["topologySpreadConstraints"][0].get("minDomains"), None);
    let facts = PodFacts::of(&serde_json::from_value::<Pod>(rewritten.clone()).unwrap());
    assert_eq!(facts.unbound().unwrap().constraints.spread[0].min_domains, 3);
    assert_eq!(rewrite(rewritten.clone(), None), rewritten);
}

fn asking(name: &str, size: &str) -> Value {
    json!({"name": name, "resources": {"limits": {"vramshare.io/gpu-mem": size}}})
}

#[test]
fn containers_with_different_shares_ask_for_different_numbers_of_devices() {
    let containers = [asking("a", "8Gi"), asking("b", "1Gi"), json!({"name": "none"}), asking("c", "8Gi")];
    let pod = rewrite(pod(json!({"spec": {"containers": containers}})), None);
    let number =
        |at: usize| pod["spec"]["containers"][at]["resources"]["limits"]["vramshare.io/share"].as_str();
    assert_eq!([0, 1, 2, 3].map(number), [Some("1"), Some("2"), None, Some("1")]);
}

#[test]
fn a_gpu_init_container_is_warned_of_and_a_sidecar_is_not() {
    let warnings = |policy: Value| {
        let mut init = asking("warm-up", "1Gi");
        init["restartPolicy"] = policy;
        let pod = pod(json!({"spec": {"initContainers": [init]}}));
        Proposal::read(pod, "ns", &Settings::default()).unwrap().asked.unwrap().unwrap().warnings
    };
    assert!(
        warnings(Value::Null)[0]
            .starts_with("init container \"warm-up\" asks for GPU memory, so the kubelet")
    );
    assert_eq!(warnings("Always".into()), [""; 0]);
}

#[test]
fn annotations_that_would_pass_the_limit_are_left_out_with_a_warning() {
    let own = json!({"a": "x".repeat((256 << 10) - 1)});
    let (pod, warnings) = rewrite_and_warn(pod(json!({"metadata": {"annotations": own}})), Some("a"));
    assert!(pod["metadata"]["annotations"] == own);
    assert!(warnings[0].contains("limit of 256 KiB"));
}

#[test]
fn a_time_that_our_types_refuse_is_passed_through() {
    let managed = json!([{"time": "9999-12-31T23:59:59Z"}]);
    let pod = rewrite(pod(json!({"metadata": {"managedFields": managed}})), None);
    assert_eq!(pod["metadata"]["managedFields"], managed);
}
