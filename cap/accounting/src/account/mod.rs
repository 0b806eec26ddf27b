//! One process's dealings with its pod's table.

mod suspended;

use alloc::sync::{Arc, Weak};
use core::sync::atomic::{AtomicU64, Ordering::SeqCst};

use self::suspended::Kept;
use crate::{CardLimit, Grant, Limits, Need, Sleep, SlotLocks, Usage, Uuid, grant::CardGrant, usage::CARDS};

pub struct Account {
    limits: Limits,
    usage: Usage,
    /// Without one, the limits hold for the container's life.
    grant: Option<Grant<'static>>,
    /// Taken with the first allocation, since most processes make none.
    slot: Option<usize>,
    /// By card: the overhead, while the process holds anything there.
    overheads: [Weak<Charge>; CARDS],
    sleep: Option<Sleep<'static>>,
    /// Set from before a checkpoint until after the restore.
    kept: Option<Kept>,
}

/// The allocation would pass what the pod may hold.
pub struct Refused {
    /// Set if a loan would help. The refusal is then not yet counted.
    pub need: Option<Need>,
}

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

/// Which word of the grant bounds the pod.
type Bound = fn(CardGrant<'static>) -> u64;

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
    pub fn new(limits: Limits, usage: Usage, grant: Option<Grant<'static>>) -> Self {
        Self { limits, usage, grant, slot: None, overheads: Default::default(), sleep: None, kept: None }
    }

    /// For a forked child. Its parent goes on paying for what it had, so the child must forget each [`Memory`] and not
    /// drop it.
    pub fn leave_parent(&mut self) {
        (self.slot, self.overheads, self.kept) = Default::default();
    }

    /// Call it before the driver is asked.
    pub fn take(&mut self, card: Uuid, bytes: u64, locks: &mut impl SlotLocks) -> Result<Memory, Refused> {
        let card = self.position(card).ok_or_else(|| self.refuse(bytes, None))?;
        let mut overhead = self.overheads[card].upgrade();
        let unpaid = if overhead.is_none() { self.limits.overhead } else { 0 };
        let both = bytes.saturating_add(unpaid);
        let mut charge =
            self.charge(card, both, locks).ok_or_else(|| self.refuse(bytes, Some((card, both))))?;
        if unpaid > 0 {
            charge.bytes = bytes;
            let paid = overhead.insert(Arc::new(Charge { card, cell: charge.cell, bytes: unpaid }));
            self.overheads[card] = Arc::downgrade(paid);
        }
        Ok(Memory { charge: Arc::new(charge), _overhead: overhead })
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
            let (card, more) = (charge.card, bytes - charge.bytes);
            self.charge(card, more, locks).ok_or_else(|| self.refuse(bytes, Some((card, more))))?.bytes = 0;
        }
        charge.bytes = bytes;
        Ok(())
    }

    /// `None` for a card that is not the container's.
    pub fn view(&self, card: Uuid, locks: &mut impl SlotLocks) -> Option<View> {
        let card = self.position(card)?;
        self.usage.reap(card, self.slot, locks);
        let [container, pod] = self.bounds(card, CardGrant::limit);
        let available = |grant: CardGrant<'static>| grant.available().max(grant.ceiling()).min(grant.limit());
        let (total, free) = (container.min(pod), self.room(card, self.held(card), available));
        Some(View { total, free: free.unwrap_or(0).saturating_add(self.prepaid()).min(total) })
    }

    pub fn only_card(&self) -> Option<Uuid> {
        if let [only] = self.limits.cards[..] { Some(only.uuid) } else { None }
    }

    fn position(&self, card: Uuid) -> Option<usize> {
        self.limits.cards.iter().position(|limit| limit.uuid == card)
    }

    /// The container's bound and the pod's. The containers of a pod that may borrow, or has been resized, hold its share in
    /// common.
    fn bounds(&self, card: usize, of_pod: Bound) -> [u64; 2] {
        let CardLimit { container, pod, .. } = self.limits.cards[card];
        match self.grant.map(|grant| grant.card(card)) {
            Some(grant) => [if grant.limit() == pod { container } else { u64::MAX }, of_pod(grant)],
            None => [container, pod],
        }
    }

    fn held(&self, card: usize) -> [u64; 2] {
        self.usage.held(self.limits.container, card)
    }

    /// `None` while a bound is passed.
    fn room(&self, card: usize, held: [u64; 2], of_pod: Bound) -> Option<u64> {
        let bounds = self.bounds(card, of_pod);
        let left = |at: usize| bounds[at].saturating_add(self.limits.allowance).checked_sub(held[at]);
        Some(left(0)?.min(left(1)?))
    }

    /// Processes that race for the last bytes all step back and look again. Each looks with nothing added, so the last to
    /// step back sees none of the others, and wins.
    fn charge(&mut self, card: usize, bytes: u64, locks: &mut impl SlotLocks) -> Option<Charge> {
        let clear = |slot: &usize| self.sleep.iter().for_each(|sleep| sleep.row(*slot).clear());
        let slot = self.slot.or_else(|| self.usage.claim(self.limits.container, locks).inspect(clear))?;
        self.slot = Some(slot);
        if let Some(charge) = self.charge_move(bytes) {
            return Some(charge);
        }
        loop {
            if self.room(card, self.held(card), CardGrant::ceiling) < Some(bytes) {
                self.usage.reap(card, self.slot, locks);
                self.room(card, self.held(card), CardGrant::ceiling).filter(|room| *room >= bytes)?;
            }
            let cell = self.usage.cell(slot, card);
            cell.fetch_add(bytes, SeqCst);
            let (charge, held @ [_, of_pod]) = (Charge { card, cell, bytes }, self.held(card));
            if self.room(card, held, CardGrant::ceiling).is_some() {
                self.usage.note_peak(of_pod.saturating_sub(self.limits.allowance));
                return Some(charge);
            }
        }
    }

    /// `lacking` is the card, and the bytes that could not be charged there.
    fn refuse(&self, bytes: u64, lacking: Option<(usize, u64)>) -> Refused {
        let Self { usage, limits: Limits { container, allowance, .. }, .. } = *self;
        let need = self.slot.and(self.grant).zip(lacking).and_then(|(grant, (card, more))| {
            let held @ [_, of_pod] = self.held(card);
            let total = of_pod.saturating_add(more).saturating_sub(allowance);
            (self.room(card, held, CardGrant::limit)? >= more).then_some(Need {
                usage,
                grant,
                container,
                card,
                bytes,
                total,
            })
        });
        if need.is_none() {
            usage.note_refusal(container, bytes);
        }
        Refused { need }
    }
}
