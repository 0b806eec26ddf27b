//! The pod condition `vramshare.io/Reserved`.

use k8s_openapi::api::core::v1::PodCondition;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Condition {
    pub reason: ConditionReason,
    pub message: String,
}

/// Each but the first says why a pod waits. The names are those in the condition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ConditionReason {
    Reserved,
    NotTried,
    NoGpuNodes,
    NoRoom,
    NoSuitableNode,
    OverQuota,
    SchedulerRefused,
    UnreadableTicket,
    GroupIncomplete,
    GroupDoesNotFit,
    Claiming,
    Preempting,
    NodeRequested,
    #[serde(other)]
    Unknown,
}

impl Condition {
    pub fn new(reason: ConditionReason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into() }
    }

    pub fn of(stored: &PodCondition) -> Self {
        let reason = ConditionReason::deserialize(serde_json::json!(stored.reason)).ok();
        let agrees = |reason: &_| (*reason == ConditionReason::Reserved) == (stored.status == "True");
        let reason = reason.filter(agrees).unwrap_or(ConditionReason::Unknown);
        Self::new(reason, stored.message.as_deref().unwrap_or_default())
    }

    pub fn is_reserved(&self) -> bool {
        self.reason == ConditionReason::Reserved
    }
}
