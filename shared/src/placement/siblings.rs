//! Keeping the pods of one workload apart: replicas so that one failed card or node does not take them all, and ranks
//! because NCCL refuses two on one card. Critical pods count as each other's siblings, since only one can go first.

use std::collections::BTreeMap;

use itertools::Itertools;
use jiff::Timestamp;

use crate::{
    api::{Group, Policy},
    cluster::{Cluster, NodeState, Offer, PodFacts},
    ledger::Room,
};

/// Where a pod had better not go, because its siblings are there.
#[derive(Default)]
pub(super) struct Siblings<'a>(BTreeMap<&'a str, Crowd>);

/// How many siblings count against a node, and against each of its cards.
pub(super) struct Crowd {
    pub on_node: u32,
    on_cards: Vec<u32>,
}

impl<'a> Siblings<'a> {
    pub fn of(cluster: &'a Cluster, pod: &'a PodFacts, policy: Policy) -> Self {
        let Self(mut crowds) = Self::of_workload(cluster, pod, policy);
        let is_critical = pod.sharing.as_ref().is_some_and(|sharing| sharing.request.compute.critical);
        for node in cluster.nodes().take_while(|_| is_critical) {
            for held in
                node.reservations().filter(|held| held.compute.critical && Some(held.id.as_str()) != pod.id())
            {
                let crowd = crowds.entry(node.name.as_str()).or_insert_with(|| Crowd::none(node));
                node.positions(&held.cards).for_each(|at| crowd.on_cards[at] += 1);
            }
        }
        Self(crowds)
    }

    /// With `spread` each sibling counts, and a rank counts against its cards. Otherwise only a node or a card does that has
    /// them all, or all but one, so that packing loses little. That one may be the pod that this one replaces, whose eviction
    /// has yet to show. A group has [rules of its own](super::members).
    fn of_workload(cluster: &'a Cluster, pod: &'a PodFacts, policy: Policy) -> Self {
        let is_grouped = pod.sharing.as_ref().is_some_and(|sharing| sharing.request.group.is_some());
        if !(pod.is_replica || pod.is_rank) || is_grouped || policy == Policy::Pack {
            return Self::default();
        }
        let each_counts = policy == Policy::Spread || pod.is_rank;
        // A Job with more pods than a group can have is no training.
        let most = if pod.is_rank { Group::MAX_SIZE as usize } else { usize::MAX };
        let seen = cluster.pods().siblings(pod).take(most).filter_map(|id| {
            let node = cluster.node(cluster.holders(id).last()?)?;
            Some((node, node.reservations().find(|held| held.id == *id)?))
        });
        let unseen =
            cluster.nodes_with_unseen().flat_map(|node| node.unseen.iter().map(move |held| (node, held)));
        let mut crowds = BTreeMap::new();
        for (node, held) in seen
            .chain(unseen.filter(|(_, held)| held.owner == pod.owner && Some(held.id.as_str()) != pod.id()))
        {
            let crowd = crowds.entry(node.name.as_str()).or_insert_with(|| Crowd::none(node));
            crowd.on_node += u32::from(policy == Policy::Spread || !pod.is_rank);
            node.positions(&held.cards).for_each(|at| crowd.on_cards[at] += 1);
            if !each_counts && crowds.len() > 2 {
                return Self::default();
            }
        }
        let all: u32 = crowds.values().map(|crowd| crowd.on_node).sum();
        for Crowd { on_node, on_cards } in crowds.values_mut().filter(|_| !each_counts) {
            on_cards
                .iter_mut()
                .chain([on_node])
                .filter(|count| **count + 1 < all)
                .for_each(|count| *count = 0);
        }
        crowds.retain(|_, crowd| each_counts || crowd.on_node > 0);
        Self(crowds)
    }

    pub fn on(&self, node: &str) -> Option<&Crowd> {
        self.0.get(node)
    }
}

impl Crowd {
    fn none(node: &NodeState) -> Self {
        Self { on_node: 0, on_cards: vec![0; node.rooms.len()] }
    }

    /// The offer with only its least crowded cards, then with the next too, and so on. Each comes with that count.
    pub fn narrow<'a>(&'a self, offer: &'a Offer) -> impl Iterator<Item = (u32, Offer)> + 'a {
        self.on_cards.iter().copied().sorted().dedup().map(|most| {
            let room = |(room, count): (&Room, &u32)| {
                if *count > most { room.closed() } else { *room }
            };
            (
                most,
                Offer { rooms: offer.rooms.iter().zip(&self.on_cards).map(room).collect(), ..offer.clone() },
            )
        })
    }
}

impl Cluster {
    /// Whether another process has just reserved on this node, and the pod's siblings count against it.
    pub fn has_new_sibling(&self, pod: &PodFacts, node: &str, now: Timestamp) -> bool {
        let policy = pod.sharing.as_ref().and_then(|sharing| sharing.request.policy).unwrap_or_default();
        self.has_other_replica(node, now) && Siblings::of(self, pod, policy).on(node).is_some()
    }
}
