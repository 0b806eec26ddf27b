//! What the agent says of a pod that may be suspended, and the pod condition that follows from it.

use k8s_openapi::api::core::v1::PodCondition;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::reservation::is_default;
use crate::Mib;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Suspension {
    /// What the pod's suspended processes have moved to the host's memory.
    #[serde(default, skip_serializing_if = "is_default")]
    pub suspended_mib: Mib,
    /// A CUDA call waits, because the card has no room for the pod to wake.
    #[serde(default, skip_serializing_if = "is_default")]
    pub waits_to_wake: bool,
    /// It has waited for so long that the memory counts as its loan, and other borrowers may be evicted for it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub overdue: bool,
    /// Why the pod cannot be suspended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unsuspendable: Option<String>,
    /// How often it has been suspended.
    #[serde(default, skip_serializing_if = "is_default")]
    pub suspensions: u32,
    /// How often one of its processes has woken.
    #[serde(default, skip_serializing_if = "is_default")]
    pub wakes: u32,
    /// How long the latest of those calls was held.
    #[serde(default, skip_serializing_if = "is_default")]
    pub last_wake_ms: u32,
}

impl Suspension {
    /// After this many minutes a pod that waits to wake is overdue.
    pub const LONGEST_WAIT: u64 = 10;

    /// The wait doubles each time in a row that a pod is suspended at work, so that two busy pods swap ever more rarely.
    pub fn longest_wait(displacements: u32) -> u64 {
        Self::LONGEST_WAIT << displacements.min(5)
    }

    pub fn is_asleep(&self) -> bool {
        !self.suspended_mib.is_zero()
    }

    pub fn last_wake(&self) -> Option<String> {
        (self.wakes > 0).then(|| format!("{:.1} s", f64::from(self.last_wake_ms) / 1000.0))
    }
}

/// The pod condition `vramshare.io/Awake`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Awake {
    pub reason: AwakeReason,
    pub message: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum AwakeReason {
    Awake,
    #[default]
    Suspended,
    WaitingForMemory,
}

impl Awake {
    pub fn of(stored: &PodCondition) -> Self {
        let reason = AwakeReason::deserialize(serde_json::json!(stored.reason)).unwrap_or_default();
        Self { reason, message: stored.message.clone().unwrap_or_default() }
    }

    pub fn is_awake(&self) -> bool {
        self.reason == AwakeReason::Awake
    }
}
