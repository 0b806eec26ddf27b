//! Preloaded, it appends each request to NVIDIA's driver to the file that `IOCTL_TRACE` names.
//!
//! A line has the PID, the descriptor, the request and the result. Then come, in hex, the struct before and after the
//! call, and the start of the struct that an allocation or a control points to.

#![expect(unsafe_code, reason = "it stands in for a function of the C library")]

use std::ffi::{c_int, c_ulong, c_void};
use std::fs::{File, OpenOptions};
use std::io::Write;
use std::sync::LazyLock;

type Ioctl = unsafe extern "C" fn(c_int, c_ulong, ...) -> c_int;

const LONGEST: usize = 192;
/// The unified memory driver's requests that map and free. Each struct starts with an address and one more word.
const UNIFIED: [u32; 6] = [33, 34, 66, 72, 73, 74];

// SAFETY: the next definition of `ioctl` has its type.
static NEXT: LazyLock<Ioctl> =
    LazyLock::new(|| unsafe { std::mem::transmute(libc::dlsym(libc::RTLD_NEXT, c"ioctl".as_ptr())) });
static TRACE: LazyLock<Option<File>> = LazyLock::new(|| {
    OpenOptions::new().create(true).append(true).open(std::env::var_os("IOCTL_TRACE")?).ok()
});

unsafe fn hex(start: *const c_void, length: usize) -> String {
    if start.is_null() || length == 0 {
        return "-".into();
    }
    unsafe { std::slice::from_raw_parts(start.cast::<u8>(), length.min(LONGEST)) }
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ioctl(descriptor: c_int, request: c_ulong, params: *mut c_void) -> c_int {
    let number = request as u32;
    let length = match number >> 8 & 0xff {
        0x46 => (number >> 16 & 0x3fff) as usize,
        _ if UNIFIED.contains(&number) => 16,
        // SAFETY: it is the caller's own call.
        _ => return unsafe { NEXT(descriptor, request, params) },
    };
    // SAFETY: the request gives the struct's size, and the struct that of the one it points to.
    unsafe {
        let (before, result) = (hex(params, length), NEXT(descriptor, request, params));
        let (errno, word) = (*libc::__errno_location(), |at: usize| *params.cast::<u32>().add(at) as usize);
        let inner = match number & 0xffff {
            0x462a => word(6),
            0x462b if word(3) == 0x40 => 72,
            0x462b if word(3) == 0x80 => 4,
            _ => 0,
        };
        let inner = if inner == 0 { "-".into() } else { hex(*params.cast::<*const c_void>().add(2), inner) };
        let line = format!(
            "{} {descriptor} {number:x} {result} {before} {} {inner}\n",
            std::process::id(),
            hex(params, length)
        );
        TRACE.as_ref().map(|mut trace| trace.write_all(line.as_bytes()));
        *libc::__errno_location() = errno;
        result
    }
}
