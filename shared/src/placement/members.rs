//! Placing a member of a group: apart from the others' cards, on their model, and as close to them as can be had.

use std::{cmp::Reverse, collections::BTreeMap};

use itertools::Itertools;

use super::Reason;
use crate::{
    api::{Card, Group, Request},
    cluster::{Cluster, Offer, PodFacts, Presence},
    ledger::{Room, best_linked, fitting, links},
};

/// The other members of a pod's group.
pub(super) struct Members<'a> {
    group: &'a Group,
    /// By node: the positions of the cards that they hold or have claimed.
    cards: BTreeMap<&'a str, Vec<usize>>,
    /// The model that the pod must have.
    model: Option<&'a str>,
    /// How many lack a place, the pod included.
    unplaced: usize,
}

/// What a node does for the group. Lower is better.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Gathering {
    is_further_node: bool,
    /// How many members must still go to other nodes.
    left_over: usize,
    /// The weakest link between the group's cards there.
    link: Reverse<Option<u32>>,
}

impl Gathering {
    /// No node of this many seats does better.
    pub fn at_best(self) -> Self {
        Self { link: Reverse(Some(u32::MAX)), ..self }
    }
}

impl<'a> Members<'a> {
    pub fn of(cluster: &'a Cluster, pod: &'a PodFacts) -> Option<Self> {
        let group = pod.sharing.as_ref()?.request.group.as_ref()?;
        let mut members =
            Self { group, cards: BTreeMap::new(), model: pod.unbound()?.model.as_deref(), unplaced: 1 };
        for id in cluster.pods().other_members(pod) {
            let mut nodes = cluster.holders(id).iter().filter_map(|name| cluster.node(name));
            let held = nodes.find_map(|node| {
                Some((node, &node.reservations().find(|held| held.id == *id && !held.is_withdrawn())?.cards))
            });
            // A claim does not settle the model, as room may come free sooner on another.
            if let Some((node, cards)) = held.filter(|_| group.one_model) {
                let model = cards.keys().find_map(|uuid| Some(node.spec()?.card(uuid)?.model.as_str()));
                members.model = model.or(members.model);
            }
            let claimed = || match cluster.pods().presence(id) {
                Presence::Present(other) => cluster.claim_of(other).map(|(node, claim)| (node, &claim.cards)),
                Presence::Unseen | Presence::Departed => None,
            };
            members.unplaced += usize::from(held.is_none());
            if let Some((node, cards)) = held.or_else(claimed) {
                members.cards.entry(&node.name).or_default().extend(node.positions(cards));
            }
        }
        Some(members)
    }

    pub fn nodes(&self) -> impl Iterator<Item = &'a str> {
        self.cards.keys().copied()
    }

    fn on(&self, node: &str) -> &[usize] {
        self.cards.get(node).map_or(&[], Vec::as_slice)
    }

    /// Why the pod cannot have the card at this position.
    pub fn bar(&self, node: &str, at: usize, card: &Card) -> Option<Reason> {
        match self.model {
            Some(model) if model != card.model => Some(Reason::GroupModel(model.to_owned())),
            _ => (self.group.distinct_cards && self.on(node).contains(&at)).then_some(Reason::GroupCards),
        }
    }

    /// How many of the unplaced members the node could take, if they are like this pod.
    fn seats(&self, offer: &Offer, cards: &[Card], pod: &PodFacts, request: &Request) -> usize {
        let seats_on =
            |at: usize| if self.group.distinct_cards { 1 } else { offer.rooms[at].copies(request) };
        let by_cards =
            fitting(cards, &offer.rooms, request).map(seats_on).sum::<usize>() / usize::from(request.cards);
        let needs = [pod.resources.cpu_milli, pod.resources.memory_bytes];
        let by_host = offer.spare.into_iter().zip(needs).filter_map(|(spare, need)| spare.checked_div(need));
        by_host.fold(by_cards.min(self.unplaced), |most, seats| most.min(seats as usize))
    }

    /// It leaves the link out, which costs far more to work out.
    pub fn estimate(&self, offer: &Offer, cards: &[Card], pod: &PodFacts, request: &Request) -> Gathering {
        let left_over = self.unplaced - self.seats(offer, cards, pod, request);
        Gathering { is_further_node: self.on(&offer.node).is_empty(), left_over, ..Default::default() }
    }

    /// The offer with only the best-linked cards for as many members as it can take.
    pub fn gather(
        &self,
        offer: &Offer,
        cards: &[Card],
        request: &Request,
        estimate: Gathering,
    ) -> (Gathering, Offer) {
        let wanted = (self.unplaced - estimate.left_over).max(1) * usize::from(request.cards);
        let (beside, fitting) = (self.on(&offer.node), || fitting(cards, &offer.rooms, request));
        let costs = fitting().map(|at| (offer.rooms[at].free.get() as i64, at));
        let Some(set) =
            self.group.distinct_cards.then(|| best_linked(cards, costs, wanted, beside)).flatten()
        else {
            return (estimate, offer.clone());
        };
        let link = links(cards, &[&set, beside].concat()).min();
        // Where the links are all alike, the policy chooses.
        let are_alike = links(cards, &fitting().chain(beside.iter().copied()).collect_vec()).all_equal();
        let narrow =
            |(at, room): (usize, &Room)| if are_alike || set.contains(&at) { *room } else { room.closed() };
        let rooms = offer.rooms.iter().enumerate().map(narrow).collect();
        (Gathering { link: Reverse(link), ..estimate }, Offer { rooms, ..offer.clone() })
    }
}
