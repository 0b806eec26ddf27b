//! A process's account while it is suspended. Its charge stays as it was, whatever the driver frees and takes again.

use core::sync::atomic::{AtomicU64, Ordering::SeqCst};

use super::{Account, Charge};
use crate::{
    Grant, Sleep, SlotLocks,
    grant::Order,
    sleep::{Field, Phase, Row, Summary},
};

/// The driver takes a little more of the card during a checkpoint or a restore, about 4 MiB. Each process that may be
/// suspended pays for that all the time, so that the room is always there.
const SCRATCH: u64 = 32 << 20;

pub(super) struct Kept {
    cell: &'static AtomicU64,
    charge: u64,
    /// The part of the charge that stands for no allocation.
    padding: u64,
    /// Whether a checkpoint or a restore is under way.
    is_moving: bool,
}

impl Account {
    pub fn with_sleep(mut self, sleep: Option<Sleep<'static>>) -> Self {
        self.sleep = sleep.filter(|_| self.grant.is_some() && self.only_card().is_some());
        self.limits.overhead += self.sleep.map_or(0, |_| SCRATCH);
        self
    }

    /// `None` unless the process has taken memory, in a pod that may be suspended.
    pub fn sleeping_place(&self) -> Option<(Grant<'static>, Sleep<'static>, Row<'static>)> {
        Some((self.grant?, self.sleep?, self.sleep?.row(self.slot?)))
    }

    pub fn summary(&self, locks: &mut impl SlotLocks) -> Summary {
        self.usage.reap(0, self.slot, locks);
        self.sleep.map(|sleep| sleep.summary(self.usage.holders(0))).unwrap_or_default()
    }

    /// Whether each process that is on the card has agreed.
    pub fn all_agree(&self, order: Order) -> bool {
        let mut rows = self.usage.holders(0).filter_map(|(slot, _)| Some(self.sleep?.row(slot)));
        rows.all(|row| row.phase() == Phase::Asleep || row.get(Field::Vote) == u64::from(order.serial))
    }

    /// Call it before the checkpoint.
    pub fn keep_charge(&mut self) {
        let cell = self.slot.map(|slot| self.usage.cell(slot, 0));
        self.kept = cell.map(|cell| Kept { cell, charge: cell.load(SeqCst), padding: 0, is_moving: true });
    }

    /// Call it after anything that may have freed memory.
    pub fn top_up(&mut self) {
        if let Some(kept) = &mut self.kept {
            let freed = kept.charge.saturating_sub(kept.cell.load(SeqCst));
            kept.cell.fetch_add(freed, SeqCst);
            kept.padding += freed;
        }
    }

    /// Call it after the checkpoint. Returns the bytes that have left the card.
    pub fn fall_asleep(&mut self) -> u64 {
        let absent = self.kept.as_mut().map_or(0, |kept| {
            kept.is_moving = false;
            kept.padding
        });
        if let Some((.., row)) = self.sleeping_place() {
            row.set(Field::Absent, absent);
            row.enter(Phase::Asleep);
        }
        absent
    }

    /// Whether the grant has room for this process to wake.
    pub fn may_wake(&self, locks: &mut impl SlotLocks) -> bool {
        self.sleeping_place().is_some_and(|(grant, _, row)| {
            let needed = self.summary(locks).on_card.saturating_add(row.get(Field::Absent));
            needed <= grant.card(0).ceiling_for_waking().saturating_add(self.limits.allowance)
        })
    }

    /// Takes the memory for the restore, as an allocation does: first it is counted, and then the grant is read.
    pub fn begin_restore(&mut self, locks: &mut impl SlotLocks) -> bool {
        let Some((.., row)) = self.sleeping_place() else { return false };
        let absent = row.get(Field::Absent);
        row.set(Field::Absent, 0);
        let has_room = self.may_wake(locks);
        if has_room {
            row.enter(Phase::Restoring)
        } else {
            row.set(Field::Absent, absent)
        }
        self.kept.iter_mut().for_each(|kept| kept.is_moving = has_room);
        has_room
    }

    /// Call it after the restore, or if there was no checkpoint.
    pub fn release_charge(&mut self) {
        self.kept.take().inspect(|kept| _ = kept.cell.fetch_sub(kept.padding, SeqCst));
    }

    /// What the driver may take again without asking.
    pub(super) fn prepaid(&self) -> u64 {
        self.kept.as_ref().filter(|kept| kept.is_moving).map_or(0, |kept| kept.padding)
    }

    /// Neither is ever refused, since a refused restore would lose the process.
    pub(super) fn charge_move(&mut self, bytes: u64) -> Option<Charge> {
        let kept = self.kept.as_mut().filter(|kept| kept.is_moving)?;
        let paid = bytes.min(kept.padding);
        kept.padding -= paid;
        kept.cell.fetch_add(bytes - paid, SeqCst);
        Some(Charge { card: 0, cell: kept.cell, bytes })
    }
}
