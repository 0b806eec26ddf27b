//! Choosing the cards that drain for a pod that has waited long. Nobody is evicted for it.

use itertools::Itertools;
use jiff::{SignedDuration, Timestamp};

use super::waiters::{Claims, Waiters, new_claim};
use crate::{
    Mib,
    api::{CardClaim, ClaimKind, ClaimPause},
    cluster::{Cluster, Holding, NodeState, PodFacts, Stay},
    ledger::{Portion, Room},
    placement::{Picker, Reason},
};

/// Lower is better: whether a server must end, when the card last idled in vain, and the memory that must come free.
type Distance = (bool, Option<Timestamp>, Mib);

/// Claims on the cards that are closest to taking the pods.
pub fn closest_cards(
    cluster: &Cluster,
    waiters: &Waiters,
    claim_after: SignedDuration,
    now: Timestamp,
) -> Option<Claims> {
    let choose = |cluster: &Cluster, pod: &PodFacts| {
        let (request, picker) = (&pod.sharing.as_ref()?.request, Picker::new(cluster, pod, now)?);
        let nodes = cluster.nodes().filter_map(|node| {
            let cards = node.spec()?.cards.iter().enumerate().filter(|(at, _)| picker.accepts(node, *at));
            let distances = cards.filter_map(|(at, card)| {
                let room = unclaimed(cluster, node, at, &card.uuid, pod);
                let wanted = Portion::of(request, room.capacity);
                let held: Mib = node.holdings.on(at).iter().map(|holding| holding.portion.size).sum();
                let lack = wanted.size + held - room.free;
                let needs_server = !beside(node, at, room, is_server).takes(wanted);
                let pause = node.spec()?.claim_pauses.get(&card.uuid);
                let may_drain = beside(node, at, room, is_daemon).takes(wanted)
                    && !drains_for_another(node, &card.uuid, waiters)
                    && pause.is_none_or(|pause| now >= end_for(pause, pod, claim_after));
                let in_vain = pause.map(|pause| pause.until.0).filter(|until| *until > pod.created);
                may_drain.then_some(((needs_server, in_vain, lack), at))
            });
            let (distances, cards): (Vec<Distance>, Vec<_>) =
                distances.k_smallest(request.cards.into()).unzip();
            let total = distances.into_iter().reduce(|a, b| (a.0 || b.0, a.1.max(b.1), a.2 + b.2))?;
            (cards.len() == usize::from(request.cards)).then_some((total, node, cards))
        });
        let mut nodes = nodes.sorted_by_key(|(distance, ..)| *distance);
        let (_, node, cards) = nodes.find(|(_, node, cards)| would_run(&picker, node, cards).is_ok())?;
        Some((node.name.clone(), new_claim(pod, request, node, &cards, now)))
    };
    let claim =
        |waiters: &Waiters| waiters.claim_each(cluster, |cluster, pod| choose(cluster, pod).ok_or(())).ok();
    let needs_server = |claims: &Claims| needs_server(cluster, waiters, claims, now);
    waiters
        .on_each_model(cluster, [])
        .iter()
        .filter_map(claim)
        .min_by_key(|claims| needs_server(claims) != Some(false))
}

/// Claims that overlapped would leave no pause between them. That of a deleted pod counts until its pause is written.
fn drains_for_another(node: &NodeState, uuid: &str, waiters: &Waiters) -> bool {
    node.claims().iter().any(|claim| {
        claim.kind == ClaimKind::LongWait
            && claim.cards.contains_key(uuid)
            && claim.priority >= waiters.priority()
            && waiters.pods.iter().all(|pod| pod.id() != Some(&claim.id))
    })
}

/// After a pause other namespaces get the first turn, and then the other pods of the last claim's namespace.
fn end_for(pause: &ClaimPause, pod: &PodFacts, turn: SignedDuration) -> Timestamp {
    let turns = i32::from(pause.namespace == pod.namespace) + i32::from(pod.id() == Some(&pause.id));
    pause.until.0.saturating_add(turn * turns).unwrap_or(Timestamp::MAX)
}

/// What a card would have for the pod if it were empty.
fn unclaimed(cluster: &Cluster, node: &NodeState, card: usize, uuid: &str, pod: &PodFacts) -> Room {
    let claimed = cluster.claims_ahead_on(node, uuid, pod).filter_map(|claim| claim.portion(uuid));
    claimed.fold(node.holdings.empty_rooms[card], Room::beside)
}

fn beside(node: &NodeState, card: usize, room: Room, stays: fn(&&Holding) -> bool) -> Room {
    node.holdings.on(card).iter().filter(stays).fold(room, |room, holding| room.beside(holding.portion))
}

fn is_daemon(holding: &&Holding) -> bool {
    holding.pod.as_ref().is_some_and(|pod| pod.is_daemon)
}

fn is_server(holding: &&Holding) -> bool {
    !matches!(holding.stay, Stay::Until(_)) && holding.pod.as_ref().is_some_and(|pod| pod.is_server)
}

/// Whether the node would take the pod once the cards at these positions were empty, and all that are claimed.
fn would_run(picker: &Picker<'_>, node: &NodeState, cards: &[usize]) -> Result<(), Reason> {
    picker.admits(node)?;
    picker.may_have(node, cards.iter().copied())?;
    let claimed = node.claims().iter().flat_map(|claim| node.positions(&claim.cards));
    let holdings = claimed
        .chain(cards.iter().copied())
        .flat_map(|card| node.holdings.on(card))
        .filter(|it| !is_daemon(it));
    let gone = holdings.filter_map(|holding| holding.pod.as_deref()).unique_by(|pod| &pod.uid).collect_vec();
    picker.has_space_without(node, &gone)
}

/// Whether a server must end before the pods have the room that they have claimed. `None` if they would not run even on
/// empty cards.
pub fn needs_server(
    cluster: &Cluster,
    waiters: &Waiters,
    claims: &[(String, CardClaim)],
    now: Timestamp,
) -> Option<bool> {
    let mut needs_server = false;
    for (node, claim) in claims {
        let (node, pod) = (cluster.node(node)?, waiters.pods.iter().find(|pod| pod.id() == Some(&claim.id))?);
        let position = |uuid: &String| node.spec()?.cards.iter().position(|card| card.uuid == *uuid);
        let cards: Vec<_> = claim.cards.keys().map(position).collect::<Option<_>>()?;
        would_run(&Picker::new(cluster, pod, now)?, node, &cards).ok()?;
        for (uuid, at) in claim.cards.keys().zip(cards) {
            let (room, wanted) = (unclaimed(cluster, node, at, uuid, pod), claim.portion(uuid)?);
            room.takes(wanted).then_some(())?;
            needs_server |= !beside(node, at, room, is_server).takes(wanted);
        }
    }
    Some(needs_server)
}
