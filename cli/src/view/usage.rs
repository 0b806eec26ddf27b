//! Usage is stored nowhere. Each agent is asked for it through the API server's pod proxy.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result};
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::{ResourceExt, api::ListParams};
use tokio::time::{Instant, timeout_at};
use vramshare_shared::usage::NodeUsage;

use crate::{
    connection::{Cluster, list},
    failure, install,
    objects::{containers, node_of, phase},
    terminal::some_of,
};

const AT_ONCE: usize = 32;
const PER_AGENT: Duration = Duration::from_secs(4);
/// Where a firewall drops the API server's calls to pods, every one of them would take its full time.
const IN_ALL: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct Readings {
    pub by_node: BTreeMap<String, NodeUsage>,
    /// Why usage is absent, wherever it is.
    pub notes: Vec<String>,
}

pub async fn read(cluster: &Cluster, nodes: &[String]) -> Readings {
    let mut readings = Readings::default();
    if nodes.is_empty() {
        return readings;
    }
    let namespace = install::find_namespace(cluster).await;
    let labelled =
        ListParams::default().labels("app.kubernetes.io/name=vramshare,app.kubernetes.io/component=agent");
    let agents = match list(&cluster.within::<Pod>(&namespace), labelled, |pod| phase(pod) == "Running").await
    {
        Ok(agents) => agents,
        Err(error) => {
            readings.notes.push(format!("no usage: {}", failure::describe_kube(&error)));
            return readings;
        }
    };
    let agents: BTreeMap<_, _> = agents.iter().filter_map(|pod| Some((node_of(pod)?, pod))).collect();

    let deadline = Instant::now() + IN_ALL;
    let answers = stream::iter(nodes).map(async |node| {
        let agent = agents.get(node.as_str()).copied();
        let answer = timeout_at(deadline.min(Instant::now() + PER_AGENT), ask(cluster, agent)).await;
        (node, answer.context("the agent did not answer the API server in time").flatten())
    });
    let mut failed: BTreeMap<&String, String> = BTreeMap::new();
    for (node, answer) in answers.buffer_unordered(AT_ONCE).collect::<Vec<_>>().await {
        match answer {
            Ok(usage) => drop(readings.by_node.insert(node.clone(), usage)),
            Err(error) => drop(failed.insert(node, failure::describe(&error))),
        }
    }
    // Causes name addresses and pods, so they cannot be grouped. One is enough to go on.
    if let Some((first, cause)) = failed.first_key_value() {
        let names: Vec<_> = failed.keys().collect();
        let whose = if names.len() > 1 { format!("; on {first}") } else { String::new() };
        readings.notes.push(format!("no usage from {}{whose}: {cause}", some_of(&names)));
    }
    readings
}

async fn ask(cluster: &Cluster, agent: Option<&Pod>) -> Result<NodeUsage> {
    let agent = agent.context("no agent runs there; run `kubectl vramshare doctor`")?;
    let mut ports = containers(agent).flat_map(|container| container.ports.iter().flatten());
    let port =
        ports.find(|port| port.name.as_deref() == Some("http")).context("the agent has no http port")?;
    let (namespace, name) = (agent.namespace().unwrap_or_default(), agent.name_any());
    let url = format!("/api/v1/namespaces/{namespace}/pods/{name}:{}/proxy/usage", port.container_port);
    let text = cluster.client.request_text(http::Request::get(url).body(Vec::new())?).await?;
    serde_json::from_str(&text)
        .context("cannot read the agent's answer; use the plugin of the chart's version")
}
