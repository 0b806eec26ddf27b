//! KubeShare 2.0's `sharedgpu/` labels.

use super::{
    Denial, Reading, Source,
    native::MAX_GROUP,
    values::{Field, MAX_SIZE, nearest},
};
use crate::{
    Fraction, Mib,
    api::{Amount, CardSelector, Compute, Group, ModelPattern, Policy, Request},
    text::quote,
};

pub(super) const REQUEST: &str = "sharedgpu/gpu_request";
const LIMIT: &str = "sharedgpu/gpu_limit";
const MEMORY: &str = "sharedgpu/gpu_mem";
const MODEL: &str = "sharedgpu/gpu_model";
const PRIORITY: &str = "sharedgpu/priority";
const GROUP: &str = "sharedgpu/group_name";
const HEADCOUNT: &str = "sharedgpu/group_headcount";
const THRESHOLD: &str = "sharedgpu/group_threshold";
const KEYS: [&str; 8] = [REQUEST, LIMIT, MEMORY, MODEL, PRIORITY, GROUP, HEADCOUNT, THRESHOLD];
const ONE: u128 = 1_000_000;

pub(super) fn read(source: Source<'_>) -> Result<Option<Reading>, Denial> {
    let mut warnings = Vec::new();
    for key in
        source.labels.keys().filter(|key| key.starts_with("sharedgpu/") && !KEYS.contains(&key.as_str()))
    {
        let unknown = format!("the label {} is not one that vramshare reads", quote(key));
        match nearest(key, &KEYS) {
            Some(known) => return Err(Denial(format!("{unknown}; did you mean {known}?"))),
            None => warnings.push(unknown),
        }
    }
    warnings.truncate(8);

    let field = |key| Field::get(source.labels, key).filter(|field| !field.text.is_empty());
    let share = |key| field(key).map_or(Ok(0), |field| field.decimal("0.5"));
    let (request, limit) = (share(REQUEST)?, share(LIMIT)?);
    let memory = field(MEMORY).map(memory).transpose()?.filter(|size| !size.is_zero());
    if field(REQUEST).is_some() && field(LIMIT).is_some() && (request, limit) == (0, 0) {
        return Ok(None);
    }
    if let Some(field) = field(LIMIT).filter(|_| limit < request || (limit > ONE && limit != request)) {
        let fix = format!("make it at least {REQUEST}, and equal to it when above 1");
        return Err(field.deny(format!("does not go with {REQUEST}"), fix));
    }

    let (amount, cards) = match (memory, Fraction::from_millionths(request), Fraction::from_millionths(limit))
    {
        _ if request > ONE => (Amount::Whole, field(REQUEST).map_or(Ok(1), whole_cards)?),
        (Some(size), ..) => (Amount::Memory(size), 1),
        (None, Some(part), _) => (part.into(), 1),
        (None, None, Some(part)) => {
            warnings.push(format!(
                "neither {REQUEST} nor {MEMORY} is set, so {LIMIT} is booked: {part} of a card"
            ));
            (part.into(), 1)
        }
        (None, None, None) => return Ok(None),
    };
    if amount == Amount::Whole && memory.is_some() {
        warnings.push(format!("{MEMORY} is ignored: the cards are held whole"));
    }

    let containers = source.spec.containers.iter().map(|container| container.name.as_str());
    let mut reading = Reading::common(if memory.is_some() { MEMORY } else { REQUEST }, amount, containers);
    reading.asked.capped_by = Some("KubeShare");
    let priority = field(PRIORITY).map(|field| field.within(0..=100, "0")).transpose()?;
    reading.asked.request = Request {
        cards,
        selector: CardSelector::read([field(MODEL), None, None, None], ModelPattern::words)?,
        policy: priority.map(|priority| if priority == 0 { Policy::Pack } else { Policy::Spread }),
        group: group(field(GROUP), field(HEADCOUNT), field(THRESHOLD))?,
        ..Request::of(amount)
    };
    if amount != Amount::Whole {
        let [guarantee, limit] = [request, limit].map(Fraction::from_millionths);
        reading
            .asked
            .add_compute(if guarantee.is_some() { REQUEST } else { LIMIT }, Compute::new(guarantee, limit))?;
    }
    if field(GROUP).is_some() && field(HEADCOUNT).is_none() {
        warnings
            .push(format!("{GROUP} has no {HEADCOUNT}, so the pod is placed by itself, as under KubeShare"));
    }
    reading.asked.warnings = warnings;
    Ok(Some(reading))
}

fn whole_cards(field: Field<'_>) -> Result<u8, Denial> {
    let fix = format!("write a whole number of cards, at most {}", Request::MAX_CARDS);
    field.cards().map_err(|_| field.deny("is above 1, so it counts cards", fix))
}

fn memory(field: Field<'_>) -> Result<Mib, Denial> {
    let bytes = field.integer("4294967296")?;
    if (1..Mib::new(1).bytes()).contains(&bytes) {
        let meant = if bytes < 256 { Mib::gib(bytes) } else { Mib::new(bytes) };
        let fix = format!("for {meant}, write {MEMORY}: \"{}\"", meant.bytes());
        return Err(field.deny("is counted in bytes, and is less than 1 MiB", fix));
    }
    let size = Mib::from_bytes_up(bytes);
    if size > MAX_SIZE { Err(field.deny("is too large", "write the size in bytes")) } else { Ok(size) }
}

fn group(
    name: Option<Field<'_>>,
    headcount: Option<Field<'_>>,
    threshold: Option<Field<'_>>,
) -> Result<Option<Group>, Denial> {
    let Some(name) = name else {
        let nameless = |field: Field<'_>| Err(field.deny("has no group", format!("add {GROUP}: my-job")));
        return headcount.or(threshold).map_or(Ok(None), nameless);
    };
    let Some(headcount) = headcount else { return Ok(None) };
    let threshold = threshold.map_or(Ok(Fraction::ONE), Field::fraction)?;
    let size =
        (headcount.within(1..=MAX_GROUP, "4")? * u64::from(threshold.millionths()) + 500_000) / 1_000_000;
    Ok(Some(Group::new(name.group_name()?, size.max(1) as u32)))
}
