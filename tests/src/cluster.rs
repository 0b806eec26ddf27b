//! Starting a cluster, and talking to it.

use std::ffi::OsStr;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
use std::time::Duration;

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use k8s_openapi::api::core::v1 as core;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::process::Command;

use crate::host::process::{run, step};
use crate::host::{cache, prerequisites};
use crate::local::control_plane::{Access, ControlPlane};
use crate::local::forward::Forward;
use crate::local::machine::Machine;
use crate::local::node::{Node, Parts};
use crate::spec::{ClusterSpec, NodeSpec};
use crate::wait::{PATIENCE, until};

/// A running cluster. It ends with its last clone, or with this process.
#[derive(Clone)]
pub struct Cluster {
    pub(crate) running: Arc<Running>,
    client: Client,
    /// The hold on a shared cluster, which ends with the last clone.
    pub(crate) turn: Option<Arc<dyn Send + Sync>>,
}

/// The part of a cluster that belongs to no runtime, and so can pass from test to test.
pub(crate) struct Running {
    pub spec: ClusterSpec,
    pub nodes: Mutex<Vec<Arc<Node>>>,
    pub plane: ControlPlane,
    /// Changed in a way that a reset does not undo.
    pub spoiled: AtomicBool,
    pub parts: Parts,
    next_node: AtomicU8,
}

impl ClusterSpec {
    /// Starts a cluster for the caller alone. With the chart installed, it returns once pods can be placed.
    pub async fn start(self) -> Result<Cluster> {
        self.check()?;
        prerequisites::check().await?;
        let parts = Parts::prepare(&self.kubernetes, self.commit.as_deref(), self.release).await?;
        self.start_from(parts).await
    }

    pub(crate) async fn start_from(self, parts: Parts) -> Result<Cluster> {
        let starting = format!("Starting Kubernetes {}", cache::full_version(&self.kubernetes)?);
        let plane = step(starting, ControlPlane::start(&parts.programs, &self.flags)).await?;
        let cluster = Cluster::attach(Arc::new(Running {
            spec: self.clone(),
            nodes: Mutex::default(),
            plane,
            spoiled: AtomicBool::new(false),
            parts,
            next_node: AtomicU8::new(1),
        }))
        .await?;

        let names: Vec<_> = self.nodes.iter().map(|node| node.name.as_str()).collect();
        let nodes = try_join_all(self.nodes.iter().map(|node| cluster.start_node(node.clone())));
        step(format!("Starting nodes: {}", names.join(", ")), nodes).await?;
        cluster.open_namespace("default", true).await?;
        if self.install {
            step("Installing the chart", cluster.install(&[])).await?;
        }
        cluster.running.spoiled.store(false, Ordering::SeqCst);
        Ok(cluster)
    }
}

impl Cluster {
    pub(crate) async fn attach(running: Arc<Running>) -> Result<Self> {
        Ok(Self { client: running.plane.client().await?, running, turn: None })
    }

    /// The administrator's client.
    pub fn client(&self) -> Client {
        self.client.clone()
    }

    /// The configuration behind [`Self::client`], for a client with other settings.
    pub async fn config(&self) -> Result<kube::Config> {
        self.running.plane.config().await
    }

    /// Objects of one kind, across all namespaces.
    pub fn api<K: kube::Resource<DynamicType = ()>>(&self) -> Api<K> {
        Api::all(self.client())
    }

    pub fn control_plane(&self) -> Machine {
        self.running.plane.machine
    }

    pub fn access(&self) -> Access {
        let Parts { programs, build, .. } = &self.running.parts;
        let path =
            [&build.programs, &programs.kubernetes, &programs.helm, &programs.etcd].map(Clone::clone).into();
        Access { control_plane: self.control_plane(), path }
    }

    /// `program` on the cluster's network, with `KUBECONFIG` set and kubectl, helm and our programs on `PATH`.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        self.access().command(program)
    }

    /// Returns kubectl's standard output, or an error that holds all that it printed.
    pub async fn kubectl(&self, args: &[&str]) -> Result<String> {
        run(self.command("kubectl").args(args)).await
    }

    /// As [`Self::kubectl`]. A shared cluster is not handed on after this.
    pub async fn helm(&self, args: &[&str]) -> Result<String> {
        self.spoil();
        run(self.command("helm").args(args)).await
    }

    /// A port on the host's loopback that leads to a pod's or a node's address.
    pub async fn forward(&self, to: SocketAddr) -> Result<Forward> {
        Forward::start(self.control_plane(), to).await
    }

    pub fn nodes(&self) -> Vec<Arc<Node>> {
        self.running.nodes.lock().clone()
    }

    /// # Panics
    /// If the cluster has no such node.
    pub fn node(&self, name: &str) -> Arc<Node> {
        let found = self.nodes().into_iter().rfind(|node| node.spec.name == name);
        found.unwrap_or_else(|| panic!("the cluster has no node `{name}`"))
    }

    /// Returns once the new node is Ready. [`Self::wait_for_cards`] waits for its agent too.
    pub async fn add_node(&self, spec: NodeSpec) -> Result<Arc<Node>> {
        self.spoil();
        self.start_node(spec).await
    }

    /// Ends the node's machine and deletes its Node, as a cloud does.
    pub async fn remove_node(&self, name: &str) -> Result<()> {
        self.spoil();
        self.node(name).machine.kill();
        self.running.nodes.lock().retain(|node| node.spec.name != name);
        let delete = ["delete", "node", name, "--ignore-not-found", "--wait=false"];
        self.wait_for("the Node to be deleted", async || self.kubectl(&delete).await.map(drop)).await
    }

    pub(crate) async fn add_unready_node(&self, spec: NodeSpec) -> Result<Arc<Node>> {
        let Running { plane, parts, next_node, nodes, .. } = &*self.running;
        let node = Arc::new(Node::start(plane, parts, spec, next_node.fetch_add(1, Ordering::SeqCst)).await?);
        nodes.lock().push(node.clone());
        nodes.lock().sort_by(|a, b| a.spec.name.cmp(&b.spec.name));
        Ok(node)
    }

    async fn start_node(&self, spec: NodeSpec) -> Result<Arc<Node>> {
        let node = self.add_unready_node(spec).await?;
        self.wait_for_node(&node.spec.name).await?;
        Ok(node)
    }

    pub async fn wait_for_node(&self, name: &str) -> Result<()> {
        self.wait_for(&format!("node {name} to be ready"), async || self.check_node(name).await).await
    }

    /// Whether the node is Ready and has lost the taints that Kubernetes gives an unready one.
    pub(crate) async fn check_node(&self, name: &str) -> Result<()> {
        let node = self.api::<core::Node>().get(name).await?;
        let conditions = node.status.and_then(|status| status.conditions).unwrap_or_default();
        let ready = conditions.iter().find(|condition| condition.type_ == "Ready");
        ensure!(ready.is_some_and(|ready| ready.status == "True"), "its condition is {ready:?}");
        let taints = node.spec.and_then(|spec| spec.taints).unwrap_or_default();
        let unready = |key: &str| key.ends_with("/not-ready") || key.ends_with("/unreachable");
        ensure!(!taints.iter().any(|taint| unready(&taint.key)), "it has the taints {taints:?}");
        Ok(())
    }

    /// Applies a JSON merge patch to a Node object.
    pub async fn patch_node(&self, name: &str, patch: Value) -> Result<()> {
        self.api::<core::Node>().patch(name, &PatchParams::default(), &Patch::Merge(patch)).await?;
        Ok(())
    }

    pub async fn cordon(&self, node: &str, cordoned: bool) -> Result<()> {
        self.patch_node(node, json!({"spec": {"unschedulable": cordoned}})).await
    }

    /// Repeats `check` until it succeeds. On giving up, prints [`Self::diagnostics`] and gives the last reason.
    pub async fn wait_for<T>(&self, what: &str, check: impl AsyncFnMut() -> Result<T>) -> Result<T> {
        self.wait_within(what, PATIENCE, check).await
    }

    /// As [`Self::wait_for`], with another limit.
    pub async fn wait_within<T>(
        &self,
        what: &str,
        limit: Duration,
        check: impl AsyncFnMut() -> Result<T>,
    ) -> Result<T> {
        let result = until(what, limit, check).await;
        if result.is_err() {
            eprintln!("{}", self.diagnostics().await);
        }
        result
    }

    /// Keeps a shared cluster from later tests. Call it after a change that a reset does not undo.
    pub fn spoil(&self) {
        self.running.spoiled.store(true, Ordering::SeqCst);
    }

    /// Lets the cluster outlive this process.
    pub fn detach(self) -> Result<()> {
        self.running.plane.owner.release()?;
        self.nodes().iter().try_for_each(|node| node.owner.release())
    }
}
