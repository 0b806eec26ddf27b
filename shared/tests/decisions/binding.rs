//! The last look before a bind.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use serde_json::{Value, json};
use vramshare_shared::{
    Mib,
    api::{AgentState, PodRef, Reservation, Shares},
    cluster::{Cluster, PodFacts},
    steering::{Crowding, deny_binding},
};

use crate::support::{admitted, at, gib, ledger, merge, node};

fn pod(name: &str, size: u64, patch: Value) -> PodFacts {
    let mut pod = json!(admitted(name, gib(size), None, Mib::gib(size)));
    merge(&mut pod, patch);
    PodFacts::of(&serde_json::from_value(pod).expect("it is a pod"))
}

/// A node with one card of 16 GiB, on which `runs` holds 8 and `reserved` 4. `small` and `large` wait.
fn cluster() -> Cluster {
    let (mut cluster, mut stored) = (Cluster::default(), ledger("a", &[16]));
    let held =
        |id, size| Reservation::new(id, "ns", Shares::from_iter([("GPU-a0".into(), Mib::gib(size))]), at(0));
    let started = Some(PodRef { name: "runs".into(), uid: "runs".into() });
    stored.spec.reservations = vec![Reservation { pod: started, ..held("runs", 8) }, held("reserved", 4)];
    cluster.apply_node(&node("a", json!({})));
    cluster.apply_ledger(stored);
    cluster.apply_pod(pod("runs", 8, json!({"spec": {"nodeName": "a"}})));
    for (name, size) in [("reserved", 4), ("small", 8), ("large", 12)] {
        cluster.apply_pod(pod(name, size, json!({})));
    }
    cluster
}

fn are_denied(cluster: &Cluster) -> [bool; 4] {
    ["reserved", "small", "large", "unknown"].map(|uid| deny_binding(cluster, uid, "a", at(1)).is_some())
}

#[test]
fn only_a_pod_with_a_reservation_is_bound_even_on_a_node_that_has_yet_to_be_closed() {
    assert_eq!(are_denied(&cluster()), [false, true, true, false]);
}

#[test]
fn no_sharing_pod_is_bound_where_the_kubelet_has_no_agent_or_has_just_rejected_one() {
    let (mut dead, mut resting) = (cluster(), cluster());
    dead.apply_node(&node("a", json!({"status": {"allocatable": {"vramshare.io/share": "0"}}})));
    let status = json!({"phase": "Failed", "reason": "UnexpectedAdmissionError", "startTime": at(0)});
    resting.apply_pod(pod("rejected", 1, json!({"spec": {"nodeName": "a"}, "status": status})));
    assert_eq!([&dead, &resting].map(are_denied), [[true, true, true, false]; 2]);
}

#[test]
fn a_cordon_or_a_taint_that_the_scheduler_has_missed_keeps_out_the_pods_that_do_not_tolerate_it() {
    let taint = |effect| json!({"taints": [{"key": "ToBeDeletedByClusterAutoscaler", "effect": effect}]});
    for (spec, is_barred) in [
        (json!({"unschedulable": true}), true),
        (taint("NoSchedule"), true),
        (taint("PreferNoSchedule"), false),
    ] {
        let mut cluster = cluster();
        cluster.apply_node(&node("a", json!({"spec": spec})));
        assert_eq!(are_denied(&cluster)[0], is_barred, "{spec}");
        cluster.apply_pod(pod("reserved", 4, json!({"spec": {"tolerations": [{"operator": "Exists"}]}})));
        assert!(!are_denied(&cluster)[0], "{spec}");
    }
}

#[test]
fn an_agent_that_has_lost_its_kubelet_gets_no_pod_and_one_that_drains_gets_only_its_reserved_ones() {
    let denied = |state, is_registered: bool| {
        let mut cluster = cluster();
        let mut stored = cluster.node("a").and_then(|node| node.ledger.clone()).unwrap();
        stored.spec.agent.state = state;
        stored.spec.agent.registered_at = is_registered.then(|| MicroTime(at(0)));
        cluster.apply_ledger(stored);
        are_denied(&cluster)
    };
    for state in [AgentState::Starting, AgentState::Stopped] {
        assert_eq!(denied(state, false), [true, true, true, false]);
        assert_eq!(denied(state, true), [false, true, true, false]);
    }
}

#[test]
fn an_invitation_that_has_outlived_its_reservation_lets_no_pod_in() {
    let labels = json!({"vramshare.io/invite-only": "true", "invited.vramshare.io/small": "true"});
    let mut cluster = cluster();
    cluster.apply_node(&node("a", json!({"metadata": {"labels": labels}})));
    assert_eq!(are_denied(&cluster), [false, true, true, false]);
}

#[test]
fn a_pod_that_the_webhook_never_saw_is_bound_only_in_aliyuns_spelling_and_where_a_card_has_room() {
    let mut cluster = cluster();
    let mut arrive = |name: &str, limits: Value, node: Option<&str>| {
        let spec =
            json!({"nodeName": node, "containers": [{"name": "main", "resources": {"limits": limits}}]});
        cluster.apply_pod(PodFacts::of(&crate::support::pod(name, json!({"spec": spec}))));
        deny_binding(&cluster, name, "a", at(1)).map(|denial| denial.0)
    };
    assert!(
        arrive("ours", json!({"vramshare.io/gpu-mem": "1Gi"}), None).unwrap().ends_with("create it again")
    );
    assert_eq!(arrive("plain", json!({"cpu": "1"}), None), None);
    assert_eq!(arrive("fits", json!({"aliyun.com/gpu-mem": "4"}), None), None);
    arrive("ahead", json!({"aliyun.com/gpu-mem": "1"}), Some("a"));
    assert!(
        arrive("behind", json!({"aliyun.com/gpu-mem": "4"}), None)
            .unwrap()
            .contains("the largest free share is 3 GiB")
    );
}

#[test]
fn four_pods_at_most_are_on_their_way_to_an_agent() {
    let mut cluster = cluster();
    let mut stored = cluster.node("a").unwrap().ledger.clone().unwrap();
    stored.spec.agent.registered_at = Some(MicroTime(at(0)));
    cluster.apply_ledger(stored);
    let bind = |cluster: &mut Cluster, name: &str, status: Value| {
        cluster.apply_pod(pod(name, 1, json!({"spec": {"nodeName": "a"}, "status": status})))
    };
    let is_denied =
        |cluster: &Cluster, sent: &[&str]| Crowding::of(cluster, "reserved", "a", sent, 2, at(1)).is_some();
    // The kubelet has not taken `runs` on either, though its reservation is started.
    assert!(
        !is_denied(&cluster, &["small"]) && is_denied(&cluster, &["small", "large"]),
        "half of four places"
    );
    let is_denied_among =
        |replicas, sent| Crowding::of(&cluster, "reserved", "a", sent, replicas, at(1)).is_some();
    assert!(is_denied_among(3, &["small"]) && !is_denied_among(3, &[]), "a third of them");
    assert!(!is_denied_among(1, &["small", "large"]), "all of them");
    ["x", "y"].into_iter().for_each(|name| bind(&mut cluster, name, json!({})));
    assert!(!is_denied(&cluster, &["x", "y", "reserved"]));
    assert!(is_denied(&cluster, &["small"]), "the last bind has yet to show");

    bind(&mut cluster, "z", json!({}));
    assert!(is_denied(&cluster, &[]));
    let bound_at = cluster.pods().get("z").unwrap().awaits_kubelet_since.unwrap();
    let crowding = |cluster: &Cluster, seconds| {
        Crowding::of(cluster, "reserved", "a", &[], 2, bound_at + std::time::Duration::from_secs(seconds))
    };
    assert_eq!([4, 5].map(|at| crowding(&cluster, at)), [Crowding::Passing, Crowding::Lasting].map(Some));
    let (mut withdrawing, mut stored) = (cluster.clone(), cluster.node("a").unwrap().ledger.clone().unwrap());
    stored.spec.reservations[1].withdrawn_at = Some(MicroTime(at(0)));
    withdrawing.apply_ledger(stored);
    assert_eq!(crowding(&withdrawing, 1), Some(Crowding::Lasting));
    bind(&mut cluster, "x", json!({"startTime": at(0)}));
    assert!(!is_denied(&cluster, &[]));
}

#[test]
fn no_sharing_or_unknown_pod_is_bound_to_a_node_that_has_been_deleted() {
    let mut cluster = cluster();
    cluster.remove_node("a");
    assert_eq!(are_denied(&cluster), [true; 4]);
}
