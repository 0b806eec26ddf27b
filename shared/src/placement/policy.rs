//! How the policies rank the cards that fit.

use super::{
    Picker,
    cost::{Cost, free_on, leftover},
    fragmentation::{Fragmentation, GpuPerHostResource},
};
use crate::{
    api::{Card, Policy, Request},
    cluster::{Cluster, NodeState, Offer, Resources},
    ledger::choose_cards,
};

pub(super) enum Scorer<'a> {
    Fragmentation(Fragmentation<'a>),
    /// Ranks by the memory left on the cards, then on the node: least first for 1, most first for -1.
    Leftover {
        request: &'a Request,
        sign: i64,
    },
}

impl<'a> Scorer<'a> {
    pub(super) fn new(policy: Policy, picker: &Picker<'a>) -> Self {
        let request = picker.request;
        match policy {
            Policy::Fragmentation => Self::Fragmentation(Fragmentation::new(picker)),
            Policy::Pack => Self::Leftover { request, sign: 1 },
            Policy::Spread => Self::Leftover { request, sign: -1 },
        }
    }

    /// Whether it must not be settled for while some node has not been looked at.
    pub(super) fn is_last_resort(&self, cost: Cost) -> bool {
        matches!(self, Self::Fragmentation(_)) && cost[..2] != [0, 0]
    }

    /// The positions of the node's best cards for the request, if it has enough with room.
    pub(super) fn best_cards(&mut self, offer: &Offer, cards: &'a [Card]) -> Option<(Vec<usize>, Cost)> {
        match self {
            Self::Fragmentation(policy) => policy.best_cards(offer, cards),
            Self::Leftover { request, sign } => {
                let left = |at: usize| *sign * leftover(offer.rooms[at], request);
                let chosen = choose_cards(cards, &offer.rooms, request, left)?;
                let cost = [chosen.iter().map(|&at| left(at)).sum(), *sign * free_on(&offer.rooms), 0, 0, 0];
                Some((chosen, cost))
            }
        }
    }
}

/// Where a policy would put a pod that asks for no GPU, going by resources alone.
///
/// In a cluster those pods are the scheduler's business. Simulations place them too.
pub fn host_for<'a>(cluster: &'a Cluster, resources: &Resources, policy: Policy) -> Option<&'a NodeState> {
    let rates = GpuPerHostResource::new(cluster);
    let costs = cluster.nodes().filter_map(|node| {
        let facts = node.facts.as_ref().filter(|facts| node.pod_count < facts.max_pods)?;
        if resources.lacking(&facts.allocatable, &node.load).is_some() {
            return None;
        }
        let free = free_on(&node.rooms);
        let cost = match policy {
            Policy::Fragmentation => (rates.growth(node.spare(), resources, free, 0), free),
            Policy::Pack => (0, free),
            Policy::Spread => (0, -free),
        };
        Some((cost, node))
    });
    costs.min_by_key(|(cost, _)| *cost).map(|(_, node)| node)
}
