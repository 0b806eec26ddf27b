//! The ticket: what the webhook decided about a pod, kept where nobody can change it.
//!
//! Annotations and labels can be edited, so they only show a copy. The ticket is a variable of the pod's first GPU
//! container, and therefore part of the immutable spec.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::PodSpec;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    affinity::Terms,
    request::{Amount, Request},
};
use crate::{
    Mib,
    containers::{all_containers, charged, resource_of},
    names::{env, resource},
    quantity,
};

/// Raised only for a change that an earlier release would misread. A need that an agent must not ignore is a
/// [requirement](Request::requires), and any other field is simply added.
pub const VERSION: u64 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Ticket {
    /// The first release wrote none, which means 1. It is 0 on a ticket that could not be read.
    #[serde(default = "first_version")]
    pub version: u64,
    pub id: String,
    pub request: Request,
    /// Each GPU container's own share.
    pub shares: BTreeMap<String, Amount>,
    #[serde(rename = "steering")]
    pub terms: Terms,
    /// By container, the resources that the webhook changed. A copy of the pod is restored from this before it is
    /// read again.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub replaced: BTreeMap<String, BTreeMap<String, Replacement>>,
    /// The `minDomains` of the pod's spread rules, by position. Our terms show the scheduler one node, so it would
    /// always find too few domains; the webhook moves the numbers here, and the picker applies them.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub min_domains: BTreeMap<usize, i32>,
    /// For a pod that had its request under `requests`: what it had under `limits`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub written_limit: Option<Mib>,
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

fn first_version() -> u64 {
    1
}

impl Ticket {
    /// A ticket on which nothing has been decided yet.
    pub fn new(id: &str, request: Request) -> Self {
        let (shares, terms, replaced, min_domains) = Default::default();
        Self {
            version: VERSION,
            id: id.to_owned(),
            request,
            shares,
            terms,
            replaced,
            min_domains,
            written_limit: None,
        }
    }

    /// A pod's ticket. Of one that is not [readable](Self::is_readable), as after a rollback, it is as much as the
    /// rest of the pod shows: enough to keep its labels and its memory, and not enough to place it.
    pub fn of(spec: &PodSpec) -> Option<Self> {
        let mut variables = all_containers(spec).flat_map(|container| container.env.iter().flatten());
        let text = variables.find(|variable| variable.name == env::TICKET)?.value.as_ref()?;
        let read = serde_json::from_str::<Self>(text).ok();
        let ticket = read.filter(|ticket| ticket.is_readable() && ticket.request.is_sane());
        ticket.or_else(|| Self::salvage(text, spec)).filter(Self::has_plain_id)
    }

    pub fn is_readable(&self) -> bool {
        (1..=VERSION).contains(&self.version)
    }

    fn salvage(text: &str, spec: &PodSpec) -> Option<Self> {
        let stored: Value = serde_json::from_str(text).unwrap_or_default();
        let (id, terms) = match Terms::of(spec) {
            Some(from_affinity) => from_affinity,
            None => (stored["id"].as_str()?.to_owned(), Terms::default()),
        };
        let cards = stored["request"]["cards"].as_u64().unwrap_or(1).clamp(1, Request::MAX_CARDS.into());
        let on_each_card = |size: Mib| Amount::Memory(Mib::new(size.get().div_ceil(cards).max(1)));
        let shares = all_containers(spec).filter_map(|container| {
            let bytes = quantity::units(resource_of(container, resource::GPU_MEM)?).ok()?;
            Some((container.name.clone(), on_each_card(Mib::from_bytes_up(bytes))))
        });
        let request = Request { cards: cards as u8, ..Request::of(on_each_card(charged(spec))) };
        Some(Self { version: 0, shares: shares.collect(), terms, ..Self::new(&id, request) })
    }

    /// A pod outside the webhook's reach can carry any ticket, and ids end up in node labels.
    fn has_plain_id(&self) -> bool {
        (1..=32).contains(&self.id.len()) && self.id.bytes().all(|b| b.is_ascii_alphanumeric())
    }
}

/// A reservation id. Ids sort by time, which orders waiting pods that were created in the same second.
pub fn new_id(now: Timestamp, random: u64) -> String {
    format!("{:011x}{:09x}", now.as_millisecond() & 0xfff_ffff_ffff, random >> 28)
}
