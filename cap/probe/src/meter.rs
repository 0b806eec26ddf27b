//! What this process holds of a card, by the cap's count and by the driver's.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use nvml_wrapper::{Device, Nvml, enums::device::UsedGpuMemory};
use vramshare_cap::{CardLimit, Limits, file, usage::Snapshot};

use crate::MIB;

/// How far the two may differ.
pub const TOLERANCE: u64 = 16 * MIB;

const UNREPORTED: &str = "NVML does not report this process's memory";

pub struct Meter {
    nvml: Nvml,
    folder: PathBuf,
    pub card: CardLimit,
    /// What the library charges each process beyond its requests.
    pub overhead: u64,
    /// The card's processes before this one.
    others: Vec<u32>,
}

/// In bytes.
#[derive(Clone, Copy, Debug)]
pub struct Reading {
    pub counted: u64,
    pub reported: u64,
}

impl Reading {
    /// What the driver reports beyond our count.
    pub fn gap(self) -> i64 {
        self.reported as i64 - self.counted as i64
    }
}

impl Meter {
    /// For the first card of the limits in `folder`. Open it before the context.
    pub fn open(folder: &Path, nvml: &OsStr) -> Result<Self> {
        let limits = Limits::parse(&fs::read_to_string(folder.join(file::LIMITS))?)
            .context("the limits are damaged")?;
        let card = *limits.cards.first().context("the limits name no card")?;
        let nvml = Nvml::builder().lib_path(nvml).init().context("cannot start NVML")?;
        let mut meter =
            Self { nvml, folder: folder.into(), card, overhead: limits.overhead, others: Vec::new() };
        meter.others = meter.processes()?.into_keys().collect();
        Ok(meter)
    }

    /// The card's size, as `nvidia-smi` would show it.
    pub fn total(&self) -> Result<u64> {
        Ok(self.device()?.memory_info()?.total)
    }

    /// What all processes of the pod are charged.
    pub fn counted(&self) -> Result<u64> {
        let bytes = fs::read(self.folder.join(file::USAGE))?;
        Ok(Snapshot(&bytes).holders(0).map(|(_, bytes)| bytes).sum())
    }

    /// Whether the driver names processes as this node's /proc does. It does not where the node is a container.
    pub fn knows_own_pid(&self) -> Result<bool> {
        Ok(self.processes()?.contains_key(&std::process::id()))
    }

    /// In a PID namespace the driver knows this process by another number. It is then the one that is new.
    pub fn own_pid(&self) -> Result<u32> {
        let mut pids: Vec<_> = self.processes()?.into_keys().collect();
        let own = Some(std::process::id()).filter(|own| pids.contains(own));
        pids.retain(|pid| !self.others.contains(pid));
        own.or(pids.first().copied().filter(|_| pids.len() == 1)).context(UNREPORTED)
    }

    pub fn reported(&self, pid: u32) -> Result<Option<u64>> {
        Ok(self.processes()?.remove(&pid).flatten())
    }

    pub fn read(&self) -> Result<Reading> {
        let reported = self.reported(self.own_pid()?)?.context(UNREPORTED)?;
        Ok(Reading { counted: self.counted()?, reported })
    }

    /// What the card has in use beyond the figures of its processes, and how many those are. A neighbour may allocate
    /// between the two queries, so it is the middle one of several looks. Under the cap NVML does not show it.
    pub fn unowned(&self) -> Result<(i64, usize)> {
        let look = |_| {
            let processes = self.processes()?;
            let used = self.device()?.memory_info()?.used;
            Ok((used as i64 - processes.values().flatten().sum::<u64>() as i64, processes.len()))
        };
        let mut looks = (0..5).map(look).collect::<Result<Vec<_>>>()?;
        looks.sort_unstable();
        Ok(looks[2])
    }

    fn device(&self) -> Result<Device<'_>> {
        Ok(self.nvml.device_by_uuid(self.card.uuid.to_string())?)
    }

    fn processes(&self) -> Result<BTreeMap<u32, Option<u64>>> {
        let processes =
            self.device()?.running_compute_processes().context("NVML does not list the card's processes")?;
        let sized = processes.into_iter().map(|process| match process.used_gpu_memory {
            UsedGpuMemory::Used(bytes) => (process.pid, Some(bytes)),
            UsedGpuMemory::Unavailable => (process.pid, None),
        });
        Ok(sized.collect())
    }
}
