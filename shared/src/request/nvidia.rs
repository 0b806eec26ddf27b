//! `nvidia.com/gpu` and `nvidia.com/mig-…`, as NVIDIA's plugin means them.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::{Denial, Reading, Source, memory};
use crate::{
    api::{Amount, Slices},
    containers::{all_containers, effective},
    names::resource::{NVIDIA_GPU, NVIDIA_MIG, is_nvidias},
    quantity,
    text::quote,
};

/// Those of NVIDIA's resources that the pod asks for.
pub(super) fn asked(source: Source<'_>) -> impl Iterator<Item = &str> {
    let lists =
        all_containers(source.spec).flat_map(|it| &it.resources).flat_map(|it| [&it.limits, &it.requests]);
    let asked = lists
        .flatten()
        .flatten()
        .filter(|(name, count)| is_nvidias(name) && quantity::units(&count.0) != Ok(0));
    asked.map(|(name, _)| name.as_str()).unique()
}

/// Whole cards, slices, or as many shares of the size that `other` has.
pub(super) fn read(source: Source<'_>, other: Option<Reading>) -> Result<Option<Reading>, Denial> {
    let mut resources = asked(source);
    let Some(resource) = resources.next() else { return Ok(other) };
    let profile = resource.strip_prefix(NVIDIA_MIG);
    if let Some(second) = resources.next().or(profile.and(other.as_ref()).map(|other| other.field)) {
        return Err(Denial(format!(
            "the pod asks both for {} and for {}, but its containers share the same cards; keep one of the two",
            quote(resource),
            quote(second)
        )));
    }
    let mut counts = BTreeMap::new();
    for container in all_containers(source.spec) {
        let within = |denial| memory::within(container, denial);
        let field = memory::field(container, resource).map_err(within)?;
        if let Some(field) = field.filter(|field| quantity::units(field.text) != Ok(0)) {
            counts.insert(container.name.as_str(), field.cards().map_err(within)?);
        }
    }
    let is_read = other.as_ref().is_some_and(|other| other.asked.consumes(NVIDIA_GPU));
    let Some(&cards) = counts.values().max().filter(|_| !is_read) else { return Ok(other) };
    let has_a_share =
        |name: &&str| other.as_ref().is_some_and(|other| other.asked.shares.contains_key(*name));
    if let Some(other) = other.as_ref().filter(|_| !counts.keys().all(has_a_share)) {
        return Err(Denial(format!(
            "a pod's containers share the same cards, but {NVIDIA_GPU} asks for whole ones in a container that {} gives no \
             share; give it one, or move it to a pod of its own",
            other.field
        )));
    }
    let at_once = effective(source.spec, |container| counts.contains_key(container.name.as_str()).into());
    if other.is_none() && at_once > 1 {
        return Err(Denial(format!(
            "{at_once} containers each ask for {}, and would be given the same cards; move them to pods of their own, or ask \
             for shares",
            resource.escape_debug()
        )));
    }
    let field = if profile.is_some() { "nvidia.com/mig-…" } else { NVIDIA_GPU };
    let mut reading = other.unwrap_or_else(|| Reading::common(field, Amount::Whole, counts.keys().copied()));
    (reading.asked.request.cards, reading.asked.consumed) = (cards, vec![resource.to_owned()]);
    reading.asked.request.selector.slices = profile.map(|profile| Slices::Profile(profile.to_owned()));
    Ok(Some(reading))
}
