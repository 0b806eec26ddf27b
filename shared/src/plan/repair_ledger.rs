//! Repairing one node's ledger against its pods.

use jiff::{SignedDuration, Timestamp};

use super::{Action, Pass, Planner, Verification, eviction::evictions, protecting::BINDS_SETTLE};
use crate::{
    cluster::{Edit, Presence},
    ledger::AgentState,
    names::label,
};

/// The API server gives a create 34 s.
pub(super) const EXPIRY: SignedDuration = SignedDuration::from_secs(60);
/// While real pods wait, a pod that has not appeared loses its place sooner. Should it come after all, the node
/// is revoked for it and it waits its turn.
const EXPIRY_UNDER_PRESSURE: SignedDuration = SignedDuration::from_secs(5);
/// How long the scheduler gets to notice that a node is closed to a pod.
const GRACE: SignedDuration = SignedDuration::from_secs(2);

impl Planner {
    /// The time since it was first asked about this reservation.
    fn closed_for(&mut self, node: &str, id: &str, now: Timestamp) -> SignedDuration {
        now.duration_since(*self.closed_since.entry((node.to_owned(), id.to_owned())).or_insert(now))
    }
}

impl Pass<'_> {
    /// Returns whether the passing of time alone may call for more.
    pub(super) fn repair_ledger(&mut self, name: &str) -> bool {
        let Some(node) = self.cluster.node(name).filter(|node| node.ledger.is_some()) else { return false };
        // An agent that has been taken off its node is not there to release what it started.
        let is_idle = node.spec().is_some_and(|spec| spec.agent.state == AgentState::Stopped)
            && node.written().iter().all(|held| held.uid().is_some_and(|uid| !node.bound.contains_key(uid)));
        let Some(facts) =
            node.facts.as_ref().filter(|facts| !is_idle || facts.wants_agent() || facts.has_plugin)
        else {
            self.actions.push(Action::DeleteLedger { node: name.to_owned() });
            return true;
        };
        if node.ledger_problem.is_some() {
            return false;
        }

        self.actions.extend(evictions(self.cluster, self.settings, self.now, node));
        let mut awaits_bind = false;
        for held in node.written() {
            if held.is_started() {
                let Some(pod) = held.uid().and_then(|uid| node.bound.get(uid)) else { continue };
                let patch = self.show_reservation(pod, node, held);
                self.actions.extend(patch);
                continue;
            }
            let id = held.id.clone();
            let edit = |edit| Action::Edit { node: name.to_owned(), edit };
            let pod = match self.cluster.pods().presence(&id) {
                Presence::Present(pod) if pod.node.as_deref() == Some(name) => {
                    let patch = self.show_reservation(pod, node, held);
                    self.actions.extend(patch);
                    continue;
                }
                Presence::Present(pod) if pod.node.is_none() => Some(pod),
                // Bound elsewhere: the booking follows the pod, and that node's agent makes it.
                Presence::Present(_) => {
                    self.actions.push(edit(Edit::Drop { id }));
                    continue;
                }
                // The scheduler counts a deleted pod until its bind fails, and would preempt for a pod that got its room.
                Presence::Departed => {
                    if self.planner.closed_for(name, &id, self.now) >= BINDS_SETTLE {
                        self.actions.push(edit(Edit::Drop { id }));
                    }
                    awaits_bind = true;
                    continue;
                }
                Presence::Unseen => None,
            };

            let age = self.now.duration_since(held.at.0);
            let may_be_pinned = pod.is_none_or(|pod| {
                pod.sharing.as_ref().is_some_and(|sharing| sharing.steering.pin.as_deref() == Some(name))
            });
            let is_closed = held.is_withdrawn()
                && !facts.labels.contains_key(&label::invited(&id))
                && (!may_be_pinned || facts.labels.contains_key(&label::revoked(&id)));
            if (is_closed && self.planner.closed_for(name, &id, self.now) >= GRACE)
                || (pod.is_none() && age >= EXPIRY)
            {
                let (node, namespace) = (name.to_owned(), held.namespace.clone());
                self.actions.push(Action::Verify(Verification { node, id, namespace, pod: pod.cloned() }));
            } else if pod.is_none()
                && !held.is_withdrawn()
                && !self.left_waiting.is_empty()
                && age >= EXPIRY_UNDER_PRESSURE
            {
                self.actions.push(edit(Edit::Withdraw { id }));
            }
        }
        // A reservation whose pod is bound here waits on the agent, whose write brings the node up again.
        awaits_bind
            || !node.expected.is_empty()
            || !node.unseen.is_empty()
            || node.spec().is_some_and(|spec| spec.offenders().next().is_some())
    }
}
