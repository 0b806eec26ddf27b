//! Emptying a node or a card, by finding room for each of its pods where other pods are already.
//!
//! So each emptying leaves one node or card fewer in use, and no series of them can go in circles.

use std::sync::Arc;

use itertools::Itertools;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;

use super::replacement::{refusal_of_replacement, replacement};
use crate::{
    Mib, Settings,
    api::{Amount, CardClaim, ClaimKind, Emptied},
    cluster::{Cluster, Holding, NodeState, PodFacts, Stay},
    ledger::Placement,
    placement::Picker,
    queue::{WhatIf, largest_first, new_claim},
    synthetic::settle,
    text::digest,
};

/// How many of the thinnest nodes or cards one search tries.
const TRIES: usize = 16;

/// Cards of one node that are to be emptied.
#[derive(Clone, Debug, PartialEq)]
pub struct Emptying {
    pub node: String,
    /// It keeps new pods off them, and tells the leader to move the others.
    pub claim: CardClaim,
}

#[derive(Clone, Debug)]
pub struct Move {
    pub pod: Arc<PodFacts>,
    pub to: String,
    /// It holds the room there for the pod's replacement.
    pub claim: CardClaim,
}

impl Emptying {
    fn new(node: &NodeState, cards: &[usize], what: Emptied, now: Timestamp) -> Self {
        let claim = CardClaim {
            id: format!("empty{:08x}", digest([node.name.as_str()]) >> 32),
            namespace: String::new(),
            name: String::new(),
            cards: node.spec().map(|spec| spec.shares(cards, Amount::Whole)).unwrap_or_default(),
            exclusive: true,
            compute: Default::default(),
            priority: i32::MAX,
            at: MicroTime(Timestamp::from_microsecond(now.as_microsecond()).unwrap_or(now)),
            kind: ClaimKind::Emptying(what),
            victims: Vec::new(),
            unknown: Default::default(),
        };
        Self { node: node.name.clone(), claim }
    }

    /// The one that is under way. A second leader or a second `rebalance` can leave two, and the oldest counts.
    pub fn current(cluster: &Cluster) -> Option<Self> {
        let (node, claim) = cluster
            .claims()
            .filter(|(_, claim)| claim.empties().is_some())
            .min_by_key(|(_, claim)| claim.at.0)?;
        Some(Self { node: node.name.clone(), claim: claim.clone() })
    }

    /// The most thinly used node of a pool that can be emptied. `failed` hears of each that is tried in vain.
    pub fn of_a_node(
        cluster: &Cluster,
        settings: &Settings,
        now: Timestamp,
        is_left_alone: impl Fn(&NodeState) -> bool,
        mut failed: impl FnMut(&str),
    ) -> Option<(Self, Vec<Move>)> {
        let may_go = |node: &&NodeState| {
            // A pod that has no share would keep the node all the same.
            let can_move = |pod: &Arc<PodFacts>| pod.is_daemon || replacement(cluster, pod).is_some();
            settings.growing_pools().any(|pool| pool.has(node))
                && node.facts.as_ref().is_some_and(|facts| !facts.is_kept && !facts.cordoned)
                && !node.is_vacant()
                && !is_left_alone(node)
                && node.reservations().all(|held| now.duration_since(held.at.0) >= settings.consolidate_after)
                && node.bound.values().all(can_move)
        };
        let booked = |node: &&NodeState| node.written().iter().map(|held| held.total()).sum::<Mib>();
        cluster.nodes().filter(may_go).k_smallest_by_key(TRIES, booked).find_map(|node| {
            let emptying = Self::new(node, &(0..node.rooms.len()).collect_vec(), Emptied::Node, now);
            let planned = emptying.start(cluster, now);
            planned.is_none().then(|| failed(&node.name));
            planned
        })
    }

    /// The most thinly used card that can be emptied, on any node.
    pub fn of_a_card(cluster: &Cluster, now: Timestamp) -> Option<(Self, Vec<Move>)> {
        let cards = cluster
            .nodes()
            .flat_map(|node| (0..node.rooms.len()).map(move |at| (node, at, node.holdings.on(at))));
        let in_use = cards.filter(|(node, at, holdings)| {
            node.spec().is_some_and(|spec| spec.in_service(&spec.cards[*at]))
                && node.facts.as_ref().is_some_and(|facts| !facts.is_kept)
                && !holdings.is_empty()
        });
        let thinnest = in_use.sorted_by_cached_key(|(.., holdings)| {
            (holdings.iter().map(|it| it.portion.size).sum::<Mib>(), holdings.len())
        });
        let can_move = |it: &Holding| {
            !it.portion.exclusive && it.pod.as_deref().and_then(|pod| replacement(cluster, pod)).is_some()
        };
        thinnest
            .filter(|(.., holdings)| holdings.iter().all(can_move))
            .take(16 * TRIES)
            .find_map(|(node, at, _)| Self::new(node, &[at], Emptied::Card, now).start(cluster, now))
    }

    /// One card after another, each with the cluster as it would be afterwards.
    pub fn rebalance(
        cluster: &Cluster,
        now: Timestamp,
    ) -> impl Iterator<Item = (Self, Vec<Move>, Cluster)> + use<> {
        let mut cluster = cluster.clone();
        std::iter::from_fn(move || {
            let (emptying, moves) = Self::of_a_card(&cluster, now)?;
            let mut after = WhatIf::new(&cluster, Default::default(), now);
            for Move { pod, to, claim } in &moves {
                after.remove(pod);
                settle(
                    after.as_mut(),
                    replacement(&cluster, pod)?,
                    &Placement { node: to.clone(), cards: claim.cards.clone() },
                );
            }
            cluster = after.cluster().clone();
            Some((emptying, moves, cluster.clone()))
        })
    }

    /// Nothing is begun that a disruption budget would hold up at once, or beside a claim. To free a card is a help to a
    /// pod that merely waits, though.
    fn start(self, cluster: &Cluster, now: Timestamp) -> Option<(Self, Vec<Move>)> {
        let is_for_card = self.claim.empties() == Some(Emptied::Card);
        let is_helped = |claim: &CardClaim| is_for_card && claim.kind == ClaimKind::LongWait;
        cluster.node(&self.node).filter(|node| node.claims().iter().all(is_helped))?;
        let moves = self.moves(cluster, now).filter(|moves| !moves.is_empty())?;
        moves.iter().all(|it| it.is_within_budget(cluster)).then_some((self, moves))
    }

    /// A place for each pod that is still on the cards, or `None` if one has none or would not be replaced.
    /// Room that is held already comes first.
    pub fn moves(&self, cluster: &Cluster, now: Timestamp) -> Option<Vec<Move>> {
        let source = cluster.node(&self.node)?;
        let holdings = source.positions(&self.claim.cards).flat_map(|card| source.holdings.on(card));
        let mut pods = Vec::new();
        for holding in holdings.filter(|holding| matches!(holding.stay, Stay::Evictable | Stay::Fixed)) {
            pods.extend(Some(holding.pod.clone()?).filter(|pod| !pod.is_daemon));
        }
        let pods = pods.into_iter().unique_by(|pod| pod.uid.clone()).collect_vec();
        let held =
            |pod: &PodFacts| cluster.room_held_for(pod).find(|(_, claim)| claim.victims.contains(&pod.uid));

        let mut what_if = WhatIf::new(cluster, Default::default(), now);
        what_if.as_mut().assume_claim(&self.node, &self.claim.id, Some(&self.claim));
        for pod in &pods {
            what_if.remove(pod);
            held(pod).inspect(|(node, claim)| what_if.as_mut().assume_claim(&node.name, &claim.id, None));
        }
        let is_for_node = self.claim.empties() == Some(Emptied::Node);
        let is_in_use = |node: &NodeState, card: usize| {
            let Some(node) = cluster.node(&node.name) else { return false };
            let stays =
                |card: usize| node.holdings.on(card).iter().any(|it| matches!(it.stay, Stay::Evictable));
            if is_for_node { (0..node.rooms.len()).any(stays) } else { stays(card) }
        };
        let (trial, mut moves) = (what_if.as_mut(), Vec::new());
        for pod in largest_first(&pods).into_iter().sorted_by_key(|pod| held(pod).is_none()) {
            let next = Arc::new(replacement(cluster, pod)?);
            let picker = Picker::new(trial, &next, now)?;
            let (to, claim) =
                match held(pod).filter(|(node, claim)| picker.confirms(&node.name, &claim.cards)) {
                    Some((node, claim)) => (node.name.clone(), claim.clone()),
                    None => {
                        let (node, cards) =
                            picker.best_fit(trial.nodes().filter(|node| node.ledger.is_some()), is_in_use)?;
                        let claim = new_claim(&next, &next.sharing.as_ref()?.request, node, &cards, now);
                        let kind = ClaimKind::Replacement { owner: pod.owner.clone() };
                        (node.name.clone(), CardClaim { kind, victims: vec![pod.uid.clone()], ..claim })
                    }
                };
            if refusal_of_replacement(cluster, pod, claim.cards.values().copied().sum()).is_some() {
                return None;
            }
            trial.apply_pod(PodFacts::clone(&next));
            trial.hold(&next, &Placement { node: to.clone(), cards: claim.cards.clone() }, now);
            moves.push(Move { pod: pod.clone(), to, claim });
        }
        Some(moves)
    }
}

impl Move {
    /// Pods go one by one, so a budget need allow only one eviction.
    pub fn is_within_budget(&self, cluster: &Cluster) -> bool {
        cluster.budgets().protection([&*self.pod].into_iter(), [].into_iter()).is_none()
    }
}
