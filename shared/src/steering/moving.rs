//! Taking back a reservation that is not being used. Every state before the bind has a deadline here.
//!
//! It takes three steps, so that a bind that is already under way does no harm: the reservation is marked withdrawn; the
//! node's labels stop matching the pod; and after a grace period and a live read the memory is freed. The pod then waits
//! like any other, and is invited to its next node.

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
};

use jiff::{SignedDuration, Timestamp};

use super::{
    outage::Outage,
    state::{Hold, State, Steered},
    timing::{
        BIND, BIND_UNDER_WAY, BIND_WITH_VOLUME, CREATE, CREATE_WHILE_OTHERS_WAIT, LATE, REFUSAL_PAUSE,
        SCHEDULER_RETRY, WATCH_LAG,
    },
};
use crate::{
    api::Reservation,
    cluster::{Attempt, Cluster, NodeState, PodFacts, Presence},
    names::label,
    placement::{Picker, Reason},
};

/// What to do with a reservation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// With the cause, if that is news to the pod.
    Withdraw(Option<Cause>),
    /// Drop it, unless a live read shows that the pod is bound there after all.
    Verify,
    Drop,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cause {
    Gated,
    /// The picker itself would no longer choose the node.
    Node(Reason),
    CardOutOfService,
    NotTried,
    /// The scheduler applies a rule that the picker does not know.
    Refused,
    NotBound,
    StillLent,
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Gated => f.write_str("the pod has scheduling gates"),
            Self::Node(reason) => reason.fmt(f),
            Self::CardOutOfService => f.write_str("its card is faulty or cordoned"),
            Self::NotTried => f.write_str("no scheduler has tried the pod"),
            Self::Refused => f.write_str("the scheduler does not accept it"),
            Self::NotBound => f.write_str("the scheduler has not bound the pod in time"),
            Self::StillLent => {
                f.write_str("the pods that borrowed its memory have not given it back in time")
            }
        }
    }
}

/// A reservation that a pod has lost.
#[derive(Clone, Copy, Debug, Default)]
pub struct Setback {
    /// The node is left out until then.
    pub until: Timestamp,
    /// How often the scheduler has refused it. Such a node is tried again only where no other will do.
    pub refusals: u32,
}

/// What one leader remembers. It only paces the steps: the deadlines count from the time in the reservation.
#[derive(Clone, Debug, Default)]
pub struct Mover {
    pub outage: Outage,
    /// By id, while the pod is unbound.
    pods: HashMap<String, History>,
    /// By node and id: since when a reservation's pod has been gone, or kept away by the labels.
    closed_since: HashMap<(String, String), Timestamp>,
}

#[derive(Clone, Debug, Default)]
struct History {
    /// By node.
    setbacks: BTreeMap<String, Setback>,
    /// The node on which the scheduler could place the pod, and since when.
    let_in: Option<(String, Timestamp)>,
}

impl Mover {
    pub fn forget_what_is_gone(&mut self, cluster: &Cluster) {
        self.pods.retain(|id, _| cluster.pods().is_unbound(id));
        self.closed_since.retain(|(node, id), _| cluster.holders(id).contains(node));
    }

    /// By node.
    pub fn setbacks(&self, pod: &PodFacts) -> impl Iterator<Item = (&String, &Setback)> + Clone + use<'_> {
        pod.id().and_then(|id| self.pods.get(id)).into_iter().flat_map(|history| &history.setbacks)
    }

    /// Since when the scheduler could place the pod, as of its latest [`Self::step`].
    pub(super) fn let_in_since(&self, id: &str) -> Option<Timestamp> {
        self.pods.get(id)?.let_in.as_ref().map(|(_, since)| *since)
    }

    /// `others_wait` says whether any pod that a scheduler has tried is waiting for room.
    pub fn step(
        &mut self,
        cluster: &Cluster,
        node: &NodeState,
        steered: Steered<'_>,
        others_wait: bool,
        now: Timestamp,
    ) -> Option<Step> {
        let Steered { id, state, pod, held } = steered;
        // A started reservation is the agent's to release.
        let held = held.filter(|held| !held.is_started())?;
        let age = now.duration_since(held.at.0);
        match state {
            State::Waiting | State::Bound => None,
            State::Unseen | State::Withdrawing if pod.is_none() && age >= CREATE => Some(Step::Verify),
            State::Unseen => (others_wait && age >= CREATE_WHILE_OTHERS_WAIT).then_some(Step::Withdraw(None)),
            State::Reserved | State::Held(_) | State::Invited if !is_the_one_to_keep(cluster, node, held) => {
                Some(Step::Withdraw(None))
            }
            State::Reserved | State::Held(_) | State::Invited => {
                let cause = match self.cause(cluster, node, pod?, held, others_wait, now)? {
                    Cause::NotBound if state == State::Held(Hold::Loans) => Cause::StillLent,
                    cause => cause,
                };
                Some(Step::Withdraw(self.note_setback(id, &node.name, &cause, now).then_some(cause)))
            }
            State::Withdrawing => {
                let has =
                    |key: String| node.facts.as_ref().is_some_and(|facts| facts.labels.contains_key(&key));
                let terms = pod.and_then(|pod| pod.sharing.as_ref()).map(|sharing| &sharing.terms);
                let may_be_pinned = terms.is_none_or(|terms| terms.is_pinned_to(&node.name));
                let is_closed = !has(label::invited(id)) && (!may_be_pinned || has(label::revoked(id)));
                (is_closed && self.closed_for(node, id, now) >= WATCH_LAG).then_some(Step::Verify)
            }
            // The scheduler counts a deleted pod until its bind fails, and would preempt for a pod that got its room.
            State::Ended => (self.closed_for(node, id, now) >= BIND_UNDER_WAY).then_some(Step::Drop),
        }
    }

    /// The time since it was first asked about this reservation.
    fn closed_for(&mut self, node: &NodeState, id: &str, now: Timestamp) -> SignedDuration {
        now.duration_since(*self.closed_since.entry((node.name.clone(), id.to_owned())).or_insert(now))
    }

    /// Why a pod that has room should lose it.
    fn cause(
        &mut self,
        cluster: &Cluster,
        node: &NodeState,
        pod: &PodFacts,
        held: &Reservation,
        others_wait: bool,
        now: Timestamp,
    ) -> Option<Cause> {
        let (terms, unbound, age) =
            (&pod.sharing.as_ref()?.terms, pod.unbound()?, now.duration_since(held.at.0));
        let is_provisioning =
            cluster.volumes().is_provisioning(&pod.namespace, &unbound.constraints, &node.name);
        let is_let_in = !is_provisioning && terms.matches(&held.id, &node.name, &node.facts.as_ref()?.labels);
        let let_in = &mut self.pods.entry(held.id.clone()).or_default().let_in;
        let_in.take_if(|(name, at)| !is_let_in || *name != node.name || *at < held.at.0);
        let let_in = is_let_in.then(|| let_in.get_or_insert((node.name.clone(), now)).1);

        if age < WATCH_LAG {
            return None;
        }
        if unbound.gated {
            return Some(Cause::Gated);
        }
        let spec = match Picker::new(cluster, pod, now)?.admits(node) {
            Ok((_, spec)) => spec,
            Err(reason) => return Some(Cause::Node(reason)),
        };
        if !held.cards.keys().all(|uuid| spec.card(uuid).is_some_and(|card| spec.in_service(card))) {
            return Some(Cause::CardOutOfService);
        }
        let is_overdue = age >= if is_provisioning { BIND_WITH_VOLUME } else { BIND };
        match unbound.attempt {
            Attempt::None if is_provisioning => is_overdue.then_some(Cause::NotBound),
            Attempt::None => (is_overdue || (others_wait && age >= LATE)).then_some(Cause::NotTried),
            _ if is_overdue => Some(Cause::NotBound),
            Attempt::Unschedulable(refused_at) if unbound.nominated.is_none() => {
                // Condition times are cut to the second.
                let is_first_try =
                    terms.is_pinned_to(&node.name) && held.at.0.as_second() <= refused_at.as_second();
                // The scheduler can bind nothing while the API server is away.
                let since = refused_at.max(let_in?).max(self.outage.last_failure().unwrap_or_default());
                let patience = if is_first_try { BIND_UNDER_WAY } else { SCHEDULER_RETRY };
                (now.duration_since(since) >= patience).then_some(Cause::Refused)
            }
            Attempt::Unschedulable(_) | Attempt::Failed => None,
        }
    }

    /// False if it is known already: a withdrawal is planned again until it shows.
    fn note_setback(&mut self, id: &str, node: &str, cause: &Cause, now: Timestamp) -> bool {
        let setback =
            self.pods.entry(id.to_owned()).or_default().setbacks.entry(node.to_owned()).or_default();
        if setback.until > now {
            return false;
        }
        let is_refusal = matches!(cause, Cause::Refused | Cause::NotBound);
        setback.until =
            now + if is_refusal { REFUSAL_PAUSE * (1 << setback.refusals.min(2)) } else { WATCH_LAG };
        setback.refusals += u32::from(is_refusal);
        true
    }
}

/// A write whose answer was lost, or a second leader, can leave a pod two reservations. Every leader keeps the same one.
fn is_the_one_to_keep(cluster: &Cluster, node: &NodeState, held: &Reservation) -> bool {
    let Presence::Present(pod) = cluster.pods().presence(&held.id) else { return true };
    let ranks = cluster.holders(&held.id).iter().filter_map(|name| {
        let other = cluster.node(name)?.spec()?.reservation(&held.id).filter(|it| !it.is_withdrawn())?;
        Some((!pod.sharing.as_ref()?.terms.is_pinned_to(name), other.at.0, name))
    });
    ranks.min().is_none_or(|(.., name)| *name == node.name)
}
