//! Keeping the scheduler's own preemption away from *protected* pods: groups' members, and pods with a disruption budget.
//!
//! On an open node any open pod can take the room that another has reserved, and the scheduler then preempts for that one,
//! sparing nobody. So while a sharing pod outranks a protected one, both reach a one-card node only by invitation. The write
//! that invites them also closes the node, and it stays closed for the protected pod.

use super::group_of;
use crate::cluster::{Cluster, NodeState, PodFacts};

fn is_protected(cluster: &Cluster, pod: &PodFacts) -> bool {
    group_of(pod).is_some() || cluster.budgets.covering(pod).next().is_some()
}

/// Whether a pod is protected and outranked. Running pods count as outranking too: they stand for the pods that will follow them,
/// so the nodes are closed before those come.
pub(crate) fn at_risk(cluster: &Cluster) -> impl Fn(&PodFacts) -> bool + Copy {
    let highest =
        cluster.unseen().map(|held| held.priority).chain(cluster.pods().priorities().next_back()).max();
    move |pod| Some(pod.priority) < highest && is_protected(cluster, pod)
}

fn outranks_protected(cluster: &Cluster, pod: &PodFacts) -> bool {
    let is_lower = |priority: i32| priority < pod.priority;
    // A reservation does not have its pod's labels, so any budget in its namespace may be its own.
    cluster
        .unseen()
        .any(|held| is_lower(held.priority) && cluster.budgets.of(&held.namespace).next().is_some())
        || (cluster.pods().priorities().next().is_some_and(is_lower)
            && cluster.pods().iter().any(|other| {
                is_lower(other.priority)
                    && other.sharing.is_some()
                    && other.end.is_none()
                    && is_protected(cluster, other)
            }))
}

/// Whether a new pod is protected and outranked, or could preempt a protected pod.
pub(crate) fn must_avoid_open_nodes(cluster: &Cluster, pod: &PodFacts) -> bool {
    at_risk(cluster)(pod)
        || (pod.unbound().is_some_and(|unbound| !unbound.never_preempts) && outranks_protected(cluster, pod))
}

/// The one-card nodes that have or expect a protected pod that is outranked.
pub fn nodes_to_protect(cluster: &Cluster) -> impl Iterator<Item = String> {
    let is_at_risk = at_risk(cluster);
    let needs_closing = move |node: &&NodeState| {
        let booked = node.tenants.on(0).iter().filter_map(|tenant| tenant.pod.as_deref());
        let adopted = booked.filter(|pod| pod.sharing.is_none());
        node.occupants().filter(|pod| pod.sharing.is_some()).chain(adopted).any(is_at_risk)
    };
    cluster.nodes().filter(|node| node.rooms.len() == 1).filter(needs_closing).map(|node| node.name.clone())
}
