//! Why a pod does not fit, with the numbers.

use std::{cmp::Reverse, fmt, mem::discriminant};

use super::Summary;
use crate::{
    Mib,
    api::{AgentState, Request},
    cluster::Resources,
    ledger::Shortfall,
    text::quote,
};

/// Why one node cannot take a pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reason {
    NoNode,
    Selector,
    Cordoned,
    NotReady,
    Taint(String),
    NoAgent,
    Paused,
    Agent(AgentState),
    Resting,
    ClaimNotReady(String),
    VolumeElsewhere(String),
    SchedulerRefused,
    Cards(Shortfall),
    PodLimit(u64),
    Resource {
        name: String,
        need: u64,
        free: u64,
    },
    HostPort(i32),
    PodAffinity,
    PodAntiAffinity,
    Spread(String),
    Stalled,
    /// A feature that the pod requires.
    AgentLacks(String),
    UnreadableLedger,
    UnreadableTicket,
    /// There is room, but this waiting pod has claimed it.
    Claimed(String),
    /// There is room, but on cards whose pods are being moved away.
    BeingEmptied,
    /// Other members of the pod's group have the cards that would do.
    GroupCards,
    /// The pod's group is on this model.
    GroupModel(String),
    /// This much is left of the namespace's quota of the model.
    ModelQuota {
        model: String,
        left: Mib,
    },
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoNode => f.write_str("no such node"),
            Self::Selector => f.write_str("excluded by the pod's node selector or affinity"),
            Self::Cordoned => f.write_str("cordoned"),
            Self::NotReady => f.write_str("not ready"),
            Self::Taint(key) => write!(f, "taint {} is not tolerated", quote(key)),
            Self::NoAgent | Self::Agent(AgentState::Stopped) => f.write_str("no live vramshare agent"),
            Self::Paused => write!(f, "the agent is paused by the label {}", crate::names::label::PAUSED),
            Self::Agent(AgentState::Starting | AgentState::Serving) => f.write_str("the agent is starting"),
            Self::Agent(AgentState::NoDriver) => f.write_str("the agent cannot reach the NVIDIA driver"),
            Self::Agent(AgentState::NoCards) => f.write_str("the agent has no card to share"),
            Self::Agent(AgentState::WaitingForOldPlugin) => f.write_str("Aliyun's device plugin still runs"),
            Self::Agent(AgentState::Unknown(state)) => {
                write!(f, "the agent is in state {}, which is newer than this release", quote(state))
            }
            Self::Stalled => {
                f.write_str("the agent or the kubelet is stuck: a bound pod has not been given its card")
            }
            Self::AgentLacks(feature) if feature == crate::api::feature::MEMORY_CAP => {
                f.write_str("the namespace requires the memory cap, which is not proved there")
            }
            Self::AgentLacks(feature) if feature == crate::api::feature::COMPUTE_SHARES => {
                f.write_str("the pod has a compute share, and those are off or not proved there")
            }
            Self::AgentLacks(feature) => {
                write!(f, "the agent lacks the feature {}; upgrade it", quote(feature))
            }
            Self::UnreadableLedger => f.write_str("its GpuNode cannot be read; the agent will repair it"),
            Self::UnreadableTicket => f.write_str(
                "the pod's ticket is from a newer vramshare, or damaged; create the pod again, or upgrade",
            ),
            Self::Resting => f.write_str("resting for a few seconds, as the kubelet has just rejected a pod"),
            Self::ClaimNotReady(claim) => {
                write!(f, "volume claim {} is missing or has no volume", quote(claim))
            }
            Self::VolumeElsewhere(claim) => write!(f, "the volume of claim {} is elsewhere", quote(claim)),
            Self::SchedulerRefused => {
                f.write_str("refused by the scheduler (see the pod's FailedScheduling events)")
            }
            Self::Cards(shortfall) => shortfall.fmt(f),
            Self::Claimed(pod) if pod.is_empty() => {
                f.write_str("its free memory is claimed by a pod of another namespace")
            }
            Self::Claimed(pod) => write!(f, "its free memory is claimed by pod {}", pod.escape_debug()),
            Self::BeingEmptied => f.write_str("its cards are being emptied"),
            Self::GroupCards => {
                f.write_str("other members of its group have the cards, and each needs its own")
            }
            Self::GroupModel(model) => write!(f, "its group keeps to one model, {model}"),
            Self::ModelQuota { model, left } => {
                write!(f, "the namespace has {left} left of its quota of {model}")
            }
            Self::PodLimit(pods) => write!(f, "at its limit of {pods} pods"),
            Self::Resource { name, need, free } => {
                let need = Resources::show(name, *need, Mib::from_bytes_up);
                let free = Resources::show(name, *free, Mib::from_bytes_down);
                write!(f, "not enough {} (needs {need}, {free} free)", name.escape_debug())
            }
            Self::HostPort(port) => write!(f, "host port {port} is taken"),
            Self::PodAffinity => f.write_str("the pod's affinity to other pods is not met"),
            Self::PodAntiAffinity => f.write_str("excluded by a pod anti-affinity"),
            Self::Spread(key) => write!(f, "would break the pod's spread over {}", quote(key)),
        }
    }
}

impl Reason {
    /// Whether the node's cards would do, but for the pods that have booked or claimed them.
    pub fn is_full(&self) -> bool {
        matches!(self, Self::Cards(shortfall) if shortfall.is_for_now()) || self.is_claimed()
    }

    pub fn is_claimed(&self) -> bool {
        matches!(self, Self::Claimed(_) | Self::BeingEmptied)
    }

    pub(crate) fn hide_others(&mut self, namespace: &str) {
        if matches!(self, Self::Claimed(pod) if pod.split('/').next() != Some(namespace)) {
            *self = Self::Claimed(String::new());
        }
    }

    /// Whether two reasons differ in their numbers at most.
    pub(super) fn is_like(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Cards(a), Self::Cards(b)) => discriminant(a) == discriminant(b),
            (Self::Resource { name: a, .. }, Self::Resource { name: b, .. }) => a == b,
            (Self::PodLimit(_), Self::PodLimit(_)) | (Self::Claimed(_), Self::Claimed(_)) => true,
            _ => self == other,
        }
    }

    /// Among like reasons, higher for the node that comes closer to fitting.
    pub(super) fn closeness(&self) -> (usize, u64) {
        match self {
            Self::Cards(Shortfall::Full { fitting, free, .. }) => (*fitting, free.get()),
            Self::Cards(Shortfall::NoCompute { free, .. }) => (0, free.millionths().into()),
            Self::Cards(Shortfall::TooSmall { largest }) => (0, largest.get()),
            Self::Cards(Shortfall::TooFewCards { matching }) => (*matching, 0),
            Self::Resource { free, .. } => (0, *free),
            _ => (0, 0),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub request: Request,
    /// Each GPU node that cannot take the pod.
    pub nodes: Vec<(String, Reason)>,
}

impl Refusal {
    pub(crate) const NO_NODES: &str =
        "; no node has a vramshare agent (label GPU nodes vramshare.io/enabled=true)";

    /// For the pod's own namespace, which has no business with the names of others' pods.
    pub fn for_tenant(mut self, namespace: &str) -> Self {
        self.nodes.iter_mut().for_each(|(_, reason)| reason.hide_others(namespace));
        self
    }

    /// The nodes, grouped by reason. The largest group is first, and in each the node closest to fitting.
    pub fn groups(&self) -> Vec<Vec<&(String, Reason)>> {
        let mut groups: Vec<Vec<&(String, Reason)>> = Vec::new();
        for node in &self.nodes {
            match groups.iter_mut().find(|group| group[0].1.is_like(&node.1)) {
                Some(group) => group.push(node),
                None => groups.push(vec![node]),
            }
        }
        groups.iter_mut().for_each(|group| group.sort_by_key(|(_, reason)| Reverse(reason.closeness())));
        groups.sort_by_key(|group| Reverse(group.len()));
        groups
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut summary = Summary::new(&self.request);
        self.nodes.iter().for_each(|(node, reason)| summary.add(node, reason.clone()));
        summary.fmt(f)
    }
}
