//! Taking a card's memory, and telling the other processes.

use std::sync::{Arc, Weak};
use std::time::SystemTime;

use super::{Kernel, Outcome};
use crate::abi::status;
use crate::holdings::{self, EMPTY, Record, Table};
use crate::{Card, Driver};

const PAGE: u64 = 64 << 10;
const HUGE_PAGE: u64 = 2 << 20;

/// It is held for as long as anything refers to it.
pub struct Block {
    minor: usize,
    bytes: u64,
}

pub struct Holder {
    pub table: Table,
    position: Option<usize>,
    blocks: Vec<Weak<Block>>,
    published: Record,
}

impl Holder {
    pub fn new(table: Table) -> Self {
        Self { table, position: None, blocks: Vec::new(), published: EMPTY }
    }

    pub fn leave_parent(&mut self) {
        (self.position, self.blocks, self.published) = (None, Vec::new(), EMPTY);
    }

    pub fn publish(&mut self, driver: &Driver) {
        self.blocks.retain(|block| block.strong_count() > 0);
        let record = record(self.blocks.iter().filter_map(Weak::upgrade), driver);
        if let Some(position) = self.position.filter(|_| record != self.published) {
            self.table.write(position, &record);
            self.published = record;
        }
    }
}

fn record(blocks: impl Iterator<Item = Arc<Block>>, driver: &Driver) -> Record {
    let mut record = EMPTY;
    blocks.for_each(|block| record[block.minor] += block.bytes);
    record.map(|bytes| if bytes == 0 { 0 } else { bytes + (driver.overhead_mib << 20) })
}

impl Kernel {
    pub(super) fn free_bytes(&self, card: &Card) -> u64 {
        let live = self.holder.table.read().into_iter().map(|(_, record)| record[card.minor as usize]);
        let live = live.filter(|bytes| *bytes > 0).map(|bytes| bytes + (self.driver.uncharged_mib << 20));
        let used: u64 = live.chain(card.processes.iter().map(|process| process.bytes)).sum();
        (card.mib.saturating_sub(card.reserved_mib) << 20).saturating_sub(used)
    }

    /// Rounds `size` up to whole pages.
    pub(super) fn take(&mut self, card: &Card, size: &mut u64) -> Outcome<Arc<Block>> {
        let page = if *size < HUGE_PAGE { PAGE } else { HUGE_PAGE };
        let bytes =
            size.checked_next_multiple_of(page).filter(|bytes| *bytes > 0).ok_or(status::INVALID_ARGUMENT)?;
        let position =
            self.holder.position.unwrap_or_else(|| self.holder.table.alone(|| self.holder.table.claim()));
        self.holder.position = Some(position);

        let (minor, mut after) = (card.minor as usize, self.holder.published);
        let more = bytes.saturating_add(if after[minor] == 0 { self.driver.overhead_mib << 20 } else { 0 });
        self.holder.table.alone(|| {
            let free = self.free_bytes(card);
            let uncharged = if after[minor] == 0 { self.driver.uncharged_mib << 20 } else { 0 };
            if more.saturating_add(uncharged) > free {
                let second = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
                let line = format!("{} {second}: {more} bytes, with {free} free", card.uuid);
                holdings::note_exhaustion(&self.folder, &line);
                return Err(status::NO_MEMORY);
            }
            after[minor] += more;
            self.holder.table.write(position, &after);
            Ok(())
        })?;
        let block = Arc::new(Block { minor, bytes });
        self.holder.blocks.push(Arc::downgrade(&block));
        (self.holder.published, *size) = (after, bytes);
        Ok(block)
    }
}
