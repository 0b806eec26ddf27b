//! Where persistent volumes can be used.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::{
        core::v1::{NodeSelectorRequirement, NodeSelectorTerm, PersistentVolume, PersistentVolumeClaim},
        storage::v1::StorageClass,
    },
    apimachinery::pkg::api::resource::Quantity,
};
use kube_core::{ResourceExt, Selector, SelectorExt};

use super::{Constraints, Labels};
use crate::quantity;

/// The provisioner of a class whose volumes are made by hand, as local ones are.
const NO_PROVISIONER: &str = "kubernetes.io/no-provisioner";
/// The scheduler keeps a volume that has these labels to the nodes that have the same.
const TOPOLOGY: [&str; 2] = ["topology.kubernetes.io/zone", "topology.kubernetes.io/region"];

#[derive(Clone, Debug, Default)]
pub struct Volumes {
    /// By `namespace/name`.
    pub(super) claims: BTreeMap<String, VolumeClaim>,
    pub(super) volumes: BTreeMap<String, Volume>,
    pub(super) classes: BTreeMap<String, Class>,
}

/// The nodes that match any of these terms. With no terms, all nodes.
#[derive(Clone, Debug, Default)]
pub struct Reach(pub Vec<NodeSelectorTerm>);

/// What a volume offers, or a claim needs.
#[derive(Clone, Debug)]
struct Storage {
    class: Option<String>,
    bytes: u64,
    access_modes: Vec<String>,
    is_block: bool,
}

#[derive(Clone, Debug)]
pub(super) struct VolumeClaim {
    volume: Option<String>,
    /// The node for which a volume is being made.
    selected_node: Option<String>,
    needs: Storage,
    selector: Option<Selector>,
}

#[derive(Clone, Debug)]
pub(super) struct Volume {
    reach: Reach,
    /// `None` once it has been bound.
    free: Option<Box<FreeVolume>>,
}

#[derive(Clone, Debug)]
struct FreeVolume {
    storage: Storage,
    labels: Labels,
    /// The only claim that may have it, as `namespace/name`.
    kept_for: Option<String>,
}

#[derive(Clone, Debug)]
pub(super) struct Class {
    waits_for_pod: bool,
    provisions: bool,
    reach: Reach,
}

impl Storage {
    fn new(
        class: Option<String>,
        amounts: Option<BTreeMap<String, Quantity>>,
        access_modes: Option<Vec<String>>,
        volume_mode: Option<String>,
    ) -> Self {
        Self {
            class,
            bytes: amounts.and_then(|it| quantity::units(&it.get("storage")?.0).ok()).unwrap_or(0),
            access_modes: access_modes.unwrap_or_default(),
            is_block: volume_mode.as_deref() == Some("Block"),
        }
    }
}

impl From<&PersistentVolumeClaim> for VolumeClaim {
    fn from(claim: &PersistentVolumeClaim) -> Self {
        let spec = claim.spec.clone().unwrap_or_default();
        let requests = spec.resources.and_then(|it| it.requests);
        Self {
            volume: spec.volume_name.filter(|name| !name.is_empty()),
            selected_node: claim.annotations().get("volume.kubernetes.io/selected-node").cloned(),
            needs: Storage::new(spec.storage_class_name, requests, spec.access_modes, spec.volume_mode),
            selector: spec.selector.and_then(|selector| selector.try_into().ok()),
        }
    }
}

impl From<&PersistentVolume> for Volume {
    fn from(volume: &PersistentVolume) -> Self {
        let spec = volume.spec.clone().unwrap_or_default();
        let by_labels = || {
            let rule = |key: &&str| Some(is_in(key, volume.labels().get(*key)?.split("__")));
            let rules: Vec<_> = TOPOLOGY.iter().filter_map(rule).collect();
            // A node that has no such labels may use any volume.
            let unlabelled = TOPOLOGY.map(|key| NodeSelectorRequirement {
                key: key.into(),
                operator: "DoesNotExist".into(),
                values: None,
            });
            if rules.is_empty() { Vec::new() } else { vec![term(rules), term(unlabelled.into())] }
        };
        let required = spec.node_affinity.and_then(|affinity| affinity.required);
        let is_available = volume.status.as_ref().is_some_and(|it| it.phase.as_deref() == Some("Available"));
        let free = is_available.then(|| FreeVolume {
            storage: Storage::new(
                spec.storage_class_name,
                spec.capacity,
                spec.access_modes,
                spec.volume_mode,
            ),
            labels: volume.labels().clone(),
            kept_for: spec.claim_ref.and_then(|it| Some(format!("{}/{}", it.namespace?, it.name?))),
        });
        Self {
            reach: Reach(required.map_or_else(by_labels, |it| it.node_selector_terms)),
            free: free.map(Box::new),
        }
    }
}

impl From<&StorageClass> for Class {
    fn from(class: &StorageClass) -> Self {
        let terms = class.allowed_topologies.iter().flatten().map(|topology| {
            let rules = topology.match_label_expressions.iter().flatten();
            term(rules.map(|rule| is_in(&rule.key, &rule.values)).collect())
        });
        Self {
            waits_for_pod: class.volume_binding_mode.as_deref() == Some("WaitForFirstConsumer"),
            provisions: class.provisioner != NO_PROVISIONER,
            reach: Reach(terms.collect()),
        }
    }
}

fn term(rules: Vec<NodeSelectorRequirement>) -> NodeSelectorTerm {
    NodeSelectorTerm { match_expressions: Some(rules), match_fields: None }
}

fn is_in(key: &str, values: impl IntoIterator<Item: Into<String>>) -> NodeSelectorRequirement {
    let values = Some(values.into_iter().map(Into::into).collect());
    NodeSelectorRequirement { key: key.to_owned(), operator: "In".into(), values }
}

impl FreeVolume {
    fn suits(&self, key: &str, claim: &VolumeClaim) -> bool {
        let (has, needs) = (&self.storage, &claim.needs);
        (&has.class, has.is_block) == (&needs.class, needs.is_block)
            && has.bytes >= needs.bytes
            && needs.access_modes.iter().all(|mode| has.access_modes.contains(mode))
            && claim.selector.as_ref().is_none_or(|selector| selector.matches(&self.labels))
            && self.kept_for.as_ref().is_none_or(|only| only == key)
    }
}

impl Volumes {
    pub fn has_claim(&self, namespace: &str, name: &str) -> bool {
        self.claims.contains_key(&format!("{namespace}/{name}"))
    }

    /// The reach of each of a pod's claims. `None` for a claim that the pod must wait for, wherever it goes.
    pub fn reaches<'a>(&self, namespace: &str, pod: &'a Constraints) -> Vec<(&'a str, Option<Reach>)> {
        let made = pod.later_claims.iter().filter(|name| self.has_claim(namespace, name));
        let names = pod.claims.iter().chain(made);
        names.map(|name| (name.as_str(), self.reach(&format!("{namespace}/{name}")))).collect()
    }

    fn reach(&self, key: &str) -> Option<Reach> {
        let claim = self.claims.get(key)?;
        if let Some(volume) = &claim.volume {
            return Some(self.volumes.get(volume)?.reach.clone());
        }
        if let Some(node) = &claim.selected_node {
            let match_fields = Some(vec![is_in("metadata.name", [node])]);
            return Some(Reach(vec![NodeSelectorTerm { match_expressions: None, match_fields }]));
        }
        let class = self.classes.get(claim.needs.class.as_ref()?).filter(|class| class.waits_for_pod)?;
        if class.provisions {
            return Some(class.reach.clone());
        }
        let suitable =
            self.volumes.values().filter(|it| it.free.as_ref().is_some_and(|it| it.suits(key, claim)));
        suitable.map(|volume| volume.reach.clone()).reduce(|Reach(mut terms), Reach(more)| {
            if terms.is_empty() || more.is_empty() {
                terms.clear()
            } else {
                terms.extend(more)
            }
            Reach(terms)
        })
    }

    /// Whether the scheduler has chosen `node` and is waiting for a volume to be made, which can take minutes.
    pub fn is_provisioning(&self, namespace: &str, pod: &Constraints, node: &str) -> bool {
        let names = pod.claims.iter().chain(&pod.later_claims);
        let mut claims = names.filter_map(|name| self.claims.get(&format!("{namespace}/{name}")));
        claims.any(|claim| claim.volume.is_none() && claim.selected_node.as_deref() == Some(node))
    }
}
