//! Trying changes on a copy of the cluster.

use std::sync::Arc;

use serde_json::json;
use vramshare_shared::{
    Mib,
    api::{Group, PodRef, Policy, Request, Reservation, Shares},
    cluster::{Cluster, PodFacts},
    queue::WhatIf,
};

use crate::support::{admitted, at, gib, ledger, node};

fn waiter(name: &str, request: Request) -> Arc<PodFacts> {
    Arc::new(PodFacts::of(&admitted(name, request, None, Mib::gib(1))))
}

/// One card of 16 GiB, of which a running pod holds 10.
fn cluster() -> (Cluster, PodFacts) {
    let (mut cluster, mut stored) = (Cluster::default(), ledger("a", &[16]));
    let held = Reservation::new("runs", "ns", Shares::from_iter([("GPU-a0".into(), Mib::gib(10))]), at(0));
    stored
        .spec
        .reservations
        .push(Reservation { pod: Some(PodRef { name: "runs".into(), uid: "runs".into() }), ..held });
    let running = PodFacts { node: Some("a".into()), ..PodFacts::clone(&waiter("runs", gib(10))) };
    cluster.apply_node(&node("a", json!({})));
    cluster.apply_ledger(stored);
    cluster.apply_pod(running.clone());
    (cluster, running)
}

fn free(cluster: &Cluster) -> Mib {
    cluster.node("a").expect("it is a node").rooms[0].free
}

#[test]
fn taking_a_pod_away_makes_room_in_the_copy_alone() {
    let (cluster, running) = cluster();
    let (mut what_if, large) = (WhatIf::new(&cluster, Policy::Pack, at(0)), waiter("large", gib(12)));
    assert!(
        what_if.add(&large).unwrap_err().unwrap().to_string().contains("the largest free share is 6 GiB")
    );
    what_if.remove(&running);
    assert_eq!(what_if.add(&large).unwrap().0, "a");
    assert_eq!([free(what_if.cluster()), free(&cluster)], [Mib::gib(4), Mib::gib(6)]);
    what_if.remove(&large);
    assert_eq!(free(what_if.cluster()), Mib::gib(16));
}

#[test]
fn a_group_that_falls_short_leaves_no_trace() {
    let group = Some(Group { distinct_cards: false, ..Group::new("g", 2) });
    let members = |size| ["m1", "m2"].map(|name| waiter(name, Request { group: group.clone(), ..gib(size) }));
    let mut what_if = WhatIf::new(&cluster().0, Policy::Pack, at(0));
    let shortfall = what_if.add_group(&members(4)).unwrap().shortfall;
    assert_eq!(shortfall.as_deref(), Some("group \"g\" starts when 2 members fit, and 1 do"));
    assert_eq!(free(what_if.cluster()), Mib::gib(6));
    assert_eq!(what_if.add_group(&members(3)).unwrap().placed.len(), 2);
    assert_eq!(free(what_if.cluster()), Mib::ZERO);
}

#[test]
fn a_snapshot_takes_the_touched_nodes_and_sees_no_later_change() {
    let (mut cluster, _) = cluster();
    let mut snapshot = cluster.snapshot();
    assert_eq!((snapshot.take_touched().len(), cluster.take_touched().len()), (1, 0));
    cluster.apply_ledger(ledger("a", &[16]));
    assert_eq!([free(&snapshot), free(&cluster)], [Mib::gib(6), Mib::gib(16)]);
}
