//! Who uses a card beyond a booking.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::unknown::UnknownValue;
use crate::Mib;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Violation {
    /// OverShare, WrongCard or NoShare.
    #[schemars(with = "String")]
    pub kind: ViolationKind,
    /// The card's UUID.
    pub card: String,
    pub used_mib: Mib,
    /// The time of a reading that showed it. Nobody is evicted on an old one.
    pub seen_at: MicroTime,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ViolationKind {
    OverShare,
    WrongCard,
    NoShare,
    #[serde(untagged)]
    Unknown(UnknownValue),
}

/// Why a pod that is to be capped is not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Uncapped {
    StartedWithout,
    FilesLost,
    Bypassed,
    #[serde(untagged)]
    Unknown(UnknownValue),
}

impl Uncapped {
    /// The cause, and the fix.
    pub fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::StartedWithout => ("started without the memory cap", "create it again"),
            Self::FilesLost => {
                ("has lost the memory cap, whose files were removed from agent.stateDir", "restart it")
            }
            Self::Bypassed => (
                "runs a program that the memory cap does not reach, such as a static one",
                "keep that program to VRAMSHARE_GPU_MEM_BYTES, as it sees the whole card",
            ),
            Self::Unknown(_) => ("is not capped", "ask a newer kubectl plugin why"),
        }
    }
}
