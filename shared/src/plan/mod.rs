//! The reconciler's decisions.
//!
//! Each pass compares the ledgers, node labels, capacity and pod annotations with the pods, and returns the
//! actions that would remove the difference. It is level-triggered: an action that is lost, fails, or races with a
//! second leader is simply planned again. The planner's own memory only paces it, and can be lost at any time.

mod action;
mod claims;
mod emptying;
mod eviction;
mod explain;
mod groups;
mod moving;
mod node_labels;
mod protecting;
mod repair_ledger;
mod scale_up;
mod waiting;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use jiff::Timestamp;

pub use self::{
    action::{Action, Notice, PodPatch, Preempt, Verification},
    claims::preemption_stands,
    eviction::eviction_stands,
    scale_up::NODE_REQUESTED,
};
use self::{
    claims::{ClaimHistory, ClaimMemory, Claiming},
    emptying::EmptyingMemory,
    scale_up::ScaleUpMemory,
};
use crate::{
    Settings,
    cluster::{Cluster, Condition, PodFacts, Presence},
    outage::Outage,
    queue::LeftWaiting,
};

#[derive(Clone, Debug, Default)]
pub struct Planner {
    /// Nodes to look at again even if they do not change. `None` until the first pass, which looks at all.
    unsettled: Option<BTreeSet<String>>,
    /// By reservation id, while the pod is unbound.
    history: HashMap<String, History>,
    /// By node and id: since when an unstarted reservation's pod has been gone, or kept away by the labels.
    closed_since: HashMap<(String, String), Timestamp>,
    /// By node and UUID: since when a card has been seen to have failed.
    failed_since: HashMap<(String, String), Timestamp>,
    /// By node: when it was last seen open while the scheduler could put an outranked, protected pod there.
    last_open: HashMap<String, Timestamp>,
    claims: ClaimMemory,
    scale_up: ScaleUpMemory,
    emptying: EmptyingMemory,
    /// Until then no node gets a capacity that it lacks. Set in the first pass.
    publishes_at: Option<Timestamp>,
    /// No pod is invited while this may hide the invitation. The agent waits too, but only briefly, and the pods then queue
    /// in the kubelet, where one fault fails them all.
    pub outage: Outage,
}

#[derive(Clone, Debug, Default)]
struct History {
    /// Since when the reservation that its ticket names has been missing from the cache.
    missing_since: Option<Timestamp>,
    /// By node, the reservations that it has lost.
    setbacks: BTreeMap<String, Setback>,
    /// When the scheduler was last seen waiting for its volume to be made.
    provisioning_at: Option<Timestamp>,
    /// The node whose labels let the pod in, and since when this leader has seen them do so.
    let_in: Option<(String, Timestamp)>,
    explained_at: Option<Timestamp>,
    claims: ClaimHistory,
}

#[derive(Clone, Copy, Debug, Default)]
struct Setback {
    /// The node is left out until then.
    until: Timestamp,
    /// How often the scheduler has refused it. Such a node is tried again only where no other will do.
    refusals: u32,
}

/// The state of one pass.
struct Pass<'a> {
    planner: &'a mut Planner,
    cluster: &'a mut Cluster,
    settings: &'a Settings,
    now: Timestamp,
    actions: Vec<Action>,
    /// By node, the unbound pods whose reserved term must not match there.
    revoked: BTreeMap<String, Vec<String>>,
    /// Pods that are reserved and not yet to be invited.
    held_back: HashSet<String>,
    /// The answers for shapes that did not fit. Room only shrinks during a pass.
    refused_shapes: HashMap<u64, Condition>,
    left_waiting: LeftWaiting,
    /// What those pods are to be told, in the queue's order.
    waits: Vec<(Arc<PodFacts>, Condition)>,
    claiming: Claiming,
    /// One-card nodes that are closed so that no waiting pod is overtaken there, and no protected pod is preempted.
    kept_closed: BTreeSet<String>,
    explanations: usize,
}

impl AsMut<Cluster> for Pass<'_> {
    fn as_mut(&mut self) -> &mut Cluster {
        self.cluster
    }
}

impl Planner {
    /// The scheduler can bind nothing while the API server is away, so that time must not count as a refusal.
    pub fn note_outage(&mut self) {
        self.history.values_mut().for_each(|history| history.let_in = None);
    }

    /// Reservations among the actions are held in the index until they are written or let go.
    pub fn pass(&mut self, cluster: &mut Cluster, settings: &Settings, now: Timestamp) -> Vec<Action> {
        let is_unbound =
            |id: &str| matches!(cluster.pods().presence(id), Presence::Present(pod) if pod.node.is_none());
        self.history.retain(|id, _| is_unbound(id));
        self.closed_since.retain(|(node, id), _| cluster.holders(id).contains(node));
        self.failed_since.retain(|(node, uuid), _| {
            cluster.node(node).and_then(|node| node.spec()?.card(uuid)?.failure()).is_some()
        });
        self.publishes_at.get_or_insert_with(|| node_labels::first_publication(cluster, now));
        let all = || cluster.nodes().map(|node| node.name.clone()).collect();
        let mut nodes = self.unsettled.take().unwrap_or_else(all);

        let mut pass = Pass {
            planner: self,
            cluster,
            settings,
            now,
            actions: Vec::new(),
            revoked: BTreeMap::new(),
            held_back: HashSet::new(),
            refused_shapes: HashMap::new(),
            left_waiting: LeftWaiting::default(),
            waits: Vec::new(),
            claiming: Claiming::default(),
            kept_closed: BTreeSet::new(),
            explanations: 0,
        };
        pass.serve_queue();
        pass.scale_up();
        std::mem::take(&mut pass.waits).into_iter().for_each(|(pod, why)| pass.explain_wait(&pod, why));
        pass.empty_cards();
        pass.drop_spare_claims();
        pass.kept_closed = pass.left_waiting.nodes_to_close(pass.cluster, now);
        if settings.preemption && !settings.strict {
            pass.protect_pods();
        }
        pass.repair_finished_pods();

        nodes.extend(pass.cluster.take_touched());
        nodes.extend(pass.revoked.keys().chain(&pass.kept_closed).cloned());
        nodes.retain(|node| {
            let planned = pass.actions.len();
            let waits_on_time =
                pass.repair_ledger(node) | pass.empty_failed_cards(node) | pass.repair_node(node);
            waits_on_time || pass.actions.len() > planned
        });
        let actions = pass.actions;
        self.unsettled = Some(nodes);
        actions
    }
}
