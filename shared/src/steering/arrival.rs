//! The agent's half. The kubelet asks for a pod's cards, and checks the pod against its Node right after the answer. So the
//! agent [starts](start) the reservation, and then keeps the kubelet waiting at the [`Gate`].

use jiff::{SignedDuration, Timestamp};

use super::timing::{CONFIRMING, LETTING_IN};
use crate::{
    Mib,
    api::{GpuNodeSpec, Reservation, affinity::Terms},
    cluster::NodeFacts,
    ledger::{Arrival, Shortfall},
    names::label,
};

/// `queued` are the pods that are bound to the node, and that the kubelet has yet to take on. It asks about one at a time,
/// so they share the first one's write.
pub fn start(
    spec: &mut GpuNodeSpec,
    arrival: &Arrival,
    queued: &[Arrival],
    now: Timestamp,
) -> Result<Reservation, Shortfall> {
    let is_written_anyway = spec.started_by(&arrival.pod.uid).is_none();
    let is_bound = |held: &Reservation| queued.iter().any(|pod| pod.id.as_ref() == Some(&held.id));
    let started = spec.start(arrival, is_bound, now)?;
    for pod in queued.iter().filter(|_| is_written_anyway) {
        spec.start_reserved(pod);
    }
    Ok(started.reservation)
}

/// A pod whose reservation has started.
pub struct Starting<'a> {
    pub id: &'a str,
    pub terms: &'a Terms,
    pub held: &'a Reservation,
    /// Whether its annotations name the cards that it was given.
    pub is_annotated: bool,
    /// The `vramshare.io/gpu-mem` of all the pods that the kubelet counts with it.
    pub charged: Mib,
}

/// Whether the kubelet may go on. The reconciler opens it, by the Node's labels and capacity.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gate {
    /// The kubelet would fail the pod.
    Shut,
    /// It would pass now, but a write that shuts it out may be under way, or its annotations are wrong.
    Unconfirmed,
    Open,
}

impl Gate {
    pub fn of(pod: &Starting<'_>, node: &str, facts: &NodeFacts) -> Self {
        let is_confirmed =
            || facts.labels.get(&label::invited(pod.id)).is_some_and(|it| it == label::CONFIRMED);
        if !pod.terms.matches(pod.id, node, &facts.labels) || pod.charged > facts.gpu_mem() {
            Self::Shut
        } else if !pod.is_annotated || (pod.held.unplanned && pod.terms.invited && !is_confirmed()) {
            Self::Unconfirmed
        } else {
            Self::Open
        }
    }

    /// How long after its call the kubelet is let through all the same.
    pub fn patience(self) -> SignedDuration {
        match self {
            Self::Shut => LETTING_IN,
            Self::Unconfirmed => CONFIRMING,
            Self::Open => SignedDuration::ZERO,
        }
    }
}
