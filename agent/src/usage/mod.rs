//! Who uses the memory on each card, and who is outside their share.

mod processes;

use std::{
    collections::{BTreeMap, HashMap, HashSet, VecDeque},
    sync::Arc,
};

use itertools::Itertools;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use tokio::{sync::watch, task::spawn_blocking};
use vramshare_shared::{
    Mib,
    ledger::{Reservation, Violation, ViolationKind},
    usage::{CardUsage, NodeUsage, PodUsage},
};

pub use self::processes::pods_with_processes;
use crate::{
    node::{Node, State},
    nvml::{Reading, Survey},
};

/// A reading older than this counts as missing.
const FRESH: SignedDuration = SignedDuration::from_secs(10);
/// Outside memory goes into the ledger, so it is smoothed over this many readings and rounded up to a step.
const SMOOTHING: usize = 5;
const STEP_MIB: u64 = 64;

/// Turns each survey into usage, and publishes the two together.
pub async fn attribute(node: Arc<Node>, mut surveys: watch::Receiver<Survey>) {
    node.until(State::has_listed).await;
    while surveys.changed().await.is_ok() {
        let survey = surveys.borrow_and_update().clone();
        let sharers = node.read(sharers);
        let uids: HashSet<_> = sharers.keys().cloned().collect();
        let readings = survey.cards.iter().flat_map(|sighting| &sighting.reading);
        let pids = readings
            .flat_map(|reading| reading.processes.iter().flatten())
            .map(|(pid, _)| *pid)
            .collect_vec();
        let find =
            move || pids.into_iter().filter_map(|pid| Some((pid, processes::pod_of(pid, &uids)?))).collect();
        let owners: HashMap<u32, String> = spawn_blocking(find).await.unwrap_or_default();

        node.update(|state| {
            let reservations = state.ledger.iter().flat_map(|ledger| &ledger.spec.reservations);
            let started = reservations.filter(|held| held.is_started()).collect_vec();
            let cards = survey.cards.iter().filter_map(|sighting| {
                let booked = started.iter().map(|held| held.on(&sighting.card.uuid)).sum();
                let usage =
                    card_usage(sighting.reading.as_ref()?, booked, |pid| sharers.get(owners.get(&pid)?));
                Some((sighting.card.uuid.clone(), usage))
            });
            state.usage.record(cards.collect(), &started);
            state.survey = Some(survey);
        });
    }
}

/// The pods whose memory is not "outside", by UID.
fn sharers(state: &State) -> HashMap<String, PodUsage> {
    let entry = |namespace: &str, name: &str, uid: &str| {
        let (namespace, name) = (namespace.to_owned(), name.to_owned());
        (uid.to_owned(), PodUsage { namespace, name, uid: uid.to_owned(), used_mib: None })
    };
    let bound = state
        .pods
        .iter()
        .filter(|pod| pod.wants.is_some())
        .map(|pod| entry(&pod.namespace, &pod.name, &pod.uid));
    let reservations = state.ledger.iter().flat_map(|ledger| &ledger.spec.reservations);
    bound
        .chain(
            reservations
                .filter_map(|held| held.pod.as_ref().map(|pod| entry(&held.namespace, &pod.name, &pod.uid))),
        )
        .collect()
}

fn card_usage<'a>(reading: &Reading, booked: Mib, owner: impl Fn(u32) -> Option<&'a PodUsage>) -> CardUsage {
    let mut by_pod: BTreeMap<&str, (&PodUsage, Option<u64>)> = BTreeMap::new();
    let (mut outside, mut is_complete) = (0u64, reading.processes.is_some());
    for (pid, bytes) in reading.processes.iter().flatten() {
        match owner(*pid) {
            Some(pod) => {
                let (_, sum) = by_pod.entry(&pod.uid).or_insert((pod, Some(0)));
                *sum = sum.zip(*bytes).map(|(sum, bytes)| sum.saturating_add(bytes));
            }
            None => {
                outside = outside.saturating_add(bytes.unwrap_or(0));
                is_complete &= bytes.is_some();
            }
        }
    }
    let pods = by_pod
        .into_values()
        .map(|(pod, bytes)| PodUsage { used_mib: bytes.map(Mib::from_bytes_up), ..pod.clone() });
    let pods = pods.collect_vec();
    // Where the driver will not say who holds what, all that the pods cannot account for is taken to be outside.
    let of_pods =
        pods.iter().map(|pod| pod.used_mib).sum::<Option<Mib>>().filter(|_| reading.processes.is_some());
    let unexplained = if is_complete { Mib::ZERO } else { reading.used - of_pods.unwrap_or(booked) };
    CardUsage {
        read_at: reading.at,
        used_mib: reading.used,
        outside_mib: Mib::from_bytes_up(outside).max(unexplained),
        pods: reading.processes.is_some().then_some(pods),
    }
}

#[derive(Default)]
pub struct Usage {
    cards: BTreeMap<String, CardUsage>,
    outside: HashMap<String, VecDeque<Mib>>,
    /// By pod UID: what it is doing wrong, and since when every reading has shown that.
    offences: HashMap<String, (Violation, Timestamp)>,
}

impl Usage {
    fn record(&mut self, cards: BTreeMap<String, CardUsage>, started: &[&Reservation]) {
        for (uuid, usage) in &cards {
            let history = self.outside.entry(uuid.clone()).or_default();
            history.push_front(usage.outside_mib);
            history.truncate(SMOOTHING);
        }
        let offences = started.iter().filter_map(|held| {
            let (uid, found) = (held.uid()?, offence(held, &cards)?);
            let earlier = self
                .offences
                .get(uid)
                .filter(|(last, _)| found.seen_at.0.duration_since(last.seen_at.0) < FRESH);
            let since = earlier.map_or(found.seen_at.0, |(_, since)| *since);
            Some((uid.to_owned(), (found, since)))
        });
        self.offences = offences.collect();
        self.cards = cards;
    }

    pub fn report(&self, now: Timestamp) -> NodeUsage {
        let fresh = self.cards.iter().filter(|(_, usage)| now.duration_since(usage.read_at) < FRESH);
        NodeUsage { cards: fresh.map(|(uuid, usage)| (uuid.clone(), usage.clone())).collect() }
    }

    /// A rise must show in two readings, since a process that has just ended belongs to no pod; a fall in all.
    pub fn outside(&self, uuid: &str) -> Mib {
        let Some(history) = self.outside.get(uuid) else { return Mib::ZERO };
        let confirmed = history.iter().zip(history.iter().skip(1)).map(|(a, b)| *a.min(b)).max();
        Mib::new(confirmed.or(history.front().copied()).unwrap_or_default().get().next_multiple_of(STEP_MIB))
    }

    /// The cards on which a pod has processes.
    pub fn cards_of(&self, uid: &str) -> Vec<&str> {
        let has_pod = |usage: &CardUsage| usage.pods.iter().flatten().any(|pod| pod.uid == uid);
        self.cards.iter().filter(|(_, usage)| has_pod(usage)).map(|(uuid, _)| uuid.as_str()).collect()
    }

    /// What a pod has been doing wrong for the whole grace period, by a fresh reading.
    pub fn violation(&self, uid: &str, grace: SignedDuration, now: Timestamp) -> Option<&Violation> {
        let (found, since) = self.offences.get(uid)?;
        (found.seen_at.0.duration_since(*since) >= grace && now.duration_since(found.seen_at.0) < FRESH)
            .then_some(found)
    }
}

fn offence(held: &Reservation, cards: &BTreeMap<String, CardUsage>) -> Option<Violation> {
    cards.iter().find_map(|(uuid, usage)| {
        let used_mib = usage.pods.as_ref()?.iter().find(|pod| Some(&*pod.uid) == held.uid())?.used_mib?;
        let kind = match held.cards.get(uuid) {
            Some(share) if used_mib <= *share => return None,
            Some(_) => ViolationKind::OverShare,
            None => ViolationKind::WrongCard,
        };
        let seen_at = MicroTime(Timestamp::from_second(usage.read_at.as_second()).ok()?);
        Some(Violation { kind, card: uuid.clone(), used_mib, seen_at })
    })
}

#[cfg(test)]
mod tests {
    use vramshare_shared::ledger::PodRef;

    use super::*;

    const GRACE: SignedDuration = SignedDuration::from_secs(4);

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    /// PID 1 is the pod's; any other is outside.
    fn usage(second: i64, used: u64, processes: Option<&[(u32, Option<u64>)]>) -> CardUsage {
        let pod = PodUsage { namespace: "n".into(), name: "p".into(), uid: "u".into(), used_mib: None };
        let processes =
            processes.map(|all| all.iter().map(|(pid, gib)| (*pid, gib.map(|gib| gib << 30))).collect());
        let reading = Reading { at: at(second), used: Mib::gib(used), processes };
        card_usage(&reading, Mib::gib(2), |pid| (pid == 1).then_some(&pod))
    }

    fn record(usage: &mut Usage, card: Option<CardUsage>) {
        let mut held = Reservation::new("id", "n", [("GPU-a".into(), Mib::gib(2))].into(), at(0));
        held.pod = Some(PodRef { name: "p".into(), uid: "u".into() });
        usage.record(card.map(|card| ("GPU-a".to_owned(), card)).into_iter().collect(), &[&held]);
    }

    #[test]
    fn memory_that_no_pod_accounts_for_is_outside() {
        assert_eq!(usage(0, 13, Some(&[(1, Some(1)), (2, Some(12))])).outside_mib, Mib::gib(12));
        assert_eq!(usage(0, 13, Some(&[(1, Some(1)), (2, None)])).outside_mib, Mib::gib(12));
        assert_eq!(usage(0, 13, Some(&[(1, None)])).outside_mib, Mib::ZERO);
        assert_eq!(usage(0, 13, None).outside_mib, Mib::gib(11));
    }

    #[test]
    fn one_odd_reading_does_not_move_the_outside_memory() {
        let mut all = Usage::default();
        let seen = [0, 5, 0, 5, 5, 0].map(|gib| {
            record(&mut all, Some(usage(0, gib, Some(&[(2, Some(gib))]))));
            all.outside("GPU-a").get() / 1024
        });
        assert_eq!(seen, [0, 0, 0, 0, 5, 5]);
    }

    #[test]
    fn a_violation_needs_an_unbroken_run_of_fresh_readings() {
        let over = |second| Some(usage(second, 10, Some(&[(1, Some(10))])));
        let mut all = Usage::default();
        for card in [over(0), over(2), None, over(6), over(8)] {
            record(&mut all, card);
        }
        assert_eq!(
            all.violation("u", GRACE, at(8)),
            None,
            "the missing reading starts the grace period again"
        );
        record(&mut all, over(10));
        assert_eq!(all.violation("u", GRACE, at(10)).unwrap().used_mib, Mib::gib(10));
        assert_eq!(all.violation("u", GRACE, at(25)), None, "the reading is stale");
    }
}
