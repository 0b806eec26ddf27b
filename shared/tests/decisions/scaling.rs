//! What an autoscaler is asked for, and what it is shown.

use k8s_openapi::api::core::v1::Event;
use serde_json::{Value, json};
use vramshare_shared::{
    Pool, Settings,
    api::{AgentState, Amount, Group, Request},
    cluster::Cluster,
    plan::{Action, Planner},
};

use crate::{
    site::{Site, manifest, priority},
    support::{at, gib, ledger, node, object},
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
    let mut site = at_zero([gib(1)], json!({"spec": {"nodeSelector": {"kubernetes.io/arch": "vax"}}}));
    site.wait("usual", gib(1), json!({}));
    site.pass(3);
    let odd = site.placeholders().into_iter().filter(|it| it.to_string().contains("vax"));
    assert_eq!((odd.count(), site.placeholders().len()), (1, 2));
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

fn pools_asked(site: &Site) -> Vec<String> {
    let pool =
        |pod: &Value| pod["metadata"]["labels"]["app.kubernetes.io/instance"].as_str().map(String::from);
    site.placeholders().into_iter().filter_map(pool).collect()
}

/// As an autoscaler does, of the placeholder at this position.
fn answer(site: &mut Site, placeholder: usize, reason: &str) {
    let uid = site.placeholders()[placeholder]["metadata"]["uid"].clone();
    let event: Event = object(json!({
        "metadata": {"name": format!("{uid}{reason}")},
        "involvedObject": {"uid": uid},
        "reason": reason,
        "message": "1 max node group size reached",
        "lastTimestamp": at(site.second),
    }));
    site.cluster.apply(&event);
    site.pass(4);
}

fn with_second_pool(mut site: Site, model: &str) -> Site {
    let node_selector = [("pool".into(), "next".into())].into();
    let next =
        Pool { name: "next".into(), node_selector, model: model.into(), ..site.settings.pools[0].clone() };
    site.settings.pools.push(next);
    site
}

#[test]
fn the_pods_that_a_pool_cannot_serve_go_on_to_the_next_and_the_others_stay() {
    let mut site = with_second_pool(Site::new(&[]).with_pool(1), "L4");
    ["p", "q", "r"].iter().for_each(|name| site.wait(name, gib(16), json!({})));
    site.pass(3);
    answer(&mut site, 0, "NotTriggerScaleUp");
    assert_eq!(pools_asked(&site), ["next", "t4", "t4"]);
    site.pass(60);
    assert_eq!(pools_asked(&site), ["next", "t4", "t4"]);

    // With no pool left, the pod keeps asking the last, until the first is worth another try.
    answer(&mut site, 0, "FailedScheduling");
    assert_eq!(pools_asked(&site), ["next", "t4", "t4"]);
    let told =
        site.told.values().filter(|it| it.ends_with("no other pool is left: 1 max node group size reached"));
    assert_eq!(told.count(), 1, "{:?}", site.told);
    site.pass(300);
    assert_eq!(pools_asked(&site), ["t4"; 3]);
}

#[test]
fn a_pool_that_says_nothing_is_given_up_after_fifteen_minutes_and_a_promise_undoes_a_refusal() {
    let mut site = at_zero([gib(8)], json!({}));
    answer(&mut site, 0, "NotTriggerScaleUp");
    answer(&mut site, 0, "TriggeredScaleUp");
    let mut site = with_second_pool(site, "L4");
    site.pass(880);
    assert_eq!(pools_asked(&site), ["t4"]);
    site.pass(20);
    assert_eq!(pools_asked(&site), ["next"]);
}

#[test]
fn a_group_goes_on_to_the_next_model_whole() {
    let member = Request { group: Some(Group::new("g", 2)), ..gib(16) };
    let mut site = with_second_pool(at_zero([member.clone(), member], json!({})), "V100");
    answer(&mut site, 1, "NotTriggerScaleUp");
    assert_eq!(pools_asked(&site), ["next", "next"]);
}

#[test]
fn placeholders_ask_only_for_what_their_pool_declares_and_never_for_more_than_a_node_has() {
    let asked = |declared: &[(&str, u64)]| {
        let mut site = Site::new(&[]).with_pool(1);
        site.settings.pools[0].resources =
            declared.iter().map(|(name, amount)| (name.to_string(), *amount)).collect();
        for name in ["p", "q", "r"] {
            let limits =
                json!({"vramshare.io/gpu-mem": "4Gi", "ephemeral-storage": "8Gi", "example.com/fuse": "1"});
            site.create(manifest(&[limits], json!({"metadata": {"name": name}})), &Value::Null).unwrap();
        }
        site.pass(3);
        let limits =
            site.placeholders().into_iter().map(|pod| &pod["spec"]["containers"][0]["resources"]["limits"]);
        let mut limits: Vec<_> = limits.cloned().collect();
        limits.sort_by_key(|it| it.to_string().len());
        limits
    };
    assert_eq!(asked(&[]), [json!({"nvidia.com/gpu": "1"})]);
    let disk = |gib: u64| json!({"nvidia.com/gpu": "1", "ephemeral-storage": (gib << 30).to_string()});
    assert_eq!(asked(&[("ephemeral-storage", 17 << 30)]), [disk(8), disk(16)]);
    assert_eq!(asked(&[("ephemeral-storage", 7 << 30)]), [Value::Null; 0]);
}
