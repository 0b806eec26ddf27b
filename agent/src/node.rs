//! What the agent's parts know of their node, and the watches that bring in the API server's share of it.

use std::{collections::BTreeMap, fmt::Debug, pin::pin, sync::Arc, time::Duration};

use futures::StreamExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{self as core, Pod};
use kube::{
    Api, Client, Resource, ResourceExt,
    runtime::watcher::{self, Event},
};
use serde::de::DeserializeOwned;
use tokio::{sync::watch, time::Instant};
use tracing::warn;
use vramshare_shared::{
    Mib,
    cluster::{NodeFacts, version},
    ledger::{Card, GpuNode},
    names::annotation,
};

use crate::{
    metrics::Counters,
    nvml::Survey,
    options::Options,
    pods::{LocalPod, Pods},
    usage::Usage,
};

pub struct Node {
    pub options: Options,
    pub client: Client,
    pub counters: Counters,
    state: watch::Sender<State>,
}

#[derive(Default)]
pub struct State {
    pub pods: Pods,
    /// `None` while the Node object does not exist.
    pub choice: Option<CardChoice>,
    facts: NodeFacts,
    /// When the Node's labels or capacity last changed.
    pub steered_at: Option<Instant>,
    pub ledger: Option<GpuNode>,
    /// `None` until the driver has been tried once.
    pub survey: Option<Survey>,
    pub usage: Usage,
    pub plugin: PluginState,
    /// What another device plugin is doing to our cards.
    pub clash: Option<String>,
    pub is_stopping: bool,
    /// Whether the pods, the Node and the ledger have each been listed.
    listed: [bool; 3],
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

/// Which cards to share, by index or UUID, from the Node's annotations.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CardChoice {
    include: Option<Vec<String>>,
    exclude: Vec<String>,
}

impl CardChoice {
    pub fn of(annotations: &BTreeMap<String, String>) -> Self {
        let list = |key| {
            let items =
                annotations.get(key)?.split([',', ' ']).map(str::trim).filter(|item| !item.is_empty());
            Some(items.map(str::to_owned).collect())
        };
        Self {
            include: list(annotation::INCLUDE_CARDS),
            exclude: list(annotation::EXCLUDE_CARDS).unwrap_or_default(),
        }
    }

    pub fn shares(&self, card: &Card) -> bool {
        let is_in = |list: &Vec<String>| list.iter().any(|item| names(item, card));
        self.include.as_ref().is_none_or(is_in) && !is_in(&self.exclude)
    }

    /// An item that names none of these cards, which is probably a slip.
    pub fn stray<'a>(&self, cards: impl Iterator<Item = &'a Card> + Clone) -> Option<&str> {
        let mut items = self.include.iter().flatten().chain(&self.exclude).map(String::as_str);
        items.find(|item| !cards.clone().any(|card| names(item, card)))
    }
}

fn names(item: &str, card: &Card) -> bool {
    item.parse() == Ok(card.index) || item.eq_ignore_ascii_case(&card.uuid)
}

impl State {
    pub fn has_listed(&self) -> bool {
        self.listed == [true; 3]
    }

    pub fn is_synced(&self) -> bool {
        self.has_listed() && self.survey.is_some()
    }

    fn observe_node(&mut self, node: Option<&core::Node>) {
        self.choice = node.map(|node| CardChoice::of(node.annotations()));
        let facts = node.map(NodeFacts::of).unwrap_or_default();
        if (&facts.labels, facts.gpu_mem()) != (&self.facts.labels, self.facts.gpu_mem()) {
            self.steered_at = Some(Instant::now());
        }
        self.facts = facts;
    }

    /// Whether the Node, as it is now, passes the kubelet's checks of what the webhook added to a pod.
    pub fn welcomes(&self, node: &str, pod: &LocalPod) -> bool {
        let (Some(id), Some(wants)) = (pod.id(), &pod.wants) else { return true };
        let unfinished = self.pods.iter().filter(|pod| !pod.is_finished);
        let charged: Mib = unfinished.flat_map(|pod| &pod.wants).map(|wants| wants.charged).sum();
        let has_gone = self.pods.get(&pod.uid).is_none();
        has_gone || (wants.steering.matches(id, node, &self.facts.labels) && charged <= self.facts.gpu_mem())
    }

    /// Takes in a ledger from the watch or from a request, whichever is ahead.
    pub fn observe_ledger(&mut self, ledger: GpuNode) {
        if self.ledger.as_ref().is_none_or(|known| version(&known.metadata) <= version(&ledger.metadata)) {
            self.ledger = Some(ledger);
        }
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

impl Node {
    pub fn new(options: Options, client: Client) -> Self {
        Self { options, client, counters: Counters::default(), state: watch::Sender::default() }
    }

    pub fn name(&self) -> &str {
        &self.options.node_name
    }

    pub fn read<T>(&self, read: impl FnOnce(&State) -> T) -> T {
        read(&self.state.borrow())
    }

    pub fn update(&self, update: impl FnOnce(&mut State)) {
        self.state.send_modify(update);
    }

    pub fn changes(&self) -> watch::Receiver<State> {
        self.state.subscribe()
    }

    pub async fn until(&self, condition: impl FnMut(&State) -> bool) {
        self.changes().wait_for(condition).await.ok();
    }

    /// The field selector for this node's pods.
    pub fn own_pods(&self) -> String {
        format!("spec.nodeName={}", self.name())
    }

    pub async fn follow(self: Arc<Self>) {
        let unit = self.options.aliyun_unit;
        let (own_pods, own_name) = (self.own_pods(), format!("metadata.name={}", self.name()));
        let (mut listed_pods, mut listed_node, mut listed_ledger) = (Vec::new(), None, None);
        tokio::join!(
            self.watch(0, &own_pods, |state, event: Event<Pod>| match event {
                Event::Apply(pod) => state.pods.observe(LocalPod::of(&pod, unit)),
                Event::Delete(pod) => state.pods.remove(LocalPod::of(&pod, unit)),
                Event::Init => listed_pods.clear(),
                Event::InitApply(pod) => listed_pods.push(LocalPod::of(&pod, unit)),
                Event::InitDone => state.pods.replace(std::mem::take(&mut listed_pods)),
            }),
            self.watch(1, &own_name, |state, event: Event<core::Node>| match event {
                Event::Apply(node) => state.observe_node(Some(&node)),
                Event::Delete(_) => state.observe_node(None),
                Event::Init => listed_node = None,
                Event::InitApply(node) => listed_node = Some(node),
                Event::InitDone => state.observe_node(listed_node.take().as_ref()),
            }),
            self.watch(2, &own_name, |state, event: Event<GpuNode>| match event {
                Event::Apply(ledger) => state.observe_ledger(ledger),
                Event::Delete(gone) => drop(state.ledger.take_if(|known| known.uid() == gone.uid())),
                Event::Init => listed_ledger = None,
                Event::InitApply(ledger) => listed_ledger = Some(ledger),
                Event::InitDone => state.ledger = listed_ledger.take(),
            }),
        );
    }

    async fn watch<K>(&self, slot: usize, fields: &str, mut apply: impl FnMut(&mut State, Event<K>))
    where
        K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
    {
        // A short timeout bounds how long a dead connection goes unnoticed.
        let config = watcher::Config::default().fields(fields).page_size(25).timeout(60);
        let mut events = pin!(watcher::watcher(Api::<K>::all(self.client.clone()), config));
        let mut failures = 0u32;
        while let Some(event) = events.next().await {
            match event {
                Ok(event) => {
                    if !matches!(event, Event::Init) {
                        failures = 0;
                    }
                    self.update(|state| {
                        state.listed[slot] |= matches!(event, Event::InitDone);
                        apply(state, event);
                    });
                }
                Err(error) => {
                    if failures.is_multiple_of(30) {
                        warn!(kind = %K::kind(&()), %error, "cannot watch; retrying");
                    }
                    failures += 1;
                    self.update(|state| state.pods.kubelet_relists(Duration::from_secs(120)));
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cards_are_chosen_by_index_or_uuid_and_slips_are_noticed() {
        let cards =
            [0, 1, 2].map(|index| Card { index, uuid: format!("GPU-a{index}"), ..Default::default() });
        let choice = CardChoice::of(&BTreeMap::from([
            (annotation::INCLUDE_CARDS.into(), "0, gpu-A1, 7,".into()),
            (annotation::EXCLUDE_CARDS.into(), "0".into()),
        ]));
        assert_eq!(cards.each_ref().map(|card| choice.shares(card)), [false, true, false]);
        assert_eq!(choice.stray(cards.iter()), Some("7"));
    }
}
