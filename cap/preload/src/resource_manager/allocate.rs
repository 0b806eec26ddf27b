//! The requests that take a card's memory.

use core::ffi::{c_int, c_void};

use vramshare_cap::Handle;

use super::{
    abi::{Alloc, AllocMemory, AllocWithRights, Heap, HeapRest, NewObject},
    ask,
};
use crate::{
    call::{Answer, Call},
    params::Params,
    process, suspension,
};

/// `NV_ERR_NO_MEMORY`, which CUDA reports as its ordinary out-of-memory error.
const NO_MEMORY: u32 = 0x51;
pub const CARD_MEMORY: u32 = 0x40;
const FLAG_VIRTUAL: u32 = 0x8_0000;
/// Both bits are clear for the card's own memory.
const ATTRIBUTE_LOCATION: u32 = 3 << 25;

/// A request that makes an object.
pub trait Creation: Answer {
    fn object(&self) -> NewObject;
    fn refuse(&mut self);
}

/// One of those that points to a struct of its class.
pub trait WithParams: Creation {
    fn params(&self) -> *mut c_void;
}

macro_rules! creations {
    ($($type:ty),*) => {$(
        impl Creation for $type {
            fn object(&self) -> NewObject {
                self.new
            }

            fn refuse(&mut self) {
                self.status = NO_MEMORY;
            }
        }
    )*};
}

creations!(Alloc, AllocWithRights, AllocMemory);

impl Creation for Heap {
    fn object(&self) -> NewObject {
        NewObject { client: self.client, parent: self.parent, object: self.object, class: CARD_MEMORY }
    }

    fn refuse(&mut self) {
        self.status = NO_MEMORY;
    }
}

impl WithParams for Alloc {
    fn params(&self) -> *mut c_void {
        self.params
    }
}

impl WithParams for AllocWithRights {
    fn params(&self) -> *mut c_void {
        self.params
    }
}

/// `None` for addresses alone, and for the host's memory.
pub fn from_heap<const BEFORE: usize, const BETWEEN: usize>(
    call: Call,
    params: Params<Heap>,
    rest: Params<HeapRest<BEFORE, BETWEEN>>,
) -> Option<c_int> {
    let is_on_card =
        params.read().flags & FLAG_VIRTUAL == 0 && rest.read().attributes & ATTRIBUTE_LOCATION == 0;
    is_on_card.then(|| charge(call, params, || rest.read().size))?
}

/// `bytes` reads the size, which the driver overwrites with what it gave. `None` if the card is not known.
pub fn charge<T: Creation>(call: Call, params: Params<T>, bytes: impl Fn() -> u64) -> Option<c_int> {
    let refuse = || {
        params.update(T::refuse);
        Some(0)
    };
    let NewObject { client, parent, .. } = params.read().object();
    let taken = process::borrowing(|process| {
        Some(process.take(process.card_to_charge(Handle { client, object: parent })?, bytes()))
    })?;
    let Ok(memory) = taken else { return refuse() };

    suspension::note_memory();

    let (result, answer) = call.ask(params);
    let given = answer.map(|answer| (Handle { client, object: answer.object().object }, bytes()));
    let mut memory = Some(memory);
    let refused = given.filter(|&(handle, bytes)| {
        let settled = process::borrowing(|process| {
            let settled = process.settle(memory.as_mut()?, bytes);
            Some(settled.map(|()| process.objects.add(handle, parent, memory.take())))
        });
        matches!(settled, Some(Err(_)))
    });
    refused.inspect(|(handle, _)| ask::free(call.descriptor, *handle, parent));
    if memory.is_some() {
        process::with(move |_| drop(memory));
    }
    if refused.is_some() { refuse() } else { Some(result) }
}
