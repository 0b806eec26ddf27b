//! The state of each pod, as one node sees it.

use std::sync::Arc;

use crate::{
    api::Reservation,
    cluster::{Cluster, NodeState, PodFacts, Presence},
    names::label,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// It has no reservation here, whatever its reserved term says.
    Waiting,
    /// It has a reservation, and this replica has not seen the pod. Its create is under way, or has failed.
    Unseen,
    /// Its reserved term matches.
    Reserved,
    /// It needs an invitation, and does not get it yet.
    Held(Hold),
    Invited,
    /// The node is being closed to it. The memory stays held until no bind can be under way.
    Withdrawing,
    Bound,
    /// It has finished, been deleted, or been bound to another node.
    Ended,
}

/// Why an invitation is held back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hold {
    /// Reservations on several nodes cannot be written as one, and some of its group's are missing.
    Group,
    /// See [`Outage`](super::Outage).
    Outage,
    /// The agent has yet to take back the loans of its memory.
    Loans,
    /// Spare placeholders would buy a node once this one repels them.
    Placeholders,
    /// A short pod could come and go without ever showing its card.
    Annotations,
    /// See [`pace`](super::pace).
    Turn,
}

#[derive(Clone, Copy, Debug)]
pub struct Steered<'a> {
    pub id: &'a str,
    pub state: State,
    pub pod: Option<&'a Arc<PodFacts>>,
    pub held: Option<&'a Reservation>,
}

/// Every pod that bears on a node's labels. `unpinned` are the pods whose reserved term names the node, and that have lost
/// their place there.
pub fn steered<'a>(
    cluster: &'a Cluster,
    node: &'a NodeState,
    unpinned: &'a [Arc<PodFacts>],
    hold: impl Fn(&PodFacts, &Reservation) -> Option<Hold>,
) -> Vec<Steered<'a>> {
    let of_reservation = |held: &'a Reservation| {
        let started = held.uid().and_then(|uid| node.bound.get(uid));
        let (state, pod) = match started.map_or_else(|| cluster.pods().presence(&held.id), Presence::Present)
        {
            Presence::Departed => (State::Ended, None),
            Presence::Unseen if held.is_withdrawn() => (State::Withdrawing, None),
            Presence::Unseen => (State::Unseen, None),
            Presence::Present(pod) => (state_of(node, pod, held, || hold(pod, held)), Some(pod)),
        };
        Steered { id: pod.and_then(|pod| pod.id()).unwrap_or(&held.id), state, pod, held: Some(held) }
    };
    let mut all: Vec<_> = node.written().iter().map(of_reservation).collect();
    let others = node.bound.values().map(|pod| (pod, State::Bound));
    for (pod, state) in others.chain(unpinned.iter().map(|pod| (pod, State::Waiting))) {
        if let Some(id) = pod.id().filter(|id| all.iter().all(|known| known.id != *id)) {
            all.push(Steered { id, state, pod: Some(pod), held: None });
        }
    }
    all
}

fn state_of(
    node: &NodeState,
    pod: &PodFacts,
    held: &Reservation,
    hold: impl FnOnce() -> Option<Hold>,
) -> State {
    // The pod may have followed an invitation already, so a hold takes none back.
    let has_label = |key: String| node.facts.as_ref().is_some_and(|it| it.labels.contains_key(&key));
    // A pod that comes back to its first node is let in by the end of its revocation.
    let awaits_loans =
        || has_label(label::revoked(&held.id)) && node.spec().is_some_and(|spec| spec.awaits_loans(held));
    match &pod.node {
        Some(other) if *other != node.name => State::Ended,
        _ if pod.node.is_some() || held.is_started() => State::Bound,
        _ if held.is_withdrawn() => State::Withdrawing,
        _ if awaits_loans() => State::Held(Hold::Loans),
        _ if pod.sharing.as_ref().is_some_and(|it| it.terms.is_pinned_to(&node.name)) => State::Reserved,
        _ if has_label(label::invited(&held.id)) => State::Invited,
        _ => hold().map_or(State::Invited, State::Held),
    }
}
