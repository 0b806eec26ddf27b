//! Reading the files back. A pod can write anything into its tables, and the node's owner can remove any file.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    os::unix::fs::FileExt,
    path::Path,
};

use nix::{
    fcntl::{FcntlArg, fcntl},
    libc,
    sys::statvfs::{FsFlags, Statvfs, statvfs},
};
use vramshare_cap::{
    Limits, file,
    usage::{Refusals, Snapshot},
};
use vramshare_shared::Mib;
use vramshare_turns::file as turns;

use super::{CapFiles, NAME};

/// Enough for the library, and the files of some more pods.
const NEEDED_BYTES: u64 = 2 << 20;
const NEEDED_FILES: u64 = 64;

/// A container's folder that the runtime has made anew, for want of the one that it was to mount.
pub struct Damage {
    pub container: u64,
    pub is_capped: bool,
    pub takes_turns: bool,
    pub may_sleep: bool,
}

impl CapFiles {
    fn file_system(&self) -> Option<Statvfs> {
        statvfs(self.root.parent()?).ok()
    }

    /// Whether containers can load a library from here.
    pub fn can_execute(&self) -> bool {
        self.file_system().is_none_or(|system| !system.flags().contains(FsFlags::ST_NOEXEC))
    }

    /// Whether another container's files could be written. Some file systems count no files.
    pub fn has_room(&self) -> bool {
        self.file_system().is_some_and(|system| {
            !system.flags().contains(FsFlags::ST_RDONLY)
                && system.blocks_free().saturating_mul(system.fragment_size()) >= NEEDED_BYTES
                && (system.files() == 0 || system.files_free() >= NEEDED_FILES)
        })
    }

    /// The UIDs of the pods that have files.
    pub fn pods(&self) -> Vec<String> {
        names(&self.root.join("pods")).collect()
    }

    /// By UID, for those of the pods that are capped.
    pub fn refusals(&self, pods: &[String]) -> BTreeMap<String, Refusals> {
        let read = |uid: &String| Some((uid.clone(), Snapshot(&header(&self.table(uid)?)?).refusals()));
        pods.iter().filter_map(read).collect()
    }

    /// The most that a capped pod has held of any one card.
    pub fn peak(&self, uid: &str) -> Option<Mib> {
        Some(Mib::from_bytes_up(Snapshot(&header(&self.table(uid)?)?).peak()))
    }

    fn table(&self, uid: &str) -> Option<File> {
        File::open(self.pod(uid).join(file::USAGE)).ok()
    }

    /// For each of a capped pod's cards, how many processes the library holds there.
    pub fn live_processes<'a>(
        &self,
        uid: &str,
        cards: impl Iterator<Item = &'a String>,
    ) -> Option<BTreeMap<&'a String, u32>> {
        let table = self.table(uid)?;
        let bytes = slots(&table)?;
        let count = |card| Snapshot(&bytes).holders(card).filter(|(slot, _)| is_owned(&table, *slot)).count();
        Some(cards.enumerate().map(|(at, uuid)| (uuid, count(at) as u32)).collect())
    }

    /// The numbers of a pod's containers.
    pub(super) fn containers(&self, uid: &str) -> Vec<u64> {
        names(&self.pod(uid)).filter_map(|name| name.parse().ok()).collect()
    }

    fn read(&self, uid: &str, number: u64, name: &str) -> Option<String> {
        fs::read_to_string(self.pod(uid).join(number.to_string()).join(name)).ok()
    }

    pub(super) fn limits(&self, uid: &str, number: u64) -> Option<Limits> {
        Limits::parse(&self.read(uid, number, file::LIMITS)?)
    }

    /// A container's name, and the least that it has of any card.
    pub fn container(&self, uid: &str, number: u64) -> Option<(String, Mib)> {
        let share = self.limits(uid, number)?.cards.iter().map(|card| card.container).min()?;
        Some((self.read(uid, number, NAME)?, Mib::from_bytes_down(share)))
    }

    /// The runtime makes a folder in the place of each missing file, so those show what the container had.
    pub fn damage(&self, uid: &str) -> Vec<Damage> {
        let pod = self.pod(uid);
        let [usage, budgets] = [file::USAGE, turns::BUDGETS].map(|name| pod.join(name));
        let is_damaged = |container: &u64| {
            let lacks = |name| !pod.join(container.to_string()).join(name).is_file();
            lacks(file::LIBRARY)
                || (usage.is_dir() && lacks(file::LIMITS))
                || (budgets.is_dir() && lacks(turns::TERMS))
        };
        let damaged = self.containers(uid).into_iter().filter(is_damaged);
        damaged
            .map(|container| Damage {
                container,
                is_capped: usage.exists(),
                takes_turns: budgets.exists(),
                may_sleep: pod.join(file::SLEEP).exists(),
            })
            .collect()
    }
}

fn names(folder: &Path) -> impl Iterator<Item = String> + use<> {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| entry.file_name().into_string().ok())
}

pub(super) fn first_bytes(table: &File, length: usize) -> Option<Vec<u8>> {
    let mut bytes = vec![0; length];
    table.read_at(&mut bytes, 0).ok().map(|_| bytes)
}

pub(super) fn header(table: &File) -> Option<Vec<u8>> {
    first_bytes(table, Snapshot::HEADER_BYTES)
}

/// The header, and the slots that have been used.
pub(super) fn slots(table: &File) -> Option<Vec<u8>> {
    first_bytes(table, Snapshot(&header(table)?).bytes_in_use())
}

/// A process holds the lock on its slot's byte until it ends.
pub(super) fn is_owned(table: &File, slot: usize) -> bool {
    let (l_type, l_start) = (libc::F_RDLCK as i16, slot as i64);
    let mut lock = libc::flock { l_type, l_whence: 0, l_start, l_len: 1, l_pid: 0 };
    fcntl(table, FcntlArg::F_OFD_GETLK(&mut lock)).is_ok() && lock.l_type != libc::F_UNLCK as i16
}
