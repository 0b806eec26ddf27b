//! The reconciler's decisions.
//!
//! Each pass compares the ledgers, node labels, capacity and pod annotations with the pods, and returns the
//! actions that would mend the difference. It is level-triggered: an action that is lost, fails, or races with a
//! second leader is simply planned again. The planner's own memory only paces it, and can be lost at any time.

mod action;
mod explain;
mod groups;
mod moving;
mod node_books;
mod node_labels;
mod waiting;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use jiff::Timestamp;

pub use self::action::{Action, Notice, PodPatch, Verification};
use crate::{
    Settings,
    cluster::{Cluster, Condition, PodFacts, Presence},
};

#[derive(Clone, Debug, Default)]
pub struct Planner {
    /// Nodes to look at again even if they do not change. `None` until the first pass, which looks at all.
    unsettled: Option<BTreeSet<String>>,
    /// By reservation id, while the pod is unbound.
    history: HashMap<String, History>,
    /// By node and id: since when the labels have kept a withdrawn reservation's pod away.
    closed_since: HashMap<(String, String), Timestamp>,
}

#[derive(Clone, Debug, Default)]
struct History {
    /// Since when the reservation that its ticket names has been missing from the cache.
    missing_since: Option<Timestamp>,
    /// By node, the reservations that it has lost.
    setbacks: BTreeMap<String, Setback>,
    /// When the scheduler was last seen waiting for its volume to be made.
    provisioning_at: Option<Timestamp>,
    explained_at: Option<Timestamp>,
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
    /// Waiting pods that the scheduler cannot place by itself, one of each shape.
    choosy: HashMap<u64, Arc<PodFacts>>,
    /// The lowest priority among the waiting pods that it can.
    lowest_open: Option<i32>,
    /// One-card nodes that are closed so that the latter do not overtake the former.
    kept_closed: BTreeSet<String>,
    /// How many pods are left waiting.
    waiting: usize,
    explanations: usize,
}

impl Planner {
    /// Reservations among the actions are held in the index until they are written or let go.
    pub fn pass(&mut self, cluster: &mut Cluster, settings: &Settings, now: Timestamp) -> Vec<Action> {
        let is_unbound =
            |id: &str| matches!(cluster.pods().presence(id), Presence::Present(pod) if pod.node.is_none());
        self.history.retain(|id, _| is_unbound(id));
        self.closed_since.retain(|(node, id), _| cluster.holders(id).contains(node));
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
            choosy: HashMap::new(),
            lowest_open: None,
            kept_closed: BTreeSet::new(),
            waiting: 0,
            explanations: 0,
        };
        pass.serve_queue();
        pass.keep_closed_for_choosy_pods();
        pass.mend_finished_pods();

        nodes.extend(pass.cluster.take_touched());
        nodes.extend(pass.revoked.keys().chain(&pass.kept_closed).cloned());
        nodes.retain(|node| {
            let planned = pass.actions.len();
            let waits_on_time = pass.mend_books(node) | pass.mend_node(node);
            waits_on_time || pass.actions.len() > planned
        });
        let actions = pass.actions;
        self.unsettled = Some(nodes);
        actions
    }
}
