//! The capacity that a Node should show.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};

use crate::{
    Mib, Settings,
    api::{AgentState, GpuNodeSpec, Reservation},
    cluster::{Cluster, NodeFacts, NodeState, PUBLISHED},
    names::{label, resource},
};

/// Pods that were created between an uninstall and this install would run with no card. Only the check of their binds
/// stops them, and the API server needs a moment to reach a new webhook.
pub(super) fn first_publication(cluster: &Cluster, now: Timestamp) -> Timestamp {
    let has_strays = cluster.pods().iter().any(|pod| pod.lacks_ticket && pod.node.is_none());
    now + SignedDuration::from_secs(if has_strays { 15 } else { 0 })
}

/// The `nvidia.com/gpu` of a pool's node. Autoscalers take a GPU node without it for one that is still starting, so it
/// stays while the agent is down. The taint keeps away the pods that would take it for a plugin's.
///
/// Where a pool grows, cards that are out of service do not count, or an autoscaler would wait for them to be used.
pub(super) fn shown_cards(node: &NodeState, facts: &NodeFacts, settings: &Settings) -> Option<u64> {
    let (spec, may_grow) = (node.spec(), settings.growing_pools().any(|pool| pool.has(node)));
    let shown =
        facts.labels.contains_key(label::SHOWS_CARDS).then(|| facts.allocatable.get(resource::NVIDIA_GPU));
    let cards = spec
        .filter(|spec| spec.agent.state == AgentState::Serving)
        .map(|spec| spec.cards.iter().filter(|card| !may_grow || spec.in_service(card)).count() as u64)
        .or(shown);
    cards.filter(|cards| {
        *cards > 0 && facts.has_pool_taint() && spec.is_none_or(|spec| !spec.agent.nvidia_plugin)
    })
}

/// The resources to write to the Node. `None` removes one. `cards` are its [`shown_cards`].
pub(super) fn changes(
    cluster: &Cluster,
    node: &NodeState,
    facts: &NodeFacts,
    is_ours: bool,
    cards: Option<u64>,
) -> BTreeMap<&'static str, Option<String>> {
    let amounts = match node.spec() {
        Some(_) if node.ledger_problem.is_some() => Vec::new(),
        Some(spec) => amounts(cluster, node, facts, spec),
        // A lost ledger is the agent's to restore; a node that the agent has left is wiped.
        None if is_ours => Vec::new(),
        None => vec![(resource::GPU_MEM, None)],
    };
    let is_news = |(resource, amount): &(&str, Option<u64>)| {
        PUBLISHED.iter().zip(facts.published).any(|(name, shown)| name == resource && shown != [*amount; 2])
    };
    let text = |resource, n| {
        if resource == resource::GPU_MEM { Mib::from_bytes_up(n).quantity() } else { n.to_string() }
    };
    let news = amounts.into_iter().filter(is_news);
    let mut changes: BTreeMap<_, _> =
        news.map(|(resource, amount)| (resource, amount.map(|n| text(resource, n)))).collect();
    // Once a plugin serves the resource, the kubelet writes it.
    let has_plugin = node.spec().is_some_and(|spec| spec.agent.nvidia_plugin);
    let may_write = !has_plugin && (cards.is_some() || facts.labels.contains_key(label::SHOWS_CARDS));
    if may_write && facts.allocatable.get(resource::NVIDIA_GPU) != cards.unwrap_or(0) {
        changes.insert(resource::NVIDIA_GPU, cards.map(|cards| cards.to_string()));
    }
    changes
}

fn amounts(
    cluster: &Cluster,
    node: &NodeState,
    facts: &NodeFacts,
    spec: &GpuNodeSpec,
) -> Vec<(&'static str, Option<u64>)> {
    let memory = free_and_charged(cluster, node, spec).max(least_memory(node, facts));
    let mut amounts = vec![(resource::GPU_MEM, Some(memory.bytes()))];
    if spec.agent.state == AgentState::Serving {
        amounts.push((resource::ALIYUN_COUNT, Some(spec.cards.len() as u64)));
        if !spec.serves_aliyun_devices() {
            let bound = node.bound.values().map(|pod| pod.resources.get(resource::ALIYUN_MEM));
            let bound = bound.fold(0, u64::saturating_add);
            amounts.push((resource::ALIYUN_MEM, Some(spec.aliyun_units().max(bound))));
        }
    }
    amounts
}

/// The scheduler subtracts what pods are charged, which is not always what they hold: a fraction may be on a smaller card
/// than it was charged for, and an adopted pod is not charged at all. So the capacity is what is free plus what is charged,
/// which normally is just the sum of the cards.
fn free_and_charged(cluster: &Cluster, node: &NodeState, spec: &GpuNodeSpec) -> Mib {
    let is_adopted = |held: &&Reservation| {
        held.uid().and_then(|uid| node.bound.get(uid)).is_some_and(|pod| pod.sharing.is_none())
    };
    // A pod counts for as long as its reservation does, since the kubelet counts it until it has stopped it.
    let charge = |held: &Reservation| cluster.pods().charge(&held.id).unwrap_or(held.total());
    let free: Mib = spec.cards.iter().map(|card| spec.unbooked(card)).sum();
    free + spec.reservations.iter().filter(|held| !is_adopted(held)).map(charge).sum()
}

/// The kubelet checks its pods against the capacity whenever it restarts, so the capacity does not fall below their
/// charges. Nor does it rise for them: the cache can hear of a bind before the end of the pod that made room for it.
///
/// The kubelet lists its pods before it asks the agent about a new one, and reads the capacity afterwards. It can thus still
/// count a pod that has been released since, so the capacity does not fall at all while a pod is on its way.
fn least_memory(node: &NodeState, facts: &NodeFacts) -> Mib {
    if node.bound.values().any(|pod| pod.awaits_kubelet_since.is_some()) {
        return facts.gpu_mem();
    }
    let charged: Mib = node.bound.values().flat_map(|pod| &pod.sharing).map(|pod| pod.charged).sum();
    charged.min(facts.gpu_mem())
}
