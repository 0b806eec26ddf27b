//! Choosing a node and cards for a pod: a pure function of the index.
//!
//! A pod's affinity cannot change after admission, so the picker applies the scheduler's main rules in order to be
//! right the first time. It need not know them all: where the scheduler refuses its choice, the reconciler moves
//! the reservation.

mod borrowers;
mod cost;
mod fragmentation;
mod neighbours;
mod policy;
mod prepare;
mod refusal;
mod siblings;

use std::borrow::Cow;

use itertools::Itertools;
use jiff::Timestamp;

use self::{borrowers::Squeeze, cost::Cost, neighbours::Neighbours, policy::Scorer, siblings::Siblings};
pub use self::{
    policy::host_for,
    refusal::{Reason, Refusal},
};
use crate::{
    Mib,
    api::{AgentState, GpuNodeSpec, Policy, Request, Shares},
    cluster::{Cluster, NodeFacts, NodeState, Offer, PodFacts, Reach, Unbound, term_matches},
    ledger::{Placement, Room, choose_cards},
    text::digest,
};

/// Lower is better, and each field breaks the ties of those before it.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    takes_loans_back: bool,
    /// The opposite of the pod's preference.
    dislike: i64,
    /// Whether an autoscaler could otherwise remove the node.
    could_go: bool,
    /// The siblings on the node and on the cards.
    crowd: [u32; 2],
    cramps_borrowers: bool,
    is_contested: bool,
    cost: Cost,
}

/// The search ends once this many nodes have had room, from the first that could take the pod, unless the best so far
/// falls short in something other than its cost.
const ENOUGH_NODES: usize = 1500;
/// In a cluster of more, the replicas' searches begin at most this far apart, so that pods of one burst still meet.
const SCATTERED_NODES: u64 = 64;

/// Answers questions about where one pod can go.
pub struct Picker<'a> {
    cluster: &'a Cluster,
    pod: &'a PodFacts,
    request: &'a Request,
    unbound: &'a Unbound,
    now: Timestamp,
    neighbours: Neighbours<'a>,
    volumes: Vec<(&'a str, Option<Reach>)>,
    avoid: Vec<&'a str>,
}

impl<'a> Picker<'a> {
    /// `None` unless the pod is a sharing pod that is proposed or unbound.
    pub fn new(cluster: &'a Cluster, pod: &'a PodFacts, now: Timestamp) -> Option<Self> {
        let unbound = pod.unbound()?;
        Some(Self {
            cluster,
            pod,
            request: &pod.sharing.as_ref()?.request,
            unbound,
            now,
            neighbours: Neighbours::new(cluster, pod, &unbound.constraints),
            volumes: cluster.volumes().reaches(&pod.namespace, &unbound.constraints),
            avoid: Vec::new(),
        })
    }

    /// Leaves out nodes that the scheduler has lately refused the pod.
    pub fn avoiding(mut self, nodes: impl IntoIterator<Item = &'a str>) -> Self {
        self.avoid.extend(nodes);
        self
    }

    /// The best place: the cards that the pod has claimed, or else first by what it prefers, then by the policy, then by name.
    ///
    /// Packing sends every replica to the same node, where their writes conflict. While that is likely, pass a random
    /// number as `scatter`. In a large cluster it breaks ties in place of the name, and
    /// [contested](Cluster::is_contested) nodes come last.
    pub fn pick(&self, default_policy: Policy, scatter: Option<u64>) -> Option<Placement> {
        self.pick_by(self.request.policy.unwrap_or(default_policy), scatter)
    }

    /// As [`Self::pick`], whatever policy the pod names.
    pub fn pick_by(&self, policy: Policy, scatter: Option<u64>) -> Option<Placement> {
        let mut claims =
            self.cluster.claim_of(self.pod).into_iter().chain(self.cluster.room_held_for(self.pod));
        if let Some((node, claim)) = claims.find(|(node, claim)| self.confirms(&node.name, &claim.cards)) {
            return Some(Placement { node: node.name.clone(), cards: claim.cards.clone() });
        }
        let mut scorer = Scorer::new(policy, self);
        let scatter = scatter.filter(|_| self.cluster.has_room_to_keep_apart());
        let offers = self.cluster.offers(self.pod.node.as_deref());
        let start = match scatter.unwrap_or(0) {
            random if offers.len() > ENOUGH_NODES => {
                digest([self.pod.owner.as_str()]) / 2 + random % SCATTERED_NODES
            }
            random => random,
        };
        let (last, first) = offers.split_at(start.checked_rem(offers.len() as u64)? as usize);
        let (goes_by_model, most_preferred) =
            (self.request.selector.goes_by_model(), self.greatest_preference());
        let siblings = Siblings::of(self.cluster, self.pod, policy);

        let (limit, ideal) =
            (self.cluster.limit_for(self.pod).0, Rank { dislike: -most_preferred, ..Default::default() });
        // A borrower that cannot have all of its limit anywhere goes where it can have most.
        let mut cramped =
            limit.map(|_| Scorer::new(if policy == Policy::Pack { policy } else { Policy::Spread }, self));

        let mut best: Option<(Rank, &NodeState, Vec<usize>)> = None;
        let mut with_room = 0;
        for offer in first.iter().chain(last) {
            if with_room >= ENOUGH_NODES
                && let Some((rank @ Rank { cost, .. }, ..)) = best
                && rank == (Rank { cost, ..ideal })
                && !scorer.is_last_resort(cost)
            {
                break;
            }
            let node = || self.cluster.node(&offer.node);
            let own_cards = (!goes_by_model).then(|| Some(&node()?.spec()?.cards[..])).flatten();
            let unclaimed = offer.has_claims.then(node).flatten().map(|node| Offer {
                rooms: self.cluster.rooms_for(node, self.pod)[..].into(),
                ..offer.clone()
            });
            let (rooms, build) = (unclaimed.as_ref().unwrap_or(offer), own_cards.unwrap_or(&offer.build));
            let best_of = |rooms: &Offer, scorer: &mut Scorer<'a>| match siblings.on(&offer.node) {
                None => scorer.best_cards(rooms, build).map(|best| ([0; 2], best)),
                Some(crowd) => crowd.narrow(rooms).find_map(|(on_cards, rooms)| {
                    Some(([crowd.on_node, on_cards], scorer.best_cards(&rooms, build)?))
                }),
            };
            let found = if limit.is_none() && offer.lending.is_empty() {
                best_of(rooms, &mut scorer).map(|best| (Squeeze::None, best))
            } else {
                Squeeze::ALL.into_iter().skip((policy == Policy::Pack).into()).find_map(|squeeze| {
                    let scorer = cramped.as_mut().filter(|_| squeeze > Squeeze::None).unwrap_or(&mut scorer);
                    Some((squeeze, best_of(&squeeze.narrow(rooms, self.request, limit), scorer)?))
                })
            };
            let Some((squeeze, (crowd, (cards, cost)))) = found else { continue };
            let cramps_borrowers = squeeze > Squeeze::None && policy != Policy::Pack;
            let rank =
                Rank { takes_loans_back: squeeze == Squeeze::Loans, crowd, cramps_borrowers, cost, ..ideal };
            with_room += usize::from(best.is_some());
            let wins = |rank: Rank| best.as_ref().is_none_or(|(other, ..)| rank < *other);
            // Few nodes get further, so the other rules cost little however many the pod has.
            if !wins(rank) {
                continue;
            }
            let Some((node, facts)) = node().and_then(|node| Some((node, node.facts.as_ref()?))) else {
                continue;
            };
            let is_contested = scatter.is_some() && self.cluster.is_contested(&node.name, self.now);
            let could_go = policy != Policy::Spread && facts.has_pool_taint() && node.is_vacant();
            let rank = Rank { dislike: -self.preference(node, facts), could_go, is_contested, ..rank };
            if wins(rank) && self.admits(node).is_ok() && self.has_space(node).is_ok() {
                best = Some((rank, node, cards));
            }
        }
        let (_, node, cards) = best?;
        Some(Placement { node: node.name.clone(), cards: node.spec()?.shares(&cards, self.request.amount) })
    }

    /// The fullest cards that will do among the `allowed` ones of these nodes, whatever the pod prefers. It takes no loan back.
    pub(crate) fn best_fit<'n>(
        &self,
        nodes: impl Iterator<Item = &'n NodeState>,
        allowed: impl Fn(&NodeState, usize) -> bool,
    ) -> Option<(&'n NodeState, Vec<usize>)> {
        let places = nodes.filter_map(|node| {
            let mut rooms = self.cluster.rooms_for(node, self.pod).into_owned();
            let spec = node.spec()?;
            for (at, (room, card)) in rooms.iter_mut().zip(&spec.cards).enumerate() {
                room.free = room.free - spec.borrowed(card);
                if !allowed(node, at) {
                    (room.free, room.idle) = (Mib::ZERO, false);
                }
            }
            let cards = choose_cards(&spec.cards, &rooms, self.request, |at| rooms[at].free.get() as i64)?;
            let free: [Mib; 2] =
                [cards.iter().map(|&at| rooms[at].free).sum(), node.rooms.iter().map(|room| room.free).sum()];
            Some((free, node, cards))
        });
        let mut places = places.sorted_by_key(|(free, ..)| *free);
        places.find(|(_, node, _)| self.check(node).is_ok()).map(|(_, node, cards)| (node, cards))
    }

    /// Why each GPU node that cannot take the pod cannot.
    pub fn refusal(&self) -> Refusal {
        let nodes = self.candidates().filter_map(|node| Some((node.name.clone(), self.check(node).err()?)));
        Refusal { request: self.request.clone(), nodes: nodes.collect() }
    }

    /// Whether the pod could be reserved on this node now.
    pub fn check(&self, node: &NodeState) -> Result<(), Reason> {
        let (_, spec) = self.admits(node)?;
        let are_enough = |rooms: &[Room]| {
            let cards = spec.cards.iter().zip(rooms);
            let fitting =
                cards.filter(|(card, room)| room.fits(self.request) && self.request.selector.accepts(card));
            fitting.count() >= self.request.cards.into()
        };
        if !are_enough(&node.rooms) {
            return Err(Reason::Cards(spec.shortfall(&node.rooms, self.request)));
        }
        if let Some(claim) =
            self.cluster.claims_against(node, self.pod).min_by_key(|claim| claim.empties().is_none())
            && !are_enough(&self.cluster.rooms_for(node, self.pod))
        {
            // Pods are not to stop moving for one that could not use the room.
            if !claim.is_a_waiters() {
                self.has_space(node)?;
            }
            let claimant = || Reason::Claimed(format!("{}/{}", claim.namespace, claim.name));
            return Err(if claim.empties().is_some() { Reason::BeingEmptied } else { claimant() });
        }
        self.has_space(node)
    }

    /// Whether the pod could be reserved on these very cards now.
    pub fn confirms(&self, node: &str, cards: &Shares) -> bool {
        self.cluster.node(node).is_some_and(|node| {
            self.check(node).is_ok()
                && node
                    .spec()
                    .is_some_and(|s| s.confirms(&self.cluster.rooms_for(node, self.pod), cards, self.request))
        })
    }

    /// The checks that do not depend on what else is on the node, and so also apply to a pod reserved there.
    pub fn admits<'n>(&self, node: &'n NodeState) -> Result<(&'n NodeFacts, &'n GpuNodeSpec), Reason> {
        let facts = node.facts.as_ref().ok_or(Reason::NoNode)?;
        if self.pod.has_unreadable_ticket {
            return Err(Reason::UnreadableTicket);
        }
        let constraints = &self.unbound.constraints;
        if !constraints.selects(&node.name, &facts.labels) {
            return Err(Reason::Selector);
        }
        // A pod that names its node passes the scheduler by, and with it cordons and taints.
        if self.pod.node.is_none() {
            if facts.cordoned && !constraints.tolerates_cordon() {
                return Err(Reason::Cordoned);
            }
            if !facts.ready {
                return Err(Reason::NotReady);
            }
            if let Some(taint) = constraints.barred_by(&facts.taints) {
                return Err(Reason::Taint(taint.key.clone()));
            }
        }
        let spec = node.spec().ok_or(Reason::NoAgent)?;
        match spec.agent.state {
            _ if node.ledger_problem.is_some() => return Err(Reason::UnreadableLedger),
            AgentState::Serving if !facts.has_plugin => return Err(Reason::NoAgent),
            AgentState::Serving if !facts.is_published => return Err(Reason::Agent(AgentState::Starting)),
            AgentState::Serving if node.is_resting(self.now) => return Err(Reason::Resting),
            AgentState::Serving if node.is_stalled(self.now) => return Err(Reason::Stalled),
            AgentState::Serving => {}
            state => return Err(Reason::Agent(state)),
        }
        if let Some(feature) = self.request.requires.difference(&spec.agent.features).next() {
            return Err(Reason::AgentLacks(feature.clone()));
        }
        for (claim, reach) in self.volumes.iter().filter(|_| self.pod.node.is_none()) {
            let Reach(terms) = reach.as_ref().ok_or_else(|| Reason::ClaimNotReady(claim.to_string()))?;
            if !terms.is_empty() && !terms.iter().any(|term| term_matches(term, &node.name, &facts.labels)) {
                return Err(Reason::VolumeElsewhere(claim.to_string()));
            }
        }
        if self.avoid.contains(&node.name.as_str()) {
            return Err(Reason::SchedulerRefused);
        }
        Ok((facts, spec))
    }

    /// Whether so many of the cards that the pod could be given are idle.
    fn has_idle_cards(&self, count: usize) -> bool {
        let offers = self.cluster.offers(self.pod.node.as_deref()).iter();
        let nodes = offers.filter(|offer| offer.rooms.iter().any(|room| room.idle)).filter_map(|offer| {
            let node = self.cluster.node(&offer.node)?;
            Some(self.admits(node).ok()?.1.cards.iter().zip(&node.rooms))
        });
        let idle = nodes.flatten().filter(|(card, room)| {
            room.idle && room.fits(self.request) && self.request.selector.accepts(card)
        });
        idle.take(count).count() == count
    }

    fn candidates(&self) -> impl Iterator<Item = &'a NodeState> {
        let named = self.pod.node.as_ref();
        self.cluster
            .nodes()
            .filter(move |node| named.map_or(node.ledger.is_some(), |named| *named == node.name))
    }

    /// Where the pod preempts, the scheduler will take whatever else it needs from pods of lower priority.
    fn has_space(&self, node: &NodeState) -> Result<(), Reason> {
        let is_outranked = |other: &PodFacts| other.priority < self.pod.priority && !other.is_daemon;
        let preempts = node.claim_of(self.pod).is_some_and(|claim| claim.preempts());
        let gone = preempts.then(|| node.bound.values().filter(|other| is_outranked(other)));
        self.has_space_without(node, &gone.into_iter().flatten().map(|other| &**other).collect::<Vec<_>>())
    }

    /// The checks against the node's other pods, counting those on their way, and not those that will be `gone`.
    pub(crate) fn has_space_without(&self, node: &NodeState, gone: &[&PodFacts]) -> Result<(), Reason> {
        let facts = node.facts.as_ref().ok_or(Reason::NoNode)?;
        let (mut load, mut pods) =
            (Cow::Borrowed(&node.load), node.pod_count.saturating_sub(gone.len() as u64));
        gone.iter().for_each(|other| load.to_mut().remove(&other.resources));
        for claimant in self.cluster.claimants_ahead(node, self.pod) {
            load.to_mut().add(&claimant.resources);
            pods += 1;
        }
        if pods >= facts.max_pods {
            return Err(Reason::PodLimit(facts.max_pods));
        }
        if let Some((name, need, free)) = self.pod.resources.lacking(&facts.allocatable, &load) {
            return Err(Reason::Resource { name: name.to_owned(), need, free });
        }
        for wanted in &self.pod.ports {
            let company = neighbours::company(self.cluster, node, self.pod);
            let mut taken =
                company.filter(|other| gone.iter().all(|it| it.uid != other.uid)).flat_map(|it| &it.ports);
            if taken.any(|port| port.clashes(wanted)) {
                return Err(Reason::HostPort(wanted.port));
            }
        }
        if self.pod.node.is_some() { Ok(()) } else { self.neighbours.allow(&facts.labels) }
    }

    /// No node's [`Self::preference`] is above this.
    fn greatest_preference(&self) -> i64 {
        if self.unbound.nominated.is_some() || self.neighbours.has_preferences() {
            return i64::MAX;
        }
        self.unbound.constraints.preferred_nodes.iter().map(|term| i64::from(term.weight.max(0))).sum()
    }

    /// In the scheduler's weights, which run from 1 to 100.
    fn preference(&self, node: &NodeState, facts: &NodeFacts) -> i64 {
        if self.unbound.nominated.as_ref() == Some(&node.name) {
            return i64::MAX;
        }
        let constraints = &self.unbound.constraints;
        let liked = constraints
            .preferred_nodes
            .iter()
            .filter(|t| term_matches(&t.preference, &node.name, &facts.labels));
        let shunned =
            facts.taints.iter().filter(|t| t.effect == "PreferNoSchedule" && !constraints.tolerates(t));
        liked.map(|term| i64::from(term.weight)).sum::<i64>() - 100 * shunned.count() as i64
            + self.neighbours.preference(&facts.labels)
    }
}
