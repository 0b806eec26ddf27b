//! Whose the memory on each card is.

use std::collections::{BTreeMap, HashMap};

use itertools::Itertools;
use vramshare_shared::{
    Mib,
    usage::{CardUsage, PodUsage},
};

use crate::state::{Reading, State};

/// The pods whose memory is not "outside", by UID.
pub fn sharers(state: &State) -> HashMap<String, PodUsage> {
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

/// `booked` is what the started pods hold of the card, and `owner` gives a PID's pod.
pub fn card_usage<'a>(
    reading: &Reading,
    booked: Mib,
    owner: impl Fn(u32) -> Option<&'a PodUsage>,
) -> CardUsage {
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

#[cfg(test)]
mod tests {
    use jiff::{SignedDuration, Timestamp};
    use vramshare_shared::ledger::{PodRef, Reservation};

    use super::*;
    use crate::state::Usage;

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
