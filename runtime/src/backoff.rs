//! Pauses between tries. They are jittered, so that a cluster's agents do not all return from an outage at once.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

pub struct Backoff {
    builder: ExponentialBuilder,
    pauses: ExponentialBackoff,
    failures: u32,
}

impl Backoff {
    /// Pauses double from `first`, and never pass `longest`.
    pub fn new(first: Duration, longest: Duration) -> Self {
        // The jitter adds up to the pause's own length.
        let builder = ExponentialBuilder::new()
            .with_min_delay(first)
            .with_max_delay(longest / 2)
            .with_jitter()
            .without_max_times();
        Self { builder, pauses: builder.build(), failures: 0 }
    }

    /// Counts a failure, and returns the pause that is to follow it.
    pub fn fail(&mut self) -> Duration {
        self.failures = self.failures.saturating_add(1);
        self.pauses.next().unwrap_or_default()
    }

    pub fn succeed(&mut self) {
        if std::mem::take(&mut self.failures) > 0 {
            self.pauses = self.builder.build();
        }
    }

    /// Whether the next failure is to be logged: the first of a run, and then every tenth.
    pub fn is_worth_logging(&self) -> bool {
        self.failures.is_multiple_of(10)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn pauses_grow_to_their_cap_out_of_step_and_start_again_after_a_success() {
        let (first, longest) = (Duration::from_millis(100), Duration::from_secs(8));
        let mut backoff = Backoff::new(first, longest);
        let pauses: Vec<_> = (0..100).map(|_| backoff.fail()).collect();
        assert!((first..=first * 2).contains(&pauses[0]));
        assert!(pauses[10..].iter().all(|pause| (longest / 2..=longest).contains(pause)), "{pauses:?}");
        assert!(pauses[10..].iter().collect::<BTreeSet<_>>().len() > 50, "{pauses:?}");
        backoff.succeed();
        assert!(backoff.fail() <= first * 2);
    }
}
