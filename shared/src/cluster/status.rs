//! What a pod's status says of how far it has got.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{PodCondition, PodStatus};

/// The scheduler's last try of a pod that has no node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attempt {
    None,
    /// It ended in an error, as it does when a bind is denied.
    Failed,
    /// Since then it finds no node.
    Unschedulable(Timestamp),
}

/// A pod that is only imagined is taken to have been tried.
impl Default for Attempt {
    fn default() -> Self {
        Self::Unschedulable(Timestamp::UNIX_EPOCH)
    }
}

/// How far a bound pod is from the phase Running. The times are those of its bind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Start {
    /// None of its containers runs yet.
    Preparing(Timestamp),
    /// A container cannot be started, as when its image is missing.
    Failing(Timestamp),
    Initializing,
    #[default]
    Done,
}

/// How a finished pod ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Succeeded(Timestamp),
    /// The kubelet could not get devices for it, or went by an old copy of its Node.
    Rejected(Timestamp),
    Failed,
}

pub(super) fn condition<'a>(status: &'a PodStatus, kind: &str) -> Option<&'a PodCondition> {
    status.conditions.iter().flatten().find(|condition| condition.type_ == kind)
}

/// When the pod was bound, or else when the scheduler first found no node for it.
pub(super) fn scheduled_at(status: &PodStatus, created: Timestamp) -> Timestamp {
    condition(status, "PodScheduled")
        .and_then(|it| it.last_transition_time.as_ref())
        .map_or(created, |time| time.0)
}

pub(super) fn attempt(status: &PodStatus, created: Timestamp) -> Attempt {
    match condition(status, "PodScheduled").map(|it| it.reason.as_deref()) {
        None | Some(Some("SchedulingGated")) => Attempt::None,
        Some(Some("Unschedulable")) => Attempt::Unschedulable(scheduled_at(status, created)),
        Some(_) => Attempt::Failed,
    }
}

pub(super) fn start(status: &PodStatus, created: Timestamp) -> Start {
    let containers = status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
    let mut states = containers.flat_map(|container| &container.state);
    let mut waits = states.clone().flat_map(|state| &state.waiting).flat_map(|wait| &wait.reason);
    if status.phase.as_deref() != Some("Pending") {
        Start::Done
    } else if waits.any(|reason| !["ContainerCreating", "PodInitializing"].contains(&reason.as_str())) {
        Start::Failing(scheduled_at(status, created))
    } else if states.any(|state| state.running.is_some()) {
        Start::Initializing
    } else {
        Start::Preparing(scheduled_at(status, created))
    }
}

pub(super) fn end(status: &PodStatus, created: Timestamp) -> Option<End> {
    match (status.phase.as_deref()?, status.reason.as_deref()) {
        ("Succeeded", _) => {
            let states = status.container_statuses.iter().flatten().flat_map(|container| &container.state);
            let times = states.flat_map(|state| &state.terminated).flat_map(|ended| &ended.finished_at);
            Some(End::Succeeded(times.map(|time| time.0).max().unwrap_or(created)))
        }
        ("Failed", Some("UnexpectedAdmissionError" | "NodeAffinity" | "OutOfvramshare.io/gpu-mem")) => {
            Some(End::Rejected(status.start_time.as_ref().map_or(created, |time| time.0)))
        }
        ("Failed", _) => Some(End::Failed),
        _ => None,
    }
}
