//! Surveying the cards, over and over. A failure of the driver becomes part of the survey.

mod driver;
mod faults;
mod ops;
mod slices;
mod xids;

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use tokio::sync::watch;
use vramshare_shared::api::{Card, Fault, FaultReason};

pub use self::{driver::driver_library, xids::XidOptions};
use self::{
    driver::{Driver, Probe},
    ops::{NvmlOp, NvmlOps},
    xids::Xids,
};
use crate::state::{FatalXid, Reading, Sighting, Survey, lost};

const PERIOD: Duration = Duration::from_secs(2);
/// NVML finds cards only when it starts, so it is restarted this often while one is missing.
const REOPEN: Duration = Duration::from_secs(30);
const HANGS: &str = "the NVIDIA driver hangs; check nvidia-smi on the node";

struct Surveyor {
    root: Option<PathBuf>,
    driver: Option<(Arc<Driver>, Instant)>,
    version: Option<String>,
    ops: NvmlOps,
    xids: Xids,
    cards: BTreeMap<String, Sighting>,
    unreadable: Vec<String>,
    cannot_open: bool,
    /// The cards whose links are known.
    linked: Vec<String>,
    probed_at: Timestamp,
}

/// `xids` are those that an earlier agent saw.
pub async fn survey(
    root: Option<PathBuf>,
    options: XidOptions,
    xids: BTreeMap<String, FatalXid>,
    surveys: watch::Sender<Survey>,
) {
    let xids = Xids::new(options, xids);
    let mut surveyor = Surveyor {
        root,
        driver: None,
        version: None,
        ops: NvmlOps::default(),
        xids,
        cards: BTreeMap::new(),
        unreadable: Vec::new(),
        cannot_open: false,
        linked: Vec::new(),
        probed_at: Timestamp::now(),
    };
    loop {
        for sighting in surveyor.cards.values_mut() {
            (sighting.reading, sighting.card.fault) = (None, Some(lost()));
        }
        let driver_error = surveyor.look().await.err();
        let mut cards: Vec<_> = surveyor.cards.values().cloned().collect();
        cards.sort_by_key(|sighting| sighting.card.name());
        let is_whole = !cards.is_empty() && cards.iter().all(|sighting| sighting.reading.is_some());
        if driver_error.is_some()
            || (!is_whole && surveyor.driver.as_ref().is_some_and(|(_, at)| at.elapsed() > REOPEN))
        {
            surveyor.close().await;
        }
        let (driver_version, xids) = (surveyor.version.clone(), surveyor.xids.fatal.clone());
        let (unreadable, cannot_open) = (std::mem::take(&mut surveyor.unreadable), surveyor.cannot_open);
        surveys.send_replace(Survey { driver_error, cannot_open, driver_version, cards, unreadable, xids });
        tokio::time::sleep(PERIOD).await;
    }
}

impl Surveyor {
    async fn look(&mut self) -> Result<(), String> {
        let driver = self.open().await?;
        let asked = driver.clone();
        let count = self.ops.make(NvmlOp::Count, move || (asked.count(), asked.version())).await;
        let (count, version) = count.ok_or(HANGS)?;
        self.version = version.or(self.version.take());
        let count = count
            .map_err(|error| format!("cannot list the cards ({error}); check nvidia-smi on the node"))?;

        self.xids.collect(Timestamp::now());
        let (mut present, since) = (Vec::new(), std::mem::replace(&mut self.probed_at, Timestamp::now()));
        for index in 0..count {
            let asked = driver.clone();
            let probe = self.ops.make(NvmlOp::Probe(index), move || asked.probe(index, since)).await;
            let hangs = || Err(format!("card {index} hangs; check nvidia-smi on the node"));
            let probes = match probe.unwrap_or_else(hangs) {
                Ok(probes) => probes,
                Err(problem) => {
                    // One that has answered before is shown as lost.
                    let is_new = self.cards.values().all(|known| known.card.index != index);
                    self.unreadable.extend(is_new.then_some(problem));
                    continue;
                }
            };
            // A card that answers has just these slices, so those of an earlier layout are gone and not lost.
            let is_replaced = |known: &Card| {
                probes.iter().any(|it| it.card.physical_uuid() == known.physical_uuid())
                    && probes.iter().all(|it| it.card.uuid != known.uuid)
            };
            self.cards.retain(|_, known| !is_replaced(&known.card));
            present.extend(probes.iter().filter(|it| it.card.slice.is_none()).map(|it| it.card.uuid.clone()));
            probes.into_iter().for_each(|probe| self.note(&driver, probe));
        }
        if present.len() > 1 && present.iter().any(|uuid| !self.linked.contains(uuid)) {
            let uuids = present.clone();
            if let Some(matrix) = self.ops.make(NvmlOp::Links, move || driver.links(&uuids)).await {
                for (uuid, row) in present.iter().zip(matrix) {
                    self.cards
                        .entry(uuid.clone())
                        .and_modify(|known| known.links.extend(present.iter().cloned().zip(row)));
                }
                self.linked = present;
            }
        }
        Ok(())
    }

    fn note(&mut self, driver: &Arc<Driver>, Probe { mut card, used, processes, utilization }: Probe) {
        let reading = Some(Reading { at: Timestamp::now(), used, processes, utilization });
        self.xids.follow(driver, card.physical_uuid());
        if card.failure().is_none() {
            let xid =
                self.xids.fault(card.physical_uuid()).map(|xid| Fault::new(FaultReason::Unhealthy, xid));
            card.fault = xid.or(card.fault);
        }
        let links = self.cards.remove(&card.uuid).map(|known| known.links).unwrap_or_default();
        let reports_xids = self.xids.is_supported(card.physical_uuid());
        self.cards.insert(card.uuid.clone(), Sighting { card, links, reports_xids, reading });
    }

    async fn open(&mut self) -> Result<Arc<Driver>, String> {
        if let Some((driver, _)) = &self.driver {
            return Ok(driver.clone());
        }
        let root = self.root.clone();
        let opened = self.ops.make(NvmlOp::Open, move || Driver::open(root.as_deref())).await;
        self.cannot_open = matches!(opened, Some(Err(_)));
        let driver = Arc::new(opened.ok_or(HANGS)??);
        self.driver = Some((driver.clone(), Instant::now()));
        Ok(driver)
    }

    async fn close(&mut self) {
        self.xids.stop();
        if let Some((driver, _)) = self.driver.take() {
            // If the call is refused because an earlier one hangs, shutting NVML down here would hang the agent.
            let driver = std::mem::ManuallyDrop::new(driver);
            self.ops.make(NvmlOp::Close, move || drop(std::mem::ManuallyDrop::into_inner(driver))).await;
        }
    }
}
