//! How a share may change while its pod runs.

use k8s_openapi::api::core::v1::PodCondition;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Mib;

/// What the reconciler allows one pod. It is the only part of a started reservation that the agent does not own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Stretch {
    /// The size on each card that the pod is resized to. Until the agent has put it in force, the larger size is booked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resize_mib: Option<Mib>,
    /// How much of each card the pod may hold, with what it borrows.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub limit_mib: Option<Mib>,
    /// The pod cannot be evicted, so what it has already borrowed counts as booked.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub protected: bool,
    /// After so long with no CUDA call, the pod may be suspended for another that wants its loan.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub suspend_after_seconds: Option<u32>,
}

/// The pod condition `vramshare.io/Resized`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Resize {
    pub reason: ResizeReason,
    /// It begins with what the pod asked for, so that an answer to an earlier question can be told apart.
    pub message: String,
}

/// These are Kubernetes' words for a resize of CPU or memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum ResizeReason {
    Resized,
    /// It is booked, and not yet in force.
    #[default]
    InProgress,
    /// It waits for room, or for quota.
    Deferred,
    Infeasible,
}

impl Resize {
    /// How the message ends when all is as asked, and while growth costs other pods their loans.
    pub const IN_FORCE: &str = "it is in force";
    pub const EVICTING: &str = "the pods that have borrowed its memory are being evicted";

    pub fn of(stored: &PodCondition) -> Self {
        let reason = ResizeReason::deserialize(serde_json::json!(stored.reason)).unwrap_or_default();
        Self { reason, message: stored.message.clone().unwrap_or_default() }
    }

    pub fn is_done(&self) -> bool {
        self.reason == ResizeReason::Resized
    }
}
