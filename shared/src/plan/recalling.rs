//! Evicting the borrowers whose memory another pod has booked. The agent has by then taken back all that they do not use.

use std::{cmp::Reverse, sync::Arc};

use itertools::Itertools;
use jiff::Timestamp;

use super::{Action, Notice};
use crate::{
    Mib,
    api::{Card, GpuNodeSpec, Reservation, Suspension},
    cluster::{Cluster, NodeState, PodFacts, Presence},
    placement::Picker,
};

/// `is_next` says whether the loans are all that keeps a reservation's pod from its invitation.
pub(super) fn evictions(
    cluster: &Cluster,
    node: &NodeState,
    is_next: impl Fn(&Reservation) -> bool,
    now: Timestamp,
) -> Vec<Action> {
    let Some(spec) = node.spec().filter(|spec| spec.started().any(|held| held.recalled)) else {
        return Vec::new();
    };
    let running = |held: &Reservation| node.bound.get(held.uid()?).filter(|pod| !pod.terminating);
    let can_run = |held: &Reservation| {
        let Presence::Present(pod) = cluster.pods().presence(&held.id) else { return false };
        pod.unbound().is_some_and(|it| it.is_schedulable())
            && !pod.terminating
            && Picker::new(cluster, pod, now).is_some_and(|picker| picker.admits(node).is_ok())
    };
    // Whatever is on its way out will free its memory without an eviction.
    let stays = |held: &&Reservation| match held.is_started() {
        true => running(held).is_some(),
        false => !held.is_withdrawn() && (!spec.awaits_loans(held) || (is_next(held) && can_run(held))),
    };
    let mut staying = spec.reservations.iter().filter(stays).collect_vec();

    let mut actions = Vec::new();
    for card in &spec.cards {
        let is_coming = |held: &&Reservation| {
            held.cards.contains_key(&card.uuid)
                && (held.resizing().is_some()
                    || held.suspension.overdue
                    || running(held).is_none_or(|pod| pod.awaits_kubelet_since.is_some()))
        };
        let card = &as_it_counts(spec, card, staying.iter().any(is_coming));
        let borrowers = staying.iter().filter(|held| held.recalled && !held.borrowed(&card.uuid).is_zero());
        let borrowers =
            borrowers.filter_map(|held| Some((*held, running(held).filter(|pod| !cluster.protects(pod))?)));
        for (held, pod) in victims(card, &staying, borrowers.collect()) {
            staying.retain(|other| other.id != held.id);
            actions.push(Action::Evict { pod: pod.clone(), notice: notice(node, card, held) });
        }
    }
    actions
}

/// Outside memory costs a borrower its pod only where somebody lacks memory for it, and no offender can go instead.
fn as_it_counts(spec: &GpuNodeSpec, card: &Card, is_awaited: bool) -> Card {
    let has_offender = || spec.offenders().any(|it| it.violation.card == card.uuid);
    let counts = if card.short_mib.is_zero() { is_awaited } else { !has_offender() };
    Card { outside_mib: if counts { card.outside_mib } else { Mib::ZERO }, ..card.clone() }
}

type Borrower<'a> = (&'a Reservation, &'a Arc<PodFacts>);

/// The idle ones go first, then those of the lowest priority, then the largest loans. A sleeper that wants its
/// memory back goes last, and nobody goes who need not.
fn victims<'a>(card: &Card, staying: &[&Reservation], mut victims: Vec<Borrower<'a>>) -> Vec<Borrower<'a>> {
    let is_enough = |victims: &[Borrower<'_>]| {
        card.debt(staying.iter().copied().filter(|held| victims.iter().all(|(it, _)| it.id != held.id)))
            .is_zero()
    };
    if !is_enough(&victims) {
        return Vec::new();
    }
    victims.sort_by_key(|(held, pod)| {
        (held.suspension.overdue, !held.idle, pod.priority, Reverse(held.borrowed(&card.uuid)))
    });
    for at in (0..victims.len()).rev() {
        let spared = victims.remove(at);
        if !is_enough(&victims) {
            victims.insert(at, spared);
        }
    }
    victims
}

fn notice(node: &NodeState, card: &Card, held: &Reservation) -> Notice {
    let (size, loan) = (held.on(&card.uuid), held.loan(&card.uuid));
    let (place, minutes) = (format!("card {}/{}", node.name, card.name()), Suspension::LONGEST_WAIT);
    let mut neighbours = node.written().iter().filter(|other| other.cards.contains_key(&card.uuid));
    let cause = if held.suspension.overdue {
        format!("it was suspended, and for {minutes} minutes or more {place} had no room for it to wake")
    } else if neighbours.any(|other| other.suspension.overdue) {
        format!(
            "it had borrowed {loan} of {place}, for which a suspended pod had waited {minutes} minutes or more"
        )
    } else {
        format!("it had borrowed {loan} of {place}, and another pod has booked that memory")
    };
    let message = format!(
        "evicted because {cause}; a request of {} in place of {size} would have been safe",
        Mib::new((size + loan).get().next_multiple_of(256))
    );
    Notice { is_warning: true, reason: Notice::BORROWING.into(), message }
}
