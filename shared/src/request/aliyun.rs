//! What Alibaba's own cloud adds to `aliyun.com/gpu-mem`.

use super::{Asked, Denial, Source, values::Field};
use crate::{
    Mib, Unit,
    containers::{all_containers, resource_of},
    names::{
        annotation,
        resource::{ALIYUN_COUNT, ALIYUN_MEM},
    },
};

const CORES: &str = "aliyun.com/gpu-core.percentage";
/// They give a pod nothing, and would keep it waiting.
pub(super) const IDLE_RESOURCES: [&str; 2] = [ALIYUN_COUNT, CORES];

/// The pod's label of that name: over how many cards its memory is divided.
pub(super) fn cards(source: Source<'_>) -> Result<u8, Denial> {
    Field::get(source.labels, ALIYUN_COUNT).map_or(Ok(1), Field::cards)
}

pub(super) fn divide(size: Mib, cards: u8, unit: Unit) -> Result<Mib, Denial> {
    let units = unit.count(size);
    if !units.is_multiple_of(cards.into()) {
        return Err(Denial(format!(
            "the label {ALIYUN_COUNT} divides {ALIYUN_MEM}: {units} among {cards} cards; ask for a multiple of {cards}"
        )));
    }
    Ok(unit.size(units / u64::from(cards)))
}

pub(super) fn check_resources(source: Source<'_>, asked: Option<&mut Asked>) -> Result<(), Denial> {
    let has = |key| {
        all_containers(source.spec)
            .any(|container| resource_of(container, key).is_some_and(|text| text != "0"))
    };
    let count = format!(
        "the resource {ALIYUN_COUNT} gives no cards, under Aliyun or here; ask for them with the annotation {}",
        annotation::CARDS
    );
    let Some(asked) = asked else { return if has(ALIYUN_COUNT) { Err(Denial(count)) } else { Ok(()) } };
    asked.warnings.extend(has(ALIYUN_COUNT).then_some(count));
    asked.warnings.extend(
        has(CORES)
            .then(|| format!("{CORES} is removed; ask for the card's time with {}", annotation::COMPUTE)),
    );
    Ok(())
}
