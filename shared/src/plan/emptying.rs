//! Moving the pods off a node that consolidation has chosen, or off a card that `rebalance` has.
//!
//! All that matters is in the ledgers: one claim on the cards that are to be emptied, and one for each pod's replacement.
//! A claim that a pass does not keep is dropped, which is how an emptying ends or is given up.

use std::collections::{BTreeSet, HashMap};

use jiff::{SignedDuration, Timestamp};

use super::{Action, Notice, claims::ClaimPlan, scale_up::is_growing};
use crate::{
    Settings,
    api::{CardClaim, Emptied},
    cluster::{Cluster, Holding, NodeState, PodFacts},
    pools::{Emptying, Move, refusal_of_replacement},
    steering::timing::WATCH_LAG,
};

const SEARCH_EVERY: SignedDuration = SignedDuration::from_secs(5);
const PLAN_EVERY: SignedDuration = SignedDuration::from_secs(1);
/// How long room stays held after its pod has gone. Its controller may have been scaled down meanwhile.
const REPLACING: SignedDuration = SignedDuration::from_secs(30);
/// An emptying is given up after this long with no eviction.
const TIMEOUT: SignedDuration = SignedDuration::from_mins(10);
/// For how long a node is left alone after no room was found for its pods.
const PAUSE: SignedDuration = SignedDuration::from_secs(30);
/// The same after an emptying that evicted a pod, or timed out, was given up.
const PAUSE_AFTER_COST: SignedDuration = SignedDuration::from_hours(1);

#[derive(Clone, Debug, Default)]
pub(super) struct Emptier {
    looked_at: Timestamp,
    /// The UID of the last pod to be evicted, and when that was first tried.
    evicting: Option<String>,
    evicted_at: Timestamp,
    /// The time of the claim that was last given up. It shows until the write.
    ended: Option<Timestamp>,
    /// By claim: when its pod was first seen to have gone.
    gone_since: HashMap<String, Timestamp>,
    /// By node: until when.
    left_alone: HashMap<String, Timestamp>,
}

impl Emptier {
    /// Returns the eviction that is due. `blocking` are the nodes on which a claim keeps a pod waiting.
    pub fn plan(
        &mut self,
        cluster: &mut Cluster,
        settings: &Settings,
        blocking: &BTreeSet<String>,
        claims: &mut ClaimPlan,
        now: Timestamp,
    ) -> Option<Action> {
        let (awaited, is_unreplaced) = self.keep_room_for_replacements(cluster, claims, now);
        let Some(emptying) = Emptying::current(cluster) else {
            let Emptying { node, claim } = self.node_to_empty(cluster, settings, now)?;
            claims.make(cluster, &[(node, claim)]);
            return None;
        };
        if self.ended == Some(emptying.claim.at.0) {
            return None;
        }
        let is_stuck = now.duration_since(emptying.claim.at.0.max(self.evicted_at)) > TIMEOUT;
        let is_wanted = settings.consolidate || emptying.claim.empties() == Some(Emptied::Card);
        let is_in_the_way = blocking.contains(&emptying.node)
            || held_rooms(cluster).any(|(node, _)| blocking.contains(&node.name));
        if is_in_the_way || is_unreplaced || !is_wanted || is_stuck {
            return self.give_up(&emptying, now);
        }
        if now.duration_since(self.looked_at).abs() < PLAN_EVERY {
            held_rooms(cluster).for_each(|(node, claim)| claims.keep(&node.name, claim));
            claims.keep(&emptying.node, &emptying.claim);
            return None;
        }
        self.looked_at = now;
        let Some(moves) = emptying.moves(cluster, now) else { return self.give_up(&emptying, now) };
        if moves.is_empty() && awaited == 0 && !has_pods(cluster, &emptying) {
            self.ended = Some(emptying.claim.at.0);
            return None;
        }
        claims.keep(&emptying.node, &emptying.claim);
        let is_held = |it: &Move| cluster.node(&it.to).is_some_and(|node| node.claims().contains(&it.claim));
        let (held, new): (Vec<_>, Vec<_>) = moves.into_iter().partition(is_held);
        held.iter().for_each(|it| claims.keep(&it.to, &it.claim));
        let new: Vec<_> = new.into_iter().map(|it| (it.to, it.claim)).collect();
        claims.make(cluster, &new);
        (new.is_empty() && awaited == 0).then(|| self.evict_one(cluster, &emptying, &held, now))?
    }

    /// A pool that is growing is left alone.
    fn node_to_empty(&mut self, cluster: &Cluster, settings: &Settings, now: Timestamp) -> Option<Emptying> {
        if !settings.consolidate || now.duration_since(self.looked_at).abs() < SEARCH_EVERY {
            return None;
        }
        self.looked_at = now;
        self.left_alone.retain(|_, until| now < *until);
        let mut failed = Vec::new();
        let growing: Vec<_> =
            settings.growing_pools().filter(|pool| is_growing(cluster, pool, now)).collect();
        let is_left_alone = |node: &NodeState| {
            self.left_alone.contains_key(&node.name) || growing.iter().any(|pool| pool.has(node))
        };
        let found =
            Emptying::of_a_node(cluster, settings, now, is_left_alone, |node| failed.push(node.to_owned()));
        self.left_alone.extend(failed.into_iter().map(|node| (node, now + PAUSE)));
        found.map(|(emptying, _)| emptying)
    }

    fn give_up(&mut self, emptying: &Emptying, now: Timestamp) -> Option<Action> {
        let began = emptying.claim.at.0;
        let has_cost = self.evicted_at >= began || now.duration_since(began) > TIMEOUT;
        self.left_alone.insert(emptying.node.clone(), now + if has_cost { PAUSE_AFTER_COST } else { PAUSE });
        self.ended = Some(began);
        None
    }

    /// Returns how many pods have gone and not yet been replaced, and whether the last that we evicted has been awaited in
    /// vain. Their room stays held, whatever becomes of the rest.
    fn keep_room_for_replacements(
        &mut self,
        cluster: &Cluster,
        claims: &mut ClaimPlan,
        now: Timestamp,
    ) -> (usize, bool) {
        let earlier = std::mem::take(&mut self.gone_since);
        let (mut awaited, mut is_unreplaced) = (0, false);
        let is_awaited = |claim: &CardClaim| {
            cluster.staying_victim(claim).is_none() && !has_sibling_without_room(cluster, claim)
        };
        for (node, claim) in held_rooms(cluster).filter(|(_, claim)| is_awaited(claim)) {
            // One that is stuck in Terminating counts as gone once its grace period is over.
            let has_gone = claim
                .victims
                .iter()
                .filter_map(|uid| cluster.pods().get(uid))
                .all(|pod| pod.grace_ends < Some(now));
            let since = earlier.get(&claim.id).copied().filter(|_| has_gone).unwrap_or(now);
            self.gone_since.insert(claim.id.clone(), since);
            if now.duration_since(since) < REPLACING {
                claims.keep(&node.name, claim);
                awaited += 1;
            } else {
                is_unreplaced |= claim.victims.first() == self.evicting.as_ref();
            }
        }
        (awaited, is_unreplaced)
    }

    /// A pod goes only while all its siblings are ready, so a workload with no budget loses one replica at a time too.
    fn evict_one(
        &mut self,
        cluster: &Cluster,
        emptying: &Emptying,
        moves: &[Move],
        now: Timestamp,
    ) -> Option<Action> {
        let is_whole = |pod: &PodFacts| {
            let mut siblings =
                cluster.pods().iter().filter(|other| other.owner == pod.owner && other.uid != pod.uid);
            // A create can fail after its admission.
            siblings.all(|other| (other.is_ready && !other.terminating) || other.end.is_some())
                && cluster.unseen().all(|held| held.owner != pod.owner)
        };
        // The other replica must know of the room that is held before it admits a replacement.
        let are_known = moves.iter().all(|it| now.duration_since(it.claim.at.0) >= WATCH_LAG);
        let next = moves.iter().find(|it| are_known && it.is_within_budget(cluster) && is_whole(&it.pod))?;
        if self.evicting.replace(next.pod.uid.clone()).as_ref() != Some(&next.pod.uid) {
            self.evicted_at = now;
        }
        let purpose = if emptying.claim.empties() == Some(Emptied::Card) { "a card" } else { "the node" };
        let message =
            format!("evicted to free {purpose}; room for its replacement is held on node {}", next.to);
        let notice = Notice { is_warning: false, reason: Notice::EMPTYING.into(), message };
        Some(Action::Evict { pod: next.pod.clone(), notice })
    }
}

fn held_rooms(cluster: &Cluster) -> impl Iterator<Item = (&NodeState, &CardClaim)> {
    cluster.claims().filter(|(_, claim)| claim.owner().is_some())
}

/// If so, the replacement has come: a replica that had not yet heard of the eviction gave it the sibling's room.
fn has_sibling_without_room(cluster: &Cluster, claim: &CardClaim) -> bool {
    let Some(emptying) = Emptying::current(cluster) else { return false };
    let mut pods = holdings(cluster, &emptying).filter_map(|holding| holding.pod.as_deref());
    pods.any(|pod| {
        Some(&pod.owner) == claim.owner()
            && !pod.terminating
            && pod.end.is_none()
            && room_for_replacement(cluster, pod).is_none()
    })
}

fn holdings<'a>(cluster: &'a Cluster, emptying: &'a Emptying) -> impl Iterator<Item = &'a Holding> {
    let node = cluster.node(&emptying.node).into_iter();
    node.flat_map(|node| node.positions(&emptying.claim.cards).flat_map(|card| node.holdings.on(card)))
}

/// Counting those that are ending.
fn has_pods(cluster: &Cluster, emptying: &Emptying) -> bool {
    holdings(cluster, emptying).any(|holding| holding.pod.as_ref().is_none_or(|pod| !pod.is_daemon))
}

/// The claim for the pod's replacement, if its cards are being emptied.
fn room_for_replacement<'a>(cluster: &'a Cluster, pod: &PodFacts) -> Option<&'a CardClaim> {
    Emptying::current(cluster).filter(|emptying| Some(&emptying.node) == pod.node.as_ref())?;
    cluster.room_held_for(pod).map(|(_, claim)| claim).find(|claim| claim.victims.contains(&pod.uid))
}

pub(super) fn may_be_evicted(cluster: &Cluster, pod: &PodFacts) -> bool {
    room_for_replacement(cluster, pod).is_some_and(|claim| {
        refusal_of_replacement(cluster, pod, claim.cards.values().copied().sum()).is_none()
    })
}
