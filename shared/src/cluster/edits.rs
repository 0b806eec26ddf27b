//! Changes to a ledger, from the decision to the write.
//!
//! A new reservation is first held tentatively in the index, so that the next decision sees it. The edits that
//! queue for one node then share a write. [`Cluster::prepare`] checks each against the very version of the ledger
//! that the write will replace, so if the compare-and-swap succeeds, every check was true.

use std::sync::Arc;

use jiff::Timestamp;

use super::{Cluster, PodFacts};
use crate::{
    Mib,
    api::{CardClaim, ClaimPause, GpuNode, Reservation, Stretch},
    ledger::Placement,
};

/// What the webhook may do to a ledger. None of it frees a started reservation.
#[derive(Clone, Debug)]
pub enum Edit {
    /// It replaces the pod's claim on the node, if it has one.
    Reserve {
        pod: Arc<PodFacts>,
        reservation: Box<Reservation>,
    },
    Withdraw {
        id: String,
    },
    Drop {
        id: String,
    },
    /// Growth holds only where the pod's cards have room for it.
    Stretch {
        pod: Arc<PodFacts>,
        stretch: Stretch,
    },
    /// Clears a pod's old violation. If it still holds, the agent writes it again with a fresh reading.
    Recheck {
        uid: String,
    },
    /// It replaces the pod's earlier claim on the node.
    Claim(Box<CardClaim>),
    /// With a pause for its cards, if they have idled in vain.
    Unclaim {
        id: String,
        pause: Option<ClaimPause>,
    },
}

impl Edit {
    pub fn id(&self) -> &str {
        match self {
            Self::Reserve { reservation, .. } => &reservation.id,
            Self::Stretch { pod, .. } => pod.id().unwrap_or_default(),
            Self::Claim(claim) => &claim.id,
            Self::Recheck { uid } => uid,
            Self::Withdraw { id } | Self::Drop { id } | Self::Unclaim { id, .. } => id,
        }
    }
}

#[derive(Debug)]
pub struct Write {
    /// `None` if nothing would change.
    pub ledger: Option<GpuNode>,
    /// For each edit, whether it holds once the ledger is written.
    pub accepted: Vec<bool>,
}

/// What became of an edit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Written,
    /// Another writer took the room, or kept winning the race.
    Refused,
    /// The API server did not say. The reconciler repairs the ledger either way.
    Unknown,
}

impl Cluster {
    /// Holds a placement until [`Self::let_go`], and returns the edit that makes it last.
    pub fn hold(&mut self, pod: &Arc<PodFacts>, placement: &Placement, now: Timestamp) -> Edit {
        let lends = self.node(&placement.node).and_then(|node| node.spec()).is_some_and(|spec| spec.lends());
        let mut reservation = Reservation {
            stretch: Stretch {
                limit_mib: self.limit_for(pod).0.filter(|_| lends),
                suspend_after_seconds: self.suspend_after_for(pod).ok().flatten().filter(|_| lends),
                ..Default::default()
            },
            priority: pod.priority,
            owner: pod.owner.clone(),
            cpu_milli: pod.resources.cpu_milli,
            memory_mib: Mib::from_bytes_up(pod.resources.memory_bytes),
            ..Reservation::new(pod.id().unwrap_or_default(), &pod.namespace, placement.cards.clone(), now)
        };
        pod.sharing.iter().for_each(|sharing| reservation.follow(&sharing.request));
        self.hold_reservation(&placement.node, &reservation);
        Edit::Reserve { pod: pod.clone(), reservation: Box::new(reservation) }
    }

    /// As [`Self::hold`], for a reservation that was decided on a snapshot.
    pub fn hold_reservation(&mut self, node: &str, reservation: &Reservation) {
        self.change_reservations(node, |state| state.tentative.push(reservation.clone()));
    }

    /// Ends the tentative holds of edits that have been written, or will not be.
    pub fn let_go<'a>(&mut self, node: &str, edits: impl IntoIterator<Item = &'a Edit>) {
        let reserved = edits.into_iter().filter(|edit| matches!(edit, Edit::Reserve { .. }));
        let ids: Vec<_> = reserved.map(Edit::id).collect();
        if !ids.is_empty() {
            self.change_reservations(node, |state| {
                state.tentative.retain(|held| !ids.contains(&held.id.as_str()))
            });
        }
    }
}
