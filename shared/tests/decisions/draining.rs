//! Cards drain for a pod that has waited long, and not for ever.

use serde_json::json;
use vramshare_shared::{
    api::{Amount, Group, Request},
    plan::Planner,
};

use crate::{
    site::{Site, priority},
    support::gib,
};

fn server() -> serde_json::Value {
    json!({"spec": {"restartPolicy": "Always"}})
}

/// Pods of 4 GiB that run for `life` seconds, with some always waiting. Returns when `large` starts, if it does.
fn small_pods_keep_coming(site: &mut Site, life: i64, seconds: i64, large: &str) -> Option<i64> {
    let (mut pods, mut created) = (Vec::<(String, Option<i64>)>::new(), 0);
    for _ in 0..seconds {
        // They come at intervals, so that their ends are staggered.
        if pods.iter().filter(|(_, started)| started.is_none()).count() < 2
            && site.second % (life / 9).max(1) == 0
        {
            created += 1;
            site.wait(&format!("small{created}"), gib(4), priority(0));
            pods.push((format!("small{created}"), None));
        }
        site.pass(1);
        if site.runs(large) {
            return Some(site.second);
        }
        pods.iter_mut()
            .filter(|(name, _)| site.runs(name))
            .for_each(|(_, at)| _ = at.get_or_insert(site.second));
        for (name, _) in
            pods.extract_if(.., |(_, at)| at.is_some_and(|at| site.second >= at + life)).collect::<Vec<_>>()
        {
            site.end(&name);
        }
        if site.second == 2 * life {
            site.wait(large, Request { cards: 2, ..Request::of(Amount::Whole) }, priority(0));
        }
    }
    None
}

#[test]
fn a_large_pod_runs_though_small_ones_keep_coming() {
    let starts = |is_on: bool| {
        let mut site = Site::new(&[("a", &[16, 16])]);
        site.settings.claim_after.take_if(|_| !is_on);
        let started = small_pods_keep_coming(&mut site, 45, 600, "large");
        assert!(site.evicted.is_empty());
        started
    };
    assert!(starts(true).is_some_and(|second| (390..=440).contains(&second)) && starts(false).is_none());
}

#[test]
fn a_claim_comes_to_outlast_a_job_that_is_longer_than_its_first_patience() {
    let mut site = Site::new(&[("a", &[16])]);
    site.wait("large", gib(16), priority(0));
    site.run("job0", "a0", gib(8), priority(0));
    // Each runs for 2,000 s, and the next waits from half way.
    let started = (1..20).find(|n| {
        site.wait(&format!("job{n}"), gib(8), priority(0));
        site.pass(1000);
        (*n >= 2).then(|| site.end(&format!("job{}", n - 2)));
        site.pass(1);
        site.runs("large")
    });
    assert!(started.is_some_and(|n| n < 8), "{started:?}");
}

#[test]
fn the_closest_card_is_claimed_but_one_that_needs_no_server_to_end_comes_first() {
    for (on_emptier, claim) in [(priority(0), "large GPU-a0"), (server(), "large GPU-a1")] {
        let mut site = Site::new(&[("a", &[16, 16])]);
        site.run("p", "a0", gib(6), on_emptier);
        site.run("q", "a1", gib(12), priority(0));
        site.wait("large", gib(12), priority(0));
        site.pass(299);
        assert!(site.claims().is_empty());
        site.pass(2);
        assert_eq!(site.claims(), [claim]);
        assert!(site.told["large"].ends_with("and gets what comes free there"), "{:?}", site.told);
    }
}

#[test]
fn a_claim_keeps_out_its_own_priority_and_not_a_higher_one() {
    let mut site = Site::new(&[("a", &[16])]);
    site.run("p", "a0", gib(6), priority(1));
    site.wait("large", gib(12), priority(0));
    site.pass(301);
    [("equal", 0), ("higher", 1)].iter().for_each(|(name, rank)| site.wait(name, gib(2), priority(*rank)));
    site.pass(2);
    assert_eq!(["equal", "higher"].map(|name| site.runs(name)), [false, true]);
}

#[test]
fn a_pod_of_higher_priority_takes_claimed_room_only_if_there_is_no_other() {
    for (nodes, other) in [(&[("a", &[16, 24][..])][..], "a1"), (&[("a", &[16][..]), ("b", &[24][..])], "b0")]
    {
        let mut site = Site::new(nodes);
        site.run("job", "a0", gib(12), priority(1));
        site.run("server", other, gib(18), server());
        site.wait("large", gib(16), priority(0));
        site.pass(301);
        assert_eq!(site.claims(), ["large GPU-a0"]);
        for (name, card) in [("first", other), ("second", "a0")] {
            site.wait(name, gib(4), priority(1));
            site.pass(2);
            assert_eq!(site.card_of(name), card, "{name}");
        }
    }
}

fn of_namespace(namespace: &str) -> serde_json::Value {
    json!({"metadata": {"namespace": namespace}})
}

/// For how many of these seconds small pods are kept off the card, in all and at a stretch, while the leader keeps changing.
fn small_pods_are_blocked(site: &mut Site, seconds: i64) -> [i64; 2] {
    let (mut small, mut blocked, mut stretch, mut longest) = (0, 0, 0, 0);
    site.wait("small0", gib(2), of_namespace("third"));
    for _ in 0..seconds {
        if site.second % 100 == 0 {
            site.planner = Planner::default();
        }
        site.pass(1);
        if site.runs(&format!("small{small}")) {
            site.end(&format!("small{small}"));
            (small, stretch) = (small + 1, 0);
            site.wait(&format!("small{small}"), gib(2), of_namespace("third"));
        } else {
            (blocked, stretch, longest) = (blocked + 1, stretch + 1, longest.max(stretch + 1));
        }
    }
    [blocked, longest]
}

#[test]
fn waiters_behind_a_server_or_a_notebook_keep_the_rest_of_its_card_idle_for_a_fifth_of_the_time_at_most() {
    for policy in ["Always", "OnFailure"] {
        let mut site = Site::new(&[("a", &[16])]);
        site.run("server", "a0", gib(2), json!({"spec": {"restartPolicy": policy}}));
        (0..5)
            .for_each(|n| site.wait(&format!("large{n}"), gib(15), of_namespace(&format!("team{}", n % 2))));
        let [blocked, longest] = small_pods_are_blocked(&mut site, 6000);
        assert!((300..=1250).contains(&blocked) && longest <= 305, "{blocked}, {longest} at a stretch");
    }
}

#[test]
fn so_do_waiters_of_any_age_behind_a_pod_that_should_finish_and_never_does() {
    let mut site = Site::new(&[("a", &[16])]);
    site.run("endless", "a0", gib(2), priority(0));
    (0..2).for_each(|n| site.wait(&format!("large{n}"), gib(15), of_namespace(&format!("team{n}"))));
    site.second += 1_000_000;
    site.settings.claim_after = Some(jiff::SignedDuration::from_secs(30));
    let [blocked, longest] = small_pods_are_blocked(&mut site, 1800);
    assert!((360..=365).contains(&blocked) && longest <= 365, "{blocked}, {longest} at a stretch");
}

#[test]
fn a_waiter_that_is_deleted_before_its_claim_ends_leaves_the_pause_all_the_same() {
    let mut site = Site::new(&[("a", &[16])]);
    site.run("server", "a0", gib(6), server());
    ["first", "second"].iter().for_each(|name| site.wait(name, gib(12), of_namespace(name)));
    site.pass(400);
    site.end("first");
    site.pass(395);
    assert!(site.claims().is_empty());
    site.pass(15);
    assert_eq!(site.claims(), ["second GPU-a0"]);
}

#[test]
fn one_namespaces_waiters_use_up_neither_the_claims_nor_the_cards_of_another() {
    for cards in [&[16, 16][..], &[16]] {
        let mut site = Site::new(&[("a", cards)]);
        for card in 0..cards.len() {
            site.run(&format!("server{card}"), &format!("a{card}"), gib(2), server());
            site.run(&format!("job{card}"), &format!("a{card}"), gib(8), priority(0));
        }
        (0..5).for_each(|n| site.wait(&format!("hopeless{n}"), gib(15), of_namespace("first")));
        site.pass(10);
        site.wait("modest", gib(12), of_namespace("second"));
        site.pass(if cards.len() == 2 { 305 } else { 1800 });
        assert!(site.claims().iter().any(|claim| claim.starts_with("modest")), "{:?}", site.claims());
    }
}

#[test]
fn a_wide_pod_that_has_waited_for_servers_in_vain_keeps_no_other_from_claiming() {
    let mut site = Site::new(&["a", "b", "c"].map(|name| (name, &[16; 8][..])));
    for (node, card) in ["a", "b", "c"].iter().flat_map(|node| (0..8).map(move |card| (node, card))) {
        site.run(&format!("{node}{card}"), &format!("{node}{card}"), gib(10), server());
    }
    site.wait("wide", Request { cards: 2, ..gib(12) }, priority(0));
    site.pass(400);
    ["large0", "large1"].iter().for_each(|name| site.wait(name, gib(12), priority(0)));
    site.wait("small", gib(2), priority(0));
    site.pass(310);
    let claims = site.claims();
    assert!(claims.len() == 2 && claims.iter().all(|claim| claim.starts_with("large")), "{claims:?}");
}

#[test]
fn a_tenth_of_the_cards_drain_at_most_and_cost_no_writes_until_their_deadline() {
    let names = ["a", "b", "c", "d"];
    let mut site = Site::new(&names.map(|name| (name, &[16; 8][..])));
    for (node, card) in names.iter().flat_map(|node| (0..8).map(move |card| (node, card))) {
        site.run(&format!("{node}{card}"), &format!("{node}{card}"), gib(10), server());
    }
    (0..20).for_each(|n| site.wait(&format!("large{n}"), gib(12), priority(0)));
    site.pass(599);
    assert_eq!((site.claims().len(), site.ledger_writes), (3, 3));
    site.pass(10);
    assert_eq!((site.claims().len(), site.ledger_writes), (3, 9));
}

#[test]
fn a_group_claims_for_all_its_members_or_for_none() {
    for (size, claims) in [(2, 2), (3, 0)] {
        let mut site = Site::new(&[("a", &[16, 16])]);
        site.run("p", "a0", gib(8), priority(0));
        let member = Request { group: Some(Group::new("g", size)), ..gib(12) };
        (0..size).for_each(|n| site.wait(&format!("m{n}"), member.clone(), priority(0)));
        site.pass(302);
        assert_eq!(site.claims().len(), claims);
        site.wait("small", gib(8), priority(0));
        site.pass(1);
        site.end("p");
        site.pass(2);
        assert_eq!(["m0", "m1", "small"].map(|name| site.runs(name)), [claims > 0, claims > 0, claims == 0]);
    }
}

#[test]
fn a_group_claims_a_node_whose_cpu_it_needs_too() {
    let (mut site, cpu) = (Site::new(&[("a", &[16; 4])]), json!({"spec": {"overhead": {"cpu": "2"}}}));
    (0..4).for_each(|n| site.run(&format!("p{n}"), &format!("a{n}"), gib(16), cpu.clone()));
    let member = Request { group: Some(Group::new("g", 4)), ..gib(16) };
    (0..4).for_each(|n| site.wait(&format!("m{n}"), member.clone(), cpu.clone()));
    site.pass(400);
    assert_eq!((site.claims().len(), site.ledger_writes), (4, 4));
}
