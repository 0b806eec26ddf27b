//! Noticing Allocate calls that overlap.
//!
//! The kubelet admits one pod at a time, but it also calls when it starts a container whose devices it has
//! forgotten. Nothing tells two such calls apart, and the kubelet panics if the earlier one succeeds
//! (kubernetes/kubernetes#136021). So both are refused.

use anyhow::ensure;
use parking_lot::Mutex;

#[derive(Default)]
pub struct AllocateCalls(Mutex<UnderWay>);

#[derive(Default)]
struct UnderWay {
    count: usize,
    /// Whether there have been two at once since there was none.
    overlapped: bool,
}

/// A call is under way until this is dropped.
pub struct AllocateGuard<'a>(&'a AllocateCalls);

impl AllocateCalls {
    pub fn begin(&self) -> AllocateGuard<'_> {
        let mut under_way = self.0.lock();
        under_way.overlapped = under_way.count > 0;
        under_way.count += 1;
        AllocateGuard(self)
    }
}

impl AllocateGuard<'_> {
    pub fn ensure_alone(&self) -> anyhow::Result<()> {
        ensure!(
            !self.0.0.lock().overlapped,
            "the kubelet asked about two pods at once; create this one again"
        );
        Ok(())
    }
}

impl Drop for AllocateGuard<'_> {
    fn drop(&mut self) {
        self.0.0.lock().count -= 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_that_overlap_are_all_noticed_and_later_ones_are_not_blamed() {
        let calls = AllocateCalls::default();
        let (first, second) = (calls.begin(), calls.begin());
        assert!(second.ensure_alone().is_err());
        drop(second);
        assert!(first.ensure_alone().is_err());
        drop(first);
        assert!(calls.begin().ensure_alone().is_ok());
        // The kubelet hung up on this one.
        drop(calls.begin());
        assert!(calls.begin().ensure_alone().is_ok());
    }
}
