//! The verdict, from the orders, the containers' journals and the pods' last states.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::faults::{Fault, Injected};
use super::journal::ContainerRun;
use super::observer::Failed;
use super::observer::order_of;
use super::order::{Ending, Kind, Need, Order};
use super::report::Failure;
use crate::{NodeSpec, PodExt};

/// The scheduler's and the kubelet's watches back off for up to a minute after an outage, and again before they list.
const RELIST: SignedDuration = SignedDuration::from_secs(120);

/// What the kubelet says when it rejects a pod because no device plugin answers.
const NO_PLUGIN: [&str; 6] = [
    "no healthy devices",
    "unhealthy devices",
    "unregistered device",
    "code = Unavailable",
    "code = Canceled",
    "resource: vramshare.io/share",
];

/// How long after a kill its node may lack a plugin.
const RECOVERY: SignedDuration = SignedDuration::from_secs(60);

/// How long an annotation may lag, in a journal's hundredths of a second. A change of leader fits in it.
const CATCH_UP: u64 = 3000;

/// A card as the simulated driver has it.
#[derive(Clone, Debug)]
pub struct Card {
    pub node: String,
    pub uuid: String,
    pub model: String,
    pub mib: u64,
}

impl Card {
    pub fn all_of(node: &NodeSpec) -> Vec<Self> {
        let card = |card: &nvml_sim::Card| Self {
            node: node.name.clone(),
            uuid: card.uuid.clone(),
            model: card.model.clone(),
            mib: card.mib,
        };
        node.driver.cards.iter().map(card).collect()
    }
}

pub struct Evidence<'a> {
    pub cards: &'a [Card],
    pub orders: &'a [Order],
    pub runs: &'a [ContainerRun],
    pub pods: &'a [Pod],
    pub faults: &'a [Injected],
}

impl Evidence<'_> {
    pub fn pods_run(&self) -> usize {
        self.runs.iter().map(|run| &run.pod_uid).collect::<BTreeSet<_>>().len()
    }

    fn need(&self, run: &ContainerRun) -> &Need {
        &self.orders[run.order].need
    }

    /// Each container start that took a card past its size.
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
                let taken: u64 = alive.iter().map(|run| self.need(run).mib_on(card)).sum();
                if taken > card.mib {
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

    pub fn wrong_cards(&self) -> Vec<String> {
        let judge = |run: &ContainerRun| {
            let fault = self.fault_in(run).filter(|_| self.cut_short(run).is_none())?;
            Some(format!("{} on {} got {}, {fault}", run.pod, run.node, run.devices.join(",")))
        };
        self.runs.iter().filter_map(judge).collect()
    }

    /// Why a container of a pod that was deleted early cannot be held to that pod's annotation.
    pub fn cut_short(&self, run: &ContainerRun) -> Option<&'static str> {
        self.fault_in(run)?;
        let pod = self.pod(run).filter(|pod| pod.metadata.deletion_timestamp.is_some())?;
        if run.devices == ["unset"] && pod.phase() == "Pending" {
            // The kubelet forgets a deleted pod's devices, even while it is creating the pod's container.
            return Some("deleted while Pending, and started by the kubelet with no card");
        }
        if self.misfit(run).is_some() || run.last - run.first >= CATCH_UP {
            return None;
        }
        // The scheduler may choose a one-card node by itself, and the annotation then follows.
        if self.cards.iter().filter(|card| card.node == run.node).count() == 1 {
            return Some("got its node's only card, and was deleted before its annotation followed");
        }
        // It may also follow an invitation that was taken back, and the agent then chooses the cards.
        let bound = pod.condition("PodScheduled")?.last_transition_time.as_ref()?.0;
        (pod.booked_uuid().is_none() && self.follows_outage(bound))
            .then_some("was bound by a stale Node, and deleted before it had an annotation")
    }

    fn follows_outage(&self, time: Timestamp) -> bool {
        let mut outages = self.faults.iter().filter(|fault| fault.kind == Fault::ApiServer);
        outages.any(|fault| (fault.at..fault.at + RELIST).contains(&time))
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
    fn misfit(&self, run: &ContainerRun) -> Option<String> {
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
                ("Pending", None) => waiting.entry(order.number).or_default().push(pod),
                ("Pending", Some(node)) => {
                    found.push(format!("{name} is bound to {node} but does not start"))
                }
                ("Running", _) if order.ending == Ending::Exits => found.push(format!("{name} does not end")),
                ("Running", _) => {
                    let run = self.runs.iter().find(|run| Some(&run.pod_uid) == pod.metadata.uid.as_ref());
                    for (card, free) in self.cards.iter().zip(&mut free) {
                        if run.is_some_and(|run| run.devices.contains(&card.uuid)) {
                            *free = free.saturating_sub(order.need.mib_on(card) * order.need.containers);
                        }
                    }
                }
                _ => {}
            }
        }
        for (number, pods) in waiting {
            let order = &self.orders[number];
            let mut together = 1;
            if order.kind == Kind::Group {
                let live = |pod: &&Pod| {
                    order_of(pod) == Some(number) && ["Pending", "Running"].contains(&pod.phase())
                };
                if self.pods.iter().filter(live).count() < order.pods as usize {
                    continue;
                }
                together = pods.len();
            }
            let mut free = free.clone();
            if (0..together).all(|_| self.take(&order.need, &mut free)) {
                let why =
                    |pod: &Pod| pod.condition("vramshare.io/Reserved").and_then(|it| it.message.clone());
                found.extend(
                    pods.iter().map(|pod| format!("{} fits, but waits: {:?}", pod.name_any(), why(pod))),
                );
            }
        }
        found
    }

    /// Takes room for one pod from `free`, if some node has it.
    fn take(&self, need: &Need, free: &mut [u64]) -> bool {
        let size = |at: usize| need.mib_on(&self.cards[at]) * need.containers;
        let room_on = |node: &str| {
            let suits = |at: &usize| {
                self.cards[*at].node == node && need.accepts(&self.cards[*at]) && size(*at) <= free[*at]
            };
            let chosen: Vec<_> = (0..free.len()).filter(suits).take(need.cards).collect();
            (chosen.len() == need.cards).then_some(chosen)
        };
        let Some(chosen) = self.cards.iter().find_map(|card| room_on(&card.node)) else { return false };
        chosen.into_iter().for_each(|at| free[at] -= size(at));
        true
    }

    pub fn failures(&self, failed: &[Failed]) -> Vec<Failure> {
        let judge = |Failed { seen, pod, had_started }: &Failed| {
            let status = pod.status.clone().unwrap_or_default();
            let states = status.container_statuses.iter().flatten().flat_map(|container| &container.state);
            let ending = states.flat_map(|state| &state.terminated).find_map(|end| end.reason.clone());
            let reason = status.reason.or(ending).unwrap_or("a container failed".into());
            let message = status.message.unwrap_or_default();
            let runs = || self.runs.iter().filter(|run| Some(&run.pod_uid) == pod.metadata.uid.as_ref());
            let had_run = *had_started && runs().next().is_some();
            let is_recent = |fault: &Injected| (fault.at..fault.at + RECOVERY).contains(seen);
            let is_turned_away = ["NodeAffinity", "OutOfvramshare.io/gpu-mem"].contains(&&*reason)
                || message.contains("vramshare: the pod needs");
            let killed = |kinds: &[Fault]| {
                self.faults.iter().rfind(|fault| {
                    kinds.contains(&fault.kind) && fault.node.as_deref() == pod.node() && is_recent(fault)
                })
            };
            let no_plugin = NO_PLUGIN.iter().find(|words| message.contains(*words));
            let kubelet_died = killed(&[Fault::Kubelet]).is_some();
            let (cause, is_traced) = match (killed(&[Fault::Agent, Fault::Kubelet]), no_plugin) {
                _ if kubelet_died && runs().next().is_some() && runs().all(|run| run.finished) => {
                    ("kubelet killed; it rejected a pod that had already finished".into(), true)
                }
                _ if had_run => (format!("{reason}, after it had started"), false),
                _ if kubelet_died && reason == "StartError" => {
                    ("kubelet killed while it started the container".into(), true)
                }
                (Some(kill), Some(words)) => (format!("{}; the kubelet said `{words}`", kill.kind), true),
                _ if is_turned_away && self.follows_outage(*seen) => (
                    format!(
                        "API server killed; the scheduler or the kubelet went by a stale Node ({reason})"
                    ),
                    true,
                ),
                _ if is_turned_away
                    && self.cards.iter().filter(|card| Some(&*card.node) == pod.node()).count() == 1 =>
                {
                    (
                        format!(
                            "the scheduler chose a one-card node as it closed, or before its memory was free ({reason})"
                        ),
                        true,
                    )
                }
                _ => (reason, false),
            };
            Failure {
                cause,
                is_traced,
                detail: format!(
                    "{} on {} at {seen}: {message}",
                    pod.name_any(),
                    pod.node().unwrap_or("no node")
                ),
            }
        };
        failed.iter().map(judge).collect()
    }
}

#[cfg(test)]
#[path = "check_tests.rs"]
mod tests;
