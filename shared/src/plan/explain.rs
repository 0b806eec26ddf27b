//! Keeping each pod's annotations and condition true.

use std::sync::Arc;

use itertools::Itertools;
use jiff::SignedDuration;

use super::{Action, Notice, Pass, PodPatch};
use crate::{
    api::annotations::{self, Annotations},
    cluster::{Condition, NodeState, PodFacts},
    ledger::Reservation,
};

/// The most waiting pods to write to in one pass. The rest follow in the next ones.
const EXPLANATIONS_PER_PASS: usize = 50;
/// The numbers in a message change with every pod that comes or goes. Refreshing them is paced so that it costs
/// the API server about twenty writes a second at most, however many pods wait.
const REFRESH_PER_POD: SignedDuration = SignedDuration::from_millis(50);
const MIN_REFRESH: SignedDuration = SignedDuration::from_secs(1);

/// The annotations, unless the pod has them already.
fn if_changed(pod: &PodFacts, wanted: Annotations) -> Option<Annotations> {
    (annotations::fingerprint(|key| wanted.get(key), pod.id()) != pod.fingerprint).then_some(wanted)
}

fn condition_of(pod: &PodFacts) -> Option<&Condition> {
    pod.sharing.as_ref()?.condition.as_ref()
}

fn notice(condition: &Condition) -> Notice {
    Notice {
        is_warning: !condition.reserved,
        reason: condition.reason.clone(),
        message: condition.message.clone(),
    }
}

impl Pass<'_> {
    pub(super) fn explain_wait(&mut self, pod: &Arc<PodFacts>, why: Condition) {
        let (Some(id), current) = (pod.id(), condition_of(pod)) else { return };
        let mirror = if_changed(pod, Annotations::new());
        if (current == Some(&why) && mirror.is_none()) || self.explanations >= EXPLANATIONS_PER_PASS {
            return;
        }
        let is_news = current.is_none_or(|current| current.reason != why.reason);
        let queue = self.cluster.pods().unbound().len().try_into().unwrap_or(i32::MAX);
        let pause = if is_news { MIN_REFRESH } else { MIN_REFRESH.max(REFRESH_PER_POD * queue) };
        let history = self.planner.history.entry(id.to_owned()).or_default();
        if history.explained_at.is_some_and(|at| self.now.duration_since(at) < pause) {
            return;
        }
        history.explained_at = Some(self.now);
        self.explanations += 1;
        let notice = is_news.then(|| notice(&why));
        self.actions.push(Action::PatchPod(PodPatch {
            pod: pod.clone(),
            mirror,
            condition: Some(why),
            notice,
        }));
    }

    /// A pod that never waited has no condition, and is not given one: that would be a write for every pod.
    pub(super) fn show_reservation(
        &self,
        pod: &Arc<PodFacts>,
        node: &NodeState,
        held: &Reservation,
    ) -> Option<Action> {
        let cards = &node.spec()?.cards;
        let mirror =
            if_changed(pod, annotations::of(&node.name, cards, held, self.settings.spellings.aliyun_unit));
        let condition = condition_of(pod).and_then(|current| {
            let places = cards.iter().filter(|card| held.cards.contains_key(&card.uuid));
            let places =
                places.map(|card| format!("{} on {}/{}", held.on(&card.uuid), node.name, card.index));
            let message = format!("reserved {}", places.format(", "));
            Some(Condition { reserved: true, reason: "Reserved".into(), message })
                .filter(|new| new != current)
        });
        let notice = condition.as_ref().map(notice);
        (mirror.is_some() || condition.is_some())
            .then(|| Action::PatchPod(PodPatch { pod: pod.clone(), mirror, condition, notice }))
    }

    /// The kubelet can reject a pod without asking the agent, which then never corrects its annotations.
    pub(super) fn repair_finished_pods(&mut self) {
        for pod in self.cluster.pods().misplaced().take(EXPLANATIONS_PER_PASS) {
            let Some(node) = &pod.node else { continue };
            let cards = self.cluster.node(node).and_then(NodeState::spec).map(|spec| &spec.cards);
            let only_card = cards.into_iter().filter(|cards| cards.len() == 1).flatten().collect_vec();
            let mirror = Some(annotations::location(node, &only_card, self.settings.spellings.aliyun_unit));
            self.actions.push(Action::PatchPod(PodPatch {
                pod: pod.clone(),
                mirror,
                condition: None,
                notice: None,
            }));
        }
    }
}
