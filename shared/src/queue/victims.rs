//! The fewest and least important pods that must leave some cards.
//!
//! As in the scheduler, all pods of lower priority are taken off, and then put back, the most important first, while the
//! waiting pod still fits.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashSet},
    fmt,
    sync::Arc,
};

use jiff::Timestamp;

use super::groups::group_of;
use crate::{
    api::CardClaim,
    cluster::{Cluster, Holding, NodeState, PodFacts, PodTerm, Protection, Stay},
    ledger::{Portion, Room},
    placement::Reason,
    text::quote,
};

/// A terminating pod that is still there this many seconds after its grace period is taken to be stuck.
const OVERDUE: i64 = 30;
/// A terminating pod that could not have been a victim is waited for only if it ends within this many seconds.
const SOON: i64 = 60;

/// Whether to count on the end of a terminating pod, whose grace period ends in this second.
pub(super) fn leaves_in_time(end: i64, is_outranked: bool, now: Timestamp) -> bool {
    now.as_second() < end + OVERDUE && (is_outranked || end < now.as_second() + SOON)
}

/// Pods by UID.
pub type Victims = BTreeMap<String, Arc<PodFacts>>;

/// Why nobody can be evicted for a pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Obstacle {
    Off,
    Never,
    /// The scheduler is preempting for it.
    Scheduler,
    NotTried,
    /// Only the scheduler knows whether they can be met.
    ResourceClaims,
    SystemClass,
    /// It has lately lost a reservation, and might lose the next.
    Refused,
    NobodyLower,
    Protected(Protection),
    /// A victim's group has a member that cannot be evicted.
    Group(String),
    /// The pod's affinity selects a victim.
    Needed(String),
    /// The pod could not run on the node even then.
    Node(String, Reason),
}

impl Obstacle {
    /// For the pod's own namespace, which has no business with the names of others' objects.
    pub fn for_tenant(&self, namespace: &str) -> String {
        let is_foreign = |name: &str| name.split('/').next() != Some(namespace);
        match self {
            Self::Protected(Protection::Spent(name) | Protection::TwoBudgets { pod: name })
                if is_foreign(name) =>
            {
                "a disruption budget of another namespace does not allow it".into()
            }
            Self::Group(_) => "a victim's group has a member that it does not outrank".into(),
            Self::Node(node, reason) => {
                let mut reason = reason.clone();
                reason.hide_others(namespace);
                Self::Node(node.clone(), reason).to_string()
            }
            _ => self.to_string(),
        }
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Off => f.write_str("preemption is off (queue.preemption)"),
            Self::Never => f.write_str("its preemptionPolicy is Never"),
            Self::Scheduler => f.write_str("the scheduler is preempting for it"),
            Self::NotTried => f.write_str("no scheduler has found it unschedulable"),
            Self::ResourceClaims => f.write_str("it has resource claims, so it might not run even then"),
            Self::SystemClass => f.write_str(
                "outside kube-system, a system PriorityClass evicts nobody unless a quota of the namespace allows it",
            ),
            Self::Refused => f.write_str("it has lately lost a reservation (see its events)"),
            Self::NobodyLower => f.write_str("pods of lower priority do not hold enough"),
            Self::Protected(protection) => protection.fmt(f),
            Self::Group(name) => write!(f, "group {} has a member that it does not outrank", quote(name)),
            Self::Needed(pod) => write!(f, "its affinity needs pod {pod}"),
            Self::Node(node, reason) => write!(f, "node {node} would still refuse it: {reason}"),
        }
    }
}

/// Lower is better, in the scheduler's order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Harm {
    top_priority: Option<i32>,
    /// Each is counted from the lowest that there is, so that a further victim never lowers the sum.
    priorities: u64,
    pods: u64,
    oldest: Option<Reverse<i64>>,
}

impl Harm {
    pub fn new(priority: i32, pods: u32, created_second: i64) -> Self {
        let priorities = u64::from(priority.abs_diff(i32::MIN)) * u64::from(pods);
        Self {
            top_priority: Some(priority),
            priorities,
            pods: pods.into(),
            oldest: Some(Reverse(created_second)),
        }
    }

    pub fn of(victims: &Victims) -> Self {
        victims
            .values()
            .map(|pod| Self::new(pod.priority, 1, pod.created.as_second()))
            .fold(Self::default(), Self::and)
    }

    pub fn and(self, other: Self) -> Self {
        Self {
            top_priority: self.top_priority.max(other.top_priority),
            priorities: self.priorities.saturating_add(other.priorities),
            pods: self.pods + other.pods,
            oldest: self.oldest.max(other.oldest),
        }
    }
}

/// A card, and what is wanted of it.
#[derive(Clone)]
pub(super) struct Seat<'a> {
    pub node: &'a NodeState,
    pub card: usize,
    pub wanted: Vec<Portion>,
}

impl Seat<'_> {
    fn fits_in(&self, room: Room) -> bool {
        self.wanted
            .iter()
            .try_fold(room, |room, portion| room.takes(*portion).then(|| room.beside(*portion)))
            .is_some()
    }
}

/// A pod, or a group: what is evicted as one.
struct Unit<'a> {
    pods: Vec<&'a Arc<PodFacts>>,
    /// By the seat's position.
    portions: Vec<(usize, Portion)>,
}

pub(super) struct Search<'a> {
    pub cluster: &'a Cluster,
    pub now: Timestamp,
    /// The waiting pods, and the one among them whose priority counts.
    pub waiters: &'a [Arc<PodFacts>],
    pub pod: &'a PodFacts,
    /// Pods that are about to be evicted for others.
    pub doomed: &'a Victims,
    /// Set once the pods have claims: their ids, and the UIDs of the only pods that may be victims.
    pub claimed: Option<[HashSet<&'a str>; 2]>,
}

impl<'a> Search<'a> {
    /// Whether its room will come free with no further eviction.
    pub fn is_leaving(&self, holding: &Holding) -> bool {
        match holding.stay {
            Stay::Ended => true,
            Stay::Until(end) => leaves_in_time(end, holding.priority < self.pod.priority, self.now),
            Stay::Evictable if !self.doomed.is_empty() => {
                holding.pod.as_ref().is_some_and(|pod| self.doomed.contains_key(&pod.uid))
            }
            Stay::Evictable | Stay::Fixed => false,
        }
    }

    fn is_candidate(&self, holding: &Holding) -> bool {
        holding.stay == Stay::Evictable && holding.priority < self.pod.priority
    }

    /// The claims that come first on a card.
    fn claims_on(&self, node: &'a NodeState, card: usize) -> impl Iterator<Item = (&'a CardClaim, Portion)> {
        let uuid =
            node.spec().filter(|spec| !spec.claims.is_empty()).map(|spec| spec.cards[card].uuid.as_str());
        let claimant = self.waiters.iter().find(|pod| {
            uuid.is_some_and(|uuid| {
                self.claimed.is_some() && node.claim_of(pod).is_some_and(|own| own.cards.contains_key(uuid))
            })
        });
        let pod = claimant.map_or(self.pod, |pod| &**pod);
        let is_own =
            |claim: &CardClaim| self.claimed.as_ref().is_some_and(|[ids, _]| ids.contains(claim.id.as_str()));
        let claims = uuid.into_iter().flat_map(move |uuid| self.cluster.claims_ahead_on(node, uuid, pod));
        claims
            .filter(move |claim| !is_own(claim))
            .filter_map(move |claim| Some((claim, claim.portion(uuid?)?)))
    }

    /// The harm of making room on one card, by priorities alone. It allocates nothing, as it is asked of every card.
    pub fn estimate(&self, node: &'a NodeState, card: usize, wanted: Portion) -> Option<Harm> {
        let mut room = node.holdings.empty_rooms[card];
        if !node.claims().is_empty() {
            room = self.claims_on(node, card).fold(room, |room, (_, portion)| room.beside(portion));
        }
        let present = node.holdings.on(card).iter().filter(|holding| !self.is_leaving(holding));
        let staying = present.clone().filter(|holding| !self.is_candidate(holding));
        room = staying.fold(room, |room, holding| room.beside(holding.portion));
        let mut harm = room.takes(wanted).then(Harm::default)?;
        for holding in present.filter(|holding| self.is_candidate(holding)) {
            match room.beside(holding.portion) {
                less if less.takes(wanted) => room = less,
                _ => harm = harm.and(Harm::new(holding.priority, holding.members, holding.created_second)),
            }
        }
        Some(harm)
    }

    /// Victims of which none could be spared, within the budgets.
    pub fn victims(&self, seats: &[Seat<'a>]) -> Result<Victims, Obstacle> {
        let (mut rooms, mut units) = (Vec::new(), BTreeMap::<&str, Unit<'_>>::new());
        let mut obstacle = Obstacle::NobodyLower;
        for (at, &Seat { node, card, .. }) in seats.iter().enumerate() {
            let claims: Vec<_> = self.claims_on(node, card).collect();
            let mut room =
                claims.iter().fold(node.holdings.empty_rooms[card], |room, (_, it)| room.beside(*it));
            let is_taken =
                |pod: &Arc<PodFacts>| claims.iter().any(|(claim, _)| claim.victims.contains(&pod.uid));
            for holding in node.holdings.on(card).iter().filter(|holding| !self.is_leaving(holding)) {
                let pod = holding.pod.as_ref().filter(|_| self.is_candidate(holding));
                match pod.map(|pod| (pod, self.evicted_with(pod))) {
                    Some((pod, _)) if is_taken(pod) => {}
                    Some((_, Ok(pods))) => {
                        let unit = units.entry(&pods[0].uid).or_insert(Unit { pods, portions: Vec::new() });
                        unit.portions.push((at, holding.portion));
                    }
                    Some((_, Err(why))) => (room, obstacle) = (room.beside(holding.portion), why),
                    None => room = room.beside(holding.portion),
                }
            }
            rooms.push(room);
        }
        if !seats.iter().zip(&rooms).all(|(seat, room)| seat.fits_in(*room)) {
            return Err(obstacle);
        }

        let mut units: Vec<_> = units.into_values().collect();
        units.sort_by_cached_key(|unit| {
            let (priority, created) =
                (unit.pods.iter().map(|pod| pod.priority), unit.pods.iter().map(|pod| pod.created));
            (Reverse((priority.max(), unit.pods.len())), created.min())
        });
        let victims = spare(seats, rooms.clone(), &units);
        if self.protection(victims.values()).is_none() {
            return Ok(victims);
        }
        // Pods with budgets are put back first, and the small ones before the large, so that the fewest of them go.
        units.sort_by_cached_key(|unit| {
            let has_budget = unit.pods.iter().any(|pod| self.cluster.budgets().cover(pod));
            (!has_budget, has_budget.then(|| unit.portions.iter().map(|(_, it)| it.size.get()).sum::<u64>()))
        });
        let victims = spare(seats, rooms, &units);
        self.protection(victims.values())
            .map_or(Ok(victims), |protection| Err(Obstacle::Protected(protection)))
    }

    /// The pod with the rest of its group, which is never empty.
    fn evicted_with(&self, pod: &'a Arc<PodFacts>) -> Result<Vec<&'a Arc<PodFacts>>, Obstacle> {
        let members =
            self.cluster.pods().running_members(pod).filter(|it| !self.doomed.contains_key(&it.uid));
        let mut pods: Vec<_> = members.collect();
        if pods.is_empty() {
            pods.push(pod);
        }
        // The members that are on their way would start without the rest.
        let is_coming = |other: &Arc<PodFacts>| {
            (&other.namespace, group_of(other)) == (&pod.namespace, group_of(pod))
                && other.id().is_some_and(|id| !self.cluster.holders(id).is_empty())
        };
        if pods.len() < self.cluster.pods().group_size(pod) && self.cluster.pods().unbound().any(is_coming) {
            return Err(Obstacle::NobodyLower);
        }
        if self
            .claimed
            .as_ref()
            .is_some_and(|[_, only]| !pods.iter().all(|pod| only.contains(pod.uid.as_str())))
        {
            return Err(Obstacle::NobodyLower);
        }
        if pods.iter().any(|member| member.priority >= self.pod.priority || member.is_daemon) {
            return Err(Obstacle::Group(group_of(pod).map(|group| group.name.clone()).unwrap_or_default()));
        }
        let mut terms =
            self.waiters.iter().filter_map(|it| it.unbound()).flat_map(|it| &it.constraints.affinity);
        let selected = |term: &PodTerm| pods.iter().find(|pod| term.selects(pod, self.cluster));
        if let Some(needed) = terms.find_map(selected) {
            return Err(Obstacle::Needed(format!("{}/{}", needed.namespace, needed.name)));
        }
        self.protection(pods.iter().copied())
            .map_or(Ok(pods), |protection| Err(Obstacle::Protected(protection)))
    }

    fn protection<'p>(&'p self, pods: impl Iterator<Item = &'p Arc<PodFacts>>) -> Option<Protection> {
        self.cluster.budgets().protection(pods.map(|pod| &**pod), self.doomed.values().map(|pod| &**pod))
    }
}

/// Puts back, in order, each unit that leaves the room that is wanted, and returns the others.
fn spare(seats: &[Seat<'_>], mut rooms: Vec<Room>, units: &[Unit<'_>]) -> Victims {
    let mut victims = Victims::new();
    for unit in units {
        let before: Vec<_> = unit.portions.iter().map(|(at, _)| (*at, rooms[*at])).collect();
        unit.portions.iter().for_each(|(at, portion)| rooms[*at] = rooms[*at].beside(*portion));
        if !before.iter().all(|(at, _)| seats[*at].fits_in(rooms[*at])) {
            before.into_iter().for_each(|(at, room)| rooms[at] = room);
            victims.extend(unit.pods.iter().map(|pod| (pod.uid.clone(), Arc::clone(pod))));
        }
    }
    victims
}
