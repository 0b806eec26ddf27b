//! The cards that a pod could ever get: those of the nodes, and those of the pools.

use std::borrow::Cow;

use itertools::Itertools;

use crate::{
    Mib, Settings,
    api::{Card, Request},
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

/// The capacity of the largest card that the request accepts, there or in a pool.
pub(super) fn largest_matching(cluster: &Cluster, request: &Request, settings: &Settings) -> Option<Mib> {
    let largest = |cards: Cow<[Card]>| {
        cards.iter().filter(|card| request.selector.accepts(card)).map(|card| card.capacity_mib).max()
    };
    builds(cluster, settings).filter_map(largest).max()
}
