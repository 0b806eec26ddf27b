//! The events that a write of the ledger calls for.

use vramshare_runtime::events::Subject;
use vramshare_shared::{
    api::{GpuNodeSpec, Reservation, ViolationKind, feature},
    plan::Notice,
};

pub fn events(node: &str, before: &GpuNodeSpec, after: &GpuNodeSpec) -> Vec<(Subject, Notice)> {
    let mut events = Vec::new();
    let mut tell = |subject, is_warning, reason: &str, message: &str| {
        events.push((subject, Notice { is_warning, reason: reason.into(), message: message.into() }));
    };
    if let Some(message) = &after.agent.message
        && (before.agent.state, &before.agent.message) != (after.agent.state, &after.agent.message)
    {
        tell(Subject::node(node), true, "GpuSharingProblem", message);
    }
    let problem = after.agent.memory_cap_problem.as_ref();
    if let Some(problem) = problem.filter(|_| problem != before.agent.memory_cap_problem.as_ref()) {
        tell(Subject::node(node), true, "MemoryCapUnproved", problem);
    }
    let is_proved = |spec: &GpuNodeSpec| spec.agent.features.contains(feature::MEMORY_CAP);
    if is_proved(after) && !is_proved(before) {
        tell(Subject::node(node), false, "MemoryCapProved", "the memory cap holds on this node's driver");
    }

    for card in &after.cards {
        let name = format!("card {} ({})", card.index, card.uuid);
        let (reason, message) =
            match (before.card(&card.uuid).and_then(|card| card.fault.as_ref()), &card.fault) {
                (old, Some(fault)) if old != Some(fault) => {
                    ("CardWithdrawn", format!("{name} takes no new pods: {fault}"))
                }
                (Some(_), None) => ("CardRecovered", format!("{name} is back in service")),
                _ => continue,
            };
        let holders = after.reservations.iter().filter(|held| held.cards.contains_key(&card.uuid));
        for subject in holders.filter_map(holder).chain([Subject::node(node)]) {
            tell(subject, card.fault.is_some(), reason, &message);
        }
    }

    for held in after
        .reservations
        .iter()
        .filter(|held| before.reservation(&held.id).is_none_or(|it| it.violation.is_none()))
    {
        if let (Some(violation), Some(offence), Some(pod)) = (&held.violation, held.offence(), holder(held)) {
            let reason = if violation.kind == ViolationKind::OverShare { "OverShare" } else { "WrongCard" };
            tell(pod, true, reason, &format!("the pod {offence}"));
        }
    }
    events
}

fn holder(held: &Reservation) -> Option<Subject> {
    held.pod.as_ref().map(|pod| Subject::pod(&held.namespace, &pod.name, &pod.uid, Some(&held.id)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::decide::testing::{reserved, started, state};

    #[test]
    fn a_fault_is_told_once_to_the_node_and_to_the_pods_that_run_on_the_card() {
        let reservations =
            vec![started("on-it", 0, 1), reserved("not-yet", 0, 1), started("elsewhere", 1, 1)];
        let before = GpuNodeSpec {
            cards: state([]).shared_cards().cloned().collect(),
            reservations,
            ..Default::default()
        };
        let mut after = before.clone();
        after.cards[0].fault = Some("Xid 79".into());
        let told: Vec<_> = events("a", &before, &after).into_iter().map(|(subject, _)| subject).collect();
        assert_eq!(told, [Subject::pod("ns", "on-it", "on-it", Some("on-it")), Subject::node("a")]);
        assert_eq!(events("a", &after, &after), []);
        assert_eq!(events("a", &after, &before)[0].1.reason, "CardRecovered");
    }
}
