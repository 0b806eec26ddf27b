//! Choosing a node and cards for a pod: a pure function of the index.
//!
//! A pod's affinity cannot change after admission, so the picker applies the scheduler's main rules in order to be
//! right the first time. It need not know them all: where the scheduler refuses its choice, the reconciler moves
//! the reservation.

mod borrowers;
mod cost;
mod fragmentation;
mod grades;
mod members;
mod neighbours;
mod policy;
mod prepare;
mod refusal;
mod search;
mod siblings;
mod summary;

use std::{borrow::Cow, cell::OnceCell};

use itertools::Itertools;
use jiff::Timestamp;

pub use self::{
    grades::Grades,
    policy::host_for,
    refusal::{Reason, Refusal},
    summary::{ClosedNodes, Refused, Summary},
};
use self::{members::Members, neighbours::Neighbours};
use crate::{
    Mib,
    api::{AgentState, Card, GpuNodeSpec, Policy, Request, Shares},
    cluster::{Cluster, ModelQuotas, NodeFacts, NodeState, PodFacts, Reach, Unbound, term_matches},
    ledger::{Placement, Room, choose_cards, fitting},
};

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
    /// The most that its cards may be charged.
    most: Option<Mib>,
    // These two cost a look at many pods, and most questions need neither.
    members: OnceCell<Option<Members<'a>>>,
    quotas: OnceCell<ModelQuotas>,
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
            most: None,
            members: OnceCell::new(),
            quotas: OnceCell::new(),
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
        let (node, cards) =
            self.best_within_quota(policy, scatter).or_else(|| search::best_place(self, policy, scatter))?;
        Some(Placement { node: node.name.clone(), cards: node.spec()?.shares(&cards, self.request.amount) })
    }

    /// For a pod that has yet to be created, and whose charge depends on its cards: the best place that a quota would not refuse.
    fn best_within_quota(&self, policy: Policy, scatter: Option<u64>) -> Option<(&'a NodeState, Vec<usize>)> {
        let Self { cluster, pod, .. } = *self;
        if self.request.has_fixed_charge() || cluster.pods().charge(pod.id()?).is_some() {
            return None;
        }
        let quotas = cluster.quotas().of(&pod.namespace).filter(|(_, quota)| !quota.is_scoped);
        let left =
            quotas.filter_map(|(_, quota)| quota.gpu_mem_left()).min()? - cluster.growth(&pod.namespace);
        let within =
            Self { most: Some(left), avoid: self.avoid.clone(), ..Self::new(cluster, pod, self.now)? };
        search::best_place(&within, policy, scatter)
    }

    fn members(&self) -> Option<&Members<'a>> {
        self.members.get_or_init(|| Members::of(self.cluster, self.pod)).as_ref()
    }

    fn quotas(&self) -> &ModelQuotas {
        self.quotas.get_or_init(|| self.cluster.model_quotas_for(self.pod))
    }

    fn has_bars(&self) -> bool {
        self.members().is_some() || self.most.is_some() || !self.quotas().is_empty()
    }

    /// Why its group or its namespace keeps the pod off the card at this position, whatever room that has.
    pub fn bar(&self, node: &str, at: usize, card: &Card) -> Option<Reason> {
        let need = self.request.charge_on(card.capacity_mib);
        self.members().and_then(|members| members.bar(node, at, card)).or_else(|| {
            let left = self
                .quotas()
                .left(&card.model)
                .into_iter()
                .chain(self.most)
                .min()
                .filter(|left| *left < need)?;
            Some(Reason::ModelQuota { model: card.model.clone(), left })
        })
    }

    /// Whether the pod could have the card at this position, if it had room.
    pub(crate) fn accepts(&self, node: &NodeState, at: usize) -> bool {
        let accepts =
            |card: &Card| self.request.selector.accepts(card) && self.bar(&node.name, at, card).is_none();
        node.spec().is_some_and(|spec| accepts(&spec.cards[at]))
    }

    /// Whether none of the cards at these positions is [barred](Self::bar).
    pub(crate) fn may_have(
        &self,
        node: &NodeState,
        mut cards: impl Iterator<Item = usize>,
    ) -> Result<(), Reason> {
        cards.find_map(|at| self.bar(&node.name, at, &node.spec()?.cards[at])).map_or(Ok(()), Err)
    }

    /// Closes the rooms of the cards that are [barred](Self::bar).
    fn without_barred<'r>(&self, node: &str, cards: &[Card], mut rooms: Cow<'r, [Room]>) -> Cow<'r, [Room]> {
        for (at, card) in cards.iter().enumerate().filter(|_| self.has_bars()) {
            if self.bar(node, at, card).is_some() {
                rooms.to_mut()[at] = rooms[at].closed();
            }
        }
        rooms
    }

    /// What the pod can have of each of a node's cards.
    pub fn rooms<'n>(&self, node: &'n NodeState) -> Cow<'n, [Room]> {
        let cards = node.spec().map_or(&[][..], |spec| &spec.cards);
        self.without_barred(&node.name, cards, self.cluster.rooms_for(node, self.pod))
    }

    /// The fullest cards that will do among the `allowed` ones of these nodes, whatever the pod prefers. It takes no loan back.
    pub(crate) fn best_fit<'n>(
        &self,
        nodes: impl Iterator<Item = &'n NodeState>,
        allowed: impl Fn(&NodeState, usize) -> bool,
    ) -> Option<(&'n NodeState, Vec<usize>)> {
        let places = nodes.filter_map(|node| {
            let mut rooms = self.rooms(node).into_owned();
            let spec = node.spec()?;
            for (at, (room, card)) in rooms.iter_mut().zip(&spec.cards).enumerate() {
                room.free = room.free - spec.borrowed(card);
                if !allowed(node, at) {
                    *room = room.closed();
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

    fn are_enough(&self, spec: &GpuNodeSpec, rooms: &[Room]) -> bool {
        fitting(&spec.cards, rooms, self.request).count() >= usize::from(self.request.cards)
    }

    /// Whether the node admits the pod and has unbooked cards for it, whatever is claimed.
    fn has_cards<'n>(&self, node: &'n NodeState) -> Result<&'n GpuNodeSpec, Reason> {
        let (_, spec) = self.admits(node)?;
        let rooms = self.without_barred(&node.name, &spec.cards, Cow::Borrowed(&node.rooms));
        if !self.are_enough(spec, &rooms) {
            let shortfall = spec.shortfall(&rooms, self.request);
            // A bar is the cause if the node would not do even when empty.
            let suitable = fitting(&spec.cards, &node.holdings.empty_rooms, self.request);
            let (open, bars): (Vec<_>, Vec<_>) = suitable
                .map(|at| self.bar(&node.name, at, &spec.cards[at]).map_or(Ok(()), Err))
                .partition_result();
            let bar = bars
                .into_iter()
                .next()
                .filter(|_| open.len() < self.request.cards.into() && shortfall.is_for_now());
            return Err(bar.unwrap_or(Reason::Cards(shortfall)));
        }
        Ok(spec)
    }

    /// Whether the pod could be reserved on this node now.
    pub fn check(&self, node: &NodeState) -> Result<(), Reason> {
        let spec = self.has_cards(node)?;
        if let Some(claim) =
            self.cluster.claims_against(node, self.pod).min_by_key(|claim| claim.empties().is_none())
            && !self.are_enough(spec, &self.rooms(node))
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
                && node.spec().is_some_and(|s| s.confirms(&self.rooms(node), cards, self.request))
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
        if facts.is_paused() {
            return Err(Reason::Paused);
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
