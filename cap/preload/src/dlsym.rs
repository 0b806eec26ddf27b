//! Handing out our CUDA functions to programs that look the driver's up by name. The driver always answers first, and
//! only an address that is one of its hooked functions is replaced.

use core::{
    arch::naked_asm,
    ffi::{CStr, c_char, c_void},
    ptr,
};

use vramshare_cap::sleep::Obstacle;

use crate::{
    cuda, linked,
    loader::{DLSYM, Dlsym},
    suspension,
};

/// `RTLD_NEXT` and `RTLD_DEFAULT` depend on who calls, so this jumps to the function that [`choose`] gives, and leaves
/// the return address as it is.
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    #[cfg(target_arch = "x86_64")]
    naked_asm!(
        "push rdi; push rsi; push rax",
        "call {choose}",
        "pop rsi; pop rsi; pop rdi",
        "jmp rax",
        choose = sym choose,
    );
    #[cfg(target_arch = "aarch64")]
    naked_asm!(
        "stp x29, x30, [sp, #-32]!; stp x0, x1, [sp, #16]",
        "bl {choose}",
        "mov x16, x0; ldp x0, x1, [sp, #16]; ldp x29, x30, [sp], #32",
        "br x16",
        choose = sym choose,
    );
}

/// Only a search in one library can be made on the caller's behalf. Any other gives the driver's `cuGetProcAddress`, which
/// hands out functions with no stubs.
unsafe extern "C" fn choose(handle: *mut c_void, name: *const c_char) -> Dlsym {
    let is_in_a_library = handle != libc::RTLD_NEXT && handle != libc::RTLD_DEFAULT;
    linked::redirect();
    // SAFETY: the caller passes a C string.
    let name = if name.is_null() { c"" } else { unsafe { CStr::from_ptr(name) } };
    suspension::install(name);
    let is_hooked = is_in_a_library && cuda::hook(name).is_some();
    if !is_in_a_library && name.to_bytes().starts_with(b"cuGetProcAddress") {
        suspension::forbid(Obstacle::Unwatched);
    }
    DLSYM.next().filter(|_| !is_hooked).unwrap_or(find_and_replace)
}

unsafe extern "C" fn find_and_replace(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    // The driver is searched first, so that `dlerror` tells of the caller's own search.
    let replace = cuda::replacements();
    // SAFETY: these are the caller's own arguments.
    DLSYM.next().map_or(ptr::null_mut(), |dlsym| replace(unsafe { dlsym(handle, name) }))
}
