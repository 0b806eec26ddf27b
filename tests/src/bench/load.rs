//! Creating pods and seeing them arrive, at little cost: this client shares the cores with what it measures.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::core::PartialObjectMeta;
use kube::runtime::watcher::{self, Event};
use serde_json::Value;
use tokio::time::timeout;
use vramshare_shared::names::resource;

use crate::wait::PATIENCE;
use crate::{Cluster, Namespace, TestPod};

pub const PLAIN_RESOURCE: &str = "example.com/gpu-mem";
pub const BOUND: &str = "spec.nodeName!=";
pub const RUNNING: &str = "status.phase=Running";
/// Requests in flight at once.
const CLIENTS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The baseline: an extended resource that only the scheduler counts.
    Plain,
    Sharing,
}

pub fn pod(kind: Kind, name: &str, gib: u64) -> TestPod {
    let resource = if kind == Kind::Plain { PLAIN_RESOURCE } else { resource::GPU_MEM };
    TestPod::new(name).limit(resource, &format!("{gib}Gi"))
}

/// Pods of 1, 2, 4 and 8 GiB in turn.
pub fn nth_pod(kind: Kind, number: usize) -> TestPod {
    pod(kind, &format!("pod-{number}"), 1 << (number % 4))
}

pub async fn post(cluster: &Cluster, path: &str, object: &Value) -> Result<String> {
    let request = http::Request::post(path).header("content-type", "application/json");
    Ok(cluster.client().request_text(request.body(serde_json::to_vec(object)?)?).await?)
}

/// Returns how long the API server took to answer.
pub async fn create(cluster: &Cluster, namespace: &Namespace, pod: &TestPod) -> Result<Duration> {
    let began = Instant::now();
    post(cluster, &format!("/api/v1/namespaces/{}/pods", namespace.name), pod.json()).await?;
    Ok(began.elapsed())
}

pub async fn side_by_side<T, R>(
    items: impl IntoIterator<Item = T>,
    work: impl AsyncFn(T) -> Result<R>,
) -> Result<()> {
    let results = stream::iter(items).map(|item| work(item)).buffer_unordered(CLIENTS);
    results.try_for_each(async |_| Ok(())).await
}

/// Creates the pods side by side in an empty namespace, and returns the time until all of them match `fields`.
pub async fn burst(
    cluster: &Cluster,
    namespace: &Namespace,
    pods: &[TestPod],
    fields: &str,
) -> Result<Duration> {
    let mut arrivals = Arrivals::watch(namespace, fields).await?;
    let began = Instant::now();
    let creates = side_by_side(pods, async |pod| create(cluster, namespace, pod).await);
    tokio::try_join!(creates, arrivals.reach(pods.len()))?;
    Ok(began.elapsed())
}

/// The pods of a namespace that have come to match a field selector.
pub struct Arrivals {
    fields: String,
    events: BoxStream<'static, watcher::Result<Event<PartialObjectMeta<Pod>>>>,
    names: HashSet<String>,
}

impl Arrivals {
    pub async fn watch(namespace: &Namespace, fields: &str) -> Result<Self> {
        let events = watcher::watcher(namespace.api(), watcher::Config::default().fields(fields)).boxed();
        let mut arrivals = Self { fields: fields.to_owned(), events, names: HashSet::new() };
        while !arrivals.step().await? {}
        Ok(arrivals)
    }

    pub async fn reach(&mut self, count: usize) -> Result<()> {
        while self.names.len() < count {
            let step = self.step().await;
            step.with_context(|| format!("only {} of {count} pods have {}", self.names.len(), self.fields))?;
        }
        Ok(())
    }

    /// Returns whether a list has just ended.
    async fn step(&mut self) -> Result<bool> {
        let event = timeout(PATIENCE, self.events.try_next()).await?;
        Ok(match event {
            // The API server drops a watch that falls behind. The next call lists again.
            Err(watcher::Error::WatchError(_)) => false,
            event => match event?.context("the watch ended")? {
                Event::Apply(pod) | Event::InitApply(pod) => {
                    self.names.insert(pod.name_any());
                    false
                }
                other => matches!(other, Event::InitDone),
            },
        })
    }
}
