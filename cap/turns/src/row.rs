//! What a process shows to the others on its card.
//!
//! Pods of different releases share a card's file, so the layout never changes. Any of them can write anything there, so
//! no value is trusted to stay small, and no time is believed far ahead.

use crate::{Nanos, SECOND, WHOLE};

/// How many processes can take turns on a card.
pub const ROWS: usize = 256;

/// Its pod is critical.
pub(crate) const CRITICAL: u64 = 1;
/// Its work comes in short bursts, with pauses between.
pub(crate) const SMALL: u64 = 2;
/// The furthest ahead that a row can hold the card.
pub(crate) const LONGEST_HOLD: Nanos = SECOND;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Row {
    pub pod: u64,
    pub guarantee: u64,
    pub limit: u64,
    /// How much of the card it has lately used, or all of it if it has been held back.
    pub demand: u64,
    /// The card's time that it has had, divided by its share. The lowest goes next.
    pub progress: Nanos,
    /// Its progress when it was last let through.
    pub progress_at_launch: Nanos,
    /// When its work on the card should end, and until when it keeps the card, or last did.
    pub work_ends: Nanos,
    pub running_until: Nanos,
    /// While it waits for its turn: a moment from now.
    pub waiting_until: Nanos,
    pub seen_at: Nanos,
    /// Of [`CRITICAL`] and [`SMALL`].
    pub flags: u64,
    /// Until when a critical process goes first, or last did.
    pub urgent_until: Nanos,
}

impl Row {
    pub(crate) fn is_running(&self, now: Nanos) -> bool {
        is_ahead(self.running_until, now)
    }

    pub(crate) fn is(&self, flag: u64) -> bool {
        self.flags & flag != 0
    }

    pub(crate) fn is_urgent(&self, now: Nanos) -> bool {
        is_ahead(self.urgent_until, now)
    }

    /// Whether its pod has asked for anything that needs turns.
    pub(crate) fn asks(&self) -> bool {
        self.guarantee > 0 || self.limit < WHOLE
    }

    pub(crate) fn wants_the_card(&self, now: Nanos) -> bool {
        self.is_running(now) || is_ahead(self.waiting_until, now)
    }

    pub(crate) fn was_seen_within(&self, time: Nanos, now: Nanos) -> bool {
        self.seen_at != 0 && self.seen_at.abs_diff(now) < time
    }
}

/// With room for a row that was written after the reader looked at the clock.
fn is_ahead(time: Nanos, now: Nanos) -> bool {
    time > now && time - now < 2 * LONGEST_HOLD
}
