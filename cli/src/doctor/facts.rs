//! What several checks need to know.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result};
use itertools::Itertools;
use k8s_openapi::{
    api::{
        admissionregistration::v1::MutatingWebhookConfiguration,
        apps::v1::{DaemonSet, Deployment},
        core::v1::{Namespace, Node, Pod},
    },
    apimachinery::pkg::version::Info,
};
use kube::{ResourceExt, api::ListParams};
use vramshare_shared::{
    names::label,
    request::{self, Spellings},
};

use crate::{
    connection::{Cluster, get, list, list_named},
    install,
    objects::{is_finished, node_of},
};

#[derive(Default)]
pub struct Facts {
    pub version: Info,
    /// Where vramshare is installed.
    pub namespace: String,
    pub configuration: Option<MutatingWebhookConfiguration>,
    pub webhook: Option<Deployment>,
    pub agents: Option<DaemonSet>,
    /// The webhook's and the agents' pods.
    pub own_pods: Vec<Pod>,
    pub nodes: Vec<Node>,
    /// The names of the nodes that are not meant to have an agent, and whose agent is not just paused.
    pub without_agent: HashSet<String>,
    pub opted_in: Vec<String>,
}

impl Facts {
    pub async fn read(cluster: &Cluster) -> Result<Self> {
        let version = cluster.client.apiserver_version().await.context("cannot reach the cluster")?;
        let configuration = get(&cluster.all(), install::NAME).await;
        let configuration = configuration.context("cannot read the webhook configuration")?;
        let namespace = match configuration.as_ref().and_then(install::namespace_of) {
            Some(namespace) => namespace.to_owned(),
            None => {
                let found = list_named::<Deployment>(cluster, install::WEBHOOK).await;
                let found = found.context("cannot look for the webhook")?;
                found.first().and_then(ResourceExt::namespace).unwrap_or(install::DEFAULT_NAMESPACE.into())
            }
        };
        let webhook = get(&cluster.within(&namespace), install::WEBHOOK).await;
        let agents = get(&cluster.within(&namespace), install::AGENT).await;
        let ours = ListParams::default().labels(install::OUR_PODS);
        let own_pods = list(&cluster.within(&namespace), ours, |pod: &Pod| !is_finished(pod)).await;
        let nodes =
            list(&cluster.all(), ListParams::default(), |_| true).await.context("cannot list nodes")?;
        let without_agent =
            nodes.iter().filter(|node| !install::wants_agent(node) && !install::is_paused(node));
        let labelled = ListParams::default().labels(&format!("{}=true", label::ENABLED));
        let opted_in = list(&cluster.all::<Namespace>(), labelled, |_| true).await;
        Ok(Self {
            version,
            namespace,
            configuration,
            webhook: webhook.context("cannot read the webhook's Deployment")?,
            agents: agents.context("cannot read the agents' DaemonSet")?,
            own_pods: own_pods.context("cannot list vramshare's pods")?,
            without_agent: without_agent.map(ResourceExt::name_any).collect(),
            nodes,
            opted_in: opted_in.context("cannot list namespaces")?.iter().map(ResourceExt::name_any).collect(),
        })
    }

    pub fn webhook_flag(&self, name: &str) -> Option<&str> {
        install::flag(&self.webhook.as_ref()?.spec.as_ref()?.template, name)
    }

    /// Whether the chart says that GPU nodes may yet join.
    pub fn may_scale_up(&self) -> bool {
        ["largest-card", "pool"].iter().any(|flag| self.webhook_flag(flag).is_some())
    }

    pub fn agent_flag(&self, name: &str) -> Option<&str> {
        install::flag(&self.agents.as_ref()?.spec.as_ref()?.template, name)
    }

    /// `component` is `webhook` or `agent`. Pods that are stopping are left out.
    pub fn pods_of(&self, component: &str) -> impl Iterator<Item = &Pod> {
        self.own_pods.iter().filter(move |pod| {
            pod.metadata.deletion_timestamp.is_none()
                && pod.labels().get("app.kubernetes.io/component").is_some_and(|own| own == component)
        })
    }

    pub fn agents_by_node(&self) -> HashMap<&str, Vec<&Pod>> {
        self.pods_of("agent").filter_map(|pod| Some((node_of(pod)?, pod))).into_group_map()
    }

    pub fn has_opted_in(&self, namespace: &str) -> bool {
        self.opted_in.iter().any(|name| name == namespace)
    }

    /// The context's namespace, unless only others have opted in.
    pub fn test_namespace(&self, current: &str) -> String {
        let other = self.opted_in.first().filter(|_| !self.has_opted_in(current));
        other.map_or(current, String::as_str).to_owned()
    }

    /// The fix for anything that the chart would put back.
    pub fn reapply(&self) -> String {
        format!("apply the chart again: {}", self.upgrade(""))
    }

    /// The command that changes one value.
    pub fn set(&self, setting: &str) -> String {
        self.upgrade(&format!(" --set {setting}"))
    }

    fn upgrade(&self, more: &str) -> String {
        format!("helm upgrade vramshare CHART -n {} --reuse-values{more}", self.namespace)
    }

    pub fn webhook_logs(&self) -> String {
        format!("kubectl logs -n {} deployment/{}", self.namespace, install::WEBHOOK)
    }
}

/// Whether the pod asks to share in a namespace that has not opted in.
pub fn is_left_out(facts: &Facts, pod: &Pod) -> bool {
    !facts.has_opted_in(pod.metadata.namespace.as_deref().unwrap_or_default())
        && !matches!(request::read(pod, Spellings::default()), Ok(None))
}
