//! Checking edits against the very version of a ledger that their write will replace.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;

use super::Picker;
use crate::{
    api::{CardClaim, GpuNodeSpec},
    cluster::{Cluster, Edit, Write},
};

impl Cluster {
    /// Applies edits to a copy of the cached ledger.
    pub fn prepare(&mut self, node: &str, edits: &[Edit], now: Timestamp) -> Write {
        let readable = self.node(node).filter(|state| state.ledger_problem.is_none());
        let Some(mut ledger) = readable.and_then(|state| state.ledger.clone()) else {
            return Write { ledger: None, accepted: vec![false; edits.len()] };
        };
        let before = ledger.spec.clone();
        // Holds that were decided after this batch was taken step aside while it is checked.
        let mut later = Vec::new();
        self.change_reservations(node, |state| later = std::mem::take(&mut state.tentative));
        later.retain(|held| edits.iter().all(|edit| edit.id() != held.id));

        // The index does not show a growth until it is written, so it shares no write with other bookings. It is planned again.
        let mut has_booking = edits.iter().any(|edit| matches!(edit, Edit::Reserve { .. }));
        let mut apply = |edit: &Edit| {
            if let Edit::Recheck { uid } = edit {
                ledger.spec.forget_violation(uid);
            }
            let GpuNodeSpec { reservations, claims, claim_pauses, .. } = &mut ledger.spec;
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
                    // Its reserved term would let it in before the agent has taken the loans back.
                    let is_pinned = pod.is_proposed() && pod.node.is_none();
                    if is_pinned
                        && self.node(node).is_some_and(|state| state.may_have_lent(&reservation.cards))
                    {
                        return false;
                    }
                    reservations.push((**reservation).clone());
                    let is_taken =
                        |claim: &&CardClaim| claim.cards == reservation.cards && claims.contains(claim);
                    let taken = self
                        .room_held_for(pod)
                        .map(|(_, claim)| claim)
                        .find(is_taken)
                        .map(|claim| claim.id.clone());
                    claims.retain(|claim| claim.id != reservation.id && Some(&claim.id) != taken.as_ref());
                    self.hold_reservation(node, reservation);
                }
                (Edit::Claim(_), Some(_)) => return false,
                (Edit::Claim(claim), None) => {
                    claims.retain(|earlier| earlier.id != claim.id);
                    claims.push((**claim).clone());
                }
                (Edit::Unclaim { id, pause }, _) => {
                    for claim in claims.extract_if(.., |claim| claim.id == *id) {
                        let paused =
                            claim.cards.into_iter().filter_map(|(uuid, _)| Some((uuid, pause.clone()?)));
                        claim_pauses.extend(paused);
                    }
                }
                (Edit::Recheck { .. }, _) | (_, None) => {}
                (Edit::Stretch { pod, stretch }, Some(at)) => {
                    let held = &mut reservations[at];
                    if let Some(size) = stretch.resize_mib.filter(|size| held.grows_to(*size)) {
                        let fits = self
                            .node(node)
                            .is_some_and(|state| self.lack_of_room(state, pod, held, size).is_none());
                        if !fits || std::mem::replace(&mut has_booking, true) {
                            return false;
                        }
                    }
                    if stretch.protected
                        && !held.stretch.protected
                        && !held.loans.is_empty()
                        && (!before.could_book_loans(held) || std::mem::replace(&mut has_booking, true))
                    {
                        return false;
                    }
                    held.stretch = *stretch;
                }
                (_, Some(at)) if reservations[at].is_started() => return false,
                (Edit::Withdraw { .. }, Some(at)) => {
                    reservations[at].withdrawn_at.get_or_insert(MicroTime(now));
                }
                (Edit::Drop { .. }, Some(at)) => drop(reservations.remove(at)),
            }
            true
        };
        let accepted = edits.iter().map(&mut apply).collect();
        self.change_reservations(node, |state| state.tentative.append(&mut later));
        Write { ledger: (ledger.spec != before).then(|| ledger.sealed()), accepted }
    }
}
