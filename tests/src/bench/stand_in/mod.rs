//! What the kubelets and the agents of a fleet's nodes would ask of the API server.
//!
//! All nodes share one watch of pods and one of ledgers, so each event is sent once, as it would be to one node.

mod agent;
mod kubelet;

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use kube::runtime::watcher::Event;
use kube::{Api, ResourceExt};
use tempfile::TempDir;
use tokio::task::JoinSet;
use vramshare_runtime::{Selector, watch};
use vramshare_shared::api::{Decoded, GpuNode};

use self::agent::Agent;
use self::kubelet::Kubelet;
pub use self::kubelet::report_running;
use super::fleet;
use super::load::{BOUND, Kind};
use crate::{Cluster, PodExt};

/// They work until this is dropped.
pub struct StandIns {
    _tasks: JoinSet<()>,
    _records: TempDir,
}

impl StandIns {
    /// For the first `nodes` of the [fleet](fleet::synthetic). Returns once each agent has written its ledger.
    pub async fn start(cluster: &Cluster, kind: Kind, nodes: usize) -> Result<Self> {
        let (mut tasks, records, client) = (JoinSet::new(), tempfile::tempdir()?, cluster.client());
        let (mut kubelets, mut agents) = (HashMap::new(), HashMap::new());
        for node in (0..nodes).map(fleet::synthetic) {
            let mut agent = None;
            if kind == Kind::Sharing {
                let new = Arc::new(Agent::new(client.clone(), &node, records.path())?);
                tasks.spawn(new.keep());
                new.until_serving().await.context("an agent did not write its ledger")?;
                agents.insert(node.name.clone(), new.clone());
                agent = Some(new);
            }
            kubelets.insert(node.name, Kubelet::start(client.clone(), agent, &mut tasks));
        }

        let pods = Api::<Decoded<Pod>>::all(client.clone());
        tasks.spawn(watch(pods, Selector::Fields(BOUND), 500, move |event| {
            let (pod, is_deleted) = match event {
                Ok(Event::Apply(pod) | Event::InitApply(pod)) => (pod.object, false),
                Ok(Event::Delete(pod)) => (pod.object, true),
                _ => return,
            };
            if let Some(kubelet) = pod.node().and_then(|node| kubelets.get_mut(node)) {
                kubelet.observe(pod, is_deleted);
            }
        }));
        if kind == Kind::Sharing {
            tasks.spawn(watch(Api::<Decoded<GpuNode>>::all(client), Selector::All, 500, move |event| {
                if let Ok(Event::Apply(ledger) | Event::InitApply(ledger)) = event
                    && let Some(agent) = agents.get(&ledger.name_any())
                {
                    agent.observe_ledger(ledger);
                }
            }));
        }
        Ok(Self { _tasks: tasks, _records: records })
    }
}
