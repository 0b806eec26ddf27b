//! The scheduler gets no chance to preempt a pod with a disruption budget, or a group's member.

use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use serde_json::{Value, json};
use vramshare_shared::{
    api::{Group, Request},
    ledger::Reservation,
    plan::Action,
};

use crate::{
    site::{Site, manifest, priority},
    support::{at, gib, merge, node},
};

/// Two open one-card nodes, and a budget for the pods named `kept`. Another namespace's covers all its pods.
fn site() -> Site {
    let mut site = Site::new(&[("a", &[16]), ("b", &[16])]);
    ["a", "b"].into_iter().for_each(|name| site.cluster.apply_node(&node(name, json!({}))));
    site.budget("budget", &["kept"], 0);
    let all: PodDisruptionBudget =
        serde_json::from_value(json!({"spec": {"selector": {}}})).expect("it is a budget");
    site.cluster.budgets.by_name.insert("ns-2/all".into(), (&all).into());
    site
}

/// Whether a new pod of 1 GiB is reserved at once, and whether it gets the open term.
fn admit(site: &mut Site, name: &str, mut patch: Value) -> [bool; 2] {
    merge(&mut patch, json!({"metadata": {"labels": {"name": name}}}));
    let admitted = site.admit(manifest(&[json!({"vramshare.io/gpu-mem": "1Gi"})], patch));
    let admitted = admitted.expect("it is admitted");
    [
        admitted.booking.is_some_and(|it| it.node.is_some()),
        admitted.object.to_string().contains("invite-only"),
    ]
}

/// The nodes that get this label in the next pass, whose actions are not carried out.
fn labelled(site: &mut Site, second: i64, label: &str) -> Vec<String> {
    let actions = site.planner.pass(&mut site.cluster.snapshot(), &site.settings, at(second));
    let node = |action| match action {
        Action::PatchNode { node, labels, .. } if labels.get(label).is_some_and(Option::is_some) => {
            Some(node)
        }
        _ => None,
    };
    actions.into_iter().filter_map(node).collect()
}

fn closed(site: &mut Site, second: i64) -> Vec<String> {
    labelled(site, second, "vramshare.io/invite-only")
}

fn reserve(site: &mut Site, id: &str, node: &str, priority: i32) {
    site.change(node, |spec| {
        let held = Reservation::new(id, "ns", spec.shares(&[0], gib(1).amount), at(0));
        spec.reservations.push(Reservation { priority, ..held })
    });
}

#[test]
fn a_pod_with_a_budget_must_be_invited_while_any_sharing_pod_outranks_it() {
    let mut site = site();
    assert_eq!(admit(&mut site, "kept", priority(0)), [true; 2]);

    site.run("urgent", "a0", gib(1), priority(1));
    assert_eq!(admit(&mut site, "kept", priority(0)), [false; 2]);
    assert_eq!(admit(&mut site, "kept", priority(1)), [true; 2]);
    assert_eq!(admit(&mut site, "other", priority(0)), [true; 2]);

    site.end("urgent");
    assert_eq!(admit(&mut site, "kept", priority(0)), [true; 2]);
    reserve(&mut site, "unseen", "a", 1);
    assert_eq!(admit(&mut site, "kept", priority(0)), [false; 2]);
}

#[test]
fn so_must_a_pod_that_could_preempt_one_whether_that_runs_or_waits_or_has_yet_to_appear() {
    let member = Request { group: Some(Group { name: "g".into(), size: 1 }), ..gib(1) };
    let cases: [&dyn Fn(&mut Site); 4] = [
        &|site| site.run("kept", "a0", gib(1), priority(0)),
        &|site| site.run("member", "a0", member.clone(), priority(0)),
        &|site| site.wait("kept", gib(1), priority(0)),
        &|site| reserve(site, "unseen", "a", 0),
    ];
    for prepare in cases {
        let mut site = site();
        site.run("other", "b0", gib(1), priority(0));
        assert_eq!(admit(&mut site, "urgent", priority(1)), [true; 2]);

        prepare(&mut site);
        assert_eq!(admit(&mut site, "urgent", priority(1)), [false; 2]);
        let patient = json!({"spec": {"priority": 1, "preemptionPolicy": "Never"}});
        assert_eq!(admit(&mut site, "patient", patient), [true; 2]);
        site.settings.preemption = false;
        assert_eq!(admit(&mut site, "urgent", priority(1)), [true; 2]);
    }
}

#[test]
fn on_a_node_with_several_cards_such_a_pod_is_still_reserved_at_once() {
    let mut site = Site::new(&[("a", &[16, 16])]);
    site.budget("budget", &["kept"], 0);
    site.run("kept", "a0", gib(1), priority(0));
    assert_eq!(admit(&mut site, "urgent", priority(1)), [true, false]);
}

#[test]
fn the_node_of_a_protected_pod_is_closed_for_as_long_as_a_sharing_pod_outranks_it() {
    let mut site = site();
    site.run("kept", "a0", gib(1), priority(0));
    assert_eq!(closed(&mut site, 1), [""; 0]);
    site.run("urgent", "b0", gib(1), priority(1));
    assert_eq!(closed(&mut site, 2), ["a"]);
    site.end("urgent");
    assert_eq!(closed(&mut site, 3), [""; 0]);
}

#[test]
fn while_an_outranked_one_is_open_and_unbound_all_nodes_close_and_the_urgent_pod_is_invited_only_later() {
    let mut site = site();
    for (name, node, rank) in [("kept", "a", 0), ("urgent", "b", 1)] {
        reserve(&mut site, name, node, rank);
        site.wait(name, gib(1), priority(rank));
    }
    let invited = |site: &mut Site, second| labelled(site, second, "invited.vramshare.io/urgent");
    assert_eq!(closed(&mut site, 10), ["a", "b"]);
    assert_eq!(invited(&mut site, 20), [""; 0], "its node is still open");
    site.cluster
        .apply_node(&node("b", json!({"metadata": {"labels": {"vramshare.io/invite-only": "true"}}})));
    assert_eq!(invited(&mut site, 22), [""; 0]);
    assert_eq!(invited(&mut site, 23), ["b"]);

    site.end("kept");
    assert_eq!(closed(&mut site, 30), [""; 0]);
}

#[test]
fn an_urgent_pod_is_not_invited_beside_a_protected_pod_that_the_agent_has_yet_to_book() {
    let mut site = site();
    let scheduled = json!({"type": "PodScheduled", "status": "True", "lastTransitionTime": at(0)});
    let bound = json!({"spec": {"nodeName": "b"}, "status": {"phase": "Pending", "conditions": [scheduled]}});
    site.wait("kept", gib(1), bound);
    reserve(&mut site, "urgent", "b", 1);
    site.wait("urgent", gib(1), priority(1));
    assert_eq!(labelled(&mut site, 5, "invited.vramshare.io/urgent"), [""; 0]);
    reserve(&mut site, "kept", "b", 0);
    assert_eq!(labelled(&mut site, 6, "invited.vramshare.io/urgent"), ["b"]);
}

#[test]
fn the_room_of_a_pod_deleted_during_its_bind_is_given_away_only_once_the_scheduler_has_forgotten_it() {
    let mut site = Site::new(&[("a", &[16, 16])]);
    site.budget("budget", &["kept"], 0);
    site.run("kept", "a0", gib(15), priority(0));
    site.run("other", "a1", gib(15), priority(0));
    reserve(&mut site, "deleted", "a", 0);
    site.wait("deleted", gib(1), priority(0));
    site.run("peer", "a1", gib(1), priority(1));
    site.pass(1);
    site.cluster.remove_pod("deleted");
    site.wait("urgent", gib(1), priority(1));

    site.pass(3);
    assert!(!site.runs("urgent"));
    site.pass(2);
    assert_eq!(site.card_of("urgent"), "a0");
    assert!(!site.runs("deleted"));
    assert_eq!(site.evicted, [""; 0], "the room was coming free by itself");
}
