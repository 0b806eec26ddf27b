//! Telling tenants of their own pods' shares and usage, which are in objects and programs that they may not read.
//!
//! The API server's service proxy does not pass on who is asking. So the question is a list of pod UIDs, which only those
//! know who may read the pods, and the answer has nothing of any other pod.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use itertools::Itertools;
use kube::Client;
use tokio::time::timeout;
use vramshare_shared::{
    cluster::PodFacts,
    usage::{MAX_OWN_PODS, NodeUsage, OwnShares},
};

use crate::cache::Cache;

const AT_ONCE: usize = 32;
const PER_AGENT: Duration = Duration::from_secs(4);

#[derive(Clone)]
pub struct TenantUsage {
    pub client: Client,
    pub cache: Arc<Cache>,
    /// Where the agents run, and their port.
    pub namespace: String,
    pub agent_port: u16,
}

impl TenantUsage {
    /// `uids` have commas between them.
    pub async fn shares(&self, uids: &str) -> Vec<OwnShares> {
        let is_agent = |pod: &&Arc<PodFacts>| {
            pod.namespace == self.namespace
                && pod.labels.get("app.kubernetes.io/component").is_some_and(|it| it == "agent")
        };
        let nodes: Vec<_> = self.cache.read(|cluster| {
            let ids = uids.split(',').take(MAX_OWN_PODS).filter_map(|uid| cluster.pods().get(uid)?.id());
            let by_node =
                ids.filter_map(|id| Some((cluster.holders(id).first()?, id.to_owned()))).into_group_map();
            let about = |(name, ids): (&String, _)| {
                let node = cluster.node(name)?;
                Some((
                    name.clone(),
                    node.spec()?.clone(),
                    ids,
                    node.bound.values().find(is_agent).map(|pod| pod.name.clone()),
                ))
            };
            by_node.into_iter().filter_map(about).collect()
        });
        let answers =
            stream::iter(nodes).map(|(node, spec, ids, agent): (String, _, Vec<String>, _)| async move {
                OwnShares::of(&node, &spec, &ids, self.ask(agent).await)
            });
        answers.buffer_unordered(AT_ONCE).collect().await
    }

    async fn ask(&self, agent: Option<String>) -> Option<NodeUsage> {
        let url =
            format!("/api/v1/namespaces/{}/pods/{}:{}/proxy/usage", self.namespace, agent?, self.agent_port);
        timeout(PER_AGENT, self.client.request(http::Request::get(url).body(Vec::new()).ok()?))
            .await
            .ok()?
            .ok()
    }
}
