//! The webhook's memory in a large cluster of running pods.
//!
//! There are no agents to start the pods, so each is made from one that the webhook admitted, and is created
//! already bound, with a started reservation. The replicas learn of them through their watches.

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::PostParams;
use kube::core::PartialObjectMeta;
use serde_json::json;
use vramshare_shared::api::Amount;
use vramshare_shared::api::ticket::{self, Ticket};
use vramshare_shared::api::{PodRef, Reservation};
use vramshare_shared::{Mib, Unit, api::annotations};

use super::fleet::{self, CARDS};
use super::load::{self, Kind};
use super::{Figure, Options, Row, process};
use crate::host::process::step;
use crate::{Cluster, Component, Namespace, PodExt, Signal};

const PODS_A_NODE: usize = 10;
const GIB: u64 = 4;

pub async fn run(options: &Options) -> Result<Vec<Figure>> {
    // Without the guard, a namespace that has not opted in takes the ready-made pods as they are.
    let cluster = fleet::spec(options, false).set("requireOptIn=false").start().await?;
    let (admitted, bypassed) = (cluster.namespace().await?, cluster.plain_namespace().await?);
    let empty = process::peak_mib(&cluster, "webhook").await?;
    let model = Model::admit(&cluster, &admitted).await?;
    // They have nothing to do here, and would only slow the filling.
    cluster.kill(Component::Scheduler).await?;
    cluster.kill(Component::ControllerManager).await?;

    let grow = async |nodes: std::ops::Range<usize>, markers: usize| {
        let what = format!("Adding {} nodes with {PODS_A_NODE} pods each", nodes.len());
        step(what, load::side_by_side(nodes, async |n| model.fill(&cluster, &bypassed, n).await)).await?;
        // A replica that has seen this waiting pod has seen those before it.
        let marker = load::pod(Kind::Sharing, &format!("marker-{markers}"), 1).on_node("nowhere");
        admitted.create(&marker).await?;
        wait_until_seen(&cluster, markers).await?;
        process::peak_mib(&cluster, "webhook").await
    };
    let nodes = options.scaled(1000);
    let watched = grow(1..nodes + 1, 1).await?;
    step("Restarting the webhook", restart(&cluster)).await?;
    let listed = process::peak_mib(&cluster, "webhook").await?;
    let small = watched.max(listed);
    let large = grow(nodes + 1..5 * nodes + 1, 2).await?;

    let what = format!("Webhook's peak memory, {nodes} nodes and {} pods", nodes * PODS_A_NODE);
    let peaks = [("empty_mib", empty), ("after_watching_mib", watched), ("after_restart_mib", listed)];
    let growth = [("large_mib", large), ("small_mib", small)];
    Ok(vec![
        Figure::new(Row::WebhookMemory, what, small, "MiB").at_most(40.0).with(peaks),
        Figure::ratio(Row::WebhookMemory, "Webhook's peak memory, at five times both", growth).at_most(5.0),
    ])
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

    async fn fill(&self, cluster: &Cluster, namespace: &Namespace, number: usize) -> Result<()> {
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
            pod["metadata"]["annotations"] =
                serde_json::to_value(annotations::of(&synthetic.name, &ledger.spec.cards, &held, Unit::GiB))?;
            let answer =
                load::post(cluster, &format!("/api/v1/namespaces/{}/pods", namespace.name), &pod).await?;
            let created: PartialObjectMeta<Pod> = serde_json::from_str(&answer)?;
            held.pod = Some(PodRef { uid: created.uid().context("the pod has no UID")?, ..started });
            ledger.spec.reservations.push(held);
        }
        fleet::add_ledger(cluster, ledger).await
    }
}

async fn wait_until_seen(cluster: &Cluster, markers: usize) -> Result<()> {
    let seen = async || {
        for replica in cluster.product_pods("webhook").await? {
            cluster.http_get(&replica, "/readyz").await?;
            let metrics = cluster.http_get(&replica, "/metrics").await?;
            let wanted = format!("vramshare_waiting_pods {markers}");
            ensure!(metrics.lines().any(|line| line == wanted), "{} is behind", replica.name_any());
        }
        Ok(())
    };
    cluster.wait_for("the replicas to see every pod", seen).await
}

/// A new replica lists everything, which could take more memory than following the watches did.
async fn restart(cluster: &Cluster) -> Result<()> {
    cluster.signal_webhooks(Signal::SIGKILL).await?;
    let is_back = async || {
        for replica in cluster.product_pods("webhook").await? {
            let mut containers = replica.status.iter().flat_map(|it| &it.container_statuses).flatten();
            let is_new = containers.any(|container| container.restart_count > 0);
            ensure!(is_new && replica.is_ready(), "{} is not back", replica.name_any());
        }
        Ok(())
    };
    cluster.wait_for("the replicas to restart", is_back).await?;
    wait_until_seen(cluster, 1).await
}
