//! A cluster with one real node, which runs the webhook, and many Node objects that have no machine.

use anyhow::Result;
use k8s_openapi::api::core::v1::Node;
use kube::api::PostParams;
use kube::{Api, ResourceExt};
use serde_json::json;
use vramshare_shared::Mib;
use vramshare_shared::api::GpuNode;
use vramshare_shared::names::{PREFIX, resource};
use vramshare_shared::synthetic::SyntheticNode;

use super::Options;
use super::load::{Kind, PLAIN_RESOURCE, side_by_side};
use super::side::Side;
use super::stand_in::StandIns;
use crate::host::process::step;
use crate::local::control_plane::{API_SERVER, CONTROLLER_MANAGER};
use crate::{Cluster, ClusterSpec, NodeSpec};

pub const REAL_NODE: &str = "real";
pub const CARDS: usize = 8;
pub const CARD_GIB: u64 = 16;
const MODEL: &str = "Tesla T4";
/// What is off by default.
const FEATURES: &str = "spellings.hami=true,spellings.kai=true,spellings.nvidia=true";

/// The real node has cards and an agent only if `cards` says so.
pub fn spec(options: &Options, cards: bool) -> ClusterSpec {
    let node = NodeSpec::new(REAL_NODE);
    let node = if cards { node.cards(CARDS, MODEL, CARD_GIB * 1024) } else { node };
    beside(node).kubernetes(&options.kubernetes).release(true).set(FEATURES)
}

/// A cluster of this node, in which others need no kubelet.
pub fn beside(node: NodeSpec) -> ClusterSpec {
    ClusterSpec::new([node])
        // These would taint the nodes that send no heartbeat, and annotate each as the cluster grows.
        .flag(CONTROLLER_MANAGER, "--controllers=*,-nodelifecycle,-ttl")
        .flag(API_SERVER, "--disable-admission-plugins=TaintNodesByCondition")
}

/// One side of a comparison, with stand-ins for the kubelets and agents of so many nodes.
pub async fn start(options: &Options, kind: Kind, nodes: usize) -> Result<Side> {
    let spec = spec(options, false);
    let cluster = if kind == Kind::Plain { spec.without_install() } else { spec }.start().await?;
    let adding = async {
        side_by_side(0..nodes, async |number| add_node(&cluster, &synthetic(number), kind).await).await?;
        StandIns::start(&cluster, kind, nodes).await
    };
    let stand_ins = step(format!("Adding {nodes} nodes with stand-ins"), adding).await?;
    Ok(Side::new(cluster, kind).with(stand_ins))
}

pub fn synthetic(number: usize) -> SyntheticNode {
    SyntheticNode {
        name: format!("gpu-{number:04}"),
        cpu_milli: 96_000,
        memory: Mib::gib(384),
        max_pods: 110,
        cards: vec![(MODEL.to_owned(), Mib::gib(CARD_GIB)); CARDS],
    }
}

/// With the links that an agent reports for two sockets of four cards.
pub fn ledger(synthetic: &SyntheticNode) -> GpuNode {
    let mut ledger = synthetic.ledger();
    for (at, card) in ledger.spec.cards.iter_mut().enumerate() {
        let link = |other: usize| if other == at { 0 } else { 1 + u8::from(other / 4 == at / 4) };
        card.links = (0..CARDS).map(link).collect();
    }
    ledger
}

/// With a cloud's usual labels.
pub fn node(synthetic: &SyntheticNode, kind: Kind) -> Node {
    let mut node = synthetic.node();
    let labels = [
        ("kubernetes.io/hostname", synthetic.name.as_str()),
        ("kubernetes.io/arch", "amd64"),
        ("kubernetes.io/os", "linux"),
        ("beta.kubernetes.io/arch", "amd64"),
        ("beta.kubernetes.io/os", "linux"),
        ("node.kubernetes.io/instance-type", "gpu-8"),
        ("topology.kubernetes.io/region", "region-1"),
        ("topology.kubernetes.io/zone", "region-1a"),
    ];
    node.labels_mut().extend(labels.map(|(key, value)| (key.to_owned(), value.to_owned())));
    if kind == Kind::Plain {
        node.labels_mut().retain(|key, _| !key.starts_with(PREFIX));
        for list in node.status.iter_mut().flat_map(|it| [&mut it.capacity, &mut it.allocatable]).flatten() {
            let memory = list.remove(resource::GPU_MEM);
            list.retain(|name, _| !name.contains('/'));
            list.extend(memory.map(|amount| (PLAIN_RESOURCE.to_owned(), amount)));
        }
    }
    node
}

/// A GPU node and its ledger.
pub async fn add(cluster: &Cluster, synthetic: &SyntheticNode) -> Result<()> {
    add_node(cluster, synthetic, Kind::Sharing).await?;
    add_ledger(cluster, ledger(synthetic)).await
}

pub async fn add_node(cluster: &Cluster, synthetic: &SyntheticNode, kind: Kind) -> Result<()> {
    super::load::post(cluster, "/api/v1/nodes", &json!(node(synthetic, kind))).await.map(drop)
}

pub async fn add_ledger(cluster: &Cluster, ledger: GpuNode) -> Result<()> {
    let ledgers: Api<GpuNode> = cluster.api();
    Ok(ledgers.create(&PostParams::default(), &ledger.sealed()).await.map(drop)?)
}
