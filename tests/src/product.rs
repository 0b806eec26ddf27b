//! Installing vramshare into a cluster, and looking at it there.

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams, PostParams};
use kube::{Api, ResourceExt};
use serde_json::Value;
use tokio::process::Command;

use crate::host::image::PRODUCT_REPOSITORY;
use crate::host::process::run;
use crate::local::node::DRIVER_ROOT;
use crate::pod::{PodExt, TestPod};
use crate::{Cluster, NodeSpec};

pub const RELEASE: &str = "vramshare";
pub const SYSTEM_NAMESPACE: &str = "vramshare-system";

impl Cluster {
    /// `helm upgrade --install` of the chart, with the local cluster's values and the spec's.
    pub fn install_command(&self) -> Command {
        self.spoil();
        let (mut helm, build) = (self.command("helm"), &self.running.parts.build);
        helm.args(["upgrade", "--install", RELEASE]).arg(&build.chart);
        helm.args(["--namespace", SYSTEM_NAMESPACE, "--create-namespace"]);
        let local = format!(
            "image.repository={PRODUCT_REPOSITORY},image.pullPolicy=Never,agent.driverRoot={DRIVER_ROOT}"
        );
        helm.args(["--set-string", &format!("image.tag={}", build.tag)]);
        for value in [&local].into_iter().chain(&self.running.spec.values) {
            helm.args(["--set", value]);
        }
        helm
    }

    /// Installs or upgrades the chart with further `KEY=VALUE` settings, and waits until pods can be placed.
    pub async fn install(&self, values: &[&str]) -> Result<()> {
        run(self.install_command().args(values.iter().flat_map(|value| ["--set", value]))).await?;
        self.wait_until_placing().await
    }

    /// Waits for every webhook replica, and for every node that should offer cards.
    pub async fn wait_until_placing(&self) -> Result<()> {
        self.wait_for("vramshare to place pods", async || self.check_placing().await).await
    }

    /// Waits until a node is ready for sharing pods.
    pub async fn wait_for_cards(&self, node: &str) -> Result<()> {
        self.wait_for(&format!("node {node} to offer its cards"), async || self.check_cards(node).await).await
    }

    pub(crate) async fn check_placing(&self) -> Result<()> {
        let deployments: Api<Deployment> = Api::namespaced(self.client(), SYSTEM_NAMESPACE);
        let webhook = deployments.get("vramshare-webhook").await?;
        let (wanted, status) =
            (webhook.spec.and_then(|spec| spec.replicas), webhook.status.unwrap_or_default());
        ensure!(
            status.observed_generation == webhook.metadata.generation
                && [status.replicas, status.updated_replicas, status.ready_replicas] == [wanted; 3],
            "{} of {} webhook replicas are ready",
            status.ready_replicas.unwrap_or(0),
            wanted.unwrap_or(0)
        );
        self.check_serving().await
    }

    /// As [`Self::check_placing`], without the Deployment's status, which the controller manager can take minutes to
    /// update after an outage.
    pub(crate) async fn check_serving(&self) -> Result<()> {
        for node in self.nodes().iter().map(|node| &node.spec).filter(|spec| NodeSpec::offers_cards(spec)) {
            self.check_cards(&node.name).await?;
        }
        for pod in [self.product_pods("agent").await?, self.product_pods("webhook").await?].concat() {
            ensure!(pod.is_ready(), "{} is not ready", pod.name_any());
        }
        // Ready replicas do not show that the API server knows their addresses and trusts their certificate.
        let mut probe = TestPod::new("probe").generate_name().gpu_mem("1Mi");
        if self.nodes().iter().flat_map(|node| &node.spec.driver.cards).any(|card| card.slice.is_some()) {
            probe = probe.annotation("vramshare.io/isolated", "true");
        }
        let probe = probe.build()?;
        let dry_run = PostParams { dry_run: true, ..Default::default() };
        let admitted = Api::<Pod>::namespaced(self.client(), "default").create(&dry_run, &probe).await?;
        ensure!(
            admitted.spec.is_some_and(|spec| spec.affinity.is_some()),
            "the webhook left a pod unchanged"
        );
        Ok(())
    }

    async fn check_cards(&self, name: &str) -> Result<()> {
        let node = self.api::<Node>().get(name).await?;
        ensure!(
            node.labels().contains_key("vramshare.io/node"),
            "node {name} lacks the label vramshare.io/node"
        );
        let allocatable = node.status.and_then(|status| status.allocatable).unwrap_or_default();
        for resource in ["vramshare.io/share", "vramshare.io/gpu-mem"] {
            let offered = allocatable.get(resource).is_some_and(|amount| amount.0 != "0");
            ensure!(offered, "node {name} offers no {resource}");
        }
        // An agent is ready, and its node has its resources, while it still proves the memory cap.
        let state = self.ledgers().get(name).await?.data["spec"]["agent"]["state"].take();
        ensure!(state != "Starting", "the agent of node {name} is starting");
        Ok(())
    }

    /// The pods of a component, `webhook` or `agent`, that are not being deleted.
    pub async fn product_pods(&self, component: &str) -> Result<Vec<Pod>> {
        let selector = ListParams::default().labels(&format!("app.kubernetes.io/component={component}"));
        let pods = Api::<Pod>::namespaced(self.client(), SYSTEM_NAMESPACE).list(&selector).await?;
        Ok(pods.into_iter().filter(|pod| pod.metadata.deletion_timestamp.is_none()).collect())
    }

    pub async fn agent_pod(&self, node: &str) -> Result<Pod> {
        let agent = self.product_pods("agent").await?.into_iter().find(|pod| pod.node() == Some(node));
        agent.with_context(|| format!("node {node} has no agent"))
    }

    /// The answer of one of our pods to a GET on its health and metrics port.
    pub async fn http_get(&self, pod: &Pod, path: &str) -> Result<String> {
        let ports =
            pod.spec.iter().flat_map(|spec| &spec.containers).flat_map(|it| it.ports.iter().flatten());
        let http = ports.into_iter().find(|port| port.name.as_deref() == Some("http"));
        let port = http.context("the pod has no port named `http`")?.container_port;
        let (namespace, name) = (pod.namespace().unwrap_or_default(), pod.name_any());
        let url = format!("/api/v1/namespaces/{namespace}/pods/{name}:{port}/proxy{path}");
        Ok(self.client().request_text(http::Request::get(url).body(Vec::new())?).await?)
    }

    /// The `GpuNode` objects, untyped, so that they are seen as any other client would see them.
    pub fn ledgers(&self) -> Api<DynamicObject> {
        let kind = GroupVersionKind::gvk("vramshare.io", "v1alpha1", "GpuNode");
        Api::all_with(self.client(), &ApiResource::from_gvk(&kind))
    }

    /// The reservations of all nodes.
    pub async fn reservations(&self) -> Result<Vec<Value>> {
        let ledgers = self.ledgers().list(&ListParams::default()).await?;
        let lists = ledgers.iter().filter_map(|ledger| ledger.data["spec"]["reservations"].as_array());
        Ok(lists.flatten().cloned().collect())
    }

    pub async fn wait_for_empty_ledger(&self) -> Result<()> {
        self.wait_for("the ledger to empty", async || {
            let left = self.reservations().await?;
            ensure!(left.is_empty(), "it holds {}", Value::from(left));
            Ok(())
        })
        .await
    }
}
