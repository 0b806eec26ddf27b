//! The fragmentation-aware policy: take the card that least increases the memory that nobody can use.
//!
//! For one kind of pod, a node's unusable memory is all that is free there if the pod cannot run on it, and
//! otherwise what is free on cards too small for the pod. Kinds are weighted by how common they are in the cluster.

use std::cmp::Reverse;

use itertools::Itertools;

use super::policy::{Cost, leftover};
use crate::{
    cluster::{Demand, Mix, NodeFacts, NodeState, PodFacts},
    ledger::{GpuNodeSpec, Room, choose_cards, fits},
    request::Request,
};

/// Rarer kinds add time and change few choices.
const KINDS: usize = 32;

pub(super) struct Fragmentation<'a> {
    pod: &'a PodFacts,
    request: &'a Request,
    kinds: Vec<(Demand, u32)>,
}

impl<'a> Fragmentation<'a> {
    pub(super) fn new(mix: &Mix, pod: &'a PodFacts, request: &'a Request) -> Self {
        let common = mix.counts().sorted_by_key(|(_, count)| Reverse(*count)).take(KINDS);
        Self { pod, request, kinds: common.chain(Demand::of(pod).map(|own| (own, 1))).collect() }
    }

    pub(super) fn best_cards(
        &mut self,
        node: &NodeState,
        facts: &NodeFacts,
        spec: &GpuNodeSpec,
    ) -> Option<(Vec<usize>, Cost)> {
        let cpu = facts.allocatable.cpu_milli.saturating_sub(node.load.cpu_milli);
        let after = |cards: &[usize]| {
            let mut rooms = node.rooms.clone();
            for &at in cards {
                let room = rooms[at];
                rooms[at] =
                    Room { free: room.free - self.request.amount.on(room.capacity), idle: false, ..room };
            }
            self.unusable(&rooms, cpu.saturating_sub(self.pod.resources.cpu_milli))
        };
        let left = |at| leftover(node, self.request, at);
        let cards =
            choose_cards(&spec.cards, &node.rooms, self.request, |at| (after(&[at]) << 20) + left(at))?;
        let cost = (after(&cards) - self.unusable(&node.rooms, cpu), cards.iter().map(|&at| left(at)).sum());
        Some((cards, cost))
    }

    fn unusable(&self, rooms: &[Room], cpu_milli: u64) -> i64 {
        let free =
            |rooms: &mut dyn Iterator<Item = &Room>| rooms.map(|room| room.free.get() as i64).sum::<i64>();
        let for_kind = |kind: &Demand| {
            let fitting = rooms.iter().filter(|room| fits(kind.amount, **room)).count();
            let runs = fitting >= kind.cards.into() && kind.cpu_milli <= cpu_milli;
            free(&mut rooms.iter().filter(|room| !runs || !fits(kind.amount, **room)))
        };
        self.kinds.iter().map(|(kind, count)| for_kind(kind) * i64::from(*count)).sum()
    }
}
