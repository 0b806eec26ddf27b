//! How far the kubelet's copy of the Node may be behind the agent's.
//!
//! The kubelet checks a pod against that copy just after Allocate, and fails the pod if its invitation is not there yet.
//! Nothing shows what the kubelet has seen, so the agent goes by its own watch.

use std::time::{Duration, Instant};

/// While both watches run.
const USUAL: Duration = Duration::from_millis(100);
/// Failures that are closer together than this are one outage. The agent's watches try again within 6 s.
const SAME_OUTAGE: Duration = Duration::from_secs(10);
/// It leaves time for the rest of an Allocate call.
const LONGEST: Duration = Duration::from_secs(20);

#[derive(Default)]
pub struct KubeletLag {
    /// When the Node's labels or capacity last changed.
    steered_at: Option<Instant>,
    /// The first and the last failure of a watch in the latest outage of the API server.
    outage: Option<(Instant, Instant)>,
}

impl KubeletLag {
    pub fn note_steering(&mut self, now: Instant) {
        self.steered_at = Some(now);
    }

    pub fn note_failure(&mut self, now: Instant) {
        let ongoing = self.outage.filter(|(_, last)| now < *last + SAME_OUTAGE);
        self.outage = Some((ongoing.map_or(now, |(first, _)| first), now));
    }

    /// When the kubelet should have seen the latest steering. The pause between its tries doubles during an outage, so
    /// it is back within about twice the outage's length.
    pub fn caught_up_at(&self) -> Option<Instant> {
        let steered = self.steered_at?;
        let missed = self.outage.filter(|(first, _)| steered >= *first);
        let is_back = missed.map(|(first, last)| last + LONGEST.min(2 * (last - first)));
        is_back.max(Some(steered + USUAL))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steering_that_an_outage_may_have_hidden_is_waited_for_in_proportion_to_the_outage() {
        let zero = Instant::now();
        let at = |second| zero + Duration::from_secs(second);
        let caught_up = |failures: &[u64], steered| {
            let mut lag = KubeletLag::default();
            failures.iter().for_each(|second| lag.note_failure(at(*second)));
            lag.note_steering(at(steered));
            lag.caught_up_at().unwrap()
        };
        assert_eq!(caught_up(&[10, 12, 14], 15), at(22));
        assert_eq!(caught_up(&[10, 18, 26, 34], 35), at(54));
        for (failures, steered) in
            [(&[][..], 15), (&[14], 15), (&[1, 14], 15), (&[10, 14], 9), (&[10, 14], 30)]
        {
            assert_eq!(caught_up(failures, steered), at(steered) + USUAL);
        }
    }
}
