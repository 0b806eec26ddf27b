//! What went wrong, from the orders, the containers' journals and the pods' last states.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::card::Card;
use super::journal::ContainerRun;
use super::observer::order_of;
use super::order::{Ending, Hindrance, Kind, Need, Order};
use crate::PodExt;

pub struct Evidence<'a> {
    pub cards: &'a [Card],
    pub orders: &'a [Order],
    pub runs: &'a [ContainerRun],
    pub pods: &'a [Pod],
}

impl Evidence<'_> {
    pub fn pods_run(&self) -> usize {
        self.runs.iter().map(|run| &run.pod_uid).collect::<BTreeSet<_>>().len()
    }

    pub fn runs_on_slices(&self) -> usize {
        let slices = self.cards.iter().filter(|card| card.is_slice);
        slices.map(|card| self.runs.iter().filter(|run| run.devices.contains(&card.uuid)).count()).sum()
    }

    fn need(&self, run: &ContainerRun) -> &Need {
        &self.orders[run.order].need
    }

    /// Each container start that took a card past its size, or gave a slice a second pod.
    pub fn overbookings(&self) -> Vec<String> {
        let mut found = Vec::new();
        for card in self.cards {
            let mut runs: Vec<_> = self.runs.iter().filter(|run| run.devices.contains(&card.uuid)).collect();
            runs.sort_by_key(|run| run.first);
            let mut alive: Vec<&ContainerRun> = Vec::new();
            for run in runs {
                // Only a later heartbeat proves that a container was still there: ticks are coarse.
                alive.retain(|other| other.last > run.first);
                alive.push(run);
                let taken: u64 = alive.iter().map(|run| self.need(run).mib_of(&run.container, card)).sum();
                if taken > card.mib
                    || (card.is_slice && alive.iter().any(|other| other.pod_uid != run.pod_uid))
                {
                    let holders: Vec<_> = alive.iter().map(|run| run.pod.as_str()).collect();
                    let (uuid, node, mib, holders) = (&card.uuid, &card.node, card.mib, holders.join(", "));
                    found.push(format!(
                        "{uuid} on {node} has {mib} MiB, but {holders} held {taken} MiB at once"
                    ));
                }
            }
        }
        found
    }

    pub fn wrong_cards(&self) -> Vec<(&ContainerRun, String)> {
        let judge = |run| {
            let fault = self.fault_in(run)?;
            Some((run, format!("{} on {} got {}, {fault}", run.pod, run.node, run.devices.join(","))))
        };
        self.runs.iter().filter_map(judge).collect()
    }

    /// Each two members of a group that ran at once on one card, or on two models.
    pub fn misplaced_members(&self) -> Vec<String> {
        let members = self.runs.iter().filter(|run| self.orders[run.order].kind == Kind::Group);
        let model = |run: &ContainerRun| {
            self.cards.iter().find(|card| run.devices.contains(&card.uuid)).map(|it| &it.model)
        };
        let pairs = members.clone().flat_map(|a| members.clone().map(move |b| (a, b)));
        pairs
            .filter(|(a, b)| a.order == b.order && a.pod < b.pod && a.first < b.last && b.first < a.last)
            .filter(|(a, b)| model(a).zip(model(b)).is_some_and(|(x, y)| x != y || a.devices == b.devices))
            .map(|(a, b)| {
                format!("{} ran on {:?}, and its fellow {} on {:?}", a.pod, a.devices, b.pod, b.devices)
            })
            .collect()
    }

    /// Each container that was given cards and told another share than it asked for.
    pub fn wrong_shares(&self) -> Vec<String> {
        let judge = |run: &ContainerRun| {
            let cards = self.cards.iter().filter(|card| run.devices.contains(&card.uuid));
            let asked = cards.map(|card| self.need(run).mib_of(&run.container, card)).min()?;
            let (container, pod, told) = (&run.container, &run.pod, run.share >> 20);
            (run.share != asked << 20)
                .then(|| format!("{container} of {pod} asked for {asked} MiB, and was told {told} MiB"))
        };
        self.runs.iter().filter_map(judge).collect()
    }

    fn pod(&self, run: &ContainerRun) -> Option<&Pod> {
        self.pods.iter().find(|pod| pod.metadata.uid.as_ref() == Some(&run.pod_uid))
    }

    fn fault_in(&self, run: &ContainerRun) -> Option<String> {
        let booked = self.pod(run).and_then(PodExt::booked_uuid).unwrap_or("nothing");
        let agrees =
            booked.split(',').collect::<BTreeSet<_>>() == run.devices.iter().map(String::as_str).collect();
        self.misfit(run).or_else(|| (!agrees).then(|| format!("but its annotation says {booked}")))
    }

    /// How the cards differ from what was asked for.
    pub fn misfit(&self, run: &ContainerRun) -> Option<String> {
        let need = self.need(run);
        let received: BTreeSet<_> = run.devices.iter().map(String::as_str).collect();
        for uuid in &received {
            match self.cards.iter().find(|card| card.uuid == *uuid && card.node == run.node) {
                None => return Some("which is no card of that node".into()),
                Some(card) if !need.accepts(card) => {
                    return Some(format!("which breaks its selectors: {need:?}"));
                }
                Some(_) => {}
            }
        }
        (received.len() != need.cards).then(|| format!("but asked for {} cards", need.cards))
    }

    /// What should not last once faults and churn have ended. `pods` must be the live ones.
    pub fn unsettled(&self) -> Vec<String> {
        let mut found = Vec::new();
        let mut free: Vec<u64> = self.cards.iter().map(|card| card.mib).collect();
        let mut waiting: BTreeMap<usize, Vec<&Pod>> = BTreeMap::new();
        for pod in self.pods {
            let Some(order) = order_of(pod).map(|number| &self.orders[number]) else { continue };
            let name = pod.name_any();
            match (pod.phase(), pod.node()) {
                _ if pod.metadata.deletion_timestamp.is_some() => found.push(format!("{name} does not end")),
                ("Pending", None) if order.hindrance == Some(Hindrance::NeverTried) => {
                    let reason = pod.condition("vramshare.io/Reserved").and_then(|it| it.reason.as_deref());
                    found.extend(
                        (reason != Some("NotTried"))
                            .then(|| format!("{name} is never tried, and says {reason:?}")),
                    );
                }
                ("Pending", None) => waiting.entry(order.number).or_default().push(pod),
                ("Pending", Some(node)) => {
                    found.push(format!("{name} is bound to {node} but does not start"))
                }
                ("Running", _) if order.ending == Ending::Exits => found.push(format!("{name} does not end")),
                ("Running", _) => {
                    let run = self.runs.iter().find(|run| Some(&run.pod_uid) == pod.metadata.uid.as_ref());
                    for (card, free) in self.cards.iter().zip(&mut free) {
                        if run.is_some_and(|run| run.devices.contains(&card.uuid)) {
                            *free = free.saturating_sub(order.need.mib_on(card));
                        }
                    }
                }
                _ => {}
            }
        }
        for (number, pods) in waiting {
            let order = &self.orders[number];
            let (mut together, mut fellows) = (1, Vec::new());
            if order.kind == Kind::Group {
                let live = |pod: &&Pod| {
                    order_of(pod) == Some(number) && ["Pending", "Running"].contains(&pod.phase())
                };
                if self.pods.iter().filter(live).count() < order.pods as usize {
                    continue;
                }
                together = pods.len();
                fellows.extend(self.pods.iter().filter(live).filter_map(PodExt::booked_uuid));
            }
            let fits_on = |model: &str| {
                let is_open = |card: &Card| {
                    order.kind != Kind::Group
                        || (card.model == model && !fellows.contains(&card.uuid.as_str()))
                };
                let mut free: Vec<_> = self
                    .cards
                    .iter()
                    .zip(&free)
                    .map(|(card, free)| if is_open(card) { *free } else { 0 })
                    .collect();
                (0..together).all(|_| self.take(&order.need, &mut free))
            };
            let mut settling =
                self.cards.iter().filter(|card| fellows.is_empty() || fellows.contains(&card.uuid.as_str()));
            if settling.any(|card| fits_on(&card.model)) {
                let why =
                    |pod: &Pod| pod.condition("vramshare.io/Reserved").and_then(|it| it.message.clone());
                found.extend(
                    pods.iter().map(|pod| format!("{} fits, but waits: {:?}", pod.name_any(), why(pod))),
                );
            }
        }
        found
    }

    /// Closes the cards for one pod in `free`, if some node has them.
    fn take(&self, need: &Need, free: &mut [u64]) -> bool {
        let size = |at: usize| need.mib_on(&self.cards[at]);
        let room_on = |node: &str| {
            let suits = |at: &usize| {
                self.cards[*at].node == node && need.accepts(&self.cards[*at]) && size(*at) <= free[*at]
            };
            let chosen: Vec<_> = (0..free.len()).filter(suits).take(need.cards).collect();
            (chosen.len() == need.cards).then_some(chosen)
        };
        let Some(chosen) = self.cards.iter().find_map(|card| room_on(&card.node)) else { return false };
        chosen.into_iter().for_each(|at| free[at] = 0);
        true
    }
}

#[cfg(test)]
#[path = "check_tests.rs"]
pub(super) mod tests;
