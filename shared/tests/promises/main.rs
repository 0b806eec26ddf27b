//! The promises, under random interleavings.
//!
//! Two replicas run the real admission, planner, bind check and ledger code, and the nodes run the agent's real start, gate and
//! release. The API server, scheduler and kubelets around them are a model, which delays watch events, loses writes and their
//! answers, lets both replicas lead at once, and delivers pods late or never. A failure names its seed.

#![allow(clippy::unwrap_used)]

mod api;
mod checks;
mod holds;
mod moves;
mod nodes;
mod queueing;
mod replica;
mod scheduler;
#[path = "../support/mod.rs"]
mod support;
mod world;

use std::ops::Range;

use vramshare_shared::SignedDuration;
use world::{Tally, World};

const SEEDS: Range<u64> = 0..24;
const STEPS: usize = 1500;

/// Fails with the promise that was broken.
fn interleave(world: &mut World, steps: usize) -> Result<(), String> {
    (0..steps).try_for_each(|_| {
        world.step_at_random();
        checks::always(world)
    })
}

fn run(seed: u64) -> Result<Tally, String> {
    let mut world = World::new(seed, true);
    interleave(&mut world, STEPS)?;
    world.settle(checks::always, checks::at_rest)?;

    // Again from full cards, on which some pods have left their share.
    (0..2).for_each(|_| world.change_usage());
    interleave(&mut world, STEPS / 3)?;
    world.settle(checks::always, checks::at_rest)?;

    // With nothing going wrong any more, freed memory goes by priority and the agents refuse nobody.
    let refused = world.tally.refused;
    for pod in world.running.keys().take(4).cloned().collect::<Vec<_>>() {
        // By then no pod shuns a node.
        world.now += SignedDuration::from_secs(100);
        let before: Vec<_> = world.running.keys().cloned().collect();
        world.pods.delete(&pod);
        world.settle(checks::always, checks::at_rest)?;
        checks::nobody_was_overtaken(&world, &before)?;
    }
    if world.tally.refused > refused {
        return Err("an agent refused a pod while nothing went wrong".into());
    }

    world.delete_all_pods();
    world.settle(checks::always, checks::nothing_is_left)?;
    Ok(world.tally)
}

#[test]
fn the_promises_hold_in_every_interleaving() {
    let runs: Vec<_> =
        SEEDS.map(|seed| run(seed).unwrap_or_else(|broken| panic!("seed {seed}: {broken}"))).collect();
    let total = |count: fn(&Tally) -> usize| runs.iter().map(count).sum::<usize>();
    let (pods, refused) = (total(|run| run.pods_run), total(|run| run.refused));
    assert!(pods > 10 * runs.len(), "only {pods} pods ran, so the test shows little");
    assert!(
        total(|run| run.evicted) >= 5
            && total(|run| run.preempted) >= 20
            && total(|run| run.members_run) >= 30
            && total(|run| run.binds_denied) >= 5
            && total(|run| run.held_at_gate) >= 5
            && total(|run| run.late_holds) >= 20,
        "too little happened: {runs:?}"
    );
    // Stale labels can send a pod to a node that has no room. That must stay rare.
    assert!(refused * 50 <= pods, "the agents refused {refused} pods, and ran {pods}");
}

/// The agents' records would undo a lost update, so here they only replace a lost ledger. The agent's own check still
/// catches most, so few seeds get as far as harm.
#[test]
fn without_the_compare_and_swap_a_card_is_overbooked() {
    let run = |seed| {
        let mut world = World::new(seed, false);
        interleave(&mut world, STEPS)?;
        (0..10).try_for_each(|_| world.settle(checks::always, |_| Ok(())))
    };
    assert!((0..200).filter_map(|seed| run(seed).err()).any(|promise| promise.contains("is overbooked")));
}
