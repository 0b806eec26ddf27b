//! Announcing what a write of the ledger changed.

use kube::runtime::events::EventType::{Normal, Warning};
use tracing::info;
use vramshare_shared::ledger::{GpuNodeSpec, ViolationKind};

use crate::{events::Subject, node::Node};

pub fn announce(node: &Node, before: &GpuNodeSpec, after: &GpuNodeSpec) {
    let agent = &after.agent;
    if (before.agent.state, &before.agent.message) != (agent.state, &agent.message) {
        match &agent.message {
            Some(message) => node.tell(Subject::Node, Warning, "GpuSharingProblem", message),
            None => info!(state = ?agent.state, cards = after.cards.len(), "the agent's state changed"),
        }
    }

    for card in &after.cards {
        let name = format!("card {} ({})", card.index, card.uuid);
        let (kind, reason, message) =
            match (before.card(&card.uuid).and_then(|card| card.fault.as_ref()), &card.fault) {
                (old, Some(fault)) if old != Some(fault) => {
                    (Warning, "CardWithdrawn", format!("{name} takes no new pods: {fault}"))
                }
                (Some(_), None) => (Normal, "CardRecovered", format!("{name} is back in service")),
                _ => continue,
            };
        let holders = after.reservations.iter().filter(|held| held.cards.contains_key(&card.uuid));
        for subject in holders.map(Subject::Holder).chain([Subject::Node]) {
            node.tell(subject, kind, reason, &message);
        }
    }

    for held in &after.reservations {
        let is_new = before.reservation(&held.id).is_none_or(|held| held.violation.is_none());
        if let Some((violation, offence)) = held.violation.as_ref().zip(held.offence()).filter(|_| is_new) {
            let reason = if violation.kind == ViolationKind::OverShare { "OverShare" } else { "WrongCard" };
            node.tell(Subject::Holder(held), Warning, reason, &format!("the pod {offence}"));
        }
    }
    for held in before.reservations.iter().filter(|held| after.reservation(&held.id).is_none()) {
        let step = if held.is_started() { "released" } else { "displaced" };
        info!(reservation = held.id, namespace = held.namespace, "{step} a reservation");
    }
}
