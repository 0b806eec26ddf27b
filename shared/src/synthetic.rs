//! Nodes and pods that are in no cluster, for asking where pods would go.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use k8s_openapi::{
    api::core::v1::{Node, NodeCondition, NodeStatus},
    apimachinery::pkg::{api::resource::Quantity, apis::meta::v1::ObjectMeta},
};

use crate::{
    Mib,
    api::{Agent, AgentState, Card, GpuNode, GpuNodeSpec, Request, feature},
    cluster::{Cluster, PodFacts, Resources, Sharing, Unbound},
    ledger::Placement,
    names::{label, node_label_value, resource},
    text::digest,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SyntheticNode {
    pub name: String,
    pub cpu_milli: u64,
    pub memory: Mib,
    pub max_pods: u64,
    /// The model and the capacity of each card.
    pub cards: Vec<(String, Mib)>,
}

impl SyntheticNode {
    pub fn capacity(&self) -> Mib {
        self.cards.iter().map(|(_, capacity)| *capacity).sum()
    }

    /// The Node as it is once its agent serves and the reconciler has seen to it.
    pub fn node(&self) -> Node {
        let mut labels = BTreeMap::new();
        let mut amounts = vec![
            ("cpu", format!("{}m", self.cpu_milli)),
            ("memory", self.memory.quantity()),
            ("pods", self.max_pods.to_string()),
        ];
        if !self.cards.is_empty() {
            labels.insert(label::NODE.to_owned(), node_label_value(&self.name));
            labels.insert(label::INVITE_ONLY.to_owned(), "true".to_owned());
            amounts.extend([
                (resource::GPU_MEM, self.capacity().quantity()),
                (resource::SHARE, self.max_pods.to_string()),
                (resource::ALIYUN_COUNT, self.cards.len().to_string()),
            ]);
        }
        let amounts: BTreeMap<_, _> =
            amounts.into_iter().map(|(name, amount)| (name.to_owned(), Quantity(amount))).collect();
        let ready = NodeCondition { type_: "Ready".into(), status: "True".into(), ..Default::default() };
        Node {
            metadata: ObjectMeta {
                name: Some(self.name.clone()),
                labels: Some(labels),
                ..Default::default()
            },
            spec: None,
            status: Some(NodeStatus {
                capacity: Some(amounts.clone()),
                allocatable: Some(amounts),
                conditions: Some(vec![ready]),
                ..Default::default()
            }),
        }
    }

    /// Its ledger, with nothing reserved.
    pub fn ledger(&self) -> GpuNode {
        let card = |(index, (model, capacity)): (u32, &(String, Mib))| {
            let node = digest([self.name.as_str()]);
            Card {
                uuid: format!("GPU-{:08x}-0000-4000-8000-{:08x}{index:04x}", node >> 32, node as u32),
                index,
                minor: index,
                model: model.clone(),
                total_mib: *capacity,
                capacity_mib: *capacity,
                ..Default::default()
            }
        };
        let spec = GpuNodeSpec {
            agent: Agent {
                state: AgentState::Serving,
                features: feature::ALL.map(String::from).into(),
                ..Default::default()
            },
            cards: (0..).zip(&self.cards).map(card).collect(),
            ..Default::default()
        };
        GpuNode::new(&self.name, spec)
    }

    pub fn add_to(&self, cluster: &mut Cluster) {
        cluster.apply_node(&self.node());
        if !self.cards.is_empty() {
            cluster.apply_ledger(self.ledger());
        }
    }
}

/// A pod with no node and no constraints. Without a request it is no sharing pod.
pub fn pod(id: &str, resources: Resources, request: Option<Request>) -> PodFacts {
    let sharing = request.map(|request| {
        let shape = digest([format!("{:?}", (&resources, &request)).as_str()]);
        Box::new(Sharing {
            id: id.to_owned(),
            request: request.into(),
            terms: Default::default(),
            charged: Mib::ZERO,
            condition: None,
            unbound: Some(Box::new(Unbound { shape, ..Default::default() })),
            movable: None,
            stretching: None,
        })
    });
    PodFacts { uid: id.to_owned(), resources, sharing, ..Default::default() }
}

/// Enters a pod as reserved and bound. A pod without a request has a placement without cards.
pub fn settle(cluster: &mut Cluster, pod: PodFacts, placement: &Placement) {
    let pod = Arc::new(pod);
    if pod.sharing.is_some() {
        cluster.hold(&pod, placement, Timestamp::UNIX_EPOCH);
    }
    let mut pod = PodFacts { node: Some(placement.node.clone()), ..PodFacts::clone(&pod) };
    pod.sharing.iter_mut().for_each(|sharing| sharing.unbound = None);
    cluster.apply_pod(pod);
}
