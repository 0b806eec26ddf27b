//! A card, as its node's ledger lists it.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    links,
    unknown::{UnknownFields, UnknownValue},
};
use crate::Mib;

/// A physical GPU.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-preserve-unknown-fields" = true))]
pub struct Card {
    pub uuid: String,
    /// The index that nvidia-smi shows. It can shift, so nothing is booked by it.
    pub index: u32,
    /// The N of /dev/nvidiaN.
    pub minor: u32,
    pub model: String,
    pub total_mib: Mib,
    /// The total, less the driver's reserved memory, what it takes for processes, and the headroom.
    pub capacity_mib: Mib,
    /// Kept back for outside memory.
    #[serde(default, skip_serializing_if = "Mib::is_zero")]
    pub headroom_mib: Mib,
    /// Held outside any share, by other processes or by pods beyond their bookings. What the headroom does not absorb
    /// is not handed out.
    #[serde(default, skip_serializing_if = "Mib::is_zero")]
    pub outside_mib: Mib,
    /// How much of the memory that its running pods have booked is held by others.
    #[serde(default, skip_serializing_if = "Mib::is_zero")]
    pub short_mib: Mib,
    /// The most that the agent has lent, or may lend before it writes again. A pod that needs some of it waits until the
    /// agent has lowered this.
    #[serde(default, skip_serializing_if = "Mib::is_zero")]
    pub lendable_mib: Mib,
    /// Why the card is withdrawn, if it is.
    #[serde(flatten)]
    pub fault: Option<Fault>,
    /// How well it is connected to each card of this list, in order and with spaces between: 1 to 6 over PCIe,
    /// above 10 over NVLink.
    #[serde(default, skip_serializing_if = "Vec::is_empty", with = "links")]
    #[schemars(with = "String")]
    pub links: Vec<u8>,
    #[serde(flatten)]
    #[schemars(skip)]
    pub unknown: UnknownFields,
}

impl Card {
    /// Its fault, if that is known to be a failure and not an operator's choice.
    pub fn failure(&self) -> Option<&Fault> {
        self.fault.as_ref().filter(|fault| fault.reason.is_some_and(FaultReason::is_failure))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Fault {
    /// Why the card is withdrawn, in words.
    #[serde(rename = "fault")]
    pub message: String,
    /// The same for programs: Lost or Unhealthy for a failure, and Excluded, MigMode or ComputeMode for a setting.
    #[serde(rename = "faultReason", default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub reason: Option<FaultReason>,
}

impl Fault {
    pub fn new(reason: FaultReason, message: impl Into<String>) -> Self {
        Self { reason: Some(reason), message: message.into() }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FaultReason {
    Lost,
    Unhealthy,
    Excluded,
    MigMode,
    ComputeMode,
    #[serde(untagged)]
    Unknown(UnknownValue),
}

impl FaultReason {
    fn is_failure(self) -> bool {
        matches!(self, Self::Lost | Self::Unhealthy)
    }
}
