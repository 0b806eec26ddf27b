//! What the tests of asking, booking and moving have in common.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{Api, ResourceExt};
use serde_json::json;
use vramshare_dev::{Cluster, ClusterSpec, Namespace, NodeSpec, PodExt, TestPod};
use vramshare_shared::api::GpuNode;

pub const CONDITION: &str = "vramshare.io/Reserved";
pub const RESERVED_NODE: &str = "vramshare.io/reserved-node";
pub const HIGH: &str = r#"{"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "high"}, "value": 1000}"#;

/// Node `t4` with four cards of 15 GiB, of which 1 and 3 are joined by NVLink, and node `a100` with two of 40 GiB.
pub fn mixed() -> ClusterSpec {
    let t4 = NodeSpec::new("t4").cards(4, "Tesla T4", 15360).driver(|driver| {
        for (from, to) in [(1, 3), (3, 1)] {
            driver.cards[from].nvlinks = vec![nvml_sim::Link::Card { uuid: driver.cards[to].uuid.clone() }];
        }
    });
    let a100 = NodeSpec::new("a100").cards(2, "NVIDIA A100-SXM4-40GB", 40960);
    ClusterSpec::new([t4, a100]).set("spellings.hami=true").set("spellings.kai=true")
}

pub fn sized(name: impl Into<String>, gib: u64) -> TestPod {
    TestPod::new(name).gpu_mem(&format!("{gib}Gi"))
}

pub fn many(count: usize, pod: impl Fn(String) -> TestPod) -> impl Iterator<Item = TestPod> {
    (0..count).map(move |n| pod(format!("p{n}")))
}

pub async fn ledger(cluster: &Cluster, node: &str) -> Result<GpuNode> {
    Ok(Api::all(cluster.client()).get(node).await?)
}

/// The MiB booked on each card of a node.
pub async fn booked(cluster: &Cluster, node: &str) -> Result<Vec<u64>> {
    let spec = ledger(cluster, node).await?.spec;
    Ok(spec.cards.iter().map(|card| spec.booked(card).get()).collect())
}

/// The UUIDs that a pod's first container really received.
pub async fn received(cluster: &Cluster, pod: &Pod) -> Result<String> {
    let container = &pod.spec.as_ref().context("a pod has a spec")?.containers[0].name;
    cluster
        .container_env(pod, container)
        .await?
        .remove("NVIDIA_VISIBLE_DEVICES")
        .context("it was given no card")
}

/// Checks that each running pod has the cards that the ledger holds for it and that its annotation names. Returns
/// how many pods are on each.
pub async fn check_cards(
    cluster: &Cluster,
    namespace: &Namespace,
    pods: &[Pod],
) -> Result<BTreeMap<String, usize>> {
    let mut counts = BTreeMap::new();
    for pod in pods {
        let (name, given) = (pod.name_any(), received(cluster, pod).await?);
        let spec = ledger(cluster, pod.node().context("it is not bound")?).await?.spec;
        let held =
            spec.reservations.iter().find(|held| held.uid() == pod.uid().as_deref()).context("not booked")?;
        let mut uuids: Vec<_> = given.split(',').collect();
        uuids.sort();
        ensure!(held.cards.keys().eq(uuids), "{name} has {given}, and the ledger says {:?}", held.cards);
        namespace.wait_for_pod(&name, "name its card", |pod| pod.booked_uuid() == Some(&given)).await?;
        *counts.entry(given).or_default() += 1;
    }
    Ok(counts)
}

/// Whether the pod is unbound, and its condition says `why`.
pub fn waits(pod: &Pod, why: &str) -> bool {
    let says = |message: &String| message.contains(why);
    pod.node().is_none()
        && pod.condition(CONDITION).is_some_and(|c| c.status == "False" && c.message.iter().any(says))
}

pub async fn wait_for_waiting(
    cluster: &Cluster,
    namespace: &Namespace,
    count: usize,
    why: &str,
) -> Result<()> {
    let check = async || {
        let waiting = namespace.pods().await?.iter().filter(|pod| waits(pod, why)).count();
        ensure!(waiting == count, "{waiting} do");
        Ok(())
    };
    cluster.wait_for(&format!("{count} pods to wait, saying `{why}`"), check).await
}

pub async fn wait_for_clean_ledgers(cluster: &Cluster) -> Result<()> {
    cluster.wait_for_empty_ledger().await?;
    let check = async || {
        let nodes = cluster.api::<Node>().list(&Default::default()).await?;
        let left: Vec<_> = nodes
            .iter()
            .flat_map(|node| node.labels().keys())
            .filter(|key| key.contains(".vramshare.io/"))
            .collect();
        ensure!(left.is_empty(), "these remain: {left:?}");
        Ok(())
    };
    cluster.wait_for("the invitations and revocations to go", check).await
}

/// Changes the sizes of a node's cards, and waits until the webhook places by them.
pub async fn resize(cluster: &Cluster, node: &str, mib: [u64; 2]) -> Result<()> {
    cluster
        .node(node)
        .edit_driver(|driver| driver.cards.iter_mut().zip(mib).for_each(|(card, mib)| card.mib = mib))?;
    let (nodes, total) = (cluster.api::<Node>(), vramshare_shared::Mib::new(mib.iter().sum()).quantity());
    let check = async || {
        let status = json!(nodes.get(node).await?.status);
        ensure!(status["allocatable"]["vramshare.io/gpu-mem"] == total, "it has {}", status["allocatable"]);
        ensure!(
            status["allocatable"]["aliyun.com/gpu-mem"]
                == mib.iter().map(|mib| mib / 1024).sum::<u64>().to_string()
        );
        ensure!(status["allocatable"]["vramshare.io/share"] != "0");
        ensure!(ledger(cluster, node).await?.spec.agent.state == vramshare_shared::api::AgentState::Serving);
        Ok(())
    };
    cluster.wait_for("the new cards to be published", check).await
}

/// Creates a pod that must be denied, and returns the message.
pub async fn denial(namespace: &Namespace, pod: &TestPod) -> Result<String> {
    Ok(format!("{:#}", namespace.create(pod).await.err().context("the pod was admitted")?))
}
