//! A pod that stands for some waiting pods before an autoscaler. No scheduler serves it, so it never runs.

use std::collections::{BTreeMap, HashMap};

use itertools::Itertools;
use k8s_openapi::api::core::v1::{NodeSelectorRequirement, Toleration};
use serde_json::{Value, json};

use super::pool::HOSTNAME;
use crate::{
    Pool,
    cluster::{PodFacts, Resources},
    names::{PLACEHOLDERS, label, resource},
    text::digest,
};

/// The imagined node of a placeholder whose pods must keep away from others.
const APART: &str = "placeholder.vramshare.io/node";
/// Every DaemonSet's pod has it. cluster-autoscaler puts those on the nodes that it imagines.
const OF_DAEMON_SET: &str = "pod-template-generation";

#[derive(Clone, Debug, PartialEq)]
pub struct Placeholder {
    /// It follows from the rest, so one that is still wanted stays, and its age counts with the autoscaler.
    pub name: String,
    /// The Pod, but for its name.
    pub manifest: Value,
    /// The UIDs of the pods that it stands for.
    pub pods: Vec<String>,
}

impl Placeholder {
    pub(super) fn new(
        pool: &Pool,
        requirements: &[NodeSelectorRequirement],
        pods: &[&PodFacts],
        cards: usize,
        node: usize,
    ) -> Self {
        let waiting = || pods.iter().filter_map(|pod| pod.unbound());
        let mut sum = Resources::default();
        pods.iter().for_each(|pod| sum.add(&pool.declared_of(&pod.resources)));
        let mut limits: BTreeMap<_, _> =
            sum.other.iter().map(|(name, amount)| (name.as_str(), amount.to_string())).collect();
        limits.insert(resource::NVIDIA_GPU, cards.to_string());
        let requests = json!({"cpu": format!("{}m", sum.cpu_milli), "memory": sum.memory_bytes.to_string()});

        let is_common =
            |toleration: &&Toleration| waiting().all(|it| it.constraints.tolerations.contains(toleration));
        let tolerations =
            waiting().take(1).flat_map(|it| &it.constraints.tolerations).filter(is_common).collect_vec();
        let class =
            pods.iter().max_by_key(|pod| pod.priority).and_then(|pod| pod.unbound()?.priority_class.as_ref());

        // A node's `nvidia.com/gpu` is never used up, so without this a full node would seem to have every card free.
        let rule = |key: &str, operator: &str| json!({"key": key, "operator": operator});
        let away_from = |rules: Value| json!({"topologyKey": HOSTNAME, "namespaceSelector": {}, "labelSelector": {"matchExpressions": rules}});
        let mut repelled =
            vec![away_from(json!([rule(label::RESERVATION, "Exists"), rule(OF_DAEMON_SET, "DoesNotExist")]))];
        let mut labels = json!({"app.kubernetes.io/name": "vramshare-placeholder", "app.kubernetes.io/instance": pool.name});
        if pods.iter().any(|pod| {
            !pod.ports.is_empty() || pod.anti_affinity.iter().any(|term| term.topology_key == HOSTNAME)
        }) {
            labels[APART] = node.to_string().into();
            repelled.push(away_from(json!([rule(APART, "Exists"), {"key": APART, "operator": "NotIn", "values": [labels[APART]]}])));
        }
        let mut affinity =
            json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": repelled}});
        if !requirements.is_empty() {
            let terms = json!({"nodeSelectorTerms": [{"matchExpressions": requirements}]});
            affinity["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"] = terms;
        }
        let manifest = json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"namespace": PLACEHOLDERS, "labels": labels},
            "spec": {
                "schedulerName": "vramshare-placeholder",
                "priorityClassName": class,
                "nodeSelector": pool.node_selector,
                "tolerations": tolerations,
                "affinity": affinity,
                "automountServiceAccountToken": false,
                "securityContext": {"runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}},
                "containers": [{
                    "name": "placeholder",
                    "image": "localhost/never-pulled",
                    "resources": {"requests": requests, "limits": limits},
                    "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
                }],
            },
        });
        let name = format!("{}-{:08x}", pool.name, digest([&*manifest.to_string()]) >> 32);
        Self { name, manifest, pods: pods.iter().map(|pod| pod.uid.clone()).collect() }
    }

    /// Numbers those that are alike.
    pub(super) fn named(placeholders: impl Iterator<Item = Self>) -> Vec<Self> {
        let mut alike = HashMap::new();
        let number = |it: Self| {
            let count = alike.entry(it.name.clone()).and_modify(|count| *count += 1).or_insert(0_usize);
            Self { name: format!("{}-{count}", it.name), ..it }
        };
        placeholders.map(number).collect()
    }
}
