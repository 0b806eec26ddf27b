//! Who is evicted for a pod of higher priority, and who is not.

use k8s_openapi::api::{core::v1::ResourceQuota, scheduling::v1::PriorityClass};
use serde_json::{Value, json};
use vramshare_shared::{
    Fraction,
    admission::{Proposal, warn_of_preemption},
    api::{Amount, Compute, Group, Request},
    plan::Planner,
};

use crate::{
    site::{Site, manifest, priority},
    support::{ABSENT, at, gib, object},
};

const NOBODY: [&str; 0] = [];

fn member(group: &str, size: u32, each: u64) -> Request {
    Request { group: Some(Group::new(group, size)), ..gib(each) }
}

fn with_cpu(priority: i32, cpus: u32) -> Value {
    json!({"spec": {"priority": priority, "overhead": {"cpu": cpus.to_string()}}})
}

/// Each pod is its name, its cards, its size and its priority.
fn site(nodes: &[(&str, &[u64])], pods: &[(&str, &str, u64, i32)]) -> Site {
    let mut site = Site::new(nodes);
    for (name, cards, size, rank) in pods {
        site.run(name, cards, Request { cards: cards.len() as u8 - 1, ..gib(*size) }, priority(*rank));
        site.second += 1;
    }
    site
}

fn two_full_cards() -> Site {
    site(&[("a", &[16, 16])], &[("p", "a0", 8, 0), ("q", "a0", 8, 0), ("r", "a1", 8, 0), ("s", "a1", 8, 0)])
}

#[test]
fn victims_are_on_one_card_and_are_the_lowest_then_the_fewest_then_the_youngest() {
    for (pods, victims) in [
        (&[("p", "a0", 16, 5), ("q", "a1", 8, 1), ("r", "a1", 8, 1)][..], &["q", "r"][..]),
        (&[("p", "a0", 16, 1), ("q", "a1", 8, 1), ("r", "a1", 8, 1)], &["p"]),
        (&[("p", "a0", 16, 1), ("q", "a1", 16, 1)], &["q"]),
        (&[("p", "a0", 16, 10), ("q", "a1", 12, 2), ("small", "a1", 4, 1)], &["q"]),
    ] {
        let mut site = site(&[("a", &[16, 16])], pods);
        site.wait("urgent", gib(12), priority(10));
        assert_eq!(site.preempt(), victims);
        assert!(site.runs("urgent") && site.claims().is_empty());
    }
}

#[test]
fn every_way_of_asking_preempts() {
    let half = Fraction::from_millionths(500_000).expect("it is a fraction");
    let mut picky = gib(8);
    picky.selector.uuids.extend(["GPU-a0".to_owned()]);
    for (request, victims) in [
        (Request::of(Amount::Fraction(half)), &["s"][..]),
        (Request::of(Amount::Whole), &["r", "s"]),
        (Request { cards: 2, ..gib(8) }, &["q", "s"]),
        (picky, &["q"]),
    ] {
        let mut site = two_full_cards();
        site.wait("urgent", request, priority(1));
        assert_eq!(site.preempt(), victims);
        assert!(site.runs("urgent"));
    }

    let (mut site, guaranteed) = (
        site(&[("a", &[16])], &[("idle", "a0", 1, 0)]),
        Compute::new(Some(Fraction::ONE - Fraction::TENTH), None),
    );
    site.run("busy", "a0", Request { compute: guaranteed, ..gib(1) }, priority(0));
    site.wait("urgent", Request { compute: guaranteed, ..gib(1) }, priority(1));
    assert_eq!(site.preempt(), ["busy"]);
}

#[test]
fn a_victim_on_two_cards_frees_both() {
    let mut site =
        site(&[("a", &[16; 4])], &[("p", "a0", 16, 0), ("pair", "a12", 16, 0), ("q", "a3", 16, 0)]);
    site.wait("urgent", Request { cards: 2, ..gib(16) }, priority(10));
    assert_eq!(site.preempt(), ["pair"]);
}

#[test]
fn nobody_is_evicted_for_a_pod_that_may_not_preempt_or_would_not_run() {
    let apart = json!({"topologyKey": "host", "labelSelector": {"matchLabels": {"name": "p"}}});
    for patch in [
        priority(0),
        json!({"spec": {"priority": 1, "preemptionPolicy": "Never"}}),
        json!({"spec": {"priority": 1}, "status": {"nominatedNodeName": "b"}}),
        json!({"spec": {"priority": 1, "schedulingGates": [{"name": "g"}]}}),
        json!({"spec": {"priority": 1, "nodeSelector": {"host": "b"}}}),
        json!({"spec": {"priority": 1, "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}}}}),
        with_cpu(1, 9),
        json!({"spec": {"priority": 1, "schedulerName": ABSENT}}),
        json!({"spec": {"priority": 1, "resourceClaims": [{"name": "nic", "resourceClaimName": "nic"}]}}),
        json!({"spec": {"priority": 1}, "status": {"conditions": [{"type": "PodScheduled", "reason": "SchedulerError"}]}}),
    ] {
        let mut site = two_full_cards();
        site.wait("urgent", gib(8), patch.clone());
        assert_eq!((site.preempt(), site.ledger_writes), (vec![], 0), "{patch}");
    }
    let mut site = two_full_cards();
    site.settings.preemption = false;
    site.wait("urgent", gib(8), priority(1));
    assert_eq!(site.preempt(), NOBODY);
}

#[test]
fn a_pod_that_the_waiters_affinity_needs_is_no_victim() {
    let (mut site, near) =
        (two_full_cards(), json!({"topologyKey": "host", "labelSelector": {"matchLabels": {"name": "s"}}}));
    let affinity = json!({"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [near]}});
    site.wait("urgent", gib(16), json!({"spec": {"priority": 1, "affinity": affinity}}));
    assert_eq!(site.preempt(), ["p", "q"]);
}

#[test]
fn the_cpu_of_lower_priorities_is_left_for_the_scheduler_to_take() {
    let mut site = site(&[("a", &[16, 16])], &[]);
    site.run("hog", "a0", gib(1), with_cpu(0, 8));
    site.wait("equal", gib(1), with_cpu(0, 1));
    site.wait("urgent", gib(1), with_cpu(1, 1));
    assert_eq!(site.preempt(), NOBODY);
    assert_eq!(["urgent", "equal"].map(|name| site.runs(name)), [true, false]);
}

#[test]
fn nobody_is_evicted_while_an_equal_that_is_slow_to_leave_has_the_cpu() {
    for (grace, victims) in [(3600, &[][..]), (30, &["s"])] {
        let mut site = two_full_cards();
        site.patch("p", with_cpu(1, 8));
        site.patch("p", json!({"metadata": {"deletionTimestamp": at(grace)}}));
        site.wait("urgent", Request { cards: 2, ..gib(8) }, with_cpu(1, 1));
        assert_eq!(site.preempt(), victims);
    }
}

#[test]
fn a_forged_claim_evicts_no_pod_that_the_waiter_does_not_outrank() {
    let mut site = two_full_cards();
    site.wait("urgent", gib(16), priority(1));
    site.pass(1);
    site.run("high", "a0", member("g", 2, 1), priority(5));
    site.change("a", |spec| spec.claims[0].victims = vec!["gone".into(), "high".into()]);
    site.pass(10);
    assert_eq!(site.evicted, NOBODY);
}

#[test]
fn a_group_is_spared_when_another_victim_leaves_first_and_that_is_enough() {
    let mut site = site(&[("a", &[16, 16])], &[("single", "a0", 12, 0), ("high", "a1", 16, 1)]);
    ["m1", "m2"].iter().for_each(|name| site.run(name, "a0", member("g", 2, 2), priority(0)));
    site.wait("urgent", gib(16), priority(1));
    site.pass(1);
    ["single", "high"].iter().for_each(|name| site.end(name));
    assert_eq!((site.preempt(), site.runs("urgent")), (vec![], true));
}

#[test]
fn the_room_goes_to_the_waiter_though_a_replacement_or_an_older_equal_comes_first() {
    let mut site = two_full_cards();
    site.wait("older", gib(8), json!({"spec": {"priority": 1, "preemptionPolicy": "Never"}}));
    site.pass(1);
    site.wait("urgent", gib(16), priority(1));
    site.pass(2);
    site.end("r");
    site.wait("replacement", gib(8), priority(0));
    site.pass(2);
    assert!(
        site.told["replacement"].ends_with("its free memory is claimed by pod ns/urgent"),
        "{:?}",
        site.told
    );
    assert_eq!(site.told["urgent"], "has claimed a/1, and waits for 2 pods of lower priority to leave");
    site.end("s");
    site.pass(1);
    assert_eq!(["urgent", "older", "replacement"].map(|name| site.runs(name)), [true, false, false]);
}

#[test]
fn several_urgent_pods_each_get_their_own_victims_and_share_a_large_one() {
    let mut site =
        site(&[("a", &[16, 16, 16])], &[("p", "a0", 16, 0), ("q", "a1", 16, 0), ("r", "a2", 16, 0)]);
    ["x", "y", "z"].iter().for_each(|name| site.wait(name, gib(8), priority(1)));
    assert_eq!(site.preempt(), ["q", "r"]);
    assert!(["x", "y", "z"].iter().all(|name| site.runs(name)));
}

#[test]
fn budgets_are_counted_for_all_victims_together() {
    for (budgets, size, victims) in [
        (&[(&["s"][..], 0)][..], 16, &["p", "q"][..]),
        (&[(&["s"], 0)], 8, &["r"]),
        (&[(&["r", "s"], 1)], 16, &["p", "q"]),
        (&[(&["r", "s"], 2)], 16, &["r", "s"]),
        (&[(&["s"], 1), (&["s"], 1)], 16, &["p", "q"]),
        (&[(&["p", "q", "r", "s"], 1)], 16, &[]),
    ] {
        let mut site = two_full_cards();
        budgets
            .iter()
            .enumerate()
            .for_each(|(at, (pods, allowed))| site.budget(&format!("b{at}"), pods, *allowed));
        site.wait("urgent", gib(size), priority(1));
        assert_eq!(site.preempt(), victims, "{budgets:?}");
        assert_eq!(
            site.told["urgent"].ends_with("it cannot preempt: the disruption budget ns/b0 does not allow it"),
            victims.is_empty()
        );
    }
}

#[test]
fn two_waiters_do_not_spend_one_allowance_twice() {
    let mut site = two_full_cards();
    site.budget("b", &["p", "q", "r", "s"], 1);
    ["x", "y"].iter().for_each(|name| site.wait(name, gib(8), priority(1)));
    site.pass(2);
    assert_eq!((site.evicted.len(), site.claims().len()), (1, 1));
}

#[test]
fn a_group_goes_whole_or_not_at_all() {
    let groups = || {
        let mut site =
            site(&[("a", &[16, 16]), ("b", &[16, 16])], &[("fixed", "b1", 16, 9), ("single", "a1", 16, 5)]);
        [("m1", "a0"), ("m2", "b0")]
            .iter()
            .for_each(|(name, card)| site.run(name, card, member("g", 2, 16), priority(0)));
        site.wait("urgent", gib(16), priority(9));
        site
    };
    assert_eq!(groups().preempt(), ["m1", "m2"]);
    let mut site = groups();
    site.budget("b", &["m2"], 0);
    assert_eq!(site.preempt(), ["single"]);
    let mut site = groups();
    site.patch("m1", priority(9));
    assert_eq!(site.preempt(), ["single"]);

    // The leader stops after the first member, whose card would be enough.
    let mut site = groups();
    (0..2).for_each(|_| site.pass_evicting(1));
    site.planner = Planner::default();
    site.end("m1");
    site.pass(2);
    assert_eq!((site.runs("urgent"), site.evicted), (true, vec!["m1".into(), "m2".into()]));
}

#[test]
fn a_group_preempts_for_all_its_members_or_for_none() {
    for (size, distinct_cards, victims) in [
        (2, true, &["q", "s"][..]),
        (3, true, &[]),
        (2, false, &["r", "s"]),
        (3, false, &["q", "r", "s"]),
        (5, false, &[]),
    ] {
        let (mut site, group) = (two_full_cards(), Some(Group { distinct_cards, ..Group::new("g", size) }));
        (0..size).for_each(|n| {
            site.wait(&format!("m{n}"), Request { group: group.clone(), ..gib(8) }, priority(1))
        });
        assert_eq!(site.preempt(), victims);
        assert_eq!((site.runs("m0"), site.claims()), (!victims.is_empty(), vec![]));
    }
}

#[test]
fn a_new_leader_keeps_the_claim_and_chooses_no_further_victims() {
    let mut site = two_full_cards();
    site.wait("urgent", gib(16), priority(1));
    (0..2).for_each(|_| site.pass_evicting(1));
    for _ in 0..20 {
        site.planner = Planner::default();
        site.pass(1);
    }
    assert_eq!((site.claims(), site.preempt()), (vec!["urgent GPU-a1".into()], vec!["r".into(), "s".into()]));
}

#[test]
fn a_victim_that_is_no_longer_needed_is_spared() {
    let mut site = site(
        &[("a", &[16, 16])],
        &[("p", "a0", 16, 1), ("high", "a1", 4, 1), ("r", "a1", 6, 0), ("s", "a1", 6, 0)],
    );
    site.wait("urgent", gib(10), priority(1));
    site.pass(1);
    site.end("high");
    assert_eq!(site.preempt(), ["s"]);
}

#[test]
fn a_victim_that_never_exits_costs_one_timeout_and_then_another_card_is_taken() {
    let mut site = two_full_cards();
    site.wait("urgent", gib(16), priority(1));
    site.pass(60);
    assert_eq!(std::mem::take(&mut site.evicted), ["r", "s"]);
    site.pass(25);
    assert_eq!(site.preempt(), ["p", "q"]);
    assert!(site.runs("urgent"));
}

#[test]
fn a_claim_goes_with_its_pod_or_when_the_pod_fits_elsewhere() {
    for leaving in [&["urgent"][..], &["p", "q"]] {
        let mut site = two_full_cards();
        site.wait("urgent", gib(16), priority(1));
        site.pass(1);
        assert_eq!(site.claims(), ["urgent GPU-a1"]);
        leaving.iter().for_each(|name| site.end(name));
        site.pass(2);
        assert_eq!((site.claims(), site.evicted), (vec![], vec![]));
    }
}

#[test]
fn a_system_class_preempts_only_in_kube_system_or_where_a_quota_names_it() {
    let class = "system-node-critical";
    for (namespace, scope, pods, victims) in [
        ("ns", None, "9", &[][..]),
        ("ns", Some(("NotIn", class)), "9", &[]),
        ("ns", Some(("In", "other")), "9", &[]),
        ("ns", Some(("In", class)), "0", &[]),
        ("ns", Some(("In", class)), "9", &["s"]),
        ("kube-system", None, "9", &["s"]),
    ] {
        let mut site = two_full_cards();
        let scope = scope.map(|(operator, class)| json!({"scopeName": "PriorityClass", "operator": operator, "values": [class]}));
        let spec =
            json!({"hard": {"pods": pods}, "scopeSelector": {"matchExpressions": Vec::from_iter(scope)}});
        site.cluster.apply(&object::<ResourceQuota>(
            json!({"metadata": {"namespace": "ns", "name": "q"}, "spec": spec}),
        ));
        let spec = json!({"priority": 2_000_001_000, "priorityClassName": class});
        site.wait("urgent", gib(8), json!({"metadata": {"namespace": namespace}, "spec": spec}));
        assert_eq!(site.preempt(), victims);
        assert_eq!(
            site.told["urgent"].ends_with("unless a quota of the namespace allows it"),
            victims.is_empty()
        );
    }
}

#[test]
fn a_budget_keeps_an_unready_pod_only_where_kubernetes_would() {
    let always = json!({"spec": {"unhealthyPodEvictionPolicy": "AlwaysAllow"}});
    let healthy = |current: i32| json!({"status": {"desiredHealthy": 1, "currentHealthy": current}});
    let (unready, ready) =
        (json!({"phase": "Running"}), json!({"conditions": [{"type": "Ready", "status": "True"}]}));
    let pending = |reason| json!({"phase": "Pending", "containerStatuses": [{"state": {"waiting": {"reason": reason}}}]});
    for (budget, status, goes) in [
        (&always, &unready, true),
        (&always, &ready, false),
        (&healthy(1), &unready, true),
        (&healthy(0), &unready, false),
        (&healthy(0), &pending("ImagePullBackOff"), true),
        (&always, &pending("ContainerCreating"), false),
    ] {
        let mut site = Site::new(&[("a", &[16])]);
        site.run("p", "a0", gib(16), json!({"status": status}));
        site.budget_with("b", &["p"], budget.clone());
        site.wait("urgent", gib(8), priority(1));
        assert_eq!(!site.preempt().is_empty(), goes, "{budget} {status}");
    }
}

#[test]
fn the_author_of_a_pod_or_a_rollout_is_told_who_would_be_evicted() {
    let mut site = two_full_cards();
    site.end("s");
    site.run("foreign", "a1", gib(8), json!({"metadata": {"namespace": "other"}}));
    let limits = [json!({"vramshare.io/gpu-mem": "16Gi"})];
    let victims = "pod r, 1 pod of lower priority outside this namespace";
    assert_eq!(
        site.warnings(manifest(&limits, priority(1))),
        format!("the pod does not fit, and will evict {victims}")
    );
    assert!(site.warnings(manifest(&limits, priority(0))).starts_with("the pod will wait"));

    site.cluster.apply(&object::<PriorityClass>(json!({"metadata": {"name": "high"}, "value": 1})));
    let template = manifest(&limits, json!({"spec": {"priorityClassName": "high"}}));
    let pod = Proposal::read(template, "ns", &site.settings).unwrap().facts("").unwrap();
    let pod = site.cluster.with_priority(pod);
    let before = json!({"kind": "Deployment", "spec": {"replicas": 4, "template": 1}});
    let after = |spec: Value| {
        let workload = json!({"kind": "Deployment", "spec": spec});
        warn_of_preemption(&site.cluster, &site.settings, [&before, &workload], &pod, at(9))
    };
    assert_eq!(
        [3, 4, 5].map(|replicas| after(json!({"replicas": replicas, "template": 1}))),
        [None, None, Some(format!("its new pods do not fit, and would evict {victims}"))]
    );
    let warning = |strategy: Value| after(json!({"replicas": 4, "template": 2, "strategy": strategy}));
    let said = warning(json!({})).unwrap();
    assert!(said.contains(&format!("would evict {victims}; to avoid that, set maxSurge: 0")), "{said}");
    assert!(
        warning(json!({"rollingUpdate": {"maxSurge": "50%"}}))
            .unwrap()
            .contains("evict pod p, pod q, pod r, 1 pod")
    );
    assert_eq!(
        [json!({"rollingUpdate": {"maxSurge": 0}}), json!({"type": "Recreate"})].map(warning),
        [None, None]
    );
}

#[test]
fn what_a_victim_uses_beyond_its_booking_goes_with_it_and_with_no_other() {
    let mut site = Site::new(&[("a", &[40])]);
    site.run("greedy", "a0", gib(6), priority(1));
    site.run("modest", "a0", gib(2), priority(0));
    site.change("a", |spec| {
        let seen = json!({"kind": "OverShare", "card": "GPU-a0", "usedMib": 36 * 1024, "seenAt": "2027-01-15T08:00:00.000000Z"});
        spec.reservations[0].violation = serde_json::from_value(seen).unwrap();
        spec.cards[0].outside_mib = vramshare_shared::Mib::gib(30);
    });
    site.wait("urgent", gib(16), priority(10));
    assert_eq!(site.preempt(), ["greedy"]);
}

#[test]
fn a_pods_condition_names_no_budget_of_another_namespace() {
    let mut site = Site::new(&[("a", &[16])]);
    site.run("guarded", "a0", gib(16), priority(0));
    site.budget("secret", &["guarded"], 0);
    site.wait("urgent", gib(1), json!({"metadata": {"namespace": "other"}, "spec": {"priority": 10}}));
    site.pass(3);
    assert!(
        site.told["urgent"].ends_with("a disruption budget of another namespace does not allow it"),
        "{:?}",
        site.told
    );
}

#[test]
fn a_pod_of_a_class_that_a_quota_forbids_is_denied_and_a_misspelt_scheduler_is_doubted() {
    let mut site = Site::new(&[("a", &[16])]);
    let scope = json!({"scopeName": "PriorityClass", "operator": "In", "values": ["production"]});
    let spec = json!({"hard": {"pods": "0"}, "scopeSelector": {"matchExpressions": [scope]}});
    site.cluster
        .apply(&object::<ResourceQuota>(json!({"metadata": {"namespace": "ns", "name": "q"}, "spec": spec})));
    let pod = |spec: Value| manifest(&[json!({"vramshare.io/gpu-mem": "1Gi"})], json!({"spec": spec}));
    let denial = site.denial(pod(json!({"priorityClassName": "production"})));
    assert!(denial.starts_with("the quota ns/q allows no pods of the PriorityClass production"), "{denial}");
    assert_eq!(site.cluster.quotas().unforeseen("ns").count(), 0);

    assert_eq!(site.warnings(pod(json!({"priorityClassName": "batch", "schedulerName": "volcano"}))), "");
    let warning = site.warnings(pod(json!({"schedulerName": "defualt-scheduler"})));
    assert!(warning.ends_with("evicts nobody; did you mean default-scheduler?"), "{warning}");
}
