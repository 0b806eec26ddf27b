//! One process's dealings with its pod's table.

use alloc::sync::{Arc, Weak};
use core::sync::atomic::{AtomicU64, Ordering::SeqCst};

use crate::{CardLimit, Limits, SlotLocks, Usage, Uuid, usage::CARDS};

pub struct Account {
    limits: Limits,
    usage: Usage,
    /// Taken with the first allocation, since most processes make none.
    slot: Option<usize>,
    /// By card: the overhead, while the process holds anything there.
    overheads: [Weak<Charge>; CARDS],
}

/// The allocation would pass a limit.
#[derive(Debug, PartialEq, Eq)]
pub struct Refused;

/// A card as the container is to see it, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct View {
    pub total: u64,
    pub free: u64,
}

/// Memory that is charged until the last clone is dropped.
#[derive(Clone)]
pub struct Memory {
    charge: Arc<Charge>,
    _overhead: Option<Arc<Charge>>,
}

impl PartialEq for Memory {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.charge, &other.charge)
    }
}

struct Charge {
    card: usize,
    cell: &'static AtomicU64,
    bytes: u64,
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.cell.fetch_sub(self.bytes, SeqCst);
    }
}

impl Account {
    pub fn new(limits: Limits, usage: Usage) -> Self {
        Self { limits, usage, slot: None, overheads: Default::default() }
    }

    /// For a forked child. Its parent goes on paying for what it had, so the child must forget each [`Memory`] and not
    /// drop it.
    pub fn leave_parent(&mut self) {
        (self.slot, self.overheads) = Default::default();
    }

    /// Call it before the driver is asked.
    pub fn take(&mut self, card: Uuid, bytes: u64, locks: &mut impl SlotLocks) -> Result<Memory, Refused> {
        let memory = self.position(card).and_then(|card| {
            let overhead = match (self.overheads[card].upgrade(), self.limits.overhead) {
                (None, bytes @ 1..) => Some(Arc::new(self.charge(card, bytes, locks)?)),
                (charged, _) => charged,
            };
            self.overheads[card] = overhead.as_ref().map(Arc::downgrade).unwrap_or_default();
            Some(Memory { charge: Arc::new(self.charge(card, bytes, locks)?), _overhead: overhead })
        });
        memory.ok_or_else(|| self.refuse(bytes))
    }

    /// Changes a new charge to the size that the driver gave, which it may have rounded up.
    pub fn settle(
        &mut self,
        memory: &mut Memory,
        bytes: u64,
        locks: &mut impl SlotLocks,
    ) -> Result<(), Refused> {
        let Some(charge) = Arc::get_mut(&mut memory.charge) else { return Ok(()) };
        if let Some(less) = charge.bytes.checked_sub(bytes) {
            charge.cell.fetch_sub(less, SeqCst);
        } else {
            let more = self.charge(charge.card, bytes - charge.bytes, locks);
            more.ok_or_else(|| self.refuse(bytes))?.bytes = 0;
        }
        charge.bytes = bytes;
        Ok(())
    }

    /// `None` for a card that is not the container's.
    pub fn view(&self, card: Uuid, locks: &mut impl SlotLocks) -> Option<View> {
        let card = self.position(card)?;
        self.usage.reap(card, self.slot, locks);
        let CardLimit { container, pod, .. } = self.limits.cards[card];
        let total = container.min(pod);
        Some(View { total, free: self.room(card).unwrap_or(0).min(total) })
    }

    pub fn only_card(&self) -> Option<Uuid> {
        if let [only] = self.limits.cards[..] { Some(only.uuid) } else { None }
    }

    fn position(&self, card: Uuid) -> Option<usize> {
        self.limits.cards.iter().position(|limit| limit.uuid == card)
    }

    /// `None` while a limit is passed.
    fn room(&self, card: usize) -> Option<u64> {
        let (limit, [container, pod]) =
            (self.limits.cards[card], self.usage.held(self.limits.container, card));
        let left = |limit: u64, held| limit.saturating_add(self.limits.allowance).checked_sub(held);
        Some(left(limit.container, container)?.min(left(limit.pod, pod)?))
    }

    /// Processes that race for the last bytes all step back and look again. Each looks with nothing added, so the last to
    /// step back sees none of the others, and wins.
    fn charge(&mut self, card: usize, bytes: u64, locks: &mut impl SlotLocks) -> Option<Charge> {
        let slot = self.slot.or_else(|| self.usage.claim(self.limits.container, locks))?;
        self.slot = Some(slot);
        loop {
            if self.room(card) < Some(bytes) {
                self.usage.reap(card, self.slot, locks);
                self.room(card).filter(|room| *room >= bytes)?;
            }
            let cell = self.usage.cell(slot, card);
            cell.fetch_add(bytes, SeqCst);
            let charge = Charge { card, cell, bytes };
            if self.room(card).is_some() {
                return Some(charge);
            }
        }
    }

    fn refuse(&self, bytes: u64) -> Refused {
        self.usage.note_refusal(self.limits.container, bytes);
        Refused
    }
}
