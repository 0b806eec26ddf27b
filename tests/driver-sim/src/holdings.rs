//! What each process holds of each card: a file of records, each under its process's POSIX lock.
//!
//! The kernel drops that lock when the process ends, and tells a reader the holder's PID as the reader knows it. It also
//! drops it when the process closes any descriptor of the file, so a holder never does.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

/// Where a container that has a card finds the simulated driver's folder.
pub const INJECTED: &str = "/run/nvidia-sim";
pub(crate) const QUEUE: &str = "queues";
pub const TABLE: &str = "holdings";
/// A table of the same kind, of the nanoseconds of work that each process has launched.
pub const WORK: &str = "work";
const EXHAUSTIONS: &str = "exhaustions";

/// Bytes by minor number.
pub type Record = [u64; 64];
pub const EMPTY: Record = [0; 64];
const RECORD: usize = size_of::<Record>();

/// A container's copy of the driver's folder may be read-only.
pub fn writable(folder: &Path) -> PathBuf {
    if Path::new(INJECTED).exists() { INJECTED.into() } else { folder.into() }
}

/// Makes the files, so that a process of any user can write to them.
pub fn create(folder: &Path) -> io::Result<()> {
    for name in [TABLE, WORK, QUEUE, EXHAUSTIONS].into_iter().filter(|name| !folder.join(name).exists()) {
        File::create(folder.join(name))?.set_permissions(fs::Permissions::from_mode(0o666))?;
    }
    Ok(())
}

/// One line for each allocation that failed because its card was full. It starts with the UUID and the Unix time.
pub fn exhaustions(folder: &Path) -> io::Result<Vec<String>> {
    Ok(fs::read_to_string(folder.join(EXHAUSTIONS))?.lines().map(String::from).collect())
}

pub fn note_exhaustion(folder: &Path, line: &str) {
    let file = OpenOptions::new().append(true).open(writable(folder).join(EXHAUSTIONS));
    file.and_then(|mut file| file.write_all(format!("{line}\n").as_bytes())).ok();
}

pub struct Table(File);

impl Table {
    pub fn open(folder: &Path, name: &str) -> io::Result<Self> {
        let mut options = OpenOptions::new();
        options
            .read(true)
            .write(true)
            .custom_flags(libc::O_CLOEXEC)
            .open(writable(folder).join(name))
            .map(Self)
    }

    /// Byte 0 is locked during an allocation, and byte N + 1 by the owner of record N.
    fn lock(&self, command: i32, kind: i32, byte: usize) -> Option<libc::flock> {
        // SAFETY: `flock` is plain data, and the call keeps no pointer.
        unsafe {
            let mut lock =
                libc::flock { l_type: kind as i16, l_start: byte as i64, l_len: 1, ..std::mem::zeroed() };
            while libc::fcntl(self.0.as_raw_fd(), command, &mut lock) != 0 {
                (io::Error::last_os_error().kind() == io::ErrorKind::Interrupted).then_some(())?;
            }
            Some(lock)
        }
    }

    /// Runs `work` while no other process allocates.
    pub fn alone<T>(&self, work: impl FnOnce() -> T) -> T {
        self.lock(libc::F_SETLKW, libc::F_WRLCK, 0);
        let result = work();
        self.lock(libc::F_SETLK, libc::F_UNLCK, 0);
        result
    }

    pub fn claim(&self) -> usize {
        let at =
            (0..).find(|at| self.lock(libc::F_SETLK, libc::F_WRLCK, at + 1).is_some()).unwrap_or_default();
        self.write(at, &EMPTY);
        at
    }

    pub fn write(&self, at: usize, record: &Record) {
        self.0.write_all_at(record.map(u64::to_ne_bytes).as_flattened(), (at * RECORD) as u64).ok();
    }

    /// The live processes. The PID is 0 for one in another container.
    pub fn read(&self) -> Vec<(u32, Record)> {
        let mut bytes = vec![0; self.0.metadata().map_or(0, |file| file.len() as usize)];
        self.0.read_exact_at(&mut bytes, 0).ok();
        let records = bytes.as_chunks::<RECORD>().0.iter().enumerate();
        let live = records.filter_map(|(at, record)| {
            let lock = self.lock(libc::F_OFD_GETLK, libc::F_WRLCK, at + 1)?;
            let record = std::array::from_fn(|minor| u64::from_ne_bytes(record.as_chunks().0[minor]));
            (lock.l_type != libc::F_UNLCK as i16).then_some((lock.l_pid as u32, record))
        });
        live.collect()
    }
}
