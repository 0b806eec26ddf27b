//! Telling a pod that it is suspended, what it waits for to wake, and that it has woken.

use std::sync::Arc;

use super::Action;
use crate::{
    Mib,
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
    let others: Mib = spec.borrowed(card) - held.borrowed(&card.uuid);
    let minutes = Suspension::LONGEST_WAIT;
    let what = if held.loan_to_wake(&card.uuid) > spec.unbooked(card) {
        format!(
            "which other pods have booked, or a process outside any share holds; after {minutes} minutes or more this pod is evicted"
        )
    } else if others.is_zero() {
        "which is kept for a pod that waits, or a process outside any share holds".into()
    } else {
        format!(
            "which other pods have borrowed; they make way once they are idle, or after {minutes} minutes or more"
        )
    };
    Some(format!(
        "a CUDA call waits for {} of card {}/{}, {what}",
        held.suspension.suspended_mib,
        node.name,
        card.name()
    ))
}
