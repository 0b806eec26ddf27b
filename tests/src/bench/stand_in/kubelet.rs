//! A kubelet that runs nothing. It admits one pod at a time, and writes the least that a real one does: one status as a
//! pod starts, and one as it ends.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::Result;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::{DeleteParams, Patch, PatchParams};
use kube::core::PartialObjectMeta;
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};
use tokio::sync::mpsc::{self, UnboundedSender};
use tokio::task::JoinSet;

use super::agent::Agent;

pub struct Kubelet {
    agent: Option<Arc<Agent>>,
    /// The UID of each pod that it has acted on, and whether that was to end it.
    handled: HashSet<(String, bool)>,
    queue: UnboundedSender<Pod>,
}

impl Kubelet {
    pub fn start(client: Client, agent: Option<Arc<Agent>>, tasks: &mut JoinSet<()>) -> Self {
        let (queue, mut queued) = mpsc::unbounded_channel::<Pod>();
        let plugin = agent.clone();
        tasks.spawn(async move {
            while let Some(pod) = queued.recv().await {
                let is_ending = pod.metadata.deletion_timestamp.is_some();
                let admitted = match plugin.as_ref().filter(|_| !is_ending) {
                    Some(plugin) => plugin.allocate(&pod).await,
                    None => Ok(()),
                };
                let pods = Api::namespaced(client.clone(), &pod.namespace().unwrap_or_default());
                tokio::spawn(async move {
                    let written = match admitted {
                        Ok(()) if is_ending => end(&pods, &pod).await,
                        Ok(()) => report_running(&pods, &pod.name_any()).await,
                        refused => refused,
                    };
                    // The pod then never runs, which fails the benchmark.
                    written.unwrap_or_else(|error| eprintln!("  pod {}: {error:#}", pod.name_any()));
                });
            }
        });
        Self { agent, handled: HashSet::new(), queue }
    }

    pub fn observe(&mut self, pod: Pod, is_deleted: bool) {
        self.agent.iter().for_each(|agent| agent.observe_pod(&pod, is_deleted));
        let step = (pod.uid().unwrap_or_default(), pod.metadata.deletion_timestamp.is_some());
        if !is_deleted && self.handled.insert(step) {
            self.queue.send(pod).ok();
        }
    }
}

pub async fn report_running(pods: &Api<PartialObjectMeta<Pod>>, name: &str) -> Result<()> {
    let now = Time(Timestamp::now());
    let conditions = ["Initialized", "ContainersReady", "Ready"]
        .map(|kind| json!({"type": kind, "status": "True", "lastTransitionTime": now}));
    report(pods, name, json!({"phase": "Running", "startTime": now, "conditions": conditions})).await
}

async fn report(pods: &Api<PartialObjectMeta<Pod>>, name: &str, status: Value) -> Result<()> {
    let patch = Patch::Strategic(json!({"status": status}));
    Ok(pods.patch_status(name, &PatchParams::default(), &patch).await.map(drop)?)
}

async fn end(pods: &Api<PartialObjectMeta<Pod>>, pod: &Pod) -> Result<()> {
    report(pods, &pod.name_any(), json!({"phase": "Succeeded"})).await?;
    // The controller manager collects a finished pod too.
    match pods.delete(&pod.name_any(), &DeleteParams::default().grace_period(0)).await {
        Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
        deleted => Ok(deleted.map(drop)?),
    }
}
