//! The events that a write of the ledger calls for.

use jiff::Timestamp;
use vramshare_runtime::events::Subject;
use vramshare_shared::{
    api::{GpuNodeSpec, Reservation, Uncapped, feature},
    plan::Notice,
};

use super::{overuse, suspension};
use crate::state::State;

pub fn events(
    node: &str,
    before: &GpuNodeSpec,
    after: &GpuNodeSpec,
    state: &State,
    now: Timestamp,
) -> Vec<(Subject, Notice)> {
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
        let name = format!("card {} ({})", card.name(), card.uuid);
        let (reason, message) =
            match (before.card(&card.uuid).and_then(|card| card.fault.as_ref()), &card.fault) {
                (old, Some(fault)) if old.is_none_or(|old| old.message != fault.message) => {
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

    for offender in after.offenders().filter(|it| before.offenders().all(|old| old.pod != it.pod)) {
        let subject = Subject::pod(offender.namespace, &offender.pod.name, &offender.pod.uid, offender.id);
        if let Some(offence) = offender.offence() {
            tell(subject, true, &format!("{:?}", offender.violation.kind), &format!("the pod {offence}"));
        }
    }
    for card in after.cards.iter().filter(|card| !card.short_mib.is_zero()) {
        let was_short = before.card(&card.uuid).is_some_and(|card| !card.short_mib.is_zero());
        let is_news =
            |held: &Reservation| !was_short || held.uid().and_then(|uid| before.started_by(uid)).is_none();
        for (held, message) in overuse::losses(after, card, state, now).filter(|(held, _)| is_news(held)) {
            holder(held).into_iter().for_each(|pod| tell(pod, true, "GpuMemoryTaken", &message));
        }
    }
    // A pod that starts without the cap is told then, with the cause.
    for held in after.started().filter(|held| held.uncapped != Some(Uncapped::StartedWithout)) {
        let earlier = before.reservation(&held.id).and_then(|old| old.uncapped);
        if let Some((why, pod)) = held.uncapped.filter(|why| earlier != Some(*why)).zip(holder(held)) {
            let (cause, fix) = why.words();
            tell(pod, true, "NotCapped", &format!("the pod {cause}; {fix}"));
        }
    }
    for (old, held) in after.started().filter_map(|held| Some((before.reservation(&held.id)?, held))) {
        for (reason, message) in suspension::events(&old.suspension, &held.suspension) {
            holder(held).into_iter().for_each(|pod| tell(pod, false, reason, &message));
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
    use crate::decide::testing::{NOW, reserved, started, state};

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
        after.cards[0].fault = Some(crate::state::lost());
        let events = |node, before, after| events(node, before, after, &state([]), NOW);
        let told: Vec<_> = events("a", &before, &after).into_iter().map(|(subject, _)| subject).collect();
        assert_eq!(told, [Subject::pod("ns", "on-it", "on-it", Some("on-it")), Subject::node("a")]);
        assert_eq!(events("a", &after, &after), []);
        assert_eq!(events("a", &after, &before)[0].1.reason, "CardRecovered");
    }
}
