//! What a pod asks for.
//!
//! Each spelling has a small reader that yields a [`Reading`]. [`read`] checks that the readings agree and joins
//! them into one [`Request`]; nothing after it knows which spelling was used.

mod hami;
mod kai;
mod kubeshare;
mod memory;
mod native;
mod selector;
mod values;

use std::{collections::BTreeMap, fmt, str::FromStr};

use k8s_openapi::api::core::v1::{Container, Pod, PodSpec};
use serde::{Deserialize, Serialize};

pub use self::selector::{CardSelector, ModelPattern};
use crate::{Fraction, Mib, Unit, names::resource::GPU_MEM, quantity, text::count};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Request {
    /// How much of each card.
    pub amount: Amount,
    /// How many distinct cards, all on one node.
    pub cards: u8,
    #[serde(default, skip_serializing_if = "CardSelector::is_any")]
    pub selector: CardSelector,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub policy: Option<Policy>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group: Option<Group>,
}

impl Request {
    pub const MAX_CARDS: u8 = 32;

    /// `amount` of any one card.
    pub fn of(amount: Amount) -> Self {
        Self { amount, cards: 1, selector: CardSelector::default(), policy: None, group: None }
    }

    /// Whether the scheduler's own sum of `vramshare.io/gpu-mem` says all there is to say on a one-card node.
    pub fn is_plain(&self) -> bool {
        matches!(self.amount, Amount::Memory(_))
            && self.cards == 1
            && self.selector.is_any()
            && self.group.is_none()
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.amount, self.cards) {
            (Amount::Memory(size), 1) => write!(f, "{size} on one card"),
            (Amount::Memory(size), n) => write!(f, "{size} on each of {n} cards"),
            (Amount::Fraction(part), 1) => write!(f, "{part} of one card"),
            (Amount::Fraction(part), n) => write!(f, "{part} of each of {n} cards"),
            (Amount::Whole, n) => f.write_str(&count(n.into(), "whole card")),
        }?;
        if self.selector.is_any() { Ok(()) } else { write!(f, " ({})", self.selector) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Amount {
    #[serde(rename = "mib")]
    Memory(Mib),
    #[serde(rename = "millionths")]
    Fraction(Fraction),
    /// The whole card, held alone.
    Whole,
}

impl Amount {
    /// The size on a card that can hand out `capacity`.
    pub fn on(self, capacity: Mib) -> Mib {
        match self {
            Self::Memory(size) => size,
            Self::Fraction(part) => part.of(capacity),
            Self::Whole => capacity,
        }
    }
}

impl From<Fraction> for Amount {
    fn from(part: Fraction) -> Self {
        if part == Fraction::ONE { Self::Whole } else { Self::Fraction(part) }
    }
}

/// How to choose among the cards that fit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Policy {
    /// Leave the memory that the cluster's usual requests can best use.
    #[default]
    Fragmentation,
    /// Best fit: the fullest card.
    Pack,
    /// The emptiest card.
    Spread,
}

impl FromStr for Policy {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim().to_ascii_lowercase().as_str() {
            "fragmentation" => Ok(Self::Fragmentation),
            "pack" | "binpack" => Ok(Self::Pack),
            "spread" => Ok(Self::Spread),
            _ => Err("write pack, spread or fragmentation"),
        }
    }
}

/// Pods of one namespace that start together or not at all.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Group {
    pub name: String,
    /// How many members must fit before any is placed.
    pub size: u32,
}

/// The cluster's settings that bear on reading a request.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Spellings {
    pub aliyun_unit: Unit,
    pub hami: bool,
    pub kai: bool,
}

/// Why a pod is denied: the cause, and the fix.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Denial(pub String);

/// A request, with what the webhook needs to rewrite the pod that made it.
#[derive(Clone, Debug, PartialEq)]
pub struct Asked {
    pub request: Request,
    /// Each GPU container's own share.
    pub shares: BTreeMap<String, Amount>,
    /// Whether the shares are sizes that add up to the request. Otherwise the containers hold it in common.
    pub itemised: bool,
    /// Resources that were read and that no node of ours advertises.
    pub consumed: &'static [&'static str],
    /// The number written for `aliyun.com/gpu-mem`, where that was the spelling.
    pub aliyun_units: Option<u64>,
    pub warnings: Vec<String>,
}

impl Asked {
    /// Removes the consumed resources from a pod, as the webhook will, so that the picker does not look for them.
    pub fn consume(&self, pod: &mut Pod) {
        let Some(spec) = &mut pod.spec else { return };
        let containers = spec.init_containers.iter_mut().flatten().chain(&mut spec.containers);
        let lists = containers.flat_map(|c| &mut c.resources).flat_map(|r| [&mut r.limits, &mut r.requests]);
        lists.flatten().for_each(|list| list.retain(|name, _| !self.consumed.contains(&name.as_str())));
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
        let asked =
            Asked { request, shares, itemised, consumed: &[], aliyun_units: None, warnings: Vec::new() };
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

/// Reads a pod's request. `None` means that it asks for no share.
pub fn read(pod: &Pod, spellings: Spellings) -> Result<Option<Asked>, Denial> {
    static NONE: BTreeMap<String, String> = BTreeMap::new();
    let Some(spec) = &pod.spec else { return Ok(None) };
    let source = Source {
        spec,
        labels: pod.metadata.labels.as_ref().unwrap_or(&NONE),
        annotations: pod.metadata.annotations.as_ref().unwrap_or(&NONE),
    };
    let mut warnings = native::check_keys(source)?;

    let readings = [
        memory::read(source, spellings.aliyun_unit)?,
        native::read_fraction(source)?,
        kubeshare::read(source)?,
        if spellings.hami { hami::read(source)? } else { None },
        if spellings.kai { kai::read(source)? } else { None },
    ];
    let mut joined = None;
    for reading in readings.into_iter().flatten() {
        joined = Some(match joined {
            None => reading,
            Some(first) => join(first, reading)?,
        });
    }
    let Some(mut asked) = native::refine(source, joined)? else { return Ok(None) };
    if asked.shares.is_empty() {
        return Err(Denial(
            "the pod asks for a GPU share but has no container to give it to; add one".into(),
        ));
    }
    native::check_rivals(source, &asked)?;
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
    first.asked.warnings.extend(second.asked.warnings);
    if first.asked.consumed.is_empty() {
        first.asked.consumed = second.asked.consumed;
    }
    Ok(first)
}

/// Init containers and then the others: the order in which the kubelet allocates devices.
pub fn all_containers(spec: &PodSpec) -> impl Iterator<Item = &Container> {
    spec.init_containers.iter().flatten().chain(&spec.containers)
}

/// Whether an init container keeps running beside the others.
pub fn is_sidecar(init: &Container) -> bool {
    init.restart_policy.as_deref() == Some("Always")
}

/// A container's limit for a resource, or else its request.
pub fn resource_of<'a>(container: &'a Container, resource: &str) -> Option<&'a str> {
    let resources = container.resources.as_ref()?;
    let mut lists = [&resources.limits, &resources.requests].into_iter().flatten();
    lists.find_map(|list| list.get(resource)).map(|quantity| quantity.0.as_str())
}

/// A pod's `vramshare.io/gpu-mem`, as the scheduler and the kubelet count it.
pub fn charged(spec: &PodSpec) -> Mib {
    let bytes =
        |container: &Container| resource_of(container, GPU_MEM).and_then(|text| quantity::units(text).ok());
    Mib::from_bytes_up(effective(spec, |container| bytes(container).unwrap_or(0)))
}

/// Kubernetes' rule for a pod's effective request: the most that is needed at any one time. Init containers run
/// one by one, each beside the sidecars that started before it; then all sidecars and containers run together.
pub fn effective(spec: &PodSpec, need: impl Fn(&Container) -> u64) -> u64 {
    let (mut sidecars, mut peak) = (0u64, 0u64);
    for init in spec.init_containers.iter().flatten() {
        let with_this = sidecars.saturating_add(need(init));
        peak = peak.max(with_this);
        if is_sidecar(init) {
            sidecars = with_this;
        }
    }
    spec.containers.iter().map(need).fold(sidecars, u64::saturating_add).max(peak)
}
