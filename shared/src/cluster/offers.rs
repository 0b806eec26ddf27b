//! What the policies read of each GPU node, side by side in one list.
//!
//! A decision ranks every node. Read from the nodes themselves, that is several cache misses each, and from a few
//! thousand nodes on those cost more than the ranking.

use std::sync::Arc;

use smallvec::SmallVec;

use super::NodeState;
use crate::{Mib, api::Card, ledger::Room};

#[derive(Clone, Debug)]
pub struct Offer {
    pub node: String,
    pub rooms: SmallVec<[Room; 8]>,
    /// If so, some pods get less than its rooms.
    pub has_claims: bool,
    /// For each card. It is empty unless some pod on the node may borrow, or has a loan.
    pub lending: Box<[Lending]>,
    /// See [`NodeState::spare`].
    pub spare: [u64; 2],
    /// Its cards with only their models and links, in one copy for all nodes that are built alike.
    pub build: Arc<[Card]>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Lending {
    pub borrowed: Mib,
    /// The most that all of its pods may borrow.
    pub reach: Mib,
}

impl Lending {
    fn of(node: &NodeState) -> Box<[Self]> {
        let borrowers =
            node.reservations().filter(|held| held.stretch.limit_mib.is_some() || !held.loans.is_empty());
        let on = |card: &Card| Self {
            borrowed: borrowers.clone().map(|held| held.borrowed(&card.uuid)).sum(),
            reach: borrowers.clone().map(|held| held.reach(card)).sum(),
        };
        borrowers.clone().next().and(node.spec()).iter().flat_map(|spec| &spec.cards).map(on).collect()
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Offers {
    /// By node name.
    list: Vec<Offer>,
    builds: Vec<Arc<[Card]>>,
}

impl Offers {
    pub fn all(&self) -> &[Offer] {
        &self.list
    }

    /// One offer, or none.
    pub fn of(&self, node: &str) -> &[Offer] {
        self.position(node).map_or(&[], |at| &self.list[at..=at])
    }

    pub fn update(&mut self, node: &NodeState) {
        let offer =
            node.spec().filter(|_| node.facts.is_some() && node.ledger_problem.is_none()).map(|spec| Offer {
                node: node.name.clone(),
                rooms: SmallVec::from_slice(&node.rooms),
                has_claims: !spec.claims.is_empty(),
                lending: Lending::of(node),
                spare: node.spare(),
                build: self.build_of(&spec.cards),
            });
        match (self.position(&node.name), offer) {
            (Ok(at), Some(offer)) => self.list[at] = offer,
            (Ok(at), None) => drop(self.list.remove(at)),
            (Err(at), Some(offer)) => self.list.insert(at, offer),
            (Err(_), None) => {}
        }
    }

    fn position(&self, node: &str) -> Result<usize, usize> {
        self.list.binary_search_by(|offer| offer.node.as_str().cmp(node))
    }

    fn build_of(&mut self, cards: &[Card]) -> Arc<[Card]> {
        let is_alike = |build: &&Arc<[Card]>| {
            build.len() == cards.len()
                && build.iter().zip(cards).all(|(a, b)| (&a.model, &a.links) == (&b.model, &b.links))
        };
        if let Some(known) = self.builds.iter().find(is_alike) {
            return known.clone();
        }
        let bare =
            |card: &Card| Card { model: card.model.clone(), links: card.links.clone(), ..Default::default() };
        let build: Arc<[Card]> = cards.iter().map(bare).collect();
        self.builds.retain(|known| Arc::strong_count(known) > 1);
        self.builds.push(build.clone());
        build
    }
}
