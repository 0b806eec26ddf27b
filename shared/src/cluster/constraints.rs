//! Where a pod's author lets it run, and would like it to.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::{
        NodeSelectorRequirement, NodeSelectorTerm, PodAffinityTerm, PodSpec, PreferredSchedulingTerm, Taint,
        Toleration,
    },
    apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement},
};
use kube_core::{Selector, SelectorExt};

use crate::api::affinity::{is_empty, without_our_terms};

pub type Labels = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Constraints {
    pub node_selector: Labels,
    /// The user's own terms, without ours.
    pub required_nodes: Option<Vec<NodeSelectorTerm>>,
    pub preferred_nodes: Vec<PreferredSchedulingTerm>,
    pub tolerations: Vec<Toleration>,
    pub affinity: Vec<PodTerm>,
    /// With weights; negative for anti-affinity.
    pub preferred_pods: Vec<(i64, PodTerm)>,
    pub spread: Vec<Spread>,
    pub claims: Vec<String>,
    /// The claims of ephemeral volumes, which are made only after the pod.
    pub later_claims: Vec<String>,
}

/// Some pods, and the node label that says what counts as being with them.
#[derive(Clone, Debug, PartialEq)]
pub struct PodTerm {
    pub topology_key: String,
    selector: Option<Selector>,
    namespaces: Vec<String>,
    namespace_selector: Option<Selector>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Spread {
    pub term: PodTerm,
    pub max_skew: i64,
    pub min_domains: usize,
    /// `DoNotSchedule`.
    pub required: bool,
    pub honours_affinity: bool,
    pub honours_taints: bool,
}

impl Constraints {
    pub fn of(spec: &PodSpec, name: &str, namespace: &str, labels: &Labels) -> Self {
        let affinity = spec.affinity.as_ref();
        let nodes = affinity.and_then(|a| a.node_affinity.clone()).map(without_our_terms).unwrap_or_default();
        let required = nodes.required_during_scheduling_ignored_during_execution;
        let with = affinity.and_then(|a| a.pod_affinity.as_ref());
        let without = affinity.and_then(|a| a.pod_anti_affinity.as_ref());
        let term = |term| PodTerm::of(term, namespace, labels);
        let likes =
            with.iter().flat_map(|a| &a.preferred_during_scheduling_ignored_during_execution).flatten();
        let dislikes =
            without.iter().flat_map(|a| &a.preferred_during_scheduling_ignored_during_execution).flatten();
        let weighted = likes.map(|like| (1, like)).chain(dislikes.map(|dislike| (-1, dislike)));
        let volumes = || spec.volumes.iter().flatten();

        let spread = spec.topology_spread_constraints.iter().flatten().map(|spread| Spread {
            term: PodTerm::of(
                &PodAffinityTerm {
                    label_selector: spread.label_selector.clone(),
                    match_label_keys: spread.match_label_keys.clone(),
                    topology_key: spread.topology_key.clone(),
                    ..Default::default()
                },
                namespace,
                labels,
            ),
            max_skew: spread.max_skew.into(),
            min_domains: spread.min_domains.unwrap_or(1).try_into().unwrap_or(1),
            required: spread.when_unsatisfiable == "DoNotSchedule",
            honours_affinity: spread.node_affinity_policy.as_deref() != Some("Ignore"),
            honours_taints: spread.node_taints_policy.as_deref() == Some("Honor"),
        });
        Self {
            node_selector: spec.node_selector.clone().unwrap_or_default(),
            required_nodes: required.map(|required| required.node_selector_terms),
            preferred_nodes: nodes.preferred_during_scheduling_ignored_during_execution.unwrap_or_default(),
            tolerations: spec.tolerations.clone().unwrap_or_default(),
            affinity: with
                .iter()
                .flat_map(|a| &a.required_during_scheduling_ignored_during_execution)
                .flatten()
                .map(term)
                .collect(),
            preferred_pods: weighted
                .map(|(sign, w)| (sign * i64::from(w.weight), term(&w.pod_affinity_term)))
                .collect(),
            spread: spread.collect(),
            claims: volumes()
                .flat_map(|v| &v.persistent_volume_claim)
                .map(|c| c.claim_name.clone())
                .collect(),
            later_claims: volumes()
                .filter(|v| v.ephemeral.is_some())
                .map(|v| format!("{name}-{}", v.name))
                .collect(),
        }
    }

    /// Whether a node passes the node selector and the required node affinity.
    pub fn selects(&self, node: &str, labels: &Labels) -> bool {
        self.node_selector.iter().all(|(key, value)| labels.get(key) == Some(value))
            && self
                .required_nodes
                .as_ref()
                .is_none_or(|terms| terms.iter().any(|t| term_matches(t, node, labels)))
    }

    pub fn tolerates(&self, taint: &Taint) -> bool {
        self.tolerations.iter().any(|toleration| {
            let is_or_unset =
                |set: &Option<String>, value: &str| set.as_ref().is_none_or(|s| s.is_empty() || s == value);
            let [ours, theirs] =
                [&toleration.value, &taint.value].map(|value| value.as_deref().unwrap_or_default());
            is_or_unset(&toleration.effect, &taint.effect)
                && is_or_unset(&toleration.key, &taint.key)
                && match toleration.operator.as_deref() {
                    Some("Exists") => true,
                    Some(operator @ ("Gt" | "Lt")) => compares(theirs, operator, ours),
                    _ => ours == theirs,
                }
        })
    }

    pub fn tolerates_cordon(&self) -> bool {
        self.tolerates(&Taint {
            key: "node.kubernetes.io/unschedulable".into(),
            effect: "NoSchedule".into(),
            ..Default::default()
        })
    }

    /// The first taint that keeps the pod off a node.
    pub fn barred_by<'a>(&self, taints: &'a [Taint]) -> Option<&'a Taint> {
        taints.iter().find(|taint| taint.effect != "PreferNoSchedule" && !self.tolerates(taint))
    }
}

/// As in the scheduler, an empty term matches no node.
pub fn term_matches(term: &NodeSelectorTerm, node: &str, labels: &Labels) -> bool {
    let holds = |rule: &NodeSelectorRequirement, value: Option<&str>| {
        let values = rule.values.as_deref().unwrap_or_default();
        let is_listed = value.is_some_and(|value| values.iter().any(|listed| listed == value));
        match rule.operator.as_str() {
            "In" => is_listed,
            "NotIn" => !is_listed,
            "Exists" => value.is_some(),
            "DoesNotExist" => value.is_none(),
            operator => {
                value.zip(values.first()).is_some_and(|(value, bound)| compares(value, operator, bound))
            }
        }
    };
    !is_empty(term)
        && term
            .match_expressions
            .iter()
            .flatten()
            .all(|rule| holds(rule, labels.get(&rule.key).map(String::as_str)))
        && term
            .match_fields
            .iter()
            .flatten()
            .all(|rule| rule.key == "metadata.name" && holds(rule, Some(node)))
}

fn compares(value: &str, operator: &str, bound: &str) -> bool {
    match (value.parse::<i64>(), operator, bound.parse::<i64>()) {
        (Ok(value), "Gt", Ok(bound)) => value > bound,
        (Ok(value), "Lt", Ok(bound)) => value < bound,
        _ => false,
    }
}

impl PodTerm {
    /// `namespace` and `labels` are those of the pod that has the term.
    pub fn of(term: &PodAffinityTerm, namespace: &str, labels: &Labels) -> Self {
        // The API server folds these keys into the selector, but only after admission.
        let with_keys = |mut selector: LabelSelector| {
            for (keys, operator) in [(&term.match_label_keys, "In"), (&term.mismatch_label_keys, "NotIn")] {
                for (key, value) in keys.iter().flatten().filter_map(|key| labels.get_key_value(key)) {
                    let (key, values) = (key.clone(), Some(vec![value.clone()]));
                    let rule = LabelSelectorRequirement { key, operator: operator.into(), values };
                    selector.match_expressions.get_or_insert_default().push(rule);
                }
            }
            selector
        };
        let mut namespaces = term.namespaces.clone().unwrap_or_default();
        if namespaces.is_empty() && term.namespace_selector.is_none() {
            namespaces.push(namespace.to_owned());
        }
        Self {
            topology_key: term.topology_key.clone(),
            selector: term.label_selector.clone().and_then(|selector| with_keys(selector).try_into().ok()),
            namespaces,
            namespace_selector: term.namespace_selector.clone().and_then(|selector| selector.try_into().ok()),
        }
    }

    /// Whether it selects a pod that has this namespace and these labels.
    pub(super) fn matches(
        &self,
        namespace: &str,
        labels: &Labels,
        namespaces: &BTreeMap<String, Labels>,
    ) -> bool {
        let by_labels = self.namespace_selector.as_ref();
        let in_scope = self.namespaces.iter().any(|name| name == namespace)
            || by_labels.is_some_and(|s| s.matches(namespaces.get(namespace).unwrap_or(&Labels::new())));
        in_scope && self.selector.as_ref().is_some_and(|selector| selector.matches(labels))
    }
}
