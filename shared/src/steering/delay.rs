//! Pods that lack no room, and have not started all the same.

use jiff::Timestamp;

use super::{
    state::{Hold, State, Steered},
    timing::{LATE, START},
};
use crate::{
    api::ConditionReason,
    cluster::{Attempt, Cluster, NodeState, PodFacts, Start, Unbound},
    text::quote,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Delay {
    NotTried,
    /// The scheduler has tried it, and does not bind it where it has room.
    NotBound,
    /// It is bound, and none of its containers runs.
    NotStarted,
}

impl Delay {
    /// What keeps a pod, and since when, once that is longer than it should take.
    pub fn of(cluster: &Cluster, pod: &PodFacts, now: Timestamp) -> Option<(Self, Timestamp)> {
        let id = pod.id().filter(|_| !pod.terminating)?;
        let Some(unbound) = pod.unbound() else {
            let (Start::Preparing(bound) | Start::Failing(bound)) = pod.start else { return None };
            return (now.duration_since(bound) >= START).then_some((Self::NotStarted, bound));
        };
        let mut held =
            cluster.holders(id).iter().filter_map(|node| cluster.node(node)?.spec()?.reservation(id));
        let is_late = |since| now.duration_since(since) >= LATE;
        let is_refused = pod.condition().is_some_and(|it| it.reason == ConditionReason::SchedulerRefused);
        let delay = match unbound.attempt {
            _ if unbound.gated => None,
            Attempt::None => is_late(pod.created).then_some(Self::NotTried),
            _ => (is_refused || held.any(|held| is_late(held.at.0))).then_some(Self::NotBound),
        };
        delay.map(|delay| (delay, pod.created))
    }
}

/// What a pod that has room is waiting for, once it is late.
pub fn awaited(cluster: &Cluster, node: &NodeState, steered: Steered<'_>, now: Timestamp) -> Option<String> {
    let pod =
        steered.pod.filter(|_| steered.held.is_some_and(|held| now.duration_since(held.at.0) >= LATE))?;
    let unbound = pod.unbound()?;
    let words = match steered.state {
        State::Held(Hold::Group) => "it waits until the rest of its group is reserved",
        State::Held(Hold::Outage) => {
            "it waits up to a minute for the kubelet, after an outage of the API server"
        }
        State::Held(Hold::Loans) => "it waits until the pods that borrowed its memory have given it back",
        State::Held(Hold::Turn) => "it waits until the node has taken on the pods before it",
        _ if cluster.volumes().is_provisioning(&pod.namespace, &unbound.constraints, &node.name) => {
            "it waits for its volume to be made"
        }
        _ if unbound.attempt == Attempt::None => return Some(not_tried(unbound)),
        _ => "it waits for the scheduler to bind it",
    };
    Some(words.into())
}

pub fn not_tried(pod: &Unbound) -> String {
    let claims = if pod.has_resource_claims { ", and that the pod's resource claims exist" } else { "" };
    format!("no scheduler has tried it; check that a scheduler named {} runs{claims}", quote(&pod.scheduler))
}
