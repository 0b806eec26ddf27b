//! The last look before a sharing pod is bound. A pod that the kubelet rejects is Failed for good, while one whose
//! bind is denied is simply tried again.
//!
//! The scheduler can be wrong about a node in two ways. After an outage of the API server its copy of the Node can be a
//! minute old. And on an open node it counts a force-deleted pod's memory as free while that pod still runs.

use jiff::Timestamp;

use crate::{
    api::Reservation,
    cluster::{Cluster, Presence},
    ledger::fits,
    placement::Reason,
    request::Denial,
};

/// Why the pod with this UID would fail on the node now. What the index does not know is left to the agent.
pub fn deny_binding(cluster: &Cluster, uid: &str, node: &str, now: Timestamp) -> Option<Denial> {
    let (sharing, node) = (cluster.pods().get(uid)?.sharing.as_ref()?, cluster.node(node)?);
    let (facts, spec) = (node.facts.as_ref()?, node.spec()?);
    let started = spec.reservations.iter().filter(|held| held.is_started());
    let has_ended = |held: &Reservation| matches!(cluster.pods().presence(&held.id), Presence::Departed);
    let has_room =
        || spec.rooms_beside(started.clone()).iter().any(|room| fits(sharing.request.amount, *room));
    let cause = if !facts.has_plugin {
        Reason::NoAgent.to_string()
    } else if node.is_cooling(now) {
        Reason::Cooling.to_string()
    } else if spec.reservation(&sharing.id).is_some() {
        return None;
    } else if !sharing.steering.matches(&sharing.id, &node.name, &facts.labels) {
        "it is closed to the pod".into()
    } else if started.clone().any(has_ended) || !has_room() {
        "its GPU memory is not free yet".into()
    } else {
        return None;
    };
    Some(Denial(format!(
        "node {} cannot start the pod now: {cause}; the scheduler will try again",
        node.name
    )))
}
