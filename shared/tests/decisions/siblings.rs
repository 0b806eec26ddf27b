//! The replicas of one workload are kept apart.

use std::sync::Arc;

use serde_json::{Value, json};
use vramshare_shared::{
    api::{Policy, Request},
    cluster::PodFacts,
    placement::Picker,
};

use crate::{
    site::Site,
    support::{at, gib, pod},
};

fn owned_by(kind: &str) -> Value {
    let owner = json!({"apiVersion": "apps/v1", "kind": kind, "name": "w", "uid": "w", "controller": true});
    json!({"metadata": {"ownerReferences": [owner]}})
}

/// Where three pods of 2 GiB go, the same whether they are created at once or one by one.
fn cards(nodes: &[(&str, &[u64])], kind: &str, policy: Option<Policy>) -> [String; 3] {
    let request = Request { policy, ..gib(2) };
    let [at_once, one_by_one] = [false, true].map(|appears| {
        let mut site = Site::new(nodes);
        ["x", "y", "z"].map(|id| {
            let pod = Arc::new(PodFacts::proposed(&pod(id, owned_by(kind)), id, request.clone()));
            let picker = Picker::new(&site.cluster, &pod, at(0)).expect("it shares");
            let placement = picker.pick(site.settings.policy, None).expect("it fits");
            let card = placement.cards.keys().map(|uuid| &uuid["GPU-".len()..]).collect::<String>();
            if appears {
                site.run(id, &card, request.clone(), owned_by(kind));
            } else {
                site.cluster.hold(&pod, &placement, at(0));
            }
            card
        })
    });
    assert_eq!(at_once, one_by_one);
    at_once
}

#[test]
fn no_card_and_no_node_has_all_the_replicas_while_another_has_room() {
    for kind in ["ReplicaSet", "StatefulSet"] {
        assert_eq!(cards(&[("a", &[16; 5])], kind, None)[..2], ["a0", "a1"]);
        assert_eq!(cards(&[("a", &[16; 3]), ("b", &[16; 2])], kind, None)[..2], ["b0", "a0"]);
    }
    assert_eq!(cards(&[("a", &[16])], "ReplicaSet", None), ["a0"; 3]);
}

#[test]
fn spread_gives_each_a_card_and_pack_and_jobs_keep_together() {
    let nodes: &[(&str, &[u64])] = &[("a", &[80, 16, 16])];
    assert_eq!(cards(nodes, "ReplicaSet", Some(Policy::Spread)), ["a0", "a1", "a2"]);
    assert_eq!(cards(nodes, "ReplicaSet", Some(Policy::Pack)), ["a1"; 3]);
    assert_eq!(cards(nodes, "Job", None), ["a1"; 3]);
}

#[test]
fn a_replacement_keeps_away_from_its_sibling_though_the_eviction_has_yet_to_show() {
    for (nodes, evicted) in
        [(&[("a", &[16; 3][..])][..], "a1"), (&[("a", &[16]), ("b", &[16]), ("c", &[16])], "b0")]
    {
        let mut site = Site::new(nodes);
        site.run("stays", "a0", gib(4), owned_by("ReplicaSet"));
        site.run("evicted", evicted, gib(2), owned_by("ReplicaSet"));
        site.wait("replacement", gib(2), owned_by("ReplicaSet"));
        site.pass(1);
        assert!(!["", "a0"].contains(&&*site.card_of("replacement")));
    }
}
