//! What a pod asks for.
//!
//! Each spelling has a small reader that yields a [`Reading`]. [`read`] checks that the readings agree and joins
//! them into one [`Request`]; nothing after it knows which spelling was used.

mod aliyun;
mod gang;
mod hami;
mod kai;
mod kubeshare;
mod memory;
mod native;
mod nvidia;
mod selector;
mod unread;
mod values;
mod wish;

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Pod, PodSpec};
use serde::{Deserialize, Serialize};

pub(crate) use self::values::nearest;
pub use self::{
    gang::{Gang, JOB_SET, REPLICATED_JOB},
    hami::RESOURCES as HAMI_RESOURCES,
    native::{is_isolated, loosen, warn_of_refinement},
    unread::warn_of_workload,
    wish::Wish,
};
use crate::{
    Mib, Unit,
    api::{Amount, Compute, Request, ticket::Ticket},
    containers::all_containers,
    names::{
        label,
        resource::{ALIYUN_MEM, NVIDIA_GPU},
    },
};

/// The cluster's settings that bear on reading a request.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Spellings {
    pub aliyun_unit: Unit,
    pub hami: bool,
    pub kai: bool,
    /// Whether `nvidia.com/gpu` and `nvidia.com/mig-…` ask for whole cards and slices of ours.
    #[serde(default)]
    pub nvidia: bool,
}

/// Why a pod is denied: the cause, and the fix.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Denial(pub String);

/// A request, with what the webhook needs to rewrite the pod that made it.
#[derive(Clone, Debug, PartialEq)]
pub struct Asked {
    pub request: Request,
    /// How far it may borrow. Vetting reads our own annotation, and adds the namespace's default.
    pub limit: Option<Mib>,
    /// See [`Ticket::written_limit`].
    pub written_limit: Option<Mib>,
    /// Each GPU container's own share.
    pub shares: BTreeMap<String, Amount>,
    /// Whether the shares are sizes that add up to the request. Otherwise the containers hold it in common.
    pub itemised: bool,
    /// Resources that were read, and are taken off the pod.
    pub consumed: Vec<String>,
    /// Those of them that are left at 0, because a LimitRange wants a limit. Vetting sets it.
    pub zeroed: Vec<String>,
    /// The number written for `aliyun.com/gpu-mem`, where that was the spelling.
    pub aliyun_units: Option<u64>,
    /// The project whose spelling it is, if that one holds a pod to its share.
    pub capped_by: Option<&'static str>,
    /// The field that asks for a share of the cards' time, if one does.
    pub compute_field: Option<&'static str>,
    /// Whether our own memory cap applies. Vetting sets it.
    pub is_capped: bool,
    pub warnings: Vec<String>,
}

impl Asked {
    /// Adds what one more spelling says of the cards' time.
    fn add_compute(&mut self, field: &'static str, more: Compute) -> Result<(), Denial> {
        let (known, first) = (self.request.compute, self.compute_field.unwrap_or(field));
        let critical = known.critical || more.critical;
        let joined = Compute {
            critical,
            ..Compute::new(known.guarantee.or(more.guarantee), known.limit.or(more.limit))
        };
        let differs = |a: Option<_>, b| a.zip(b).is_some_and(|(a, b)| a != b);
        if differs(known.guarantee, more.guarantee) || differs(known.limit, more.limit) {
            return Err(Denial(format!(
                "{first} asks for {known}, but {field} asks for {more}; keep one of the two"
            )));
        }
        if let Some(limit) = joined.limit.filter(|limit| *limit < joined.booked()) {
            return Err(Denial(format!(
                "{first} and {field} guarantee {} of the card's time, but limit it to {limit}; raise the limit",
                joined.booked()
            )));
        }
        (self.request.compute, self.compute_field) = (joined, Some(first).filter(|_| !joined.is_none()));
        Ok(())
    }

    /// The request of the pod that this one was copied from, for the containers that are left.
    pub(crate) fn of_ticket(ticket: &Ticket, spec: &PodSpec) -> Option<Self> {
        let mut shares = ticket.shares.clone();
        shares.retain(|name, _| all_containers(spec).any(|container| container.name == *name));
        let asked = Reading::new("", ticket.request.amount, shares, false).asked;
        let request = Request { group: None, ..ticket.request.clone() };
        (ticket.is_readable() && !asked.shares.is_empty()).then_some(Self { request, ..asked })
    }

    /// The resources that the webhook takes off the pod.
    pub fn removed(&self) -> impl Iterator<Item = &str> {
        self.consumed.iter().map(String::as_str).chain(aliyun::IDLE_RESOURCES)
    }

    pub fn consumes(&self, resource: &str) -> bool {
        self.consumed.iter().any(|name| name == resource)
    }

    /// Removes those resources from a pod, as the webhook will, so that the picker does not look for them.
    pub fn consume(&self, pod: &mut Pod) {
        let Some(spec) = &mut pod.spec else { return };
        let containers = spec.init_containers.iter_mut().flatten().chain(&mut spec.containers);
        let lists = containers.flat_map(|c| &mut c.resources).flat_map(|r| [&mut r.limits, &mut r.requests]);
        lists.flatten().for_each(|list| list.retain(|name, _| self.removed().all(|removed| removed != name)));
    }
}

/// What one spelling says.
struct Reading {
    /// The field to name when spellings disagree.
    field: &'static str,
    asked: Asked,
}

impl Reading {
    /// A request that the named containers hold in common.
    fn common<'a>(
        field: &'static str,
        amount: Amount,
        containers: impl IntoIterator<Item = &'a str>,
    ) -> Self {
        let shares = containers.into_iter().map(|name| (name.to_owned(), amount)).collect();
        Self::new(field, amount, shares, false)
    }

    fn new(field: &'static str, amount: Amount, shares: BTreeMap<String, Amount>, itemised: bool) -> Self {
        let request = Request::of(amount);
        let asked = Asked {
            request,
            limit: None,
            written_limit: None,
            shares,
            itemised,
            consumed: Vec::new(),
            zeroed: Vec::new(),
            aliyun_units: None,
            capped_by: None,
            compute_field: None,
            is_capped: false,
            warnings: Vec::new(),
        };
        Self { field, asked }
    }
}

/// The parts of a pod that readers look at.
#[derive(Clone, Copy)]
struct Source<'a> {
    spec: &'a PodSpec,
    labels: &'a BTreeMap<String, String>,
    annotations: &'a BTreeMap<String, String>,
}

impl<'a> Source<'a> {
    fn of(pod: &'a Pod) -> Option<Self> {
        static NONE: BTreeMap<String, String> = BTreeMap::new();
        Some(Self {
            spec: pod.spec.as_ref()?,
            labels: pod.metadata.labels.as_ref().unwrap_or(&NONE),
            annotations: pod.metadata.annotations.as_ref().unwrap_or(&NONE),
        })
    }
}

/// Whether a pod that has no share of ours may be given a card with no device plugin: by a DRA driver, or by KAI.
pub fn may_have_another_sharer(pod: &Pod) -> bool {
    Source::of(pod).is_some_and(|source| {
        source.spec.resource_claims.iter().flatten().next().is_some()
            || !matches!(kai::read(source), Ok(None))
    })
}

/// Reads a pod's request. `None` means that it asks for no share.
pub fn read(pod: &Pod, spellings: Spellings) -> Result<Option<Asked>, Denial> {
    let Some(source) = Source::of(pod) else { return Ok(None) };
    let mut warnings = native::check_keys(source)?;

    // Such a pod is not for KubeShare's scheduler, and gets whole cards there too.
    let asks_nvidia = spellings.nvidia && nvidia::asked(source).next().is_some();
    if asks_nvidia && source.labels.contains_key(kubeshare::REQUEST) {
        warnings.push(format!("KubeShare's labels are ignored beside {NVIDIA_GPU}"));
    }
    let readings = [
        memory::read(source, spellings.aliyun_unit)?,
        native::read_fraction(source)?,
        if asks_nvidia { None } else { kubeshare::read(source)? },
        if spellings.hami { hami::read(source)? } else { None },
        if spellings.kai { kai::read(source)? } else { None },
    ];
    let mut has_read_hami = readings[3].is_some();
    let mut joined = None;
    for reading in readings.into_iter().flatten() {
        joined = Some(match joined {
            None => reading,
            Some(first) => join(first, reading)?,
        });
    }
    if spellings.nvidia {
        joined = nvidia::read(source, joined)?;
    }
    if let Some(Reading { field: NVIDIA_GPU, asked }) = joined.as_mut().filter(|_| spellings.hami) {
        hami::read_annotations(source, asked)?;
        has_read_hami = true;
    }
    let mut asked = native::refine(source, joined)?;
    aliyun::check_resources(source, asked.as_mut())?;
    let Some(mut asked) = asked else { return Ok(None) };
    warnings.extend(unread::warn(source, has_read_hami, spellings.kai));
    if asked.shares.is_empty() {
        return Err(Denial(
            "the pod asks for a GPU share but has no container to give it to; add one".into(),
        ));
    }
    native::check_rivals(source, &asked)?;
    // Kueue turns this resource into ours, and would count a pod that has both twice.
    if asked.aliyun_units.is_some() && source.labels.contains_key(label::KUEUE_QUEUE) {
        asked.consumed.push(ALIYUN_MEM.into());
    }
    asked.warnings.append(&mut warnings);
    Ok(Some(asked))
}

fn join(mut first: Reading, second: Reading) -> Result<Reading, Denial> {
    let (ours, theirs) = (&mut first.asked.request, second.asked.request);
    if (ours.amount, ours.cards) != (theirs.amount, theirs.cards) {
        return Err(Denial(format!(
            "{} asks for {ours}, but {} asks for {theirs}; keep one of the two",
            first.field, second.field
        )));
    }
    ours.selector.overlay(theirs.selector);
    ours.policy = ours.policy.or(theirs.policy);
    ours.group = ours.group.take().or(theirs.group);
    if let Some(field) = second.asked.compute_field {
        first.asked.add_compute(field, theirs.compute)?;
    }
    first.asked.limit = first.asked.limit.or(second.asked.limit);
    first.asked.capped_by = first.asked.capped_by.or(second.asked.capped_by);
    first.asked.warnings.extend(second.asked.warnings);
    if first.asked.consumed.is_empty() {
        first.asked.consumed = second.asked.consumed;
    }
    Ok(first)
}
