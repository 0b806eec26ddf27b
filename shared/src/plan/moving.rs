//! Watching over a pod that is reserved and not yet bound, and taking the reservation back if it is stuck.
//!
//! Moving takes three steps, so that a bind that is already under way does no harm: the reservation is marked
//! withdrawn; the node's labels stop matching the pod; and after a grace period and a live read the memory is
//! freed. The pod then waits like any other, and is invited to its next node.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};

use super::{Action, Notice, Pass};
use crate::{
    cluster::{Edit, NodeState, PodFacts, Sharing, Unbound},
    ledger::Reservation,
    names::label,
    placement::Picker,
};

/// Time for a bind that the scheduler has already decided on to show.
const SETTLE: SignedDuration = SignedDuration::from_secs(2);
/// An invited pod was Unschedulable before, so only time tells that it was refused again. The scheduler retries
/// within its longest backoff, 10 s.
const RETRY: SignedDuration = SignedDuration::from_secs(12);
/// How long a node that refused a pod is left out. It doubles with each refusal, twice.
const SHUN: SignedDuration = SignedDuration::from_secs(20);

/// A pod whose annotations cannot be written is invited all the same after this long.
const TELLING: SignedDuration = SignedDuration::from_secs(5);

enum Trouble {
    /// The picker itself would no longer choose the node.
    Known(String),
    /// The scheduler applies a rule that the picker does not know.
    Refused,
}

impl Pass<'_> {
    pub(super) fn check_reserved(&mut self, pod: &Arc<PodFacts>, sharing: &Sharing, unbound: &Unbound) {
        let id = &sharing.id;
        let nodes = self.cluster.holders(id).iter().filter_map(|node| self.cluster.node(node));
        let mut active: Vec<_> = nodes
            .filter_map(|node| Some((node, node.written().iter().find(|held| held.id == *id)?)))
            .filter(|(_, held)| !held.is_withdrawn() && !held.is_started())
            .collect();
        // A write whose answer was lost, or a second leader, can leave two. Every leader keeps the same one.
        active.sort_by_key(|(node, held)| {
            (sharing.steering.pin.as_ref() != Some(&node.name), held.at.0, &node.name)
        });
        let withdraw = |node: &NodeState| Action::Edit {
            node: node.name.clone(),
            edit: Edit::Withdraw { id: id.clone() },
        };
        let Some((&(node, held), spares)) = active.split_first() else { return };
        self.actions.extend(spares.iter().map(|(node, _)| withdraw(node)));
        if node.ledger_problem.is_some() {
            return;
        }

        let history = self.planner.history.entry(id.clone()).or_default();
        if self.cluster.volumes.is_provisioning(&pod.namespace, &unbound.constraints, &node.name) {
            history.provisioning_at = Some(self.now);
        }
        let since = held.at.0.max(history.provisioning_at.unwrap_or(held.at.0));
        let is_let_in =
            node.facts.as_ref().is_some_and(|facts| sharing.steering.matches(id, &node.name, &facts.labels));
        history.let_in.take_if(|(name, at)| !is_let_in || *name != node.name || *at < held.at.0);
        let let_in = is_let_in.then(|| history.let_in.get_or_insert((node.name.clone(), self.now)).1);
        let Some(trouble) = self.trouble(pod, node, held, since, let_in) else {
            // A pod is told its card before it is invited, or a short one could come and go without ever showing it.
            let patch = self.show_reservation(pod, node, held);
            let is_invited =
                node.facts.as_ref().is_some_and(|facts| facts.labels.contains_key(&label::invited(id)));
            if patch.is_some() && !is_invited && self.now.duration_since(held.at.0) < TELLING {
                self.held_back.insert(id.clone());
            }
            self.actions.extend(patch);
            return;
        };
        self.actions.push(withdraw(node));
        let history = self.planner.history.entry(id.clone()).or_default();
        let setback = history.setbacks.entry(node.name.clone()).or_default();
        if setback.until > self.now {
            return;
        }
        let (cause, shun) = match trouble {
            Trouble::Known(cause) => (cause, SETTLE),
            Trouble::Refused => {
                setback.refusals += 1;
                ("the scheduler does not accept it".into(), SHUN * (1 << (setback.refusals - 1).min(2)))
            }
        };
        setback.until = self.now + shun;
        let message = format!("giving up the reservation on node {}: {cause}", node.name);
        self.actions.push(Action::Moving {
            pod: pod.clone(),
            notice: Notice { is_warning: false, reason: "Moving".into(), message },
        });
    }

    /// `since` is when the pod had both its reservation and its volumes, and `let_in` when the labels first matched.
    fn trouble(
        &self,
        pod: &PodFacts,
        node: &NodeState,
        held: &Reservation,
        since: Timestamp,
        let_in: Option<Timestamp>,
    ) -> Option<Trouble> {
        let (sharing, unbound) = (pod.sharing.as_ref()?, pod.unbound()?);
        if self.now.duration_since(since) < SETTLE {
            return None;
        }
        if unbound.gated {
            return Some(Trouble::Known("the pod has scheduling gates".into()));
        }
        let spec = match Picker::new(self.cluster, pod, self.now)?.admits(node) {
            Ok((_, spec)) => spec,
            Err(reason) => return Some(Trouble::Known(reason.to_string())),
        };
        if !held.cards.keys().all(|uuid| spec.card(uuid).is_some_and(|card| spec.in_service(card))) {
            return Some(Trouble::Known("its card is faulty or cordoned".into()));
        }

        let refused_at = unbound.unschedulable.filter(|_| unbound.nominated.is_none())?;
        let is_first_try =
            sharing.steering.pin.as_ref() == Some(&node.name) && since.as_second() <= refused_at.as_second();
        // Condition times are cut to the second.
        let patience = if is_first_try { SETTLE + SignedDuration::from_secs(1) } else { RETRY };
        (self.now.duration_since(refused_at.max(since).max(let_in?)) >= patience).then_some(Trouble::Refused)
    }
}
