//! The requests on `/dev/nvidia-uvm` that map a card's memory.

use std::ops::Range;
use std::sync::Arc;

use super::memory::Block;
use super::requests::code;
use super::{Kernel, Outcome, cast};
use crate::abi::*;

#[derive(Clone)]
pub struct Mapping {
    card: [u8; 16],
    range: Range<u64>,
    _block: Arc<Block>,
}

impl Kernel {
    pub(super) unsafe fn unified(&mut self, request: u32, params: usize) -> bool {
        // SAFETY: the request and the release say which struct it is.
        unsafe {
            match request {
                uvm::CREATE_RANGE => {
                    let it: &mut UvmRange = cast(params);
                    self.ranges.insert(it.base, it.length);
                    it.status = 0;
                }
                uvm::FREE if self.release() < 590 => {
                    let it: &mut UvmRange = cast(params);
                    it.status = self.free_range(it.base);
                }
                uvm::FREE => {
                    let it: &mut UvmFree = cast(params);
                    it.status = self.free_range(it.base);
                }
                uvm::UNMAP => {
                    let it: &mut UvmUnmap = cast(params);
                    self.unmap(Some(it.card), it.base..it.base + it.length);
                    it.status = 0;
                }
                uvm::MAP if self.release() < 550 => {
                    let it: &mut UvmMap<32> = cast(params);
                    it.status = code(self.map(it));
                }
                uvm::MAP => {
                    let it: &mut UvmMap<256> = cast(params);
                    it.status = code(self.map(it));
                }
                _ => {}
            }
        }
        true
    }

    /// Ranges of other kinds, which hold no card memory, are freed by this request too.
    fn free_range(&mut self, base: u64) -> u32 {
        if let Some(length) = self.ranges.remove(&base) {
            self.unmap(None, base..base + length);
        }
        0
    }

    fn map<const N: usize>(&mut self, it: &UvmMap<N>) -> Outcome {
        let block = self.objects.get(&(it.client, it.object)).ok_or(status::NOT_FOUND)?.block.clone();
        for card in &it.cards[..it.count as usize] {
            let range = it.base..it.base + it.length;
            self.unmap(Some(card.uuid), range.clone());
            self.mappings.extend(block.clone().map(|_block| Mapping { card: card.uuid, range, _block }));
        }
        Ok(())
    }

    fn unmap(&mut self, card: Option<[u8; 16]>, gone: Range<u64>) {
        let is_touched = |it: &mut Mapping| {
            card.is_none_or(|card| card == it.card) && it.range.start < gone.end && gone.start < it.range.end
        };
        for touched in self.mappings.extract_if(.., is_touched).collect::<Vec<_>>() {
            let left = [touched.range.start..gone.start, gone.end..touched.range.end];
            let left = left.into_iter().filter(|range| !range.is_empty());
            self.mappings.extend(left.map(|range| Mapping { range, ..touched.clone() }));
        }
    }
}
