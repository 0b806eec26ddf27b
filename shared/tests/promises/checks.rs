//! The promises, judged by what containers were given and not by the product's own sums.

use itertools::Itertools;
use kube_core::ResourceExt;
use vramshare_shared::{
    Mib,
    cluster::{NodeFacts, PodFacts},
    ledger::Reservation,
    names::{annotation, label},
};

use crate::world::{NODES, World, affinity_matches, scheduler_allows};

macro_rules! promise {
    ($holds:expr, $($broken:tt)+) => {
        if !$holds {
            return Err(format!($($broken)+));
        }
    };
}

/// Each card of a node, with its size and what these reservations hold of it.
fn fill<'a>(node: &str, held: impl Iterator<Item = &'a Reservation> + Clone) -> Vec<(Mib, Mib)> {
    let sizes = NODES.iter().find(|(name, _)| *name == node).unwrap().1.iter().enumerate();
    sizes
        .map(|(n, gib)| (Mib::gib(*gib), held.clone().map(|held| held.on(&format!("GPU-{node}{n}"))).sum()))
        .collect()
}

fn running_on<'a>(world: &'a World, node: &'a str) -> impl Iterator<Item = &'a Reservation> + Clone {
    world.running.values().filter(move |(on, _)| on == node).map(|(_, held)| held)
}

pub fn always(world: &World) -> Result<(), String> {
    for (node, _) in NODES {
        let given = fill(node, running_on(world, node));
        promise!(
            given.iter().all(|(size, used)| used <= size),
            "a card of {node} is overbooked by running pods: {given:?}"
        );
    }
    // A ledger that is merely out of step would fail first, and hide whether the harm itself can happen.
    if !world.compare_and_swap {
        return Ok(());
    }
    for (node, ledger) in &world.ledgers.objects {
        let booked = fill(node, ledger.spec.reservations.iter());
        promise!(
            booked.iter().all(|(size, used)| used <= size),
            "the ledger of {node} promises too much: {booked:?}"
        );
        for held in running_on(world, node) {
            promise!(
                ledger.spec.reservations.contains(held),
                "{} runs on {node} without its reservation",
                held.id
            );
        }
    }
    Ok(())
}

fn fits_somewhere(world: &World, pod: &PodFacts) -> bool {
    let request = &pod.sharing.as_ref().unwrap().request;
    world.nodes.objects.iter().any(|(name, node)| {
        let cards = fill(name, running_on(world, name)).into_iter();
        let fitting = cards.filter(|(size, used)| *used + request.amount.on(*size) <= *size).count();
        !NodeFacts::of(node).cordoned && scheduler_allows(&pod.name, name) && fitting >= request.cards.into()
    })
}

pub fn at_rest(world: &World) -> Result<(), String> {
    for pod in world.facts() {
        let (name, sharing) = (&pod.name, pod.sharing.as_ref().unwrap());
        let Some((node, held)) = world.running.get(name) else {
            promise!(pod.node.is_none(), "{name} is bound and does not run");
            promise!(
                sharing.request.group.is_some() || !fits_somewhere(world, &pod),
                "{name} fits and does not run"
            );
            promise!(
                sharing.condition.as_ref().is_some_and(|why| !why.reserved),
                "{name} waits and is not told why"
            );
            continue;
        };
        let noted = world.pods.objects[name].annotations().get(annotation::GPU_UUID);
        promise!(
            noted == Some(&held.cards.keys().join(",")),
            "{name} has {:?} and is said to have {noted:?}",
            held.cards
        );
        let matches = affinity_matches(sharing, node, &NodeFacts::of(&world.nodes.objects[node]));
        promise!(matches, "a restart of the kubelet would kill {name}: none of its terms matches {node}");
    }
    let idle = world
        .ledgers
        .objects
        .values()
        .flat_map(|ledger| &ledger.spec.reservations)
        .find(|held| !held.is_started());
    promise!(idle.is_none(), "memory is held for nobody who runs: {idle:?}");
    Ok(())
}

pub fn nothing_is_left(world: &World) -> Result<(), String> {
    for (node, ledger) in &world.ledgers.objects {
        promise!(ledger.spec.reservations.is_empty(), "{node} still has {:?}", ledger.spec.reservations);
        let mut keys = world.nodes.objects[node].labels().keys();
        let left =
            keys.find(|key| key.starts_with(label::INVITED_PREFIX) || key.starts_with(label::REVOKED_PREFIX));
        promise!(left.is_none(), "{node} still has the label {left:?}");
    }
    Ok(())
}
