//! What the driver says of the cards. `--print-cards` shows it.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Serialize;
use vramshare_shared::api::{Fault, FaultReason};
use vramshare_shared::{Mib, api::Card};

use super::record::FatalXid;

pub fn lost() -> Fault {
    Fault::new(FaultReason::Lost, "the card is lost or does not answer")
}

#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Survey {
    pub driver_error: Option<String>,
    /// Whether that error came at once, from loading or starting NVML.
    #[serde(skip)]
    pub cannot_open: bool,
    /// The latest that is known.
    pub driver_version: Option<String>,
    /// Every card seen since the agent started, by index.
    pub cards: Vec<Sighting>,
    /// For each card that has never answered: its index, the query that fails, and the fix.
    pub unreadable: Vec<String>,
    /// By UUID.
    pub xids: BTreeMap<String, FatalXid>,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Sighting {
    pub card: Card,
    /// By the other card's UUID.
    pub links: BTreeMap<String, u8>,
    pub reports_xids: bool,
    /// `None` if the card did not answer.
    pub reading: Option<Reading>,
}

#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Reading {
    pub at: Timestamp,
    #[serde(rename = "usedMib")]
    pub used: Mib,
    /// Bytes by PID. `None` if the driver lists no processes, and for a process whose size it does not know.
    pub processes: Option<BTreeMap<u32, Option<u64>>>,
    pub utilization: Utilization,
}

/// In percent of the card's time. `None` where the driver does not say.
#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Utilization {
    pub card: Option<u32>,
    /// By PID, since the reading before. A process that had no work is absent.
    pub by_process: Option<BTreeMap<u32, u32>>,
}
