//! The sums of a ledger: what is booked, and what is left.

use crate::{
    Fraction, Mib,
    api::{Amount, Card, CardClaim, GpuNodeSpec, Request, Reservation},
};

impl GpuNodeSpec {
    pub fn card(&self, uuid: &str) -> Option<&Card> {
        self.cards.iter().find(|card| card.uuid == uuid)
    }

    pub fn reservation(&self, id: &str) -> Option<&Reservation> {
        self.reservations.iter().find(|reservation| reservation.id == id)
    }

    pub fn in_service(&self, card: &Card) -> bool {
        card.fault.is_none() && self.cordon_of(card).is_none()
    }

    /// The UUID by which the card is cordoned: its own, or its parent's.
    pub fn cordon_of(&self, card: &Card) -> Option<&String> {
        self.cordoned.get(&card.uuid).or_else(|| self.cordoned.get(&card.slice.as_ref()?.parent))
    }

    pub fn booked(&self, card: &Card) -> Mib {
        self.reservations.iter().filter_map(|reservation| reservation.booked_on(&card.uuid)).sum()
    }

    /// Whether the pods that run on it have booked more than it can hand out. One that holds it alone has not.
    pub fn is_overbooked(&self, card: &Card) -> bool {
        let sizes = self.started().filter_map(|held| held.portion(&card.uuid));
        sizes.map(|it| if it.exclusive { card.capacity_mib } else { it.size }).sum::<Mib>()
            > card.capacity_mib
    }

    /// The part of the card's time that is guaranteed to pods.
    pub fn booked_compute(&self, card: &Card) -> Fraction {
        self.reservations
            .iter()
            .filter_map(|held| held.portion(&card.uuid))
            .fold(Fraction::ZERO, |sum, it| sum + it.compute)
    }

    pub fn started(&self) -> impl Iterator<Item = &Reservation> + Clone {
        self.reservations.iter().filter(|held| held.is_started())
    }

    /// The started reservation of the pod with this UID.
    pub fn started_by(&self, uid: &str) -> Option<&Reservation> {
        self.reservations.iter().find(|held| held.uid() == Some(uid))
    }

    /// What is neither booked nor used from outside, whether or not the card is in service.
    pub fn unbooked(&self, card: &Card) -> Mib {
        unbooked(card, &self.reservations).0
    }

    /// The room on each card, in order.
    pub fn rooms(&self) -> Vec<Room> {
        self.rooms_beside(&self.reservations)
    }

    /// The room on each card if these were the only reservations.
    pub fn rooms_beside<'a>(
        &self,
        reservations: impl IntoIterator<Item = &'a Reservation> + Clone,
    ) -> Vec<Room> {
        let room = |card: &Card| {
            let (free, booked, time) = unbooked(card, reservations.clone());
            let in_service = self.in_service(card);
            Room {
                capacity: card.divisible(),
                free: if in_service { free } else { Mib::ZERO },
                time,
                idle: in_service && booked.is_zero() && card.is_nearly_unused(),
            }
        };
        self.cards.iter().map(room).collect()
    }

    /// Takes out of the cards' rooms as much as they have of what is claimed.
    pub fn set_aside<'a>(&self, rooms: &mut [Room], claims: impl Iterator<Item = &'a CardClaim>) {
        for claim in claims {
            for (card, room) in self.cards.iter().zip(&mut *rooms) {
                *room = claim.portion(&card.uuid).map_or(*room, |portion| room.beside(portion));
            }
        }
    }
}

impl Card {
    /// The outside memory that comes off its capacity.
    fn outside_beyond_headroom(&self) -> Mib {
        self.outside_mib - self.headroom_mib
    }

    /// A display server's few MiB should not keep a card from being handed out whole, or in halves.
    fn is_nearly_unused(&self) -> bool {
        self.outside_beyond_headroom() * 20 <= self.capacity_mib
    }

    /// What a whole card comes to, and what a fraction is a part of.
    pub fn divisible(&self) -> Mib {
        self.capacity_mib - if self.is_nearly_unused() { self.outside_beyond_headroom() } else { Mib::ZERO }
    }
}

/// What these reservations leave of a card, and what they book of its memory, and what they leave of its time.
pub(super) fn unbooked<'a>(
    card: &Card,
    reservations: impl IntoIterator<Item = &'a Reservation>,
) -> (Mib, Mib, Time) {
    let (mut booked, mut time, mut is_held_alone) = (Mib::ZERO, Time::ALL, false);
    for held in reservations {
        if let Some(size) = held.booked_on(&card.uuid) {
            booked = booked + size;
            time = time.beside(held.compute.booked());
            is_held_alone |= held.exclusive || card.slice.is_some();
        }
    }
    let free = card.capacity_mib - card.outside_beyond_headroom() - booked;
    (if is_held_alone { Mib::ZERO } else { free }, booked, time)
}

/// What is left of a card's time. The pods with no guarantee book a tenth of it between them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Time {
    /// What is guaranteed to nobody.
    left: Fraction,
    has_pod_without: bool,
}

impl Time {
    pub const ALL: Self = Self { left: Fraction::ONE, has_pod_without: false };

    /// The largest guarantee that it can give.
    pub fn free(self) -> Fraction {
        if self.has_pod_without { self.left - Fraction::TENTH } else { self.left }
    }

    fn takes(self, guarantee: Fraction) -> bool {
        if guarantee == Fraction::ZERO { Fraction::TENTH <= self.left } else { guarantee <= self.free() }
    }

    fn beside(self, guarantee: Fraction) -> Self {
        Self {
            left: self.left - guarantee,
            has_pod_without: self.has_pod_without || guarantee == Fraction::ZERO,
        }
    }
}

/// What one card can still give.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Room {
    /// See [`Card::divisible`].
    pub capacity: Mib,
    pub free: Mib,
    /// Whether it can be held alone.
    pub idle: bool,
    pub time: Time,
}

impl Room {
    /// Whether it has the memory and the time for one of a request's cards.
    pub fn fits(self, request: &Request) -> bool {
        self.takes(Portion::of(request, self.capacity))
    }

    /// The same, but for the time.
    pub fn has_memory_for(self, request: &Request) -> bool {
        Self { time: Time::ALL, ..self }.fits(request)
    }

    /// What is left once the request has it.
    pub fn less(self, request: &Request) -> Self {
        self.beside(Portion::of(request, self.capacity))
    }

    /// How many pods with this request it has room for.
    pub fn copies(self, request: &Request) -> usize {
        let by_memory = (self.free.get() / request.amount.on(self.capacity).get().max(1)).max(1);
        let by_compute = self.time.free().millionths().checked_div(request.compute.booked().millionths());
        if self.fits(request) { by_memory.min(by_compute.map_or(u64::MAX, u64::from)) as usize } else { 0 }
    }

    /// With nothing to give.
    pub fn closed(self) -> Self {
        Self { free: Mib::ZERO, idle: false, ..self }
    }

    /// The one rule for whether something fits on a card.
    pub fn takes(self, portion: Portion) -> bool {
        let has_memory =
            if portion.exclusive { self.idle && !self.capacity.is_zero() } else { portion.size <= self.free };
        has_memory && (portion.exclusive || self.time.takes(portion.compute))
    }

    /// What is left beside a portion, whether or not that fits.
    pub fn beside(self, portion: Portion) -> Self {
        let free = if portion.exclusive { Mib::ZERO } else { self.free - portion.size };
        Self { free, idle: false, time: self.time.beside(portion.compute), ..self }
    }
}

/// What one pod holds, or wants, of one card.
#[derive(Clone, Copy, Debug)]
pub struct Portion {
    pub size: Mib,
    pub compute: Fraction,
    pub exclusive: bool,
}

impl Portion {
    pub fn of(request: &Request, capacity: Mib) -> Self {
        let (size, compute) = (request.amount.on(capacity), request.compute.booked());
        Self { size, compute, exclusive: request.amount == Amount::Whole }
    }

    /// What quotas count for it: its memory, or its guarantee's part of the card's memory if that is more.
    pub fn charge(self, capacity: Mib) -> Mib {
        if self.compute == Fraction::ZERO { self.size } else { self.size.max(self.compute.of(capacity)) }
    }
}

impl Request {
    /// Whether quotas count the same for it on any card.
    pub fn has_fixed_charge(&self) -> bool {
        matches!(self.amount, Amount::Memory(_)) && self.compute.guarantee.is_none()
    }

    /// What quotas count for all of its cards, if each has this capacity.
    pub fn charge_on(&self, capacity: Mib) -> Mib {
        Portion::of(self, capacity).charge(capacity) * self.cards.into()
    }
}

impl Reservation {
    pub fn portion(&self, uuid: &str) -> Option<Portion> {
        Some(Portion {
            size: self.booked_on(uuid)?,
            compute: self.compute.booked(),
            exclusive: self.exclusive,
        })
    }
}

impl CardClaim {
    pub fn portion(&self, uuid: &str) -> Option<Portion> {
        Some(Portion {
            size: *self.cards.get(uuid)?,
            compute: self.compute.booked(),
            exclusive: self.exclusive,
        })
    }
}
