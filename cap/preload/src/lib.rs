//! The library that `/etc/ld.so.preload` loads into every process of a container that is held to its share.
//!
//! It hooks `ioctl`, where every CUDA, Vulkan and video allocation reaches the driver, so it needs no list of
//! allocators. Only managed memory passes by, and is caught at CUDA's own functions. So are launches, for the
//! compute share. Each of the two applies only where its file lies beside the library.
//!
//! It must never break a program. So it has no constructor or open descriptor, and no thread unless its pod may be
//! suspended. It needs only glibc 2.17, and passes on what is not the driver's untouched. `cargo preload` builds it.

#![no_std]
#![expect(unsafe_code, reason = "it stands in for functions of the C library")]

extern crate alloc;
// Only the profile `preload` aborts on a panic. Any other build is for checking, and needs std to unwind.
#[cfg(panic = "unwind")]
extern crate std;

mod bell;
mod call;
mod cuda;
mod descriptors;
mod dlsym;
mod driver;
mod files;
mod heap;
mod linked;
mod loader;
mod params;
mod process;
mod resource_manager;
mod suspension;
mod system;
mod turns;
mod unified_memory;
mod version;

use core::ffi::{c_char, c_int, c_ulong, c_void};

use self::{call::Call, descriptors::Role, loader::Lazy};

/// On x86-64 and arm64 Linux a variadic pointer is passed as a named one is.
#[unsafe(no_mangle)]
unsafe extern "C" fn ioctl(descriptor: c_int, request: c_ulong, argument: *mut c_void) -> c_int {
    let call = Call { descriptor, request, argument };
    // SAFETY: the caller passes the struct that its request names. It is read only for the driver's requests.
    let handled = unsafe {
        if resource_manager::is_request(request) {
            resource_manager::intercept(call)
        } else if unified_memory::is_request(call) {
            unified_memory::intercept(call)
        } else {
            None
        }
    };
    handled.unwrap_or_else(|| call.forward())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn close(descriptor: c_int) -> c_int {
    static CLOSE: Lazy<unsafe extern "C" fn(c_int) -> c_int> = Lazy::new(c"close");
    // A child of vfork closes its own descriptors in its parent's memory.
    if descriptors::role(descriptor) != Role::None && process::is_owner() {
        descriptors::set_role(descriptor, Role::None);
        process::with(|process| process.objects.close(descriptor));
    }
    // SAFETY: it is the caller's own call.
    unsafe {
        match CLOSE.next() {
            Some(close) => close(descriptor),
            None => libc::syscall(libc::SYS_close, descriptor) as c_int,
        }
    }
}

/// AddressSanitizer otherwise ends any program in which a preloaded library comes before its own.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}
