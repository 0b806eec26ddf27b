//! Where persistent volumes can be used.

use std::collections::BTreeMap;

use k8s_openapi::api::{
    core::v1::{NodeSelectorRequirement, NodeSelectorTerm, PersistentVolume, PersistentVolumeClaim},
    storage::v1::StorageClass,
};

use super::Constraints;

#[derive(Clone, Debug, Default)]
pub struct Volumes {
    /// By `namespace/name`.
    pub claims: BTreeMap<String, Claim>,
    pub volumes: BTreeMap<String, Reach>,
    pub classes: BTreeMap<String, Class>,
}

/// The nodes that match any of these terms. With no terms, all nodes.
#[derive(Clone, Debug, Default)]
pub struct Reach(pub Vec<NodeSelectorTerm>);

#[derive(Clone, Debug)]
pub struct Claim {
    volume: Option<String>,
    class: Option<String>,
    /// The node for which a volume is being made.
    selected_node: Option<String>,
}

#[derive(Clone, Debug)]
pub struct Class {
    waits_for_pod: bool,
    reach: Reach,
}

impl From<&PersistentVolumeClaim> for Claim {
    fn from(claim: &PersistentVolumeClaim) -> Self {
        let (spec, annotations) = (claim.spec.as_ref(), claim.metadata.annotations.as_ref());
        Self {
            volume: spec.and_then(|spec| spec.volume_name.clone()).filter(|name| !name.is_empty()),
            class: spec.and_then(|spec| spec.storage_class_name.clone()),
            selected_node: annotations.and_then(|all| all.get("volume.kubernetes.io/selected-node").cloned()),
        }
    }
}

impl From<&PersistentVolume> for Reach {
    fn from(volume: &PersistentVolume) -> Self {
        let required = volume.spec.as_ref().and_then(|spec| spec.node_affinity.as_ref()?.required.as_ref());
        Self(required.map(|required| required.node_selector_terms.clone()).unwrap_or_default())
    }
}

impl From<&StorageClass> for Class {
    fn from(class: &StorageClass) -> Self {
        let terms = class.allowed_topologies.iter().flatten().map(|topology| {
            let rules =
                topology.match_label_expressions.iter().flatten().map(|rule| is_in(&rule.key, &rule.values));
            NodeSelectorTerm { match_expressions: Some(rules.collect()), match_fields: None }
        });
        Self {
            waits_for_pod: class.volume_binding_mode.as_deref() == Some("WaitForFirstConsumer"),
            reach: Reach(terms.collect()),
        }
    }
}

fn is_in(key: &str, values: &[String]) -> NodeSelectorRequirement {
    NodeSelectorRequirement { key: key.to_owned(), operator: "In".into(), values: Some(values.to_vec()) }
}

impl Volumes {
    fn claim(&self, namespace: &str, name: &str) -> Option<&Claim> {
        self.claims.get(&format!("{namespace}/{name}"))
    }

    /// The reach of each of a pod's claims. `None` for a claim that the pod must wait for, wherever it goes.
    pub fn reaches<'a>(&self, namespace: &str, pod: &'a Constraints) -> Vec<(&'a str, Option<Reach>)> {
        let made = pod.later_claims.iter().filter(|name| self.claim(namespace, name).is_some());
        let reach = |claim: &Claim| match (&claim.volume, &claim.selected_node) {
            (Some(volume), _) => self.volumes.get(volume).cloned(),
            (None, Some(node)) => {
                let match_fields = Some(vec![is_in("metadata.name", std::slice::from_ref(node))]);
                Some(Reach(vec![NodeSelectorTerm { match_expressions: None, match_fields }]))
            }
            (None, None) => {
                let class = self.classes.get(claim.class.as_ref()?)?;
                class.waits_for_pod.then(|| class.reach.clone())
            }
        };
        pod.claims
            .iter()
            .chain(made)
            .map(|name| (name.as_str(), self.claim(namespace, name).and_then(reach)))
            .collect()
    }

    /// Whether the scheduler has chosen `node` and is waiting for a volume to be made, which can take minutes.
    pub fn is_provisioning(&self, namespace: &str, pod: &Constraints, node: &str) -> bool {
        let mut claims =
            pod.claims.iter().chain(&pod.later_claims).filter_map(|name| self.claim(namespace, name));
        claims.any(|claim| claim.volume.is_none() && claim.selected_node.as_deref() == Some(node))
    }
}
