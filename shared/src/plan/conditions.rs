//! Keeping each pod's annotations and condition true.

use std::{collections::HashMap, sync::Arc};

use itertools::Itertools;
use jiff::{SignedDuration, Timestamp};

use super::{Action, Notice, PodPatch};
use crate::{
    Settings,
    api::{
        Condition, ConditionReason, Reservation,
        annotations::{self, Annotations},
    },
    cluster::{Attempt, Cluster, NodeState, PodFacts},
    steering::{Steered, awaited, not_tried, timing::LATE},
};

/// The most waiting pods to write to in one pass. The rest follow in the next ones.
const EXPLANATIONS_PER_PASS: usize = 50;
/// The numbers in a message change with every pod that comes or goes. Refreshing them is paced so that it costs
/// the API server about twenty writes a second at most, however many pods wait.
const REFRESH_PER_POD: SignedDuration = SignedDuration::from_millis(50);
const MIN_REFRESH: SignedDuration = SignedDuration::from_secs(1);

/// Both are by id.
#[derive(Clone, Debug, Default)]
pub(super) struct Explainer {
    explained_at: HashMap<String, Timestamp>,
    /// A pod's age does not tell this, since it may have had gates until a moment ago.
    untried_since: HashMap<String, Timestamp>,
}

impl Explainer {
    /// `waits` are the pods for which the queue has found no place. Those that it does not serve are added here.
    pub fn explain_waits(
        &mut self,
        cluster: &Cluster,
        waits: &[(Arc<PodFacts>, Condition)],
        now: Timestamp,
    ) -> Vec<Action> {
        self.explained_at.retain(|id, _| cluster.pods().is_unbound(id));
        let untried = self.untried(cluster, now);
        let queue = cluster.pods().unbound().len().try_into().unwrap_or(i32::MAX);
        let patches = waits.iter().chain(&untried).filter_map(|(pod, why)| {
            let (id, annotations) = (pod.id()?, if_changed(pod, Annotations::new()));
            let is_news = pod.condition().is_none_or(|current| current.reason != why.reason);
            let pause = if is_news { MIN_REFRESH } else { MIN_REFRESH.max(REFRESH_PER_POD * queue) };
            let is_due = self.explained_at.get(id).is_none_or(|at| now.duration_since(*at) >= pause);
            (is_due && (pod.condition() != Some(why) || annotations.is_some())).then(|| {
                self.explained_at.insert(id.to_owned(), now);
                let (condition, notice) = (Some(why.clone()), is_news.then(|| notice(why)));
                Action::PatchPod(PodPatch { pod: pod.clone(), annotations, condition, notice })
            })
        });
        patches.take(EXPLANATIONS_PER_PASS).collect()
    }

    fn untried(&mut self, cluster: &Cluster, now: Timestamp) -> Vec<(Arc<PodFacts>, Condition)> {
        let earlier = std::mem::take(&mut self.untried_since);
        let late = cluster.pods().unbound().filter_map(|pod| {
            let (id, unbound) =
                (pod.id()?, pod.unbound().filter(|it| !it.gated && it.attempt == Attempt::None)?);
            let since = earlier.get(id).copied().unwrap_or(now);
            self.untried_since.insert(id.to_owned(), since);
            (now.duration_since(since) >= LATE && cluster.holders(id).is_empty())
                .then(|| (pod.clone(), Condition::new(ConditionReason::NotTried, not_tried(unbound))))
        });
        late.collect()
    }
}

/// Those of its reservation, unless the pod has them already.
pub(super) fn annotations_to_write(
    settings: &Settings,
    node: &NodeState,
    pod: &PodFacts,
    held: &Reservation,
) -> Option<Annotations> {
    let (cards, unit) = (&node.spec()?.cards, settings.spellings.aliyun_unit);
    if_changed(pod, annotations::of(&node.name, cards, held, unit, pod.is_aliyuns()))
}

/// A pod that has never waited and is not late has no condition, and is not given one: that would be a write for every pod.
pub(super) fn show_reservation(
    cluster: &Cluster,
    settings: &Settings,
    node: &NodeState,
    steered: Steered<'_>,
    now: Timestamp,
) -> Option<Action> {
    let (pod, held, cards) = (steered.pod?, steered.held?, &node.spec()?.cards);
    let (annotations, awaited) =
        (annotations_to_write(settings, node, pod, held), awaited(cluster, node, steered, now));
    let is_news = awaited.is_some() || pod.condition().is_some_and(|current| !current.is_reserved());
    let condition = (awaited.is_some() || pod.condition().is_some()).then(|| {
        let places = cards.iter().filter(|card| held.cards.contains_key(&card.uuid));
        let places = places.map(|card| format!("{} on {}/{}", held.on(&card.uuid), node.name, card.name()));
        let parts = [format!("reserved {}", places.format(", "))].into_iter().chain(awaited);
        Condition::new(ConditionReason::Reserved, parts.format("; ").to_string())
    });
    let condition = condition.filter(|new| Some(new) != pod.condition());
    let notice = condition.as_ref().filter(|_| is_news).map(notice);
    (annotations.is_some() || condition.is_some())
        .then(|| Action::PatchPod(PodPatch { pod: pod.clone(), annotations, condition, notice }))
}

fn if_changed(pod: &PodFacts, wanted: Annotations) -> Option<Annotations> {
    (annotations::fingerprint(|key| wanted.get(key), pod.id()) != pod.fingerprint).then_some(wanted)
}

fn notice(condition: &Condition) -> Notice {
    let (reason, message) = (format!("{:?}", condition.reason), condition.message.clone());
    Notice { is_warning: !condition.is_reserved(), reason, message }
}
