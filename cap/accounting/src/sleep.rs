//! The table in which the processes of a pod that may be suspended say how they are. It has a row for each slot of the
//! [usage table](crate::usage), and such a pod has one card.
//!
//! A sleeping process stays charged in the usage table, so the pod's other processes cannot take the room that it needs to
//! wake. Its row says how much of that charge is off the card, and that part may be lent to other pods.

use core::sync::atomic::{AtomicU64, Ordering::SeqCst};

use crate::{grant::Order, usage::SLOTS};

pub const WORDS: usize = HEADER + SLOTS * ROW;
/// The file's size. All zeros is a pod that has never slept.
pub const BYTES: usize = 8 * WORDS;

/// The serial number of the latest [`Order`] that has been decided, times two, plus one if it is carried out.
const DECISION: usize = 0;
const SUSPENSIONS: usize = 1;
const WAKES: usize = 2;
/// In milliseconds, from the call to its going on.
const LAST_WAKE: usize = 3;
const ALL_WAKES: usize = 4;
const HEADER: usize = 8;
const ROW: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Awake,
    /// It has agreed to an order, and its memory may be on its way to the host.
    Leaving,
    Asleep,
    /// A call waits for it.
    Called,
    /// It has its memory in hand again.
    Restoring,
}

/// Why a process cannot be suspended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    ManagedMemory = 1,
    SharedMemory,
    /// Some call could reach the driver unseen.
    Unwatched,
    CardUnreadable,
    DriverRefused,
    HostMemory,
}

#[derive(Clone, Copy)]
pub enum Field {
    Phase,
    Obstacle,
    /// Since its latest CUDA call.
    IdleSeconds,
    /// The bytes of its charge that are off the card.
    Absent,
    /// The bytes of the host's memory that it could still take, or 0 before it has looked.
    HostRoom,
    /// The serial number of the latest order that it has agreed to.
    Vote,
}

/// A tenant can write anything into it. What a copy lacks counts as zeros.
#[derive(Clone, Copy)]
pub struct Sleep<'a>(pub &'a [AtomicU64]);

/// One process's part.
#[derive(Clone, Copy)]
pub struct Row<'a>(Sleep<'a>, usize);

/// What the pod has been through.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct History {
    pub suspensions: u64,
    pub wakes: u64,
    pub last_wake_ms: u64,
    pub all_wakes_ms: u64,
}

/// A pod's live processes, taken together. Sizes are in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    pub on_card: u64,
    pub asleep: u64,
    /// The part of that for which a call waits.
    pub called: u64,
    /// The least of the processes that are on the card.
    pub idle_seconds: u64,
    pub is_leaving: bool,
    pub is_restoring: bool,
    pub obstacle: Option<Obstacle>,
}

impl<'a> Sleep<'a> {
    /// How much of the file these many slots need.
    pub const fn bytes_for(slots: usize) -> usize {
        8 * (HEADER + slots * ROW)
    }

    pub fn row(self, slot: usize) -> Row<'a> {
        Row(self, HEADER + slot * ROW)
    }

    /// `holders` are slots, each with its charge.
    pub fn summary(self, holders: impl Iterator<Item = (usize, u64)>) -> Summary {
        let (mut sum, mut idle, mut host_room) = (Summary::default(), None, u64::MAX);
        for (row, charge) in holders.map(|(slot, charge)| (self.row(slot), charge)) {
            let (phase, absent) = (row.phase(), row.get(Field::Absent).min(charge));
            sum.on_card = sum.on_card.saturating_add(charge - absent);
            sum.asleep = sum.asleep.saturating_add(absent);
            sum.called = sum.called.saturating_add(if phase == Phase::Called { absent } else { 0 });
            sum.is_leaving |= phase == Phase::Leaving;
            sum.is_restoring |= phase == Phase::Restoring;
            if phase != Phase::Asleep {
                let own = if phase == Phase::Awake { row.get(Field::IdleSeconds) } else { 0 };
                idle = Some(own.min(idle.unwrap_or(own)));
                host_room = host_room.min(row.get(Field::HostRoom).wrapping_sub(1));
                sum.obstacle = sum.obstacle.or(row.obstacle());
            }
        }
        let lacks_room = (host_room < sum.on_card).then_some(Obstacle::HostMemory);
        Summary { idle_seconds: idle.unwrap_or(0), obstacle: sum.obstacle.or(lacks_room), ..sum }
    }

    /// Whether the order is carried out, once that is known.
    pub fn decision(self, order: Order) -> Option<bool> {
        let word = self.get(DECISION);
        (word >> 1 == u64::from(order.serial)).then_some(word & 1 == 1)
    }

    /// The first process to decide does so for all, so they all go or none does. Returns the decision that stands.
    pub fn decide(self, order: Order, goes: bool) -> bool {
        let serial = u64::from(order.serial);
        let undecided = |word: u64| (word >> 1 != serial).then_some(serial << 1 | u64::from(goes));
        let is_first =
            self.0.get(DECISION).is_some_and(|it| it.fetch_update(SeqCst, SeqCst, undecided).is_ok());
        self.add(SUSPENSIONS, u64::from(is_first && goes));
        self.decision(order) == Some(true)
    }

    pub fn note_wake(self, milliseconds: u64) {
        self.set(LAST_WAKE, milliseconds);
        self.add(ALL_WAKES, milliseconds);
        self.add(WAKES, 1);
    }

    pub fn history(self) -> History {
        let [suspensions, wakes, last_wake_ms, all_wakes_ms] =
            [SUSPENSIONS, WAKES, LAST_WAKE, ALL_WAKES].map(|at| self.get(at));
        History { suspensions, wakes, last_wake_ms, all_wakes_ms }
    }

    fn get(self, at: usize) -> u64 {
        self.0.get(at).map_or(0, |word| word.load(SeqCst))
    }

    /// A page that stays clean is never written to the disk.
    fn set(self, at: usize, value: u64) {
        self.0.get(at).filter(|_| self.get(at) != value).inspect(|word| word.store(value, SeqCst));
    }

    fn add(self, at: usize, more: u64) {
        self.0.get(at).inspect(|word| _ = word.fetch_add(more, SeqCst));
    }
}

impl Row<'_> {
    pub fn get(self, field: Field) -> u64 {
        self.0.get(self.1 + field as usize)
    }

    pub fn set(self, field: Field, value: u64) {
        self.0.set(self.1 + field as usize, value);
    }

    pub fn phase(self) -> Phase {
        use Phase::*;
        let mut phases = [Leaving, Asleep, Called, Restoring].into_iter();
        phases.find(|it| *it as u64 == self.get(Field::Phase)).unwrap_or(Awake)
    }

    pub fn enter(self, phase: Phase) {
        self.set(Field::Phase, phase as u64);
    }

    fn obstacle(self) -> Option<Obstacle> {
        use Obstacle::*;
        let word = Some(self.get(Field::Obstacle)).filter(|word| *word != 0)?;
        let mut known = [ManagedMemory, SharedMemory, CardUnreadable, DriverRefused].into_iter();
        Some(known.find(|it| *it as u64 == word).unwrap_or(Unwatched))
    }

    pub(crate) fn clear(self) {
        (self.1..self.1 + ROW).for_each(|at| self.0.set(at, 0));
    }
}
