//! What an autoscaler is asked for, and what it is shown.

use serde_json::{Value, json};
use vramshare_shared::{
    Pool, Settings,
    api::{AgentState, Amount, Group, Request},
    cluster::Cluster,
    plan::{Action, Planner},
};

use crate::{
    site::{Site, priority},
    support::{at, gib, ledger, node},
};

fn cards_asked(site: &Site) -> Vec<u8> {
    let cards = |pod: &Value| {
        pod["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"].as_str()?.parse().ok()
    };
    let mut cards: Vec<_> = site.placeholders().into_iter().filter_map(cards).collect();
    cards.sort();
    cards
}

fn at_zero(requests: impl IntoIterator<Item = Request>, patch: Value) -> Site {
    let mut site = Site::new(&[]).with_pool(4);
    requests
        .into_iter()
        .enumerate()
        .for_each(|(n, request)| site.wait(&format!("p{n}"), request, patch.clone()));
    site.pass(3);
    site
}

#[test]
fn as_many_cards_are_asked_for_as_the_waiters_need_when_packed() {
    let asked = |sizes: &[u64]| cards_asked(&at_zero(sizes.iter().copied().map(gib), json!({}))).len();
    assert_eq!([asked(&[4]), asked(&[8; 8]), asked(&[6, 6, 10, 10]), asked(&[9; 3])], [1, 4, 2, 3]);
    let pair = Request { cards: 2, ..gib(8) };
    assert_eq!(cards_asked(&at_zero([pair, gib(8), Request::of(Amount::Whole)], json!({}))), [1, 2]);
}

#[test]
fn a_new_node_with_a_slow_agent_changes_no_placeholder_and_they_go_once_it_serves() {
    let mut site = at_zero(vec![gib(8); 8], json!({}));
    assert!(site.told["p0"].ends_with("; pool t4 has been asked for a node"), "{:?}", site.told);
    let before: Vec<_> = site.placeholders().into_iter().cloned().collect();
    site.join("a");
    site.pass(600);
    assert!(site.told["p0"].contains("node a of pool t4 is on its way"), "{:?}", site.told);
    assert!(site.placeholders().into_iter().eq(&before));

    site.cluster.apply_ledger(ledger("a", &[16; 4]));
    site.pass(2);
    assert!((0..8).all(|n| site.runs(&format!("p{n}"))) && site.placeholders().is_empty());
}

#[test]
fn six_gib_free_on_each_of_two_cards_is_no_room_for_eight() {
    let mut site = Site::new(&[("a", &[16, 16])]).with_pool(2);
    ["a0", "a1"].iter().for_each(|card| site.run(card, card, gib(10), priority(0)));
    site.wait("p", gib(8), priority(0));
    site.pass(2);
    assert_eq!(cards_asked(&site), [1]);
    site.end("p");
    site.pass(1);
    assert!(site.placeholders().is_empty());
}

#[test]
fn no_node_is_bought_for_a_gated_pod_an_incomplete_group_a_preemptor_or_room_that_is_coming_free() {
    let member = |size| Request { group: Some(Group::new("g", size)), ..gib(16) };
    assert_eq!(
        cards_asked(&at_zero([gib(8)], json!({"spec": {"schedulingGates": [{"name": "g"}]}}))),
        [0; 0]
    );
    assert_eq!(cards_asked(&at_zero([member(3), member(3)], json!({}))), [0; 0]);
    assert_eq!(cards_asked(&at_zero([member(2), member(2)], json!({}))), [1, 1]);

    for (holder, waiter) in
        [(priority(0), priority(1)), (json!({"metadata": {"deletionTimestamp": at(30)}}), json!({}))]
    {
        let mut site = Site::new(&[("a", &[16])]).with_pool(1);
        site.run("holder", "a0", gib(16), holder);
        site.wait("p", gib(8), waiter);
        site.pass(10);
        assert_eq!(cards_asked(&site), [0; 0]);
    }
}

#[test]
fn a_placeholder_has_its_pods_cpu_zone_and_tolerations() {
    let toleration = json!({"operator": "Exists"});
    let spec = json!({"overhead": {"cpu": "5"}, "nodeSelector": {"topology.kubernetes.io/zone": "b"}, "tolerations": [toleration]});
    let site = at_zero([gib(4), gib(4)], json!({"spec": spec}));
    assert_eq!(cards_asked(&site), [1, 1], "their CPU needs two nodes");
    let spec = &site.placeholders()[0]["spec"];
    assert_eq!(spec["containers"][0]["resources"]["requests"]["cpu"], "5000m");
    assert_eq!((&spec["tolerations"], &spec["nodeSelector"]), (&json!([toleration]), &json!({"pool": "t4"})));
    assert!(spec["affinity"]["nodeAffinity"].to_string().contains(r#""values":["b"]"#));
}

#[test]
fn a_pod_that_asks_for_what_no_node_has_shares_no_placeholder() {
    for spec in [
        json!({"nodeSelector": {"kubernetes.io/arch": "vax"}}),
        json!({"overhead": {"example.com/thing": "1"}}),
    ] {
        let mut site = at_zero([gib(1)], json!({"spec": spec}));
        site.wait("usual", gib(1), json!({}));
        site.pass(3);
        let odd = site
            .placeholders()
            .into_iter()
            .map(Value::to_string)
            .filter(|it| it.contains("vax") || it.contains("thing"));
        assert_eq!((odd.count(), site.placeholders().len()), (1, 2));
    }
}

#[test]
fn a_backlog_holds_up_no_other_pool_and_a_declared_label_chooses_the_pool() {
    let (mut site, key) = (Site::new(&[]).with_pool(1), "karpenter.sh/nodepool");
    let second = Pool {
        name: "second".into(),
        labels: [(key.into(), "b".into())].into(),
        ..site.settings.pools[0].clone()
    };
    site.settings.pools.push(second);
    (0..70).for_each(|n| site.wait(&format!("job{n}"), gib(16), json!({})));
    site.wait("p", gib(1), json!({"spec": {"nodeSelector": {key: "b"}}}));
    site.pass(3);
    let is_second = |it: &&Value| it["metadata"]["labels"]["app.kubernetes.io/instance"] == "second";
    assert_eq!(
        (site.placeholders().into_iter().filter(is_second).count(), site.placeholders().len()),
        (1, 65)
    );

    site.settings.pools.iter_mut().for_each(|pool| pool.fixed = true);
    site.planner = Planner::default();
    site.pass(1);
    assert!(site.placeholders().is_empty());
}

#[test]
fn placeholders_that_are_refused_are_not_called_a_request() {
    let mut site = Site::new(&[]).with_pool(1);
    site.wait("p", gib(1), json!({}));
    let passes =
        [0, 61].map(|second| site.planner.pass(&mut site.cluster.snapshot(), &site.settings, at(second)));
    assert_eq!(passes.map(|actions| format!("{actions:?}").contains("are being refused")), [false, true]);
}

#[test]
fn a_pod_that_no_pool_could_hold_is_told_why() {
    for (request, spec, why) in [
        (gib(20), json!({}), "cards too small"),
        (Request { cards: 5, ..gib(1) }, json!({}), "only 4 matching cards"),
        (gib(1), json!({"tolerations": []}), "taint"),
        (gib(1), json!({"overhead": {"cpu": "9"}}), "cpu"),
        (gib(1), json!({"nodeSelector": {"pool": "other"}}), "selector"),
    ] {
        let site = at_zero([request], json!({"spec": spec}));
        let (_, told) = site.told["p0"].split_once("; no pool could hold it (t4: ").expect(&site.told["p0"]);
        assert!(told.to_lowercase().contains(why) && site.placeholders().is_empty(), "{told}");
    }
}

#[test]
fn an_empty_node_that_does_not_suit_the_pod_is_named_and_so_is_an_autoscaler_that_does_nothing() {
    let mut site = at_zero([gib(12)], json!({}));
    site.pass(920);
    assert!(site.told["p0"].contains("for over 15 minutes"), "{:?}", site.told);
    let labels = json!({"pool": "t4", "vramshare.io/shows-cards": "true"});
    site.cluster.apply_node(&node("a", json!({"metadata": {"labels": labels}})));
    site.cluster.apply_ledger(ledger("a", &[8]));
    site.pass(2);
    assert!(site.told["p0"].contains("may add no node to pool t4 while a is empty"), "{:?}", site.told);
}

/// What a pass writes as the `nvidia.com/gpu` of a node with two cards. `Some(None)` removes it.
fn shown(
    is_tainted: bool,
    was_shown: bool,
    state: AgentState,
    nvidia_plugin: bool,
) -> Option<Option<String>> {
    let mut patch = json!({"spec": {"taints": Vec::from_iter(is_tainted.then(|| json!({"key": "vramshare.io/pool", "effect": "NoSchedule"})))}});
    if was_shown {
        patch["metadata"]["labels"]["vramshare.io/shows-cards"] = "true".into();
        patch["status"]["allocatable"]["nvidia.com/gpu"] = "2".into();
    }
    let (mut cluster, mut ledger) = (Cluster::default(), ledger("a", &[16, 16]));
    (ledger.spec.agent.state, ledger.spec.agent.nvidia_plugin) = (state, nvidia_plugin);
    cluster.apply_node(&node("a", patch));
    cluster.apply_ledger(ledger);
    Planner::default().pass(&mut cluster, &Settings::default(), at(0)).into_iter().find_map(|action| {
        match action {
            Action::PatchNode { mut resources, .. } => resources.remove("nvidia.com/gpu"),
            _ => None,
        }
    })
}

#[test]
fn a_tainted_node_shows_its_cards_even_in_a_fixed_pool_or_with_its_agent_down_but_not_beside_nvidias_plugin()
{
    use AgentState::{Serving, Stopped};
    assert_eq!(shown(true, false, Serving, false), Some(Some("2".into())));
    assert_eq!(shown(true, true, Stopped, false), None);
    assert_eq!(shown(false, false, Serving, false), None);
    assert_eq!(shown(false, true, Serving, false), Some(None));
    assert_eq!(shown(true, false, Serving, true), None);
}
