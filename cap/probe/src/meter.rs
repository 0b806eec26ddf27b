//! What this process holds of a card, by the cap's count and by the driver's.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
    sync::atomic::Ordering,
};

use anyhow::{Context, Result};
use nvml_wrapper::{Nvml, enums::device::UsedGpuMemory};
use vramshare_cap::{CardLimit, Limits, Usage, file};

use crate::MIB;

/// How far the two may differ.
pub const TOLERANCE: u64 = 16 * MIB;

pub struct Meter {
    nvml: Nvml,
    folder: PathBuf,
    container: u64,
    pub card: CardLimit,
    /// The card's processes before this one.
    others: Vec<u32>,
    copy: Usage,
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
        let (folder, container, copy) = (folder.into(), limits.container, Usage::private());
        let mut meter = Self { nvml, folder, container, card, others: Vec::new(), copy };
        meter.others = meter.processes()?.into_keys().collect();
        Ok(meter)
    }

    /// The card's size, as `nvidia-smi` would show it.
    pub fn total(&self) -> Result<u64> {
        Ok(self.nvml.device_by_uuid(self.card.uuid.to_string())?.memory_info()?.total)
    }

    /// What all processes of the container are charged.
    pub fn counted(&self) -> Result<u64> {
        let bytes = fs::read(self.folder.join(file::USAGE))?;
        for (word, bytes) in self.copy.0.iter().zip(bytes.as_chunks().0) {
            word.store(u64::from_ne_bytes(*bytes), Ordering::Relaxed);
        }
        Ok(self.copy.held(self.container, 0)[0])
    }

    /// In a PID namespace the driver knows this process by another number. It is then the one that is new.
    pub fn read(&self) -> Result<Reading> {
        let mut processes = self.processes()?;
        let own = processes.remove(&std::process::id());
        processes.retain(|pid, _| !self.others.contains(pid));
        let only_new = processes.values().next().copied().filter(|_| processes.len() == 1);
        let reported = own.or(only_new).flatten().context("NVML does not report this process's memory")?;
        Ok(Reading { counted: self.counted()?, reported })
    }

    fn processes(&self) -> Result<BTreeMap<u32, Option<u64>>> {
        let device = self.nvml.device_by_uuid(self.card.uuid.to_string())?;
        let processes =
            device.running_compute_processes().context("NVML does not list the card's processes")?;
        let sized = processes.into_iter().map(|process| match process.used_gpu_memory {
            UsedGpuMemory::Used(bytes) => (process.pid, Some(bytes)),
            UsedGpuMemory::Unavailable => (process.pid, None),
        });
        Ok(sized.collect())
    }
}
