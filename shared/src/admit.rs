//! Admission's decisions: deny, reserve now, or admit the pod as waiting.
//!
//! Waiting is always safe, since the reconciler places waiting pods in order with everything in view. So whenever
//! a quick answer could be wrong or unfair, admission leaves the pod to it.

use itertools::Itertools;
use jiff::{SignedDuration, Timestamp};

use crate::{
    Mib, Settings, Unit,
    cluster::{Cluster, NodeState, PodFacts},
    ledger::{Card, GpuNodeSpec, Room, Shares, fits},
    names::resource,
    placement::{Picker, Placement, Refusal},
    request::{Amount, Asked, Denial, Request},
    text::{count, quote, shorten},
};

/// A pod normally appears within milliseconds of its admission.
const OVERDUE: SignedDuration = SignedDuration::from_secs(2);
/// Quota and other webhooks run after us, so a create can fail with its memory reserved, and a controller will
/// retry it. These caps keep such a loop from booking the cluster full.
const MAX_OVERDUE_PER_OWNER: usize = 2;
const MAX_OVERDUE_PER_NAMESPACE: usize = 4;
const MAX_UNSEEN_PER_NAMESPACE: usize = 256;
/// What a fraction is charged against while no card is known or configured.
const ASSUMED_CARD: Mib = Mib::gib(16);

#[derive(Clone, Debug, PartialEq)]
pub enum Decision {
    Reserve(Placement),
    /// There is no place for it now.
    Wait(Box<Refusal>),
    /// The reconciler is to place it.
    Defer,
}

fn cards(cluster: &Cluster) -> impl Iterator<Item = &Card> {
    cluster.nodes().filter_map(NodeState::spec).flat_map(|spec| &spec.cards)
}

/// Tells "never" from "not now": denies a request that no node could serve even if it were empty. Returns a
/// warning instead where such a node may yet join.
pub fn vet(cluster: &Cluster, asked: &Asked, settings: &Settings) -> Result<Option<String>, Denial> {
    let request = &asked.request;
    let would_do = |card: &&Card| {
        request.amount.on(card.capacity_mib) <= card.capacity_mib && request.selector.accepts(card)
    };
    let most = |spec: &GpuNodeSpec| spec.cards.iter().filter(would_do).count();
    let mut by_node = cluster.nodes().filter_map(NodeState::spec).map(most);
    if by_node.any(|cards| cards >= request.cards.into()) {
        return Ok(avoids_nothing(cluster, request));
    }

    let largest =
        cards(cluster).filter(|card| request.selector.accepts(card)).map(|card| card.capacity_mib).max();
    if let Some(largest) = largest.max(settings.largest_card)
        && request.amount.on(largest) > largest
    {
        return Err(too_large(asked, largest, settings.spellings.aliyun_unit));
    }
    let problem = if cards(cluster).next().is_none() {
        return Ok(Some(
            "no GPU card is known yet; the pod will wait for a node with a vramshare agent".into(),
        ));
    } else if largest.is_none() {
        format!("no card matches; the cluster has {}, so choose among those", models(cluster))
    } else {
        let most = cluster.nodes().filter_map(NodeState::spec).map(most).max().unwrap_or(0);
        format!("no node has more than {} that would do, so ask for less", count(most, "card"))
    };
    let message = format!("the pod asks for {request}, but {problem}");
    match settings.largest_card {
        Some(_) => Ok(Some(format!("{message}, or it will wait for such a node"))),
        None => Err(Denial(message)),
    }
}

fn models(cluster: &Cluster) -> String {
    shorten(&cards(cluster).map(|card| card.model.as_str()).unique().sorted().map(quote).join(", "), 400)
}

/// A misspelt model or UUID to avoid would let the pod run on the very card that it means.
fn avoids_nothing(cluster: &Cluster, request: &Request) -> Option<String> {
    let selector = &request.selector;
    let model =
        selector.avoid_models.iter().find(|model| !cards(cluster).any(|card| model.matches(&card.model)));
    let uuid = || {
        selector
            .avoid_uuids
            .iter()
            .find(|uuid| !cards(cluster).any(|card| uuid.eq_ignore_ascii_case(&card.uuid)))
    };
    match model {
        Some(model) => {
            Some(format!("the model to avoid, {model}, matches no card; the cluster has {}", models(cluster)))
        }
        None => uuid().map(|uuid| format!("the card to avoid, {uuid}, is not in the cluster")),
    }
}

fn too_large(asked: &Asked, largest: Mib, unit: Unit) -> Denial {
    let size = asked.request.amount.on(largest);
    let which = if asked.request.selector.is_any() { "largest card" } else { "largest matching card" };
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

/// Decides for a proposed pod that has passed [`vet`]. See [`Picker::pick`] for `scatter`.
pub fn decide(
    cluster: &Cluster,
    pod: &PodFacts,
    settings: &Settings,
    now: Timestamp,
    scatter: Option<u64>,
) -> Result<Decision, Denial> {
    let (Some(sharing), Some(unbound), Some(picker)) =
        (&pod.sharing, pod.unbound(), Picker::new(cluster, pod, now))
    else {
        return Ok(Decision::Defer);
    };
    if let Some(node) = &pod.node {
        // It never meets the scheduler, so it cannot wait: the kubelet would fail it.
        let deny = |cause: String, fix: &str| {
            Denial(format!("the pod names its node, {}, {cause}; {fix}", quote(node)))
        };
        let placement = picker.pick(settings.policy, None).ok_or_else(|| {
            let refusal = picker.refusal();
            let cause = refusal.nodes.first().map_or("no such node".into(), |(_, reason)| reason.to_string());
            let fix = "use a nodeSelector in place of nodeName, and the pod will wait until it fits";
            deny(format!("and needs {} there, but: {cause}", sharing.request), fix)
        })?;
        if is_over_cap(cluster, pod, now) {
            let cause = "but earlier creates in this namespace failed after admission and still hold memory";
            return Err(deny(cause.into(), "mend their cause (often a quota) and try again in a minute"));
        }
        return Ok(Decision::Reserve(placement));
    }

    // Two replicas could each keep a spread rule and break it together. The scheduler would not notice, since a
    // reserved term hides the other nodes from it.
    let needs_one_picker =
        sharing.request.group.is_some() || unbound.constraints.spread.iter().any(|s| s.required);
    if unbound.gated || needs_one_picker || is_over_cap(cluster, pod, now) {
        return Ok(Decision::Defer);
    }
    Ok(match picker.pick(settings.policy, scatter) {
        None => Decision::Wait(Box::new(picker.refusal())),
        Some(placement) if jumps_the_queue(cluster, pod, &placement, now) => Decision::Defer,
        Some(placement) => Decision::Reserve(placement),
    })
}

fn is_over_cap(cluster: &Cluster, pod: &PodFacts, now: Timestamp) -> bool {
    let unseen = cluster.nodes_with_unseen().flat_map(|node| &node.unseen);
    let unseen = unseen.filter(|held| held.namespace == pod.namespace).collect_vec();
    let overdue = unseen.iter().filter(|held| now.duration_since(held.at.0) > OVERDUE);
    unseen.len() >= MAX_UNSEEN_PER_NAMESPACE
        || overdue.clone().count() >= MAX_OVERDUE_PER_NAMESPACE
        || overdue.filter(|held| held.owner == pod.owner).count() >= MAX_OVERDUE_PER_OWNER
}

/// Whether the placement takes room that pods already waiting, of equal or higher priority, can use and cannot
/// find elsewhere.
fn jumps_the_queue(cluster: &Cluster, pod: &PodFacts, placement: &Placement, now: Timestamp) -> bool {
    let ahead = cluster.pods().waiting().filter(|(waiter, _)| waiter.priority >= pod.priority);
    let total: usize = ahead.clone().map(|(_, count)| count).sum();
    let Some(node) = cluster.node(&placement.node).filter(|_| total > 0) else { return false };
    let taken =
        node.spec().into_iter().flat_map(|spec| &spec.cards).map(|card| placement.cards.get(&card.uuid));
    let after = node.rooms.iter().zip(taken).map(|(room, taken)| match taken {
        Some(size) => Room { free: room.free - *size, idle: false, ..*room },
        None => *room,
    });
    let after = after.collect_vec();

    ahead.filter_map(|(waiter, _)| Some((waiter, &waiter.sharing.as_ref()?.request))).any(
        |(waiter, request)| {
            if copies(&after, request) == copies(&node.rooms, request) {
                return false;
            }
            let Some(picker) = Picker::new(cluster, waiter, now).filter(|picker| picker.check(node).is_ok())
            else {
                return false;
            };
            let elsewhere =
                cluster.nodes().filter(|other| other.name != node.name && picker.check(other).is_ok());
            let mut room = copies(&after, request);
            room < total
                && !elsewhere.map(|other| copies(&other.rooms, request)).any(|more| {
                    room += more;
                    room >= total
                })
        },
    )
}

/// About how many pods with this request fit on these cards.
fn copies(rooms: &[Room], request: &Request) -> usize {
    let on_card =
        |room: &Room| (room.free.get() / request.amount.on(room.capacity).get().max(1)).max(1) as usize;
    rooms.iter().filter(|room| fits(request.amount, **room)).map(on_card).sum::<usize>()
        / usize::from(request.cards)
}

/// The `vramshare.io/gpu-mem` to put on a pod. It cannot change later, so a fraction that has no card yet is
/// charged for the largest card that it could get.
pub fn charge(cluster: &Cluster, request: &Request, shares: Option<&Shares>, settings: &Settings) -> Mib {
    let each = match (request.amount, shares) {
        (Amount::Memory(size), _) => size,
        (_, Some(shares)) => return shares.values().copied().sum(),
        (amount, None) => {
            let matching =
                cards(cluster).filter(|card| request.selector.accepts(card)).map(|card| card.capacity_mib);
            amount.on(matching.max().or(settings.largest_card).unwrap_or(ASSUMED_CARD))
        }
    };
    each * request.cards.into()
}
