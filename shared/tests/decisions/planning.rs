//! Single passes of the reconciler. Its behaviour over time is tested in `promises`.

use std::collections::BTreeMap;

use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::MicroTime};
use serde_json::{Value, json};
use vramshare_shared::{
    Mib, Settings,
    api::{AgentState, Group, PodRef, Policy, Request, Reservation, Shares, annotations},
    cluster::{Cluster, Edit, PodFacts},
    plan::{Action, Planner, PodPatch},
    steering::Outage,
};

use crate::support::{admitted, at, gib, ledger, merge, node, relabel, try_to_schedule};

fn cluster(nodes: &[(&str, &[u64])]) -> Cluster {
    let mut cluster = Cluster::default();
    for (name, sizes) in nodes {
        cluster.apply_node(&node(name, json!({})));
        cluster.apply_ledger(ledger(name, sizes));
    }
    cluster
}

fn add_waiter(cluster: &mut Cluster, name: &str, request: Request, patch: Value) {
    let mut pod = json!(admitted(name, request, None, Mib::gib(1)));
    merge(&mut pod, patch);
    try_to_schedule(&mut pod);
    cluster.apply_pod(PodFacts::of(&serde_json::from_value::<Pod>(pod).expect("it is a pod")));
}

/// The labels of node `a` after one pass at `second`.
fn labels_after_pass(cluster: &mut Cluster, second: i64) -> BTreeMap<String, String> {
    for action in Planner::default().pass(cluster, &Settings::default(), at(second)) {
        if let Action::PatchNode { node, labels, .. } = action {
            relabel(cluster, &node, labels);
        }
    }
    cluster.node("a").and_then(|node| node.facts.clone()).expect("it is a node").labels
}

fn held(id: &str, size: u64, is_started: bool) -> Reservation {
    let pod = is_started.then(|| PodRef { name: id.into(), uid: id.into() });
    Reservation {
        pod,
        ..Reservation::new(id, "ns", Shares::from_iter([("GPU-a0".into(), Mib::gib(size))]), at(0))
    }
}

fn reserve(cluster: &mut Cluster, sizes: &[u64], held: Reservation) {
    let mut stored = ledger("a", sizes);
    stored.spec.reservations.push(held);
    stored.spec.agent.registered_at = Some(MicroTime(at(0)));
    cluster.apply_ledger(stored);
}

fn pass(cluster: &mut Cluster) -> Vec<Action> {
    Planner::default().pass(cluster, &Settings::default(), at(0))
}

/// Writes the annotations that an invitation would wait for.
fn annotate(cluster: &mut Cluster) {
    for action in pass(&mut cluster.snapshot()) {
        if let Action::PatchPod(PodPatch { pod, annotations: Some(written), .. }) = action {
            let fingerprint = annotations::fingerprint(|key| written.get(key), pod.id());
            cluster.apply_pod(PodFacts { fingerprint, ..(*pod).clone() });
        }
    }
}

/// Books a node's first card full, for a pod that is not in the index.
fn fill(cluster: &mut Cluster, node: &str, state: AgentState) {
    let mut stored = ledger(node, &[16]);
    let held =
        Reservation::new("old", "ns", Shares::from_iter([(format!("GPU-{node}0"), Mib::gib(16))]), at(0));
    stored
        .spec
        .reservations
        .push(Reservation { pod: Some(PodRef { name: "old".into(), uid: "old".into() }), ..held });
    stored.spec.agent.state = state;
    cluster.apply_ledger(stored);
}

#[test]
fn a_group_of_unequal_members_is_placed_whenever_best_fit_can() {
    for (cards, sizes, policy) in
        [([10, 10], &[4, 4, 6, 6][..], Policy::Pack), ([12, 12], &[6, 6, 4, 4, 4], Policy::Spread)]
    {
        let mut cluster = cluster(&[("a", &cards)]);
        let group = Some(Group { distinct_cards: false, ..Group::new("g", sizes.len() as u32) });
        for (n, size) in sizes.iter().enumerate() {
            let request = Request { group: group.clone(), policy: Some(policy), ..gib(*size) };
            add_waiter(&mut cluster, &format!("m{n}"), request, json!({}));
        }
        let reserves = |action: &&Action| matches!(action, Action::Edit { edit: Edit::Reserve { .. }, .. });
        assert_eq!(pass(&mut cluster).iter().filter(reserves).count(), sizes.len(), "{sizes:?}");
    }
}

#[test]
fn the_ledger_goes_once_the_agent_has_been_taken_off_its_node() {
    let is_deleted = |labels: Value| {
        let mut cluster = Cluster::default();
        cluster.apply_node(&node(
            "a",
            json!({"metadata": {"labels": labels}, "status": {"allocatable": {"vramshare.io/share": "0"}}}),
        ));
        fill(&mut cluster, "a", AgentState::Stopped);
        pass(&mut cluster).iter().any(|action| matches!(action, Action::DeleteLedger { .. }))
    };
    let labels = [json!({}), json!({"vramshare.io/enabled": "true"}), json!({"gpushare": "true"})];
    assert_eq!(labels.map(is_deleted), [true, false, false]);
}

/// Plans and carries out a pass at `second`, and returns each reservation made as its id and node.
fn reconcile(planner: &mut Planner, cluster: &mut Cluster, second: i64) -> Vec<(String, String)> {
    let mut reserved = Vec::new();
    for action in planner.pass(cluster, &Settings::default(), at(second)) {
        let (node, edit) = match action {
            Action::Edit { node, edit } => (node, edit),
            Action::Verify(check) => (check.node, Edit::Drop { id: check.id }),
            Action::PatchNode { node, labels, .. } => {
                relabel(cluster, &node, labels);
                continue;
            }
            _ => continue,
        };
        if matches!(edit, Edit::Reserve { .. }) {
            reserved.push((edit.id().to_owned(), node.clone()));
        }
        let write = cluster.prepare(&node, std::slice::from_ref(&edit), at(second));
        write.ledger.into_iter().for_each(|ledger| cluster.apply_ledger(ledger));
        cluster.let_go(&node, [&edit]);
    }
    reserved
}

#[test]
fn a_pod_that_every_node_but_the_last_refuses_gets_to_the_last() {
    let names: Vec<_> = (0..20).map(|n| format!("n{n:02}")).collect();
    let mut cluster = cluster(&names.iter().map(|name| (name.as_str(), &[16, 16][..])).collect::<Vec<_>>());
    add_waiter(&mut cluster, "picky", gib(4), json!({}));
    let mut planner = Planner::default();
    let tried = (0..600).flat_map(|second| reconcile(&mut planner, &mut cluster, second));
    assert_eq!(tried.map(|(_, node)| node).collect::<Vec<_>>()[..21], [&names[..], &names[..1]].concat());
}

#[test]
fn a_pod_that_is_tried_again_on_a_node_that_refuses_it_keeps_its_turn_elsewhere() {
    let (mut cluster, mut planner) = (cluster(&[("a", &[16, 8]), ("b", &[16])]), Planner::default());
    fill(&mut cluster, "b", AgentState::Serving);
    add_waiter(&mut cluster, "first", gib(16), json!({}));
    let mut tries = (0..600).filter(|second| !reconcile(&mut planner, &mut cluster, *second).is_empty());
    let again = tries.nth(1).expect("it is tried twice");

    add_waiter(&mut cluster, "second", gib(16), json!({"spec": {"priority": -1}}));
    cluster.apply_ledger(ledger("b", &[16]));
    let mut reserved = (again + 1..600).flat_map(|second| reconcile(&mut planner, &mut cluster, second));
    assert_eq!(reserved.find(|(_, node)| node == "b"), Some(("first".into(), "b".into())));
}

#[test]
fn a_refusal_counts_from_when_this_leader_saw_the_invitation_and_again_after_an_outage() {
    let withdrawn_at = |invited_at: i64, outage_at: Option<i64>| {
        let (mut cluster, mut planner) = (cluster(&[("a", &[16, 16])]), Planner::default());
        add_waiter(&mut cluster, "p", gib(4), json!({}));
        reserve(&mut cluster, &[16, 16], held("p", 4, false));
        relabel(&mut cluster, "a", [("vramshare.io/invite-only".into(), Some("true".into()))].into());
        (0..100).find(|second| {
            if *second == invited_at {
                relabel(&mut cluster, "a", [("invited.vramshare.io/p".into(), Some("true".into()))].into());
            }
            if Some(*second) == outage_at {
                let mut outage = Outage::default();
                outage.note_failure(at(*second));
                planner.set_outage(outage);
            }
            let actions = planner.pass(&mut cluster, &Settings::default(), at(*second));
            actions.iter().any(|action| matches!(action, Action::Edit { edit: Edit::Withdraw { .. }, .. }))
        })
    };
    assert_eq!(
        [withdrawn_at(0, None), withdrawn_at(30, None), withdrawn_at(0, Some(10))],
        [Some(12), Some(42), Some(22)]
    );
}

#[test]
fn a_node_takes_no_pod_while_a_bound_one_gets_no_answer_from_its_agent() {
    let places_another = |is_started, second| {
        let mut cluster = cluster(&[("a", &[16])]);
        let bound = json!({"type": "PodScheduled", "status": "True", "lastTransitionTime": at(0)});
        add_waiter(
            &mut cluster,
            "p",
            gib(1),
            json!({"spec": {"nodeName": "a"}, "status": {"conditions": [bound]}}),
        );
        reserve(&mut cluster, &[16], held("p", 1, is_started));
        add_waiter(&mut cluster, "next", gib(1), json!({}));
        !reconcile(&mut Planner::default(), &mut cluster, second).is_empty()
    };
    assert_eq!(
        [(false, 9), (false, 10), (true, 60)].map(|(is_started, at)| places_another(is_started, at)),
        [true, false, true]
    );
}

#[test]
fn a_bound_pod_is_invited_in_the_write_that_closes_its_node_and_an_unplanned_one_is_confirmed() {
    let invitation = |unplanned| {
        let mut cluster = cluster(&[("a", &[16])]);
        add_waiter(&mut cluster, "p", gib(1), json!({"spec": {"nodeName": "a"}}));
        reserve(&mut cluster, &[16], Reservation { unplanned, ..held("p", 1, true) });
        let mut labels = labels_after_pass(&mut cluster, 0);
        assert!(labels.contains_key("vramshare.io/invite-only"));
        labels.remove("invited.vramshare.io/p")
    };
    assert_eq!([false, true].map(invitation), [Some("true".into()), Some("bound".into())]);
}

#[test]
fn bound_pods_keep_a_nodes_capacity_up_but_never_raise_it() {
    // Its card has 16, and its two pods are charged 12 each.
    let after_pass = |published: &str, awaits_kubelet_since| {
        let mut cluster = cluster(&[("a", &[16])]);
        let amount = json!({"vramshare.io/gpu-mem": published});
        cluster.apply_node(&node("a", json!({"status": {"capacity": amount, "allocatable": amount}})));
        for name in ["ended", "next"] {
            let pod = PodFacts::of(&admitted(name, gib(12), None, Mib::gib(12)));
            cluster.apply_pod(PodFacts { node: Some("a".into()), awaits_kubelet_since, ..pod });
        }
        let patch = pass(&mut cluster).into_iter().find_map(|action| match action {
            Action::PatchNode { resources, .. } => Some(resources),
            _ => None,
        });
        let mut resources = patch.expect("the pods are invited");
        resources.remove("vramshare.io/gpu-mem").flatten().unwrap_or(published.into())
    };
    let shown = |since| ["1Gi", "16Gi", "32Gi"].map(|published| after_pass(published, since));
    assert_eq!(shown(None), ["16Gi", "16Gi", "24Gi"]);
    assert_eq!(
        shown(Some(at(0))),
        ["16Gi", "16Gi", "32Gi"],
        "the kubelet may still count a pod that has gone"
    );
}

#[test]
fn a_member_keeps_its_invitation_when_another_loses_its_place() {
    let is_invited = |was_invited: bool| {
        let mut cluster = cluster(&[("a", &[16, 16])]);
        for name in ["placed", "displaced"] {
            let member = Request { group: Some(Group::new("g", 2)), ..gib(4) };
            add_waiter(&mut cluster, name, member, json!({}));
        }
        reserve(&mut cluster, &[16, 16], held("placed", 4, false));
        annotate(&mut cluster);
        let invitation = "invited.vramshare.io/placed";
        relabel(&mut cluster, "a", [(invitation.into(), was_invited.then(|| "true".into()))].into());
        labels_after_pass(&mut cluster, 10).contains_key(invitation)
    };
    assert_eq!([false, true].map(is_invited), [false, true]);
}

/// The first second in which a reserved pod is invited, on a node with this kubelet.
fn invited_at(kubelet: &str, failures: &[i64]) -> Option<i64> {
    let (mut cluster, mut planner, mut outage) = (cluster(&[]), Planner::default(), Outage::default());
    cluster.apply_node(&node("a", json!({"status": {"nodeInfo": {"kubeletVersion": kubelet}}})));
    add_waiter(&mut cluster, "p", gib(4), json!({}));
    reserve(&mut cluster, &[16, 16], held("p", 4, false));
    annotate(&mut cluster);
    failures.iter().for_each(|second| outage.note_failure(at(*second)));
    planner.set_outage(outage);
    let invites = |action: &Action| matches!(action, Action::PatchNode { labels, .. } if labels.contains_key("invited.vramshare.io/p"));
    (20..100).find(|second| planner.pass(&mut cluster, &Settings::default(), at(*second)).iter().any(invites))
}

#[test]
fn after_an_outage_no_pod_is_invited_to_an_older_kubelet_for_a_minute() {
    assert_eq!(invited_at("v1.34.3-eks-1", &[5, 8]), Some(68));
    assert_eq!(
        invited_at("v1.34.3", &[5, 8, 19]),
        Some(68),
        "a lone failure neither ends the wait nor adds to it"
    );
    assert_eq!(invited_at("v1.34.3", &[1, 15]), Some(20), "those were broken connections");
    assert_eq!(invited_at("v1.35.0", &[5, 8]), Some(20));
}
