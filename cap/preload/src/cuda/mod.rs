//! The functions of CUDA that we stand in for.
//!
//! They are not exported. Some libraries keep the driver's addresses in variables of the same names, which the loader
//! would bind to our code. They are handed out by lookup instead, and [put into](crate::linked) what is linked to libcuda.

#![expect(non_snake_case, reason = "these are CUDA's names")]

mod launches;
mod managed;

use core::ffi::{CStr, c_char, c_int, c_uint, c_void};

use self::{launches::*, managed::*};
use crate::{
    driver::{self, SUCCESS},
    suspension,
};

macro_rules! hooked {
    ($($name:ident),*) => {
        /// Ours, by the name of the driver's.
        pub fn hook(name: &CStr) -> Option<*mut c_void> {
            let mut hooks = [$((driver::$name::NAME, $name as *mut c_void)),*].into_iter();
            hooks.find(|(hooked, _)| *hooked == name).map(|(_, ours)| ours)
        }

        /// Turns the address of a hooked function of the driver into that of ours.
        pub fn replacements() -> impl Fn(*mut c_void) -> *mut c_void {
            let pairs = [$((driver::$name::find().map(|it| it as *mut c_void), $name as *mut c_void)),*];
            move |found| pairs.iter().find(|(theirs, _)| *theirs == Some(found)).map_or(found, |(_, ours)| *ours)
        }
    };
}

hooked!(
    cuGetProcAddress,
    cuGetProcAddress_v2,
    cuMemAllocManaged,
    cuMemAllocFromPoolAsync,
    cuMemAllocFromPoolAsync_ptsz,
    cuMemFree_v2,
    cuMemFreeAsync,
    cuMemFreeAsync_ptsz,
    cuDevicePrimaryCtxReset,
    cuDevicePrimaryCtxReset_v2,
    cuDevicePrimaryCtxRelease,
    cuDevicePrimaryCtxRelease_v2,
    cuCtxDestroy_v2,
    cuLaunchKernel,
    cuLaunchKernel_ptsz,
    cuLaunchKernelEx,
    cuLaunchKernelEx_ptsz,
    cuLaunchCooperativeKernel,
    cuLaunchCooperativeKernel_ptsz,
    cuGraphLaunch,
    cuGraphLaunch_ptsz
);

// SAFETY, for all that follow: the driver gets the caller's own arguments, and has checked a pointer before we use it.

unsafe extern "C" fn cuGetProcAddress(
    name: *const c_char,
    function: *mut *mut c_void,
    version: c_int,
    flags: u64,
) -> c_uint {
    unsafe { replace(driver::cuGetProcAddress(name, function, version, flags), name, function) }
}

unsafe extern "C" fn cuGetProcAddress_v2(
    name: *const c_char,
    function: *mut *mut c_void,
    version: c_int,
    flags: u64,
    status: *mut c_void,
) -> c_uint {
    unsafe { replace(driver::cuGetProcAddress_v2(name, function, version, flags, status), name, function) }
}

unsafe fn replace(result: c_uint, name: *const c_char, function: *mut *mut c_void) -> c_uint {
    if let Some(function) = unsafe { function.as_mut() }.filter(|_| result == SUCCESS) {
        *function = replacements()(suspension::stub(unsafe { CStr::from_ptr(name) }, *function));
    }
    result
}
