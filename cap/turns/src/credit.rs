//! For how long a critical process may go first.

use crate::{MILLISECOND, Nanos, SECOND, WHOLE};

/// A server's requests come in bursts, so its guarantee is saved up over this long.
const SAVED: Nanos = SECOND;
/// What it uses as an ordinary process counts against it only so far.
const DEEPEST_DEBT: i64 = 20 * MILLISECOND as i64;

/// Of the card's time.
#[derive(Default)]
pub(crate) struct Credit {
    left: i64,
    counted_at: Nanos,
}

impl Credit {
    /// Adds what a `share` has earned since the last call, and returns whether there is any.
    pub fn earn(&mut self, share: u64, now: Nanos) -> bool {
        let of = |time: Nanos| (time.min(SAVED) * share / WHOLE) as i64;
        let since = core::mem::replace(&mut self.counted_at, now);
        self.left = (self.left + of(now.saturating_sub(since))).min(of(SAVED));
        self.left > 0
    }

    pub fn spend(&mut self, time: i64) {
        self.left = (self.left - time).max(-DEEPEST_DEBT);
    }
}
