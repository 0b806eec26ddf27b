//! Each card's one queue of work, which all of a machine's processes share. Kernels run whole, in the order of their launches.
//!
//! So a launch knows at once when its kernel will end, and a queue is only the time at which it will be empty. No process
//! runs the card, and none holds a lock on it.

use std::fs::OpenOptions;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;
use std::{io, ptr};

use crate::holdings::{EMPTY, QUEUE, Record, Table, WORK, writable};

/// By minor number: when the queue will be empty, and all the work that has ever been put on it.
type Words = [[AtomicU64; 2]; EMPTY.len()];

/// A process opens them once, and never closes them.
pub struct Queues {
    words: &'static Words,
    table: Table,
    /// This process's record, once it has launched.
    own: Mutex<Option<(usize, Record)>>,
}

/// The monotonic clock, in nanoseconds.
pub fn now() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it is a live buffer.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

pub fn wait_until(time: u64) {
    if let Some(left) = time.checked_sub(now()) {
        std::thread::sleep(Duration::from_nanos(left));
    }
}

impl Queues {
    pub fn open(folder: &Path) -> io::Result<Self> {
        let file = OpenOptions::new().read(true).write(true).open(writable(folder).join(QUEUE))?;
        file.set_len(size_of::<Words>() as u64)?;
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the file is long enough, the mapping is never undone, and any bytes are valid atomics.
        let words = unsafe {
            match libc::mmap(
                ptr::null_mut(),
                size_of::<Words>(),
                access,
                libc::MAP_SHARED,
                file.as_raw_fd(),
                0,
            ) {
                libc::MAP_FAILED => return Err(io::Error::last_os_error()),
                address => &*address.cast(),
            }
        };
        Ok(Self { words, table: Table::open(folder, WORK)?, own: Mutex::new(None) })
    }

    /// When all that is on the queue will have ended, or else the present.
    pub fn end(&self, minor: u32) -> u64 {
        self.words[minor as usize][0].load(SeqCst).max(now())
    }

    /// Returns when the work will end.
    pub fn push(&self, minor: u32, nanoseconds: u64) -> u64 {
        let ([empty_at, total], now) = (&self.words[minor as usize], now());
        let (Ok(before) | Err(before)) =
            empty_at.fetch_update(SeqCst, SeqCst, |at| Some(at.max(now) + nanoseconds));
        total.fetch_add(nanoseconds, SeqCst);
        let mut own = self.own.lock().unwrap_or_else(PoisonError::into_inner);
        let (at, record) = own.get_or_insert_with(|| (self.table.claim(), EMPTY));
        record[minor as usize] += nanoseconds;
        self.table.write(*at, record);
        before.max(now) + nanoseconds
    }

    /// For how long the card has ever been busy.
    pub fn busy(&self, minor: u32) -> u64 {
        let [empty_at, total] = self.words[minor as usize].each_ref().map(|word| word.load(SeqCst));
        total.saturating_sub(empty_at.saturating_sub(now()))
    }

    /// By PID, the work that each live process has launched.
    pub fn launched(&self, minor: u32) -> Vec<(u32, u64)> {
        self.table.read().into_iter().map(|(pid, record)| (pid, record[minor as usize])).collect()
    }
}
