//! Evicting pods that stay outside their share.

use jiff::{SignedDuration, Timestamp};

use super::action::{Action, Notice};
use crate::{
    Settings,
    api::Reservation,
    cluster::{Cluster, Edit, NodeState, PodFacts},
    names::label,
};

/// Nobody is evicted on a reading older than this.
const READING_IS_FRESH: SignedDuration = SignedDuration::from_secs(15);

/// The eviction that a started reservation calls for, or the request for a fresh reading that must come first.
pub(super) fn eviction(
    cluster: &Cluster,
    settings: &Settings,
    now: Timestamp,
    node: &NodeState,
    held: &Reservation,
) -> Option<Action> {
    let pod = node.bound.get(held.uid()?).filter(|pod| !pod.terminating)?;
    let (age, offence) = (now.duration_since(held.violation.as_ref()?.seen_at.0), held.offence()?);
    let chosen = cluster.namespaces.get(&pod.namespace).and_then(|labels| labels.get(label::ENFORCEMENT));
    if !chosen.map_or(settings.evict, |policy| policy == "evict") {
        return None;
    }
    if age.abs() >= READING_IS_FRESH {
        return Some(Action::Edit { node: node.name.clone(), edit: Edit::Recheck { id: held.id.clone() } });
    }
    let message = format!("evicted because it {offence}");
    let notice = Notice { is_warning: true, reason: "EvictedForGpuMemory".into(), message };
    Some(Action::Evict { pod: pod.clone(), notice })
}

/// Whether a planned eviction would still be planned. Ask just before sending it: the pod may be back within its share.
pub fn eviction_stands(cluster: &Cluster, settings: &Settings, now: Timestamp, pod: &PodFacts) -> bool {
    let Some(node) = pod.node.as_ref().and_then(|node| cluster.node(node)) else { return false };
    let mut own = node.written().iter().filter(|held| held.uid() == Some(&pod.uid));
    own.any(|held| matches!(eviction(cluster, settings, now, node, held), Some(Action::Evict { .. })))
}
