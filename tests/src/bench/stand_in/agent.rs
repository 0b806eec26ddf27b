//! The agent's own state, decisions and ledger writer, for a node that has no driver and no kubelet to ask.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use clap::Parser;
use http::{HeaderMap, HeaderName};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::client::Body;
use kube::{Api, Client, ResourceExt};
use tokio::time::timeout;
use vramshare_agent::state::{LocalPod, PluginState, Served, SharedState, Sighting, Survey};
use vramshare_agent::{LedgerWriter, Options, RecordFile, vet};
use vramshare_runtime::events::Events;
use vramshare_shared::api::{Card, Decoded, GpuNode};
use vramshare_shared::synthetic::SyntheticNode;

use crate::SYSTEM_NAMESPACE;
use crate::bench::fleet;
use crate::bench::load::Kind;
use crate::wait::PATIENCE;

pub struct Agent {
    client: Client,
    options: Arc<Options>,
    state: SharedState,
    record: Arc<RecordFile>,
    ledger: Arc<LedgerWriter>,
}

impl Agent {
    /// Its record is kept under `folder`.
    pub fn new(admin: Client, node: &SyntheticNode, folder: &Path) -> Result<Self> {
        let (client, folder) = (as_agent(admin, &node.name)?, folder.join(&node.name));
        std::fs::create_dir(&folder)?;
        let options = Arc::new(Options::try_parse_from(["agent", "--node-name", &node.name])?);
        let (state, record) = (SharedState::default(), Arc::new(RecordFile::open(&folder)?));
        let cards = fleet::ledger(node).spec.cards;
        let sighting = |card: &Card| Sighting {
            card: card.clone(),
            links: cards.iter().map(|other| other.uuid.clone()).zip(card.links.iter().copied()).collect(),
            reports_xids: true,
            reading: None,
        };
        // As the agent cuts it, so that the stored time equals this one.
        let at = Timestamp::from_second(Timestamp::now().as_second())?;
        state.update(|state| {
            state.observe_node(Some(&fleet::node(node, Kind::Sharing)), Timestamp::now());
            state.survey = Some(Survey { cards: cards.iter().map(sighting).collect(), ..Default::default() });
            state.plugin = PluginState::Registered { at, cards: state.card_sizes() };
            state.listed.fill(true);
        });
        let events = Events::new(client.clone(), "vramshare-agent", &node.name, "Share");
        // The folder lists no process, so a pod is gone as soon as it has ended.
        let ledger = LedgerWriter::new(
            options.clone(),
            folder,
            client.clone(),
            state.clone(),
            record.clone(),
            events,
            Default::default(),
        );
        Ok(Self { client, options, state, record, ledger: Arc::new(ledger) })
    }

    pub fn keep(&self) -> impl Future<Output = ()> + use<> {
        self.ledger.clone().keep()
    }

    pub async fn until_serving(&self) -> Result<()> {
        Ok(timeout(PATIENCE, self.state.until(|state| state.ledger.is_some())).await?)
    }

    pub fn observe_ledger(&self, ledger: Decoded<GpuNode>) {
        self.state.update(|state| state.observe_ledger(ledger));
    }

    pub fn observe_pod(&self, pod: &Pod, is_deleted: bool) {
        let pod = LocalPod::read(pod, &self.options);
        self.state.update(|state| match is_deleted {
            true => state.pods.remove(pod, Instant::now()),
            false => state.pods.observe(pod),
        });
    }

    /// The requests behind an Allocate call: the pod is read live, and its reservation is started.
    pub async fn allocate(&self, pod: &Pod) -> Result<()> {
        if LocalPod::read(pod, &self.options).containers.is_empty() {
            return Ok(());
        }
        let pods = Api::<Decoded<Pod>>::namespaced(self.client.clone(), &pod.namespace().unwrap_or_default());
        let pod = LocalPod::read(&pods.get(&pod.name_any()).await?.object, &self.options);
        let arrival = vet(&pod, false).map_err(anyhow::Error::msg)?;
        self.ledger.start(&arrival, false, tokio::time::Instant::now() + PATIENCE).await?;
        self.record
            .change(|record| record.answers.entry(pod.uid).or_default().note(Served::Share, true, false));
        Ok(())
    }
}

/// So that its requests meet the agent's roles, its admission policy and its priority level.
fn as_agent(admin: Client, node: &str) -> Result<Client> {
    let user = format!("system:serviceaccount:{SYSTEM_NAMESPACE}:vramshare-agent");
    let of_node = HeaderName::from_static("impersonate-extra-authentication.kubernetes.io%2fnode-name");
    let headers = HeaderMap::from_iter([
        (HeaderName::from_static("impersonate-user"), user.parse()?),
        (of_node, node.parse()?),
    ]);
    let send = move |mut request: http::Request<Body>| {
        request.headers_mut().extend(headers.clone());
        let admin = admin.clone();
        async move { admin.send(request).await }
    };
    Ok(Client::new(tower::service_fn(send), SYSTEM_NAMESPACE))
}
