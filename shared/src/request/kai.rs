//! KAI Scheduler's annotations.

use super::{Amount, Denial, Reading, Source, native::named_containers, values::Field};

const FRACTION: &str = "gpu-fraction";
const MEMORY: &str = "gpu-memory";
const CARDS: &str = "gpu-fraction-num-devices";
const CONTAINER: &str = "gpu-fraction-container-name";

pub(super) fn read(source: Source<'_>) -> Result<Option<Reading>, Denial> {
    let field = |key| Field::get(source.annotations, key);
    let (key, amount) = match (field(FRACTION), field(MEMORY)) {
        (Some(part), Some(_)) => return Err(part.deny(format!("comes with {MEMORY}"), "keep one of the two")),
        (Some(part), None) => (FRACTION, part.fraction()?.into()),
        (None, Some(size)) => (MEMORY, Amount::Memory(size.mib()?)),
        (None, None) => return Ok(None),
    };
    let containers = match field(CONTAINER) {
        Some(field) => named_containers(source, field)?,
        None => source.spec.containers.iter().take(1).map(|container| container.name.as_str()).collect(),
    };
    let mut reading = Reading::common(key, amount, containers);
    reading.asked.request.cards = field(CARDS).map_or(Ok(1), Field::cards)?;
    if source.labels.contains_key("kai.scheduler/queue") {
        let warning =
            "kai.scheduler/queue is not enforced: use a ResourceQuota on requests.vramshare.io/gpu-mem";
        reading.asked.warnings.push(warning.into());
    }
    Ok(Some(reading))
}
