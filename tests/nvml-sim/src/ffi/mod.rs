//! NVML's C interface, and what all of its calls have in common.
//!
//! The exported functions trust their caller as NVML does: a pointer is null or valid for its stated size.

mod checkpoint;
mod cuda;
mod device;
mod events;
mod launches;
mod memory;
mod slices;
mod system;
mod topology;
mod utilization;

use std::ffi::{CStr, OsStr, c_char, c_uint};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{mem, ptr, thread};

use driver_sim::{client::Client, queue::Queues, trap};
use nvml_wrapper_sys::bindings::{
    nvmlDevice_t, nvmlReturn_enum_NVML_ERROR_DRIVER_NOT_LOADED as DRIVER_NOT_LOADED,
    nvmlReturn_enum_NVML_ERROR_GPU_IS_LOST as GPU_IS_LOST,
    nvmlReturn_enum_NVML_ERROR_INSUFFICIENT_SIZE as INSUFFICIENT_SIZE,
    nvmlReturn_enum_NVML_ERROR_INVALID_ARGUMENT as INVALID_ARGUMENT,
    nvmlReturn_enum_NVML_ERROR_NOT_FOUND as NOT_FOUND,
    nvmlReturn_enum_NVML_ERROR_NOT_SUPPORTED as NOT_SUPPORTED, nvmlReturn_enum_NVML_ERROR_TIMEOUT as TIMEOUT,
    nvmlReturn_enum_NVML_ERROR_UNINITIALIZED as UNINITIALIZED, nvmlReturn_enum_NVML_SUCCESS as SUCCESS,
    nvmlReturn_t,
};

use crate::{Card, Driver, Fault};

type Outcome<T = ()> = Result<T, nvmlReturn_t>;

/// How often a blocked call looks at the state again.
const POLL: Duration = Duration::from_millis(50);

/// Calls of `nvmlInit` that no `nvmlShutdown` has undone.
static USERS: AtomicUsize = AtomicUsize::new(0);

/// A handle is a position in this list of UUIDs, plus one, so it follows its card when indexes shift.
static HANDLES: Mutex<Vec<String>> = Mutex::new(Vec::new());

static FOLDER: LazyLock<Option<PathBuf>> = LazyLock::new(|| {
    // SAFETY: `Dl_info` is plain data, and after a successful call its name is the loader's C string.
    let library = unsafe {
        let mut info: libc::Dl_info = mem::zeroed();
        if libc::dladdr((&raw const USERS).cast(), &mut info) == 0 {
            return None;
        }
        CStr::from_ptr(info.dli_fname)
    };
    // Only the file's own links are followed. Its folder may be under /proc/PID/root, which no other path leads to.
    let linked = |path: &PathBuf| Some(path.parent()?.join(path.read_link().ok()?));
    let library = std::iter::successors(Some(OsStr::from_bytes(library.to_bytes()).into()), linked).last()?;
    Some(driver_sim::folder_of(&library).to_owned())
});

static QUEUES: LazyLock<Option<Queues>> = LazyLock::new(|| Queues::open(FOLDER.as_ref()?).ok());

/// Whether requests reach the simulated kernel driver. It is for the whole process, so NVML alone leaves it out.
fn has_kernel() -> bool {
    FOLDER
        .as_ref()
        .is_some_and(|folder| folder.join("libcuda.so.1").exists() && trap::install(folder).is_ok())
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn handle_of(card: &Card) -> nvmlDevice_t {
    let mut handles = lock(&HANDLES);
    let position = handles.iter().position(|uuid| *uuid == card.uuid).unwrap_or_else(|| {
        handles.push(card.uuid.clone());
        handles.len() - 1
    });
    ptr::without_provenance_mut(position + 1)
}

fn card_of(driver: &Driver, handle: nvmlDevice_t) -> Outcome<&Card> {
    let handles = lock(&HANDLES);
    let uuid = handles.get(handle.addr().wrapping_sub(1)).ok_or(INVALID_ARGUMENT)?;
    driver.cards.iter().find(|card| card.uuid == *uuid && !card.lost).ok_or(GPU_IS_LOST)
}

/// The current state, once the faults set for `function` let the call through.
fn enter(function: &str, device: Option<nvmlDevice_t>) -> Outcome<Driver> {
    // Loading it keeps the table of holdings open. Closing that would drop this process's lock on it.
    has_kernel();
    loop {
        let driver = FOLDER.as_deref().and_then(|folder| Driver::load_with_cuda(folder).ok());
        let driver = driver.filter(|driver| driver.loaded).ok_or(DRIVER_NOT_LOADED)?;
        let card = device.map(|handle| card_of(&driver, handle)).transpose()?;
        match card.and_then(|card| card.faults.get(function)).or(driver.faults.get(function)) {
            None => return Ok(driver),
            Some(Fault::Unsupported) => return Err(NOT_SUPPORTED),
            Some(Fault::Error(code)) => return Err(*code),
            Some(Fault::Hang) => thread::sleep(POLL),
            // SAFETY: neither call takes a pointer.
            Some(Fault::Crash) => unsafe {
                libc::signal(libc::SIGSEGV, libc::SIG_DFL);
                libc::raise(libc::SIGSEGV);
            },
        }
    }
}

fn initialized() -> Outcome {
    checkpoint::wait_until_running();
    if USERS.load(Ordering::SeqCst) == 0 { Err(UNINITIALIZED) } else { Ok(()) }
}

fn status(call: impl FnOnce() -> Outcome) -> nvmlReturn_t {
    call().err().unwrap_or(SUCCESS)
}

fn with_driver(function: &str, call: impl FnOnce(&Driver) -> Outcome) -> nvmlReturn_t {
    status(|| {
        initialized()?;
        call(&enter(function, None)?)
    })
}

fn with_card(
    function: &str,
    device: nvmlDevice_t,
    call: impl FnOnce(&Driver, &Card) -> Outcome,
) -> nvmlReturn_t {
    status(|| {
        initialized()?;
        let driver = enter(function, Some(device))?;
        call(&driver, card_of(&driver, device)?)
    })
}

/// An output parameter. `Option<&mut T>` has the layout of a nullable C pointer.
type Out<'a, T> = Option<&'a mut mem::MaybeUninit<T>>;

fn put<T>(out: Out<T>, value: T) -> Outcome {
    out.ok_or(INVALID_ARGUMENT)?.write(value);
    Ok(())
}

/// # Safety
/// `buffer` is null or has room for `length` bytes.
unsafe fn put_text(buffer: *mut c_char, length: c_uint, text: &str) -> Outcome {
    if buffer.is_null() {
        return Err(INVALID_ARGUMENT);
    }
    if text.len() >= length as usize {
        return Err(INSUFFICIENT_SIZE);
    }
    // SAFETY: the text and its terminator fit, as checked above.
    unsafe {
        ptr::copy_nonoverlapping(text.as_ptr().cast(), buffer, text.len());
        buffer.add(text.len()).write(0);
    }
    Ok(())
}
