//! An index of the cluster: what one process knows of nodes, pods and ledgers.
//!
//! Watch events enter through plain methods, in any order across kinds, and may be stale. Nothing decided from
//! the index is final until a compare-and-swap on the ledger has confirmed it.

mod budgets;
mod claims;
mod constraints;
mod copy_on_write;
mod edits;
mod holdings;
mod interned;
mod kept;
mod mix;
mod model_rules;
mod movable;
mod namespaced;
mod node;
mod offers;
mod pod;
mod pods;
mod priorities;
mod quotas;
mod resources;
mod status;
mod stretching;
mod suspending;
mod verdicts;
mod volumes;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Node;

pub use self::{
    budgets::{Budgets, Protection},
    constraints::{Constraints, Labels, PodTerm, Spread, term_matches},
    edits::{Edit, Outcome, Write},
    holdings::{Holding, Holdings, Stay},
    kept::{Kept, key},
    mix::{Demand, Mix, RequestTotals},
    model_rules::{ModelQuotas, ModelRule, ModelRules},
    node::{NodeFacts, NodeState, PUBLISHED, is_lasting},
    offers::{Lending, Model, Offer},
    pod::{HostPort, JOB_INDEX, PodFacts, Presence, QueueKey, Sharing, Stretching, Unbound, version},
    pods::Pods,
    quotas::{Bound, Bounds, GPU_QUOTA, Quota, QuotaUse, Quotas, max_gpu_mem},
    resources::Resources,
    status::{Attempt, End, Start},
    volumes::{Reach, Volumes},
};
use self::{claims::ClaimIndex, copy_on_write::CopyOnWrite, offers::Offers, priorities::PriorityFacts};
use crate::{
    Mib,
    api::{Decoded, GpuNode, Reservation},
};

/// The policies' scores have room for no more.
const LARGEST_CARD: Mib = Mib::new(1 << 24);
/// Another replica is taken to be filling a node for this long after it has reserved there.
const FILLING: SignedDuration = SignedDuration::from_secs(1);
/// Keeping out of another replica's way can open one more card. With fewer GPU nodes than this, that card is worth
/// more than the speed.
const NODES_TO_KEEP_APART: usize = 16;

/// A clone costs next to nothing until one of the two is changed.
#[derive(Clone, Debug, Default)]
pub struct Cluster {
    nodes: CopyOnWrite<BTreeMap<String, CopyOnWrite<NodeState>>>,
    offers: CopyOnWrite<Offers>,
    pods: CopyOnWrite<Pods>,
    request_totals: RequestTotals,
    /// The nodes on which each id is reserved: one, but for a moment after a fault.
    holders: CopyOnWrite<HashMap<Arc<str>, Arc<[String]>>>,
    claims: CopyOnWrite<ClaimIndex>,
    with_unseen: BTreeSet<String>,
    with_growth: BTreeSet<String>,
    repelling: BTreeSet<String>,
    /// Nodes that have changed since the reconciler last looked.
    touched: BTreeSet<String>,
    /// The labels of each namespace.
    namespaces: CopyOnWrite<BTreeMap<String, Labels>>,
    volumes: CopyOnWrite<Volumes>,
    budgets: CopyOnWrite<Budgets>,
    quotas: CopyOnWrite<Quotas>,
    priority_classes: CopyOnWrite<BTreeMap<String, PriorityFacts>>,
    verdicts: CopyOnWrite<BTreeMap<String, verdicts::Verdict>>,
}

impl Cluster {
    pub fn node(&self, name: &str) -> Option<&NodeState> {
        self.nodes.get(name).map(|node| &**node)
    }

    pub fn nodes(&self) -> impl Iterator<Item = &NodeState> + Clone {
        self.nodes.values().map(|node| &**node)
    }

    /// Those of all GPU nodes by name, or of one.
    pub fn offers(&self, only: Option<&str>) -> &[Offer] {
        only.map_or(self.offers.all(), |node| self.offers.of(node))
    }

    /// The kinds of card that the GPU nodes have.
    pub fn models(&self) -> &[Model] {
        self.offers.models()
    }

    /// Whether the replicas should keep to different nodes during a burst.
    pub fn has_room_to_keep_apart(&self) -> bool {
        self.offers.all().len() >= NODES_TO_KEEP_APART
    }

    /// Whether, during a burst, a node is better left to another replica that is filling it.
    pub fn is_contested(&self, node: &str, now: Timestamp) -> bool {
        self.has_room_to_keep_apart() && self.has_other_replica(node, now)
    }

    pub(crate) fn has_other_replica(&self, node: &str, now: Timestamp) -> bool {
        let other_replica_at = self.node(node).and_then(|node| node.other_replica_at);
        other_replica_at.is_some_and(|at| now.duration_since(at) < FILLING)
    }

    pub fn pods(&self) -> &Pods {
        &self.pods
    }

    /// The pods that a scheduler has tried and that hold nothing, in the queue's order.
    pub fn queue(&self) -> impl Iterator<Item = &Arc<PodFacts>> {
        self.pods.unbound().filter(|pod| {
            pod.id().is_some_and(|id| self.holders(id).is_empty())
                && pod.unbound().is_some_and(Unbound::is_schedulable)
        })
    }

    pub fn request_totals(&self) -> &RequestTotals {
        &self.request_totals
    }

    /// The labels of a namespace.
    pub fn namespace(&self, name: &str) -> Option<&Labels> {
        self.namespaces.get(name)
    }

    pub fn namespaces(&self) -> impl Iterator<Item = (&String, &Labels)> {
        self.namespaces.iter()
    }

    pub fn volumes(&self) -> &Volumes {
        &self.volumes
    }

    pub fn budgets(&self) -> &Budgets {
        &self.budgets
    }

    pub fn quotas(&self) -> &Quotas {
        &self.quotas
    }

    pub fn holders(&self, id: &str) -> &[String] {
        self.holders.get(id).map_or(&[], |nodes| nodes)
    }

    /// The nodes that have reservations whose pods have not appeared.
    pub fn nodes_with_unseen(&self) -> impl Iterator<Item = &NodeState> {
        self.with_unseen.iter().filter_map(|name| self.node(name))
    }

    /// The reservations whose pods have not appeared.
    pub(crate) fn unseen(&self) -> impl Iterator<Item = &Reservation> {
        self.nodes_with_unseen().flat_map(|node| &node.unseen)
    }

    /// The nodes on which some pod has a required anti-affinity.
    pub fn repelling_nodes(&self) -> impl Iterator<Item = &NodeState> {
        self.repelling.iter().filter_map(|name| self.node(name))
    }

    pub fn take_touched(&mut self) -> BTreeSet<String> {
        std::mem::take(&mut self.touched)
    }

    /// A copy to plan on, so that admission need not wait for a pass. It takes the touched nodes with it.
    pub fn snapshot(&mut self) -> Self {
        let touched = self.take_touched();
        Self { touched, ..self.clone() }
    }

    pub fn apply_node(&mut self, node: &Node) {
        let (name, facts) = (node.metadata.name.as_deref().unwrap_or_default(), NodeFacts::of(node));
        self.change(name, |state| {
            if state.facts.as_ref().is_none_or(|known| known.version <= facts.version) {
                state.facts = Some(facts);
            }
        });
    }

    pub fn remove_node(&mut self, name: &str) {
        self.change(name, |state| state.facts = None);
    }

    pub fn apply_ledger(&mut self, ledger: GpuNode) {
        self.apply_decoded_ledger(ledger.into());
    }

    /// A ledger that could be read only in part closes its node, and is left to the agent to repair.
    pub fn apply_decoded_ledger(&mut self, Decoded { object: mut ledger, problem }: Decoded<GpuNode>) {
        let huge = ledger.spec.cards.iter().position(|card| card.capacity_mib > LARGEST_CARD);
        let problem =
            problem.or(huge.map(|at| format!("spec.cards[{at}].capacityMib: no card is that large")));
        ledger.status = None;
        ledger.metadata.managed_fields = None;
        // A copy has no spare capacity.
        ledger.spec = ledger.spec.clone();
        let name = ledger.metadata.name.clone().unwrap_or_default();
        self.change_reservations(&name, |state| state.observe(ledger, problem));
    }

    pub fn remove_ledger(&mut self, name: &str) {
        self.change_reservations(name, |state| (state.ledger, state.ledger_problem) = (None, None));
    }

    pub fn apply_pod(&mut self, pod: PodFacts) {
        if self.pods.get(&pod.uid).is_some_and(|known| known.version > pod.version) {
            return;
        }
        if let (Some(End::Rejected(at)), Some(node), Some(_), false) =
            (pod.end, &pod.node, pod.id(), pod.terminating)
        {
            self.change(node, |state| state.rejected_at = state.rejected_at.max(Some(at)));
        }
        let uid = pod.uid.clone();
        self.replace_pod(&uid, Some(pod));
    }

    pub fn remove_pod(&mut self, uid: &str) {
        self.replace_pod(uid, None);
    }

    /// Call about once a minute, to let go of the ids of pods that are long gone.
    pub fn forget_departed(&mut self) {
        self.pods.forget_departed();
    }

    fn replace_pod(&mut self, uid: &str, pod: Option<PodFacts>) {
        let (old, new) = self.pods.replace(uid, pod);
        let Some(pod) = new.as_ref().or(old.as_ref()) else { return };
        if let Some(node) = &pod.node {
            self.change(node, |state| match &new {
                Some(pod) if pod.end.is_none() => drop(state.bound.insert(uid.to_owned(), pod.clone())),
                _ => drop(state.bound.remove(uid)),
            });
        }
        let Some(sharing) = &pod.sharing else { return };
        let holders = self.holders(&sharing.id).to_vec();
        self.pods.set_held(&sharing.id, !holders.is_empty());
        for node in holders.iter().chain(&sharing.terms.pin).filter(|node| Some(*node) != pod.node.as_ref()) {
            self.change(node, |_| {});
        }
    }

    fn change(&mut self, name: &str, change: impl FnOnce(&mut NodeState)) {
        let new = || NodeState { name: name.to_owned(), ..Default::default() }.into();
        let state: &mut NodeState = self.nodes.entry(name.to_owned()).or_insert_with(new);
        let before = RequestTotals::on(state);
        let claimed: Vec<_> = state.claims().iter().map(|claim| claim.id.clone()).collect();
        change(state);
        if !claimed.iter().eq(state.claims().iter().map(|claim| &claim.id)) {
            self.claims.update(claimed, state);
        }
        state.derive(|id| self.pods.presence(id));
        self.request_totals.replace(before, RequestTotals::on(state));
        self.offers.update(state);
        let mark = |nodes: &mut BTreeSet<String>, is_in: bool| match is_in {
            true => nodes.insert(name.to_owned()),
            false => nodes.remove(name),
        };
        mark(&mut self.with_unseen, !state.unseen.is_empty());
        mark(&mut self.with_growth, state.growth().next().is_some());
        mark(&mut self.repelling, state.occupants().any(|pod| !pod.anti_affinity.is_empty()));
        mark(&mut self.touched, !state.is_unused());
        if state.is_unused() {
            self.nodes.remove(name);
        }
    }

    /// A change that may add or remove reservations.
    pub(crate) fn change_reservations(&mut self, name: &str, change: impl FnOnce(&mut NodeState)) {
        let ids = |cluster: &Self| -> BTreeSet<String> {
            cluster
                .node(name)
                .into_iter()
                .flat_map(NodeState::reservations)
                .map(|held| held.id.clone())
                .collect()
        };
        let before = ids(self);
        self.change(name, change);
        let after = ids(self);
        for id in before.symmetric_difference(&after) {
            let others = self.holders(id).iter().filter(|holder| *holder != name).cloned();
            let holders: Arc<[String]> = others.chain(after.contains(id).then(|| name.to_owned())).collect();
            let is_held = !holders.is_empty();
            match is_held {
                true => self.holders.insert(id.as_str().into(), holders),
                false => self.holders.remove(id.as_str()),
            };
            self.pods.set_held(id, is_held);
        }
    }
}
