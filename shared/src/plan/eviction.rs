//! Evicting pods that use a card beyond a booking, or whose card has failed.

use std::{cmp::Reverse, collections::HashMap};

use itertools::Itertools;
use jiff::{SignedDuration, Timestamp};

use super::{Action, Notice, emptying::may_be_evicted, recalling};
use crate::{
    Mib, Settings,
    api::AgentState,
    cluster::{Cluster, Edit, NodeState, PodFacts},
    enforcement::{Enforcement, FailedCardEviction},
    names::label,
};

/// Nobody is evicted on a reading older than this.
const READING_IS_FRESH: SignedDuration = SignedDuration::from_secs(15);
/// A driver that is being reloaded loses its cards for a moment.
const FAILURE_LASTS: SignedDuration = SignedDuration::from_secs(30);

/// By node and UUID: since when a card has been seen to have failed.
#[derive(Clone, Debug, Default)]
pub(super) struct FailedCards(HashMap<(String, String), Timestamp>);

impl FailedCards {
    pub fn forget_those_that_are_well(&mut self, cluster: &Cluster) {
        self.0.retain(|(node, uuid), _| {
            cluster.node(node).and_then(|it| it.spec()?.card(uuid)?.failure()).is_some()
        });
    }

    pub fn evictions(&mut self, settings: &Settings, node: &NodeState, now: Timestamp) -> Vec<Action> {
        let (Some(spec), name, mut actions) = (node.spec(), &node.name, Vec::new()) else {
            return Vec::new();
        };
        for (card, failure) in spec.cards.iter().filter_map(|card| Some((card, card.failure()?))) {
            let since = *self.0.entry((name.clone(), card.uuid.clone())).or_insert(now);
            let is_lasting = now.duration_since(since) >= FAILURE_LASTS;
            let held = spec.started().filter(|held| is_lasting && held.cards.contains_key(&card.uuid));
            let pods = held.filter_map(|held| node.bound.get(held.uid()?));
            for pod in pods.filter(|pod| !pod.terminating && leaves_a_failed_card(settings, node, pod)) {
                let message = format!("evicted because card {name}/{} has failed: {failure}", card.name());
                let notice = Notice { is_warning: true, reason: Notice::FAILED_CARD.into(), message };
                actions.push(Action::Evict { pod: pod.clone(), notice });
            }
        }
        actions
    }
}

fn leaves_a_failed_card(settings: &Settings, node: &NodeState, pod: &PodFacts) -> bool {
    // An agent that has no driver lists every card as lost, though the fault may be in its own container.
    let sees_the_cards = node.spec().is_some_and(|spec| spec.agent.state != AgentState::NoDriver);
    match settings.failed_cards {
        FailedCardEviction::None => false,
        FailedCardEviction::Replaceable => pod.has_controller && !pod.is_daemon && sees_the_cards,
        FailedCardEviction::All => true,
    }
}

/// The evictions that a node's offenders call for, or the requests for fresh readings that must come first.
///
/// On a card that is short, the largest excess goes first, and no more pods go than it takes to make up the shortfall.
pub(super) fn evictions(
    cluster: &Cluster,
    settings: &Settings,
    now: Timestamp,
    node: &NodeState,
) -> Vec<Action> {
    let Some(spec) = node.spec() else { return Vec::new() };
    let mut shortfalls = HashMap::new();
    let staying = |uid: &String| node.bound.get(uid).filter(|pod| !pod.terminating);
    let offenders =
        spec.offenders().sorted_by_key(|it| (staying(&it.pod.uid).is_some(), Reverse(it.excess())));
    let act = offenders.filter_map(|offender| {
        let (violation, offence) = (offender.violation, offender.offence()?);
        let whole = || spec.card(&violation.card).map_or(Mib::ZERO, |card| card.short_mib);
        let short = shortfalls.entry(&violation.card).or_insert_with(whole);
        let Some(pod) = staying(&offender.pod.uid) else {
            *short = *short - violation.used_mib;
            return None;
        };
        // A daemon's replacement would come straight back.
        let does_harm = !short.is_zero() && !pod.is_daemon;
        let label = cluster.namespace(&pod.namespace).and_then(|labels| labels.get(label::ENFORCEMENT));
        match label.and_then(|label| label.parse().ok()).unwrap_or(settings.enforcement) {
            Enforcement::Protect if does_harm => {}
            Enforcement::Evict => {}
            Enforcement::Protect | Enforcement::Warn => return None,
        }
        if cluster.budgets().protection([&**pod].into_iter(), [].into_iter()).is_none() {
            *short = *short - violation.used_mib;
        }
        if now.duration_since(violation.seen_at.0).abs() >= READING_IS_FRESH {
            return Some(Action::Edit {
                node: node.name.clone(),
                edit: Edit::Recheck { uid: pod.uid.clone() },
            });
        }
        let harm = if does_harm { ", and other pods have booked that memory" } else { "" };
        let message = format!("evicted because it {offence}{harm}");
        let notice = Notice { is_warning: true, reason: "EvictedForGpuMemory".into(), message };
        Some(Action::Evict { pod: pod.clone(), notice })
    });
    act.collect()
}

/// Whether a planned eviction would still be planned. Ask just before sending it: the pod may be back within its share.
pub fn eviction_stands(cluster: &Cluster, settings: &Settings, now: Timestamp, pod: &PodFacts) -> bool {
    let Some(node) = pod.node.as_ref().and_then(|node| cluster.node(node)) else { return false };
    let own = node.written().iter().filter(|held| held.uid() == Some(&pod.uid));
    let has_failed = |uuid: &String| node.spec().and_then(|spec| spec.card(uuid)?.failure()).is_some();
    let is_of_it =
        |action: &Action| matches!(action, Action::Evict { pod: victim, .. } if victim.uid == pod.uid);
    may_be_evicted(cluster, pod)
        || (own.flat_map(|held| held.cards.keys()).any(has_failed)
            && leaves_a_failed_card(settings, node, pod))
        || evictions(cluster, settings, now, node).iter().any(is_of_it)
        || recalling::evictions(cluster, node, |_| true, now).iter().any(is_of_it)
}
