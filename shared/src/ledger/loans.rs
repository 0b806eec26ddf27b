//! The sums of loans. Only memory that nobody has booked is lent, so a loan takes no room from a booking.
//!
//! A loan cannot wait for a write. So the agent first notes on the card how much it may lend, and the compare-and-swap
//! decides between that and a new reservation as it does between two reservations.

use super::room::unbooked;
use crate::{
    Mib,
    api::{Card, GpuNodeSpec, Reservation, feature},
};

impl Reservation {
    /// What no other pod can book of a card. `None` for a card that is not the pod's.
    pub fn booked_on(&self, uuid: &str) -> Option<Mib> {
        let size = *self.cards.get(uuid)?;
        let kept = if self.stretch.protected { size + self.loan(uuid) } else { size };
        Some(kept.max(self.stretch.resize_mib.unwrap_or_default()))
    }

    pub fn loan(&self, uuid: &str) -> Mib {
        self.loans.get(uuid).copied().unwrap_or_default()
    }

    /// The part of its loan that another pod can book.
    pub fn borrowed(&self, uuid: &str) -> Mib {
        self.booked_on(uuid).map_or(Mib::ZERO, |booked| self.on(uuid) + self.loan(uuid) - booked)
    }

    /// How large the card looks to the pod.
    pub fn limit_on(&self, card: &Card) -> Mib {
        self.stretch.limit_mib.unwrap_or_default().min(card.capacity_mib).max(self.on(&card.uuid))
    }

    /// How much it may borrow at most.
    pub fn reach(&self, card: &Card) -> Mib {
        // A sleeper gets back what it had, even if its limit has been lowered since.
        let slept = self
            .suspension
            .is_asleep()
            .then(|| self.on(&card.uuid) + self.loan(&card.uuid) + self.suspension.suspended_mib);
        let most = self.limit_on(card).max(slept.unwrap_or_default().min(card.capacity_mib));
        self.booked_on(&card.uuid).filter(|_| !self.fixed).map_or(Mib::ZERO, |booked| most - booked)
    }

    /// The least that it must borrow to wake.
    pub fn loan_to_wake(&self, uuid: &str) -> Mib {
        self.booked_on(uuid).map_or(Mib::ZERO, |booked| self.suspension.suspended_mib - booked)
    }

    /// Whether this size on each card is more than it has booked.
    pub fn grows_to(&self, size: Mib) -> bool {
        self.cards.keys().any(|uuid| self.booked_on(uuid) < Some(size))
    }

    /// The size that it is being resized to.
    pub fn resizing(&self) -> Option<Mib> {
        self.stretch.resize_mib.filter(|new| self.cards.values().any(|size| size != new))
    }
}

impl GpuNodeSpec {
    pub fn lends(&self) -> bool {
        self.agent.features.contains(feature::LOANS)
    }

    pub fn borrowed(&self, card: &Card) -> Mib {
        self.started().map(|held| held.borrowed(&card.uuid)).sum()
    }

    /// Whether no other pod has booked any of this one's loans.
    pub fn could_book_loans(&self, held: &Reservation) -> bool {
        let staying = self.reservations.iter().filter(|other| !other.is_withdrawn());
        self.cards.iter().all(|card| held.borrowed(&card.uuid) <= unbooked(card, staying.clone()).0)
    }

    /// What the agent should offer: as much as the pods could borrow, of what is neither booked nor claimed.
    pub fn worth_lending(&self, card: &Card) -> Mib {
        let claimed: Mib = self.claims.iter().filter_map(|claim| claim.cards.get(&card.uuid)).copied().sum();
        let wanted: Mib = self.reservations.iter().map(|held| held.reach(card)).sum();
        wanted.min(self.unbooked(card) - claimed)
    }

    /// Whether some of a reservation's memory may still be lent out. Earlier reservations get theirs first.
    pub fn awaits_loans(&self, held: &Reservation) -> bool {
        let own = self.reservations.iter().position(|other| other.id == held.id);
        let ahead =
            || self.reservations.iter().enumerate().filter(|(at, it)| it.is_started() || Some(*at) <= own);
        let mut cards = self
            .cards
            .iter()
            .filter(|card| !card.lendable_mib.is_zero() && held.cards.contains_key(&card.uuid));
        cards.any(|card| card.lendable_mib > unbooked(card, ahead().map(|(_, it)| it)).0) && self.lends()
    }
}

impl Card {
    /// By how much these reservations' loans exceed what they leave unbooked.
    pub fn debt<'a>(&self, reservations: impl Iterator<Item = &'a Reservation> + Clone) -> Mib {
        reservations.clone().map(|held| held.borrowed(&self.uuid)).sum::<Mib>()
            - unbooked(self, reservations).0
    }
}
