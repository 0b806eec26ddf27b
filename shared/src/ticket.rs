//! The ticket: what the webhook decided about a pod, kept where nobody can change it.
//!
//! Annotations and labels can be edited, so they only mirror. The ticket is a variable of the pod's first GPU
//! container, and therefore part of the immutable spec.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::PodSpec;
use serde::{Deserialize, Serialize};

use crate::{
    names::{env, label},
    request::{Amount, Request, all_containers},
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Ticket {
    pub id: String,
    pub request: Request,
    /// Each GPU container's own share.
    pub shares: BTreeMap<String, Amount>,
    pub steering: Steering,
    /// By container, the resources that the webhook changed. A copy of the pod is restored from this before it is
    /// read again.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub replaced: BTreeMap<String, BTreeMap<String, Replacement>>,
    /// The `minDomains` of the pod's spread rules, by position. Our terms show the scheduler one node, so it would
    /// always find too few domains; the webhook moves the numbers here, and the picker applies them.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub min_domains: BTreeMap<usize, i32>,
}

/// `None` stands for no such resource.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Replacement {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub was: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub now: Option<String>,
}

/// Which of our affinity terms a pod has.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Steering {
    /// The node of the reserved term, if there was room at admission.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pin: Option<String>,
    /// Absent only on a pod created with `nodeName`, which has no terms at all.
    pub invited: bool,
    pub open: bool,
}

impl Steering {
    /// Whether a node with these labels passes the terms of the pod that has this id.
    pub fn matches(&self, id: &str, node: &str, labels: &BTreeMap<String, String>) -> bool {
        let has = |key: &str| labels.contains_key(key);
        !self.invited
            || (self.pin.as_deref() == Some(node) && has(label::NODE) && !has(&label::revoked(id)))
            || has(&label::invited(id))
            || (self.open && !has(label::INVITE_ONLY))
    }
}

impl Ticket {
    /// A ticket on which nothing has been decided yet.
    pub fn new(id: &str, request: Request) -> Self {
        let (shares, steering, replaced, min_domains) = Default::default();
        Self { id: id.to_owned(), request, shares, steering, replaced, min_domains }
    }

    pub fn of(spec: &PodSpec) -> Option<Self> {
        let variables = all_containers(spec).flat_map(|container| container.env.iter().flatten());
        let mut values = variables.filter(|variable| variable.name == env::TICKET);
        let ticket: Self = values.find_map(|variable| serde_json::from_str(variable.value.as_ref()?).ok())?;
        ticket.is_sane().then_some(ticket)
    }

    /// A pod outside the webhook's reach can carry any ticket, and ids end up in node labels.
    fn is_sane(&self) -> bool {
        let id_is_plain =
            (1..=32).contains(&self.id.len()) && self.id.bytes().all(|b| b.is_ascii_alphanumeric());
        id_is_plain && (1..=Request::MAX_CARDS).contains(&self.request.cards)
    }
}

/// A reservation id. Ids sort by time, which orders waiting pods that were created in the same second.
pub fn new_id(now: Timestamp, random: u64) -> String {
    format!("{:011x}{:09x}", now.as_millisecond() & 0xfff_ffff_ffff, random >> 28)
}
