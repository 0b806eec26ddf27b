//! A large cluster of running pods, which is quick to make.
//!
//! Each pod is made from one that the webhook admitted, and is created already bound, with a started reservation. The
//! replicas learn of them through their watches. Each node also has a pod for its agent, and this process answers for it.

use anyhow::{Context, Result, ensure};
use axum::Router;
use axum::routing::get;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{Patch, PatchParams, PostParams};
use kube::core::PartialObjectMeta;
use kube::{Api, ResourceExt};
use parking_lot::Mutex;
use serde_json::json;
use tokio::task::JoinSet;
use vramshare_shared::api::ticket::{self, Ticket};
use vramshare_shared::api::{Amount, Card, GpuNode, PodRef, Reservation, annotations};
use vramshare_shared::usage::{CardUsage, NodeUsage, PodUsage};
use vramshare_shared::{Mib, Unit};

use super::Options;
use super::fleet::{self, CARD_GIB, CARDS};
use super::load::{self, Kind};
use super::stand_in::report_running;
use crate::host::process::step;
use crate::local::control_plane::GATEWAY;
use crate::local::forward;
use crate::{Cluster, Component, Namespace, SYSTEM_NAMESPACE, TestPod};

pub const PODS_A_NODE: usize = 10;
const GIB: u64 = 4;

pub struct Filled {
    pub cluster: Cluster,
    /// It has the pod `waiter-1`, for which no card has room.
    pub opted_in: Namespace,
    /// One for each step of growth. It opts in once it is filled.
    bypassed: Vec<Namespace>,
    model: Model,
    nodes: usize,
    waiters: usize,
    agents: Mutex<JoinSet<()>>,
}

impl Filled {
    pub async fn start(options: &Options, steps: usize) -> Result<Self> {
        // Without the guard, a namespace that has not opted in takes the ready-made pods as they are.
        let cluster = fleet::spec(options, false).set("requireOptIn=false").start().await?;
        let opted_in = cluster.namespace().await?;
        let bypassed = futures::future::try_join_all((0..steps).map(|_| cluster.plain_namespace())).await?;
        let model = Model::admit(&cluster, &opted_in).await?;
        cluster.cordon(&model.node, true).await?;
        // One would slow the filling, and the other would delete the pods, whose owners do not exist.
        cluster.kill(Component::Scheduler).await?;
        cluster.kill(Component::ControllerManager).await?;
        Ok(Self { cluster, opted_in, bypassed, model, nodes: 0, waiters: 0, agents: Mutex::default() })
    }

    pub async fn grow_to(&mut self, nodes: usize) -> Result<()> {
        let bypassed = self.bypassed.pop().context("it has grown too often")?;
        let add = async |number| {
            let ledger = self.model.fill(&self.cluster, &bypassed, number).await?;
            self.add_agent(&ledger).await?;
            fleet::add_ledger(&self.cluster, ledger).await
        };
        let what = format!("Growing to {nodes} nodes with {PODS_A_NODE} pods each");
        step(what, load::side_by_side(self.nodes + 1..=nodes, add)).await?;
        self.cluster.kubectl(&["label", "namespace", &bypassed.name, "vramshare.io/enabled=true"]).await?;
        (self.nodes, self.waiters) = (nodes, self.waiters + 1);
        let waiter = load::pod(Kind::Sharing, &format!("waiter-{}", self.waiters), CARD_GIB);
        self.opted_in.create(&waiter.annotation("vramshare.io/cards", &CARDS.to_string())).await?;
        self.wait_until_seen().await
    }

    /// A replica that has seen the last waiting pod has seen the pods before it.
    pub async fn wait_until_seen(&self) -> Result<()> {
        let seen = async || {
            for replica in self.cluster.product_pods("webhook").await? {
                self.cluster.http_get(&replica, "/readyz").await?;
                let metrics = self.cluster.http_get(&replica, "/metrics").await?;
                let wanted = format!("vramshare_waiting_pods {}", self.waiters);
                ensure!(metrics.lines().any(|line| line == wanted), "{} is behind", replica.name_any());
            }
            Ok(())
        };
        self.cluster.wait_for("the replicas to see every pod", seen).await
    }

    async fn add_agent(&self, ledger: &GpuNode) -> Result<()> {
        let listener = forward::listen_in(self.cluster.control_plane(), GATEWAY)?;
        let (port, usage) = (listener.local_addr()?.port(), serde_json::to_string(&usage(ledger))?);
        let routes = Router::new().route("/usage", get(usage));
        self.agents.lock().spawn(async move { _ = axum::serve(listener, routes).await });

        let mut pod = TestPod::new(format!("agent-{}", ledger.name_any()))
            .label("app.kubernetes.io/name", "vramshare")
            .label("app.kubernetes.io/component", "agent")
            .spec(json!({"nodeName": ledger.name_any()}))
            .json()
            .clone();
        pod["spec"]["containers"][0]["ports"] = json!([{"name": "http", "containerPort": port}]);
        let pods = Api::<Pod>::namespaced(self.cluster.client(), SYSTEM_NAMESPACE);
        let name = pods.create(&PostParams::default(), &serde_json::from_value(pod)?).await?.name_any();
        let ready = json!([{"type": "Ready", "status": "True"}]);
        let status = json!({"status": {"phase": "Running", "podIP": GATEWAY, "conditions": ready}});
        Ok(pods.patch_status(&name, &PatchParams::default(), &Patch::Merge(status)).await.map(drop)?)
    }
}

/// Each pod uses half of its share.
fn usage(ledger: &GpuNode) -> NodeUsage {
    let of_card = |card: &Card| {
        let user = |held: &Reservation| {
            let PodRef { name, uid } = held.pod.clone()?;
            let used_mib = Some(Mib::new(held.cards.get(&card.uuid)?.get() / 2));
            Some(PodUsage { namespace: held.namespace.clone(), name, uid, used_mib, ..Default::default() })
        };
        let pods: Vec<_> = ledger.spec.reservations.iter().filter_map(user).collect();
        let usage = CardUsage {
            read_at: Timestamp::now(),
            used_mib: pods.iter().filter_map(|pod| pod.used_mib).sum(),
            outside_mib: Mib::ZERO,
            pods: Some(pods),
            others: Vec::new(),
            utilization: Some(50),
            activity: Default::default(),
        };
        (card.uuid.clone(), usage)
    };
    NodeUsage { cards: ledger.spec.cards.iter().map(of_card).collect(), ..Default::default() }
}

/// A pod as the webhook admits it, in JSON, with the id and the node that are to be replaced.
struct Model {
    json: String,
    id: String,
    node: String,
}

impl Model {
    async fn admit(cluster: &Cluster, namespace: &Namespace) -> Result<Self> {
        fleet::add(cluster, &fleet::synthetic(0)).await?;
        let pod = load::pod(Kind::Sharing, "model", GIB)
            .limit("cpu", "2")
            .limit("memory", "8Gi")
            .label("app.kubernetes.io/name", "inference-server")
            .label("app.kubernetes.io/instance", "team-models")
            .label("pod-template-hash", "6d4cf56db6")
            .build()?;
        let dry_run = PostParams { dry_run: true, ..Default::default() };
        let admit = async || {
            let mut pod = namespace.api::<Pod>().create(&dry_run, &pod).await?;
            let ticket = pod.spec.as_ref().and_then(Ticket::of).context("the pod has no ticket")?;
            let node = ticket.terms.pin.context("the pod has no node")?;
            pod.metadata = kube::api::ObjectMeta { labels: pod.metadata.labels, ..Default::default() };
            pod.spec.get_or_insert_default().node_name = Some(node.clone());
            Ok(Self { json: serde_json::to_string(&pod)?, id: ticket.id, node })
        };
        cluster.wait_for("the webhook to place a pod", admit).await
    }

    /// Adds a node and its pods, and returns its ledger.
    async fn fill(&self, cluster: &Cluster, namespace: &Namespace, number: usize) -> Result<GpuNode> {
        let synthetic = fleet::synthetic(number);
        let mut ledger = fleet::ledger(&synthetic);
        fleet::add_node(cluster, &synthetic, Kind::Sharing).await?;
        for at in 0..PODS_A_NODE {
            let (now, name) = (Timestamp::now(), format!("inference-server-6d4cf56db6-{number}-{at}"));
            let id = ticket::new_id(now, rand::random());
            let shares = ledger.spec.shares(&[at % CARDS], Amount::Memory(Mib::gib(GIB)));
            let mut held = Reservation::new(&id, &namespace.name, shares, now);
            let started = held.pod.insert(PodRef { name: name.clone(), uid: String::new() }).clone();

            let json = self.json.replace(&self.id, &id).replace(&self.node, &synthetic.name);
            let mut pod: serde_json::Value = serde_json::from_str(&json)?;
            pod["metadata"]["name"] = name.into();
            let owner = format!("replica-set-{}", number / 5);
            pod["metadata"]["ownerReferences"] = json!([{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": owner, "uid": owner, "controller": true}]);
            pod["metadata"]["annotations"] = serde_json::to_value(annotations::of(
                &synthetic.name,
                &ledger.spec.cards,
                &held,
                Unit::GiB,
                false,
            ))?;
            let answer =
                load::post(cluster, &format!("/api/v1/namespaces/{}/pods", namespace.name), &pod).await?;
            let created: PartialObjectMeta<Pod> = serde_json::from_str(&answer)?;
            report_running(&namespace.api(), &created.name_any()).await?;
            held.pod = Some(PodRef { uid: created.uid().context("the pod has no UID")?, ..started });
            ledger.spec.reservations.push(held);
        }
        Ok(ledger)
    }
}
