//! The limits and the pod's table, which lie beside the library.

use alloc::{ffi::CString, vec};

use vramshare_cap::{Account, Limits, SlotLocks, Usage, file, usage};

use crate::{loader, system::File};

/// `None` where there are no limits.
pub fn open() -> Option<(Account, Locks)> {
    let mut text = vec![0; 4096];
    let limits = File::open(&beside(file::LIMITS)?, libc::O_RDONLY)?.read(&mut text)?;
    let limits = Limits::parse(str::from_utf8(limits).ok()?)?;
    let path = beside(file::USAGE)?;
    // A process that cannot reach the table is still held to the limits, though by itself.
    Some(match map(&path) {
        Some(usage) => (Account::new(limits, usage), Locks(Some(path))),
        None => (Account::new(limits, Usage::private()), Locks(None)),
    })
}

fn beside(name: &str) -> Option<CString> {
    let path = loader::own_path()?.to_bytes();
    let folder = &path[..path.iter().rposition(|byte| *byte == b'/')?];
    CString::new([folder, b"/", name.as_bytes()].concat()).ok()
}

fn map(path: &CString) -> Option<Usage> {
    let file = File::open(path, libc::O_RDWR).filter(|file| file.size() >= Some(usage::BYTES))?;
    let address = file.map(usage::BYTES, libc::PROT_READ | libc::PROT_WRITE)?;
    // SAFETY: the mapping is aligned, long enough and never undone, and any bytes are valid atomics.
    Some(Usage(unsafe { address.cast().as_ref() }))
}

/// The table's path, unless it is private. Byte N's lock stands for slot N.
pub struct Locks(Option<CString>);

impl SlotLocks for Locks {
    /// A mapping holds the lock, and not a descriptor, which the program might close. Like the driver's memory, it lasts
    /// until the process and its forked children have ended or run another program.
    fn own(&mut self, slot: usize) -> bool {
        let Some(path) = &self.0 else { return slot == 0 };
        File::open(path, libc::O_RDWR)
            .is_some_and(|file| file.lock(slot, libc::F_WRLCK) && file.map(1, libc::PROT_NONE).is_some())
    }

    fn if_unowned(&mut self, slot: usize, clear: impl FnOnce()) {
        let file = self.0.as_ref().and_then(|path| File::open(path, libc::O_RDONLY));
        if let Some(file) = file.filter(|file| file.lock(slot, libc::F_RDLCK)) {
            clear();
            // Closing is not enough if another thread has just forked.
            file.lock(slot, libc::F_UNLCK);
        }
    }
}
