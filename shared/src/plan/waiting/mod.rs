//! Serving the unbound pods, by priority and then age.

mod draining;
mod groups;
mod making_room;
mod preempting;

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use jiff::Timestamp;

use self::making_room::{History, Searches};
pub use self::preempting::preemption_stands;
use super::{Action, claims::ClaimPlan};
use crate::{
    Settings,
    api::{Condition, ConditionReason, Policy},
    cluster::{Cluster, Edit, PodFacts},
    placement::{ClosedNodes, Picker, Refused},
    queue::{Victims, Waiters, forming_group, half_evicted_groups},
    steering::Mover,
    text::shorten,
};

/// What a leader remembers of making room.
#[derive(Clone, Debug, Default)]
pub(super) struct Queue {
    /// By the id of a pod, or of its group's first member.
    history: HashMap<String, History>,
    searches: Searches,
}

#[derive(Default)]
pub(super) struct Served {
    pub actions: Vec<Action>,
    pub claims: ClaimPlan,
    /// The pods for which there is no place, with what they are to be told, in the queue's order.
    pub waits: Vec<(Arc<PodFacts>, Condition)>,
    /// The ids of the members of groups that have too few reservations written.
    pub short_groups: HashSet<String>,
    /// The nodes on which a claim keeps a pod waiting.
    pub blocking: BTreeSet<String>,
}

/// One round through the queue.
struct Round<'a> {
    queue: &'a mut Queue,
    cluster: &'a mut Cluster,
    settings: &'a Settings,
    mover: &'a Mover,
    now: Timestamp,
    served: Served,
    /// The answers for shapes that did not fit. Room only shrinks during a round.
    refused_shapes: HashMap<u64, Condition>,
    closed_nodes: ClosedNodes,
    /// The victims of the pods that have had their turn.
    doomed: Victims,
    /// The namespaces in which a pod has found that no more cards may drain, so that none behind it goes first.
    at_limit: HashSet<String>,
    /// Among the pods on GPU nodes. It is worked out when it is first needed.
    lowest_priority: Option<Option<i32>>,
}

impl AsMut<Cluster> for Round<'_> {
    fn as_mut(&mut self) -> &mut Cluster {
        self.cluster
    }
}

impl Queue {
    /// It passes over the pods whose ids are `in_doubt`, and those that no scheduler is at work on.
    pub fn serve(
        &mut self,
        cluster: &mut Cluster,
        settings: &Settings,
        mover: &Mover,
        in_doubt: &HashSet<String>,
        now: Timestamp,
    ) -> Served {
        self.history.retain(|id, _| cluster.pods().is_unbound(id));
        self.searches.begin_round();
        let is_served = |pod: &&Arc<PodFacts>| {
            pod.unbound().is_some_and(|it| it.is_schedulable())
                && pod.id().is_some_and(|id| !in_doubt.contains(id))
        };
        let pods: Vec<_> = cluster.pods().unbound().filter(is_served).cloned().collect();
        let (served, refused_shapes, closed_nodes, doomed, at_limit, lowest_priority) = Default::default();
        let mut round = Round {
            queue: self,
            cluster,
            settings,
            mover,
            now,
            served,
            refused_shapes,
            closed_nodes,
            doomed,
            at_limit,
            lowest_priority,
        };
        round.serve(&pods);
        round.served
    }
}

impl Round<'_> {
    fn serve(&mut self, pods: &[Arc<PodFacts>]) {
        let mut groups: HashMap<_, Vec<_>> = HashMap::new();
        for pod in pods {
            if let Some(key) = forming_group(self.cluster, pod) {
                groups.entry(key).or_default().push(pod.clone());
            }
        }
        let mut kept = Vec::new();
        for (pod, id) in pods.iter().filter_map(|pod| Some((pod, pod.id()?))) {
            if let Some(key) = forming_group(self.cluster, pod) {
                // A group takes its turn with its first member.
                groups.remove(&key).inspect(|members| self.serve_group(members));
            } else if !self.cluster.holders(id).is_empty() {
                kept.extend(self.keep_turn(pod, id));
            } else {
                match self.reserve(pod, None) {
                    Ok((node, edit)) => self.served.actions.push(Action::Edit { node, edit }),
                    Err(why) => {
                        let why = self.make_room(&Waiters::one(pod), why);
                        self.served.waits.push((pod.clone(), why));
                    }
                }
            }
        }
        kept.iter().for_each(|(node, edit)| self.cluster.let_go(node, [edit]));
    }

    /// A pod that is being moved, or tried again on a node that has refused it, keeps its turn: the place that it will
    /// get next is held for the rest of this round, and the new try is given up for it.
    fn keep_turn(&mut self, pod: &Arc<PodFacts>, id: &str) -> Option<(String, Edit)> {
        self.mover.setbacks(pod).next()?;
        let refusing =
            self.mover.setbacks(pod).filter(|(_, setback)| setback.refusals > 0).map(|(node, _)| node);
        let is_withdrawn = |node: &&String| {
            let mut there = self.cluster.node(node).into_iter().flat_map(|node| node.written());
            there.any(|held| held.id == id && held.is_withdrawn())
        };
        let holders = self.cluster.holders(id);
        let tried: Vec<_> = holders.iter().filter(|node| !is_withdrawn(node)).cloned().collect();
        if !tried.iter().all(|node| refusing.clone().any(|it| it == node)) {
            return None;
        }
        let avoid = refusing.chain(holders).map(String::as_str);
        let placement =
            Picker::new(self.cluster, pod, self.now)?.avoiding(avoid).pick(self.settings.policy, None)?;
        let withdraw = |node| Action::Edit { node, edit: Edit::Withdraw { id: id.to_owned() } };
        self.served.actions.extend(tried.into_iter().map(withdraw));
        let edit = self.cluster.hold(pod, &placement, self.now);
        Some((placement.node, edit))
    }

    /// Holds the best place for a pod, or says why there is none. `policy` overrides the pod's and the cluster's.
    fn reserve(&mut self, pod: &Arc<PodFacts>, policy: Option<Policy>) -> Result<(String, Edit), Condition> {
        // Its reservation would end the claim, which is all that remembers the victims.
        let claim = self.cluster.claim_of(pod);
        if claim.is_some_and(|(_, claim)| !half_evicted_groups(self.cluster, claim, pod.priority).is_empty())
        {
            let message = "waits until the rest of a group has been evicted";
            return Err(Condition::new(ConditionReason::Preempting, message));
        }
        let setbacks = self.mover.setbacks(pod);
        let mut avoid: Vec<_> =
            setbacks.filter(|(_, setback)| setback.refusals > 0 || setback.until > self.now).collect();
        avoid.sort_by_key(|(_, setback)| Reverse(setback.until));
        let is_grouped = pod.sharing.as_ref().is_some_and(|sharing| sharing.request.group.is_some());
        // A group that is rolled back gives room back, so its answers do not carry over.
        let shape = pod.unbound().map(|unbound| unbound.shape).filter(|_| avoid.is_empty() && !is_grouped);
        let fits_by_claim =
            |(node, _)| Picker::new(self.cluster, pod, self.now).is_some_and(|it| it.check(node).is_ok());
        if let Some(why) = shape.and_then(|shape| self.refused_shapes.get(&shape))
            && !claim.is_some_and(fits_by_claim)
        {
            return Err(why.clone());
        }

        // Nodes that have refused the pod come back one by one, the longest ago first, so that each gets its turn.
        let policy = policy
            .or(pod.sharing.as_ref().and_then(|sharing| sharing.request.policy))
            .unwrap_or(self.settings.policy);
        let Refused { summary, claimed } = loop {
            let picker = Picker::new(self.cluster, pod, self.now)
                .ok_or_else(|| Condition::new(ConditionReason::NoSuitableNode, ""))?
                .avoiding(avoid.iter().map(|(node, _)| node.as_str()));
            if let Some(refused) = self.closed_nodes.known(&picker) {
                break refused;
            }
            if let Some(placement) = picker.pick_by(policy, None) {
                let edit = self.cluster.hold(pod, &placement, self.now);
                return Ok((placement.node, edit));
            }
            if avoid.last().is_none_or(|(_, setback)| setback.until > self.now) {
                break self.closed_nodes.learn(&picker);
            }
            avoid.pop();
        };
        self.served.blocking.extend(claimed);
        let why = Condition { reason: summary.code(), message: shorten(&summary.to_string(), 900) };
        self.refused_shapes.extend(shape.map(|shape| (shape, why.clone())));
        Err(why)
    }
}
