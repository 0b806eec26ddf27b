//! The promises, under random interleavings.
//!
//! Two replicas run the real admission, planner and ledger code, and the nodes run the agent's real `start`. The
//! API server, scheduler and kubelets around them are a model, which delays watch events, loses writes and their
//! answers, lets both replicas lead at once, and delivers pods late or never. A failure names its seed.

#![allow(clippy::unwrap_used)]

mod api;
mod checks;
mod replica;
#[path = "../support/mod.rs"]
mod support;
mod world;

use std::ops::Range;

use world::World;

const SEEDS: Range<u64> = 0..24;
const STEPS: usize = 1500;

/// Fails with the promise that was broken.
fn interleave(seed: u64, compare_and_swap: bool) -> Result<World, String> {
    let mut world = World::new(seed, compare_and_swap);
    for _ in 0..STEPS {
        world.step_at_random();
        checks::always(&world)?;
    }
    Ok(world)
}

/// Returns how many pods ran.
fn run(seed: u64) -> Result<usize, String> {
    let mut world = interleave(seed, true)?;
    world.settle(checks::always, checks::at_rest)?;
    world.delete_all_pods();
    world.settle(checks::always, checks::nothing_is_left)?;
    Ok(world.pods_run)
}

#[test]
fn the_promises_hold_in_every_interleaving() {
    let pods: usize =
        SEEDS.map(|seed| run(seed).unwrap_or_else(|broken| panic!("seed {seed}: {broken}"))).sum();
    assert!(pods > 10 * SEEDS.count(), "only {pods} pods ran, so the test shows little");
}

/// The agent's own check catches most lost updates, so about one seed in fifteen gets as far as harm.
#[test]
fn without_the_compare_and_swap_a_card_is_overbooked() {
    let run = |seed| {
        let mut world = interleave(seed, false)?;
        (0..10).try_for_each(|_| world.settle(checks::always, |_| Ok(())))
    };
    assert!((0..200).filter_map(|seed| run(seed).err()).any(|promise| promise.contains("is overbooked")));
}
