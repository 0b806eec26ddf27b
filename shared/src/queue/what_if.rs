//! Trying changes on a copy of the cluster: adding pods, and taking them away.

use std::sync::Arc;

use jiff::Timestamp;

use super::{
    groups::{GroupPlaces, group_of, place_group},
    preemption::Preemptor,
    victims::Victims,
    waiters::Waiters,
};
use crate::{
    Settings,
    api::Policy,
    cluster::{Cluster, Edit, PodFacts},
    placement::{Picker, Refusal},
};

/// Each further pod costs a search for victims, and the first ones make the point.
const MOST_TRIED: u64 = 8;

/// Each change sees the ones before it. Clone it to try several in turn.
#[derive(Clone)]
pub struct WhatIf {
    cluster: Cluster,
    policy: Policy,
    now: Timestamp,
}

impl AsMut<Cluster> for WhatIf {
    fn as_mut(&mut self) -> &mut Cluster {
        &mut self.cluster
    }
}

impl WhatIf {
    /// `policy` is for pods that name none.
    pub fn new(cluster: &Cluster, policy: Policy, now: Timestamp) -> Self {
        Self { cluster: cluster.clone(), policy, now }
    }

    pub fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    /// Reserves for a sharing pod that is proposed or waiting, and returns the node. Other pods get no refusal.
    pub fn add(&mut self, pod: &Arc<PodFacts>) -> Result<(String, Edit), Option<Box<Refusal>>> {
        let place = self.reserve(pod, None)?;
        self.cluster.apply_pod(PodFacts::clone(pod));
        Ok(place)
    }

    /// Reserves for the members of one group, by the reconciler's rule. `None` if they are in none.
    pub fn add_group(&mut self, members: &[Arc<PodFacts>]) -> Option<GroupPlaces<Option<Box<Refusal>>>> {
        let group = members.iter().filter_map(|pod| group_of(pod)).max_by_key(|group| group.size)?;
        let mut trial = self.clone();
        members.iter().for_each(|pod| trial.cluster.apply_pod(PodFacts::clone(pod)));
        let places = place_group(&mut trial, group, 0, members, Self::reserve);
        if places.shortfall.is_none() {
            *self = trial;
        }
        Some(places)
    }

    /// Takes a pod away, and frees its memory as if its processes had ended.
    pub fn remove(&mut self, pod: &PodFacts) {
        let nodes = pod.id().map(|id| self.cluster.holders(id).to_vec()).unwrap_or_default();
        self.cluster.remove_pod(&pod.uid);
        for node in nodes.iter().chain(&pod.node) {
            self.cluster.change_reservations(node, |state| {
                let written = state.ledger.iter_mut().map(|ledger| &mut ledger.spec.reservations);
                for reservations in written.chain([&mut state.tentative]) {
                    reservations
                        .retain(|held| held.uid().map_or(pod.id() != Some(&held.id), |uid| uid != pod.uid));
                }
            });
        }
    }

    fn reserve(
        &mut self,
        pod: &Arc<PodFacts>,
        policy: Option<Policy>,
    ) -> Result<(String, Edit), Option<Box<Refusal>>> {
        let picker = Picker::new(&self.cluster, pod, self.now).ok_or(None)?;
        let placement =
            policy.map_or_else(|| picker.pick(self.policy, None), |policy| picker.pick_by(policy, None));
        let placement = placement.ok_or_else(|| Box::new(picker.refusal()))?;
        let edit = self.cluster.hold(pod, &placement, self.now);
        Ok((placement.node, edit))
    }
}

/// Who would be evicted for this many new pods like `pod`. A group is not foreseen.
pub fn would_evict(
    cluster: &Cluster,
    settings: &Settings,
    pod: &PodFacts,
    pods: u64,
    now: Timestamp,
) -> Victims {
    let mut victims = Victims::new();
    if group_of(pod).is_some() || cluster.pods().lowest_priority().is_none_or(|lowest| lowest >= pod.priority)
    {
        return victims;
    }
    let mut trial = WhatIf::new(cluster, settings.policy, now);
    for number in 0..pods.min(MOST_TRIED) {
        let mut pod = PodFacts { uid: format!("new{number}"), ..pod.clone() };
        pod.sharing.iter_mut().for_each(|sharing| sharing.id.clone_from(&pod.uid));
        let pod = Arc::new(pod);
        if trial.add(&pod).is_ok() {
            continue;
        }
        let preemptor = Preemptor {
            cluster: trial.cluster(),
            waiters: &Waiters::one(&pod),
            doomed: &Victims::new(),
            now,
        };
        let Ok(found) = preemptor.is_allowed(settings).and_then(|()| preemptor.choose(&[])) else { break };
        found.victims.values().for_each(|victim| trial.remove(victim));
        victims.extend(found.victims);
        trial.add(&pod).ok();
    }
    victims
}
