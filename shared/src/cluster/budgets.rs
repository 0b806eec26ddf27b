//! PodDisruptionBudgets. The API server checks one eviction at a time, so a set of them is counted here first.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use itertools::Itertools;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube_core::{Selector, SelectorExt};

use super::{PodFacts, Start, namespaced};

#[derive(Clone, Debug, Default)]
pub struct Budgets {
    /// By `namespace/name`.
    pub(super) by_name: BTreeMap<String, Budget>,
}

#[derive(Clone, Debug)]
pub(super) struct Budget {
    selector: Option<Selector>,
    allowed: usize,
    /// Whether a pod that is not ready may be evicted beyond those.
    lets_unready_go: bool,
    /// The names of the pods whose evictions it has already counted.
    disrupted: BTreeSet<String>,
}

impl From<&PodDisruptionBudget> for Budget {
    fn from(budget: &PodDisruptionBudget) -> Self {
        let status =
            budget.status.as_ref().filter(|status| status.observed_generation >= budget.metadata.generation);
        let policy = budget.spec.as_ref().and_then(|spec| spec.unhealthy_pod_eviction_policy.as_deref());
        let is_met =
            status.is_some_and(|it| it.desired_healthy > Some(0) && it.current_healthy >= it.desired_healthy);
        Self {
            lets_unready_go: policy == Some("AlwaysAllow") || is_met,
            selector: budget.spec.as_ref().and_then(|spec| spec.selector.clone()?.try_into().ok()),
            allowed: status.and_then(|status| status.disruptions_allowed?.try_into().ok()).unwrap_or(0),
            disrupted: status
                .iter()
                .flat_map(|it| &it.disrupted_pods)
                .flatten()
                .map(|(name, _)| name.clone())
                .collect(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Protection {
    /// This budget does not allow that many evictions.
    Spent(String),
    /// The API server evicts no pod that has two budgets.
    TwoBudgets { pod: String },
}

impl fmt::Display for Protection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Spent(budget) => write!(f, "the disruption budget {budget} does not allow it"),
            Self::TwoBudgets { pod } => {
                write!(f, "pod {pod} has two disruption budgets, which forbids its eviction")
            }
        }
    }
}

impl Budgets {
    pub fn cover(&self, pod: &PodFacts) -> bool {
        self.covering(pod).next().is_some()
    }

    fn covering<'a>(&'a self, pod: &'a PodFacts) -> impl Iterator<Item = (&'a String, &'a Budget)> {
        namespaced::entries(&self.by_name, &pod.namespace)
            .filter(|(_, budget)| budget.selector.as_ref().is_some_and(|it| it.matches(&pod.labels)))
    }

    /// What keeps these pods from all being evicted, after the `earlier` ones. No pod may be in both.
    pub fn protection<'a>(
        &self,
        pods: impl Iterator<Item = &'a PodFacts>,
        earlier: impl Iterator<Item = &'a PodFacts>,
    ) -> Option<Protection> {
        let mut left = BTreeMap::new();
        for pod in pods.filter(|pod| !matches!(pod.start, Start::Failing(_))) {
            match self.covering(pod).at_most_one() {
                Ok(None) => {}
                Ok(Some((name, budget))) => {
                    *left.entry(name.clone()).or_insert(budget.allowed as isize) -= budget.cost(pod);
                }
                Err(_) => {
                    return Some(Protection::TwoBudgets { pod: format!("{}/{}", pod.namespace, pod.name) });
                }
            }
        }
        if left.is_empty() {
            return None;
        }
        for pod in earlier {
            for (name, budget) in self.covering(pod) {
                left.get_mut(name).into_iter().for_each(|left| *left -= budget.cost(pod));
            }
        }
        left.into_iter().find(|(_, left)| *left < 0).map(|(name, _)| Protection::Spent(name))
    }
}

impl Budget {
    /// By the Eviction API's rule. That lets any Pending pod go, but one that is starting well is counted here, since it
    /// may be ready by the time of its eviction, and the other victims would then have gone in vain.
    fn cost(&self, pod: &PodFacts) -> isize {
        let is_free = match pod.start {
            Start::Failing(_) => true,
            Start::Preparing(_) | Start::Initializing => false,
            Start::Done => !pod.is_ready && self.lets_unready_go,
        };
        (!is_free && !pod.terminating && !self.disrupted.contains(&pod.name)).into()
    }
}
