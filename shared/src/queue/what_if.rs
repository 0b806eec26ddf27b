//! Trying changes on a copy of the cluster: adding pods, and taking them away.

use std::{collections::HashSet, sync::Arc};

use itertools::Itertools;
use jiff::Timestamp;

use super::{
    groups::{GroupPlaces, forming_group, group_of, name_and_size, place_group},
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

/// A pod that has got no place, or the members of a group.
#[derive(Clone, Debug)]
pub struct Unplaced {
    pub pods: Vec<Arc<PodFacts>>,
    refusal: Option<Box<Refusal>>,
    /// See [`GroupPlaces::shortfall`].
    pub shortfall: Option<String>,
}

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
        let group = name_and_size(&self.cluster, members)?;
        let mut trial = self.clone();
        members.iter().for_each(|pod| trial.cluster.apply_pod(PodFacts::clone(pod)));
        let places = place_group(&mut trial, group, 0, members, Self::reserve);
        if places.shortfall.is_none() {
            *self = trial;
        }
        Some(places)
    }

    /// Gives their places to these waiting pods, in order and with their groups, where they fit. Returns the others.
    pub fn serve(&mut self, pods: impl IntoIterator<Item = Arc<PodFacts>>) -> Vec<Unplaced> {
        let pods = pods.into_iter().collect_vec();
        let mut groups = pods
            .iter()
            .filter_map(|pod| Some((forming_group(&self.cluster, pod)?, pod.clone())))
            .into_group_map();
        let (mut refused_shapes, mut left) = (HashSet::new(), Vec::new());
        for pod in &pods {
            let shape = pod.unbound().map(|unbound| unbound.shape);
            let key = group_of(pod).map(|group| (pod.namespace.as_str(), group.name.as_str()));
            if let Some(members) = key.and_then(|key| groups.get_mut(&key)).map(std::mem::take) {
                let Some(GroupPlaces { unplaced, shortfall, .. }) = self.add_group(&members) else {
                    continue;
                };
                let (extra, refusals): (Vec<_>, Vec<_>) = unplaced.into_iter().unzip();
                let pods = if shortfall.is_some() { members } else { extra };
                let refusal = refusals.into_iter().next().flatten();
                left.extend((!pods.is_empty()).then_some(Unplaced { pods, refusal, shortfall }));
            } else if refused_shapes.contains(&shape) || self.add_if_it_fits(pod).is_none() {
                refused_shapes.insert(shape);
                left.push(Unplaced { pods: vec![pod.clone()], refusal: None, shortfall: None });
            }
        }
        left
    }

    /// As [`Self::add`], without the cost of saying why not.
    fn add_if_it_fits(&mut self, pod: &Arc<PodFacts>) -> Option<()> {
        let placement = Picker::new(&self.cluster, pod, self.now)?.pick(self.policy, None)?;
        self.cluster.hold(pod, &placement, self.now);
        self.cluster.apply_pod(PodFacts::clone(pod));
        Some(())
    }

    /// Why a pod that [`Self::serve`] has left over does not fit. For a group it is the first member that did not.
    pub fn refusal(&self, unplaced: &Unplaced) -> Option<Refusal> {
        let of_pod = || Some(Picker::new(&self.cluster, unplaced.pods.first()?, self.now)?.refusal());
        unplaced.refusal.as_deref().cloned().or_else(|| unplaced.shortfall.is_none().then(of_pod)?)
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
    let tried = pods.min(MOST_TRIED);
    for number in 0..tried {
        let pod = Arc::new(pod.copy(format!("new{number}")));
        if trial.add_if_it_fits(&pod).is_some() {
            continue;
        }
        let preemptor = Preemptor {
            cluster: trial.cluster(),
            waiters: &Waiters::one(&pod),
            doomed: &Victims::new(),
            now,
        };
        let Ok(found) = preemptor.is_allowed(settings).and_then(|()| preemptor.choose(&[])) else { break };
        // The first change copies much of the index, and admission asks about one pod.
        if number + 1 < tried {
            found.victims.values().for_each(|victim| trial.remove(victim));
            trial.add_if_it_fits(&pod);
        }
        victims.extend(found.victims);
    }
    victims
}
