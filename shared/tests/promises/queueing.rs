//! Preemption and claims in clusters that a random run has filled, while the leader keeps changing.

use std::collections::BTreeMap;

use rand::RngExt;
use serde_json::json;
use vramshare_shared::SignedDuration;

use crate::{
    checks, interleave,
    scheduler::scheduler_allows,
    world::{NODES, World},
};

/// With nobody waiting, and no node cordoned.
fn filled(seed: u64) -> Result<World, String> {
    let mut world = World::new(seed, true);
    (world.settings.preemption, world.settings.enforcement) = (true, Default::default());
    interleave(&mut world, 400)?;
    (0..12).for_each(|_| drop(world.create_with(1, 0)));
    NODES.iter().for_each(|(node, _)| world.cordon(node, false));
    world.greedy.clear();
    world.settle(checks::always, checks::at_rest)?;
    delete_waiting(&mut world)?;
    Ok(world)
}

fn delete_waiting(world: &mut World) -> Result<(), String> {
    world.facts().iter().filter(|pod| pod.node.is_none()).for_each(|pod| world.pods.delete(&pod.name));
    world.settle(checks::always, checks::at_rest)
}

/// Whether the scheduler has no rule against the pods that the picker does not know.
fn are_welcome(world: &World, names: &[String]) -> bool {
    let mut pods = world.facts().into_iter().filter(|pod| names.contains(&pod.name));
    pods.all(|pod| NODES.iter().all(|(node, _)| scheduler_allows(&pod, node)))
}

fn preempt(seed: u64) -> Result<usize, String> {
    let (mut world, mut victims) = (filled(seed)?, 0);
    for priority in 2000..2004 {
        world.preempted.clear();
        let before: Vec<_> = world.running.values().map(|(_, held)| held.clone()).collect();
        let urgent = world.create_with(1, priority);
        for _ in 0..12 {
            world.calm_round();
            if world.random.random_bool(0.3) {
                world.restart_leader();
            }
        }
        world.settle(checks::always, checks::at_rest)?;
        if are_welcome(&world, &urgent) {
            checks::preemption_was_needed(&world, &urgent, &before)?;
            victims += world.preempted.len();
        }
        delete_waiting(&mut world)?;
    }
    Ok(victims)
}

#[test]
fn no_pod_is_evicted_without_need() {
    let victims: usize =
        (0..16).map(|seed| preempt(seed).unwrap_or_else(|broken| panic!("seed {seed}: {broken}"))).sum();
    assert!(victims >= 20, "only {victims} pods were preempted, so the test shows little");
}

/// Whether pods that need every card of a node run, among small ones that each last up to 20 s and are replaced at once.
fn large_pods_run(seed: u64, claim_after: Option<SignedDuration>) -> Result<bool, String> {
    let (mut world, mut ends) = (World::new(seed, true), BTreeMap::new());
    world.settings.claim_after = claim_after;
    let (mut large, small) = (Vec::new(), json!({"vramshare.io/gpu-mem": "7Gi"}));
    for second in 0..130 {
        let waiting =
            world.facts().iter().filter(|pod| pod.node.is_none() && !large.contains(&pod.name)).count();
        (waiting..if second == 0 { 18 } else { 4 })
            .for_each(|_| drop(world.create_one(1, 0, &json!({}), &small)));
        if second == 5 {
            let member = json!({"vramshare.io/group": "g", "vramshare.io/group-size": "3", "vramshare.io/fraction": "1"});
            let asks = if seed.is_multiple_of(2) {
                vec![member; 3]
            } else {
                vec![json!({"vramshare.io/cards": "3"})]
            };
            large = asks.iter().map(|annotations| world.create_one(1, 0, annotations, &json!({}))).collect();
        }
        if world.random.random_bool(0.05) {
            world.restart_leader();
        }
        world.calm_round();
        checks::always(&world)?;
        if !large.is_empty() && large.iter().all(|name| world.running.contains_key(name)) {
            return Ok(true);
        }
        for name in world.running.keys().filter(|name| !large.contains(name)) {
            ends.entry(name.clone()).or_insert_with(|| second + world.random.random_range(10..20));
        }
        ends.iter().filter(|(_, end)| **end == second).for_each(|(name, _)| world.pods.delete(name));
    }
    Ok(false)
}

#[test]
fn no_pod_starves() {
    let claim_after = Some(SignedDuration::from_secs(30));
    for seed in 0..4 {
        assert_eq!(large_pods_run(seed, claim_after), Ok(true), "seed {seed}");
    }
    assert_eq!(large_pods_run(1, None), Ok(false), "it starves without claims, or the test shows nothing");
}

/// For how many of 900 seconds large pods have claimed a card on which a notebook never ends.
fn blocked_seconds(seed: u64) -> Result<usize, String> {
    let mut world = World::new(seed, true);
    let create = |world: &mut World, size: &str, policy: &str| {
        let spec = json!({"restartPolicy": policy, "nodeSelector": {"host": "one"}});
        world.create_patched(1, json!({"spec": spec}), &json!({"vramshare.io/gpu-mem": size}))
    };
    create(&mut world, "1Gi", "OnFailure");
    world.settle(checks::always, checks::at_rest)?;
    (0..3).for_each(|_| drop(create(&mut world, "15872Mi", "Never")));
    let mut blocked = 0;
    for _ in 0..900 {
        if world.random.random_bool(0.03) {
            world.restart_leader();
        }
        world.calm_round();
        checks::always(&world)?;
        blocked += usize::from(!world.ledgers.objects["one"].spec.claims.is_empty());
    }
    Ok(blocked)
}

#[test]
fn large_waiters_behind_a_notebook_that_never_ends_keep_its_card_for_a_fifth_of_the_time_at_most() {
    for seed in 0..2 {
        let blocked = blocked_seconds(seed).unwrap_or_else(|broken| panic!("seed {seed}: {broken}"));
        assert!((60..=185).contains(&blocked), "seed {seed}: {blocked}");
    }
}
