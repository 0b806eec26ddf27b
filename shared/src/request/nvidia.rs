//! `nvidia.com/gpu`, as NVIDIA's plugin means it.

use std::collections::BTreeMap;

use super::{Denial, Reading, Source, memory};
use crate::{
    api::Amount,
    containers::{all_containers, effective, resource_of},
    names::resource::NVIDIA_GPU,
    quantity,
};

pub(super) fn is_asked(source: Source<'_>) -> bool {
    all_containers(source.spec)
        .any(|it| resource_of(it, NVIDIA_GPU).is_some_and(|count| quantity::units(count) != Ok(0)))
}

/// Whole cards, or as many shares of the size that `other` has.
pub(super) fn read(source: Source<'_>, other: Option<Reading>) -> Result<Option<Reading>, Denial> {
    let mut counts = BTreeMap::new();
    for container in all_containers(source.spec) {
        let within = |denial| memory::within(container, denial);
        let field = memory::field(container, NVIDIA_GPU).map_err(within)?;
        if let Some(field) = field.filter(|field| quantity::units(field.text) != Ok(0)) {
            counts.insert(container.name.as_str(), field.cards().map_err(within)?);
        }
    }
    let is_read = other.as_ref().is_some_and(|other| other.asked.consumed.contains(&NVIDIA_GPU));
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
            "{at_once} containers each ask for {NVIDIA_GPU}, and would be given the same cards; move them to pods of their \
             own, or ask for shares"
        )));
    }
    let mut reading =
        other.unwrap_or_else(|| Reading::common(NVIDIA_GPU, Amount::Whole, counts.keys().copied()));
    (reading.asked.request.cards, reading.asked.consumed) = (cards, &[NVIDIA_GPU]);
    Ok(Some(reading))
}
