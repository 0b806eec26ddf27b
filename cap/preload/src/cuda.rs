//! CUDA's functions for managed memory. Its pages move to the card with no request that we could see, so it is charged
//! in full when it is allocated.
//!
//! They are handed out by lookup, and not exported. Some libraries keep the driver's addresses in variables of the same
//! names, which the loader would bind to our code.

#![expect(non_snake_case, reason = "these are CUDA's names")]

use core::ffi::{CStr, c_char, c_int, c_uint, c_void};

use vramshare_cap::{Memory, Refused, Uuid};

use crate::{dlsym::in_libcuda, loader::Lazy, process};

const SUCCESS: c_uint = 0;
const INVALID_VALUE: c_uint = 1;
const OUT_OF_MEMORY: c_uint = 2;
const NOT_INITIALIZED: c_uint = 3;
const IS_MANAGED: c_int = 8;

/// Declares functions of the driver, under their own names.
macro_rules! driver {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        mod driver {
            use super::*;
            $(
                pub mod $name {
                    use super::*;
                    pub const NAME: &CStr = match CStr::from_bytes_with_nul(concat!(stringify!($name), "\0").as_bytes()) {
                        Ok(name) => name,
                        Err(_) => unreachable!(),
                    };
                    static FUNCTION: Lazy<unsafe extern "C" fn($($type),*) -> c_uint> = Lazy::new(NAME);

                    pub fn find() -> Option<unsafe extern "C" fn($($type),*) -> c_uint> {
                        FUNCTION.get_or(in_libcuda)
                    }
                }

                pub unsafe fn $name($($argument: $type),*) -> c_uint {
                    $name::find().map_or(NOT_INITIALIZED, |function| unsafe { function($($argument),*) })
                }
            )*
        }
    };
}

driver! {
    cuCtxGetDevice(device: *mut c_int);
    cuDeviceGetUuid(uuid: *mut [u8; 16], device: c_int);
    cuMemAllocManaged(address: *mut u64, bytes: usize, flags: c_uint);
    cuMemFree_v2(address: u64);
    cuDevicePrimaryCtxReset_v2(device: c_int);
    cuDevicePrimaryCtxReset(device: c_int);
    cuDevicePrimaryCtxRelease_v2(device: c_int);
    cuDevicePrimaryCtxRelease(device: c_int);
    cuCtxDestroy_v2(context: *mut c_void);
    cuPointerGetAttribute(value: *mut u64, attribute: c_int, address: u64);
    cuGetProcAddress(name: *const c_char, function: *mut *mut c_void, version: c_int, flags: u64);
    cuGetProcAddress_v2(name: *const c_char, function: *mut *mut c_void, version: c_int, flags: u64, status: *mut c_void);
}

macro_rules! hooked {
    ($($name:ident),*) => {
        pub fn is_hooked(name: &CStr) -> bool {
            [$(driver::$name::NAME),*].contains(&name)
        }

        /// Turns the address of a hooked function of the driver into that of ours.
        pub fn replacements() -> impl Fn(*mut c_void) -> *mut c_void {
            let pairs = [$((driver::$name::find().map(|it| it as *mut c_void), $name as *mut c_void)),*];
            move |found| pairs.iter().find(|(theirs, _)| *theirs == Some(found)).map_or(found, |(_, ours)| *ours)
        }
    };
}

hooked!(
    cuMemAllocManaged,
    cuMemFree_v2,
    cuDevicePrimaryCtxReset,
    cuDevicePrimaryCtxReset_v2,
    cuDevicePrimaryCtxRelease,
    cuDevicePrimaryCtxRelease_v2,
    cuCtxDestroy_v2,
    cuGetProcAddress,
    cuGetProcAddress_v2
);

fn card_of(device: c_int) -> Option<Uuid> {
    let mut uuid = [0; 16];
    // SAFETY: it is a live buffer of the right size.
    (unsafe { driver::cuDeviceGetUuid(&mut uuid, device) } == SUCCESS)
        .then(|| Uuid(u128::from_be_bytes(uuid)))
}

// SAFETY, for all that follow: the driver gets the caller's own arguments, and has checked a pointer before we use it.

unsafe extern "C" fn cuMemAllocManaged(address: *mut u64, bytes: usize, flags: c_uint) -> c_uint {
    let mut device = 0;
    let card = (unsafe { driver::cuCtxGetDevice(&mut device) } == SUCCESS).then(|| card_of(device)).flatten();
    let take = || card.and_then(|card| process::with(|process| process.take(card, bytes as u64)));
    // A program that is linked to libcuda can free behind our back.
    let taken = match take() {
        Some(Err(Refused)) if forget_freed() => take(),
        taken => taken,
    };
    let Ok(memory) = taken.transpose() else { return OUT_OF_MEMORY };
    let result = unsafe { driver::cuMemAllocManaged(address, bytes, flags) };
    keep_at((result == SUCCESS).then(|| unsafe { *address }), memory);
    result
}

unsafe extern "C" fn cuMemFree_v2(address: u64) -> c_uint {
    let memory = process::with(|process| process.objects.remove_managed(address)).flatten();
    let result = unsafe { driver::cuMemFree_v2(address) };
    keep_at((result != SUCCESS).then_some(address), memory);
    result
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
    let is_freed = |address: &u64| unsafe { driver::cuPointerGetAttribute(&mut 0, IS_MANAGED, *address) } == INVALID_VALUE;
    let forget = |address| process::with(|process| drop(process.objects.remove_managed(address)));
    core::iter::successors(next(&0), next).filter(is_freed).filter_map(forget).count() > 0
}

/// The end of a context frees its managed memory.
macro_rules! ending_a_context {
    ($($name:ident($type:ty)),*) => {$(
        unsafe extern "C" fn $name(which: $type) -> c_uint {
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

unsafe extern "C" fn cuGetProcAddress(
    name: *const c_char,
    function: *mut *mut c_void,
    version: c_int,
    flags: u64,
) -> c_uint {
    unsafe { replace(driver::cuGetProcAddress(name, function, version, flags), function) }
}

unsafe extern "C" fn cuGetProcAddress_v2(
    name: *const c_char,
    function: *mut *mut c_void,
    version: c_int,
    flags: u64,
    status: *mut c_void,
) -> c_uint {
    unsafe { replace(driver::cuGetProcAddress_v2(name, function, version, flags, status), function) }
}

unsafe fn replace(result: c_uint, function: *mut *mut c_void) -> c_uint {
    if let Some(function) = unsafe { function.as_mut() }.filter(|_| result == SUCCESS) {
        *function = replacements()(*function);
    }
    result
}
