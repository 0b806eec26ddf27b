//! The page on which the agent says what a pod may hold now. The pod's processes can only read it.
//!
//! A process adds to its slot and then reads the ceiling. The agent lowers the ceiling and then reads the slots. So of the
//! two, at least one sees the other, and no memory is taken back that an allocation is about to use.

use core::sync::atomic::{AtomicU64, Ordering::SeqCst, fence};

use crate::usage::{Ask, CARDS};

pub const WORDS: usize = 512;
pub const BYTES: usize = 8 * WORDS;

/// The latest [`Ask`] that was answered, and the latest that was refused.
const ANSWERED: usize = 0;
const REFUSED: usize = 1;
/// The latest [`Order`]: its serial number, and its seconds plus 1, or 0 once it is withdrawn.
const ORDER: usize = 2;
/// It changes in each round for as long as a question is left open because other pods are being suspended for it.
const PULSE: usize = 3;
const HEADER: usize = 8;
/// The words of each card. Three are spare.
const CARD: usize = 8;

#[derive(Clone, Copy)]
enum Word {
    Ceiling,
    Granted,
    Limit,
    Available,
    SleptWith,
}

/// Tells the pod's processes to suspend themselves, if none of them has made a CUDA call for so long. With 0 they go
/// even if they are at work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Order {
    pub serial: u32,
    pub idle_seconds: u32,
}

#[derive(Clone, Copy)]
pub struct Grant<'a>(pub &'a [AtomicU64; WORDS]);

impl<'a> Grant<'a> {
    /// The content of a new page, from the size and the limit on each card.
    pub fn first(cards: impl IntoIterator<Item = [u64; 2]>) -> [u64; WORDS] {
        let words = [const { AtomicU64::new(0) }; WORDS];
        for (at, [size, limit]) in cards.into_iter().enumerate() {
            let card = Grant(&words).card(at);
            card.raise(size);
            card.publish(limit.max(size), size);
        }
        words.map(AtomicU64::into_inner)
    }

    pub fn card(self, card: usize) -> CardGrant<'a> {
        CardGrant(&self.0[HEADER + card * CARD..][..CARD])
    }

    pub fn answered(self) -> Ask {
        Ask(self.0[ANSWERED].load(SeqCst))
    }

    pub(crate) fn refused(self) -> Ask {
        Ask(self.0[REFUSED].load(SeqCst))
    }

    /// `None` before the first, and once it is withdrawn.
    pub fn order(self) -> Option<Order> {
        let word = self.0[ORDER].load(SeqCst);
        Some(Order { serial: (word >> 32) as u32, idle_seconds: (word as u32).checked_sub(1)? })
    }

    pub fn give_order(self, idle_seconds: u32) {
        let card = self.card(0);
        card.set(Word::SleptWith, card.slept_with().max(card.granted()));
        let serial = (self.0[ORDER].load(SeqCst) >> 32) + 1;
        self.0[ORDER].store(serial << 32 | u64::from(idle_seconds.saturating_add(1)), SeqCst);
    }

    pub fn withdraw_order(self) {
        self.0[ORDER].fetch_and(u64::MAX << 32, SeqCst);
    }

    pub(crate) fn pulse(self) -> u64 {
        self.0[PULSE].load(SeqCst)
    }

    /// Keeps the open question's process waiting.
    pub fn postpone(self) {
        self.0[PULSE].fetch_add(1, SeqCst);
    }

    /// Call it once the pod has been lent what can be.
    pub fn answer(self, ask: Ask) {
        if ask.card() >= CARDS || self.card(ask.card()).ceiling() < ask.bytes() {
            self.0[REFUSED].store(ask.0, SeqCst);
        }
        self.0[ANSWERED].store(ask.0, SeqCst);
    }
}

/// One card's part of the page. All sizes are the whole pod's, in bytes.
#[derive(Clone, Copy)]
pub struct CardGrant<'a>(&'a [AtomicU64]);

impl CardGrant<'_> {
    /// Up to here, an allocation asks nobody.
    pub fn ceiling(self) -> u64 {
        self.get(Word::Ceiling).min(self.limit())
    }

    /// The most that the pod can be holding. It is right even if an agent has died while it took memory back.
    pub fn granted(self) -> u64 {
        self.get(Word::Granted)
    }

    /// How large the card looks.
    pub fn limit(self) -> u64 {
        self.get(Word::Limit)
    }

    /// What the pod could hold if it asked now.
    pub fn available(self) -> u64 {
        self.get(Word::Available)
    }

    /// A sleeper gets back what it had, even if its limit has been lowered since.
    pub(crate) fn ceiling_for_waking(self) -> u64 {
        self.get(Word::Ceiling)
    }

    /// The most that it has been granted at any order.
    pub(crate) fn slept_with(self) -> u64 {
        self.get(Word::SleptWith)
    }

    pub(crate) fn raise(self, bytes: u64) {
        let granted = self.granted().max(bytes);
        self.set(Word::Granted, granted);
        self.set(Word::Ceiling, granted);
    }

    /// Takes back what lies above both `bytes` and what the pod holds.
    pub(crate) fn lower(self, bytes: u64, held: impl Fn() -> u64) {
        // The first look spares a pod that uses its memory a ceiling that is lowered in vain.
        let bytes = if bytes < self.granted() { bytes.max(held()) } else { bytes };
        if bytes < self.granted() {
            self.set(Word::Ceiling, bytes);
            // The agent reads the table through a file, with no order of its own.
            fence(SeqCst);
            self.set(Word::Granted, held().clamp(bytes, self.granted()));
            self.set(Word::Ceiling, self.granted());
        }
    }

    pub(crate) fn publish(self, limit: u64, available: u64) {
        self.set(Word::Limit, limit);
        self.set(Word::Available, available);
    }

    fn get(self, word: Word) -> u64 {
        self.0[word as usize].load(SeqCst)
    }

    /// A page that stays clean is never written to the disk.
    fn set(self, word: Word, value: u64) {
        if self.get(word) != value {
            self.0[word as usize].store(value, SeqCst);
        }
    }
}
