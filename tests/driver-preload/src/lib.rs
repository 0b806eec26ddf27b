//! Preloaded, it lets NVIDIA's real libcuda, NVML and `nvidia-smi` run on the simulated driver, which is described in the
//! folder that `DRIVER_SIM` names. No device file is opened or made. They can take and free memory. A kernel ends at once, and computes
//! nothing.

#![expect(unsafe_code, reason = "it stands in for functions of the C library")]

mod channels;
mod hardware;

use std::ffi::{CStr, c_char, c_int, c_ulong, c_void};
use std::mem;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use driver_sim::kernel;

const MAJOR: u32 = 195;
const UVM_MAJOR: u32 = 510;

/// Which descriptors have made requests, or stand for a device file.
static IS_DEVICE: [AtomicBool; 4096] = [const { AtomicBool::new(false) }; _];

fn mark(descriptor: c_int, is_device: bool) -> bool {
    IS_DEVICE.get(descriptor as usize).is_some_and(|mark| mark.swap(is_device, Relaxed))
}

unsafe fn device_number(path: *const c_char) -> Option<libc::dev_t> {
    let name = unsafe { CStr::from_ptr(path) }.to_str().ok()?.strip_prefix("/dev/nvidia")?;
    Some(match name {
        "ctl" => libc::makedev(MAJOR, 255),
        "-uvm" => libc::makedev(UVM_MAJOR, 0),
        "-uvm-tools" => libc::makedev(UVM_MAJOR, 1),
        minor => libc::makedev(MAJOR, minor.parse().ok()?),
    })
}

/// A device file is empty memory, large enough for any offset that is mapped.
#[unsafe(no_mangle)]
unsafe extern "C" fn open64(path: *const c_char, flags: c_int, mode: libc::mode_t) -> c_int {
    unsafe {
        if device_number(path).is_none() {
            return libc::openat(libc::AT_FDCWD, path, flags, mode);
        }
        let descriptor = libc::memfd_create(c"nvidia".as_ptr(), libc::MFD_CLOEXEC);
        libc::ftruncate(descriptor, 1 << 47);
        mark(descriptor, true);
        descriptor
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn open(path: *const c_char, flags: c_int, mode: libc::mode_t) -> c_int {
    unsafe { open64(path, flags, mode) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn close(descriptor: c_int) -> c_int {
    if mark(descriptor, false) {
        kernel::with(|kernel| kernel.close(descriptor));
    }
    unsafe { libc::syscall(libc::SYS_close, descriptor) as c_int }
}

/// NVIDIA's libraries are built against a glibc that has `stat` under this name.
#[unsafe(no_mangle)]
unsafe extern "C" fn __xstat64(_: c_int, path: *const c_char, status: *mut libc::stat) -> c_int {
    unsafe {
        let Some(number) = device_number(path) else { return libc::fstatat(libc::AT_FDCWD, path, status, 0) };
        *status = mem::zeroed();
        ((*status).st_mode, (*status).st_rdev) = (libc::S_IFCHR | 0o666, number);
        0
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __xstat(version: c_int, path: *const c_char, status: *mut libc::stat) -> c_int {
    unsafe { __xstat64(version, path, status) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fopen(path: *const c_char, mode: *const c_char) -> *mut libc::FILE {
    unsafe {
        let text = match CStr::from_ptr(path).to_bytes() {
            b"/proc/modules" => "nvidia 1 0 - Live\nnvidia_uvm 1 0 - Live\n",
            b"/proc/devices" => "Character devices:\n195 nvidia\n510 nvidia-uvm\n",
            _ => return libc::fopen64(path, mode),
        };
        libc::fmemopen(text.as_ptr().cast_mut().cast(), text.len(), c"r".as_ptr())
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ioctl(descriptor: c_int, request: c_ulong, params: *mut c_void) -> c_int {
    static IS_LOADED: AtomicBool = AtomicBool::new(false);
    let is_device = IS_DEVICE.get(descriptor as usize).is_some_and(|mark| mark.load(Relaxed));
    if !is_device && !kernel::is_request(request) {
        return unsafe { libc::syscall(libc::SYS_ioctl, descriptor, request, params) as c_int };
    }
    if !IS_LOADED.load(Relaxed) {
        let loaded = std::env::var_os("DRIVER_SIM").and_then(|folder| kernel::load(folder.as_ref()).ok());
        IS_LOADED.store(loaded.is_some(), Relaxed);
    }
    mark(descriptor, true);
    // What is not simulated succeeds, and changes nothing.
    let answered = kernel::with(|kernel| unsafe {
        if kernel::is_request(request) {
            kernel.ioctl(descriptor, request, params);
            hardware::complete(kernel, request, params);
        }
    });
    answered.map_or(-1, |()| 0)
}
