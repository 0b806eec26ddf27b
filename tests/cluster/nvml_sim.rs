//! The simulated library, loaded as the agent loads the real one.

use std::time::Duration;
use std::{fs, thread};

use anyhow::Result;
use nvml_sim::{Card, Driver, Event, Fault, Link, Process};
use nvml_wrapper::Nvml;
use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enum_wrappers::device::{EccCounter, MemoryError, TopologyLevel};
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::error::NvmlError;
use tempfile::TempDir;
use vramshare_dev::host::checkout;

/// A copy of the library with two T4s.
struct Library(TempDir);

impl Library {
    async fn new() -> Result<Self> {
        let folder = TempDir::new()?;
        let built = checkout::build(false).await?;
        fs::copy(built.join("libnvml_sim.so"), folder.path().join("libnvidia-ml.so.1"))?;
        Driver::new((0..2).map(|slot| Card::new("a", slot, "Tesla T4", 15360)).collect())
            .save(folder.path())?;
        Ok(Self(folder))
    }

    fn load(&self) -> Result<Nvml, NvmlError> {
        Nvml::builder().lib_path(self.0.path().join("libnvidia-ml.so.1").as_os_str()).init()
    }

    fn edit(&self, edit: impl FnOnce(&mut Driver)) -> Result<Driver> {
        let mut driver = Driver::load(self.0.path())?;
        edit(&mut driver);
        driver.save(self.0.path())?;
        Ok(driver)
    }
}

#[tokio::test]
async fn a_loaded_library_reports_changed_memory_and_processes() -> Result<()> {
    let library = Library::new().await?;
    let nvml = library.load()?;
    let card = nvml.device_by_index(1)?;
    assert_eq!((nvml.device_count()?, card.name()?, card.memory_info()?.used), (2, "Tesla T4".into(), 0));

    library.edit(|driver| {
        driver.cards[1].reserved_mib = 450;
        driver.cards[1].processes = vec![
            Process::new(7, 1000),
            Process { bytes_available: false, ..Process::new(8, 200) },
            Process { graphics: true, ..Process::new(9, 30) },
        ];
    })?;
    let memory = card.memory_info()?;
    assert_eq!(
        [memory.total, memory.reserved, memory.used, memory.free].map(|bytes| bytes >> 20),
        [15360, 450, 1230, 13680]
    );
    let compute: Vec<_> =
        card.running_compute_processes()?.into_iter().map(|it| (it.pid, it.used_gpu_memory)).collect();
    assert_eq!(compute, [(7, UsedGpuMemory::Used(1000 << 20)), (8, UsedGpuMemory::Unavailable)]);
    assert_eq!(card.running_graphics_processes()?[0].pid, 9);
    Ok(())
}

#[tokio::test]
async fn a_handle_follows_its_card_when_indexes_shift() -> Result<()> {
    let library = Library::new().await?;
    let nvml = library.load()?;
    let card = nvml.device_by_index(0)?;
    let driver = library.edit(|driver| driver.cards.reverse())?;
    assert_eq!((card.index()?, card.minor_number()?, card.uuid()?), (1, 0, driver.cards[1].uuid.clone()));
    assert_eq!(nvml.device_by_uuid(driver.cards[0].uuid.as_str())?.minor_number()?, 1);
    Ok(())
}

#[tokio::test]
async fn an_xid_reaches_a_listener_once_and_only_if_raised_after_it_registered() -> Result<()> {
    let library = Library::new().await?;
    let nvml = library.load()?;
    library.edit(|driver| driver.cards[1].events.push(Event::Xid(13)))?;
    let events =
        nvml.device_by_index(1)?.register_events(EventTypes::CRITICAL_XID_ERROR, nvml.create_event_set()?)?;
    library.edit(|driver| driver.cards[1].events.extend([Event::DoubleBitEcc, Event::Xid(79)]))?;
    let event = events.wait(1000)?;
    assert_eq!((event.device.index()?, event.event_data), (1, Some(XidError::Value(79))));
    assert!(matches!(events.wait(10), Err(NvmlError::Timeout)));
    Ok(())
}

#[tokio::test]
async fn faults_strike_only_their_card_and_call() -> Result<()> {
    let library = Library::new().await?;
    library.edit(|driver| driver.loaded = false)?;
    assert!(matches!(library.load(), Err(NvmlError::DriverNotLoaded)));
    library.edit(|driver| {
        driver.loaded = true;
        driver.cards[0].lost = true;
        (driver.cards[1].mig, driver.cards[1].uncorrected_ecc_errors) = (true, 3);
        driver.cards[1].faults.insert("nvmlDeviceGetMemoryInfo".into(), Fault::Unsupported);
        driver.faults.insert("nvmlDeviceGetName".into(), Fault::Hang);
    })?;
    let nvml = library.load()?;
    assert!(matches!(nvml.device_by_index(0), Err(NvmlError::GpuLost)));
    let card = nvml.device_by_index(1)?;
    assert!(matches!(card.memory_info(), Err(NvmlError::NotSupported)));
    assert_eq!(card.mig_mode()?.current, 1);
    assert_eq!(card.total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile)?, 3);

    let (answer, answered) = std::sync::mpsc::channel();
    thread::scope(|scope| {
        scope.spawn(|| answer.send(card.name().ok()));
        let early = answered.recv_timeout(Duration::from_millis(200));
        library.edit(|driver| driver.faults.clear())?;
        assert!(early.is_err(), "the call did not hang");
        assert_eq!(answered.recv()?.as_deref(), Some("Tesla T4"));
        Ok(())
    })
}

#[tokio::test]
async fn links_lead_to_the_far_cards_bus() -> Result<()> {
    let library = Library::new().await?;
    library.edit(|driver| {
        driver.cards[0].nvlinks = vec![Link::Card { uuid: driver.cards[1].uuid.clone() }, Link::Inactive];
        driver.cards[1].numa_node = 1;
    })?;
    let nvml = library.load()?;
    let (near, far) = (nvml.device_by_index(0)?, nvml.device_by_index(1)?);
    assert_eq!(near.link_wrapper_for(0).remote_pci_info()?.bus_id, far.pci_info()?.bus_id);
    assert_eq!([near.link_wrapper_for(0).is_active()?, near.link_wrapper_for(1).is_active()?], [true, false]);
    assert_eq!(near.topology_common_ancestor(far)?, TopologyLevel::System);
    Ok(())
}
