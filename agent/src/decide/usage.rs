//! Whose the memory and the time of each card are.

use std::collections::{BTreeMap, HashMap};

use itertools::Itertools;
use vramshare_shared::{
    Mib,
    api::Reservation,
    usage::{Activity, CardUsage, PodUsage},
};

use crate::state::{Reading, State, Utilization};

/// Whose a process is.
#[derive(Clone, Copy)]
pub enum Owner<'a> {
    Pod(&'a PodUsage),
    /// A pod that has no share.
    Other(&'a PodUsage),
    Outside,
    /// The node's /proc lacks it, so it may be anyone's.
    Unseen,
}

/// The node's pods, by UID, each with whether it has a share. The memory of the others is "outside".
pub fn known_pods(state: &State) -> HashMap<String, (PodUsage, bool)> {
    let entry = |namespace: &str, name: &str, uid: &str, has_share| {
        let (namespace, name) = (namespace.to_owned(), name.to_owned());
        (uid.to_owned(), (PodUsage { namespace, name, uid: uid.to_owned(), ..Default::default() }, has_share))
    };
    let bound = state.pods.iter().map(|pod| entry(&pod.namespace, &pod.name, &pod.uid, pod.wants.is_some()));
    let reservations = state.ledger.iter().flat_map(|ledger| &ledger.spec.reservations);
    bound
        .chain(reservations.filter_map(|held| {
            held.pod.as_ref().map(|pod| entry(&held.namespace, &pod.name, &pod.uid, true))
        }))
        .collect()
}

/// `holders` are the started reservations of the card, whose UUID is `uuid`.
pub fn card_usage<'a>(
    reading: &Reading,
    uuid: &str,
    holders: &[&Reservation],
    owner: impl Fn(u32) -> Owner<'a>,
) -> CardUsage {
    let [mut by_pod, mut by_other] = [Tally::new(), Tally::new()];
    let (mut outside, mut is_complete, mut has_unseen) = (0u64, reading.processes.is_some(), false);
    for (pid, bytes) in reading.processes.iter().flatten() {
        let owner = owner(*pid);
        match owner {
            Owner::Pod(pod) => add(&mut by_pod, pod, *bytes),
            Owner::Other(pod) => add(&mut by_other, pod, *bytes),
            Owner::Outside => {}
            Owner::Unseen => (is_complete, has_unseen) = (false, true),
        }
        if matches!(owner, Owner::Other(_) | Owner::Outside) {
            outside = outside.saturating_add(bytes.unwrap_or(0));
            is_complete &= bytes.is_some();
        }
    }
    let unknown = holders.iter().filter(|_| has_unseen).filter_map(|held| {
        let pod = held.pod.as_ref().filter(|pod| !by_pod.contains_key(&*pod.uid))?;
        let (namespace, name, uid) = (held.namespace.clone(), pod.name.clone(), pod.uid.clone());
        Some(PodUsage { namespace, name, uid, ..Default::default() })
    });
    let pods = totals(&by_pod).chain(unknown).collect_vec();
    // Where the driver will not say who holds what, all that the pods cannot account for is taken to be outside.
    let of_pods =
        pods.iter().map(|pod| pod.used_mib).sum::<Option<Mib>>().filter(|_| reading.processes.is_some());
    let booked: Mib = holders.iter().map(|held| held.on(uuid)).sum();
    let explained = of_pods.map_or(booked, |known| if has_unseen { known.max(booked) } else { known });
    let unexplained = if is_complete { Mib::ZERO } else { reading.used - explained };
    CardUsage {
        read_at: reading.at,
        used_mib: reading.used,
        outside_mib: Mib::from_bytes_up(outside).max(unexplained),
        pods: reading.processes.is_some().then_some(pods),
        others: totals(&by_other).collect(),
        utilization: reading.utilization.card,
        activity: activity(reading, holders, owner).unwrap_or_default(),
    }
}

/// By UID, each pod with the bytes of each of its processes.
type Tally<'a> = BTreeMap<&'a str, (&'a PodUsage, Vec<Option<u64>>)>;

fn add<'a>(tally: &mut Tally<'a>, pod: &'a PodUsage, bytes: Option<u64>) {
    tally.entry(&pod.uid).or_insert((pod, Vec::new())).1.push(bytes);
}

fn totals(tally: &Tally<'_>) -> impl Iterator<Item = PodUsage> {
    tally.values().map(|(pod, sizes)| {
        let bytes = sizes.iter().try_fold(0, |sum: u64, bytes| Some(sum.saturating_add((*bytes)?)));
        PodUsage { used_mib: bytes.map(Mib::from_bytes_up), processes: sizes.len() as u32, ..(*pod).clone() }
    })
}

/// `None` unless the driver says who uses the card. Some find no samples however busy it is.
fn activity<'a>(
    reading: &Reading,
    holders: &[&Reservation],
    owner: impl Fn(u32) -> Owner<'a>,
) -> Option<BTreeMap<String, Activity>> {
    let Utilization { card, by_process } = &reading.utilization;
    let by_process = by_process.as_ref().filter(|samples| !samples.is_empty() || *card == Some(0))?;
    let by_pod = by_process
        .iter()
        .filter_map(
            |(pid, percent)| {
                if let Owner::Pod(pod) = owner(*pid) { Some((&*pod.uid, *percent)) } else { None }
            },
        )
        .into_grouping_map()
        .sum();
    let is_complete = by_process.keys().all(|pid| !matches!(owner(*pid), Owner::Unseen));
    let of = |uid: &str| {
        let utilization = by_pod.get(uid).copied().or(is_complete.then_some(0))?.min(100);
        Some((uid.to_owned(), Activity { utilization, idle_seconds: 0 }))
    };
    Some(holders.iter().filter_map(|held| of(held.uid()?)).collect())
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;
    use vramshare_shared::api::{PodRef, Reservation, Shares};

    use super::*;
    use crate::state::Usage;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn held() -> Reservation {
        let held = Reservation::new("id", "n", Shares::from_iter([("GPU-a".into(), Mib::gib(2))]), at(0));
        Reservation { pod: Some(PodRef { name: "p".into(), uid: "u".into() }), ..held }
    }

    /// Odd PIDs are the pod's, 2 is outside, and any other is unseen.
    fn read(reading: Reading) -> CardUsage {
        let pod = PodUsage { namespace: "n".into(), name: "p".into(), uid: "u".into(), ..Default::default() };
        card_usage(&reading, "GPU-a", &[&held()], |pid| match pid {
            2 => Owner::Outside,
            _ if pid % 2 == 1 => Owner::Pod(&pod),
            _ => Owner::Unseen,
        })
    }

    fn usage(second: i64, used: u64, processes: Option<&[(u32, Option<u64>)]>) -> CardUsage {
        let processes =
            processes.map(|all| all.iter().map(|(pid, gib)| (*pid, gib.map(|gib| gib << 30))).collect());
        read(Reading { at: at(second), used: Mib::gib(used), processes, ..Default::default() })
    }

    fn busy(second: i64, card: Option<u32>, by_process: Option<&[(u32, u32)]>) -> CardUsage {
        let utilization =
            Utilization { card, by_process: by_process.map(|all| all.iter().copied().collect()) };
        let processes = Some([(2, Some(0))].into());
        read(Reading { at: at(second), utilization, processes, ..Default::default() })
    }

    fn record(usage: &mut Usage, card: Option<CardUsage>) {
        usage.record(card.map(|card| ("GPU-a".to_owned(), card)).into_iter().collect(), &[&held()]);
    }

    #[test]
    fn a_pod_uses_none_of_the_time_only_where_the_driver_would_have_said_otherwise() {
        let of_pod = |card, by_process| busy(0, card, by_process).activity.get("u").map(|it| it.utilization);
        assert_eq!(of_pod(Some(90), Some(&[(1, 20), (2, 40), (3, 30)])), Some(50));
        assert_eq!([of_pod(Some(40), Some(&[(2, 40)])), of_pod(Some(0), Some(&[]))], [Some(0); 2]);
        assert_eq!([of_pod(Some(0), None), of_pod(Some(40), Some(&[])), of_pod(None, Some(&[]))], [None; 3]);
        assert_eq!(of_pod(Some(40), Some(&[(4, 40)])), None, "the busy process has ended");
    }

    #[test]
    fn a_pod_is_idle_since_it_last_had_work_or_was_unknown_for_long() {
        let mut all = Usage::default();
        let idle = |second| busy(second, Some(0), Some(&[]));
        let readings = [
            idle(0),
            idle(5),
            busy(7, Some(9), Some(&[(1, 9)])),
            idle(9),
            idle(12),
            busy(14, Some(50), None),
            idle(16),
            busy(20, Some(50), None),
            idle(26),
        ];
        let seen = readings.map(|reading| {
            let now = reading.read_at;
            record(&mut all, Some(reading));
            all.report(now).cards["GPU-a"].activity.get("u").map(|it| it.idle_seconds)
        });
        assert_eq!(seen, [Some(0), Some(5), Some(0), Some(0), Some(3), None, Some(7), None, Some(0)]);
    }

    #[test]
    fn memory_that_no_pod_accounts_for_is_outside() {
        assert_eq!(usage(0, 13, Some(&[(1, Some(1)), (2, Some(12))])).outside_mib, Mib::gib(12));
        assert_eq!(usage(0, 13, Some(&[(1, Some(1)), (2, None)])).outside_mib, Mib::gib(12));
        assert_eq!(usage(0, 13, Some(&[(1, None)])).outside_mib, Mib::ZERO);
        assert_eq!(usage(0, 13, None).outside_mib, Mib::gib(11));
    }

    #[test]
    fn of_processes_that_the_node_cannot_see_only_what_is_beyond_the_bookings_is_outside() {
        let [within, beyond] = [2, 5].map(|gib| usage(0, gib, Some(&[(4, Some(gib))])));
        assert_eq!([within.outside_mib, beyond.outside_mib], [Mib::ZERO, Mib::gib(3)]);
        assert!(matches!(&within.pods.unwrap()[..], [PodUsage { used_mib: None, .. }]));
        let greedy = usage(0, 7, Some(&[(1, Some(6)), (4, Some(1))]));
        assert_eq!((greedy.pods.unwrap()[0].used_mib, greedy.outside_mib), (Some(Mib::gib(6)), Mib::gib(1)));
    }

    #[test]
    fn use_beyond_a_booking_is_kept_from_new_pods() {
        let kept = [1, 15].map(|gib| {
            let mut all = Usage::default();
            record(&mut all, Some(usage(0, gib, Some(&[(1, Some(gib))]))));
            all.outside("GPU-a")
        });
        assert_eq!(kept, [Mib::ZERO, Mib::gib(13)]);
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
}
