//! The node affinity that steers a pod, and leaves it ways out.
//!
//! Affinity cannot change after creation, so a plain pin would strand a pod whose node is cordoned or fills up.
//! A pod gets up to three terms, of which one must match:
//!
//! - reserved: the node chosen at admission, unless it has been revoked for this pod;
//! - invited: any node that is labelled for this pod later;
//! - open: any node that is not invite-only, which means one-card nodes, and an autoscaler's templates for nodes.
//!
//! Karpenter ignores pods that select on the hostname and drops terms from the front, hence our own node label
//! and this order. Each of our terms is added to each of the user's, so the copies that hold the invitation give the
//! user's back. Pods are changed as JSON, so that fields newer than our types are left alone.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{NodeSelectorRequirement, NodeSelectorTerm, PodSpec};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::names::{label, node_label_value};

pub const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
pub const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";

/// Which of our affinity terms a pod has.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Steering {
    /// The node of the reserved term, if there was room at admission.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pin: Option<String>,
    /// Absent only on a pod created with `nodeName`, which has no terms at all.
    pub invited: bool,
    pub open: bool,
}

impl Steering {
    /// Whether a node with these labels passes the terms of the pod that has this id.
    pub fn matches(&self, id: &str, node: &str, labels: &BTreeMap<String, String>) -> bool {
        let has = |key: &str| labels.contains_key(key);
        !self.invited
            || (self.pin.as_deref() == Some(node) && has(label::NODE) && !has(&label::revoked(id)))
            || has(&label::invited(id))
            || (self.open && !has(label::INVITE_ONLY))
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

    /// Adds the terms to a pod's spec.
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
pub fn has_rules(term: &Value) -> bool {
    ["matchExpressions", "matchFields"]
        .iter()
        .any(|key| term[key].as_array().is_some_and(|rules| !rules.is_empty()))
}

/// Takes our terms out of a `nodeAffinity`. Returns whether there were any.
pub(crate) fn remove_terms(affinity: &mut Map<String, Value>) -> bool {
    let is_rule = |rule: &Value, prefix| rule["key"].as_str().is_some_and(|key| key.starts_with(prefix));
    let has = |term: &Value, prefix| {
        term["matchExpressions"].as_array().into_iter().flatten().any(|r| is_rule(r, prefix))
    };

    let required =
        affinity.get_mut(REQUIRED).and_then(|required| required.get_mut("nodeSelectorTerms")?.as_array_mut());
    let Some(terms) = required.filter(|terms| terms.iter().any(|term| has(term, label::INVITED_PREFIX)))
    else {
        return false;
    };
    terms.retain(|term| has(term, label::INVITED_PREFIX));
    for rules in terms.iter_mut().filter_map(|term| term["matchExpressions"].as_array_mut()) {
        rules.retain(|rule| !is_rule(rule, label::INVITED_PREFIX));
    }
    if !terms.iter().all(has_rules) {
        affinity.remove(REQUIRED);
    }
    if let Some(preferred) = affinity.get_mut(PREFERRED).and_then(Value::as_array_mut) {
        preferred.retain(|term| {
            ![label::INVITED_PREFIX, label::REVOKED_PREFIX].iter().any(|p| has(&term["preference"], p))
        });
    }
    true
}

/// A pod's required terms without ours. `None` if its author wrote none.
pub(crate) fn users_terms(terms: &[NodeSelectorTerm]) -> Option<Vec<NodeSelectorTerm>> {
    let is_invitation = |rule: &NodeSelectorRequirement| rule.key.starts_with(label::INVITED_PREFIX);
    let mut own: Vec<_> =
        terms.iter().filter(|t| t.match_expressions.iter().flatten().any(is_invitation)).cloned().collect();
    if own.is_empty() {
        return Some(terms.to_vec());
    }
    for rules in own.iter_mut().flat_map(|term| &mut term.match_expressions) {
        rules.retain(|rule| !is_invitation(rule));
    }
    (!own.iter().any(is_empty)).then_some(own)
}

/// Whether a preferred term is one of ours.
pub(crate) fn is_ours(term: &NodeSelectorTerm) -> bool {
    let mut keys = term.match_expressions.iter().flatten().map(|rule| &rule.key);
    keys.any(|key| key.starts_with(label::INVITED_PREFIX) || key.starts_with(label::REVOKED_PREFIX))
}

pub(crate) fn is_empty(term: &NodeSelectorTerm) -> bool {
    [&term.match_expressions, &term.match_fields].into_iter().flatten().all(Vec::is_empty)
}
