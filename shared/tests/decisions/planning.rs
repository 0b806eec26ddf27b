//! Single passes of the reconciler. Its behaviour over time is tested in `promises`.

use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};
use vramshare_shared::{
    Mib, Settings,
    cluster::{Cluster, Edit, PodFacts},
    ledger::{AgentState, PodRef, Reservation},
    plan::{Action, Planner},
    request::{Amount, Group, Policy, Request},
};

use crate::support::{admitted, at, gib, ledger, merge, node};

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
    cluster.apply_pod(PodFacts::of(&serde_json::from_value::<Pod>(pod).expect("it is a pod")));
}

fn pass(cluster: &mut Cluster) -> Vec<Action> {
    Planner::default().pass(cluster, &Settings::default(), at(0))
}

/// Books a node's first card full, for a pod that is not in the index.
fn fill(cluster: &mut Cluster, node: &str, state: AgentState) {
    let mut books = ledger(node, &[16]);
    let held = Reservation::new("old", "ns", [(format!("GPU-{node}0"), Mib::gib(16))].into(), at(0));
    books
        .spec
        .reservations
        .push(Reservation { pod: Some(PodRef { name: "old".into(), uid: "old".into() }), ..held });
    books.spec.agent.state = state;
    cluster.apply_ledger(books);
}

#[test]
fn a_group_of_unequal_members_is_placed_whenever_best_fit_can() {
    for (cards, sizes, policy) in
        [([10, 10], &[4, 4, 6, 6][..], Policy::Pack), ([12, 12], &[6, 6, 4, 4, 4], Policy::Spread)]
    {
        let mut cluster = cluster(&[("a", &cards)]);
        let group = Some(Group { name: "g".into(), size: sizes.len() as u32 });
        for (n, size) in sizes.iter().enumerate() {
            let request = Request { group: group.clone(), policy: Some(policy), ..gib(*size) };
            add_waiter(&mut cluster, &format!("m{n}"), request, json!({}));
        }
        let reserves = |action: &&Action| matches!(action, Action::Edit { edit: Edit::Reserve { .. }, .. });
        assert_eq!(pass(&mut cluster).iter().filter(reserves).count(), sizes.len(), "{sizes:?}");
    }
}

#[test]
fn a_one_card_node_closes_while_an_open_pod_could_overtake_a_more_urgent_one() {
    let closes = |priority: i32| {
        let mut cluster = cluster(&[("a", &[16])]);
        fill(&mut cluster, "a", AgentState::Serving);
        add_waiter(&mut cluster, "plain", gib(4), json!({}));
        add_waiter(
            &mut cluster,
            "choosy",
            Request::of(Amount::Whole),
            json!({"spec": {"priority": priority}}),
        );
        let closes = |action: &Action| matches!(action, Action::PatchNode { labels, .. } if labels.contains_key("vramshare.io/invite-only"));
        pass(&mut cluster).iter().any(closes)
    };
    assert_eq!([0, 1000].map(closes), [false, true]);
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

#[test]
fn a_pod_that_every_node_but_the_last_refuses_gets_to_the_last() {
    let names: Vec<_> = (0..20).map(|n| format!("n{n:02}")).collect();
    let mut cluster = cluster(&names.iter().map(|name| (name.as_str(), &[16, 16][..])).collect::<Vec<_>>());
    let refused = json!({"status": {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]}});
    add_waiter(&mut cluster, "picky", gib(4), refused);
    let (mut planner, mut tried) = (Planner::default(), Vec::new());
    for now in (0..400).map(at) {
        for action in planner.pass(&mut cluster, &Settings::default(), now) {
            let (node, edit) = match action {
                Action::Edit { node, edit } => (node, edit),
                Action::Verify(check) => (check.node, Edit::Drop { id: check.id }),
                _ => continue,
            };
            if matches!(edit, Edit::Reserve { .. }) {
                tried.push(node.clone());
            }
            let write = cluster.prepare(&node, std::slice::from_ref(&edit), now);
            write.ledger.into_iter().for_each(|ledger| cluster.apply_ledger(ledger));
            cluster.let_go(&node, [&edit]);
        }
    }
    assert_eq!(tried[..21], [&names[..], &names[..1]].concat());
}
