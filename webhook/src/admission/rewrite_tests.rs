//! A pod from end to end of the rewrite, and back.

use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};
use vramshare_shared::{
    Mib,
    cluster::PodFacts,
    request::{self, Spellings},
    restore::{REQUIRED, restore},
};

use super::rewrite::{Decided, Rewriting};

/// Rewrites a pod as if `node` had been reserved for it, with a charge of 8 GiB.
fn rewrite(mut object: Value, node: Option<&str>) -> Value {
    let rewriting = Rewriting {
        scheduler: "ours".into(),
        legacy_schedulers: vec!["legacy".into()],
        ..Default::default()
    };
    let (pod, _) = restore(&mut object).unwrap();
    let asked =
        request::read(&pod, Spellings { hami: true, kai: true, ..Default::default() }).unwrap().unwrap();
    let decided = Decided {
        id: "id".into(),
        node: node.map(Into::into),
        charge: Mib::gib(8),
        mirror: Default::default(),
    };
    rewriting.apply(&mut object, &pod, asked, decided);
    object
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
            "zone vramshare.io/invite-only",
            "metadata.name vramshare.io/invite-only",
        ]
    );
    assert_eq!(
        terms(&rewrite(with_terms(json!([{}])), Some("a"))),
        [""],
        "a pod that may run nowhere stays so"
    );
}

#[test]
fn waiting_pods_have_no_reserved_term_and_choosy_ones_no_open_term() {
    assert_eq!(
        terms(&rewrite(pod(json!({})), None)),
        ["invited.vramshare.io/id", "vramshare.io/invite-only"]
    );
    let choosy = pod(json!({"metadata": {"annotations": {"vramshare.io/models": "T4"}}}));
    assert_eq!(terms(&rewrite(choosy, None)), ["invited.vramshare.io/id"]);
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
