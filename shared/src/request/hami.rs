//! HAMi's `nvidia.com/` resources and annotations.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::Container;

use super::{Asked, Denial, Reading, Source, memory, values::Field};
use crate::{
    Fraction, Mib,
    api::{Amount, CardSelector, Compute, ModelPattern},
    containers::{all_containers, effective, resource_of},
    names::resource::NVIDIA_GPU,
    quantity,
};

pub(super) const MEMORY: &str = "nvidia.com/gpumem";
const PERCENTAGE: &str = "nvidia.com/gpumem-percentage";
const CORES: &str = "nvidia.com/gpucores";
const PRIORITY: &str = "nvidia.com/priority";
pub(super) const SELECTORS: [&str; 4] = [
    "nvidia.com/use-gputype",
    "nvidia.com/nouse-gputype",
    "nvidia.com/use-gpuuuid",
    "nvidia.com/nouse-gpuuuid",
];
pub(super) const CARD_POLICY: &str = "hami.io/gpu-scheduler-policy";
pub(super) const NODE_POLICY: &str = "hami.io/node-scheduler-policy";
const MODE: &str = "nvidia.com/vgpu-mode";
/// The items of a policy list that name no order of ours. A pod's cards are always the best-connected, which counts NUMA too.
const OTHER_POLICIES: [&str; 3] = ["topology-aware", "numa", "mutex"];
/// No node of ours has these.
pub const RESOURCES: [&str; 5] = [NVIDIA_GPU, MEMORY, PERCENTAGE, CORES, PRIORITY];

pub(super) fn read(source: Source<'_>) -> Result<Option<Reading>, Denial> {
    let has = |key| all_containers(source.spec).any(|container| resource_of(container, key).is_some());
    // `nvidia.com/gpu` alone is for NVIDIA's plugin, or for our reader of it.
    if ![MEMORY, PERCENTAGE, CORES].into_iter().any(has) {
        return Ok(None);
    }

    let (mut shares, mut counts) = (BTreeMap::new(), BTreeSet::new());
    for container in all_containers(source.spec) {
        if let Some((amount, cards)) =
            share_of(container).map_err(|denial| memory::within(container, denial))?
        {
            shares.insert(container.name.clone(), amount);
            counts.insert(cards);
        }
    }
    if shares.is_empty() {
        return Ok(None);
    }
    let amount = total(source, &shares)?;
    let mut reading = Reading::new(MEMORY, amount, shares, matches!(amount, Amount::Memory(_)));
    reading.asked.capped_by = Some("HAMi");
    let asked = &mut reading.asked;
    asked.consumed = RESOURCES.map(String::from).into();
    asked.request.cards = counts.last().copied().unwrap_or(1);
    if counts.len() > 1 {
        let cards = asked.request.cards;
        asked.warnings.push(format!("{NVIDIA_GPU} differs by container; each gets the same {cards} cards"));
    }
    let has_both = |container| [MEMORY, PERCENTAGE].iter().all(|key| resource_of(container, key).is_some());
    if all_containers(source.spec).any(has_both) {
        asked.warnings.push(format!("{PERCENTAGE} is ignored in a container that has {MEMORY}"));
    } else if has(MEMORY) && amount == Amount::Whole {
        asked.warnings.push(format!("{MEMORY}: 0 means not set, so whole cards are booked"));
    }
    let cores = effective(source.spec, |container| {
        let cores = resource_of(container, CORES).filter(|_| asked.shares.contains_key(&container.name));
        cores.and_then(|text| quantity::units(text).ok()).unwrap_or(0)
    });
    read_annotations(source, asked)?;
    let is_mutex = Field::get(source.annotations, CARD_POLICY)
        .is_some_and(|field| field.list().is_ok_and(|it| it.contains(&"mutex")));
    if cores >= 100 || is_mutex {
        hold_alone(asked);
    }
    let part = Fraction::from_millionths(u128::from(cores) * 10_000).filter(|_| cores < 100);
    // 0 is the high priority, and 1 the default.
    let mut priorities = all_containers(source.spec).filter_map(|container| resource_of(container, PRIORITY));
    let is_high = priorities.any(|text| quantity::units(text) == Ok(0));
    if is_high && part.is_none() && asked.request.amount != Amount::Whole {
        asked.warnings.push(format!(
            "{PRIORITY} is not enforced: it needs a guarantee, so add {CORES}, or use vramshare.io/latency"
        ));
    }
    asked.add_compute(CORES, Compute { critical: is_high && part.is_some(), ..Compute::new(part, part) })?;
    Ok(Some(reading))
}

/// The whole card is booked, and each container keeps its own size.
fn hold_alone(asked: &mut Asked) {
    if let Amount::Memory(size) = asked.request.amount {
        asked.request.selector.min_mib = size;
    }
    (asked.request.amount, asked.itemised) = (Amount::Whole, false);
}

pub(super) fn read_annotations(source: Source<'_>, asked: &mut Asked) -> Result<(), Denial> {
    let field = |key| Field::get(source.annotations, key);
    if let Some(mode) = field(MODE).filter(|mode| !mode.text.contains("hami-core")) {
        return Err(mode.deny(
            "asks for a mode of HAMi's own",
            "remove it, and for a MIG slice add the annotation vramshare.io/isolated: \"true\"",
        ));
    }
    asked.request.selector = CardSelector::read(SELECTORS.map(field), ModelPattern::substring)?;
    let policy = |key| {
        let Some(field) = field(key) else { return Ok(None) };
        let first = field.list()?.into_iter().find(|item| !OTHER_POLICIES.contains(item));
        first.map(|text| Field { key, text }.policy()).transpose()
    };
    let (card, node) = (policy(CARD_POLICY)?, policy(NODE_POLICY)?);
    asked.request.policy = card.or(node);
    if card.is_some() && node.is_some() && card != node {
        asked.warnings.push(format!("{NODE_POLICY} is ignored: {CARD_POLICY} chooses both node and card"));
    }
    Ok(())
}

fn share_of(container: &Container) -> Result<Option<(Amount, u8)>, Denial> {
    // HAMi reads 0 as not set, which templates rely on.
    let field = |key| {
        Ok::<_, Denial>(memory::field(container, key)?.filter(|field| quantity::units(field.text) != Ok(0)))
    };
    let cards = field(NVIDIA_GPU)?.map(Field::cards).transpose()?;
    if cards.is_none() && resource_of(container, NVIDIA_GPU).is_some() {
        return Ok(None);
    }
    let cores = field(CORES)?.map(|field| field.integer("50")).transpose()?;
    let amount = match (field(MEMORY)?, field(PERCENTAGE)?) {
        (Some(size), _) => Amount::Memory(size.mib()?),
        (None, Some(percent)) => part(percent.within(1..=100, "50")? * 10_000)?,
        (None, None) if cards.is_some() || cores.is_some() => Amount::Whole,
        (None, None) => return Ok(None),
    };
    Ok(Some((amount, cards.unwrap_or(1))))
}

fn total(source: Source<'_>, shares: &BTreeMap<String, Amount>) -> Result<Amount, Denial> {
    let sizes = shares.values().filter(|amount| matches!(amount, Amount::Memory(_))).count();
    let sum = effective(source.spec, |container| match shares.get(&container.name) {
        Some(Amount::Memory(size)) => size.get(),
        Some(_) if sizes > 0 => 0,
        Some(Amount::Fraction(part)) => part.millionths().into(),
        Some(Amount::Whole) => Fraction::ONE.millionths().into(),
        None => 0,
    });
    match sizes {
        0 => part(sum),
        _ if shares.values().any(|amount| *amount == Amount::Whole) => Err(Denial(format!(
            "a pod's containers share the same cards, and one asks for all of each; give it {MEMORY} too"
        ))),
        // Vetting adds the percentages, once it knows the cards.
        _ => Ok(Amount::Memory(Mib::new(sum))),
    }
}

fn part(millionths: u64) -> Result<Amount, Denial> {
    Fraction::from_millionths(millionths.into()).map(Amount::from).ok_or_else(|| {
        Denial(format!(
            "a pod's containers share the same cards, and these ask for {}% of each; give each a {PERCENTAGE} so \
             that they add up to 100 at most",
            millionths / 10_000
        ))
    })
}
