//! What the packing policy learns from the pods that are in the cluster: which requests are common, and how much
//! CPU and host memory go with GPU memory. Both are running totals, so every replica learns the same.

use std::{cmp::Reverse, collections::BTreeMap};

use super::{NodeState, PodFacts};
use crate::{
    Mib,
    api::{Amount, CardSelector, Request, Reservation},
};

/// The part of a request that decides which cards can serve it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Demand {
    pub amount: Amount,
    pub cards: u8,
    /// Models only. A list of UUIDs says nothing of the pods to come.
    pub selector: CardSelector,
}

impl Demand {
    pub fn of(request: &Request) -> Self {
        let (uuids, avoid_uuids, min_mib, max_mib) = Default::default();
        let selector = CardSelector { uuids, avoid_uuids, min_mib, max_mib, ..request.selector.clone() };
        Self { amount: request.amount, cards: request.cards, selector }
    }
}

/// How many unfinished sharing pods there are of each demand, the waiting ones included.
#[derive(Clone, Debug, Default)]
pub struct Mix(BTreeMap<Demand, u32>);

impl Mix {
    pub(super) fn add(&mut self, pod: &PodFacts) {
        if let Some(sharing) = &pod.sharing {
            *self.0.entry(Demand::of(&sharing.request)).or_default() += 1;
        }
    }

    pub(super) fn remove(&mut self, pod: &PodFacts) {
        let Some(sharing) = &pod.sharing else { return };
        let demand = Demand::of(&sharing.request);
        match self.0.get_mut(&demand) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(self.0.remove(&demand)),
        }
    }

    /// At most `limit` demands with their counts, the commonest first.
    pub fn commonest(&self, limit: usize) -> Vec<(&Demand, u32)> {
        let mut counts: Vec<_> = self.0.iter().map(|(demand, count)| (demand, *count)).collect();
        counts.sort_by_key(|(_, count)| Reverse(*count));
        counts.truncate(limit);
        counts
    }
}

/// What the pods on GPU nodes take, sharing or not. Daemons are left out: they come with a node, not with its work.
///
/// The totals are wide enough that nothing saturates, so what was added can be taken away exactly.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RequestTotals {
    gpu_mib: u128,
    cpu_milli: u128,
    memory_bytes: u128,
}

impl RequestTotals {
    pub(super) fn on(node: &NodeState) -> Self {
        if node.rooms.is_empty() {
            return Self::default();
        }
        let (mut cpu_milli, mut memory_bytes) = (node.load.cpu_milli, node.load.memory_bytes);
        for daemon in node.bound.values().filter(|pod| pod.is_daemon) {
            cpu_milli = cpu_milli.saturating_sub(daemon.resources.cpu_milli);
            memory_bytes = memory_bytes.saturating_sub(daemon.resources.memory_bytes);
        }
        let booked: Mib = node.reservations().map(Reservation::total).sum();
        Self { gpu_mib: booked.get().into(), cpu_milli: cpu_milli.into(), memory_bytes: memory_bytes.into() }
    }

    /// Takes one node's earlier part out of the total, and puts its present part in.
    pub(super) fn replace(&mut self, before: Self, after: Self) {
        self.gpu_mib = self.gpu_mib + after.gpu_mib - before.gpu_mib;
        self.cpu_milli = self.cpu_milli + after.cpu_milli - before.cpu_milli;
        self.memory_bytes = self.memory_bytes + after.memory_bytes - before.memory_bytes;
    }

    /// The MiB of GPU memory that are booked for each millicore, and for each byte of host memory, where known.
    pub fn gpu_per_cpu_and_memory(&self) -> [Option<f64>; 2] {
        [self.cpu_milli, self.memory_bytes]
            .map(|taken| (taken > 0 && self.gpu_mib > 0).then(|| self.gpu_mib as f64 / taken as f64))
    }
}
