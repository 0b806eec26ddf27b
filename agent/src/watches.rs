//! Following this node's pods, its Node, its ledger, and the namespaces that choose their memory cap.

use std::{
    fmt::Debug,
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Namespace, Node, Pod};
use kube::{Api, Client, Resource, ResourceExt, runtime::watcher::Event};
use serde::de::DeserializeOwned;
use vramshare_runtime::{Interrupted, Selector};
use vramshare_shared::{
    api::{Decoded, GpuNode},
    names::label,
};

use crate::{
    options::Options,
    state::{LocalPod, SharedState, State},
};

/// The kubelet's own watch can take this long to return from an outage.
const KUBELET_RELIST: Duration = Duration::from_secs(120);

pub async fn follow(options: Arc<Options>, client: Client, state: SharedState) {
    let (own_pods, own_name) = (options.own_pods(), format!("metadata.name={}", options.node_name));
    let local = |pod: Decoded<Pod>| LocalPod::read(&pod.object, &options);
    let (mut listed_pods, mut listed_node, mut listed_ledger) = (Vec::new(), None, None);
    let chosen = |namespace: Decoded<Namespace>| {
        (namespace.name_any(), namespace.labels().get(label::MEMORY_CAP).cloned().unwrap_or_default())
    };
    let mut listed_namespaces = Vec::new();
    tokio::join!(
        watch(&client, &state, 0, Selector::Fields(&own_pods), |state, event| match event {
            Event::Apply(pod) => state.pods.observe(local(pod)),
            Event::Delete(pod) => state.pods.remove(local(pod), Instant::now()),
            Event::Init => listed_pods.clear(),
            Event::InitApply(pod) => listed_pods.push(local(pod)),
            Event::InitDone => state.pods.replace(std::mem::take(&mut listed_pods)),
        }),
        watch::<Node>(&client, &state, 1, Selector::Fields(&own_name), |state, event| match event {
            Event::Apply(node) => state.observe_node(Some(&node.object), Timestamp::now()),
            Event::Delete(_) => state.observe_node(None, Timestamp::now()),
            Event::Init => listed_node = None,
            Event::InitApply(node) => listed_node = Some(node.object),
            Event::InitDone => state.observe_node(listed_node.take().as_ref(), Timestamp::now()),
        }),
        watch::<GpuNode>(&client, &state, 2, Selector::Fields(&own_name), |state, event| match event {
            Event::Apply(ledger) => state.observe_ledger(ledger),
            Event::Delete(gone) => _ = state.ledger.take_if(|known| known.uid() == gone.uid()),
            Event::Init => listed_ledger = None,
            Event::InitApply(ledger) => listed_ledger = Some(ledger),
            Event::InitDone => state.set_ledger(listed_ledger.take()),
        }),
        watch(&client, &state, 3, Selector::Labels(label::MEMORY_CAP), |state, event| match event {
            Event::Apply(namespace) => state.cap.labels.extend([chosen(namespace)]),
            Event::Delete(namespace) => _ = state.cap.labels.remove(&namespace.name_any()),
            Event::Init => listed_namespaces.clear(),
            Event::InitApply(namespace) => listed_namespaces.push(chosen(namespace)),
            Event::InitDone => state.cap.labels = listed_namespaces.drain(..).collect(),
        }),
    );
}

/// `slot` is the kind's place in [`State::listed`].
async fn watch<K>(
    client: &Client,
    state: &SharedState,
    slot: usize,
    selector: Selector<'_>,
    mut apply: impl FnMut(&mut State, Event<Decoded<K>>),
) where
    K: Resource<DynamicType = ()> + Clone + Debug + Default + DeserializeOwned + Send + 'static,
{
    let receive = |event| {
        state.update(|state| match event {
            Ok(event) => {
                state.listed[slot] |= matches!(event, Event::InitDone);
                apply(state, event);
            }
            Err(Interrupted) => state.pods.kubelet_relists(Instant::now() + KUBELET_RELIST),
        });
    };
    vramshare_runtime::watch(Api::all(client.clone()), selector, 25, receive).await;
}
