//! The fragmentation-aware policy. A pod takes the place that costs the cluster's usual pods the least usable GPU memory.
//! It keeps to the [lowest grade](super::grades) of card that has room. Unless idle cards are plenty, it goes on one that is
//! already in use if it can.
//!
//! That cost has two parts, both in MiB, and they are simply added:
//!
//! - The **loss** in what the card's free memory is worth. That is what pods of one demand could take of it, for the
//!   demand that suits it best among the next pods to come, if those are like the ones in the cluster.
//! - The growth of **starved** memory: what is free beyond what the node's free CPU and host memory can serve, at
//!   the rate at which the cluster's pods take those.
//!
//! Weighing a placement by the growth of expected fragmentation is the idea of Weng et al., "Beware of
//! Fragmentation" (USENIX ATC 2023), whose scheduler is given the mix in advance.

use std::cmp::Reverse;

use itertools::Itertools;

use super::{
    Picker,
    cost::{Cost, free_on, leftover},
    grades::Grades,
};
use crate::{
    Mib,
    api::{Amount, Card, Request},
    cluster::{Cluster, Demand, Offer, Resources},
    ledger::{Room, choose_cards},
};

/// Rarer demands add time and change few choices.
const DEMANDS: usize = 64;
/// How many pods a gap can wait for. With fewer it is not kept for the pod that fills it; with more, it is kept for too rare a one.
const LOOK_AHEAD: f64 = 50.0;
/// With fewer idle cards than this that the pod could take, one is opened only if no card in use has room.
const PLENTY: usize = 64;
/// How many answers are remembered for each type of card.
const REMEMBERED: usize = 512;

pub(super) struct Fragmentation<'a> {
    request: &'a Request,
    resources: &'a Resources,
    rates: GpuPerHostResource,
    /// Each with its share of the pods.
    demands: Vec<(&'a Demand, f64)>,
    /// Those for several cards, for which it also matters how many of a node's cards have room.
    wide: Vec<(&'a Demand, f64)>,
    grades: Grades<'a>,
    models_matter: bool,
    look_ahead: i32,
    spares_idle_cards: bool,
    types: Vec<CardType<'a>>,
}

/// Cards that every demand treats alike. Large clusters have few of these, and the same few amounts free on most
/// cards, so a decision works out each answer once.
struct CardType<'a> {
    capacity: Mib,
    model: &'a str,
    grade: i64,
    /// The demands that accept it, with their sizes on it and their weights. A whole card has no size.
    takers: Vec<(Option<Mib>, f64)>,
    /// Whether each of the wide demands accepts it.
    suits_wide: Vec<bool>,
    /// By a hash of the room: the loss if the pod goes there.
    losses: Vec<Option<(Room, i64)>>,
}

impl<'a> Fragmentation<'a> {
    pub(super) fn new(picker: &Picker<'a>) -> Self {
        let (cluster, resources, request) = (picker.cluster, &picker.pod.resources, picker.request);
        let counts = cluster.pods().mix().commonest(DEMANDS);
        let pods: f64 = counts.iter().map(|(_, count)| f64::from(*count)).sum();
        let demands: Vec<_> = counts.iter().map(|(demand, n)| (*demand, f64::from(*n) / pods)).collect();
        let grades = Grades::new(cluster, request);
        Self {
            request,
            resources,
            rates: GpuPerHostResource::new(cluster),
            wide: demands.iter().filter(|(demand, _)| demand.cards > 1).copied().collect(),
            models_matter: !grades.are_alike() || demands.iter().any(|(demand, _)| !demand.selector.is_any()),
            grades,
            look_ahead: pods.min(LOOK_AHEAD) as i32,
            spares_idle_cards: request.amount != Amount::Whole && !picker.has_idle_cards(PLENTY),
            demands,
            types: Vec::new(),
        }
    }

    pub(super) fn best_cards(&mut self, offer: &Offer, cards: &'a [Card]) -> Option<(Vec<usize>, Cost)> {
        let (request, rooms, spares) = (self.request, &offer.rooms[..], self.spares_idle_cards);
        let chosen = choose_cards(cards, rooms, request, |at| {
            // One number that orders cards as a cost orders nodes. No card has 2^24 MiB.
            let (grade, loss) = self.card_loss(&cards[at], rooms[at]);
            (grade << 53)
                + (i64::from(spares && rooms[at].idle) << 52)
                + (loss << 24)
                + leftover(rooms[at], request)
        })?;

        let (mut grades, mut opened, mut loss, mut left, mut taken) = (0, 0, 0, 0, 0);
        for &at in &chosen {
            opened += i64::from(spares && rooms[at].idle);
            let (grade, lost) = self.card_loss(&cards[at], rooms[at]);
            (grades, loss) = (grades + grade, loss + lost);
            left += leftover(rooms[at], request);
            taken += request.amount.on(rooms[at].capacity).get() as i64;
        }
        let free = free_on(rooms);
        loss += self.set_loss(rooms, cards, &chosen) as i64;
        loss += self.rates.growth(offer.spare, self.resources, free, taken);
        Some((chosen, [grades, opened, loss, left, free]))
    }

    #[inline]
    fn type_of(&mut self, card: &'a Card, capacity: Mib) -> usize {
        let is_like = |known: &CardType<'_>| {
            known.capacity == capacity && (!self.models_matter || known.model == card.model)
        };
        self.types.iter().position(is_like).unwrap_or_else(|| self.add_type(card, capacity))
    }

    #[cold]
    fn add_type(&mut self, card: &'a Card, capacity: Mib) -> usize {
        let takers = self.demands.iter().filter(|(demand, _)| demand.selector.accepts(card));
        self.types.push(CardType {
            capacity,
            model: &card.model,
            grade: self.grades.of(card),
            takers: takers.map(|(demand, weight)| (size(demand.amount, capacity), *weight)).collect(),
            suits_wide: self.wide.iter().map(|(demand, _)| demand.selector.accepts(card)).collect(),
            losses: vec![None; REMEMBERED],
        });
        self.types.len() - 1
    }

    /// A card's grade, and the usable memory that it loses if the pod goes there.
    #[inline(always)]
    fn card_loss(&mut self, card: &'a Card, room: Room) -> (i64, i64) {
        let (amount, at) = (self.request.amount, self.type_of(card, room.capacity));
        let CardType { takers, losses, grade, .. } = &mut self.types[at];
        // Sizes are often multiples of a power of two, so the low bits alone would collide.
        let slot = (room.free.get().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as usize % REMEMBERED;
        if let Some((_, known)) = losses[slot].filter(|(known, _)| *known == room) {
            return (*grade, known);
        }
        let loss = (worth(takers, room, self.look_ahead)
            - worth(takers, after(room, amount), self.look_ahead))
        .round() as i64;
        losses[slot] = Some((room, loss));
        (*grade, loss)
    }

    /// Pods that take cards in sets leave some cards over, which they cannot use either.
    fn set_loss(&mut self, rooms: &[Room], cards: &'a [Card], chosen: &[usize]) -> f64 {
        let mut loss = 0.0;
        for at in 0..self.wide.len() {
            let (demand, weight) = self.wide[at];
            let loses = |room: Room| lost(size(demand.amount, room.capacity), room, self.request.amount) > 0;
            if !chosen.iter().any(|&position| loses(rooms[position])) {
                continue;
            }
            // Before and after: the cards with room, and the memory that they could give.
            let mut totals = [(0u32, 0u64); 2];
            for (position, &room) in rooms.iter().enumerate() {
                if self.models_matter {
                    let kind = self.type_of(&cards[position], room.capacity);
                    if !self.types[kind].suits_wide[at] {
                        continue;
                    }
                }
                let size = size(demand.amount, room.capacity);
                let now = usable(size, room);
                if now > 0 {
                    let is_chosen = chosen.contains(&position);
                    let then = if is_chosen { usable(size, after(room, self.request.amount)) } else { now };
                    for ((count, memory), usable) in totals.iter_mut().zip([now, then]) {
                        *count += u32::from(usable > 0);
                        *memory += usable;
                    }
                }
            }
            if totals[0] != totals[1] {
                let [before, after] = totals.map(|(count, memory)| {
                    memory as f64 * f64::from(count % u32::from(demand.cards)) / f64::from(count.max(1))
                });
                loss += weight * (after - before);
            }
        }
        loss
    }
}

/// The MiB of the room that the best-suited of so many pods, with others of its demand, is expected to take.
#[cold]
fn worth(takers: &[(Option<Mib>, f64)], room: Room, pods: i32) -> f64 {
    let fills =
        takers.iter().map(|(size, weight)| (usable(*size, room), *weight)).filter(|(fill, _)| *fill > 0);
    let (mut worth, mut worse, mut none_better) = (0.0, 1.0, 1.0);
    for (fill, weight) in fills.sorted_unstable_by_key(|(fill, _)| Reverse(*fill)) {
        worse -= weight;
        let none_as_good = f64::powi(worse, pods);
        worth += fill as f64 * (none_better - none_as_good);
        none_better = none_as_good;
    }
    worth
}

fn lost(size: Option<Mib>, room: Room, amount: Amount) -> u64 {
    usable(size, room) - usable(size, after(room, amount))
}

fn size(amount: Amount, capacity: Mib) -> Option<Mib> {
    (amount != Amount::Whole).then(|| amount.on(capacity))
}

/// The MiB that pods of one size would take if they filled the card.
fn usable(size: Option<Mib>, room: Room) -> u64 {
    let free = room.free.get();
    match size {
        Some(size) if size <= room.free => free - free % size.get().max(1),
        None if room.idle => free,
        _ => 0,
    }
}

fn after(room: Room, amount: Amount) -> Room {
    Room { free: room.free - amount.on(room.capacity), idle: false, ..room }
}

/// The MiB of GPU memory that a millicore, and a byte of host memory, serve in this cluster.
pub(super) struct GpuPerHostResource([Option<f64>; 2]);

impl GpuPerHostResource {
    pub(super) fn new(cluster: &Cluster) -> Self {
        Self(cluster.request_totals().gpu_per_cpu_and_memory())
    }

    /// How much a node's starved memory grows if a pod takes `resources` of its spare CPU and memory, and `taken` of
    /// the `free` MiB.
    pub(super) fn growth(
        &self,
        [cpu, memory]: [u64; 2],
        resources: &Resources,
        free: i64,
        taken: i64,
    ) -> i64 {
        let left = [cpu.saturating_sub(resources.cpu_milli), memory.saturating_sub(resources.memory_bytes)];
        (self.starved(free - taken, left) - self.starved(free, [cpu, memory])) as i64
    }

    /// The rates are only means, and pods that need less than most can still use a node that is a little short.
    /// So the excess counts by the part of the free memory that it is: in full only where nothing can be served.
    fn starved(&self, free: i64, spare: [u64; 2]) -> f64 {
        let served = self.0.iter().zip(spare).filter_map(|(rate, spare)| Some((*rate)? * spare as f64));
        let excess = free as f64 - served.fold(f64::INFINITY, f64::min);
        if excess > 0.0 { excess * excess / free as f64 } else { 0.0 }
    }
}

#[cfg(test)]
#[path = "fragmentation_tests.rs"]
mod tests;
