//! The latest readings of each card, and who they show beyond their bookings or idle.

use std::collections::{BTreeMap, HashMap, VecDeque};

use jiff::{SignedDuration, Timestamp};
use vramshare_probe::TOLERANCE;
use vramshare_shared::{
    Mib,
    api::Reservation,
    usage::{CardUsage, NodeUsage, PodUsage},
};

/// A reading older than this counts as missing.
const FRESH: SignedDuration = SignedDuration::from_secs(10);
/// Outside memory goes into the ledger, so it is smoothed over this many readings and rounded up to a step.
const SMOOTHING: usize = 5;
const STEP_MIB: u64 = 64;

#[derive(Default)]
pub struct Usage {
    cards: BTreeMap<String, CardUsage>,
    /// The readings before those.
    earlier: BTreeMap<String, CardUsage>,
    outside: HashMap<String, VecDeque<Mib>>,
    /// By card and pod UID: since when every reading has shown the pod beyond its booking there, if it has one.
    beyond_since: HashMap<(String, String), Timestamp>,
    /// By card and pod UID: the first and the last of the readings that have shown no work, with only short gaps.
    idle: HashMap<(String, String), [Timestamp; 2]>,
    /// By pod UID: the most that it has used of any one card.
    peaks: BTreeMap<String, Mib>,
}

impl Usage {
    pub fn record(&mut self, mut cards: BTreeMap<String, CardUsage>, started: &[&Reservation]) {
        if let Some(now) = cards.values().map(|usage| usage.read_at).max() {
            self.idle.retain(|_, [_, last]| now.duration_since(*last) < FRESH);
        }
        for (uuid, usage) in &mut cards {
            for (uid, activity) in &mut usage.activity {
                let key = (uuid.clone(), uid.clone());
                let run = self.idle.remove(&key);
                if activity.utilization == 0 {
                    let since = run.map_or(usage.read_at, |[first, _]| first);
                    activity.idle_seconds =
                        usage.read_at.duration_since(since).as_secs().try_into().unwrap_or(0);
                    self.idle.insert(key, [since, usage.read_at]);
                }
            }
            let history = self.outside.entry(uuid.clone()).or_default();
            history.push_front(usage.outside_mib + beyond_bookings(uuid, usage, started));
            history.truncate(SMOOTHING);
        }
        self.earlier = std::mem::replace(&mut self.cards, cards);
        let mut beyond_since = HashMap::new();
        for (uuid, usage) in &self.cards {
            let is_unbroken = self.last_two(uuid, usage.read_at).is_some();
            for pod in usage.users().filter(|pod| !excess(pod, booked(started, &pod.uid, uuid)).is_zero()) {
                let key = (uuid.clone(), pod.uid.clone());
                let since = self.beyond_since.get(&key).filter(|_| is_unbroken).copied();
                beyond_since.insert(key, since.unwrap_or(usage.read_at));
            }
        }
        self.beyond_since = beyond_since;
    }

    /// Call it after [`Self::record`]. `counted` is the cap's own figure, which also has what lay between the readings.
    pub fn note_peaks(&mut self, started: &[&Reservation], counted: &BTreeMap<String, Mib>) {
        let peak = |uid: &str| {
            let read = self.cards.values().filter_map(|usage| usage.user(uid)?.used_mib);
            Some((
                uid.to_owned(),
                read.chain(counted.get(uid).copied()).chain(self.peaks.get(uid).copied()).max()?,
            ))
        };
        self.peaks = started.iter().filter_map(|held| peak(held.uid()?)).collect();
    }

    pub fn latest(&self, uuid: &str) -> Option<&CardUsage> {
        self.cards.get(uuid)
    }

    /// A card's latest reading and the one before, if they are fresh. What only one shows may be a process that has just
    /// begun or ended.
    pub fn last_two(&self, uuid: &str, now: Timestamp) -> Option<[&CardUsage; 2]> {
        let (latest, earlier) = self.cards.get(uuid).zip(self.earlier.get(uuid))?;
        (now.duration_since(latest.read_at) < FRESH && latest.read_at.duration_since(earlier.read_at) < FRESH)
            .then_some([latest, earlier])
    }

    /// For how long the readings have shown a pod beyond its booking on a card. It is zero after the first.
    pub fn time_beyond(&self, uuid: &str, uid: &str) -> Option<SignedDuration> {
        let since = self.beyond_since.get(&(uuid.to_owned(), uid.to_owned()))?;
        Some(self.cards.get(uuid)?.read_at.duration_since(*since))
    }

    pub fn report(&self, now: Timestamp) -> NodeUsage {
        let fresh = self.cards.iter().filter(|(_, usage)| now.duration_since(usage.read_at) < FRESH);
        NodeUsage {
            cards: fresh.map(|(uuid, usage)| (uuid.clone(), usage.clone())).collect(),
            peaks: self.peaks.clone(),
            ..Default::default()
        }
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
}

/// What a pod uses beyond a booking and its loan. NVML's figure for a capped process may pass the cap's own count by a little.
pub fn excess(pod: &PodUsage, booked: Mib) -> Mib {
    let beyond = pod.used_mib.unwrap_or_default() - booked - pod.loan_mib;
    if beyond.bytes() > TOLERANCE * u64::from(pod.capped_processes) { beyond } else { Mib::ZERO }
}

pub fn loan_in_use(held: &Reservation, uuid: &str, usage: &CardUsage) -> Mib {
    let pod = held.uid().and_then(|uid| usage.user(uid));
    pod.map_or(Mib::ZERO, |pod| (pod.used_mib.unwrap_or_default() - held.on(uuid)).min(pod.loan_mib))
}

fn booked(started: &[&Reservation], uid: &str, uuid: &str) -> Mib {
    started.iter().find(|held| held.uid() == Some(uid)).map_or(Mib::ZERO, |held| held.on(uuid))
}

/// It holds new pods back as outside memory does, or they would be sent to a card that is full.
pub fn beyond_bookings(uuid: &str, usage: &CardUsage, started: &[&Reservation]) -> Mib {
    let is_started = |pod: &&PodUsage| started.iter().any(|held| held.uid() == Some(&pod.uid));
    usage
        .pods
        .iter()
        .flatten()
        .filter(is_started)
        .map(|pod| excess(pod, booked(started, &pod.uid, uuid)))
        .sum()
}
