//! Fitting a request onto the cards of one node.

use std::{cmp::Reverse, fmt};

use itertools::Itertools;

use super::room::Room;
use crate::{
    Fraction, Mib,
    api::{Amount, Card, CardName, GpuNodeSpec, Request, Shares},
    text::count,
};

/// Beyond this many cards the sets are too many to compare, and only the cheapest cards are tried.
const MAX_CANDIDATES: usize = 16;

/// A node, and the memory to take of its cards.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    pub node: String,
    pub cards: Shares,
}

/// Why a node's cards cannot take a request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Shortfall {
    /// Too few cards pass the pod's selector, whatever is booked.
    TooFewCards { matching: usize },
    /// Too few cards are large enough, whatever is booked.
    TooSmall { largest: Mib },
    /// The cards that would do are faulty or cordoned.
    OutOfService,
    /// `fitting` cards have room; `free` is the most on any other, the card at `index`.
    Full { fitting: usize, free: Mib, index: CardName },
    /// Enough cards have the memory, but too few the time. `free` is the most of it on any other, the card at `index`.
    NoCompute { free: Fraction, index: CardName },
}

impl Shortfall {
    /// Whether it ends when other pods do.
    pub fn is_for_now(&self) -> bool {
        matches!(self, Self::Full { .. } | Self::NoCompute { .. })
    }
}

impl fmt::Display for Shortfall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TooFewCards { matching: 0 } => f.write_str("no matching card"),
            Self::TooFewCards { matching } => write!(f, "only {}", count(*matching, "matching card")),
            Self::TooSmall { largest } => write!(f, "cards too small (the largest has {largest})"),
            Self::OutOfService => f.write_str("cards faulty or cordoned"),
            Self::Full { fitting: 0, free, index } => {
                write!(f, "the largest free share is {free}, on card {index}")
            }
            Self::Full { fitting, .. } => write!(f, "room on only {}", count(*fitting, "card")),
            Self::NoCompute { free, index } => {
                write!(
                    f,
                    "card {index} has the memory, but only {free} of its compute is free (pods with no guarantee book 10% together)"
                )
            }
        }
    }
}

/// The positions of the best-connected cards that have room; among equals, those of least `cost`.
pub fn choose_cards(
    cards: &[Card],
    rooms: &[Room],
    request: &Request,
    mut cost: impl FnMut(usize) -> i64,
) -> Option<Vec<usize>> {
    let fitting = fitting(cards, rooms, request);
    if request.cards == 1 {
        return fitting.min_by_key(|&at| cost(at)).map(|at| vec![at]);
    }
    best_linked(cards, fitting.map(|at| (cost(at), at)), request.cards.into(), &[])
}

/// The positions of the cards that the request accepts, and that have room for it.
pub fn fitting(cards: &[Card], rooms: &[Room], request: &Request) -> impl Iterator<Item = usize> {
    (0..rooms.len()).filter(|&at| rooms[at].fits(request) && request.selector.accepts(&cards[at]))
}

/// So many of the `candidates`, each a cost and a position, as are best linked to each other and to the cards `beside`.
pub fn best_linked(
    cards: &[Card],
    candidates: impl Iterator<Item = (i64, usize)>,
    wanted: usize,
    beside: &[usize],
) -> Option<Vec<usize>> {
    let candidates = candidates.k_smallest(MAX_CANDIDATES.max(wanted)).collect_vec();
    let with_those_beside =
        |set: &[(i64, usize)]| set.iter().map(|(_, at)| at).chain(beside).copied().collect_vec();
    let best = if links(cards, &with_those_beside(&candidates)).all_equal() {
        candidates.get(..wanted)?.to_vec()
    } else {
        // A collective runs at the speed of its slowest link, so that counts before the sum.
        candidates.into_iter().combinations(wanted).min_by_key(|set| {
            let (all, cost) = (with_those_beside(set), set.iter().map(|(cost, _)| cost).sum::<i64>());
            (Reverse(links(cards, &all).min()), Reverse(links(cards, &all).sum::<u32>()), cost)
        })?
    };
    Some(best.into_iter().map(|(_, at)| at).sorted().collect())
}

/// How well each pair of the cards at these positions is linked.
pub fn links(cards: &[Card], positions: &[usize]) -> impl Iterator<Item = u32> {
    positions.iter().array_combinations().map(|[a, b]| cards[*a].links.get(*b).copied().unwrap_or(0).into())
}

impl GpuNodeSpec {
    /// What `amount` comes to on the cards at these positions.
    pub fn shares(&self, positions: &[usize], amount: Amount) -> Shares {
        let cards = positions.iter().map(|&at| &self.cards[at]);
        cards.map(|card| (card.uuid.clone(), amount.on(card.divisible()))).collect()
    }

    /// Whether each of these very cards has room for the request, and would give it the size that is noted.
    pub fn confirms(&self, rooms: &[Room], shares: &Shares, request: &Request) -> bool {
        shares.iter().all(|(uuid, size)| {
            let room = self.cards.iter().zip(rooms).find(|(card, _)| card.uuid == *uuid);
            room.is_some_and(|(_, room)| room.fits(request) && request.amount.on(room.capacity) == *size)
        })
    }

    /// Why [`choose_cards`] finds nothing.
    pub fn shortfall(&self, rooms: &[Room], request: &Request) -> Shortfall {
        let wanted = usize::from(request.cards);
        let mut cards =
            self.cards.iter().zip(rooms).filter(|(card, _)| request.selector.accepts(card)).collect_vec();
        if cards.len() < wanted {
            return Shortfall::TooFewCards { matching: cards.len() };
        }
        let largest = cards.iter().map(|(card, _)| card.capacity_mib).max().unwrap_or_default();
        cards.retain(|(card, _)| request.amount.on(card.capacity_mib) <= card.capacity_mib);
        if cards.len() < wanted {
            return Shortfall::TooSmall { largest };
        }
        cards.retain(|(card, _)| self.in_service(card));
        if cards.len() < wanted {
            return Shortfall::OutOfService;
        }
        let (fitting, full): (Vec<_>, Vec<_>) =
            cards.into_iter().partition(|(_, room)| room.has_memory_for(request));
        let short = fitting.iter().filter(|(_, room)| !room.fits(request));
        if let Some((card, room)) =
            short.min_by_key(|(_, room)| Reverse(room.time.free())).filter(|_| fitting.len() >= wanted)
        {
            return Shortfall::NoCompute { free: room.time.free(), index: card.name() };
        }
        let best = full.into_iter().min_by_key(|(_, room)| Reverse(room.free));
        let (free, index) = best.map(|(card, room)| (room.free, card.name())).unwrap_or_default();
        Shortfall::Full { fitting: fitting.len(), free, index }
    }
}
