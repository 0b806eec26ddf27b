//! `cleanup`: removes what an uninstall leaves.
//!
//! A restarting kubelet checks its pods' affinity and devices again, and ends those that fail. So a node keeps its
//! labels and its ledger for as long as one sharing pod is on it. It loses only the memory that would draw new ones.

use std::{collections::BTreeSet, process::ExitCode};

use anyhow::{Context, Result, bail};
use itertools::Itertools;
use k8s_openapi::{
    api::{
        admissionregistration::v1::MutatingWebhookConfiguration,
        apps::v1::{DaemonSet, Deployment},
        coordination::v1::Lease,
        core::v1::{Node, Pod, Secret},
    },
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::{
    Api, Resource, ResourceExt,
    api::{DeleteParams, ListParams, Patch, PatchParams},
};
use serde_json::{Value, json};
use vramshare_shared::{
    api::{Decoded, GpuNode},
    names::{label, resource},
    text::count,
};

use crate::{
    connection::{self, Cluster, get, list, list_named},
    install,
    objects::{asks_for, capacity, full_name, is_aliyun_plugin, is_finished, node_of},
    terminal::{say, some_of},
};

/// cert-manager leaves a Certificate's Secret behind.
const SECRETS: [&str; 3] = ["vramshare-ca", "vramshare-webhook-tls", "vramshare-webhook-self-issued"];

#[derive(clap::Args)]
#[command(
    after_help = "Give -n if vramshare was not in vramshare-system. Exits with 1 while a node must wait."
)]
pub struct Args {
    /// Say what would be removed, and remove nothing
    #[arg(long)]
    dry_run: bool,
}

pub async fn run(args: Args, options: &connection::Options) -> Result<ExitCode> {
    let cluster = options.connect().await?;
    let namespace = options.namespace.as_deref().unwrap_or(install::DEFAULT_NAMESPACE);
    refuse_while_installed(&cluster, namespace).await?;

    let nodes = list(&cluster.all::<Node>(), ListParams::default(), |_| true).await;
    let nodes = nodes.context("cannot list nodes")?;
    let matters = |pod: &Pod| !is_finished(pod) && (is_ours(pod) || depends_on_aliyun(pod));
    let pods = list(&cluster.all(), ListParams::default(), matters).await.context("cannot list pods")?;
    let by_node = pods.iter().into_group_map_by(|pod| node_of(pod));

    let mut remover = Remover { cluster: &cluster, dry_run: args.dry_run, removed: 0 };
    let mut kept = 0;
    for node in &nodes {
        let name = node.name_any();
        match plan(node, by_node.get(&Some(name.as_str())).map_or(&[], Vec::as_slice)) {
            Plan::Untouched => {}
            Plan::Keep { pods } => {
                kept += 1;
                if capacity(node, resource::GPU_MEM).is_some() {
                    remover.patch(&name, &[], &[resource::GPU_MEM].into()).await?;
                    remover.report(&format!("{} from node {name}", resource::GPU_MEM));
                }
                say(format!("kept node {name}: still in use by {}", some_of(&pods)));
            }
            Plan::Strip { labels, resources } => remover.strip(&name, &labels, &resources).await?,
        }
    }
    remover.delete(cluster.within::<Decoded<Lease>>(namespace), install::NAME).await?;
    for name in SECRETS {
        remover.delete(cluster.within::<Decoded<Secret>>(namespace), name).await?;
    }
    if kept == 0 {
        remover.delete(cluster.all::<Decoded<CustomResourceDefinition>>(), install::CRD).await?;
    }

    let stranded = by_node.get(&None).into_iter().flatten().filter(|pod| is_ours(pod));
    let stranded: Vec<_> = stranded.map(|pod| full_name(*pod)).collect();
    if !stranded.is_empty() {
        say(format!("note: these pods wait for vramshare and will never start: {}", some_of(&stranded)));
    }
    if kept > 0 {
        say(format!("{} and the CRD must stay; run this again when those pods end.", count(kept, "node")));
        return Ok(ExitCode::FAILURE);
    }
    if remover.removed == 0 {
        say("Nothing is left to remove.");
    }
    Ok(ExitCode::SUCCESS)
}

async fn refuse_while_installed(cluster: &Cluster, namespace: &str) -> Result<()> {
    let configuration = get(&cluster.all::<MutatingWebhookConfiguration>(), install::NAME).await;
    let configuration = configuration.context("cannot look for the webhook configuration")?;
    let webhooks = list_named::<Deployment>(cluster, install::WEBHOOK).await;
    let webhooks = webhooks.context("cannot look for the webhook")?;
    let agents = list_named::<DaemonSet>(cluster, install::AGENT).await;
    let agents = agents.context("cannot look for the agents")?;
    let found = (configuration.as_ref())
        .map(|found| install::namespace_of(found).unwrap_or(namespace).to_owned())
        .or_else(|| webhooks.first()?.namespace())
        .or_else(|| agents.first()?.namespace());
    if let Some(namespace) = found {
        bail!("vramshare is still installed; first run `helm uninstall vramshare -n {namespace}`");
    }
    // A webhook or agent that is still stopping would write everything back.
    let ours = ListParams::default().labels(install::OUR_PODS);
    let stopping = list(&cluster.all(), ours, |pod| !is_finished(pod)).await.context("cannot list pods")?;
    if !stopping.is_empty() {
        let names: Vec<_> = stopping.iter().map(full_name).collect();
        bail!("vramshare's own pods are still stopping ({}); try again in a minute", some_of(&names));
    }
    Ok(())
}

#[derive(Debug, PartialEq)]
enum Plan {
    Untouched,
    Keep { pods: Vec<String> },
    Strip { labels: Vec<String>, resources: BTreeSet<&'static str> },
}

fn is_ours(pod: &Pod) -> bool {
    asks_for(pod, resource::SHARE) || asks_for(pod, resource::GPU_MEM)
}

fn depends_on_aliyun(pod: &Pod) -> bool {
    asks_for(pod, resource::ALIYUN_MEM) || is_aliyun_plugin(pod)
}

/// `pods` are the node's unfinished pods that are ours or Aliyun's.
fn plan(node: &Node, pods: &[&Pod]) -> Plan {
    let listed = |names: [&'static str; 2]| names.into_iter().filter(|name| capacity(node, name).is_some());
    let labels: Vec<_> = node.labels().keys().filter(|key| label::is_steering(key)).cloned().collect();
    let mut resources: BTreeSet<_> = listed([resource::GPU_MEM, resource::SHARE]).collect();
    resources.extend(node.labels().contains_key(label::SHOWS_CARDS).then_some(resource::NVIDIA_GPU));
    if labels.is_empty() && resources.is_empty() {
        return Plan::Untouched;
    }
    // Once Aliyun's plugin is back, its resources and its pods are its own affair.
    let is_handed_back = pods.iter().any(|pod| is_aliyun_plugin(pod));
    let users = pods.iter().filter(|pod| is_ours(pod) || !is_handed_back);
    let users: Vec<_> = users.map(|pod| full_name(*pod)).collect();
    if !users.is_empty() {
        return Plan::Keep { pods: users };
    }
    if !is_handed_back {
        resources.extend(listed([resource::ALIYUN_MEM, resource::ALIYUN_COUNT]));
    }
    Plan::Strip { labels, resources }
}

struct Remover<'a> {
    cluster: &'a Cluster,
    dry_run: bool,
    removed: usize,
}

impl Remover<'_> {
    async fn strip(&mut self, node: &str, labels: &[String], resources: &BTreeSet<&str>) -> Result<()> {
        // The ledger goes first: the labels are how a second run would find this node again.
        self.delete(self.cluster.all::<Decoded<GpuNode>>(), node).await?;
        self.patch(node, labels, resources).await?;
        self.report(&format!("vramshare's labels and resources from node {node}"));
        Ok(())
    }

    async fn patch(&self, node: &str, labels: &[String], resources: &BTreeSet<&str>) -> Result<()> {
        let labels: Value = labels.iter().map(|key| (key, Value::Null)).collect();
        let resources: Value = resources.iter().map(|key| (*key, Value::Null)).collect();
        let patch = json!({
            "metadata": {"labels": labels},
            "status": {"capacity": resources, "allocatable": resources},
        });
        if !self.dry_run {
            let nodes = self.cluster.all::<Node>();
            let patched = nodes.patch_status(node, &PatchParams::default(), &Patch::Merge(patch)).await;
            patched.with_context(|| format!("cannot update node {node}"))?;
        }
        Ok(())
    }

    async fn delete<K>(&mut self, api: Api<K>, name: &str) -> Result<()>
    where
        K: Resource<DynamicType = ()> + Clone + std::fmt::Debug + serde::de::DeserializeOwned,
    {
        let object = format!("{} {name}", K::kind(&()));
        match api.delete(name, &DeleteParams { dry_run: self.dry_run, ..DeleteParams::default() }).await {
            Ok(_) => self.report(&object),
            Err(kube::Error::Api(status)) if status.code == 404 => {}
            Err(error) => return Err(error).with_context(|| format!("cannot delete {object}")),
        }
        Ok(())
    }

    fn report(&mut self, what: &str) {
        self.removed += 1;
        say(format!("{} {what}", if self.dry_run { "would remove" } else { "removed" }));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(labels: Value, capacity: Value) -> Node {
        serde_json::from_value(json!({"metadata": {"labels": labels}, "status": {"capacity": capacity}}))
            .unwrap()
    }

    fn served_node() -> Node {
        node(
            json!({label::NODE: "a", label::invited("x"): "", label::ENABLED: "true"}),
            json!({"cpu": "2", resource::GPU_MEM: "16Gi", resource::ALIYUN_MEM: "16"}),
        )
    }

    fn pod(image: &str, limits: Value) -> Pod {
        let containers = json!([{"name": "c", "image": image, "resources": {"limits": limits}}]);
        let pod = json!({"metadata": {"namespace": "n", "name": "p"}, "spec": {"containers": containers}});
        serde_json::from_value(pod).unwrap()
    }

    fn strip<const N: usize>(resources: [&'static str; N]) -> Plan {
        Plan::Strip { labels: vec![label::invited("x"), label::NODE.to_owned()], resources: resources.into() }
    }

    #[test]
    fn an_idle_node_loses_what_vramshare_wrote_and_keeps_the_users_label() {
        assert_eq!(plan(&served_node(), &[]), strip([resource::GPU_MEM, resource::ALIYUN_MEM]));
    }

    #[test]
    fn one_sharing_pod_keeps_a_node_whole() {
        for asked in [resource::SHARE, resource::ALIYUN_MEM] {
            let user = pod("app", json!({asked: "1"}));
            assert_eq!(plan(&served_node(), &[&user]), Plan::Keep { pods: vec!["n/p".to_owned()] });
        }
    }

    #[test]
    fn aliyuns_resources_stay_where_its_plugin_serves_them() {
        let (plugin, user) =
            (pod("k8s-gpushare-plugin", json!({})), pod("app", json!({resource::ALIYUN_MEM: "1"})));
        assert_eq!(plan(&served_node(), &[&plugin, &user]), strip([resource::GPU_MEM]));
        let never_ours = node(json!({"gpushare": "true"}), json!({resource::ALIYUN_MEM: "16"}));
        assert_eq!(plan(&never_ours, &[]), Plan::Untouched);
    }
}
