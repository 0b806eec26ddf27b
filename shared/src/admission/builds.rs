//! The cards that a pod could ever get: those of the nodes, and those of the pools.

use std::borrow::Cow;

use itertools::Itertools;

use crate::{
    Mib, Settings,
    api::{Card, CardSelector, Request},
    cluster::{Cluster, NodeState},
};

/// What a fraction is charged against while no card is known or configured.
pub(super) const ASSUMED_CARD: Mib = Mib::gib(16);

/// The cards of each node that is there, and of one node of each pool.
pub(super) fn builds<'a>(
    cluster: &'a Cluster,
    settings: &Settings,
) -> impl Iterator<Item = Cow<'a, [Card]>> + use<'a> {
    let pools = settings.growing_pools().map(|pool| Cow::Owned(pool.cards())).collect_vec();
    cluster.nodes().filter_map(NodeState::spec).map(|spec| Cow::Borrowed(&spec.cards[..])).chain(pools)
}

/// The model of the smallest card, there or in a pool, that would do for the request, and what it would book of such cards.
pub fn smallest_matching(cluster: &Cluster, request: &Request, settings: &Settings) -> Option<(String, Mib)> {
    let of_pools = settings.growing_pools().map(|pool| pool.card(cluster));
    let cards = cluster.models().iter().map(|model| model.card.clone()).chain(of_pools);
    let selector = CardSelector { uuids: Vec::new(), ..request.selector.clone() };
    let request = Request { selector, ..request.clone() };
    let card = cards.filter(|card| request.suits(card)).min_by_key(|card| card.capacity_mib)?;
    Some((card.model, request.amount.on(card.capacity_mib) * request.cards.into()))
}

/// The capacity of the largest card that the request accepts, there or in a pool.
pub(super) fn largest_matching(cluster: &Cluster, request: &Request, settings: &Settings) -> Option<Mib> {
    let largest = |cards: Cow<[Card]>| {
        cards.iter().filter(|card| request.selector.accepts(card)).map(|card| card.capacity_mib).max()
    };
    builds(cluster, settings).filter_map(largest).max()
}
