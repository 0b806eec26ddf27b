//! Closing the one-card nodes on which the scheduler could preempt a protected pod.

use jiff::SignedDuration;

use super::Pass;
use crate::{
    cluster::{NodeState, PodFacts},
    names::label,
    queue::{at_risk, nodes_to_protect},
};

/// A bind that the scheduler had begun when its node closed, or its pod was deleted, is made or denied by then.
pub(super) const BINDS_SETTLE: SignedDuration = SignedDuration::from_secs(3);

impl Pass<'_> {
    /// A protected pod has the open term if nothing outranked it when it was created. The scheduler may then have put it on any
    /// open node, in room that the ledger shows as free. So a pod that could preempt is invited only once that is known.
    pub(super) fn protect_pods(&mut self) {
        let (cluster, now, last_open) = (&*self.cluster, self.now, &mut self.planner.last_open);
        self.kept_closed.extend(nodes_to_protect(cluster));
        last_open.retain(|_, at| now.duration_since(*at) < BINDS_SETTLE);

        let (is_at_risk, lowest) = (at_risk(cluster), cluster.pods().priorities().next());
        let is_open = |pod: &PodFacts| pod.sharing.as_ref().is_some_and(|sharing| sharing.steering.open);
        let may_go_anywhere = cluster.pods().unbound().any(|pod| is_open(pod) && is_at_risk(pod));
        for node in cluster.nodes().filter(|node| node.rooms.len() == 1) {
            if may_go_anywhere
                && node.facts.as_ref().is_some_and(|it| !it.labels.contains_key(label::INVITE_ONLY))
            {
                last_open.insert(node.name.clone(), now);
            }
            let is_settling = last_open.contains_key(&node.name);
            if may_go_anywhere || is_settling {
                self.kept_closed.insert(node.name.clone());
            }
            if is_settling || (self.kept_closed.contains(&node.name) && has_unbooked_pod(node)) {
                let preemptors = node.expected.iter().filter(|pod| Some(pod.priority) > lowest);
                self.held_back.extend(preemptors.filter_map(|pod| pod.id()).map(str::to_owned));
            }
        }
    }
}

/// Whether a sharing pod is bound there with no reservation, and the agent has yet to book it.
fn has_unbooked_pod(node: &NodeState) -> bool {
    let mut ids =
        node.bound.values().filter(|pod| pod.awaits_kubelet_since.is_some()).filter_map(|pod| pod.id());
    ids.any(|id| node.written().iter().all(|held| held.id != id))
}
