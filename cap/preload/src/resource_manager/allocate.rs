//! The requests that take a card's memory.

use core::ffi::c_int;

use vramshare_cap::{Handle, Refused};

use super::ask;
use crate::{Call, params::Params, process};

/// `NV_ERR_NO_MEMORY`, which CUDA reports as its ordinary out-of-memory error.
const NO_MEMORY: u32 = 0x51;
const FLAG_VIRTUAL: u32 = 0x8_0000;
/// Both bits are clear for the card's own memory.
const ATTRIBUTE_LOCATION: u32 = 3 << 25;

pub struct Allocation {
    pub params: Params,
    /// The offsets of the new handle and of the status.
    pub handle: usize,
    pub status: usize,
    /// The driver overwrites it with what it gave.
    pub size: Params,
    /// Whether the size is given as the last byte's offset.
    pub is_limit: bool,
}

impl Allocation {
    /// `None` for addresses alone, and for the host's memory.
    pub fn on_heap(params: Params, attributes: usize, size: usize) -> Option<Self> {
        let is_on_card = params.get::<u32>(52) & FLAG_VIRTUAL == 0
            && params.get::<u32>(attributes) & ATTRIBUTE_LOCATION == 0;
        is_on_card.then(|| Self { params, handle: 44, status: 20, size: params.at(size), is_limit: false })
    }

    /// `None` if its card is not known.
    pub fn make(self, call: Call) -> Option<c_int> {
        let parent = Handle { client: self.params.get(0), object: self.params.get(4) };
        let taken =
            process::with(|process| Some(process.take(process.card_to_charge(parent)?, self.bytes())))??;
        let Ok(mut memory) = taken else { return self.refuse() };

        let result = call.forward();
        let is_given = result == 0 && self.params.get::<u32>(self.status) == 0;
        let handle = Handle { object: self.params.get(self.handle), ..parent };
        let (bytes, parent) = (self.bytes(), parent.object);
        let settled = process::with(move |process| {
            if is_given {
                process.settle(&mut memory, bytes)?;
                process.objects.add(handle, parent, Some(memory));
            }
            Ok(())
        });
        if settled == Some(Err(Refused)) {
            ask::free(call.descriptor, handle, parent);
            return self.refuse();
        }
        Some(result)
    }

    fn bytes(&self) -> u64 {
        self.size.get::<u64>(0).saturating_add(self.is_limit.into())
    }

    fn refuse(&self) -> Option<c_int> {
        self.params.set(self.status, NO_MEMORY);
        Some(0)
    }
}
