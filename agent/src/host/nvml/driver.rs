//! What the agent asks of NVML. Every call here can block for as long as the driver likes.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use itertools::Itertools;
use jiff::Timestamp;
use nvml_wrapper::{
    Device, Nvml,
    bitmasks::event::EventTypes,
    enum_wrappers::device::TopologyLevel,
    enums::{device::UsedGpuMemory, event::XidError},
    error::NvmlError,
    struct_wrappers::device::ProcessUtilizationSample,
};
use vramshare_shared::{Mib, api::Card};

use super::{faults::fault, slices};
use crate::state::Utilization;

const LIBRARY: &str = "libnvidia-ml.so.1";
const LIBRARY_FOLDERS: [&str; 7] =
    ["usr/lib64", "usr/lib/x86_64-linux-gnu", "usr/lib/aarch64-linux-gnu", "usr/lib", "lib64", "lib", ""];
const MAX_NVLINKS: u32 = 36;
/// Above every PCIe level.
const NVLINK_BASE: u8 = 10;
/// The Xid of a double-bit ECC error.
const ECC_XID: u64 = 48;

pub struct Driver(Nvml);

pub struct Probe {
    pub card: Card,
    pub used: Mib,
    /// Bytes by PID. `None` if the driver lists no processes, and for a process whose size it does not know.
    pub processes: Option<BTreeMap<u32, Option<u64>>>,
    pub utilization: Utilization,
}

/// Where one of the driver's libraries is. If it is not under `root`, the loader is left to find it.
pub fn driver_library(root: Option<&Path>, name: &str) -> PathBuf {
    let mut candidates =
        root.iter().flat_map(|root| LIBRARY_FOLDERS.map(|folder| root.join(folder).join(name)));
    candidates.find(|path| path.exists()).unwrap_or_else(|| name.into())
}

impl Driver {
    pub fn open(root: Option<&Path>) -> Result<Self, String> {
        let library = driver_library(root, LIBRARY);
        Nvml::builder().lib_path(library.as_os_str()).init().map(Self).map_err(|error| match error {
            NvmlError::LibloadingError(_) => format!(
                "cannot load {LIBRARY}; install the NVIDIA driver, and either run the agent with NVIDIA's runtime \
                 or set agent.driverRoot to the driver's folder"
            ),
            error => format!("the NVIDIA driver does not answer ({error}); check nvidia-smi on the node"),
        })
    }

    pub fn version(&self) -> Option<String> {
        self.0.sys_driver_version().ok()
    }

    pub fn count(&self) -> Result<u32, NvmlError> {
        self.0.device_count()
    }

    /// Only a card's identity and memory are needed. Any other query may be unsupported. `since` is the last probe's time.
    /// The answer is the card itself, or its MIG slices.
    pub fn probe(&self, index: u32, since: Timestamp) -> Result<Vec<Probe>, String> {
        let failed = |query: &str, error: NvmlError| {
            let fix = match error {
                NvmlError::FailedToLoadSymbol(_) | NvmlError::FunctionNotFound => {
                    "install driver 510 or later"
                }
                NvmlError::NotSupported => {
                    "a card that has no memory of its own, such as a GB10 or a Jetson, cannot be shared"
                }
                _ => "check nvidia-smi on the node",
            };
            format!("card {index} does not answer {query} ({error}); {fix}")
        };
        let device =
            self.0.device_by_index(index).map_err(|error| failed("nvmlDeviceGetHandleByIndex", error))?;
        let is_split = device.mig_mode().is_ok_and(|mode| mode.current != 0);
        let [total, reserved, used] = match device.memory_info() {
            Ok(memory) => [memory.total, memory.reserved, memory.used],
            // It takes the right to monitor MIG, without which no slice can be seen either.
            Err(NvmlError::NoPermission) if is_split => [0; 3],
            Err(error) => return Err(failed("nvmlDeviceGetMemoryInfo_v2", error)),
        };
        let card = Card {
            uuid: device.uuid().map_err(|error| failed("nvmlDeviceGetUUID", error))?,
            index,
            minor: device.minor_number().unwrap_or(index),
            model: device.name().unwrap_or_else(|_| "unknown".into()),
            total_mib: Mib::from_bytes_down(total),
            capacity_mib: Mib::from_bytes_down(total.saturating_sub(reserved)),
            ..Default::default()
        };
        let slices = if is_split { slices::of(&device, &card) } else { Vec::new() };
        let fault = fault(&device, is_split && slices.is_empty());
        let is_safe = self.version().is_none_or(|version| !overruns_process_lists(&version));
        let probe = |(device, card, used): (Device<'_>, Card, Mib)| Probe {
            card: Card { fault: fault.clone(), ..card },
            used,
            processes: is_safe.then(|| processes(&device)).flatten(),
            utilization: utilization(&device, since),
        };
        let whole = slices.is_empty().then_some((device, card, Mib::from_bytes_up(used)));
        Ok(whole.into_iter().chain(slices).map(probe).collect())
    }

    /// How well each two of these cards are connected; see [`Card::links`].
    pub fn links(&self, uuids: &[String]) -> Vec<Vec<u8>> {
        let device = |uuid: &String| self.0.device_by_uuid(uuid.as_str()).ok();
        let buses: Vec<_> = uuids.iter().map(|uuid| Some(device(uuid)?.pci_info().ok()?.bus_id)).collect();
        let peers: Vec<_> =
            uuids.iter().map(|uuid| device(uuid).map(|d| nvlink_peers(&d)).unwrap_or_default()).collect();
        // A link that leads to none of the cards leads to a switch, which joins every card that is on it.
        let switched = |at: usize| {
            peers[at].iter().filter(|peer| !buses.iter().flatten().any(|bus| bus == *peer)).count()
        };
        let link = |a: usize, b: usize| {
            let direct = peers[a].iter().filter(|peer| Some(*peer) == buses[b].as_ref()).count();
            match direct + switched(a).min(switched(b)) {
                _ if a == b => 0,
                0 => device(&uuids[a]).zip(device(&uuids[b])).map_or(0, |(a, b)| pcie_level(&a, b)),
                nvlinks => NVLINK_BASE + nvlinks as u8,
            }
        };
        (0..uuids.len()).map(|a| (0..uuids.len()).map(|b| link(a, b)).collect()).collect()
    }

    /// Calls `report` about once a second, with an Xid if the card has raised one, until it returns false.
    pub fn follow_xids(
        &self,
        uuid: &str,
        mut report: impl FnMut(Option<u64>) -> bool,
    ) -> Result<(), NvmlError> {
        let device = self.0.device_by_uuid(uuid)?;
        let wanted = device.supported_event_types()?
            & (EventTypes::CRITICAL_XID_ERROR | EventTypes::DOUBLE_BIT_ECC_ERROR);
        if wanted.is_empty() {
            return Err(NvmlError::NotSupported);
        }
        let events =
            device.register_events(wanted, self.0.create_event_set()?).map_err(|failure| failure.error)?;
        loop {
            let xid = match events.wait(1000) {
                Ok(event) if event.event_type.contains(EventTypes::DOUBLE_BIT_ECC_ERROR) => Some(ECC_XID),
                Ok(event) => match event.event_data {
                    Some(XidError::Value(xid)) => Some(xid),
                    Some(XidError::Unknown) | None => None,
                },
                Err(NvmlError::Timeout) => None,
                Err(error) => return Err(error),
            };
            if !report(xid) {
                return Ok(());
            }
        }
    }
}

/// These drivers write 32 bytes for each process, where every other writes 24 under the same function's name.
fn overruns_process_lists(version: &str) -> bool {
    let mut numbers = version.split('.').map(|number| number.parse::<u32>().ok());
    matches!(numbers.next_tuple(), Some((Some(535), Some(..98))))
}

/// A process may be in several lists, with its whole size in each.
fn processes(device: &Device<'_>) -> Option<BTreeMap<u32, Option<u64>>> {
    let all = device
        .running_compute_processes()
        .ok()?
        .into_iter()
        .chain(device.running_graphics_processes().unwrap_or_default())
        .chain(device.mps_running_compute_processes().unwrap_or_default());
    let sized = all.map(|process| match process.used_gpu_memory {
        UsedGpuMemory::Used(bytes) => (process.pid, Some(bytes)),
        UsedGpuMemory::Unavailable => (process.pid, None),
    });
    Some(sized.collect())
}

/// The driver keeps samples only of processes that have had work, and finds none on an idle card.
fn utilization(device: &Device<'_>, since: Timestamp) -> Utilization {
    let samples = match device.process_utilization_stats(since.as_microsecond().unsigned_abs()) {
        Err(NvmlError::NotFound) => Some(Vec::new()),
        samples => samples.ok(),
    };
    let by_process = samples.map(|samples| {
        let by_pid =
            samples.into_iter().filter(|sample| sample.pid != 0).into_group_map_by(|sample| sample.pid);
        let mean = |(pid, samples): (u32, Vec<ProcessUtilizationSample>)| {
            let sum: u32 = samples.iter().map(|sample| sample.sm_util.min(100)).sum();
            (pid, sum.div_ceil(samples.len() as u32).max(1))
        };
        by_pid.into_iter().map(mean).collect()
    });
    Utilization { card: device.utilization_rates().ok().map(|rates| rates.gpu.min(100)), by_process }
}

/// The bus at the far end of each active NVLink.
fn nvlink_peers(device: &Device<'_>) -> Vec<String> {
    let active = (0..MAX_NVLINKS)
        .map(|link| device.link_wrapper_for(link))
        .filter(|link| link.is_active().unwrap_or(false));
    active.map(|link| link.remote_pci_info().map(|pci| pci.bus_id).unwrap_or_default()).collect()
}

fn pcie_level(a: &Device<'_>, b: Device<'_>) -> u8 {
    match a.topology_common_ancestor(b) {
        Ok(TopologyLevel::Internal) => 6,
        Ok(TopologyLevel::Single) => 5,
        Ok(TopologyLevel::Multiple) => 4,
        Ok(TopologyLevel::HostBridge) => 3,
        Ok(TopologyLevel::Node) => 2,
        Ok(TopologyLevel::System) => 1,
        Err(_) => 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_first_drivers_of_535_overrun_the_process_lists() {
        let versions = ["530.41.03", "535.43.02", "535.86.10", "535.98", "535.104.05", "570.86.15", ""];
        assert_eq!(versions.map(overruns_process_lists), [false, true, true, false, false, false, false]);
    }
}
