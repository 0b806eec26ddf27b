//! The node affinity that steers a pod, and leaves it ways out.
//!
//! Affinity cannot change after creation, so a plain pin would strand a pod whose node is cordoned or fills up.
//! A pod gets up to two terms, of which one must match:
//!
//! - reserved: the node chosen at admission, unless it has been revoked for this pod;
//! - invited: any node that is labelled for this pod later.
//!
//! Pods of earlier releases may have a third, the open term, which matches a node that lacks `vramshare.io/invite-only`.
//! Every GPU node has that label, so those pods go by the first two as well.
//!
//! Karpenter ignores pods that select on the hostname and drops terms from the front, hence our own node label
//! and this order. Each of our terms is added to each of the user's, so the copies that hold the invitation give the
//! user's back.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{NodeAffinity, NodeSelectorRequirement, NodeSelectorTerm, PodSpec};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::names::{label, node_label_value};

pub const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
pub const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";

/// Which of our affinity terms a pod has.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Terms {
    /// The node of the reserved term, if there was room at admission.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pin: Option<String>,
    /// Absent only on a pod created with `nodeName`, which has no terms at all.
    pub invited: bool,
    /// Set only by earlier releases.
    pub open: bool,
}

impl Terms {
    /// Whether a node with these labels passes the terms of the pod that has this id.
    pub fn matches(&self, id: &str, node: &str, labels: &BTreeMap<String, String>) -> bool {
        let has = |key: &str| labels.contains_key(key);
        !self.invited
            || (self.is_pinned_to(node) && has(label::NODE) && !has(&label::revoked(id)))
            || has(&label::invited(id))
    }

    pub fn is_pinned_to(&self, node: &str) -> bool {
        self.pin.as_deref() == Some(node)
    }

    /// Reads the id and the terms back from a pod's affinity. The pin is the node's label, which is its name unless
    /// that is very long.
    pub fn of(spec: &PodSpec) -> Option<(String, Self)> {
        let nodes = spec.affinity.as_ref()?.node_affinity.as_ref()?;
        let terms = &nodes.required_during_scheduling_ignored_during_execution.as_ref()?.node_selector_terms;
        let all = || terms.iter().flat_map(rules);
        let id = all().find_map(|rule| rule.key.strip_prefix(label::INVITED_PREFIX))?;
        let reserved = terms.iter().find(|term| rules(term).any(|rule| rule.key == label::revoked(id)));
        let pin = reserved
            .and_then(|term| rules(term).rfind(|rule| rule.key == label::NODE)?.values.as_ref()?.first());
        let open = all().any(|rule| rule.key == label::INVITE_ONLY);
        Some((id.to_owned(), Self { pin: pin.cloned(), invited: true, open }))
    }

    /// Adds the terms to a pod's spec. That is JSON, so that fields newer than our types are left alone.
    pub fn add_to(&self, spec: &mut Value, id: &str) {
        if !self.invited {
            return;
        }
        let rule = |key: &str, operator: &str| json!({"key": key, "operator": operator});
        let reserved = self.pin.as_ref().map(|node| {
            let is_node = json!({"key": label::NODE, "operator": "In", "values": [node_label_value(node)]});
            vec![is_node, rule(&label::revoked(id), "DoesNotExist")]
        });
        let particular: Vec<_> =
            reserved.into_iter().chain([vec![rule(&label::invited(id), "Exists")]]).collect();
        let open = self.open.then(|| vec![rule(label::INVITE_ONLY, "DoesNotExist")]);

        let affinity = &mut spec["affinity"]["nodeAffinity"];
        let own = match affinity.get(REQUIRED).filter(|required| !required.is_null()) {
            // A term with no rules matches no node. Adding ours to it would widen it.
            Some(required) => {
                let terms = required["nodeSelectorTerms"].as_array().into_iter().flatten();
                terms.filter(|term| has_rules(term)).cloned().collect()
            }
            None => vec![json!({})],
        };
        let mut terms = Vec::new();
        for rules in particular.iter().chain(&open) {
            for mut term in own.iter().cloned() {
                append(&mut term["matchExpressions"], rules.iter().cloned());
                terms.push(term);
            }
        }
        if !terms.is_empty() {
            affinity[REQUIRED]["nodeSelectorTerms"] = terms.into();
        }
        if self.open {
            let preferences = particular
                .iter()
                .map(|rules| json!({"weight": 100, "preference": {"matchExpressions": rules}}));
            append(&mut affinity[PREFERRED], preferences);
        }
    }
}

/// Appends to a list that may be absent.
pub(crate) fn append(list: &mut Value, items: impl IntoIterator<Item = Value>) {
    match list.as_array_mut() {
        Some(list) => list.extend(items),
        None => *list = items.into_iter().collect(),
    }
}

fn rules(term: &NodeSelectorTerm) -> impl DoubleEndedIterator<Item = &NodeSelectorRequirement> {
    term.match_expressions.iter().flatten()
}

/// Whether a node selector term has any rule. One that has none matches no node.
fn has_rules(term: &Value) -> bool {
    ["matchExpressions", "matchFields"]
        .iter()
        .any(|key| term[key].as_array().is_some_and(|rules| !rules.is_empty()))
}

/// A pod's node affinity as its author wrote it.
pub(crate) fn without_our_terms(mut affinity: NodeAffinity) -> NodeAffinity {
    let has = |term: &NodeSelectorTerm, prefix| rules(term).any(|rule| rule.key.starts_with(prefix));
    let is_invitation = |term: &NodeSelectorTerm| has(term, label::INVITED_PREFIX);
    let required = &mut affinity.required_during_scheduling_ignored_during_execution;
    let terms = required.as_mut().map(|required| &mut required.node_selector_terms);
    let Some(terms) = terms.filter(|terms| terms.iter().any(is_invitation)) else { return affinity };
    terms.retain(is_invitation);
    for rules in terms.iter_mut().flat_map(|term| &mut term.match_expressions) {
        rules.retain(|rule| !rule.key.starts_with(label::INVITED_PREFIX));
    }
    if terms.iter().any(is_empty) {
        *required = None;
    }
    if let Some(preferred) = &mut affinity.preferred_during_scheduling_ignored_during_execution {
        preferred.retain(|it| !is_invitation(&it.preference) && !has(&it.preference, label::REVOKED_PREFIX));
    }
    affinity
}

pub(crate) fn is_empty(term: &NodeSelectorTerm) -> bool {
    [&term.match_expressions, &term.match_fields].into_iter().flatten().all(Vec::is_empty)
}
