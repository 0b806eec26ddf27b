//! Surveying the cards, over and over. No failure of the driver ends the agent: it becomes part of the survey.

mod calls;
mod driver;
mod xids;

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use tokio::sync::watch;
use vramshare_shared::{Mib, ledger::Card};

use self::{
    calls::{Call, Calls},
    driver::Driver,
    xids::Xids,
};

const PERIOD: Duration = Duration::from_secs(2);
/// NVML finds cards only when it starts, so it is restarted this often while one is missing.
const REOPEN: Duration = Duration::from_secs(30);
pub const LOST: &str = "the card is lost or does not answer";
const HANGS: &str = "the NVIDIA driver hangs; check nvidia-smi on the node";

#[derive(Clone, Debug, Default)]
pub struct Survey {
    pub driver_error: Option<String>,
    /// Every card seen since the agent started, by index.
    pub cards: Vec<Sighting>,
}

#[derive(Clone, Debug)]
pub struct Sighting {
    pub card: Card,
    /// By the other card's UUID.
    pub links: BTreeMap<String, u8>,
    /// `None` if the card did not answer.
    pub reading: Option<Reading>,
}

#[derive(Clone, Debug)]
pub struct Reading {
    pub at: Timestamp,
    pub used: Mib,
    /// Bytes by PID. `None` if the driver lists no processes, and for a process whose size it does not know.
    pub processes: Option<BTreeMap<u32, Option<u64>>>,
}

struct Surveyor {
    root: Option<PathBuf>,
    driver: Option<(Arc<Driver>, Instant)>,
    calls: Calls,
    xids: Xids,
    cards: BTreeMap<String, Sighting>,
    /// The cards whose links are known.
    linked: Vec<String>,
}

pub async fn survey(root: Option<PathBuf>, recovery_seconds: u32, surveys: watch::Sender<Survey>) {
    let xids = Xids::new(Duration::from_secs(recovery_seconds.into()));
    let mut surveyor = Surveyor {
        root,
        driver: None,
        calls: Calls::default(),
        xids,
        cards: BTreeMap::new(),
        linked: Vec::new(),
    };
    loop {
        for sighting in surveyor.cards.values_mut() {
            (sighting.reading, sighting.card.fault) = (None, Some(LOST.into()));
        }
        let driver_error = surveyor.look().await.err();
        let mut cards: Vec<_> = surveyor.cards.values().cloned().collect();
        cards.sort_by_key(|sighting| sighting.card.index);
        let is_whole = !cards.is_empty() && cards.iter().all(|sighting| sighting.reading.is_some());
        if driver_error.is_some()
            || (!is_whole && surveyor.driver.as_ref().is_some_and(|(_, at)| at.elapsed() > REOPEN))
        {
            surveyor.close().await;
        }
        surveys.send_replace(Survey { driver_error, cards });
        tokio::time::sleep(PERIOD).await;
    }
}

impl Surveyor {
    async fn look(&mut self) -> Result<(), String> {
        let driver = self.open().await?;
        let asked = driver.clone();
        let count = self.calls.make(Call::Count, move || asked.count()).await.ok_or(HANGS)?;
        let count = count
            .map_err(|error| format!("cannot list the cards ({error}); check nvidia-smi on the node"))?;

        self.xids.collect();
        let mut present = Vec::new();
        for index in 0..count {
            let asked = driver.clone();
            let Some(Ok(probe)) = self.calls.make(Call::Probe(index), move || asked.probe(index)).await
            else {
                continue;
            };
            let (mut card, reading) =
                (probe.card, Reading { at: Timestamp::now(), used: probe.used, processes: probe.processes });
            self.xids.follow(&driver, &card.uuid);
            card.fault = card.fault.or_else(|| self.xids.fault(&card.uuid));
            let links = self.cards.remove(&card.uuid).map(|known| known.links).unwrap_or_default();
            present.push(card.uuid.clone());
            self.cards.insert(card.uuid.clone(), Sighting { card, links, reading: Some(reading) });
        }

        if present.len() > 1 && present.iter().any(|uuid| !self.linked.contains(uuid)) {
            let uuids = present.clone();
            if let Some(matrix) = self.calls.make(Call::Links, move || driver.links(&uuids)).await {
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

    async fn open(&mut self) -> Result<Arc<Driver>, String> {
        if let Some((driver, _)) = &self.driver {
            return Ok(driver.clone());
        }
        let root = self.root.clone();
        let driver =
            Arc::new(self.calls.make(Call::Open, move || Driver::open(root.as_deref())).await.ok_or(HANGS)??);
        self.driver = Some((driver.clone(), Instant::now()));
        Ok(driver)
    }

    async fn close(&mut self) {
        self.xids.stop();
        if let Some((driver, _)) = self.driver.take() {
            // If the call is refused because an earlier one hangs, shutting NVML down here would hang the agent.
            let driver = std::mem::ManuallyDrop::new(driver);
            self.calls.make(Call::Close, move || drop(std::mem::ManuallyDrop::into_inner(driver))).await;
        }
    }
}
