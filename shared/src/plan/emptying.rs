//! Moving the pods off a node that consolidation has chosen, or off a card that `rebalance` has.
//!
//! All that matters is in the ledgers: one claim on the cards that are to be emptied, and one for each pod's replacement.
//! A claim that a pass does not keep is dropped, which is how an emptying ends or is given up.

use std::collections::HashMap;

use jiff::{SignedDuration, Timestamp};

use super::{Action, Notice, Pass, scale_up::is_growing};
use crate::{
    api::CardClaim,
    cluster::{Cluster, NodeState, PodFacts, Tenant},
    pools::{Emptying, Move},
};

const SEARCH_EVERY: SignedDuration = SignedDuration::from_secs(5);
const PLAN_EVERY: SignedDuration = SignedDuration::from_secs(1);
/// The other replica must know of the room that is held before it admits a replacement.
const CACHE_SKEW: SignedDuration = SignedDuration::from_secs(2);
/// How long room stays held after its pod has gone. Its controller may have been scaled down meanwhile.
const REPLACING: SignedDuration = SignedDuration::from_secs(30);
/// An emptying is given up after this long with no eviction.
const TIMEOUT: SignedDuration = SignedDuration::from_mins(10);
/// For how long a node is left alone after no room was found for its pods, and after an emptying was given up.
const REST: [SignedDuration; 2] = [SignedDuration::from_secs(30), SignedDuration::from_hours(1)];

#[derive(Clone, Debug, Default)]
pub(super) struct EmptyingMemory {
    looked_at: Timestamp,
    /// The UID of the last pod to be evicted, and when that was first tried.
    evicting: Option<String>,
    evicted_at: Timestamp,
    /// The time of the claim that was last given up. It shows until the write.
    ended: Option<Timestamp>,
    /// By claim: when its pod was first seen to have gone.
    gone_since: HashMap<String, Timestamp>,
    /// By node: until when.
    resting: HashMap<String, Timestamp>,
}

impl Pass<'_> {
    pub(super) fn empty_cards(&mut self) {
        let (awaited, is_unreplaced) = self.keep_room_for_replacements();
        let Some(emptying) = Emptying::current(self.cluster) else { return self.consolidate() };
        if self.planner.emptying.ended == Some(emptying.claim.at.0) {
            return;
        }
        let progressed_at = emptying.claim.at.0.max(self.planner.emptying.evicted_at);
        let is_wanted =
            self.settings.consolidate || emptying.claim.empties.as_deref() == Some(CardClaim::REBALANCE);
        let held: Vec<_> =
            held_rooms(self.cluster).map(|(node, claim)| (node.to_owned(), claim.id.clone())).collect();
        let is_in_the_way = held
            .iter()
            .map(|(node, _)| node)
            .chain([&emptying.node])
            .any(|node| self.claiming.blocking.contains(node));
        if is_in_the_way || is_unreplaced || !is_wanted || self.now.duration_since(progressed_at) > TIMEOUT {
            return self.give_up(&emptying);
        }
        let own = (emptying.node.clone(), emptying.claim.id.clone());
        if self.now.duration_since(self.planner.emptying.looked_at).abs() < PLAN_EVERY {
            return self.claiming.kept.extend(held.into_iter().chain([own]));
        }
        self.planner.emptying.looked_at = self.now;
        let Some(moves) = emptying.moves(self.cluster, self.now) else { return self.give_up(&emptying) };
        if moves.is_empty() && awaited == 0 && !has_pods(self.cluster, &emptying) {
            self.planner.emptying.ended = Some(emptying.claim.at.0);
            return;
        }
        self.claiming.kept.insert(own);
        let is_held =
            |it: &Move| self.cluster.node(&it.to).is_some_and(|node| node.claims().contains(&it.claim));
        let (held, new): (Vec<_>, Vec<_>) = moves.into_iter().partition(is_held);
        self.claiming.kept.extend(held.iter().map(|it| (it.to.clone(), it.claim.id.clone())));
        if new.is_empty() && awaited == 0 {
            self.evict_one(&emptying, &held);
        }
        self.make_claims(&new.into_iter().map(|it| (it.to, it.claim)).collect());
    }

    /// A pool that is growing is left alone.
    fn consolidate(&mut self) {
        let (now, memory) = (self.now, &mut self.planner.emptying);
        let is_due = now.duration_since(memory.looked_at).abs() >= SEARCH_EVERY;
        if !self.settings.consolidate || !is_due {
            return;
        }
        memory.looked_at = now;
        memory.resting.retain(|_, until| now < *until);
        let mut failed = Vec::new();
        let growing: Vec<_> =
            self.settings.growing_pools().filter(|pool| is_growing(self.cluster, pool, now)).collect();
        let is_resting = |node: &NodeState| {
            memory.resting.contains_key(&node.name) || growing.iter().any(|pool| pool.has(node))
        };
        let found = Emptying::of_a_node(self.cluster, self.settings, now, is_resting, |node| {
            failed.push(node.to_owned())
        });
        memory.resting.extend(failed.into_iter().map(|node| (node, now + REST[0])));
        if let Some((Emptying { node, claim }, _)) = found {
            self.make_claims(&vec![(node, claim)]);
        }
    }

    fn give_up(&mut self, emptying: &Emptying) {
        let memory = &mut self.planner.emptying;
        let has_cost = memory.evicted_at >= emptying.claim.at.0
            || self.now.duration_since(emptying.claim.at.0) > TIMEOUT;
        memory.resting.insert(emptying.node.clone(), self.now + REST[usize::from(has_cost)]);
        memory.ended = Some(emptying.claim.at.0);
    }

    /// Returns how many pods have gone and not yet been replaced, and whether the last that we evicted has been awaited in
    /// vain. Their room stays held, whatever becomes of the rest.
    fn keep_room_for_replacements(&mut self) -> (usize, bool) {
        let earlier = std::mem::take(&mut self.planner.emptying.gone_since);
        let (mut awaited, mut is_unreplaced) = (0, false);
        let is_awaited = |claim: &CardClaim| {
            self.cluster.staying_victim(claim).is_none() && !has_sibling_without_room(self.cluster, claim)
        };
        for (node, claim) in held_rooms(self.cluster).filter(|(_, claim)| is_awaited(claim)) {
            let has_gone = claim.victims.iter().all(|uid| self.cluster.pods().get(uid).is_none());
            let since = earlier.get(&claim.id).copied().filter(|_| has_gone).unwrap_or(self.now);
            self.planner.emptying.gone_since.insert(claim.id.clone(), since);
            if self.now.duration_since(since) < REPLACING {
                self.claiming.kept.insert((node.to_owned(), claim.id.clone()));
                awaited += 1;
            } else {
                is_unreplaced |= claim.victims.first() == self.planner.emptying.evicting.as_ref();
            }
        }
        (awaited, is_unreplaced)
    }

    /// A pod goes only while all its siblings are ready, so a workload with no budget loses one replica at a time too.
    fn evict_one(&mut self, emptying: &Emptying, moves: &[Move]) {
        let is_whole = |pod: &PodFacts| {
            let mut siblings =
                self.cluster.pods().iter().filter(|other| other.owner == pod.owner && other.uid != pod.uid);
            // A create can fail after its admission.
            let mut unseen = self.cluster.unseen();
            siblings.all(|other| (other.is_ready && !other.terminating) || other.end.is_some())
                && unseen.all(|held| held.owner != pod.owner)
        };
        let are_known = moves.iter().all(|it| self.now.duration_since(it.claim.at.0) >= CACHE_SKEW);
        let Some(next) =
            moves.iter().find(|it| are_known && it.is_within_budget(self.cluster) && is_whole(&it.pod))
        else {
            return;
        };
        let purpose = if emptying.claim.empties.as_deref() == Some(CardClaim::REBALANCE) {
            "a card"
        } else {
            "the node"
        };
        let message =
            format!("evicted to free {purpose}; room for its replacement is held on node {}", next.to);
        let notice = Notice { is_warning: false, reason: Notice::EMPTYING.into(), message };
        self.actions.push(Action::Evict { pod: next.pod.clone(), notice });
        if self.planner.emptying.evicting.replace(next.pod.uid.clone()).as_ref() != Some(&next.pod.uid) {
            self.planner.emptying.evicted_at = self.now;
        }
    }
}

fn held_rooms(cluster: &Cluster) -> impl Iterator<Item = (&str, &CardClaim)> {
    let claims = cluster
        .claimed_nodes()
        .flat_map(|node| node.claims().iter().map(move |claim| (node.name.as_str(), claim)));
    claims.filter(|(_, claim)| !claim.owner.is_empty())
}

/// If so, the replacement has come: a replica that had not yet heard of the eviction gave it the sibling's room.
fn has_sibling_without_room(cluster: &Cluster, claim: &CardClaim) -> bool {
    let Some(emptying) = Emptying::current(cluster) else { return false };
    let mut pods = tenants(cluster, &emptying).filter_map(|tenant| tenant.pod.as_deref());
    pods.any(|pod| {
        pod.owner == claim.owner && !pod.terminating && pod.end.is_none() && !is_being_moved(cluster, pod)
    })
}

fn tenants<'a>(cluster: &'a Cluster, emptying: &'a Emptying) -> impl Iterator<Item = &'a Tenant> {
    let node = cluster.node(&emptying.node).into_iter();
    node.flat_map(|node| node.positions(&emptying.claim.cards).flat_map(|card| node.tenants.on(card)))
}

/// Counting those that are ending.
fn has_pods(cluster: &Cluster, emptying: &Emptying) -> bool {
    tenants(cluster, emptying).any(|tenant| tenant.pod.as_ref().is_none_or(|pod| !pod.is_daemon))
}

/// Whether the pod's cards are being emptied, and room is held for its replacement.
pub(super) fn is_being_moved(cluster: &Cluster, pod: &PodFacts) -> bool {
    Emptying::current(cluster).is_some_and(|emptying| Some(&emptying.node) == pod.node.as_ref())
        && cluster.room_held_for(pod).any(|(_, claim)| claim.victims.contains(&pod.uid))
}
