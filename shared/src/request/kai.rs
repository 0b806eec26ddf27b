//! KAI Scheduler's annotations.

use itertools::Itertools;

use super::{Denial, Reading, Source, memory, native::named_containers, values::Field};
use crate::{api::Amount, text::quote};

const FRACTION: &str = "gpu-fraction";
const MEMORY: &str = "gpu-memory";
const CARDS: &str = "gpu-fraction-num-devices";
const CONTAINER: &str = "gpu-fraction-container-name";
/// A container's name follows, then a dot and a field.
pub(super) const BY_CONTAINER: &str = "nvidia.com/container.";
pub(super) const BY_CONTAINER_FIELDS: [&str; 2] = [".gpu-memory.request", ".gpu-memory.limit"];
/// KAI's webhook comes before the meshes', so to it these are never the first container.
const INJECTED: [&str; 6] =
    ["istio-proxy", "linkerd-proxy", "consul-dataplane", "envoy-sidecar", "kuma-sidecar", "envoy"];

pub(super) fn read(source: Source<'_>) -> Result<Option<Reading>, Denial> {
    let field = |key| Field::get(source.annotations, key);
    let nonzero = |key| Field::nonzero(source.annotations, key);
    let named = named_in_keys(source)?;
    let [request, limit] = BY_CONTAINER_FIELDS.map(|end| {
        let (key, text) = source.annotations.get_key_value(&format!("{BY_CONTAINER}{}{end}", named?.text))?;
        Some(Field { key, text })
    });
    let [size, ceiling] = [request, limit].map(|field| field.map(memory::size).transpose());
    let [size, ceiling] = [size?, ceiling?].map(|size| size.filter(|size| !size.is_zero()));
    let (key, amount) = match (nonzero(FRACTION), nonzero(MEMORY), size.or(ceiling)) {
        (Some(part), Some(_), _) => {
            return Err(part.deny(format!("comes with {MEMORY}"), "keep one of the two"));
        }
        (None, Some(old), Some(size)) if old.mib()? != size => {
            return Err(old.deny(format!("differs from the container's {size}"), "keep one of the two"));
        }
        (.., Some(size)) => ("nvidia.com/container.NAME.gpu-memory", Amount::Memory(size)),
        (Some(part), None, None) => (FRACTION, part.fraction()?.into()),
        (None, Some(size), None) => (MEMORY, Amount::Memory(size.mib()?)),
        (None, None, None) => return Ok(None),
    };
    if let Some(field) = request.filter(|_| size.zip(ceiling).is_some_and(|(size, most)| most < size)) {
        return Err(field.deny("is above the limit", "write a size such as 4Gi, and no lower limit"));
    }

    let chosen = named.or(field(CONTAINER));
    let names = || source.spec.containers.iter().map(|container| container.name.as_str());
    let containers = match chosen {
        Some(field) => named_containers(source, field)?,
        None => names().find_or_first(|name| !INJECTED.contains(name)).into_iter().collect(),
    };
    let mut reading = Reading::common(key, amount, containers.iter().copied());
    reading.asked.request.cards = field(CARDS).map_or(Ok(1), Field::cards)?;
    if let ([only], None, true) = (&containers[..], chosen, names().count() > 1) {
        reading
            .asked
            .warnings
            .push(format!("only container {} gets the card; name another in {CONTAINER}", quote(only)));
    }
    if key != FRACTION && field(FRACTION).is_some() {
        reading
            .asked
            .warnings
            .push(format!("{FRACTION} is ignored beside the container's size, as under KAI"));
    }
    reading.asked.limit = ceiling.filter(|_| size.is_some() && size < ceiling);
    Ok(Some(reading))
}

/// The one container that KAI allows such keys for, as if a field had named it.
fn named_in_keys(source: Source<'_>) -> Result<Option<Field<'_>>, Denial> {
    let names = source.annotations.keys().filter_map(|key| key.strip_prefix(BY_CONTAINER)?.split('.').next());
    let by_name =
        source.annotations.get(CONTAINER).map(String::as_str).filter(|_| names.clone().next().is_some());
    match names.chain(by_name).unique().at_most_one() {
        Ok(name) => Ok(name.map(|text| Field { key: "nvidia.com/container.NAME", text })),
        Err(_) => Err(Denial(
            "KAI's annotations name several containers, but give a share to only one; keep those of one"
                .into(),
        )),
    }
}
