//! How the policies rank the cards that fit.

use super::fragmentation::Fragmentation;
use crate::{
    cluster::{Cluster, NodeFacts, NodeState, PodFacts},
    ledger::{GpuNodeSpec, choose_cards},
    request::{Policy, Request},
};

/// Lower is better; the second number breaks ties.
pub(super) type Cost = (i64, i64);

pub(super) enum Scorer<'a> {
    Fragmentation(Fragmentation<'a>),
    /// Ranks by the memory left on the cards, then on the node: least first for 1, most first for -1.
    Leftover {
        request: &'a Request,
        sign: i64,
    },
}

impl<'a> Scorer<'a> {
    pub(super) fn new(policy: Policy, cluster: &Cluster, pod: &'a PodFacts, request: &'a Request) -> Self {
        match policy {
            Policy::Fragmentation => {
                Self::Fragmentation(Fragmentation::new(cluster.pods().mix(), pod, request))
            }
            Policy::Pack => Self::Leftover { request, sign: 1 },
            Policy::Spread => Self::Leftover { request, sign: -1 },
        }
    }

    /// The positions of the node's best cards for the request, if it has enough with room.
    pub(super) fn best_cards(
        &mut self,
        node: &NodeState,
        facts: &NodeFacts,
        spec: &GpuNodeSpec,
    ) -> Option<(Vec<usize>, Cost)> {
        match self {
            Self::Fragmentation(policy) => policy.best_cards(node, facts, spec),
            Self::Leftover { request, sign } => {
                let left = |at: usize| *sign * leftover(node, request, at);
                let cards = choose_cards(&spec.cards, &node.rooms, request, left)?;
                let on_node: i64 = node.rooms.iter().map(|room| room.free.get() as i64).sum();
                let cost = (cards.iter().map(|&at| left(at)).sum(), *sign * on_node);
                Some((cards, cost))
            }
        }
    }
}

/// The MiB that the request would leave on one card.
pub(super) fn leftover(node: &NodeState, request: &Request, at: usize) -> i64 {
    let room = node.rooms[at];
    (room.free - request.amount.on(room.capacity)).get() as i64
}
