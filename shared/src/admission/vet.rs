//! Telling "never" from "not now".

use std::borrow::Cow;

use itertools::Itertools;
use k8s_openapi::api::core::v1::Pod;

use super::builds::{ASSUMED_CARD, builds, largest_matching};
use crate::{
    Fraction, Mib, Settings, Unit,
    api::{Amount, Card, CardSelector, Request, Slices},
    cluster::Cluster,
    containers::effective,
    names::{annotation, resource},
    request::{Asked, Denial},
    text::{count, quote, shorten},
};

fn any_card(cluster: &Cluster, settings: &Settings, is_meant: impl Fn(&Card) -> bool) -> bool {
    builds(cluster, settings).any(|cards| cards.iter().any(&is_meant))
}

/// Lowers a request for all of a card's Aliyun units to what the card can hand out. Each container keeps its part.
pub(super) fn fit_aliyun_units(cluster: &Cluster, pod: &Pod, asked: &mut Asked, settings: &Settings) {
    let (Some(units), Amount::Memory(written), Some(spec)) =
        (asked.aliyun_units, asked.request.amount, &pod.spec)
    else {
        return;
    };
    let whole_of = |cards: Cow<[Card]>| {
        let matching = cards.iter().filter(|card| asked.request.selector.accepts(card));
        settings.spellings.aliyun_unit.meaning(asked.request.amount, matching).on(written)
    };
    let whole = builds(cluster, settings).map(whole_of).fold(written, Ord::min);
    if whole == written {
        return;
    }
    let lowered =
        |share: &Amount| (share.on(written).get().saturating_mul(whole.get()) / written.get()).max(1);
    let total = effective(spec, |container| asked.shares.get(&container.name).map_or(0, lowered));
    asked.shares.values_mut().for_each(|share| *share = Amount::Memory(Mib::new(lowered(share))));
    asked.request.amount = Amount::Memory(Mib::new(total));
    asked.warnings.push(format!(
        "{}: {units} is all that a card here shows, so the pod gets the {whole} that such a card can hand out",
        resource::ALIYUN_MEM
    ));
}

/// Turns the percentages of a pod whose other containers name sizes into sizes too, by the smallest card that holds them all.
pub(super) fn resolve_percentages(cluster: &Cluster, pod: &Pod, asked: &mut Asked, settings: &Settings) {
    let is_mixed = asked.itemised && asked.shares.values().any(|share| !matches!(share, Amount::Memory(_)));
    let Some(spec) = pod.spec.as_ref().filter(|_| is_mixed) else { return };
    let total = |card: Mib| {
        Mib::new(effective(spec, |container| {
            asked.shares.get(&container.name).map_or(0, |share| share.on(card).get())
        }))
    };
    let builds = builds(cluster, settings).collect_vec();
    let matching =
        builds.iter().flat_map(|cards| cards.iter()).filter(|card| asked.request.selector.accepts(card));
    let sizes = matching.map(|card| card.capacity_mib).sorted().dedup().collect_vec();
    let card = sizes
        .iter()
        .copied()
        .find_or_last(|card| total(*card) <= *card)
        .or(settings.largest_card)
        .unwrap_or(ASSUMED_CARD);
    asked.request.amount = Amount::Memory(total(card));
    asked.shares.values_mut().for_each(|share| *share = Amount::Memory(share.on(card)));
    if sizes.len() != 1 {
        asked
            .warnings
            .push(format!("beside sizes, a percentage is taken of {card}, whichever card the pod gets"));
    }
}

/// Denies a request that no node could serve even if it were empty. Returns a
/// warning instead where such a node may yet join.
pub fn vet(cluster: &Cluster, asked: &Asked, settings: &Settings) -> Result<Option<String>, Denial> {
    let request = &asked.request;
    let mut by_node =
        builds(cluster, settings).map(|cards| cards.iter().filter(|card| request.suits(card)).count());
    let mut most = 0;
    if by_node.by_ref().inspect(|cards| most = most.max(*cards)).any(|cards| cards >= request.cards.into()) {
        return Ok(avoids_nothing(cluster, request, settings));
    }

    let largest = largest_matching(cluster, request, settings);
    if let Some(largest) = largest.max(settings.largest_card)
        && request.amount.on(largest) > largest
    {
        return Err(too_large(asked, largest, settings.spellings.aliyun_unit));
    }
    let any_accepted = |selector: CardSelector| any_card(cluster, settings, |card| selector.accepts(card));
    let problem = if !any_card(cluster, settings, |_| true) {
        return Ok(Some(
            "no GPU card is known yet; the pod will wait for a node with a vramshare agent".into(),
        ));
    } else if request.selector.slices.is_none()
        && request.cards == 1
        && largest.is_none()
        && any_accepted(CardSelector {
            slices: Some(Slices::AtLeast(Fraction::ZERO)),
            ..request.selector.clone()
        })
    {
        format!(
            "every matching card is a MIG slice; to get one, add the annotation {}: \"true\"",
            annotation::ISOLATED
        )
    } else if largest.is_none()
        && any_accepted(CardSelector { min_mib: Mib::ZERO, ..request.selector.clone() })
    {
        "no matching card is that large, so ask for less".to_owned()
    } else if largest.is_none() && !request.selector.allowed_models.is_empty() {
        format!("no card is of a model that both allow; the cluster has {}", models(cluster, settings))
    } else if largest.is_none() {
        format!("no card matches; the cluster has {}, so choose among those", models(cluster, settings))
    } else {
        let nor_pool = if settings.pools.is_empty() { "" } else { " or pool" };
        format!("no node{nor_pool} has more than {} that would do, so ask for less", count(most, "card"))
    };
    let message = format!("the pod asks for {request}, but {problem}");
    match settings.largest_card {
        Some(_) => Ok(Some(format!("{message}, or it will wait for such a node"))),
        None => Err(Denial(message)),
    }
}

fn models(cluster: &Cluster, settings: &Settings) -> String {
    let builds = builds(cluster, settings).collect_vec();
    let models = builds.iter().flat_map(|cards| cards.iter().map(|card| card.model.as_str()));
    shorten(&models.unique().sorted().map(quote).join(", "), 400)
}

/// A misspelt model or UUID to avoid would let the pod run on the very card that it means.
fn avoids_nothing(cluster: &Cluster, request: &Request, settings: &Settings) -> Option<String> {
    let selector = &request.selector;
    let model = selector
        .avoid_models
        .iter()
        .find(|model| !any_card(cluster, settings, |card| model.matches(&card.model)));
    let uuid = || {
        selector.avoid_uuids.iter().find(|uuid| !any_card(cluster, settings, |card| card.answers_to(uuid)))
    };
    match model {
        Some(model) => Some(format!(
            "the model to avoid, {model}, matches no card; the cluster has {}",
            models(cluster, settings)
        )),
        None => uuid().map(|uuid| format!("the card to avoid, {uuid}, is not in the cluster")),
    }
}

fn too_large(asked: &Asked, largest: Mib, unit: Unit) -> Denial {
    let size = asked.request.amount.on(largest);
    let selector = &asked.request.selector;
    let which = match &selector.allowed_models[..] {
        [] if selector.is_any() => "largest card".into(),
        [] => "largest matching card".into(),
        models => {
            format!("largest matching card that its namespace may use ({})", models.iter().format(", "))
        }
    };
    let whole_gib = Mib::gib(Unit::GiB.count(largest));
    let in_gib = asked.aliyun_units.filter(|_| unit == Unit::GiB);
    let has = match in_gib {
        Some(_) if whole_gib != largest => format!("{whole_gib} ({largest})"),
        _ => largest.to_string(),
    };
    let fix = match in_gib {
        Some(units) if units >= 100 => format!(
            "{} counts GiB in this cluster: to ask for {units} MiB, write {}: {units}Mi in its place",
            resource::ALIYUN_MEM,
            resource::GPU_MEM
        ),
        _ => "Ask for less, or for several cards with the annotation vramshare.io/cards".into(),
    };
    Denial(format!("the pod asks for {size} on one card, but the {which} has {has}. {fix}"))
}
