//! The requests on `/dev/nvidia-uvm`. Memory that is mapped there outlives its handles.

mod abi;

use core::ffi::c_int;

use vramshare_cap::{Handle, Uuid};

use self::abi::{CardRequest, MapEnd, MapEntry, MapStart, RangeRequest, ShortFree};
use crate::{
    call::Call,
    descriptors::{self, Role},
    params::Params,
    process,
    version::{self, Version},
};

const INITIALIZE: u32 = 0x3000_0001;
const MAP: u32 = 33;
const FREE: u32 = 34;
const UNMAP: u32 = 66;
const CREATE_RANGE: u32 = 73;
const MAP_SPARSE: u32 = 74;

/// From this version on, a mapping lists up to 256 cards and not 32.
const MORE_CARDS: Version = [550, 40, 53];
/// From this version on, a free has no length.
const SHORT_FREE: Version = [590, 0, 0];

/// These are plain small numbers, so only the descriptor tells them from another driver's.
pub fn is_request(call: Call) -> bool {
    match call.request as u32 {
        INITIALIZE => true,
        MAP | FREE | UNMAP | CREATE_RANGE | MAP_SPARSE => {
            descriptors::role(call.descriptor) == Role::UnifiedMemory
        }
        _ => false,
    }
}

/// `None` if it has not called the driver, and has no need to.
///
/// # Safety
/// The call's argument is the struct that its request names.
pub unsafe fn intercept(call: Call) -> Option<c_int> {
    macro_rules! params {
        () => {
            // SAFETY: each arm names its request's struct, and all of them are plain data.
            unsafe { Params::new(call.argument.cast()) }?
        };
    }
    let descriptor = call.descriptor;
    let free = |base| process::with(|process| process.objects.free_range(descriptor, base));
    match call.request as u32 {
        INITIALIZE => {
            let result = call.forward();
            if result == 0 {
                descriptors::set_role(descriptor, Role::UnifiedMemory);
            }
            Some(result)
        }
        CREATE_RANGE => call.then(params!(), |it: RangeRequest| {
            process::with(|process| process.objects.add_range(descriptor, it.addresses.range()))
        }),
        FREE if version::get()? < SHORT_FREE => {
            call.then(params!(), |it: RangeRequest| free(it.addresses.base))
        }
        FREE => call.then(params!(), |it: ShortFree| free(it.base)),
        UNMAP | MAP_SPARSE => call.then(params!(), |it: CardRequest| {
            process::with(|process| {
                process.objects.map(descriptor, uuid(it.card), it.addresses.range(), None)
            })
        }),
        MAP => {
            let (start, most): (Params<MapStart>, _) =
                (params!(), if version::get()? < MORE_CARDS { 32 } else { 256 });
            // SAFETY: this release's struct has that many entries between its start and its end.
            let (entries, end) = unsafe {
                let first = start.after::<MapEntry>(1);
                (first.array(most), first.after::<MapEnd>(most))
            };
            call.then(end, |end| {
                let (addresses, memory) =
                    (start.read().addresses, Some(Handle { client: end.client, object: end.memory }));
                process::with(|process| {
                    for entry in entries.take(end.count as usize) {
                        process.objects.map(descriptor, uuid(entry.read().card), addresses.range(), memory);
                    }
                })
            })
        }
        _ => None,
    }
}

fn uuid(bytes: [u8; 16]) -> Uuid {
    Uuid(u128::from_be_bytes(bytes))
}
