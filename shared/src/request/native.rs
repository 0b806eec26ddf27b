//! Our own annotations. They can also refine a request made in any other spelling.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Pod;

use super::{
    Asked, Denial, Reading, Source, memory, nvidia,
    values::{Field, nearest},
};
use crate::{
    api,
    api::{Amount, CardSelector, Compute, Group, ModelPattern},
    containers::all_containers,
    names::{PREFIX, annotation::*, label, resource},
    text::quote,
};

const KEYS: [&str; 18] = [
    FRACTION,
    LIMIT,
    REQUEST,
    SUSPEND,
    CARDS,
    CONTAINERS,
    MODELS,
    AVOID_MODELS,
    UUIDS,
    AVOID_UUIDS,
    POLICY,
    ISOLATED,
    GROUP,
    GROUP_SIZE,
    GROUP_ALLOWS,
    COMPUTE,
    COMPUTE_LIMIT,
    LATENCY,
];
pub(super) const MAX_GROUP: u64 = Group::MAX_SIZE as u64;

/// Denies keys that are slips for ours, since ignoring one would run the pod on the wrong card or on none. Other
/// unknown keys may come from a newer release, and get a warning.
pub(super) fn check_keys(source: Source<'_>) -> Result<Vec<String>, Denial> {
    let lists = all_containers(source.spec).flat_map(|c| &c.resources).flat_map(|r| [&r.limits, &r.requests]);
    for key in lists.flatten().flat_map(|list| list.keys()).filter(|key| key.starts_with(PREFIX)) {
        if key != resource::GPU_MEM {
            let fix = match nearest(key, &KEYS) {
                Some(annotation) => format!("did you mean the pod annotation {annotation}?"),
                None => format!("did you mean {}?", resource::GPU_MEM),
            };
            return Err(Denial(format!("{} is not a resource that pods ask for; {fix}", quote(key))));
        }
    }

    let annotations = source.annotations.keys().filter(|key| !KEYS.contains(&key.as_str()));
    let annotations = annotations.filter(|key| !api::annotations::KEYS.contains(&key.as_str()));
    let labels =
        source.labels.keys().filter(|key| ![label::RESERVATION, label::ENABLED].contains(&key.as_str()));
    let keys = annotations.map(|key| ("annotation", key)).chain(labels.map(|key| ("label", key)));
    let mut warnings = Vec::new();
    for (kind, key) in keys.filter(|(_, key)| key.starts_with(PREFIX)) {
        let fix = match (nearest(key, &KEYS), nearest(key, &[resource::GPU_MEM])) {
            (Some(known), _) => format!("did you mean the annotation {known}?"),
            (None, Some(known)) => format!("did you mean {known}, under a container's resources.limits?"),
            (None, None) => {
                warnings.push(format!("the {kind} {} is not one that vramshare reads", quote(key)));
                continue;
            }
        };
        return Err(Denial(format!("the {kind} {} is not one that vramshare reads; {fix}", quote(key))));
    }
    warnings.truncate(8);
    Ok(warnings)
}

pub(super) fn read_fraction(source: Source<'_>) -> Result<Option<Reading>, Denial> {
    let Some(field) = Field::nonzero(source.annotations, FRACTION) else { return Ok(None) };
    Ok(Some(Reading::common(FRACTION, field.fraction()?.into(), containers(source)?)))
}

/// The containers that hold a pod-wide share: those named, or else every regular one.
fn containers(source: Source<'_>) -> Result<Vec<&str>, Denial> {
    match Field::get(source.annotations, CONTAINERS) {
        Some(field) => named_containers(source, field),
        None => Ok(source.spec.containers.iter().map(|container| container.name.as_str()).collect()),
    }
}

pub(super) fn named_containers<'a>(source: Source<'a>, field: Field<'a>) -> Result<Vec<&'a str>, Denial> {
    let names = field.list()?;
    let known: Vec<_> = all_containers(source.spec).map(|container| container.name.as_str()).collect();
    if names.is_empty() || names.iter().any(|name| !known.contains(name)) {
        let fix = format!("choose from {}", quote(&known.join(", ")));
        return Err(field.deny("does not name containers of this pod", fix));
    }
    Ok(names)
}

/// For a pod that asks for no share. Controllers give all their pods the same annotations, so it is no fault.
pub fn warn_of_refinement(pod: &Pod) -> Option<String> {
    let annotations = pod.metadata.annotations.as_ref()?;
    let key = KEYS.into_iter().find(|key| Field::nonzero(annotations, key).is_some())?;
    Some(format!(
        "the annotation {key} is ignored, as the pod asks for no GPU; for one, add {}: 4Gi to a container's limits",
        resource::GPU_MEM
    ))
}

pub(super) fn refine(source: Source<'_>, reading: Option<Reading>) -> Result<Option<Asked>, Denial> {
    let field = |key| Field::get(source.annotations, key);
    let Reading { field: spelling, mut asked } = match reading {
        Some(reading) => reading,
        // Beside a size of 0, the number of cards is only a refinement.
        None if Field::nonzero(source.annotations, CARDS).is_some()
            && field(FRACTION).is_none()
            && !memory::is_named(source) =>
        {
            Reading::common(CARDS, Amount::Whole, containers(source)?)
        }
        None => return Ok(None),
    };
    if field(CONTAINERS).is_some() && ![FRACTION, CARDS].contains(&spelling) {
        asked
            .warnings
            .push(format!("{CONTAINERS} is ignored: {spelling} already says which containers get the card"));
    }

    let part = |key| field(key).map(Field::fraction).transpose();
    asked.add_compute(COMPUTE, Compute { guarantee: part(COMPUTE)?, ..Default::default() })?;
    asked.add_compute(COMPUTE_LIMIT, Compute { limit: part(COMPUTE_LIMIT)?, ..Default::default() })?;
    if let Some(field) = field(LATENCY) {
        asked.request.compute.critical = match field.text.trim().to_ascii_lowercase().as_str() {
            "normal" => false,
            "critical" if asked.request.compute.guarantee.is_some() => true,
            // It has no neighbours.
            "critical" if asked.request.amount == Amount::Whole || is_isolated(source.annotations)? => false,
            "critical" => {
                return Err(field.deny("holds only within a guarantee", format!("add {COMPUTE}: \"30%\"")));
            }
            _ => return Err(field.deny("is not known", "write \"critical\" or \"normal\"")),
        };
    }

    let request = &mut asked.request;
    if let Some(field) = field(CARDS) {
        let cards = field.cards()?;
        if request.cards != 1 && request.cards != cards {
            let cause = format!("differs from the {} cards that go with {spelling}", request.cards);
            return Err(field.deny(cause, "keep one of the two"));
        }
        request.cards = cards;
    }
    let lists = [MODELS, AVOID_MODELS, UUIDS, AVOID_UUIDS].map(field);
    request.selector.overlay(CardSelector::read(lists, ModelPattern::words)?);
    if let Some(field) = field(POLICY) {
        request.policy = Some(field.policy()?);
    }
    match (field(GROUP), field(GROUP_SIZE)) {
        (Some(name), Some(size)) => {
            request.group = Some(Group::new(name.group_name()?, size.within(1..=MAX_GROUP, "4")? as u32));
        }
        (Some(name), None) => return Err(name.deny("has no size", format!("add {GROUP_SIZE}: \"4\""))),
        (None, Some(size)) => return Err(size.deny("has no group", format!("add {GROUP}: \"my-job\""))),
        (None, None) => {}
    }
    request.group.take_if(|group| group.size == 1);
    if let Some(group) = &mut request.group {
        loosen(group, source.annotations)?;
    }
    Ok(Some(asked))
}

/// Whether a pod's annotations, or a namespace's labels, ask for isolation.
pub fn is_isolated(fields: &BTreeMap<String, String>) -> Result<bool, Denial> {
    Field::get(fields, ISOLATED).map_or(Ok(false), Field::boolean)
}

/// Applies what a member's annotations allow its group.
pub fn loosen(group: &mut Group, annotations: &BTreeMap<String, String>) -> Result<(), Denial> {
    let Some(field) = Field::get(annotations, GROUP_ALLOWS) else { return Ok(()) };
    for word in field.list()? {
        match word.to_ascii_lowercase().as_str() {
            "shared-cards" => group.distinct_cards = false,
            "mixed-models" => group.one_model = false,
            _ => {
                return Err(field
                    .deny("is not known", "write shared-cards, mixed-models, or both with a comma between"));
            }
        }
    }
    Ok(())
}

/// A container that also asks NVIDIA's plugin for a card would get two conflicting answers.
pub(super) fn check_rivals(source: Source<'_>, asked: &Asked) -> Result<(), Denial> {
    let Some(rival) = nvidia::asked(source).find(|name| !asked.consumes(name)) else { return Ok(()) };
    Err(Denial(format!(
        "the pod asks both for a GPU share and for {}, a whole card from NVIDIA's plugin; remove one of the two \
         (for several cards, add the annotation {CARDS}), or set the chart's spellings.nvidia=true",
        rival.escape_debug()
    )))
}
