//! How long after an outage of the API server a kubelet may still go by an old copy of its Node.
//!
//! It fails a pod whose invitation is not on that copy. Nothing shows what it has seen, so we go by our own watches.

use jiff::{SignedDuration, Timestamp};

/// Failures that are closer together than this are one outage. Our watches try again within 6 s.
const SAME_OUTAGE: SignedDuration = SignedDuration::from_secs(10);
/// It leaves time for the rest of an Allocate call.
const LONGEST: SignedDuration = SignedDuration::from_secs(20);
/// No API server restarts faster, so failures that span less are only a broken connection.
const SHORTEST_RESTART: SignedDuration = SignedDuration::from_secs(1);
/// Kubernetes' watches return to their shortest pause only after this long without a failure.
const BACKOFF_RESET: SignedDuration = SignedDuration::from_secs(120);
/// Their longest pause: 30 s, and as much again at random.
const LONGEST_BACKOFF: SignedDuration = SignedDuration::from_secs(60);

/// The latest outage.
#[derive(Clone, Copy, Debug, Default)]
pub struct Outage {
    /// The first and the last failure of a watch.
    failures: Option<(Timestamp, Timestamp)>,
    /// When the kubelets should have been back from the outage before it.
    back_from_earlier: Option<Timestamp>,
    /// When another replica expects them back from this one. It is kept apart, or one outage would count as two.
    back_by_others: Option<Timestamp>,
}

impl Outage {
    pub fn note_failure(&mut self, now: Timestamp) {
        let ongoing = self.failures.filter(|(_, last)| now.duration_since(*last) < SAME_OUTAGE);
        if ongoing.is_none() {
            self.back_from_earlier = self.kubelets_back();
        }
        self.failures = Some((ongoing.map_or(now, |(first, _)| first), now));
    }

    /// Takes over [`Self::kubelets_back`] from a replica that has run for longer. A time that no outage could
    /// lead to is ignored.
    pub fn inherit(&mut self, kubelets_back: Timestamp, now: Timestamp) {
        let is_earlier = self.failures.is_none_or(|(first, _)| kubelets_back <= first);
        let kept = if is_earlier { &mut self.back_from_earlier } else { &mut self.back_by_others };
        if kubelets_back.duration_since(now) <= LONGEST_BACKOFF {
            *kept = Some(kubelets_back).max(*kept);
        }
    }

    /// When the kubelets should have a change of a Node that is made at this time, if the outage may hide it. The pause
    /// between their tries doubles, so they are back within about twice the outage's length.
    pub fn hides_until(&self, changed: Timestamp) -> Option<Timestamp> {
        let (first, last) = self.failures?;
        let back = last.checked_add(LONGEST.min(last.duration_since(first) * 2)).ok()?;
        (first..back).contains(&changed).then_some(back)
    }

    /// Whether an invitation should wait. After a long or repeated outage that is for longer than an agent can hold a kubelet.
    pub fn holds_invitations(&self, now: Timestamp) -> bool {
        let has_begun = self.failures.is_none_or(|(first, _)| first <= now);
        has_begun && Some(now) < self.kubelets_back().max(self.hides_until(now))
    }

    /// When the kubelets should be back from every outage so far.
    pub fn kubelets_back(&self) -> Option<Timestamp> {
        self.back_from_latest().max(self.back_from_earlier).max(self.back_by_others)
    }

    /// If one outage soon follows another, the kubelets' pauses go on doubling from where they were.
    fn back_from_latest(&self) -> Option<Timestamp> {
        let (first, last) =
            self.failures.filter(|(first, last)| last.duration_since(*first) >= SHORTEST_RESTART)?;
        let is_repeated =
            self.back_from_earlier.is_some_and(|back| first.duration_since(back) < BACKOFF_RESET);
        let pause = if is_repeated { LONGEST_BACKOFF } else { last.duration_since(first) * 2 };
        last.checked_add(pause.min(LONGEST_BACKOFF)).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_is_hidden_in_proportion_to_the_outage() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let hidden_until = |failures: &[i64], changed| {
            let mut outage = Outage::default();
            failures.iter().for_each(|second| outage.note_failure(at(*second)));
            outage.hides_until(at(changed))
        };
        assert_eq!(hidden_until(&[10, 12, 14], 15), Some(at(22)));
        assert_eq!(hidden_until(&[10, 18, 26, 34], 35), Some(at(54)));
        for (failures, changed) in
            [(&[][..], 15), (&[14], 15), (&[1, 14], 15), (&[10, 14], 9), (&[10, 14], 30)]
        {
            assert_eq!(hidden_until(failures, changed), None);
        }
    }

    #[test]
    fn invitations_wait_for_a_minute_after_an_outage_that_soon_follows_another() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let first_invitation = |failures: &[i64]| {
            let mut outage = Outage::default();
            failures.iter().for_each(|second| outage.note_failure(at(*second)));
            (*failures.last().unwrap()..).find(|second| !outage.holds_invitations(at(*second))).unwrap()
        };
        assert_eq!(first_invitation(&[100, 104]), 112);
        assert_eq!(first_invitation(&[10, 14, 100, 104]), 164);
        assert_eq!(first_invitation(&[10, 14, 200, 204]), 212, "the backoff has been reset");
        assert_eq!(
            first_invitation(&[10, 14, 100, 104, 270, 274]),
            334,
            "it counts from the kubelets' return"
        );
        assert_eq!(first_invitation(&[10, 100, 104]), 112, "a lone failure is no earlier outage");
        assert_eq!(first_invitation(&[10, 14, 100]), 100, "nor a later one");
        assert_eq!(first_invitation(&[10, 14, 50, 100, 104]), 164, "nor does it hide one");
        assert_eq!(first_invitation(&[10, 14, 100, 104, 120]), 164, "nor does it end the wait");
    }

    #[test]
    fn a_new_replica_holds_invitations_as_the_one_that_it_inherits_from_would() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let first_invitation = |earlier: &[i64], inherited: i64, now: i64, later: &[i64]| {
            let mut outage = Outage::default();
            earlier.iter().for_each(|second| outage.note_failure(at(*second)));
            outage.inherit(at(inherited), at(now));
            later.iter().for_each(|second| outage.note_failure(at(*second)));
            (*later.last().unwrap_or(&now)..).find(|second| !outage.holds_invitations(at(*second))).unwrap()
        };
        assert_eq!(first_invitation(&[], 22, 40, &[100, 104]), 164, "it started between two outages");
        assert_eq!(first_invitation(&[100, 104], 22, 105, &[]), 164, "it started during the second");
        assert_eq!(first_invitation(&[104], 164, 105, &[]), 164, "and the leader has written since");
        assert_eq!(first_invitation(&[], 164, 110, &[]), 164, "it started during the wait");
        assert_eq!(first_invitation(&[], 22, 40, &[200, 204]), 212, "the backoff has been reset");
        assert_eq!(first_invitation(&[100, 104], 112, 105, &[]), 112, "it saw that outage itself");
        assert_eq!(first_invitation(&[], 9999, 40, &[]), 40, "no outage leads to that time");
    }

    #[test]
    fn invitations_wait_for_at_most_a_minute_after_a_long_outage() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let mut outage = Outage::default();
        (0..=100).step_by(5).for_each(|second| outage.note_failure(at(second)));
        assert_eq!([159, 160].map(|second| outage.holds_invitations(at(second))), [true, false]);
    }

    #[test]
    fn repeated_broken_connections_hold_invitations_only_briefly() {
        let at = |millisecond| Timestamp::from_millisecond(millisecond).unwrap();
        let mut outage = Outage::default();
        [0, 300, 60_000, 60_300].into_iter().for_each(|time| outage.note_failure(at(time)));
        assert_eq!([60_899, 60_900].map(|time| outage.holds_invitations(at(time))), [true, false]);
    }
}
