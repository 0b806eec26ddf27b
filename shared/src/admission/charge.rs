//! The `vramshare.io/gpu-mem` to put on a pod. It cannot change later, so a fraction that has no card yet is charged for
//! the largest card that it could get.

use super::builds::{ASSUMED_CARD, largest_matching};
use crate::{
    Mib, Settings,
    api::{Amount, Request, Shares},
    cluster::{Cluster, NodeState, PodFacts, is_lasting},
};

/// By the request alone, for a pod that may go to any node.
pub fn charge(cluster: &Cluster, request: &Request, shares: Option<&Shares>, settings: &Settings) -> Mib {
    let each = match (request.amount, shares) {
        (Amount::Memory(size), _) => size,
        (_, Some(shares)) => return shares.values().copied().sum(),
        (amount, None) => amount.on(largest_matching(cluster, request, settings)
            .or(settings.largest_card)
            .unwrap_or(ASSUMED_CARD)),
    };
    each * request.cards.into()
}

/// By the nodes and pools that a proposed pod selects. `shares` are its cards, if it has any.
pub fn charge_of(cluster: &Cluster, pod: &PodFacts, shares: Option<&Shares>, settings: &Settings) -> Mib {
    let (Some(sharing), Some(unbound)) = (&pod.sharing, pod.unbound()) else { return Mib::ZERO };
    let request = &sharing.request;
    if shares.is_some() || matches!(request.amount, Amount::Memory(_)) {
        return charge(cluster, request, shares, settings);
    }
    let selects = |node: &&NodeState| {
        pod.node.as_ref().is_none_or(|named| *named == node.name)
            && node.facts.as_ref().is_some_and(|facts| {
                let lasting: Vec<_> = facts.taints.iter().filter(|it| is_lasting(&it.key)).cloned().collect();
                unbound.constraints.selects(&node.name, &facts.labels)
                    && (pod.node.is_some() || unbound.constraints.barred_by(&lasting).is_none())
            })
    };
    let cards = cluster.nodes().filter(selects).filter_map(NodeState::spec).flat_map(|spec| &spec.cards);
    let present = cards.filter(|card| request.selector.accepts(card)).map(|card| card.capacity_mib);
    let pools = settings.growing_pools().filter(|pool| pool.could_hold(cluster, pod, settings).is_ok());
    match present.chain(pools.map(|pool| pool.card_memory)).max() {
        Some(largest) => request.amount.on(largest) * request.cards.into(),
        None => charge(cluster, request, None, settings),
    }
}
