//! Choosing where a pod preempts. The scheduler knows no cards, and skips every node that a pod is not invited to.

use std::{collections::BTreeMap, sync::Arc};

use itertools::Itertools;
use jiff::Timestamp;
use smallvec::SmallVec;

use super::{
    groups::group_of,
    victims::{Harm, Obstacle, Search, Seat, Victims, leaves_in_time},
    waiters::{Claims, Waiters, new_claim},
};
use crate::{
    Settings,
    api::{CardClaim, ClaimKind, Request},
    cluster::{Attempt, Cluster, Holding, NodeState, PodFacts},
    ledger::Portion,
    placement::{Picker, Reason},
};

/// Nodes are tried in the order of their estimates, until none can be better or this many have been found to do.
const ENOUGH_NODES: usize = 16;
/// Only system-cluster-critical and system-node-critical reach this, and any namespace may name them.
const SYSTEM_PRIORITY: i32 = 2_000_000_000;

#[derive(Debug)]
pub struct Preemption {
    pub claims: Claims,
    pub victims: Victims,
}

/// Answers who must be evicted for some waiting pods.
#[derive(Clone, Copy)]
pub struct Preemptor<'a> {
    pub cluster: &'a Cluster,
    pub waiters: &'a Waiters,
    /// Pods that are about to be evicted for others.
    pub doomed: &'a Victims,
    pub now: Timestamp,
}

impl Preemptor<'_> {
    /// Whether Kubernetes' rules and the settings let the pods preempt at all.
    pub fn is_allowed(&self, settings: &Settings) -> Result<(), Obstacle> {
        let of_pod = |pod: &Arc<PodFacts>| {
            let unbound = pod.unbound()?;
            let class = unbound.priority_class.as_deref().unwrap_or_default();
            let may_use_class = pod.priority < SYSTEM_PRIORITY
                || pod.namespace == "kube-system"
                || self.cluster.quotas().grant_class(&pod.namespace, class);
            [
                (unbound.never_preempts, Obstacle::Never),
                (unbound.nominated.is_some(), Obstacle::Scheduler),
                (!matches!(unbound.attempt, Attempt::Unschedulable(_)), Obstacle::NotTried),
                (unbound.has_resource_claims, Obstacle::ResourceClaims),
                (!may_use_class, Obstacle::SystemClass),
            ]
            .into_iter()
            .find_map(|(applies, obstacle)| applies.then_some(obstacle))
        };
        if !settings.preemption {
            return Err(Obstacle::Off);
        }
        self.waiters.pods.iter().find_map(of_pod).map_or(Ok(()), Err)
    }

    /// The least harmful way to make room for all the pods. It leaves out the cards whose UUIDs are `left_out`.
    pub fn choose(&self, left_out: &[&str]) -> Result<Preemption, Obstacle> {
        let tries = self.waiters.on_each_model(self.cluster, []);
        let tries = tries.iter().map(|waiters| Preemptor { waiters, ..*self }.claim(left_out));
        least_harmful(tries).map(|(claims, victims)| Preemption { claims, victims })
    }

    fn claim(&self, left_out: &[&str]) -> Result<(Claims, Victims), Obstacle> {
        let mut doomed = self.doomed.clone();
        let claims = self.waiters.claim_each(self.cluster, |cluster, pod| {
            let waiters = &self.waiters.pods;
            let search = Search { cluster, now: self.now, waiters, pod, doomed: &doomed, claimed: None };
            let (node, claim, victims) = choose_for(&search, left_out)?;
            doomed.extend(victims);
            Ok((node, claim))
        });
        let mut claims = claims.map_err(|obstacle| obstacle.unwrap_or(Obstacle::NobodyLower))?;
        doomed.retain(|uid, _| !self.doomed.contains_key(uid));
        // One member's victim can leave room for an earlier member too.
        if claims.len() > 1 {
            let mut trial = self.cluster.clone();
            claims.iter().for_each(|(node, claim)| trial.assume_claim(node, &claim.id, Some(claim)));
            doomed = Preemptor { cluster: &trial, ..*self }.victims_on(&claims).unwrap_or(doomed);
            claims.iter_mut().for_each(|(_, claim)| claim.victims.retain(|uid| doomed.contains_key(uid)));
        }
        Ok((claims, doomed))
    }

    /// Those of the claims' victims that have yet to be evicted, if the pods would then still run.
    pub fn remaining(&self, claims: &[(String, CardClaim)]) -> Result<Victims, Obstacle> {
        for (node, claim) in claims {
            let pod = self.waiters.pods.iter().find(|pod| pod.id() == Some(&claim.id));
            let (pod, node) = pod.zip(self.cluster.node(node)).ok_or(Obstacle::NobodyLower)?;
            let picker = Picker::new(self.cluster, pod, self.now).ok_or(Obstacle::NobodyLower)?;
            let would_run = picker
                .admits(node)
                .and_then(|_| picker.may_have(node, node.positions(&claim.cards)))
                .and_then(|()| has_space_once_outranked_leave(&picker, node, pod, self.now));
            would_run.map_err(|reason| Obstacle::Node(node.name.clone(), reason))?;
        }
        self.victims_on(claims)
    }

    fn victims_on(&self, claims: &[(String, CardClaim)]) -> Result<Victims, Obstacle> {
        let mut seats = BTreeMap::new();
        for (name, claim) in claims {
            let node = self.cluster.node(name).ok_or(Obstacle::Node(name.clone(), Reason::NoNode))?;
            for uuid in claim.cards.keys() {
                let card = node.spec().and_then(|spec| spec.cards.iter().position(|card| card.uuid == *uuid));
                let card = card.ok_or(Obstacle::NobodyLower)?;
                let seat = seats.entry((name, card)).or_insert(Seat { node, card, wanted: Vec::new() });
                seat.wanted.extend(claim.portion(uuid));
            }
        }
        let ids = claims.iter().map(|(_, claim)| claim.id.as_str()).collect();
        let uids = claims.iter().flat_map(|(_, claim)| &claim.victims).map(String::as_str).collect();
        let (Self { cluster, doomed, now, .. }, waiters) = (*self, &self.waiters.pods);
        let pod = waiters.iter().min_by_key(|pod| pod.priority).ok_or(Obstacle::NobodyLower)?;
        Search { cluster, now, waiters, pod, doomed, claimed: Some([ids, uids]) }
            .victims(&seats.into_values().collect_vec())
    }
}

/// The claim's victims whose groups have already lost a member. They follow, even if their room is no longer needed.
/// `priority` is the waiting pod's, since the node's agent could write anything in a claim.
pub fn half_evicted_groups<'a>(
    cluster: &'a Cluster,
    claim: &CardClaim,
    priority: i32,
) -> Vec<&'a Arc<PodFacts>> {
    let known = claim.victims.iter().filter_map(|uid| cluster.pods().get(uid)).collect_vec();
    let some_are_gone = known.len() < claim.victims.len();
    let groups =
        known.into_iter().filter_map(|pod| Some(((&pod.namespace, group_of(pod)?), pod))).into_group_map();
    let struck = groups.into_iter().filter(|(_, members)| {
        members.iter().any(|pod| pod.terminating)
            || (some_are_gone && members.len() < cluster.pods().group_size(members[0]))
    });
    let is_left = |pod: &&Arc<PodFacts>| {
        !pod.terminating && pod.end.is_none() && !pod.is_daemon && pod.priority < priority
    };
    struck.flat_map(|(_, members)| members).filter(is_left).collect()
}

fn choose_for(search: &Search<'_>, left_out: &[&str]) -> Result<(String, CardClaim, Victims), Obstacle> {
    let Search { cluster, pod, now, .. } = *search;
    let (sharing, picker) =
        pod.sharing.as_ref().zip(Picker::new(cluster, pod, now)).ok_or(Obstacle::NobodyLower)?;
    let request = &sharing.request;
    let estimate = |node| {
        let cards = possible_cards(search, &picker, node, request, left_out);
        let harm =
            cards.get(..request.cards.into())?.iter().map(|(harm, _)| *harm).fold(Harm::default(), Harm::and);
        Some((harm, node))
    };
    let mut nodes = cluster.nodes().filter_map(estimate).collect_vec();
    nodes.sort_by_key(|(harm, _)| *harm);

    let (mut found, mut obstacle) =
        (Vec::<(Harm, &NodeState, Vec<usize>, Victims)>::new(), Obstacle::NobodyLower);
    for (least, node) in nodes {
        if found.len() == ENOUGH_NODES || found.iter().any(|(harm, ..)| *harm <= least) {
            break;
        }
        match on_node(search, &picker, node, request, left_out) {
            Ok((harm, cards, victims)) => found.push((harm, node, cards, victims)),
            Err(Obstacle::Node(_, Reason::Selector | Reason::Taint(_))) => {}
            Err(why) if obstacle == Obstacle::NobodyLower => obstacle = why,
            Err(_) => {}
        }
    }
    let (_, node, cards, victims) = found.into_iter().min_by_key(|(harm, ..)| *harm).ok_or(obstacle)?;
    let uids = victims.keys().cloned().collect();
    let claim = CardClaim {
        kind: ClaimKind::Preemption,
        victims: uids,
        ..new_claim(pod, request, node, &cards, now)
    };
    Ok((node.name.clone(), claim, victims))
}

/// The positions of the cards where priorities would let the pod in, the least harmful first.
fn possible_cards<'a>(
    search: &Search<'a>,
    picker: &Picker<'_>,
    node: &'a NodeState,
    request: &Request,
    left_out: &[&str],
) -> SmallVec<[(Harm, usize); 8]> {
    let accepts = |at: usize| {
        let is_left_out = |uuid: &&str| node.spec().is_some_and(|spec| spec.cards[at].uuid == *uuid);
        picker.accepts(node, at) && !left_out.iter().any(is_left_out)
    };
    let rooms = node.holdings.empty_rooms.iter().enumerate().filter(|(at, _)| accepts(*at));
    let mut cards: SmallVec<_> = rooms
        .filter_map(|(at, room)| Some((search.estimate(node, at, Portion::of(request, room.capacity))?, at)))
        .collect();
    cards.sort_unstable();
    cards
}

fn on_node<'a>(
    search: &Search<'a>,
    picker: &Picker<'_>,
    node: &'a NodeState,
    request: &Request,
    left_out: &[&str],
) -> Result<(Harm, Vec<usize>, Victims), Obstacle> {
    let refusal = |reason| Obstacle::Node(node.name.clone(), reason);
    picker
        .admits(node)
        .and_then(|_| has_space_once_outranked_leave(picker, node, search.pod, search.now))
        .map_err(refusal)?;
    let cards = possible_cards(search, picker, node, request, left_out)
        .into_iter()
        .map(|(_, card)| card)
        .collect_vec();
    // A victim that holds several cards looks dear on the first, so such a card is also tried as the first.
    let is_wide = |holding: &Holding| {
        holding.members > 1 || holding.pod.iter().flat_map(|pod| &pod.sharing).any(|it| it.request.cards > 1)
    };
    let wide = cards.iter().filter(|card| request.cards > 1 && node.holdings.on(**card).iter().any(is_wide));
    let tries =
        [None].into_iter().chain(wide.map(Some)).map(|first| add_cards(search, node, request, first, &cards));
    let (chosen, victims) = least_harmful(tries)?;
    let is_gone = |other: &&Arc<PodFacts>| {
        other.terminating || victims.contains_key(&other.uid) || search.doomed.contains_key(&other.uid)
    };
    let gone = node.bound.values().filter(is_gone).map(|other| &**other).collect_vec();
    // What else the pod lacks, the scheduler takes from at least one more victim.
    let more = node.holdings.lowest_priority.filter(|_| picker.has_space_without(node, &gone).is_err());
    let harm = more.map_or(Harm::default(), |priority| Harm::new(priority, 1, 0)).and(Harm::of(&victims));
    Ok((harm, chosen, victims))
}

/// Takes one of the `cards` after another, each time the one that adds the least harm.
fn add_cards<'a>(
    search: &Search<'a>,
    node: &'a NodeState,
    request: &Request,
    first: Option<&usize>,
    cards: &[usize],
) -> Result<(Vec<usize>, Victims), Obstacle> {
    let seat = |card: &usize| Seat {
        node,
        card: *card,
        wanted: vec![Portion::of(request, node.rooms[*card].capacity)],
    };
    let (mut chosen, mut victims) = (Vec::from_iter(first.copied()), Victims::new());
    while chosen.len() < request.cards.into() {
        let sets =
            cards.iter().filter(|card| !chosen.contains(card)).map(|card| [&chosen[..], &[*card]].concat());
        let tries =
            sets.map(|set| search.victims(&set.iter().map(seat).collect_vec()).map(|victims| (set, victims)));
        (chosen, victims) = least_harmful(tries)?;
    }
    Ok((chosen, victims))
}

/// Or else the first obstacle.
fn least_harmful<T>(
    tries: impl Iterator<Item = Result<(T, Victims), Obstacle>>,
) -> Result<(T, Victims), Obstacle> {
    let (possible, obstacles): (Vec<_>, Vec<_>) = tries.partition_result();
    let best = possible.into_iter().min_by_key(|(_, victims)| Harm::of(victims));
    best.ok_or_else(|| obstacles.into_iter().next().unwrap_or(Obstacle::NobodyLower))
}

fn has_space_once_outranked_leave(
    picker: &Picker<'_>,
    node: &NodeState,
    pod: &PodFacts,
    now: Timestamp,
) -> Result<(), Reason> {
    let is_gone = |other: &&PodFacts| {
        let is_outranked = other.priority < pod.priority && !other.is_daemon;
        other.grace_ends.map_or(is_outranked, |end| leaves_in_time(end.as_second(), is_outranked, now))
    };
    picker.has_space_without(node, &node.bound.values().map(|other| &**other).filter(is_gone).collect_vec())
}
