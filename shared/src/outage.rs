//! How long after an outage of the API server a kubelet may still go by an old copy of its Node.
//!
//! It fails a pod whose invitation is not on that copy. Nothing shows what it has seen, so we go by our own watches.

use jiff::{SignedDuration, Timestamp};

/// Failures that are closer together than this are one outage. Our watches try again within 6 s.
const SAME_OUTAGE: SignedDuration = SignedDuration::from_secs(10);
/// It leaves time for the rest of an Allocate call.
const LONGEST: SignedDuration = SignedDuration::from_secs(20);

/// The first and the last failure of a watch in the latest outage.
#[derive(Clone, Copy, Debug, Default)]
pub struct Outage(Option<(Timestamp, Timestamp)>);

impl Outage {
    pub fn note_failure(&mut self, now: Timestamp) {
        let ongoing = self.0.filter(|(_, last)| now.duration_since(*last) < SAME_OUTAGE);
        self.0 = Some((ongoing.map_or(now, |(first, _)| first), now));
    }

    /// When the kubelets should have a change of a Node that is made at this time, if the outage may hide it. The pause
    /// between their tries doubles, so they are back within about twice the outage's length.
    pub fn hides_until(&self, changed: Timestamp) -> Option<Timestamp> {
        let (first, last) = self.0?;
        let back = last.checked_add(LONGEST.min(last.duration_since(first) * 2)).ok()?;
        (first..back).contains(&changed).then_some(back)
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
}
