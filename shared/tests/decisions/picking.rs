//! The picker, rule by rule. Best fit prefers node `a`, whose cards are smaller, so each rule must turn it to `b`.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use serde_json::{Value, json};
use vramshare_shared::{
    Fraction, Mib,
    api::{Amount, Policy, Request, Reservation},
    cluster::{Cluster, PodFacts},
    ledger::Placement,
    placement::{ClosedNodes, Picker},
};

use crate::support::{at, gib, ledger, node, pod};

fn cluster(a: Value) -> Cluster {
    let mut cluster = Cluster::default();
    for (name, patch, sizes) in [("a", a, [8, 8]), ("b", json!({}), [16, 16])] {
        cluster.apply_node(&node(name, patch));
        cluster.apply_ledger(ledger(name, &sizes));
    }
    cluster
}

fn proposed(id: &str, request: Request, patch: Value) -> Arc<PodFacts> {
    Arc::new(PodFacts::proposed(&pod(id, patch), id, request))
}

fn pick(cluster: &Cluster, pod: &PodFacts) -> Result<Placement, String> {
    let picker = Picker::new(cluster, pod, at(0)).expect("a sharing pod");
    picker.pick(Policy::Pack, None).ok_or_else(|| picker.refusal().to_string())
}

fn node_for(cluster: &Cluster, patch: Value) -> String {
    pick(cluster, &proposed("new", gib(1), patch)).map_or_else(|refusal| refusal, |placement| placement.node)
}

/// Places pods that never appear, as during a burst of creates.
fn place(cluster: &mut Cluster, count: usize, request: Request, patch: Value) -> Vec<String> {
    let place_one = |n| {
        let pod = proposed(
            &format!("p{}x{n}", cluster.nodes().flat_map(|node| node.reservations()).count()),
            request.clone(),
            patch.clone(),
        );
        let placement = pick(cluster, &pod).ok()?;
        cluster.hold(&pod, &placement, at(0));
        Some(placement.node)
    };
    (0..count).map(place_one).map(|node| node.unwrap_or("waits".into())).collect()
}

fn main_container(fields: Value) -> Value {
    let mut container = json!({"name": "main"});
    crate::support::merge(&mut container, fields);
    json!({"spec": {"containers": [container]}})
}

fn affinity(kind: &str, when: &str, rule: Value) -> Value {
    let when = format!("{when}DuringSchedulingIgnoredDuringExecution");
    json!({"metadata": {"labels": {"app": "x"}}, "spec": {"affinity": {kind: {when: rule}}}})
}

fn same_host_as(app: &str) -> Value {
    json!({"topologyKey": "host", "labelSelector": {"matchLabels": {"app": app}}})
}

#[test]
fn a_node_that_is_not_fit_for_pods_is_passed_over() {
    assert_eq!(node_for(&cluster(json!({})), json!({})), "a");
    for a in [
        json!({"spec": {"unschedulable": true}}),
        json!({"spec": {"taints": [{"key": "k", "effect": "NoSchedule"}]}}),
        json!({"spec": {"taints": [{"key": "k", "effect": "PreferNoSchedule"}]}}),
        json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}),
        json!({"status": {"allocatable": {"vramshare.io/share": "0"}}}),
        json!({"status": {"allocatable": {"pods": "0"}}}),
    ] {
        assert_eq!(node_for(&cluster(a.clone()), json!({})), "b", "{a}");
    }
}

#[test]
fn a_tolerated_taint_is_no_obstacle() {
    let cluster =
        cluster(json!({"spec": {"taints": [{"key": "sku", "value": "gpu", "effect": "NoSchedule"}]}}));
    let with = |toleration| node_for(&cluster, json!({"spec": {"tolerations": [toleration]}}));
    assert_eq!(with(json!({"key": "sku", "value": "gpu"})), "a");
    assert_eq!(with(json!({"operator": "Exists"})), "a");
    assert_eq!(with(json!({"key": "sku", "value": "cpu"})), "b");
    assert_eq!(with(json!({"key": "sku", "operator": "Exists", "effect": "NoExecute"})), "b");
}

#[test]
fn selectors_affinity_and_preferences_are_honoured() {
    let rule = |list: &str, key: &str, operator: &str, value: &str| json!({list: [{"key": key, "operator": operator, "values": [value]}]});
    let required = |term| affinity("nodeAffinity", "required", json!({"nodeSelectorTerms": [{}, term]}));
    for patch in [
        json!({"spec": {"nodeSelector": {"host": "b"}}}),
        required(rule("matchExpressions", "host", "NotIn", "a")),
        required(rule("matchFields", "metadata.name", "In", "b")),
        affinity(
            "nodeAffinity",
            "preferred",
            json!([{"weight": 1, "preference": rule("matchExpressions", "host", "In", "b")}]),
        ),
    ] {
        assert_eq!(node_for(&cluster(json!({})), patch.clone()), "b", "{patch}");
    }
}

#[test]
fn reservations_whose_pods_have_not_appeared_count_against_the_node() {
    let cpu = main_container(json!({"resources": {"requests": {"cpu": "3"}}}));
    assert_eq!(place(&mut cluster(json!({})), 5, gib(1), cpu), ["a", "a", "b", "b", "waits"]);
    let port = main_container(json!({"ports": [{"containerPort": 80, "hostPort": 8080}]}));
    assert_eq!(place(&mut cluster(json!({})), 3, gib(1), port), ["a", "b", "waits"]);
    let apart = affinity("podAntiAffinity", "required", json!([same_host_as("x")]));
    assert_eq!(place(&mut cluster(json!({})), 3, gib(1), apart), ["a", "b", "waits"]);
    let together = affinity("podAffinity", "required", json!([same_host_as("x")]));
    assert_eq!(place(&mut cluster(json!({})), 3, gib(8), together), ["a", "a", "waits"]);
}

#[test]
fn required_spread_is_kept() {
    let mut rule = same_host_as("x");
    crate::support::merge(&mut rule, json!({"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}));
    let spread = json!({"metadata": {"labels": {"app": "x"}}, "spec": {"topologySpreadConstraints": [rule]}});
    assert_eq!(place(&mut cluster(json!({})), 4, gib(1), spread.clone()), ["a", "b", "a", "b"]);
    assert_eq!(place(&mut cluster(json!({})), 6, gib(8), spread), ["a", "b", "a", "b", "b", "waits"]);
}

#[test]
fn other_pods_on_the_node_are_taken_into_account() {
    let beside = |node: &str, mut patch: Value| {
        crate::support::merge(&mut patch, json!({"spec": {"nodeName": node}}));
        let mut cluster = cluster(json!({"status": {"allocatable": {"example.com/nic": "1"}}}));
        cluster.apply_pod(PodFacts::of(&pod("other", patch)));
        cluster
    };
    let labelled = json!({"metadata": {"labels": {"app": "x"}}});
    let repelling = beside("a", affinity("podAntiAffinity", "required", json!([same_host_as("x")])));
    assert_eq!(node_for(&repelling, labelled.clone()), "b");
    assert_eq!(node_for(&repelling, json!({})), "a");
    assert_eq!(
        node_for(&beside("b", labelled), affinity("podAffinity", "required", json!([same_host_as("x")]))),
        "b"
    );

    let memory = main_container(json!({"resources": {"requests": {"memory": "40Gi"}}}));
    assert_eq!(node_for(&beside("a", memory.clone()), memory), "b");
    let nic = main_container(json!({"resources": {"limits": {"example.com/nic": "1"}}}));
    assert!(
        node_for(&beside("a", nic.clone()), nic).contains("not enough example.com/nic (needs 1, 0 free)")
    );
}

#[test]
fn a_pod_follows_its_volume_and_waits_for_a_missing_claim() {
    let mut cluster = cluster(json!({}));
    let mounts =
        json!({"spec": {"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "data"}}]}});
    assert!(node_for(&cluster, mounts.clone()).contains("volume claim \"data\" is missing or has no volume"));

    let term = json!({"matchExpressions": [{"key": "host", "operator": "In", "values": ["b"]}]});
    let volume = json!({"metadata": {"name": "pv"}, "spec": {"nodeAffinity": {"required": {"nodeSelectorTerms": [term]}}}});
    let volume: PersistentVolume = serde_json::from_value(volume).unwrap();
    let claim: PersistentVolumeClaim = serde_json::from_value(
        json!({"metadata": {"namespace": "ns", "name": "data"}, "spec": {"volumeName": "pv"}}),
    )
    .unwrap();
    cluster.apply(&volume);
    cluster.apply(&claim);
    assert_eq!(node_for(&cluster, mounts), "b");
}

#[test]
fn a_refusal_gives_the_largest_free_share_and_the_other_causes() {
    let mut cluster = cluster(json!({}));
    place(&mut cluster, 1, gib(11), json!({}));
    place(&mut cluster, 1, gib(10), json!({}));
    assert_eq!(
        pick(&cluster, &proposed("new", gib(10), json!({}))).unwrap_err(),
        "needs 10 GiB on one card; the largest free share is 6 GiB, on b/1; \
         node a: cards too small (the largest has 8 GiB)"
    );
}

#[test]
fn a_whole_card_is_held_alone() {
    let mut cluster = cluster(json!({}));
    place(&mut cluster, 1, gib(1), json!({}));
    assert_eq!(place(&mut cluster, 4, Request::of(Amount::Whole), json!({})), ["a", "b", "b", "waits"]);
    assert_eq!(place(&mut cluster, 2, gib(7), json!({})), ["a", "waits"]);
}

#[test]
fn several_cards_are_the_best_connected_that_fit() {
    let mut cluster = Cluster::default();
    let mut stored = ledger("n", &[16; 4]);
    // NVLink joins 1 and 3; 0 and 2 share a PCIe switch.
    for (card, links) in
        stored.spec.cards.iter_mut().zip([[0, 1, 5, 1], [1, 0, 1, 12], [5, 1, 0, 1], [1, 12, 1, 0]])
    {
        card.links = links.into();
    }
    cluster.apply_node(&node("n", json!({})));
    cluster.apply_ledger(stored);
    for (id, cards) in [("first", ["GPU-n1", "GPU-n3"]), ("second", ["GPU-n0", "GPU-n2"])] {
        let pod = proposed(id, Request { cards: 2, ..gib(10) }, json!({}));
        let placement = pick(&cluster, &pod).unwrap();
        assert!(placement.cards.keys().eq(cards), "{placement:?}");
        cluster.hold(&pod, &placement, at(0));
    }
}

#[test]
fn in_a_burst_a_large_cluster_leaves_a_node_to_the_replica_that_is_filling_it() {
    let choice = |nodes: usize, second, scatter| {
        let mut cluster = Cluster::default();
        for name in (0..nodes).map(|number| format!("n{number:02}")) {
            cluster.apply_node(&node(&name, json!({})));
            cluster.apply_ledger(ledger(&name, &[16, 16]));
        }
        let mut theirs = ledger("n01", &[16, 16]);
        let shares = theirs.spec.shares(&[0], gib(4).amount);
        theirs.spec.reservations.push(Reservation::new("theirs", "ns", shares, at(0)));
        cluster.apply_ledger(theirs);
        let pod = PodFacts::proposed(&pod("p", json!({})), "p", gib(4));
        Picker::new(&cluster, &pod, at(second)).unwrap().pick(Policy::Fragmentation, scatter).unwrap().node
    };
    assert_eq!([choice(16, 0, Some(1)), choice(16, 0, Some(7))], ["n02", "n07"]);
    assert_eq!(choice(16, 0, None), "n01", "no burst");
    assert_eq!(choice(16, 2, Some(7)), "n01", "the other replica has stopped");
    assert_eq!(choice(15, 0, Some(7)), "n01", "a small cluster keeps its cards whole");
}

#[test]
fn a_card_with_a_little_outside_memory_still_takes_two_halves_and_the_headroom_absorbs_that_memory() {
    let booked = |outside, headroom, request: Request| {
        let mut site = crate::site::Site::new(&[("a", &[16])]);
        site.change("a", |spec| {
            (spec.cards[0].outside_mib, spec.cards[0].headroom_mib) = (Mib::new(outside), Mib::new(headroom));
        });
        ["one", "two"].into_iter().for_each(|name| site.wait(name, request.clone(), json!({})));
        site.pass(3);
        site.cluster.node("a").unwrap().written().iter().map(|held| held.total().get()).collect::<Vec<_>>()
    };
    let half = Request::of(Amount::Fraction(Fraction::from_millionths(500_000).unwrap()));
    assert_eq!(booked(64, 0, half.clone()), [8160; 2]);
    assert_eq!(booked(64, 256, half.clone()), [8192; 2]);
    assert_eq!(booked(4096, 0, half), [8192], "much outside memory does not shrink a half");
    assert_eq!([booked(256, 256, gib(8)).len(), booked(320, 256, gib(8)).len()], [2, 1]);
}

#[test]
fn a_pod_level_limit_stands_in_for_a_request_that_no_container_makes() {
    let cpu = |container: serde_json::Value| {
        let spec = json!({"resources": {"limits": {"cpu": "4"}}, "containers": [{"name": "c", "resources": container}]});
        vramshare_shared::cluster::Resources::held_by(&crate::support::object(spec), &Default::default())
            .cpu_milli
    };
    assert_eq!([cpu(json!({})), cpu(json!({"requests": {"cpu": "1"}}))], [4000, 1000]);
}

#[test]
fn what_one_pod_was_refused_answers_for_another_only_as_far_as_they_ask_alike() {
    // Only `b` has a card that is large enough.
    let cluster = cluster(json!({}));
    let asking = |size, cpu: &str, spec: Value| {
        let mut patch = json!({"spec": spec});
        patch["spec"]["containers"] = json!([{"name": "main", "resources": {"requests": {"cpu": cpu}}}]);
        proposed("p", gib(size), patch)
    };
    let mut closed = ClosedNodes::default();
    closed.learn(&Picker::new(&cluster, &asking(12, "9000", json!({})), at(0)).unwrap());
    let known = |pod: &PodFacts| {
        closed.known(&Picker::new(&cluster, pod, at(0)).unwrap()).map(|refused| refused.summary.to_string())
    };

    let other = asking(12, "7000", json!({}));
    assert_eq!(known(&other), Some(pick(&cluster, &other).unwrap_err()));
    assert_eq!(known(&asking(12, "1", json!({}))), None, "it fits");
    assert_eq!(known(&asking(4, "9000", json!({}))), None, "other nodes have cards for it");
    assert_eq!(known(&asking(12, "9000", json!({"tolerations": [{"operator": "Exists"}]}))), None);
}
