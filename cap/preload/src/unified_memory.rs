//! The requests on `/dev/nvidia-uvm`, from `uvm_ioctl.h`. Memory that is mapped there outlives its handles.

use core::ffi::c_int;

use vramshare_cap::{Handle, Uuid};

use crate::{
    Call,
    descriptors::{self, Role},
    params::Params,
    process,
    resource_manager::{Version, after, version},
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
/// The size of one card's entry in a mapping.
const ENTRY: usize = 36;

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

pub fn intercept(call: Call, params: Params) -> c_int {
    dispatch(call, params).unwrap_or_else(|| call.forward())
}

fn dispatch(call: Call, params: Params) -> Option<c_int> {
    let descriptor = call.descriptor;
    let range = || params.get(0)..params.get::<u64>(0).saturating_add(params.get(8));
    let card = |offset| Uuid(u128::from_be_bytes(params.get(offset)));
    match call.request as u32 {
        INITIALIZE => {
            let result = call.forward();
            if result == 0 {
                descriptors::set_role(descriptor, Role::UnifiedMemory);
            }
            Some(result)
        }
        CREATE_RANGE => after(call, params.at(16), || {
            process::with(|process| process.objects.add_range(descriptor, range()))
        }),
        FREE => after(call, params.at(if version()? < SHORT_FREE { 16 } else { 8 }), || {
            process::with(|process| process.objects.free_range(descriptor, params.get(0)))
        }),
        UNMAP | MAP_SPARSE => after(call, params.at(32), || {
            process::with(|process| process.objects.map(descriptor, card(16), range(), None))
        }),
        MAP => {
            let most = if version()? < MORE_CARDS { 32 } else { 256 };
            let end = params.at(24 + ENTRY * most);
            after(call, end.at(20), || {
                let memory = Handle { client: end.get(12), object: end.get(16) };
                process::with(|process| {
                    for at in 0..end.get::<usize>(0).min(most) {
                        process.objects.map(descriptor, card(24 + ENTRY * at), range(), Some(memory));
                    }
                })
            })
        }
        _ => None,
    }
}
