//! The table that all processes of a pod share: one slot for each, with its bytes on each card.
//!
//! Nothing locks the table, so no killed or stopped process can hold up another. A process adds to its own slot and then
//! checks the sum; of two that race, at least one sees the other. A slot belongs to whoever holds its file lock, which
//! the kernel drops when the process ends.
//!
//! The agent reads the tables of pods that an earlier release started, so the layout may grow only at its end.

use alloc::{boxed::Box, vec::Vec};
use core::sync::atomic::{AtomicU64, Ordering::SeqCst};

/// A pod has at most this many cards.
pub const CARDS: usize = 32;
/// How many processes of a pod can hold GPU memory at once.
pub const SLOTS: usize = 512;
pub const WORDS: usize = HEADER + SLOTS * SLOT;
/// The file's size. All zeros is an empty table.
pub const BYTES: usize = 8 * WORDS;

const REFUSALS: usize = 0;
const LAST_REFUSED: usize = 1;
/// No slot from this one on has ever been owned.
const SLOTS_USED: usize = 2;
/// The number of the container that was last refused, plus 1. The first release of the library leaves it 0.
const LAST_CONTAINER: usize = 3;
/// The latest [`Ask`], and the latest for which a process has waited in vain.
const ASK: usize = 4;
const GIVEN_UP: usize = 5;
/// The most bytes that the pod has held of any one card.
const PEAK: usize = 6;
const HEADER: usize = 8;
/// The owner's container, then the cards.
const SLOT: usize = 1 + CARDS;

/// The file locks that say which slots are owned.
pub trait SlotLocks {
    /// Takes the slot until this process ends, unless another has it.
    fn own(&mut self, slot: usize) -> bool;
    /// Calls `clear` if nobody owns the slot, and lets nobody take it meanwhile.
    fn if_unowned(&mut self, slot: usize, clear: impl FnOnce());
}

/// A process's question, in one word of the table: a serial number, the card, and the MiB that the pod wants in all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ask(pub(crate) u64);

impl Ask {
    pub(crate) fn next(self, card: usize, bytes: u64) -> Self {
        let mib = bytes.div_ceil(1 << 20).min(u32::MAX.into());
        Self(((self.0 >> 40) + 1) << 40 | (card as u64) << 32 | mib)
    }

    /// A tenant can write any word, so this may be no card of its pod.
    pub fn card(self) -> usize {
        (self.0 >> 32) as u8 as usize
    }

    pub fn bytes(self) -> u64 {
        u64::from(self.0 as u32) << 20
    }
}

/// The allocations that a pod has been refused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Refusals {
    pub count: u64,
    pub last_bytes: u64,
    pub last_container: Option<u64>,
}

impl Refusals {
    fn read(word: impl Fn(usize) -> u64) -> Self {
        let last_container = word(LAST_CONTAINER).checked_sub(1);
        Self { count: word(REFUSALS), last_bytes: word(LAST_REFUSED), last_container }
    }
}

/// A table's bytes as a reader outside the pod has copied them. What the copy lacks counts as zeros.
#[derive(Clone, Copy)]
pub struct Snapshot<'a>(pub &'a [u8]);

impl Snapshot<'_> {
    /// How much of the file all but [`Self::holders`] need.
    pub const HEADER_BYTES: usize = 8 * HEADER;

    /// How much of the file has ever been written.
    pub fn bytes_in_use(self) -> usize {
        8 * (HEADER + self.slots_used() * SLOT)
    }

    pub fn refusals(self) -> Refusals {
        Refusals::read(|at| self.word(at))
    }

    pub fn ask(self) -> Ask {
        Ask(self.word(ASK))
    }

    pub fn peak(self) -> u64 {
        self.word(PEAK)
    }

    /// The slots that hold some of a card, each with its bytes. Their processes may have ended.
    pub fn holders(self, card: usize) -> impl Iterator<Item = (usize, u64)> {
        let bytes = move |slot| (slot, self.word(HEADER + slot * SLOT + 1 + card));
        (0..self.slots_used()).map(bytes).filter(|(_, bytes)| *bytes > 0)
    }

    fn word(self, at: usize) -> u64 {
        self.0.as_chunks().0.get(at).copied().map_or(0, u64::from_ne_bytes)
    }

    pub fn slots_used(self) -> usize {
        self.word(SLOTS_USED).min(SLOTS as u64) as usize
    }
}

/// A tenant can write anything into it, so no value is trusted as an index or to stay small.
#[derive(Clone, Copy)]
pub struct Usage(pub &'static [AtomicU64; WORDS]);

impl Usage {
    /// A table that no other process sees, and that is never freed.
    pub fn private() -> Self {
        let words: Vec<_> = (0..WORDS).map(|_| AtomicU64::new(0)).collect();
        Self(Box::leak(words.try_into().unwrap_or_else(|_| unreachable!())))
    }

    pub(crate) fn cell(self, slot: usize, card: usize) -> &'static AtomicU64 {
        &self.slot(slot)[1 + card]
    }

    /// The bytes that one container, and the whole pod, hold of a card.
    pub fn held(self, container: u64, card: usize) -> [u64; 2] {
        (0..self.slots_used()).fold([0; 2], |[own, all], slot| {
            // In this order, since a new owner writes its container first.
            let bytes = self.cell(slot, card).load(SeqCst);
            let is_own = self.slot(slot)[0].load(SeqCst) == container;
            [own.saturating_add(if is_own { bytes } else { 0 }), all.saturating_add(bytes)]
        })
    }

    /// The slots that hold some of a card, each with its bytes. Their processes may have ended.
    pub fn holders(self, card: usize) -> impl Iterator<Item = (usize, u64)> {
        let bytes = move |slot| (slot, self.cell(slot, card).load(SeqCst));
        (0..self.slots_used()).map(bytes).filter(|(_, bytes)| *bytes > 0)
    }

    pub fn refusals(self) -> Refusals {
        Refusals::read(|at| self.0[at].load(SeqCst))
    }

    pub(crate) fn note_refusal(self, container: u64, bytes: u64) {
        self.0[LAST_CONTAINER].store(container.wrapping_add(1), SeqCst);
        self.0[LAST_REFUSED].store(bytes, SeqCst);
        self.0[REFUSALS].fetch_add(1, SeqCst);
    }

    pub(crate) fn note_peak(self, bytes: u64) {
        if bytes > self.0[PEAK].load(SeqCst) {
            self.0[PEAK].fetch_max(bytes, SeqCst);
        }
    }

    pub fn ask(self) -> Ask {
        Ask(self.0[ASK].load(SeqCst))
    }

    pub(crate) fn replace_ask(self, old: Ask, new: Ask) -> bool {
        self.0[ASK].compare_exchange(old.0, new.0, SeqCst, SeqCst).is_ok()
    }

    pub(crate) fn given_up(self) -> Ask {
        Ask(self.0[GIVEN_UP].load(SeqCst))
    }

    pub(crate) fn give_up(self, ask: Ask) {
        self.0[GIVEN_UP].store(ask.0, SeqCst);
    }

    pub(crate) fn claim(self, container: u64, locks: &mut impl SlotLocks) -> Option<usize> {
        let slot = (0..SLOTS).find(|slot| locks.own(*slot))?;
        self.clear(slot);
        self.slot(slot)[0].store(container, SeqCst);
        self.0[SLOTS_USED].fetch_max(slot as u64 + 1, SeqCst);
        Some(slot)
    }

    /// Gives back what ended processes held of a card.
    pub(crate) fn reap(self, card: usize, own: Option<usize>, locks: &mut impl SlotLocks) {
        for slot in (0..self.slots_used()).filter(|slot| Some(*slot) != own) {
            if self.cell(slot, card).load(SeqCst) != 0 {
                locks.if_unowned(slot, || self.clear(slot));
            }
        }
    }

    fn clear(self, slot: usize) {
        self.slot(slot)[1..].iter().for_each(|cell| cell.store(0, SeqCst));
    }

    fn slot(self, slot: usize) -> &'static [AtomicU64] {
        &self.0[HEADER + slot * SLOT..][..SLOT]
    }

    fn slots_used(self) -> usize {
        self.0[SLOTS_USED].load(SeqCst).min(SLOTS as u64) as usize
    }
}
