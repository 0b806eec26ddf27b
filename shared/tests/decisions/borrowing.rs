//! Who may borrow, where pods go beside borrowers, and who is evicted when a loan is needed.

use serde_json::{Value, json};
use vramshare_shared::{
    Mib,
    admission::{Proposal, keep_decision},
};

use crate::{
    site::{Site, annotated, manifest, priority},
    support::{ABSENT, admitted, gib, merge, node},
};

const LIMIT: &str = "vramshare.io/gpu-mem-limit";

pub fn limited(limit: &str) -> Value {
    annotated(json!({LIMIT: limit}))
}

pub fn asking(size: &str, patch: Value) -> Value {
    manifest(&[json!({"vramshare.io/gpu-mem": size})], patch)
}

pub fn site() -> Site {
    Site::new(&[("a", &[16])]).with_loans()
}

fn limit_given(site: &mut Site, pod: Value) -> Value {
    site.admit(pod).expect("it is admitted").object["metadata"]["annotations"][LIMIT].clone()
}

#[test]
fn a_bare_pods_request_is_booked_and_its_limit_becomes_the_annotation_however_often_it_is_sent() {
    let (mut site, mut written) = (site(), asking("12Gi", json!({})));
    written["spec"]["containers"][0]["resources"]["requests"]["vramshare.io/gpu-mem"] = "2Gi".into();
    let stored = site.admit(written.clone()).unwrap().object;
    for pod in [stored.clone(), site.admit(stored.clone()).unwrap().object] {
        let resources = &pod["spec"]["containers"][0]["resources"];
        assert_eq!(["requests", "limits"].map(|list| &resources[list]["vramshare.io/gpu-mem"]), ["2Gi"; 2]);
        assert_eq!(pod["metadata"]["annotations"][LIMIT], "12Gi");
    }
    let mut stored = site.admit(stored).unwrap().object;
    merge(&mut stored, limited("4Gi"));
    let mut applied = stored.clone();
    applied["spec"]["containers"][0]["resources"]["limits"]["vramshare.io/gpu-mem"] = "12Gi".into();
    assert_eq!(keep_decision(applied, stored.clone(), &site.settings), Some(stored));

    let mut template = Proposal::read(written.clone(), "ns", &site.settings).unwrap();
    template.vet_workload(&site.cluster, &json!({"kind": "Deployment"}), &site.settings);
    assert!(template.asked().unwrap_err().0.contains("the limit in the pod's annotation"));
    merge(&mut written, limited("8Gi"));
    assert!(site.denial(written).contains("keep one of the two"));
}

#[test]
fn a_namespace_gives_bounds_and_forbids_limits() {
    let mut site = site();
    site.label_namespace(
        json!({"vramshare.io/default-gpu-mem-limit": "12Gi", "vramshare.io/max-gpu-mem": "10Gi"}),
    );
    assert_eq!(limit_given(&mut site, asking("2Gi", json!({}))), "10Gi");
    assert_eq!(limit_given(&mut site, asking("2Gi", limited("2Gi"))), "2Gi");
    assert_eq!(limit_given(&mut site, asking("10Gi", json!({}))), Value::Null);
    assert!(site.denial(asking("2Gi", limited("11Gi"))).contains("max-gpu-mem allows one pod 10 GiB"));
    assert!(site.denial(asking("2Gi", limited("1Gi"))).contains("below its request of 2 GiB"));
    assert!(site.denial(asking("2Gi", limited("8"))).contains("write vramshare.io/gpu-mem-limit: 8Gi"));

    site.run("p", "a0", gib(2), limited("8Gi"));
    site.pass(2);
    assert_eq!(site.reservation("p").stretch.limit_mib, Some(Mib::gib(8)));
    site.label_namespace(
        json!({"vramshare.io/default-gpu-mem-limit": "12Gi", "vramshare.io/borrowing": "false"}),
    );
    site.pass(2);
    assert_eq!(site.reservation("p").stretch.limit_mib, None);
    assert_eq!(limit_given(&mut site, asking("2Gi", json!({}))), Value::Null);
    assert!(site.warnings(asking("2Gi", limited("8Gi"))).contains("vramshare.io/borrowing forbids"));
}

/// Each pod has booked 2 GiB of card a0, and uses all of a loan of this many. The card has lent all that it has.
pub fn lend(site: &mut Site, pods: &[(&str, u64, i32, bool)]) {
    for &(name, loan, rank, idle) in pods {
        let mut patch = priority(rank);
        merge(&mut patch, limited("16Gi"));
        site.run(name, "a0", gib(2), patch);
        site.change("a", |spec| {
            let held = spec.reservations.last_mut().expect("it has one");
            (held.loans, held.idle) =
                (vramshare_shared::api::Shares::from_iter([("GPU-a0".into(), Mib::gib(loan))]), idle);
            held.stretch.limit_mib = Some(Mib::gib(16));
            spec.cards[0].lendable_mib = spec.unbooked(&spec.cards[0]);
        });
    }
}

/// A new pod comes, and the agent finds every loan in use.
fn victims(mut site: Site, size: u64, patch: Value) -> Site {
    site.reserve("new", "a0", &gib(size));
    site.wait("new", gib(size), patch);
    site.pass(2);
    assert_eq!(site.evicted, [""; 0], "the agent has not yet taken back what is unused");
    site.change("a", |spec| spec.reservations.iter_mut().for_each(|held| held.recalled = held.is_started()));
    site.pass(9);
    site
}

#[test]
fn the_idle_go_first_then_the_lowest_priority_then_the_largest_loan_and_no_more_than_needed() {
    let evicted = |pods: &[_], size| {
        let mut site = site();
        lend(&mut site, pods);
        victims(site, size, json!({})).evicted
    };
    assert_eq!(evicted(&[("idle", 1, 9, true), ("low", 3, 0, false), ("large", 6, 5, false)], 3), ["idle"]);
    assert_eq!(evicted(&[("high", 1, 9, false), ("low", 3, 0, false), ("large", 6, 5, false)], 3), ["low"]);
    assert_eq!(
        evicted(&[("small", 1, 0, false), ("mid", 3, 0, false), ("large", 6, 0, false)], 3),
        ["large"]
    );
    assert_eq!(evicted(&[("idle", 1, 0, true), ("mid", 3, 0, false), ("large", 6, 0, false)], 8), ["large"]);
    assert_eq!(
        evicted(&[("idle", 1, 0, true), ("mid", 3, 0, false), ("large", 6, 0, false)], 10),
        ["idle", "large"]
    );
}

#[test]
fn the_victim_learns_what_to_ask_for_and_the_new_pod_why_it_waits() {
    let mut site = site();
    lend(&mut site, &[("p", 7, 0, false)]);
    let site = victims(site, 10, json!({}));
    assert!(site.notices["p"].ends_with("a request of 9 GiB in place of 2 GiB would have been safe"));
    assert!(
        site.told["new"].ends_with("the pods that borrowed its memory have given it back"),
        "{:?}",
        site.told
    );
}

#[test]
fn nobody_is_evicted_for_a_pod_that_no_scheduler_tries() {
    let mut site = site();
    lend(&mut site, &[("p", 7, 0, false)]);
    assert_eq!(victims(site, 10, json!({"spec": {"schedulerName": ABSENT}})).evicted, [""; 0]);
}

#[test]
fn a_budget_ends_a_pods_borrowing_and_what_it_has_already_counts_as_booked() {
    let mut site = site();
    lend(&mut site, &[("p", 7, 0, false)]);
    site.budget("b", &["p"], 1);
    site.pass(2);
    assert_eq!(site.reservation("p").stretch.limit_mib, None);
    assert!(site.resized["p"].contains("a disruption budget"));
    site.wait("new", gib(8), json!({}));
    site.pass(5);
    assert!(!site.runs("new") && site.evicted.is_empty());
}

#[test]
fn a_budget_that_comes_after_the_booking_costs_the_new_pod_its_place_and_no_more() {
    let mut site = site();
    lend(&mut site, &[("p", 10, 0, false)]);
    site.budget("b", &["p"], 0);
    let mut site = victims(site, 10, json!({}));
    assert!(!site.reservation("p").stretch.protected && site.told["new"].contains("borrowed"));
    site.pass(130);
    assert!(site.reservation("p").stretch.protected && !site.runs("new") && site.evicted.is_empty());
    assert_eq!(site.cluster.growth("ns"), Mib::gib(11));
}

#[test]
fn a_pod_that_comes_back_to_its_first_node_waits_for_the_loans_there() {
    let mut site = site();
    lend(&mut site, &[("p", 7, 0, false)]);
    site.cluster
        .apply_node(&node("a", json!({"metadata": {"labels": {"revoked.vramshare.io/new": "true"}}})));
    let pinned = json!({"spec": json!(admitted("new", gib(10), Some("a".into()), Mib::gib(10)))["spec"]});
    assert_eq!(victims(site, 10, pinned).evicted, ["p"]);
}

#[test]
fn a_pod_goes_where_it_takes_nothing_back_and_is_pinned_only_where_nothing_may_be_lent() {
    let place = |cards: &[u64], size| {
        let mut site = Site::new(&[("a", cards)]).with_loans();
        lend(&mut site, &[("p", 7, 0, false)]);
        site.admit(asking(size, annotated(json!({"vramshare.io/policy": "pack"})))).unwrap().object["metadata"]["annotations"]
            ["vramshare.io/gpu-index"]
            .clone()
    };
    assert_eq!(
        [place(&[16, 16], "10Gi"), place(&[16], "10Gi"), place(&[16], "1Gi")],
        [json!("1"), json!(null), json!(null)]
    );
}

#[test]
fn borrowers_are_packed_only_while_all_can_reach_their_limits_and_are_then_spread() {
    let mut site = Site::new(&[("a", &[16, 16])]).with_loans();
    let names = ["p1", "p2", "p3", "p4", "p5", "p6", "p7", "p8"];
    for name in names {
        site.wait(name, gib(2), limited("5Gi"));
        site.pass(1);
    }
    assert_eq!(names.map(|name| site.card_of(name)), ["a0", "a0", "a0", "a1", "a1", "a1", "a0", "a1"]);
}
