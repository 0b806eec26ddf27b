//! Between the ledger and the pods' grants: what the lender may hand out, and what the ledger is to say of that.

use jiff::Timestamp;
use vramshare_cap::lending::{Spare, Terms};
use vramshare_shared::{
    Mib,
    api::{Card, GpuNodeSpec, Reservation, Stretch},
};

use super::suspension;
use crate::state::{Granted, State};

/// A borrower with no work for this long is the first to be evicted.
const IDLE_SECONDS: u64 = 60;

pub fn terms(spec: &GpuNodeSpec, held: &Reservation, card: &Card) -> Terms {
    let size = held.on(&card.uuid);
    // An earlier release's webhook does not count a growth, and may have given its room away.
    let new_size =
        held.stretch.resize_mib.filter(|new| *new < size || spec.booked(card) <= card.capacity_mib);
    Terms {
        size: size.bytes(),
        new_size: new_size.unwrap_or(size).bytes(),
        limit: held.stretch.limit_mib.unwrap_or_default().min(card.capacity_mib).bytes(),
        booked: held.booked_on(&card.uuid).unwrap_or_default().bytes(),
    }
}

pub fn spare(spec: &GpuNodeSpec, card: &Card) -> Spare {
    Spare {
        unbooked: spec.unbooked(card).bytes(),
        lendable: card.lendable_mib.min(spec.worth_lending(card)).bytes(),
    }
}

/// Whether the lender must keep looking at a pod's grant.
pub fn may_change(held: &Reservation, granted: &Granted) -> bool {
    held.stretch.limit_mib.is_some()
        || held.resizing().is_some()
        || granted.cards != held.cards
        || granted.suspension.is_asleep()
}

/// Writes the sizes that have come into force, the loans, and what each card may lend.
pub fn note(spec: &mut GpuNodeSpec, state: &State, now: Timestamp) {
    let Some(grants) = &state.grants else { return };
    let usage = grants.values().any(|it| it.is_recalled).then(|| state.usage.report(now));
    for held in &mut spec.reservations {
        let Some(uid) = held.uid().map(str::to_owned) else { continue };
        let granted = grants.get(&uid);
        let has_none =
            granted.is_none() && state.pods.get(&uid).is_some_and(|pod| pod.is_admitted && !pod.is_finished);
        held.fixed = has_none && (held.fixed || held.stretch != Stretch::default());
        let Granted { cards, sizes, is_recalled, suspension, overdue_for, .. } =
            granted.cloned().unwrap_or_default();
        held.suspension = suspension;
        if has_none {
            held.suspension.unsuspendable = suspension::obstacle(state, held, None);
        }

        let is_reached = |new: &Mib| held.cards.keys().all(|uuid| sizes.get(uuid) == Some(new));
        if let Some(new) = held.resizing().filter(is_reached) {
            held.cards.iter_mut().for_each(|(_, size)| *size = new);
        }
        let loans =
            cards.into_iter().map(|(uuid, granted)| (granted.max(overdue_for) - held.on(&uuid), uuid));
        held.loans = loans.filter(|(loan, _)| !loan.is_zero()).map(|(loan, uuid)| (uuid, loan)).collect();
        held.recalled = is_recalled && !held.loans.is_empty();
        let idle_on = |uuid| Some(usage.as_ref()?.cards.get(uuid)?.activity.get(&uid)?.idle_seconds);
        held.idle = held.recalled && held.cards.keys().all(|uuid| idle_on(uuid) >= Some(IDLE_SECONDS));
    }
    let lendable: Vec<_> =
        spec.cards.iter().map(|card| spec.worth_lending(card).max(spec.borrowed(card))).collect();
    spec.cards.iter_mut().zip(lendable).for_each(|(card, size)| card.lendable_mib = size);
}

/// Whether the cards have a started pod's memory for it, whatever the others have been lent.
pub fn are_back(state: &State, held: &Reservation) -> bool {
    let (Some(spec), Some(grants)) = (state.spec(), &state.grants) else { return state.grants.is_some() };
    spec.cards.iter().filter(|card| held.cards.contains_key(&card.uuid)).all(|card| {
        let loan = |other: &Reservation| {
            Some(*grants.get(other.uid()?)?.cards.get(&card.uuid)? - other.on(&card.uuid))
        };
        let booked: Mib = spec.started().map(|other| other.on(&card.uuid)).sum();
        spec.started().filter_map(loan).sum::<Mib>() <= card.capacity_mib - booked
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        decide::testing::{NOW, gib, pod, reserved, started, state},
        state::LocalPod,
    };

    /// `p` has 2 GiB of card 0, and a grant of this many.
    fn node(granted: Option<u64>, stretch: Stretch, more: Vec<Reservation>) -> (GpuNodeSpec, State) {
        let mut state = state([LocalPod { is_admitted: true, ..pod("p", gib(2)) }]);
        let on_card = |gib| vramshare_shared::api::Shares::from_iter([("GPU-0".to_owned(), Mib::gib(gib))]);
        let granted =
            granted.map(|gib| Granted { cards: on_card(gib), sizes: on_card(gib), ..Default::default() });
        state.grants = Some(granted.map(|it| ("p".to_owned(), it)).into_iter().collect());
        let reservations = [vec![Reservation { stretch, ..started("p", 0, 2) }], more].concat();
        let mut spec = GpuNodeSpec {
            cards: state.shared_cards().cloned().collect(),
            reservations,
            ..Default::default()
        };
        note(&mut spec, &state, NOW);
        state.ledger = Some(vramshare_shared::api::GpuNode::new("a", spec.clone()));
        (spec, state)
    }

    #[test]
    fn a_card_offers_what_is_unbooked_and_wanted_and_never_less_than_it_has_lent() {
        let stretch = Stretch { limit_mib: Some(Mib::gib(12)), ..Default::default() };
        let lendable = |granted, booked| {
            node(Some(granted), stretch, vec![reserved("new", 0, booked)]).0.cards[0].lendable_mib
        };
        assert_eq!([lendable(2, 1), lendable(2, 10), lendable(9, 10)], [10, 4, 7].map(Mib::gib));
    }

    #[test]
    fn a_new_size_enters_the_ledger_only_once_the_grant_has_it() {
        let size = |new, granted| {
            let stretch = Stretch { resize_mib: Some(Mib::gib(new)), ..Default::default() };
            let held = node(granted, stretch, Vec::new()).0.reservations.remove(0);
            (held.total().get() / 1024, held.fixed)
        };
        assert_eq!(
            [size(6, Some(2)), size(6, Some(6)), size(1, Some(2)), size(1, Some(1))],
            [2, 6, 2, 1].map(|it| (it, false))
        );
        assert_eq!(size(1, None), (2, true));
    }

    #[test]
    fn a_pod_whose_memory_is_still_lent_is_not_let_through() {
        let owner = started("owner", 0, 10);
        let are_back =
            |granted| are_back(&node(Some(granted), Stretch::default(), vec![owner.clone()]).1, &owner);
        assert_eq!([6, 7].map(are_back), [true, false]);
    }
}
