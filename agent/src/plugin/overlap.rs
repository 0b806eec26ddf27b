//! Noticing Allocate calls that overlap.
//!
//! The kubelet admits one pod at a time, but it also calls when it starts a container whose devices it has
//! forgotten. Nothing tells two such calls apart, and the kubelet panics if the earlier one succeeds
//! (kubernetes/kubernetes#136021). So both are refused.

use parking_lot::Mutex;

#[derive(Default)]
pub struct Calls(Mutex<UnderWay>);

#[derive(Default)]
struct UnderWay {
    count: usize,
    /// Whether there have been two at once since there was none.
    overlapped: bool,
}

/// A call is under way until this is dropped.
pub struct Call<'a>(&'a Calls);

impl Calls {
    pub fn begin(&self) -> Call<'_> {
        let mut under_way = self.0.lock();
        under_way.overlapped = under_way.count > 0;
        under_way.count += 1;
        Call(self)
    }
}

impl Call<'_> {
    pub fn was_alone(self) -> bool {
        !self.0.0.lock().overlapped
    }
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        self.0.0.lock().count -= 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_that_overlap_are_all_noticed_and_later_ones_are_not_blamed() {
        let calls = Calls::default();
        let (first, second) = (calls.begin(), calls.begin());
        assert!(!second.was_alone());
        assert!(!first.was_alone());
        assert!(calls.begin().was_alone());
        // The kubelet hung up on this one.
        drop(calls.begin());
        assert!(calls.begin().was_alone());
    }
}
