//! The memory that the card really has free. A grant cannot know what a process outside any share has just taken.

use core::{
    ffi::{CStr, c_char, c_uint, c_void},
    fmt::Write,
    ptr,
    sync::atomic::{AtomicI64, Ordering::Relaxed},
};

use arrayvec::ArrayString;
use vramshare_cap::Uuid;

use crate::{
    driver::{Handle, SUCCESS},
    loader::{self, Lazy},
    system,
};

static INIT: Lazy<unsafe extern "C" fn() -> c_uint> = Lazy::new(c"nvmlInit_v2");
static FIND: Lazy<unsafe extern "C" fn(*const c_char, *mut Handle) -> c_uint> =
    Lazy::new(c"nvmlDeviceGetHandleByUUID");
/// It fills in the total, the free and the used bytes.
static MEMORY: Lazy<unsafe extern "C" fn(Handle, *mut [u64; 3]) -> c_uint> =
    Lazy::new(c"nvmlDeviceGetMemoryInfo");

/// The thread that is asking, or 0.
static READER: AtomicI64 = AtomicI64::new(0);

/// Whether this thread is to be told the card's size, and not the share's.
pub fn sees_whole_card() -> bool {
    let reader = READER.load(Relaxed);
    reader != 0 && reader == system::thread_id()
}

fn in_nvml(name: &CStr) -> Option<*mut c_void> {
    loader::symbol(loader::open(c"libnvidia-ml.so.1", 0)?, name)
}

/// NVML stays started, so only the first call is slow.
pub fn free_bytes(card: Uuid) -> Option<u64> {
    let (init, find, memory) = (INIT.get_or(in_nvml)?, FIND.get_or(in_nvml)?, MEMORY.get_or(in_nvml)?);
    let (mut name, mut device, mut sizes) = (ArrayString::<48>::new(), ptr::null_mut(), [0; 3]);
    write!(name, "{card}\0").ok()?;
    READER.store(system::thread_id(), Relaxed);
    // SAFETY: these are as nvml.h declares them.
    let is_read = unsafe {
        init() == SUCCESS
            && find(name.as_ptr().cast(), &mut device) == SUCCESS
            && memory(device, &mut sizes) == SUCCESS
    };
    READER.store(0, Relaxed);
    is_read.then_some(sizes[1])
}
