//! Looking up claims, and what they leave for other pods.

use std::{borrow::Cow, collections::BTreeSet, sync::Arc};

use itertools::Itertools;

use super::{Cluster, NodeState, PodFacts, Presence};
use crate::{
    api::{Card, CardClaim, Shares},
    ledger::Room,
};

#[derive(Clone, Debug, Default)]
pub(super) struct ClaimIndex {
    /// Each claim's id with its node.
    by_id: BTreeSet<(String, String)>,
    nodes: BTreeSet<String>,
}

impl ClaimIndex {
    /// `before` are the ids of the claims that the node had.
    pub fn update(&mut self, before: Vec<String>, node: &NodeState) {
        for id in before {
            self.by_id.remove(&(id, node.name.clone()));
        }
        self.by_id.extend(node.claims().iter().map(|claim| (claim.id.clone(), node.name.clone())));
        self.nodes.remove(&node.name);
        self.nodes.extend((!node.claims().is_empty()).then(|| node.name.clone()));
    }
}

impl NodeState {
    pub fn claims(&self) -> &[CardClaim] {
        self.spec().map_or(&[], |spec| &spec.claims)
    }

    /// Where these cards are in the ledger. One that has left the node is left out.
    pub fn positions<'a>(&'a self, cards: &'a Shares) -> impl Iterator<Item = usize> + 'a {
        self.spec().into_iter().flat_map(|spec| &spec.cards).positions(|card| cards.contains_key(&card.uuid))
    }

    pub fn claim_of(&self, pod: &PodFacts) -> Option<&CardClaim> {
        self.claims().iter().find(|claim| Some(claim.id.as_str()) == pod.id())
    }
}

impl Cluster {
    pub fn claimed_nodes(&self) -> impl Iterator<Item = &NodeState> {
        self.claims.nodes.iter().filter_map(|name| self.node(name))
    }

    /// Every claim, with its node.
    pub fn claims(&self) -> impl Iterator<Item = (&NodeState, &CardClaim)> {
        self.claimed_nodes().flat_map(|node| node.claims().iter().map(move |claim| (node, claim)))
    }

    /// A second leader can leave two. Every leader takes the oldest.
    pub fn claim_of(&self, pod: &PodFacts) -> Option<(&NodeState, &CardClaim)> {
        let id = pod.id().filter(|_| !self.claims.by_id.is_empty())?;
        let entries =
            self.claims.by_id.range((id.to_owned(), String::new())..).take_while(|(own, _)| own == id);
        let nodes = entries.filter_map(|(_, node)| self.node(node));
        nodes.filter_map(|node| Some((node, node.claim_of(pod)?))).min_by_key(|(_, claim)| claim.at.0)
    }

    /// The claims of other pods that still wait.
    fn claims_of_others<'a>(
        &'a self,
        node: &'a NodeState,
        pod: &'a PodFacts,
    ) -> impl Iterator<Item = &'a CardClaim> + Clone {
        node.claims().iter().filter(move |claim| {
            Some(claim.id.as_str()) != pod.id()
                && claim.owner() != Some(&pod.owner)
                && self.holders(&claim.id).is_empty()
                && !matches!(self.pods().presence(&claim.id), Presence::Departed)
        })
    }

    /// Those of them that have at least this pod's priority.
    pub fn claims_against<'a>(
        &'a self,
        node: &'a NodeState,
        pod: &'a PodFacts,
    ) -> impl Iterator<Item = &'a CardClaim> + Clone {
        self.claims_of_others(node, pod).filter(move |claim| claim.priority >= pod.priority)
    }

    /// Those that the pod must leave room for on one card. Where it has a claim itself, they are the earlier ones.
    pub fn claims_ahead_on<'a>(
        &'a self,
        node: &'a NodeState,
        uuid: &'a str,
        pod: &'a PodFacts,
    ) -> impl Iterator<Item = &'a CardClaim> {
        let own = node.claim_of(pod).filter(|own| own.cards.contains_key(uuid));
        self.claims_against(node, pod).filter(move |claim| {
            claim.cards.contains_key(uuid) && own.is_none_or(|own| claim.is_ahead_of(own))
        })
    }

    /// The pods that will come to the node before this one, by their claims.
    pub fn claimants_ahead<'a>(
        &'a self,
        node: &'a NodeState,
        pod: &'a PodFacts,
    ) -> impl Iterator<Item = &'a PodFacts> {
        let own = node.claim_of(pod);
        let ahead =
            self.claims_against(node, pod).filter(move |claim| own.is_none_or(|own| claim.is_ahead_of(own)));
        ahead.filter_map(|claim| match self.pods().presence(&claim.id) {
            Presence::Present(claimant) => Some(&**claimant),
            // A pod that is being moved stands in for its replacement.
            _ if claim.owner().is_some() => Some(self.pods().get(claim.victims.first()?)?),
            Presence::Unseen | Presence::Departed => None,
        })
    }

    /// The room that is held for the replacements of this pod's siblings: first for those that have been evicted.
    pub fn room_held_for<'a>(
        &'a self,
        pod: &PodFacts,
    ) -> impl Iterator<Item = (&'a NodeState, &'a CardClaim)> {
        let held = self.claims().filter(|(_, claim)| claim.owner() == Some(&pod.owner));
        held.sorted_by_key(|(_, claim)| self.staying_victim(claim).is_some())
    }

    /// The pod that is yet to be evicted for a claim.
    pub fn staying_victim(&self, claim: &CardClaim) -> Option<&Arc<PodFacts>> {
        self.pods().get(claim.victims.first()?).filter(|pod| !pod.terminating && pod.end.is_none())
    }

    /// The node's rooms, less what the pod must leave for claims.
    pub fn rooms_for<'a>(&self, node: &'a NodeState, pod: &PodFacts) -> Cow<'a, [Room]> {
        let Some(spec) = node.spec().filter(|spec| !spec.claims.is_empty()) else {
            return Cow::Borrowed(&node.rooms);
        };
        let rooms = spec.cards.iter().zip(&node.rooms).map(|(card, room)| {
            let claimed =
                self.claims_ahead_on(node, &card.uuid, pod).filter_map(|claim| claim.portion(&card.uuid));
            claimed.fold(*room, Room::beside)
        });
        rooms.collect()
    }

    /// These rooms of the node, less what pods of lower priority have claimed. `None` if they have claimed nothing there.
    pub fn sparing_outranked(&self, node: &NodeState, pod: &PodFacts, rooms: &[Room]) -> Option<Vec<Room>> {
        let claims = self.claims_of_others(node, pod).filter(|claim| claim.priority < pod.priority);
        let beside = |(card, room): (&Card, &Room)| {
            claims.clone().filter_map(|claim| claim.portion(&card.uuid)).fold(*room, Room::beside)
        };
        claims.clone().next().and(node.spec()).map(|spec| spec.cards.iter().zip(rooms).map(beside).collect())
    }

    /// Changes the index's copy of a ledger as the write will. Only for a snapshot or a trial.
    pub(crate) fn assume_claim(&mut self, node: &str, id: &str, claim: Option<&CardClaim>) {
        self.change(node, |state| {
            if let Some(ledger) = &mut state.ledger {
                ledger.spec.claims.retain(|earlier| earlier.id != id);
                ledger.spec.claims.extend(claim.cloned());
            }
        });
    }
}
