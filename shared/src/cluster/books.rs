//! Changes to a ledger, from the decision to the write.
//!
//! A new reservation is first held tentatively in the index, so that the next decision sees it. The edits that
//! queue for one node then share a write. [`Cluster::prepare`] checks each against the very version of the ledger
//! that the write will replace, so if the compare-and-swap succeeds, every check was true.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;

use super::{Cluster, PodFacts};
use crate::{
    Mib,
    ledger::{GpuNode, Reservation},
    placement::{Picker, Placement},
};

/// What the webhook may do to a ledger. None of it frees a started reservation.
#[derive(Clone, Debug)]
pub enum Edit {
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
    /// Clears an old violation. If it still holds, the agent writes it again with a fresh reading.
    Recheck {
        id: String,
    },
}

impl Edit {
    pub fn id(&self) -> &str {
        match self {
            Self::Reserve { reservation, .. } => &reservation.id,
            Self::Withdraw { id } | Self::Drop { id } | Self::Recheck { id } => id,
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

impl Cluster {
    /// Holds a placement until [`Self::let_go`], and returns the edit that makes it last.
    pub fn hold(&mut self, pod: &Arc<PodFacts>, placement: &Placement, now: Timestamp) -> Edit {
        let reservation = Reservation {
            owner: pod.owner.clone(),
            cpu_milli: pod.resources.cpu_milli,
            memory_mib: Mib::from_bytes_up(pod.resources.memory_bytes),
            ..Reservation::new(pod.id().unwrap_or_default(), &pod.namespace, placement.cards.clone(), now)
        };
        self.change_books(&placement.node, |state| state.tentative.push(reservation.clone()));
        Edit::Reserve { pod: pod.clone(), reservation: Box::new(reservation) }
    }

    /// Ends the tentative holds of edits that have been written, or will not be.
    pub fn let_go<'a>(&mut self, node: &str, edits: impl IntoIterator<Item = &'a Edit>) {
        let reserved = edits.into_iter().filter(|edit| matches!(edit, Edit::Reserve { .. }));
        let ids: Vec<_> = reserved.map(Edit::id).collect();
        if !ids.is_empty() {
            self.change_books(node, |state| state.tentative.retain(|held| !ids.contains(&held.id.as_str())));
        }
    }

    /// Applies edits to a copy of the cached ledger.
    pub fn prepare(&mut self, node: &str, edits: &[Edit], now: Timestamp) -> Write {
        let Some(mut ledger) = self.node(node).and_then(|state| state.ledger.clone()) else {
            return Write { ledger: None, accepted: vec![false; edits.len()] };
        };
        let before = ledger.spec.clone();
        // Holds that were decided after this batch was taken step aside while it is checked.
        let mut later = Vec::new();
        self.change_books(node, |state| later = std::mem::take(&mut state.tentative));
        later.retain(|held| edits.iter().all(|edit| edit.id() != held.id));

        let mut apply = |edit: &Edit| {
            let reservations = &mut ledger.spec.reservations;
            let at = reservations.iter().position(|held| held.id == edit.id());
            match (edit, at) {
                // An earlier write got through though its answer did not, or a second leader was quicker.
                (Edit::Reserve { reservation, .. }, Some(at)) => {
                    return reservations[at].cards == reservation.cards && !reservations[at].is_withdrawn();
                }
                (Edit::Reserve { pod, reservation }, None) => {
                    if !Picker::new(self, pod, now)
                        .is_some_and(|picker| picker.confirms(node, &reservation.cards))
                    {
                        return false;
                    }
                    reservations.push((**reservation).clone());
                    self.change_books(node, |state| state.tentative.push((**reservation).clone()));
                }
                (_, None) => {}
                (Edit::Recheck { .. }, Some(at)) => reservations[at].violation = None,
                (_, Some(at)) if reservations[at].is_started() => return false,
                (Edit::Withdraw { .. }, Some(at)) => {
                    reservations[at].withdrawn_at.get_or_insert(MicroTime(now));
                }
                (Edit::Drop { .. }, Some(at)) => drop(reservations.remove(at)),
            }
            true
        };
        let accepted = edits.iter().map(&mut apply).collect();
        self.change_books(node, |state| state.tentative.append(&mut later));
        Write { ledger: (ledger.spec != before).then(|| ledger.sealed()), accepted }
    }
}
