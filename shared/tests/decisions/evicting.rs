//! Who is evicted for using a card beyond a booking, and from a card that has failed.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use serde_json::{Value, json};
use vramshare_shared::{
    Mib,
    api::{AgentState, Fault, FaultReason, PodRef, Stray, Violation, ViolationKind},
    enforcement::{Enforcement, FailedCardEviction},
};

use crate::{
    site::Site,
    support::{at, gib, pod},
};

fn owned_by(kind: &str) -> Value {
    json!({"metadata": {"ownerReferences": [{"apiVersion": "v1", "kind": kind, "name": "o", "uid": "o", "controller": true}]}})
}

fn seen(kind: ViolationKind, used: u64) -> Violation {
    Violation { kind, card: "GPU-a0".into(), used_mib: Mib::gib(used), seen_at: MicroTime(at(0)) }
}

/// `large` and `small` have booked 1 GiB each, and use 9 and 2. `stray` has no share, is in another namespace, and uses 4.
fn crowded(short: u64) -> Site {
    let mut site = Site::new(&[("a", &[40])]);
    for (name, size) in [("small", 1), ("large", 1), ("neighbour", 30)] {
        site.run(name, "a0", gib(size), json!({}));
    }
    site.add(json!(pod("stray", json!({"metadata": {"namespace": "other"}, "spec": {"nodeName": "a"}}))));
    site.change("a", |spec| {
        for (held, used) in spec.reservations.iter_mut().zip([2, 9]) {
            held.violation = Some(Box::new(seen(ViolationKind::OverShare, used)));
        }
        let pod = PodRef { name: "stray".into(), uid: "stray".into() };
        spec.strays.push(Stray {
            namespace: "other".into(),
            pod,
            violation: seen(ViolationKind::NoShare, 4),
        });
        spec.cards[0].short_mib = Mib::gib(short);
    });
    site
}

fn victims(mut site: Site) -> Vec<String> {
    site.pass(5);
    site.evicted
}

#[test]
fn by_default_the_largest_excess_goes_first_and_no_more_go_than_make_up_the_shortfall() {
    assert_eq!(victims(crowded(0)), [""; 0]);
    assert_eq!(victims(crowded(5)), ["large"]);
    assert_eq!(victims(crowded(11)), ["large", "stray"]);
    assert_eq!(victims(crowded(30)), ["large", "stray", "small"]);
}

#[test]
fn a_namespaces_label_beats_the_policy_and_one_that_means_nothing_does_not() {
    let with = |policy, label: &str, short| {
        let mut site = crowded(short);
        site.settings.enforcement = policy;
        site.label_namespace(json!({"vramshare.io/enforcement": label}));
        victims(site)
    };
    assert_eq!(with(Enforcement::Protect, "warn", 3), ["stray"]);
    assert_eq!(with(Enforcement::Protect, "Evict", 0), ["large", "small"]);
    assert_eq!(with(Enforcement::Warn, "protect", 3), ["large"]);
    assert_eq!(with(Enforcement::Evict, "protect", 0), ["stray"]);
    assert_eq!(with(Enforcement::Protect, "wran", 3), ["large"]);
}

#[test]
fn the_next_offender_goes_where_the_first_is_a_daemon_or_has_a_budget() {
    let mut site = crowded(3);
    site.patch("large", owned_by("DaemonSet"));
    assert_eq!(victims(site), ["stray"]);

    // The API server will refuse the first.
    let mut site = crowded(3);
    site.budget("kept", &["large"], 0);
    site.pass(1);
    assert_eq!(site.evicted, ["large", "stray"]);
}

#[test]
fn nobody_is_evicted_on_an_old_reading_and_the_agent_is_asked_for_a_new_one() {
    let mut site = crowded(11);
    site.second = 20;
    site.pass(5);
    let spec = site.cluster.node("a").and_then(|node| node.spec()).unwrap();
    assert_eq!(spec.offenders().map(|it| &*it.pod.name).collect::<Vec<_>>(), ["small"]);
    assert_eq!((spec.cards[0].short_mib, &site.evicted[..]), (Mib::ZERO, &[][..]));
}

#[test]
fn by_default_only_pods_that_will_be_replaced_leave_a_card_that_stays_failed() {
    use FailedCardEviction::*;
    for (choice, fault, agent, victims) in [
        (FailedCardEviction::default(), FaultReason::Unhealthy, AgentState::Serving, &["replica", "job"][..]),
        (Replaceable, FaultReason::Lost, AgentState::NoDriver, &[]),
        (All, FaultReason::Unhealthy, AgentState::Serving, &["replica", "job", "daemon", "bare"]),
        (None, FaultReason::Unhealthy, AgentState::Serving, &[]),
        (All, FaultReason::Excluded, AgentState::Serving, &[]),
    ] {
        let mut site = Site::new(&[("a", &[16, 16])]);
        site.run("elsewhere", "a0", gib(1), owned_by("ReplicaSet"));
        for (name, owner) in [("replica", "ReplicaSet"), ("job", "Job"), ("daemon", "DaemonSet")] {
            site.run(name, "a1", gib(1), owned_by(owner));
        }
        site.run("bare", "a1", gib(1), json!({}));
        site.settings.failed_cards = choice;
        site.change("a", |spec| {
            (spec.cards[1].fault, spec.agent.state) = (Some(Fault::new(fault, "words")), agent)
        });
        site.pass(29);
        assert_eq!(site.evicted, [""; 0]);
        site.pass(5);
        assert_eq!(site.evicted, victims, "{choice:?} {fault:?}");
    }
}
