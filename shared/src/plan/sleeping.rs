//! Telling a pod that it is suspended, what it waits for to wake, and that it has woken.

use std::sync::Arc;

use super::Action;
use crate::{
    api::{Awake, AwakeReason, Reservation, Suspension},
    cluster::{NodeState, PodFacts},
};

pub(super) fn news(node: &NodeState, held: &Reservation, pod: &Arc<PodFacts>) -> Option<Action> {
    let (current, size) = (pod.stretching().and_then(|it| it.awake.as_ref()), held.suspension.suspended_mib);
    let (reason, message) = match held.suspension.last_wake() {
        _ if held.suspension.waits_to_wake => (AwakeReason::WaitingForMemory, wait(node, held)?),
        _ if held.suspension.is_asleep() => (
            AwakeReason::Suspended,
            format!("it is suspended, with {size} in the host's memory; its next CUDA call wakes it"),
        ),
        Some(time) => (AwakeReason::Awake, format!("it last woke in {time}")),
        None => current.map(|_| (AwakeReason::Awake, "its suspended processes have ended".into()))?,
    };
    let condition = Some(Awake { reason, message }).filter(|new| Some(new) != current)?;
    Some(Action::ShowAwake { pod: pod.clone(), condition })
}

fn wait(node: &NodeState, held: &Reservation) -> Option<String> {
    let spec = node.spec()?;
    let card = spec.card(held.cards.keys().next()?)?;
    let borrowers =
        spec.started().filter(|other| other.id != held.id && !other.borrowed(&card.uuid).is_zero());
    let can_go = |other: &Reservation| {
        other.stretch.suspend_after_seconds.is_some() && other.suspension.unsuspendable.is_none()
    };
    let late = format!("after {} minutes or more", Suspension::LONGEST_WAIT);
    let what = match borrowers.map(can_go).max() {
        _ if !node.facts.as_ref().is_some_and(|facts| facts.has_plugin) => {
            "and for the node's agent, which is down".into()
        }
        _ if held.loan_to_wake(&card.uuid) > spec.unbooked(card) => {
            format!(
                "which other pods have booked, or a process outside any share holds; {late} this pod is evicted"
            )
        }
        None => "which is kept for a pod that waits, or a process outside any share holds".into(),
        Some(true) => format!("which other pods have borrowed; they make way once they are idle, or {late}"),
        Some(false) => {
            format!("which other pods have borrowed; they cannot be suspended, so {late} they are evicted")
        }
    };
    Some(format!(
        "a CUDA call waits for {} of card {}/{}, {what}",
        held.suspension.suspended_mib,
        node.name,
        card.name()
    ))
}
