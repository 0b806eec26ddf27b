//! Memory in container resources: `vramshare.io/gpu-mem` and `aliyun.com/gpu-mem`.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Container;

use super::{
    Denial, Reading, Source, aliyun,
    values::{Field, MAX_SIZE},
};
use crate::{
    Mib, Unit,
    api::Amount,
    containers::{all_containers, effective, resource_of},
    names::resource::{ALIYUN_MEM, GPU_MEM},
    quantity,
    text::quote,
};

pub(super) fn read(source: Source<'_>, unit: Unit) -> Result<Option<Reading>, Denial> {
    let mut sizes = BTreeMap::new();
    let (mut field, mut cards) = (None, 1);
    for container in all_containers(source.spec) {
        if let Some((key, size)) = size_of(container, unit).map_err(|denial| within(container, denial))? {
            field.get_or_insert(key);
            cards = aliyun::cards(source)?;
            let on_each = if key == ALIYUN_MEM { aliyun::divide(size, cards, unit)? } else { size };
            sizes.insert(container.name.as_str(), on_each);
        }
    }
    let Some(field) = field else { return Ok(None) };

    let total = Mib::new(effective(source.spec, |c| sizes.get(c.name.as_str()).map_or(0, |size| size.get())));
    let shares = sizes.into_iter().map(|(name, size)| (name.to_owned(), Amount::Memory(size))).collect();
    let mut reading = Reading::new(field, Amount::Memory(total), shares, true);
    if field == ALIYUN_MEM {
        (reading.asked.aliyun_units, reading.asked.request.cards) = (Some(unit.count(total)), cards);
    }
    Ok(Some(reading))
}

/// Whether a container names one of the two resources. Where [`read`] finds no request, that is with a 0.
pub(super) fn is_named(source: Source<'_>) -> bool {
    all_containers(source.spec)
        .any(|it| [GPU_MEM, ALIYUN_MEM].iter().any(|key| resource_of(it, key).is_some()))
}

pub(super) fn within(container: &Container, denial: Denial) -> Denial {
    Denial(format!("container {}: {denial}", quote(&container.name)))
}

/// One of a container's extended resources. Kubernetes wants a limit, and a request only if it is equal; saying
/// so here, before its own validation does, keeps the pod from being booked.
pub(super) fn field<'a>(container: &'a Container, key: &'a str) -> Result<Option<Field<'a>>, Denial> {
    let Some(field) = resource_of(container, key).map(|text| Field { key, text }) else { return Ok(None) };
    let resources = container.resources.as_ref();
    if resources.and_then(|r| r.limits.as_ref()?.get(key)).is_none() {
        return Err(field.deny("is under requests only", "move it under limits"));
    }
    match resources.and_then(|r| r.requests.as_ref()?.get(key)) {
        Some(request) if quantity::micros(&request.0) != quantity::micros(field.text) => {
            Err(field.deny(format!("differs from its request, {}", quote(&request.0)), "keep only the limit"))
        }
        _ => Ok(Some(field)),
    }
}

fn size_of(container: &Container, unit: Unit) -> Result<Option<(&'static str, Mib)>, Denial> {
    let ours = field(container, GPU_MEM)?.map(size).transpose()?.filter(|size| !size.is_zero());
    let theirs = field(container, ALIYUN_MEM)?.map(|field| in_units(field, unit)).transpose()?;
    let theirs = theirs.filter(|size| !size.is_zero());
    match (ours, theirs) {
        (Some(ours), Some(theirs)) if ours != theirs => Err(Denial(format!(
            "{GPU_MEM} asks for {ours}, but {ALIYUN_MEM} asks for {theirs}; keep one of the two"
        ))),
        (_, Some(size)) => Ok(Some((ALIYUN_MEM, size))),
        (ours, None) => Ok(ours.map(|size| (GPU_MEM, size))),
    }
}

/// A quantity of bytes.
pub(super) fn size(field: Field<'_>) -> Result<Mib, Denial> {
    let key = field.key;
    let example = || format!("write a size such as {key}: 4Gi");
    let bytes = quantity::units(field.text).map_err(|error| field.deny(error, example()))?;
    if (1..Mib::new(1).bytes()).contains(&bytes) {
        // `512m` is half a byte; whoever writes it means 512Mi.
        let millis = quantity::millis(field.text).unwrap_or_default();
        let meant = match bytes {
            _ if !millis.is_multiple_of(1000) => format!("{millis}Mi"),
            ..256 => format!("{bytes}Gi"),
            _ => format!("{bytes}Mi"),
        };
        return Err(
            field.deny("is counted in bytes, and is less than 1 MiB", format!("write {key}: {meant}"))
        );
    }
    let size = Mib::from_bytes_up(bytes);
    if size > MAX_SIZE {
        return Err(field.deny("is too large", example()));
    }
    Ok(size)
}

fn in_units(field: Field<'_>, unit: Unit) -> Result<Mib, Denial> {
    let example = unit.count(Mib::gib(4)).to_string();
    let micros = field.decimal(&example)?;
    if !micros.is_multiple_of(1_000_000) {
        let meant =
            Mib::new(u64::try_from(micros).map_or(u64::MAX, |m| unit.size(m).get()).div_ceil(1_000_000));
        let cause = format!("is not a whole number of {unit}");
        return Err(field.deny(cause, format!("write {GPU_MEM}: {} in its place", meant.quantity())));
    }
    let units = field.integer(&example)?;
    if units < 1_000_000 {
        return Ok(unit.size(units));
    }
    // Only a suffix, as in `4Gi`, makes a number this large.
    let meant = Mib::from_bytes_up(units);
    if meant > MAX_SIZE {
        return Err(
            field.deny("is too large", format!("write a number of {unit}, such as {ALIYUN_MEM}: {example}"))
        );
    }
    let fix = if unit.size(unit.count(meant)) == meant {
        format!("write {ALIYUN_MEM}: {}", unit.count(meant))
    } else {
        format!("write {GPU_MEM}: {} in its place", meant.quantity())
    };
    Err(field.deny(format!("is counted in {unit} and takes no unit"), fix))
}
