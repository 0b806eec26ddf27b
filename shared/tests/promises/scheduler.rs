//! The scheduler, and the check of its binds.

use itertools::Itertools;
use k8s_openapi::{
    api::core::v1::{Node, Pod, PodCondition},
    apimachinery::pkg::apis::meta::v1::Time,
};
use rand::{RngExt, seq::IteratorRandom};
use vramshare_shared::{
    Mib,
    cluster::{Attempt, NodeFacts, PodFacts, term_matches},
    queue::group_of,
    steering::deny_binding,
    text::digest,
};

use crate::{
    support::ABSENT,
    world::{NODES, World},
};

pub fn affinity_matches(pod: &Pod, name: &str, node: &NodeFacts) -> bool {
    let nodes = pod.spec.as_ref().and_then(|spec| spec.affinity.as_ref()?.node_affinity.as_ref()).unwrap();
    let terms =
        &nodes.required_during_scheduling_ignored_during_execution.as_ref().unwrap().node_selector_terms;
    terms.iter().any(|term| term_matches(term, name, &node.labels))
}

pub fn is_never_tried(pod: &PodFacts) -> bool {
    pod.unbound().is_some_and(|unbound| unbound.scheduler == ABSENT)
}

/// A scheduling rule that the picker does not know: some pods cannot run on one of the nodes.
pub fn scheduler_allows(pod: &PodFacts, node: &str) -> bool {
    let barred =
        NODES.get(digest([&*pod.name]) as usize % 11).filter(|_| group_of(pod).is_none() && !pod.is_replica);
    !is_never_tried(pod) && barred.is_none_or(|(barred, _)| *barred != node)
}

impl World {
    /// Unless `is_calm`, it may go by old copies of the Nodes, and no replica may check the bind.
    pub fn schedule(&mut self, name: &str, is_calm: bool) {
        let pod = self.pods.objects.get(name).map(PodFacts::of);
        let Some(pod) = pod.filter(|pod| pod.node.is_none() && !is_never_tried(pod)) else { return };
        let behind = if is_calm || self.random.random_bool(0.7) { 0 } else { self.random.random_range(1..8) };
        let log = self.nodes.log.iter().rev().skip(behind).unique_by(|(name, _)| name);
        let charge = |pod: &PodFacts| pod.sharing.as_ref().unwrap().charged;
        let fits = |(name, node): &&(String, Option<Node>)| {
            let node = NodeFacts::of(node.as_ref().unwrap());
            let charged = || self.bound_to(name).iter().chain([&pod]).map(charge).sum::<Mib>();
            affinity_matches(&self.pods.objects[&pod.name], name, &node)
                && !node.cordoned
                && scheduler_allows(&pod, name)
                && node.published[0][1] >= Some(charged().bytes())
        };
        let fitting = log.filter(fits).map(|(name, _)| name.clone()).collect_vec();
        let reason = match fitting.into_iter().choose(&mut self.random) {
            None if matches!(pod.unbound().unwrap().attempt, Attempt::Unschedulable(_)) => return,
            None => "Unschedulable",
            Some(node) => {
                let checker = self.replicas.get(if is_calm { 0 } else { self.random.random_range(0..3) });
                if checker.is_none_or(|it| deny_binding(&it.cluster, name, &node, self.now).is_none()) {
                    self.pods.change(name, |live| live.spec.as_mut().unwrap().node_name = Some(node));
                    return;
                }
                self.tally.binds_denied += 1;
                "SchedulerError"
            }
        };
        self.pods.change(name, |live| {
            let conditions = live.status.get_or_insert_default().conditions.get_or_insert_default();
            match conditions.iter_mut().find(|it| it.type_ == "PodScheduled") {
                Some(known) => known.reason = Some(reason.into()),
                None => conditions.push(PodCondition {
                    type_: "PodScheduled".into(),
                    reason: Some(reason.into()),
                    last_transition_time: Some(Time(self.now)),
                    ..Default::default()
                }),
            }
        });
    }
}
