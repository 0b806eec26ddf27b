//! The agent's decision, and the last word on the first two promises: whether a pod that the kubelet is about to
//! start gets cards, and which.

use std::cmp::Reverse;

use itertools::Itertools;
use jiff::Timestamp;

use super::{
    fit::{Shortfall, choose_cards},
    room::{Portion, Room, Time},
};
use crate::{
    api::{Card, GpuNodeSpec, PodRef, Request, Reservation, Shares},
    text::digest,
};

/// A pod that the kubelet is admitting.
#[derive(Clone, Debug)]
pub struct Arrival {
    /// The id on its ticket. A pod that the webhook never saw has none.
    pub id: Option<String>,
    pub namespace: String,
    pub pod: PodRef,
    pub request: Request,
    /// UUIDs to prefer if the pod has no reservation here: those that its annotations promise.
    pub hint: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Started {
    pub reservation: Reservation,
    /// The ids of the reservations that made way for it.
    pub displaced: Vec<String>,
}

impl Arrival {
    fn is_awaited_by(&self, held: &Reservation) -> bool {
        !held.is_started() && Some(&held.id) == self.id.as_ref() && held.namespace == self.namespace
    }

    /// A started reservation of these cards, for a pod that had none.
    pub fn reservation(&self, ledger: &GpuNodeSpec, cards: Shares, now: Timestamp) -> Reservation {
        let id = self.id.clone().filter(|id| ledger.reservation(id).is_none());
        let id = id.unwrap_or_else(|| format!("{:016x}", digest([self.pod.uid.as_str()])));
        let mut held = Reservation {
            pod: Some(self.pod.clone()),
            uncounted: self.id.is_none(),
            unplanned: self.id.is_some(),
            ..Reservation::new(&id, &self.namespace, cards, now)
        };
        held.follow(&self.request);
        held
    }
}

impl GpuNodeSpec {
    /// Starts the pod's reservation, or else takes cards that have room. To make room it displaces reservations
    /// of pods that are not bound to this node, the lowest priority and then the youngest first; the reconciler
    /// places those again. On refusal nothing changes.
    pub fn start(
        &mut self,
        arrival: &Arrival,
        is_bound_here: impl Fn(&Reservation) -> bool,
        now: Timestamp,
    ) -> Result<Started, Shortfall> {
        if let Some(started) = self.start_reserved(arrival) {
            return Ok(Started { reservation: started.clone(), displaced: Vec::new() });
        }

        let is_own = |held: &Reservation| arrival.is_awaited_by(held);
        let mut request = arrival.request.clone();
        if arrival.id.is_none() {
            request.amount = self.agent.aliyun_unit.meaning(request.amount, &self.cards);
        }
        let request = &request;
        let others = || self.reservations.iter().filter(|held| !is_own(held));
        let is_firm = |held: &&Reservation| held.is_started() || is_bound_here(held);
        let firm_rooms = self.rooms_beside(others().filter(is_firm));
        let choose = |rooms: &[Room]| {
            choose_cards(&self.cards, rooms, request, |at| {
                if arrival.hint.contains(&self.cards[at].uuid) { -1 } else { rooms[at].free.get() as i64 }
            })
        };
        let rooms = self.rooms_beside(others());
        let mut unclaimed = rooms.clone();
        self.set_aside(&mut unclaimed, self.claims.iter().filter(|it| Some(&it.id) != arrival.id.as_ref()));
        // To refuse a bound pod would fail it for good, while a claim can be made again.
        let positions = choose(&unclaimed).or_else(|| choose(&rooms)).or_else(|| choose(&firm_rooms));
        let positions = positions.ok_or_else(|| self.shortfall(&firm_rooms, request))?;

        let mut displaced = Vec::new();
        for &at in &positions {
            let on_card =
                others().filter(|held| !is_firm(held) && held.cards.contains_key(&self.cards[at].uuid));
            for victim in on_card.sorted_by_key(|held| (Reverse(held.priority), held.at.0)).rev() {
                let left = others().filter(|held| !displaced.contains(&held.id));
                let room = self.rooms_beside(left)[at];
                let is_in_the_way = !room.has_memory_for(request) || victim.compute.guarantee.is_some();
                if !room.fits(request) && is_in_the_way && !displaced.contains(&victim.id) {
                    displaced.push(victim.id.clone());
                }
            }
        }
        self.reservations.retain(|held| !is_own(held) && !displaced.contains(&held.id));
        let reservation = arrival.reservation(self, self.shares(&positions, request.amount), now);
        self.reservations.push(reservation.clone());
        Ok(Started { reservation, displaced })
    }

    /// Starts the pod's own reservation, unless it has none here that can start. Nothing is displaced.
    pub fn start_reserved(&mut self, arrival: &Arrival) -> Option<&Reservation> {
        if let Some(at) = self.reservations.iter().position(|held| held.uid() == Some(&arrival.pod.uid)) {
            return Some(&self.reservations[at]);
        }
        let at = self
            .reservations
            .iter()
            .position(|held| arrival.is_awaited_by(held) && self.can_start(held, &arrival.request))?;
        let held = &mut self.reservations[at];
        held.pod = Some(arrival.pod.clone());
        held.unplanned = held.withdrawn_at.take().is_some();
        held.follow(&arrival.request);
        (held.owner, held.cpu_milli, held.memory_mib) = Default::default();
        Some(held)
    }

    /// For a pod that has been handed nothing yet: drops what was started ahead for it, if a card has failed since.
    pub fn drop_if_failed(&mut self, uid: &str) {
        let is_sound =
            |uuid: &String| self.cards.iter().any(|card| card.uuid == *uuid && card.fault.is_none());
        self.reservations.retain(|held| held.uid() != Some(uid) || held.cards.keys().all(is_sound));
    }

    /// The ledger is checked once more against what has really started: a card may have failed or shrunk since.
    fn can_start(&self, reservation: &Reservation, request: &Request) -> bool {
        let has_room = |(uuid, &size): (&String, _)| {
            let is_usable = |card: &&Card| card.fault.is_none() && request.selector.accepts_kind(card);
            let Some(card) = self.card(uuid).filter(is_usable) else { return false };
            // A cordon or outside memory that came after the reservation is no reason to fail a bound pod.
            let capacity = card.capacity_mib;
            let empty = Room { capacity, free: capacity, idle: true, time: Time::ALL };
            let room = self.started().filter_map(|held| held.portion(uuid)).fold(empty, Room::beside);
            room.takes(Portion { size, ..Portion::of(request, capacity) })
        };
        !reservation.cards.is_empty() && reservation.cards.iter().all(has_room)
    }
}
