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
    /// Its cards with only their models, capacities, profiles and links, in one copy for all nodes that are built alike.
    pub build: Arc<[Card]>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Lending {
    /// At least what its largest sleeper needs to wake.
    pub borrowed: Mib,
    /// The most that all of its pods may borrow.
    pub reach: Mib,
}

impl Lending {
    fn of(node: &NodeState) -> Box<[Self]> {
        let borrowers = node.reservations().filter(|held| {
            held.stretch.limit_mib.is_some() || !held.loans.is_empty() || held.suspension.is_asleep()
        });
        let on = |card: &Card| Self {
            borrowed: (borrowers.clone().map(|held| held.loan_to_wake(&card.uuid)))
                .fold(borrowers.clone().map(|held| held.borrowed(&card.uuid)).sum(), Mib::max),
            reach: borrowers.clone().map(|held| held.reach(card)).sum(),
        };
        borrowers.clone().next().and(node.spec()).iter().flat_map(|spec| &spec.cards).map(on).collect()
    }
}

/// The cards of one model and capacity.
#[derive(Clone, Debug)]
pub struct Model {
    /// With nothing else set.
    pub card: Card,
    pub count: usize,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Offers {
    /// By node name.
    list: Vec<Offer>,
    builds: Vec<Arc<[Card]>>,
    /// By capacity, and then by name.
    models: Vec<Model>,
}

impl Offers {
    pub fn all(&self) -> &[Offer] {
        &self.list
    }

    pub fn models(&self) -> &[Model] {
        &self.models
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
        let builds =
            [self.of(&node.name).first(), offer.as_ref()].map(|offer| offer.map(|it| it.build.clone()));
        if !matches!(&builds, [Some(old), Some(new)] if Arc::ptr_eq(old, new)) {
            let [old, new] = builds.map(Option::unwrap_or_default);
            old.iter().for_each(|card| self.model_of(card).count -= 1);
            new.iter().for_each(|card| self.model_of(card).count += 1);
            self.models.retain(|model| model.count > 0);
        }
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

    fn model_of(&mut self, card: &Card) -> &mut Model {
        let key = (card.capacity_mib, &card.model);
        let found = self.models.binary_search_by(|it| (it.card.capacity_mib, &it.card.model).cmp(&key));
        let at = found.unwrap_or_else(|at| {
            self.models.insert(at, Model { card: Card { links: Vec::new(), ..card.clone() }, count: 0 });
            at
        });
        &mut self.models[at]
    }

    fn build_of(&mut self, cards: &[Card]) -> Arc<[Card]> {
        let is_alike = |build: &&Arc<[Card]>| {
            build.len() == cards.len()
                && build.iter().zip(cards).all(|(a, b)| {
                    (a.capacity_mib, &a.model, &a.links) == (b.capacity_mib, &b.model, &b.links)
                })
        };
        if let Some(known) = self.builds.iter().find(is_alike) {
            return known.clone();
        }
        let bare = |card: &Card| Card {
            model: card.model.clone(),
            slice: card.slice.clone(),
            capacity_mib: card.capacity_mib,
            links: card.links.clone(),
            ..Default::default()
        };
        let build: Arc<[Card]> = cards.iter().map(bare).collect();
        self.builds.retain(|known| Arc::strong_count(known) > 1);
        self.builds.push(build.clone());
        build
    }
}
