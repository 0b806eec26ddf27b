//! The driver's side of each request, for the calling process.

mod controls;
mod memory;
mod requests;
mod unified;

use std::cell::UnsafeCell;
use std::collections::BTreeMap;
use std::ffi::{c_int, c_ulong, c_void};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once};

use self::memory::{Block, Holder};
use self::unified::Mapping;
use crate::abi::{status, uvm};
use crate::holdings::{Record, TABLE, Table};
use crate::{Card, Driver, Process};

/// `Err` has the driver's status.
pub type Outcome<T = ()> = Result<T, u32>;

#[derive(Clone)]
struct Object {
    parent: u32,
    /// The descriptor that it was made on.
    descriptor: c_int,
    card: Option<Card>,
    block: Option<Arc<Block>>,
}

pub struct Kernel {
    folder: PathBuf,
    /// As it was when the latest client was made, with the cards that this process can see.
    pub driver: Driver,
    holder: Holder,
    /// By client and handle.
    objects: BTreeMap<(u32, u32), Object>,
    /// By descriptor and position.
    exports: BTreeMap<(c_int, u16), Object>,
    /// Lengths by base.
    ranges: BTreeMap<u64, u64>,
    mappings: Vec<Mapping>,
    last_handle: u32,
}

/// A lock that a fork can take and give back.
struct Shared(AtomicBool, UnsafeCell<Option<Kernel>>);

// SAFETY: the cell is reached only under the lock.
unsafe impl Sync for Shared {}

static SHARED: Shared = Shared(AtomicBool::new(false), UnsafeCell::new(None));

extern "C" fn lock() {
    while SHARED.0.swap(true, Ordering::Acquire) {
        std::thread::yield_now();
    }
}

extern "C" fn unlock() {
    SHARED.0.store(false, Ordering::Release);
}

/// Unlike a real one, a forked child keeps none of its parent's memory alive.
extern "C" fn start_child() {
    // SAFETY: the fork took the lock.
    if let Some(kernel) = unsafe { &mut *SHARED.1.get() } {
        kernel.holder.leave_parent();
    }
    unlock();
}

/// Like a system call, it runs with no signal handler in between.
fn locked<T>(work: impl FnOnce(&mut Option<Kernel>) -> T) -> T {
    // SAFETY: the sets are plain data, and the cell is reached under the lock.
    unsafe {
        let (mut all, mut before) = std::mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_BLOCK, &all, &mut before);
        lock();
        let result = work(&mut *SHARED.1.get());
        unlock();
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        result
    }
}

/// Loads the driver that is described in `folder`, unless one is loaded.
pub fn load(folder: &Path) -> std::io::Result<()> {
    static FORKS: Once = Once::new();
    // SAFETY: the handlers only take and give back the lock.
    FORKS.call_once(|| _ = unsafe { libc::pthread_atfork(Some(lock), Some(unlock), Some(start_child)) });
    locked(|kernel| {
        if kernel.is_none() {
            let (objects, exports, ranges, mappings) = Default::default();
            let (driver, holder) =
                (Driver::load(folder)?.visible(), Holder::new(Table::open(folder, TABLE)?));
            let folder = folder.into();
            *kernel =
                Some(Kernel { folder, driver, holder, objects, exports, ranges, mappings, last_handle: 0 });
        }
        Ok(())
    })
}

/// `None` while no driver is loaded.
pub fn with<T>(work: impl FnOnce(&mut Kernel) -> T) -> Option<T> {
    locked(|kernel| {
        let kernel = kernel.as_mut()?;
        let result = work(kernel);
        kernel.holder.publish(&kernel.driver);
        Some(result)
    })
}

/// By PID, for the machine in `folder`.
pub(crate) fn holdings(folder: &Path) -> Vec<(u32, Record)> {
    locked(|kernel| match kernel {
        Some(kernel) if kernel.folder == folder => kernel.holder.table.read(),
        _ => Table::open(folder, TABLE).map(|table| table.read()).unwrap_or_default(),
    })
}

pub fn is_request(request: c_ulong) -> bool {
    request >> 8 & 0xff == c_ulong::from(b'F') || uvm::ALL.contains(&(request as u32))
}

/// # Safety
/// `params` is the struct that the request names.
pub(crate) unsafe fn cast<'a, T>(params: usize) -> &'a mut T {
    unsafe { &mut *std::ptr::with_exposed_provenance_mut(params) }
}

impl Kernel {
    /// False for a request that it does not know.
    ///
    /// # Safety
    /// As for `ioctl`.
    pub unsafe fn ioctl(&mut self, descriptor: c_int, request: c_ulong, params: *mut c_void) -> bool {
        let (request, params) = (request as u32, params.expose_provenance());
        // SAFETY: the caller passes the request's struct.
        unsafe {
            match uvm::ALL.contains(&request) {
                true => self.unified(request, params),
                false => self.escape(descriptor, request & 0xff, (request >> 16 & 0x3fff) as usize, params),
            }
        }
    }

    /// The last descriptor of an open file is closed.
    pub fn close(&mut self, descriptor: c_int) {
        self.objects.retain(|_, object| object.descriptor != descriptor);
        self.exports.retain(|(own, _), _| *own != descriptor);
    }

    /// The card of a device, a subdevice or memory.
    pub fn card(&self, client: u32, handle: u32) -> Outcome<&Card> {
        self.objects.get(&(client, handle)).and_then(|object| object.card.as_ref()).ok_or(status::NOT_FOUND)
    }

    /// The driver's first number, such as 570.
    pub fn release(&self) -> u32 {
        self.driver.release()
    }
}

impl Driver {
    /// As [`Self::load`], with the cards that this process can see, and what live processes hold of them.
    pub fn load_with_cuda(folder: &Path) -> std::io::Result<Self> {
        let mut driver = Self::load(folder)?.visible();
        for (pid, record) in holdings(folder) {
            let pid = pid + driver.pid_offset;
            for card in &mut driver.cards {
                let bytes = record.get(card.minor as usize).filter(|bytes| **bytes > 0);
                card.processes.extend(bytes.map(|bytes| Process { bytes: *bytes, ..Process::new(pid, 0) }));
            }
        }
        Ok(driver)
    }
}
