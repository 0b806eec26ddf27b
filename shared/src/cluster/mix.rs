//! The mix of requests in the cluster, learnt from the pods that are there.

use std::collections::BTreeMap;

use super::PodFacts;
use crate::request::Amount;

/// What packing needs to know of a pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Demand {
    pub amount: Amount,
    pub cards: u8,
    pub cpu_milli: u64,
}

/// How many unfinished sharing pods there are of each demand.
#[derive(Clone, Debug, Default)]
pub struct Mix(BTreeMap<Demand, u32>);

impl Demand {
    pub fn of(pod: &PodFacts) -> Option<Self> {
        let request = &pod.sharing.as_ref()?.request;
        Some(Self { amount: request.amount, cards: request.cards, cpu_milli: pod.resources.cpu_milli })
    }
}

impl Mix {
    pub(super) fn add(&mut self, pod: &PodFacts) {
        if let Some(demand) = Demand::of(pod) {
            *self.0.entry(demand).or_default() += 1;
        }
    }

    pub(super) fn remove(&mut self, pod: &PodFacts) {
        let Some(demand) = Demand::of(pod) else { return };
        match self.0.get_mut(&demand) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(self.0.remove(&demand)),
        }
    }

    pub fn counts(&self) -> impl Iterator<Item = (Demand, u32)> + '_ {
        self.0.iter().map(|(demand, count)| (*demand, *count))
    }
}
