//! Consolidation and `rebalance`: which pods are moved, and when none is.

use serde_json::{Value, json};
use vramshare_shared::{SignedDuration, plan::Planner, pools::Emptying};

use crate::{
    site::Site,
    support::{at, gib, merge},
};

/// A ready pod of a controller of this kind and name.
fn of(kind: &str, owner: &str, more: Value) -> Value {
    let owner =
        json!({"apiVersion": "apps/v1", "kind": kind, "name": owner, "uid": owner, "controller": true});
    let mut patch = json!({"metadata": {"ownerReferences": [owner]}, "status": {"conditions": [{"type": "Ready", "status": "True"}]}});
    merge(&mut patch, more);
    patch
}

fn replica(owner: &str) -> Value {
    of("ReplicaSet", owner, json!({}))
}

/// Node `a` has three halves that cannot move, and `b` has `p`.
fn two_nodes(p: Value) -> Site {
    let mut site = Site::new(&[("a", &[16, 16]), ("b", &[16, 16])]).with_pool(2);
    (site.settings.consolidate, site.settings.consolidate_after) = (true, SignedDuration::from_secs(60));
    ["a0", "a0", "a1"]
        .iter()
        .enumerate()
        .for_each(|(n, card)| site.run(&format!("bare{n}"), card, gib(8), json!({})));
    site.run("p", "b0", gib(8), p);
    site
}

/// Each evicted pod ends and is replaced, under its name with an `x` more. Its owner is the name's first letter.
fn live(site: &mut Site, size: u64, seconds: i64) -> Vec<String> {
    let mut moved = Vec::new();
    for _ in 0..seconds {
        site.pass(1);
        for name in std::mem::take(&mut site.evicted) {
            site.end(&name);
            site.wait(&format!("{name}x"), gib(size), replica(&name[..1]));
            moved.push(name);
        }
    }
    moved
}

#[test]
fn a_thin_node_is_emptied_once_its_pods_have_settled_and_nothing_moves_again() {
    let mut site = two_nodes(replica("p"));
    assert_eq!(live(&mut site, 8, 59), [""; 0]);
    assert_eq!(live(&mut site, 8, 5000), ["p"]);
    assert_eq!((site.card_of("px"), site.claims()), ("a1".into(), vec![]));
    assert!(site.placeholders().is_empty());
}

#[test]
fn the_room_is_held_for_the_replacement_and_a_new_leader_goes_on() {
    let mut site = two_nodes(replica("p"));
    while site.evicted.is_empty() {
        site.pass(1);
        assert!(site.second < 100);
    }
    site.planner = Planner::default();
    site.wait("intruder", gib(8), json!({}));
    site.pass(2);
    live(&mut site, 8, 5);
    assert_eq!(site.card_of("px"), "a1");
    assert!(site.card_of("intruder").starts_with('b'), "it gets the node that was to be emptied");
}

#[test]
fn bare_pods_jobs_scratch_data_annotations_and_budgets_keep_a_node() {
    let noted =
        |key: &str, value: &str| of("ReplicaSet", "p", json!({"metadata": {"annotations": {key: value}}}));
    for patch in [
        json!({}),
        of("Job", "p", json!({})),
        of("ReplicaSet", "p", json!({"spec": {"volumes": [{"name": "v", "emptyDir": {}}]}})),
        of("ReplicaSet", "p", json!({"spec": {"nodeSelector": {"host": "b"}}})),
        noted("karpenter.sh/do-not-disrupt", "true"),
        noted("cluster-autoscaler.kubernetes.io/safe-to-evict", "false"),
    ] {
        let mut site = two_nodes(patch.clone());
        assert!(live(&mut site, 8, 200).is_empty() && site.ledger_writes == 0, "{patch}");
    }
    let mut site = two_nodes(replica("p"));
    site.budget("budget", &["p"], 0);
    assert!(live(&mut site, 8, 200).is_empty() && site.ledger_writes == 0);
    site.budget("budget", &["p"], 1);
    assert_eq!(live(&mut site, 8, 200), ["p"]);
}

#[test]
fn no_pod_moves_unless_all_have_room_or_while_consolidation_is_off() {
    let mut site = two_nodes(replica("p"));
    site.run("q", "b1", gib(8), replica("q"));
    assert_eq!(live(&mut site, 8, 200), [""; 0]);
    site.end("q");
    site.settings.consolidate = false;
    assert_eq!(live(&mut site, 8, 200), [""; 0]);
}

#[test]
fn an_unready_sibling_holds_the_move_up_until_it_is_given_up() {
    let mut site = two_nodes(replica("p"));
    site.patch("bare0", of("ReplicaSet", "p", json!({"status": {"conditions": []}})));
    assert!(live(&mut site, 8, 100).is_empty() && !site.claims().is_empty());
    assert!(live(&mut site, 8, 700).is_empty() && site.claims().is_empty());
}

#[test]
fn no_second_replica_goes_when_the_first_is_not_replaced() {
    let mut site = two_nodes(replica("p"));
    site.end("bare2");
    site.run("q", "b0", gib(8), replica("p"));
    site.pass(100);
    let first = site.evicted.clone();
    site.end(&first[0]);
    site.pass(3000);
    assert_eq!((site.evicted.len(), site.claims()), (1, vec![]));
}

#[test]
fn a_replacement_that_takes_its_siblings_room_does_not_end_the_emptying() {
    let mut site = two_nodes(replica("p"));
    site.end("bare2");
    site.run("q", "b0", gib(8), replica("p"));
    site.pass(100);
    let first = site.evicted.remove(0);
    site.change("a", |spec| spec.claims.retain(|claim| claim.victims.contains(&first)));
    site.run("early", "a1", gib(8), replica("p"));
    site.end(&first);
    site.pass(10);
    assert_eq!(site.evicted, [if first == "p" { "q" } else { "p" }]);
}

#[test]
fn a_pod_that_fits_nowhere_does_not_stop_consolidation() {
    let mut site = two_nodes(replica("p"));
    site.wait("huge", gib(1), json!({"spec": {"overhead": {"cpu": "200"}}}));
    assert_eq!(live(&mut site, 8, 200), ["p"]);
}

#[test]
fn rebalance_frees_a_card_that_a_waiting_pod_has_claimed() {
    let mut site = Site::new(&[("a", &[16, 16])]);
    ["a0", "a1"].iter().for_each(|card| site.run(card, card, gib(3), replica("a")));
    site.wait("large", gib(16), json!({}));
    site.pass(301);
    assert_eq!(site.claims().len(), 1);
    let (card, _) = Emptying::of_a_card(&site.cluster, at(301)).unwrap();
    site.change(&card.node, |spec| spec.claims.push(card.claim.clone()));
    assert!(live(&mut site, 3, 60).len() == 1 && site.runs("large"));
}

#[test]
fn many_thin_nodes_end_as_the_fewest_and_stay_so() {
    let names = ["a", "b", "c", "d", "e", "f"];
    let mut site = Site::new(&names.map(|name| (name, &[16; 2][..]))).with_pool(2);
    site.settings.consolidate = true;
    for (name, card) in names.iter().flat_map(|name| [(name, 0), (name, 1)]) {
        site.run(&format!("{name}{card}"), &format!("{name}{card}"), gib(5), replica(name));
    }
    live(&mut site, 5, 600);
    assert_eq!(site.cluster.nodes().filter(|node| !node.is_vacant()).count(), 2);
    assert_eq!(live(&mut site, 5, 5000), [""; 0]);
}

#[test]
fn rebalance_makes_one_card_of_four_pods_of_three_gib_on_two() {
    let mut site = Site::new(&[("a", &[16, 16]), ("b", &[16])]);
    ["a0", "a0", "a1", "a1"]
        .iter()
        .enumerate()
        .for_each(|(n, card)| site.run(&format!("p{n}"), card, gib(3), replica("p")));
    let steps: Vec<_> = Emptying::rebalance(&site.cluster, at(0)).collect();
    let [(card, moves, _)] = &steps[..] else { panic!("{} cards would be freed", steps.len()) };
    site.change(&card.node, |spec| spec.claims.push(card.claim.clone()));
    assert_eq!((moves.len(), live(&mut site, 3, 60).len()), (2, 2));
    assert_eq!(["p0x", "p1x", "p2", "p3"].map(|name| site.card_of(name)), ["a1"; 4]);
    assert!(site.claims().is_empty() && Emptying::of_a_card(&site.cluster, at(60)).is_none());
}

#[test]
fn a_pod_whose_replacement_would_be_refused_is_not_moved_even_once_its_room_is_held() {
    const GPU: &str = "requests.vramshare.io/gpu-mem";
    fn labels(site: &mut Site, key: &str, value: &str) {
        site.label_namespace(json!({"vramshare.io/enabled": "true", key: value}));
    }
    type Change = fn(&mut Site);
    let changes: [(Change, bool); 9] = [
        (|site| site.quota(json!({GPU: "32Gi"}), json!({GPU: "32Gi"})), true),
        (|site| site.quota(json!({GPU: "31Gi"}), json!({GPU: "32Gi"})), false),
        (|site| site.quota(json!({"limits.cpu": "1"}), json!({"limits.cpu": "1500m"})), false),
        (|site| site.quota(json!({"requests.cpu": "1"}), json!({})), false),
        (|site| site.quota(json!({"services": "1"}), json!({"services": "2"})), true),
        (|site| labels(site, "vramshare.io/max-gpu-mem", "8Gi"), true),
        (|site| labels(site, "vramshare.io/max-gpu-mem", "7Gi"), false),
        (|site| labels(site, "vramshare.io/memory-cap", "required"), false),
        (|site| site.label_namespace(json!({})), false),
    ];
    for (case, (change, moves)) in changes.into_iter().enumerate() {
        for is_held in [false, true] {
            let charge = json!({"name": "main", "resources": {"limits": {"vramshare.io/gpu-mem": "8Gi"}}});
            let mut site = two_nodes(replica("p"));
            site.patch("p", json!({"spec": {"initContainers": [charge]}}));
            while is_held && site.claims().len() < 2 {
                site.pass(1);
            }
            change(&mut site);
            assert_eq!(live(&mut site, 8, 100).len(), usize::from(moves), "case {case}");
            assert!(site.claims().is_empty());
        }
    }
}
