//! A card, as its node's ledger lists it.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    links,
    unknown::{UnknownFields, UnknownValue},
};
use crate::{Fraction, Mib};

/// A physical GPU, or a MIG slice of one. A slice has the index, the minor number and the fault of its parent.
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
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slice: Option<Box<Slice>>,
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

/// What makes a card a MIG slice.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Slice {
    /// The UUID of the physical card.
    pub parent: String,
    /// Its index within that card, as nvidia-smi shows it.
    pub index: u32,
    /// As in 3g.20gb.
    pub profile: String,
    /// Its part of the card's memory, in millionths.
    pub part: Fraction,
    /// The N of each /dev/nvidia-caps/nvidia-capN that gives access to it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub caps: Vec<u32>,
}

/// How people name a card on its node: `0`, or `0:1` for a slice, as NVIDIA's tools do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct CardName {
    pub index: u32,
    pub slice: Option<u32>,
}

impl fmt::Display for CardName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.index)?;
        self.slice.map_or(Ok(()), |slice| write!(f, ":{slice}"))
    }
}

impl Card {
    pub fn name(&self) -> CardName {
        CardName { index: self.index, slice: self.slice.as_ref().map(|slice| slice.index) }
    }

    /// The UUID of the physical card.
    pub fn physical_uuid(&self) -> &String {
        self.slice.as_ref().map_or(&self.uuid, |slice| &slice.parent)
    }

    /// Its model, without a slice's profile.
    pub fn physical_model(&self) -> &str {
        self.model.split_once(" MIG ").map_or(&self.model, |(model, _)| model)
    }

    /// Whether the text is its name or its UUID, or those of its parent.
    pub fn answers_to(&self, text: &str) -> bool {
        text.parse() == Ok(self.index)
            || text == self.name().to_string()
            || [&self.uuid, self.physical_uuid()].iter().any(|uuid| uuid.eq_ignore_ascii_case(text))
    }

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
