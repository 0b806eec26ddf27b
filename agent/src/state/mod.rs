//! What the agent knows of its node. It is plain data: nothing here makes a request or reads a clock.

mod bill;
mod cap;
mod card_choice;
mod local_pod;
mod pods;
mod record;
mod survey;
mod usage;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use tokio::sync::watch;
use vramshare_shared::{
    Mib,
    api::{Card, Decoded, GpuNode, GpuNodeSpec},
    cluster::{NodeFacts, version},
};

#[cfg(test)]
pub use self::local_pod::Arrived;
#[cfg(test)]
pub use self::local_pod::ContainerState;
pub use self::{
    bill::{BillOptions, Item, Totals},
    cap::{Cap, Granted, Proof},
    card_choice::CardChoice,
    local_pod::{GpuContainer, LocalPod, Served, Wants},
    pods::{Pods, Standing},
    record::{Answers, FatalXid, Record},
    survey::{Reading, Sighting, Survey, Utilization, lost},
    usage::{Usage, beyond_bookings, excess, loan_in_use},
};

#[derive(Default)]
pub struct State {
    pub pods: Pods,
    /// `None` while the Node object does not exist.
    pub choice: Option<CardChoice>,
    pub facts: NodeFacts,
    /// When the Node's labels or capacity last changed.
    pub steered_at: Option<Timestamp>,
    pub ledger: Option<GpuNode>,
    /// Whether the stored ledger has fields that could not be read, and so must be written again.
    pub ledger_is_damaged: bool,
    /// `None` until the driver has been tried once.
    pub survey: Option<Survey>,
    pub usage: Usage,
    pub cap: Cap,
    /// By UID, for the pods that have one. `None` until the lender has looked.
    pub grants: Option<BTreeMap<String, Granted>>,
    pub compute: ComputeShares,
    pub plugin: PluginState,
    pub bill: bill::Bill,
    /// What another device plugin is doing to our cards.
    pub clash: Option<String>,
    /// The IDs of the MIG slices that other device plugins serve.
    pub slices_of_others: Vec<String>,
    /// The UUIDs of the cards and slices that NVIDIA's DRA driver offers.
    pub offered_by_dra: BTreeSet<String>,
    /// Whether another plugin serves `nvidia.com/gpu`, on any card.
    pub nvidia_plugin: bool,
    /// By UID, the UUIDs or indexes that pods were given before this agent served.
    pub given: HashMap<String, Vec<String>>,
    /// By UID, what other plugins have given to pods that use a card: device IDs, UUIDs or indexes. `None` if the kubelet's
    /// checkpoint cannot be read.
    pub given_by_others: Option<HashMap<String, Vec<String>>>,
    /// Which device file containers would lack, and the fix.
    pub device_problem: Option<String>,
    /// Why the record cannot be saved, and the fix.
    pub record_problem: Option<String>,
    /// Why it is not known whether ended pods still have processes, and the fix.
    pub process_problem: Option<String>,
    pub is_stopping: bool,
    /// Whether the pods, the Node, the ledger, the namespaces and the ResourceSlices have each been listed.
    pub listed: [bool; 5],
}

#[derive(Default)]
pub struct ComputeShares {
    pub is_on: bool,
    /// Whether containers could not load the library from the state folder.
    pub is_noexec: bool,
    /// Why no limit held in the latest proof, where the memory cap did.
    pub failure: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum PluginState {
    /// It has not yet looked for Aliyun's plugin.
    #[default]
    Starting,
    WaitingForOldPlugin,
    /// With the reason, if it has tried.
    Unregistered(Option<String>),
    /// With the cards that it has told the kubelet of.
    Registered {
        at: Timestamp,
        cards: BTreeMap<String, Mib>,
    },
}

impl State {
    pub fn has_listed(&self) -> bool {
        self.listed == [true; 5]
    }

    pub fn is_synced(&self) -> bool {
        self.has_listed() && self.survey.is_some()
    }

    /// Whether the node's running pods are this agent's to book.
    pub fn has_taken_over(&self) -> bool {
        !matches!(self.plugin, PluginState::Starting | PluginState::WaitingForOldPlugin)
    }

    pub fn spec(&self) -> Option<&GpuNodeSpec> {
        self.ledger.as_ref().map(|ledger| &ledger.spec)
    }

    pub fn observe_node(&mut self, node: Option<&Node>, now: Timestamp) {
        self.choice = node.map(|node| CardChoice::of(node.annotations()));
        let facts = node.map(NodeFacts::of).unwrap_or_default();
        if (&facts.labels, facts.gpu_mem()) != (&self.facts.labels, self.facts.gpu_mem()) {
            self.steered_at = Some(now);
        }
        self.facts = facts;
    }

    /// Takes in a ledger from the watch or from a request, whichever is ahead.
    pub fn observe_ledger(&mut self, ledger: Decoded<GpuNode>) {
        if self.ledger_version() <= Some(version(&ledger.object.metadata)) {
            self.set_ledger(Some(ledger));
        }
    }

    pub fn set_ledger(&mut self, ledger: Option<Decoded<GpuNode>>) {
        self.ledger_is_damaged = ledger.as_ref().is_some_and(|ledger| ledger.problem.is_some());
        self.ledger = ledger.map(|ledger| ledger.object);
    }

    pub fn ledger_version(&self) -> Option<u64> {
        self.ledger.as_ref().map(|ledger| version(&ledger.metadata))
    }

    /// The cards that are present and chosen for sharing.
    pub fn shared_cards(&self) -> impl Iterator<Item = &Card> {
        let cards = self.survey.iter().flat_map(|survey| &survey.cards).map(|sighting| &sighting.card);
        cards.filter(|card| self.choice.as_ref().is_none_or(|choice| choice.shares(card)))
    }

    /// Those of the shared cards, by UUID. The plugin registers again when they change.
    pub fn card_sizes(&self) -> BTreeMap<String, Mib> {
        self.shared_cards().map(|card| (card.uuid.clone(), card.total_mib)).collect()
    }
}

/// The state, as the agent's tasks share it. Every update wakes those that wait.
#[derive(Clone, Default)]
pub struct SharedState(watch::Sender<State>);

impl SharedState {
    pub fn read<T>(&self, read: impl FnOnce(&State) -> T) -> T {
        read(&self.0.borrow())
    }

    pub fn update(&self, update: impl FnOnce(&mut State)) {
        self.0.send_modify(update);
    }

    /// `update` returns whether to wake those that wait.
    pub fn update_if(&self, update: impl FnOnce(&mut State) -> bool) {
        self.0.send_if_modified(update);
    }

    /// Sets one field, and wakes nobody if it has that value already.
    pub fn set<T: PartialEq>(&self, field: impl FnOnce(&mut State) -> &mut T, value: T) {
        self.update_if(|state| {
            let field = field(state);
            let is_new = *field != value;
            *field = value;
            is_new
        });
    }

    pub fn changes(&self) -> watch::Receiver<State> {
        self.0.subscribe()
    }

    pub async fn until(&self, condition: impl FnMut(&State) -> bool) {
        self.changes().wait_for(condition).await.ok();
    }
}
