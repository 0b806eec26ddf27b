//! The `vramshare.io/gpu-mem` to put on a pod. It cannot change later, so a fraction or a guarantee that has no card yet is
//! charged for the largest card that it could get.

use itertools::Itertools;

use super::builds::{ASSUMED_CARD, builds, largest_matching};
use crate::{
    Mib, Settings,
    api::{Request, Shares},
    cluster::{Cluster, NodeState, PodFacts, is_lasting, max_gpu_mem},
    ledger::Portion,
    request::Denial,
};

/// By the request alone, for a pod that may go to any node.
pub fn charge(cluster: &Cluster, request: &Request, settings: &Settings) -> Mib {
    let largest = (!request.has_fixed_charge()).then(|| largest_matching(cluster, request, settings));
    request.charge_on(largest.flatten().or(settings.largest_card).unwrap_or(ASSUMED_CARD))
}

/// By a proposed pod's node and cards if it has a `place`, and otherwise by the nodes and pools that it selects.
pub fn charge_of(
    cluster: &Cluster,
    pod: &PodFacts,
    place: Option<(&str, &Shares)>,
    settings: &Settings,
) -> Mib {
    let (Some(sharing), Some(unbound)) = (&pod.sharing, pod.unbound()) else { return Mib::ZERO };
    let request = &sharing.request;
    if request.has_fixed_charge() {
        return charge(cluster, request, settings);
    }
    if let Some((node, shares)) = place {
        let on_card = |(uuid, &size): (&String, &Mib)| {
            let card = cluster.node(node).and_then(NodeState::spec).and_then(|spec| spec.card(uuid));
            let capacity = card.map_or(size, |card| card.divisible());
            Portion { size, ..Portion::of(request, capacity) }.charge(capacity)
        };
        return shares.iter().map(on_card).sum();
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
        Some(largest) => request.charge_on(largest),
        None => charge(cluster, request, settings),
    }
}

/// A pod that waits is charged for the largest card that it might get. Without this bound, one large card in the cluster would
/// have a small pod refused. It lasts for the pod's life, so it goes by the namespace's limits and not by what is left of them.
/// `None` where the namespace can afford them all.
pub(super) fn largest_affordable(
    cluster: &Cluster,
    namespace: &str,
    request: &Request,
    settings: &Settings,
) -> Result<Option<Mib>, Denial> {
    let per_pod = cluster.namespace(namespace).map_or(Ok(None), max_gpu_mem)?;
    let quotas = cluster.quotas().of(namespace).filter_map(|(_, quota)| quota.gpu_mem());
    let Some(most) = quotas.chain(per_pod).min() else { return Ok(None) };
    let sizes = builds(cluster, settings).flat_map(|cards| {
        cards.iter().filter(|card| request.suits(card)).map(|card| card.capacity_mib).dedup().collect_vec()
    });
    let sizes = sizes.unique().sorted().collect_vec();
    // If it can afford none, the refusal is to name the least charge. A quota can be raised before Kubernetes checks it, though.
    let most = sizes.first().map_or(most, |smallest| most.max(request.charge_on(*smallest)));
    let largest = sizes.iter().rfind(|size| request.charge_on(**size) <= most);
    Ok(largest.filter(|_| largest != sizes.last()).copied())
}
