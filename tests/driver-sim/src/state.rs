//! What the simulated driver reports.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use serde::{Deserialize, Serialize};

use crate::holdings::{self, INJECTED};

/// The name of the file, beside the library, that holds a [`Driver`] as JSON.
pub const STATE_FILE: &str = "nvml-sim.json";

/// The folder of the driver's state, for one of its programs or libraries. NVIDIA's runtime mounts those one by one.
pub fn folder_of(file: &Path) -> &Path {
    let has_state = |folder: &&Path| folder.join(STATE_FILE).exists();
    let beside = file.parent().unwrap_or(file);
    [beside, Path::new(INJECTED)].into_iter().find(has_state).unwrap_or(beside)
}

/// One machine's driver.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Driver {
    /// When false, every call answers "driver not loaded".
    pub loaded: bool,
    pub version: String,
    /// What each process costs a card beyond the sizes in its requests.
    #[serde(default)]
    pub overhead_mib: u64,
    /// What each process costs a card beyond even NVML's figure for it.
    #[serde(default)]
    pub uncharged_mib: u64,
    /// Added to the PIDs of real processes, as if the node were a container.
    #[serde(default)]
    pub pid_offset: u32,
    /// A card's NVML index is its position among those that are no slices.
    pub cards: Vec<Card>,
    /// Faults of all cards, by NVML function without its version suffix, such as `nvmlDeviceGetMemoryInfo`.
    pub faults: BTreeMap<String, Fault>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Card {
    pub uuid: String,
    pub model: String,
    pub mib: u64,
    /// The part of `mib` that the driver keeps for itself.
    pub reserved_mib: u64,
    /// The N of `/dev/nvidiaN`.
    pub minor: u32,
    pub pci_bus: u8,
    pub numa_node: u32,
    /// Cards with the same number hang off one PCIe switch.
    pub pcie_switch: Option<u32>,
    pub nvlinks: Vec<Link>,
    pub processes: Vec<Process>,
    /// Push to raise an event. A listener gets those pushed after it registered.
    pub events: Vec<Event>,
    pub uncorrected_ecc_errors: u64,
    /// Fallen off the bus: still counted, but every call on it fails.
    pub lost: bool,
    pub mig: bool,
    /// A MIG slice is a card of its own here, whose minor number only tells its memory apart.
    #[serde(default)]
    pub slice: Option<Slice>,
    /// An `nvmlComputeMode_t`: 0 is the default, 2 prohibited and 3 exclusive-process.
    #[serde(default)]
    pub compute_mode: u32,
    /// An `nvmlDeviceGpuRecoveryAction_t`: 0 is none, 1 a reset and 2 a reboot.
    #[serde(default)]
    pub recovery_action: u32,
    /// As [`Driver::faults`], for this card alone.
    pub faults: BTreeMap<String, Fault>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    /// As the node sees it.
    pub pid: u32,
    pub bytes: u64,
    /// When false, the process's memory is "not available", though it counts toward the card's.
    pub bytes_available: bool,
    /// Listed among the graphics processes, not the compute ones.
    pub graphics: bool,
    /// Listed only among the clients of MPS.
    #[serde(default)]
    pub mps: bool,
    /// The percentage of the card's time that it uses, beside any work that it launches.
    #[serde(default)]
    pub utilization: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slice {
    /// The parent's UUID and minor number.
    pub parent: String,
    pub parent_minor: u32,
    /// The 3 of 3g.20gb.
    pub sevenths: u32,
}

/// The far end of an NVLink.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Link {
    Card { uuid: String },
    Switch,
    Inactive,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Event {
    Xid(u64),
    DoubleBitEcc,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fault {
    Unsupported,
    /// The call blocks until the fault is taken away.
    Hang,
    /// The caller dies of a segmentation fault.
    Crash,
    /// The call answers with this `nvmlReturn_t`.
    Error(u32),
}

impl Driver {
    pub fn new(cards: Vec<Card>) -> Self {
        let (overhead_mib, uncharged_mib, pid_offset, faults) = Default::default();
        Self {
            loaded: true,
            version: "570.86.15".into(),
            overhead_mib,
            uncharged_mib,
            pid_offset,
            cards,
            faults,
        }
    }

    /// Reads the state of the library in `folder`.
    pub fn load(folder: &Path) -> io::Result<Self> {
        Ok(serde_json::from_slice(&fs::read(folder.join(STATE_FILE))?)?)
    }

    /// A container that has some of the cards' device files sees only those cards.
    pub(crate) fn visible(mut self) -> Self {
        // One that has no file of any slice stands for a monitor, which sees them all.
        let needed = if Path::new("/dev/nvidia-caps").exists() { usize::MAX } else { 1 };
        let has_file = |card: &Card| {
            card.files().iter().take(needed).all(|end| Path::new(&format!("/dev/nvidia{end}")).exists())
        };
        if Path::new(INJECTED).exists() && self.cards.iter().any(has_file) {
            self.cards.retain(has_file);
        }
        self
    }

    /// Those that NVML counts.
    pub fn physical_cards(&self) -> impl Iterator<Item = &Card> {
        self.cards.iter().filter(|card| card.slice.is_none())
    }

    pub fn slices_of<'a>(&'a self, parent: &'a str) -> impl Iterator<Item = &'a Card> {
        self.cards.iter().filter(move |card| card.slice.as_ref().is_some_and(|slice| slice.parent == parent))
    }

    /// Gives the card at this position new slices, as in `3g.20gb+2g.10gb`. With none, it leaves MIG mode.
    pub fn split(&mut self, position: usize, profiles: &str) -> Result<(), String> {
        let parent = self.cards[position].clone();
        let first = self.cards.iter().map(|card| card.minor + 1).max().unwrap_or(0) as u8;
        let slice = |(slot, profile): (u8, &str)| {
            let numbers = profile.strip_suffix("gb").and_then(|it| it.split_once("g."));
            let numbers = numbers.and_then(|(g, gb)| Some((g.parse::<u32>().ok()?, gb.parse::<u32>().ok()?)));
            let (sevenths, gb) = numbers
                .filter(|(sevenths, gb)| [1, 2, 3, 4, 7].contains(sevenths) && *gb > 0)
                .ok_or(format!("`{profile}` is no MIG profile; write it as in 3g.20gb+2g.10gb"))?;
            // As on a real card, a slice is a little smaller than its name.
            let card = Card::new(
                &parent.uuid,
                slot,
                &format!("{} MIG {profile}", parent.model),
                u64::from(gb) * 1024 - 256,
            );
            let slice = Some(Slice { parent: parent.uuid.clone(), parent_minor: parent.minor, sevenths });
            Ok(Card { uuid: card.uuid.replace("GPU-", "MIG-"), slice, ..card })
        };
        let slices: Vec<_> =
            (first..).zip(profiles.split_terminator('+')).map(slice).collect::<Result<_, String>>()?;
        let sevenths: u32 = slices.iter().flat_map(|card| &card.slice).map(|slice| slice.sevenths).sum();
        if sevenths > 7 || slices.iter().map(|card| card.mib).sum::<u64>() > parent.mib {
            return Err(format!(
                "the slices {profiles} do not fit on a card of {} MiB; leave one out",
                parent.mib
            ));
        }
        self.cards[position].mig = !slices.is_empty();
        self.cards.retain(|card| card.slice.as_ref().is_none_or(|slice| slice.parent != parent.uuid));
        self.cards.extend(slices);
        Ok(())
    }

    /// The version's first number.
    pub fn release(&self) -> u32 {
        self.version.split('.').next().and_then(|number| number.parse().ok()).unwrap_or(0)
    }

    /// Replaces the state of the library in `folder` in one step, so that no call sees half a file.
    pub fn save(&self, folder: &Path) -> io::Result<()> {
        holdings::create(folder)?;
        let draft = folder.join(format!("{STATE_FILE}.new"));
        fs::write(&draft, serde_json::to_vec_pretty(self)?)?;
        fs::rename(draft, folder.join(STATE_FILE))
    }
}

impl Card {
    /// A healthy, idle card. Its UUID depends only on `machine` and `slot`.
    pub fn new(machine: &str, slot: u8, model: &str, mib: u64) -> Self {
        Self {
            uuid: uuid(machine, slot),
            model: model.into(),
            mib,
            reserved_mib: 0,
            minor: slot.into(),
            pci_bus: slot.wrapping_add(0x10),
            numa_node: 0,
            pcie_switch: None,
            nvlinks: Vec::new(),
            processes: Vec::new(),
            events: Vec::new(),
            uncorrected_ecc_errors: 0,
            lost: false,
            mig: false,
            slice: None,
            compute_mode: 0,
            recovery_action: 0,
            faults: BTreeMap::new(),
        }
    }

    /// What follows `/dev/nvidia` in the names of its device files.
    pub fn files(&self) -> Vec<String> {
        let Some(slice) = &self.slice else { return vec![self.minor.to_string()] };
        let caps = self.caps().map(|number| format!("-caps/nvidia-cap{number}"));
        [slice.parent_minor.to_string()].into_iter().chain(caps).collect()
    }

    /// For a slice: the numbers of the files for its GPU instance, whose ID is its minor number, and its compute instance 0.
    pub fn caps(&self) -> [u32; 2] {
        [100 + 2 * self.minor, 101 + 2 * self.minor]
    }

    /// The kernel driver's name for it.
    pub fn id(&self) -> u32 {
        u32::from(self.pci_bus) << 8
    }

    /// It differs from the minor number and the index, as it can on a real machine.
    pub fn device_instance(&self) -> u32 {
        self.minor ^ 1
    }

    pub fn binary_uuid(&self) -> [u8; 16] {
        let digits = self.uuid.trim_start_matches("GPU-").trim_start_matches("MIG-").replace('-', "");
        u128::from_str_radix(&digits, 16).unwrap_or_default().to_be_bytes()
    }
}

impl Process {
    /// A compute process that holds `mib`.
    pub fn new(pid: u32, mib: u64) -> Self {
        Self { pid, bytes: mib << 20, bytes_available: true, graphics: false, mps: false, utilization: 0 }
    }
}

fn uuid(machine: &str, slot: u8) -> String {
    // FNV-1a, since the standard library's hash may change between releases. The slot goes first so that it
    // stirs the leading digits, which are the ones that tables show.
    const PRIME: u128 = 0x0100_0000_0000_0000_0000_013b;
    let bytes = [slot].into_iter().chain(machine.bytes()).chain(*b"/simulated-card");
    let hash = bytes.fold(0x6c62_272e_07bb_0142_62b8_2175_6295_c58d, |hash: u128, byte| {
        (hash ^ u128::from(byte)).wrapping_mul(PRIME)
    });
    let hex = format!("{hash:032x}");
    format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn cards_of_different_slots_and_machines_differ_in_the_first_group_of_their_uuids() {
        let starts: BTreeSet<String> = (0..100)
            .flat_map(|machine| (0..8).map(move |slot| uuid(&format!("n{machine}"), slot)[..12].to_owned()))
            .collect();
        assert_eq!(starts.len(), 800);
    }
}
