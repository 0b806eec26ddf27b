//! The files that lie beside the library, and the memory cap's among them.

use alloc::{boxed::Box, vec};
use core::{
    ffi::{CStr, c_int},
    fmt::{Display, Write},
    sync::atomic::AtomicU64,
};

use arrayvec::ArrayString;
use vramshare_cap::{Account, Grant, Limits, Sleep, SlotLocks, Usage, file, grant, sleep, usage};

use crate::{
    loader,
    system::{File, Mapping},
};

/// It ends with a NUL.
pub struct Path(ArrayString<512>);

impl Path {
    pub fn beside(name: impl Display) -> Option<Self> {
        let ((folder, _), mut path) =
            (loader::own_path()?.to_str().ok()?.rsplit_once('/')?, ArrayString::new());
        write!(path, "{folder}/{name}\0").ok()?;
        Some(Self(path))
    }

    fn as_c_str(&self) -> Option<&CStr> {
        CStr::from_bytes_with_nul(self.0.as_bytes()).ok()
    }

    pub fn open(&self, access: c_int) -> Option<File> {
        File::open(self.as_c_str()?, access)
    }
}

/// Unlike a failure to open it, this does not pass.
pub fn is_missing(name: &str) -> bool {
    Path::beside(name).as_ref().and_then(Path::as_c_str).is_none_or(|path| !File::exists(path))
}

/// `None` where there are no limits.
pub fn open() -> Option<(Account, Locks)> {
    let mut text = vec![0; 4096];
    let limits = Path::beside(file::LIMITS)?.open(libc::O_RDONLY)?.read(&mut text)?;
    let limits = Limits::parse(str::from_utf8(limits).ok()?)?;
    let (path, grant) = (Path::beside(file::USAGE)?, map_grant());
    let sleep = || Some(Sleep(map::<{ sleep::WORDS }>(&Path::beside(file::SLEEP)?)?));
    // A process that cannot reach the table is still held to the limits, though by itself.
    Some(match map::<{ usage::WORDS }>(&path) {
        Some(usage) => {
            (Account::new(limits, Usage(usage), grant).with_sleep(sleep()), Locks(Some(Box::new(path))))
        }
        None => (Account::new(limits, Usage::private(), grant), Locks(None)),
    })
}

fn map<const WORDS: usize>(path: &Path) -> Option<&'static [AtomicU64; WORDS]> {
    let file = path.open(libc::O_RDWR).filter(|file| file.size() >= Some(8 * WORDS))?;
    let address = file.map(8 * WORDS, libc::PROT_READ | libc::PROT_WRITE)?.keep();
    // SAFETY: the mapping is aligned, long enough and never undone, and any bytes are valid atomics.
    Some(unsafe { address.cast().as_ref() })
}

fn map_grant() -> Option<Grant<'static>> {
    let file =
        Path::beside(file::GRANT)?.open(libc::O_RDONLY).filter(|file| file.size() >= Some(grant::BYTES))?;
    let address = file.map(grant::BYTES, libc::PROT_READ)?.keep();
    // SAFETY: as for the table. The library only loads from it, which on x86-64 and arm64 writes nothing.
    Some(Grant(unsafe { address.cast().as_ref() }))
}

/// The table's path, unless it is private. Byte N's lock stands for slot N.
pub struct Locks(Option<Box<Path>>);

impl SlotLocks for Locks {
    /// A mapping holds the lock, and not a descriptor, which the program might close. Like the driver's memory, it lasts
    /// until the process and its forked children have ended or run another program.
    fn own(&mut self, slot: usize) -> bool {
        let Some(path) = &self.0 else { return slot == 0 };
        path.open(libc::O_RDWR).is_some_and(|file| {
            file.lock(slot, libc::F_WRLCK) && file.map(1, libc::PROT_NONE).map(Mapping::keep).is_some()
        })
    }

    fn if_unowned(&mut self, slot: usize, clear: impl FnOnce()) {
        let file = self.0.as_ref().and_then(|path| path.open(libc::O_RDONLY));
        if let Some(file) = file.filter(|file| file.lock(slot, libc::F_RDLCK)) {
            clear();
            // Closing is not enough if another thread has just forked.
            file.lock(slot, libc::F_UNLCK);
        }
    }
}
