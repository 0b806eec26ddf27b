//! Keeping the placeholders equal to the nodes that the waiting pods need, and telling those pods.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use jiff::{SignedDuration, Timestamp};

use super::{
    Action,
    fallback::{Fallback, OVERDUE, pool_of},
};
use crate::{
    Pool, Settings,
    api::{AgentState, Condition, ConditionReason},
    cluster::{Cluster, NodeState, PodFacts, Stay},
    ledger::{Room, choose_cards},
    names::{PLACEHOLDERS, label},
    placement::{Picker, Reason, Refusal},
    pools::{Packing, pack},
    queue::{Waiters, forming_group},
    text::{digest, shorten},
};

/// The same pods are packed again after this long, for a change in their volumes or in a group's room.
const REPACK: SignedDuration = SignedDuration::from_secs(10);
/// A new pod waits this long for room that is about to come free, as in a rollout, before a node is bought for it.
const PATIENCE: SignedDuration = SignedDuration::from_secs(30);
/// Placeholders that are still missing after this long are being refused.
const CREATING: SignedDuration = SignedDuration::from_secs(60);

#[derive(Clone, Debug, Default)]
pub(super) struct ScaleUp {
    /// A digest of the pods that were packed, and when.
    packed: (u64, Timestamp),
    packing: Packing,
    fallback: Fallback,
    /// Since when there have been fewer placeholders than are wanted.
    lacking_since: Option<Timestamp>,
}

pub(super) struct Placeholders {
    pub actions: Vec<Action>,
    pub has_spare: bool,
}

type Wait = (Arc<PodFacts>, Condition);

impl ScaleUp {
    /// It adds the pools' news to what the pods are told.
    pub fn plan(
        &mut self,
        cluster: &Cluster,
        settings: &Settings,
        waits: &mut [Wait],
        now: Timestamp,
    ) -> Placeholders {
        if settings.growing_pools().next().is_some() {
            let waiting = needing_nodes(cluster, waits, now);
            let ids = digest(waiting.iter().flat_map(|waiters| &waiters.pods).filter_map(|pod| pod.id()));
            let has_moved = self.fallback.heed(cluster, settings, &self.packing, now);
            if has_moved
                || self.packed.0 != ids
                || (!waiting.is_empty() && now.duration_since(self.packed.1) >= REPACK)
            {
                (self.packed, self.packing) =
                    ((ids, now), pack(cluster, &waiting, settings, &self.fallback.shunned, now));
            }
            let is_lacking = self.packing.placeholders.len() > cluster.pods().placeholders().len();
            self.lacking_since = is_lacking.then(|| self.lacking_since.unwrap_or(now));
            self.tell_of_pools(cluster, settings, waits, now);
        }
        self.placeholders(cluster)
    }

    /// Spare ones go first. Beside their successors they would buy a node too many, and so they would once a pod is bound
    /// to their node, which then repels them.
    fn placeholders(&self, cluster: &Cluster) -> Placeholders {
        let (present, wanted) = (cluster.pods().placeholders(), &self.packing.placeholders);
        let names: BTreeSet<_> = wanted.iter().map(|it| &it.name).collect();
        let (kept, spare): (Vec<_>, Vec<_>) = present
            .values()
            .cloned()
            .partition(|pod| names.contains(&pod.name) && !self.fallback.spent.contains(&pod.uid));
        if !spare.is_empty() {
            return Placeholders {
                actions: spare.into_iter().map(Action::DeletePlaceholder).collect(),
                has_spare: true,
            };
        }
        let missing = wanted
            .iter()
            .filter(|it| !present.contains_key(&it.name))
            .cloned()
            .map(Action::CreatePlaceholder);
        let unmarked = kept.into_iter().filter(|pod| !pod.is_unschedulable).map(Action::MarkPlaceholder);
        Placeholders { actions: missing.chain(unmarked).collect(), has_spare: false }
    }

    fn tell_of_pools(&self, cluster: &Cluster, settings: &Settings, waits: &mut [Wait], now: Timestamp) {
        let mut told = HashMap::new();
        let are_refused = self.lacking_since.is_some_and(|at| now.duration_since(at) > CREATING);
        for (pod, why) in waits {
            let Some(outcome) = pod.id().and_then(|id| self.packing.pools.get(id)) else {
                continue;
            };
            let pool =
                outcome.as_ref().ok().and_then(|name| settings.pools.iter().find(|pool| pool.name == *name));
            let refusal = pool.zip(self.fallback.refusals.get(&pod.uid)).map(|(pool, words)| {
                format!(
                    "the autoscaler adds no node to pool {}, and no other pool is left: {}",
                    pool.name,
                    words.replace("; ", ", ")
                )
            });
            let news = match (pool, outcome) {
                _ if let Some(refusal) = &refusal => refusal,
                (Some(_), _) if are_refused => {
                    "a pool cannot be asked for a node, as placeholders are being refused: see the webhook's log"
                }
                (Some(pool), _) => {
                    why.reason = ConditionReason::NodeRequested;
                    let key = (pod.unbound().map(|unbound| unbound.shape), &pool.name);
                    told.entry(key).or_insert_with(|| progress(cluster, pool, pod, now)).as_str()
                }
                (None, Ok(text) | Err(text)) => text,
            };
            let own = shorten(&why.message.replace(Refusal::NO_NODES, ""), 600);
            *why = Condition { message: format!("{own}; {news}"), ..why.clone() };
        }
    }
}

/// The pods that are left waiting, but for those that preempt and for groups that lack members.
fn needing_nodes(cluster: &Cluster, waits: &[Wait], now: Timestamp) -> Vec<Waiters> {
    let (mut groups, mut has_room_soon, mut waiting) = (HashSet::new(), HashMap::new(), Vec::new());
    let needs_none = [ConditionReason::Preempting, ConditionReason::GroupIncomplete];
    for (pod, _) in waits.iter().filter(|(_, why)| !needs_none.contains(&why.reason)) {
        let shape = pod.unbound().map(|unbound| unbound.shape);
        match forming_group(cluster, pod) {
            Some(group) => waiting.extend(groups.insert(group).then(|| Waiters::of(cluster, pod))),
            None if now.duration_since(pod.created) < PATIENCE
                && *has_room_soon.entry(shape).or_insert_with(|| will_have_room(cluster, pod, now)) => {}
            None => waiting.push(Waiters::one(pod)),
        }
    }
    waiting
}

fn ask_times(cluster: &Cluster, pool: &Pool) -> impl Iterator<Item = Timestamp> {
    let of_pool = |it: &&Arc<PodFacts>| pool_of(it) == Some(&pool.name);
    cluster.pods().placeholders().values().filter(of_pool).map(|it| it.created)
}

/// Whether it has been asked for a node that may still come.
pub(super) fn is_growing(cluster: &Cluster, pool: &Pool, now: Timestamp) -> bool {
    ask_times(cluster, pool).any(|at| now.duration_since(at) <= OVERDUE)
}

/// How far the pool has got with a node for the pod.
fn progress(cluster: &Cluster, pool: &Pool, pod: &PodFacts, now: Timestamp) -> String {
    let picker = Picker::new(cluster, pod, now);
    let is_leaving = |node: &NodeState| node.facts.as_ref().is_some_and(|facts| facts.cordoned);
    let empty = cluster.nodes().filter(|node| pool.has(node) && node.is_vacant() && !is_leaving(node));
    let refusals = empty.filter_map(|node| Some((node, picker.as_ref()?.check(node).err()?)));
    let shows_cards = |node: &NodeState| {
        node.facts.as_ref().is_some_and(|facts| facts.labels.contains_key(label::SHOWS_CARDS))
    };
    let asked_at = ask_times(cluster, pool).min();
    let name = &pool.name;
    match refusals.min_by_key(|(node, _)| shows_cards(node)) {
        Some((node, reason)) if !shows_cards(node) || is_passing(&reason) => {
            format!("node {} of pool {name} is on its way ({reason})", node.name)
        }
        Some((node, reason)) => {
            format!(
                "the autoscaler may add no node to pool {name} while {} is empty, which does not suit it ({reason})",
                node.name
            )
        }
        None if asked_at.is_some_and(|at| now.duration_since(at.max(pod.created)) > OVERDUE) => format!(
            "pool {name} has been asked for a node for over 15 minutes: see the autoscaler's events in namespace {PLACEHOLDERS}"
        ),
        None => format!("pool {name} has been asked for a node"),
    }
}

/// Whether it is what a node says while its agent starts or is replaced.
fn is_passing(reason: &Reason) -> bool {
    matches!(
        reason,
        Reason::NoAgent
            | Reason::Paused
            | Reason::Resting
            | Reason::Agent(AgentState::Starting | AgentState::Stopped)
    )
}

/// Whether some node in use would take the pod once its ending pods have gone, its agent is back, and it is not being emptied.
fn will_have_room(cluster: &Cluster, pod: &PodFacts, now: Timestamp) -> bool {
    let (Some(picker), Some(sharing)) = (Picker::new(cluster, pod, now), &pod.sharing) else { return false };
    cluster.nodes().filter(|node| !node.is_vacant()).any(|node| {
        let room = |(at, empty): (usize, &Room)| {
            let staying =
                node.holdings.on(at).iter().filter(|it| matches!(it.stay, Stay::Evictable | Stay::Fixed));
            staying.fold(*empty, |room, it| room.beside(it.portion))
        };
        let rooms: Vec<_> = node.holdings.empty_rooms.iter().enumerate().map(room).collect();
        node.spec().is_some_and(|spec| choose_cards(&spec.cards, &rooms, &sharing.request, |_| 0).is_some())
            && picker.check(node).is_err_and(|reason| is_passing(&reason) || reason.is_full())
    })
}
