//! Who uses a card beyond a booking, and whose memory that takes. The agent names them; the reconciler evicts.

use std::cmp::Reverse;

use itertools::Itertools;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use vramshare_shared::{
    Mib,
    api::{Card, GpuNodeSpec, PodRef, Reservation, Stray, Violation, ViolationKind},
    usage::{CardUsage, PodUsage},
};

use crate::state::{LocalPod, Standing, State, beyond_bookings, excess, loan_in_use};

/// A shortfall goes into the ledger, so it is rounded up to a step.
const STEP_MIB: u64 = 64;

/// Writes each card's shortfall, each reservation's violation, and the strays.
pub fn note(spec: &mut GpuNodeSpec, state: &State, grace: SignedDuration, now: Timestamp) {
    let stored = spec.clone();
    for card in &mut spec.cards {
        let lasting = state.usage.last_two(&card.uuid, now).map_or(Mib::ZERO, |[latest, earlier]| {
            let short = |usage| {
                shortfall(&stored, card, usage, state) - of_leavers(&stored, card, usage, latest, state)
            };
            short(latest).min(short(earlier))
        });
        card.short_mib = Mib::new(lasting.get().next_multiple_of(STEP_MIB));
    }
    let cards = &spec.cards;
    // A violation that goes on is written again only with its card's shortfall, or it would be a steady stream of writes.
    let find = |uid: &str, held: Option<&Reservation>, cards: &mut dyn Iterator<Item = &Card>| {
        let found = cards.filter_map(|card| Some((card, violation(card, uid, held, state, grace, now)?)));
        let (card, found) = found.min_by_key(|(card, _)| Reverse(card.short_mib))?;
        let is_steady = stored.card(&card.uuid).is_some_and(|stored| stored.short_mib == card.short_mib);
        let earlier = stored.offenders().find(|it| it.pod.uid == uid).map(|it| it.violation);
        Some(
            earlier
                .filter(|it| is_steady && (it.kind, &it.card) == (found.kind, &found.card))
                .cloned()
                .unwrap_or(found),
        )
    };
    for held in &mut spec.reservations {
        held.violation = held.uid().and_then(|uid| find(uid, Some(held), &mut cards.iter())).map(Box::new);
    }
    let strays = state.pods.iter().filter(|pod| pod.wants.is_none()).filter_map(|pod| {
        let violation = find(&pod.uid, None, &mut cards.iter().filter(|card| !is_spared(state, pod, card)))?;
        let own = PodRef { name: pod.name.clone(), uid: pod.uid.clone() };
        Some(Stray { namespace: pod.namespace.clone(), pod: own, violation })
    });
    spec.strays = strays.sorted_by(|a, b| a.pod.uid.cmp(&b.pod.uid)).collect();
}

/// A pod is named after the grace period, or after two readings if the card is short.
fn violation(
    card: &Card,
    uid: &str,
    held: Option<&Reservation>,
    state: &State,
    grace: SignedDuration,
    now: Timestamp,
) -> Option<Violation> {
    let [latest, _] = state.usage.last_two(&card.uuid, now)?;
    let (user, time) = (latest.user(uid)?, state.usage.time_beyond(&card.uuid, uid)?);
    let is_due = !time.is_zero() && (time >= grace || !card.short_mib.is_zero());
    let (kind, booked) = match held.map(|held| held.cards.get(&card.uuid)) {
        Some(Some(booked)) => (ViolationKind::OverShare, *booked),
        Some(None) => (ViolationKind::WrongCard, Mib::ZERO),
        None => (ViolationKind::NoShare, Mib::ZERO),
    };
    let seen_at = MicroTime(Timestamp::from_second(latest.read_at.as_second()).ok()?);
    // The booking may be newer than the reading.
    (is_due && !excess(user, booked).is_zero()).then_some(Violation {
        kind,
        card: card.uuid.clone(),
        used_mib: user.used_mib?,
        seen_at,
    })
}

/// Whether a pod with no share may have a right to the card.
fn is_spared(state: &State, pod: &LocalPod, card: &Card) -> bool {
    let was_given = || {
        let Some(given) = &state.given_by_others else { return true };
        given.get(&pod.uid).into_iter().flatten().any(|name| names_card(name, card) || card.answers_to(name))
    };
    pod.is_daemon
        || pod.may_have_another_sharer
        || state.shared_cards().all(|shared| shared.uuid != card.uuid)
        || (pod.asks_for_devices && was_given())
}

/// NVIDIA's and HAMi's plugins name devices after the card's UUID, and GKE's after its device file.
pub fn names_card(device_id: &str, card: &Card) -> bool {
    device_id.starts_with(&card.uuid) || device_id.split('/').next() == Some(&format!("nvidia{}", card.minor))
}

/// What a pod has booked of a card and has yet to take.
fn untaken(held: &Reservation, card: &Card, usage: &CardUsage) -> Mib {
    held.on(&card.uuid) - held.uid().and_then(|uid| usage.user(uid)?.used_mib).unwrap_or_default()
}

/// A pod that is ending needs no more than it has.
fn goes_on(held: &Reservation, state: &State) -> bool {
    held.uid().is_some_and(|uid| state.pods.standing(uid) == Standing::Live)
}

/// How much of what its running pods have booked the card no longer has for them.
fn shortfall(spec: &GpuNodeSpec, card: &Card, usage: &CardUsage, state: &State) -> Mib {
    let started = spec.started().collect_vec();
    let (running, ending): (Vec<&Reservation>, _) = started.iter().partition(|held| goes_on(held, state));
    let [owed, spare] =
        [running, ending].map(|all| all.iter().map(|held| untaken(held, card, usage)).sum::<Mib>());
    let booked: Mib = started.iter().map(|held| held.on(&card.uuid)).sum();
    let borrowed: Mib =
        started.iter().map(|held| loan_in_use(held, &card.uuid, usage).min(held.loan(&card.uuid))).sum();
    let taken = usage.outside_mib + borrowed + beyond_bookings(&card.uuid, usage, &started);
    (taken - card.headroom_mib - (card.capacity_mib + spare - booked)).min(owed)
}

/// What a reading shows beyond the bookings of pods that have since gone. Those are no longer named, so others would be
/// evicted in their place.
fn of_leavers(spec: &GpuNodeSpec, card: &Card, usage: &CardUsage, latest: &CardUsage, state: &State) -> Mib {
    let has_left = |pod: &PodUsage| latest.user(&pod.uid).is_none();
    let strays = usage.others.iter().filter(|pod| has_left(pod) || state.pods.get(&pod.uid).is_none());
    let sharers = usage.pods.iter().flatten().filter(|pod| has_left(pod));
    let sharers = sharers.filter_map(|pod| Some(excess(pod, spec.started_by(&pod.uid)?.on(&card.uuid))));
    strays.filter_map(|pod| pod.used_mib).chain(sharers).sum()
}

/// The pods that a short card can no longer give their shares, each with what to tell it.
pub fn losses<'a>(
    spec: &'a GpuNodeSpec,
    card: &'a Card,
    state: &'a State,
    now: Timestamp,
) -> impl Iterator<Item = (&'a Reservation, String)> {
    let latest = state.usage.last_two(&card.uuid, now).map(|[latest, _]| latest);
    latest.into_iter().flat_map(move |usage| {
        let (short, takers) = (shortfall(spec, card, usage, state), takers(spec, card, usage));
        let losers = spec
            .started()
            .filter(|held| goes_on(held, state))
            .map(move |held| (held, untaken(held, card, usage)));
        losers.filter(|(_, untaken)| !untaken.is_zero()).map(move |(held, untaken)| {
            (
                held,
                format!(
                    "up to {} of the pod's share of card {} is held by {takers}",
                    untaken.min(short),
                    card.name()
                ),
            )
        })
    })
}

/// The largest first.
fn takers(spec: &GpuNodeSpec, card: &Card, usage: &CardUsage) -> String {
    let of_pod = |pod: &PodUsage| {
        let booked = spec.started_by(&pod.uid).map_or(Mib::ZERO, |held| held.on(&card.uuid));
        let (namespace, name, used) = (&pod.namespace, &pod.name, pod.used_mib.unwrap_or_default());
        (excess(pod, booked), format!("pod {namespace}/{name} ({used} used, {booked} booked)"))
    };
    let of_nobody = usage.outside_mib - usage.others.iter().filter_map(|pod| pod.used_mib).sum::<Mib>();
    let all =
        usage.users().map(of_pod).chain([(of_nobody, format!("processes of no known pod ({of_nobody})"))]);
    let largest = all.filter(|(size, _)| !size.is_zero()).sorted_by_key(|(size, _)| Reverse(*size)).take(5);
    largest.map(|(_, who)| who).join(", ")
}

#[cfg(test)]
#[path = "overuse_tests.rs"]
mod tests;
