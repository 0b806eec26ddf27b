//! One entry of the ledger.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use litemap::LiteMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    compute::Compute,
    request::{Amount, Request},
    stretch::Stretch,
    suspension::Suspension,
    unknown::UnknownFields,
    violation::{Uncapped, Violation},
};
use crate::Mib;

/// Memory by card UUID. Most have one entry, for which a `BTreeMap` takes ten times the room.
pub type Shares = LiteMap<String, Mib>;

/// Memory held for one pod.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-preserve-unknown-fields" = true))]
pub struct Reservation {
    pub id: String,
    pub namespace: String,
    /// MiB by card UUID.
    #[schemars(with = "BTreeMap<String, Mib>")]
    pub cards: Shares,
    /// Whether the pod holds its cards alone, whatever their capacity becomes.
    #[serde(default, skip_serializing_if = "is_default")]
    pub exclusive: bool,
    /// Its share of each card's time, in millionths.
    #[serde(default, skip_serializing_if = "is_default")]
    pub compute: Compute,
    /// The pod's priority.
    #[serde(default, skip_serializing_if = "is_default")]
    pub priority: i32,
    /// When it was made.
    pub at: MicroTime,
    /// Until it starts: a digest of the pod's controller or labels. The pod may not exist yet, so this and the
    /// next two fields stand in for it.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub owner: String,
    /// Until it starts: the pod's CPU request.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cpu_milli: u64,
    /// Until it starts: the pod's request for the node's own memory.
    #[serde(default, skip_serializing_if = "Mib::is_zero")]
    pub memory_mib: Mib,
    /// When the reconciler began to take it back. The memory stays held until the pod is known not to be bound.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub withdrawn_at: Option<MicroTime>,
    /// The pod whose containers were given the cards. Its presence marks the reservation as started.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod: Option<PodRef>,
    /// The scheduler does not count this memory: the webhook never saw the pod, or the pod was force-deleted and
    /// its containers still run.
    #[serde(default, skip_serializing_if = "is_default")]
    pub uncounted: bool,
    /// The pod was bound with no reservation here, or a withdrawn one. A change of the node's labels that shuts it
    /// out may be under way, so the agent waits for the reconciler to confirm the pod.
    #[serde(default, skip_serializing_if = "is_default")]
    pub unplanned: bool,
    /// Set while the pod is outside its share for longer than the grace period, or while that card is short.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub violation: Option<Box<Violation>>,
    /// Set while a pod that is to be capped is not: StartedWithout, FilesLost or Bypassed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub uncapped: Option<Uncapped>,
    #[serde(flatten)]
    pub stretch: Stretch,
    /// The MiB that the pod has been lent beyond its size, by card UUID.
    #[serde(default, skip_serializing_if = "Shares::is_empty")]
    #[schemars(with = "BTreeMap<String, Mib>")]
    pub loans: Shares,
    /// The pod uses all of a loan, and the card has less unbooked memory than it has lent.
    #[serde(default, skip_serializing_if = "is_default")]
    pub recalled: bool,
    /// While it is recalled: the pod has had no work for a minute.
    #[serde(default, skip_serializing_if = "is_default")]
    pub idle: bool,
    /// The pod has asked to borrow or to be resized, and its containers started with no means to.
    #[serde(default, skip_serializing_if = "is_default")]
    pub fixed: bool,
    #[serde(flatten)]
    pub suspension: Suspension,
    #[serde(flatten)]
    #[schemars(skip)]
    pub unknown: UnknownFields,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct PodRef {
    pub name: String,
    pub uid: String,
}

/// A pod that uses a card, and has no share.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Stray {
    pub namespace: String,
    pub pod: PodRef,
    pub violation: Violation,
}

impl Reservation {
    pub fn new(id: &str, namespace: &str, cards: Shares, now: Timestamp) -> Self {
        Self {
            id: id.to_owned(),
            namespace: namespace.to_owned(),
            cards,
            exclusive: false,
            compute: Compute::default(),
            priority: 0,
            // Cut to what is stored, so that a reservation equals itself after a round trip.
            at: MicroTime(Timestamp::from_microsecond(now.as_microsecond()).unwrap_or(now)),
            owner: String::new(),
            cpu_milli: 0,
            memory_mib: Mib::ZERO,
            withdrawn_at: None,
            pod: None,
            uncounted: false,
            unplanned: false,
            violation: None,
            uncapped: None,
            stretch: Stretch::default(),
            loans: Shares::new(),
            recalled: false,
            idle: false,
            fixed: false,
            suspension: Suspension::default(),
            unknown: UnknownFields::default(),
        }
    }

    /// Takes on what a request says beside its sizes. The first release erases both from the ledger.
    pub fn follow(&mut self, request: &Request) {
        self.exclusive |= request.amount == Amount::Whole;
        self.compute = request.compute;
    }

    pub fn on(&self, uuid: &str) -> Mib {
        self.cards.get(uuid).copied().unwrap_or_default()
    }

    pub fn total(&self) -> Mib {
        self.cards.values().copied().sum()
    }

    pub fn is_started(&self) -> bool {
        self.pod.is_some()
    }

    pub fn is_withdrawn(&self) -> bool {
        self.withdrawn_at.is_some()
    }

    /// The UID of the pod that started it.
    pub fn uid(&self) -> Option<&str> {
        self.pod.as_ref().map(|pod| pod.uid.as_str())
    }
}

pub(super) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
