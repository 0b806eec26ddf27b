//! CUDA's functions for managed memory. Its pages move to the card with no request that we could see, so it is charged
//! in full when it is allocated.

use core::ffi::{c_int, c_uint, c_void};

use vramshare_cap::{Memory, Refused, sleep::Obstacle};

use crate::driver::{self, Handle, INVALID_VALUE, OUT_OF_MEMORY, SUCCESS, current_card};
use crate::{process, suspension};

const IS_MANAGED: c_int = 8;

// SAFETY, for all that follow: the driver gets the caller's own arguments, and has checked a pointer before we use it.

pub unsafe extern "C" fn cuMemAllocManaged(address: *mut u64, bytes: usize, flags: c_uint) -> c_uint {
    let Ok(memory) = take(bytes) else { return OUT_OF_MEMORY };
    let result = unsafe { driver::cuMemAllocManaged(address, bytes, flags) };
    keep_at((result == SUCCESS).then(|| unsafe { *address }), memory);
    result
}

pub unsafe extern "C" fn cuMemFree_v2(address: u64) -> c_uint {
    give_back(address, || unsafe { driver::cuMemFree_v2(address) })
}

/// Only the address tells whether a pool's memory is managed, so it is charged afterwards. No page has moved by then.
macro_rules! in_stream_order {
    ($allocate:ident, $free:ident) => {
        pub unsafe extern "C" fn $allocate(
            address: *mut u64,
            bytes: usize,
            pool: Handle,
            stream: Handle,
        ) -> c_uint {
            let result = unsafe { driver::$allocate(address, bytes, pool, stream) };
            let given = (result == SUCCESS).then(|| unsafe { *address });
            let Some(given) = given.filter(|given| is_managed(*given) == Ok(true)) else { return result };
            let Ok(memory) = take(bytes) else {
                unsafe { driver::$free(given, stream) };
                return OUT_OF_MEMORY;
            };
            keep_at(Some(given), memory);
            result
        }

        pub unsafe extern "C" fn $free(address: u64, stream: Handle) -> c_uint {
            give_back(address, || unsafe { driver::$free(address, stream) })
        }
    };
}

in_stream_order!(cuMemAllocFromPoolAsync, cuMemFreeAsync);
in_stream_order!(cuMemAllocFromPoolAsync_ptsz, cuMemFreeAsync_ptsz);

/// `None` where there is no cap, or no context.
fn take(bytes: usize) -> Result<Option<Memory>, Refused> {
    suspension::forbid(Obstacle::ManagedMemory);
    let Some(card) = current_card() else { return Ok(None) };
    // A program that is linked to libcuda can free behind our back.
    match process::with(|process| process.take(card, bytes as u64)) {
        Some(Err(Refused { need })) if forget_freed() || need.is_some() => {
            process::borrowing(|process| Some(process.take(card, bytes as u64)))
        }
        taken => taken,
    }
    .transpose()
}

fn give_back(address: u64, free: impl FnOnce() -> c_uint) -> c_uint {
    let memory = process::with(|process| process.objects.remove_managed(address)).flatten();
    let result = free();
    keep_at((result != SUCCESS).then_some(address), memory);
    result
}

/// `Err` has the driver's result.
fn is_managed(address: u64) -> Result<bool, c_uint> {
    let mut answer = 0;
    // SAFETY: the answer is a live buffer, and the driver only looks the address up.
    match unsafe { driver::cuPointerGetAttribute(&mut answer, IS_MANAGED, address) } {
        SUCCESS => Ok(answer != 0),
        error => Err(error),
    }
}

/// With no address it gives the memory back.
fn keep_at(address: Option<u64>, memory: Option<Memory>) {
    if let Some(memory) = memory {
        process::with(move |process| address.map(|address| process.objects.add_managed(address, memory)));
    }
}

/// Asks the driver which managed memory is left. Returns whether any has gone.
fn forget_freed() -> bool {
    let next = |after: &u64| process::with(|process| process.objects.managed_after(*after)).flatten();
    let is_freed = |address: &u64| is_managed(*address) == Err(INVALID_VALUE);
    let forget = |address| process::with(|process| drop(process.objects.remove_managed(address)));
    core::iter::successors(next(&0), next).filter(is_freed).filter_map(forget).count() > 0
}

/// The end of a context frees its managed memory.
macro_rules! ending_a_context {
    ($($name:ident($type:ty)),*) => {$(
        pub unsafe extern "C" fn $name(which: $type) -> c_uint {
            let result = unsafe { driver::$name(which) };
            forget_freed();
            result
        }
    )*};
}

ending_a_context!(
    cuDevicePrimaryCtxReset(c_int),
    cuDevicePrimaryCtxReset_v2(c_int),
    cuDevicePrimaryCtxRelease(c_int),
    cuDevicePrimaryCtxRelease_v2(c_int),
    cuCtxDestroy_v2(*mut c_void)
);
