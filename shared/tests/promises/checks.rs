//! The promises, judged by what containers were given and not by the product's own sums.

use itertools::Itertools;
use kube_core::ResourceExt;
use vramshare_shared::{
    Mib,
    api::{Amount, Request, Reservation},
    cluster::{NodeFacts, PodFacts},
    names::{annotation, label},
    queue::group_of,
};

use crate::{
    scheduler::{affinity_matches, scheduler_allows},
    world::{GROUP_SIZE, NODES, World, is_protected},
};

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

/// A pod's group, unless its members may share cards.
fn apart_in<'a>(world: &'a World, name: &str) -> Option<&'a String> {
    let annotations = world.pods.objects.get(name)?.annotations();
    annotations.get(annotation::GROUP).filter(|_| !annotations.contains_key(annotation::GROUP_ALLOWS))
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
    world.broken.clone().map_or(Ok(()), Err)?;
    let ranks = world.running.iter().filter_map(|(name, (_, held))| Some((apart_in(world, name)?, held)));
    let mut shared =
        ranks.flat_map(|(group, held)| held.cards.keys().map(move |uuid| (group, uuid))).duplicates();
    shared.next().map_or(Ok(()), |(group, uuid)| Err(format!("two members of {group} run on {uuid}")))?;
    for (node, ledger) in &world.ledgers.objects {
        let booked = fill(node, ledger.spec.reservations.iter());
        promise!(
            booked.iter().all(|(size, used)| used <= size),
            "the ledger of {node} promises too much: {booked:?}"
        );
        for held in running_on(world, node) {
            promise!(
                ledger
                    .spec
                    .reservation(&held.id)
                    .is_some_and(|it| (&it.cards, &it.pod) == (&held.cards, &held.pod)),
                "{} runs on {node} without its reservation",
                held.id
            );
        }
    }
    Ok(())
}

/// How many pods like this one would fit beside the claims. Only those that take one card are ever counted past 1.
fn places_for(world: &World, pod: &PodFacts) -> u64 {
    let request = &pod.sharing.as_ref().unwrap().request;
    let open = world
        .nodes
        .objects
        .iter()
        .filter(|(name, node)| !NodeFacts::of(node).cordoned && scheduler_allows(pod, name));
    let group = apart_in(world, &pod.name);
    let fellows = world.running.iter().filter(|(name, _)| group.is_some() && apart_in(world, name) == group);
    let taken = fellows.flat_map(|(_, (_, held))| held.cards.keys()).collect_vec();
    let on_node = |name: &str| {
        let claims = world.ledgers.objects.get(name).into_iter().flat_map(|ledger| &ledger.spec.claims);
        let claims = claims.filter(|claim| claim.id != pod.name && claim.priority >= pod.priority);
        let claimed =
            claims.map(|claim| Reservation::new("", "", claim.cards.clone(), world.now)).collect_vec();
        let cards = fill(name, running_on(world, name).chain(&claimed)).into_iter().enumerate();
        let cards = cards.filter(|(n, _)| !taken.contains(&&format!("GPU-{name}{n}"))).map(|(_, card)| card);
        let copies =
            cards.map(|(size, used)| (size - used).get() / request.amount.on(size).get()).filter(|n| *n > 0);
        if request.cards == 1 && group.is_none() {
            copies.sum()
        } else {
            copies.count() as u64 / u64::from(request.cards)
        }
    };
    open.map(|(name, _)| on_node(name)).sum()
}

/// How many places a waiting pod needs: one, or one for each member of a group that has not started. `None` while
/// members are missing.
fn places_needed(pods: &[PodFacts], pod: &PodFacts) -> Option<u64> {
    let members =
        pods.iter().filter(|other| group_of(pod).is_some() && group_of(other) == group_of(pod)).collect_vec();
    match members.is_empty() || members.iter().any(|member| member.node.is_some()) {
        true => Some(1),
        false => (members.len() == GROUP_SIZE).then_some(GROUP_SIZE as u64),
    }
}

/// No pod that has started since `before` took a place that a waiting pod of higher priority could have had.
pub fn nobody_was_overtaken(world: &World, before: &[String]) -> Result<(), String> {
    let pods = world.facts().into_iter().filter(|pod| group_of(pod).is_none()).collect_vec();
    let request = |pod: &PodFacts| pod.sharing.as_ref().unwrap().request.clone();
    let is_plain = |request: &Request| matches!(request.amount, Amount::Memory(_)) && request.cards == 1;
    for started in pods.iter().filter(|pod| pod.node.is_some() && !before.contains(&pod.name)) {
        let (node, theirs) = (started.node.as_ref().unwrap(), request(started));
        let overtaken =
            pods.iter().filter(|pod| pod.node.is_none() && pod.priority > started.priority).find(|pod| {
                let own = request(pod);
                let is_no_larger =
                    own == theirs || (is_plain(&own) && is_plain(&theirs) && own.amount <= theirs.amount);
                is_no_larger && scheduler_allows(pod, node)
            });
        promise!(overtaken.is_none(), "{} overtook {:?}", started.name, overtaken.map(|pod| &pod.name));
    }
    Ok(())
}

/// Judges the victims of `urgent` pods, which were the only ones to wait. `before` is what was held until then.
pub fn preemption_was_needed(world: &World, urgent: &[String], before: &[Reservation]) -> Result<(), String> {
    let pods = world.facts();
    let given = urgent.iter().filter_map(|name| world.running.get(name)).collect_vec();
    let victims = world.preempted.iter().map(|(pod, _)| &pod.name).collect_vec();
    promise!(
        victims.is_empty() || given.len() == urgent.len(),
        "{victims:?} were evicted, and {urgent:?} do not run"
    );
    for (victim, _) in &world.preempted {
        let is_fellow = |other: &PodFacts| group_of(victim).is_some() && group_of(other) == group_of(victim);
        promise!(!pods.iter().any(is_fellow), "{} was evicted without the rest of its group", victim.name);
        let together =
            world.preempted.iter().filter(|(other, _)| other.name == victim.name || is_fellow(other));
        let together = together.filter_map(|(_, held)| held.as_ref()).collect_vec();
        let is_in_the_way = |node: &str| {
            let held = running_on(world, node).chain(together.iter().copied()).collect_vec();
            fill(node, held.into_iter()).iter().any(|(size, used)| used > size)
        };
        promise!(
            given.iter().any(|(node, _)| is_in_the_way(node)),
            "{} was evicted without need, among {victims:?}",
            victim.name
        );
    }

    // With all pods gone that are surely evictable, a single pod that still waits would not fit either.
    let ([name], []) = (urgent, &given[..]) else { return Ok(()) };
    let request = &pods.iter().find(|pod| pod.name == *name).unwrap().sharing.as_ref().unwrap().request;
    let stays = |held: &&Reservation| {
        pods.iter().any(|pod| pod.name == held.id && (is_protected(&pod.name) || group_of(pod).is_some()))
    };
    for (node, _) in NODES.iter().filter(|(node, _)| !NodeFacts::of(&world.nodes.objects[*node]).cordoned) {
        let cards = fill(node, before.iter().filter(stays));
        let fitting = cards.iter().filter(|(size, used)| request.amount.on(*size) + *used <= *size).count();
        promise!(fitting < request.cards.into(), "{name} waits, and could preempt on {node}");
    }
    Ok(())
}

pub fn at_rest(world: &World) -> Result<(), String> {
    promise!(world.admitting.is_empty(), "a kubelet still waits for its agent");
    let pods = world.facts();
    for pod in &pods {
        let (name, sharing) = (&pod.name, pod.sharing.as_ref().unwrap());
        let Some((node, held)) = world.running.get(name) else {
            promise!(pod.node.is_none(), "{name} is bound and does not run");
            promise!(
                places_needed(&pods, pod).is_none_or(|needed| places_for(world, pod) < needed),
                "{name} fits and does not run"
            );
            promise!(
                sharing.condition.as_ref().is_some_and(|why| !why.is_reserved()),
                "{name} waits and is not told why"
            );
            continue;
        };
        promise!(!world.greedy.contains(name) || is_protected(name), "{name} stays outside its share");
        let noted = world.pods.objects[name].annotations().get(annotation::GPU_UUID);
        promise!(
            noted == Some(&held.cards.keys().join(",")),
            "{name} has {:?} and is said to have {noted:?}",
            held.cards
        );
        let matches =
            affinity_matches(&world.pods.objects[name], node, &NodeFacts::of(&world.nodes.objects[node]));
        promise!(matches, "a restart of the kubelet would kill {name}: none of its terms matches {node}");
    }
    let stopping = world.running.keys().find(|name| !world.pods.objects.contains_key(*name));
    promise!(stopping.is_none(), "{stopping:?} is deleted and still runs");
    let mut claims = world.ledgers.objects.values().flat_map(|ledger| &ledger.spec.claims);
    let stale = claims.find(|claim| claim.preempts() || world.running.contains_key(&claim.id));
    promise!(stale.is_none(), "a claim has not ended: {stale:?}");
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
        promise!(ledger.spec.claims.is_empty(), "{node} still has {:?}", ledger.spec.claims);
        let mut keys = world.nodes.objects[node].labels().keys();
        let left =
            keys.find(|key| key.starts_with(label::INVITED_PREFIX) || key.starts_with(label::REVOKED_PREFIX));
        promise!(left.is_none(), "{node} still has the label {left:?}");
    }
    Ok(())
}
