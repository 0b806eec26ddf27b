//! The node affinity that steers a pod, and leaves it ways out.
//!
//! Affinity cannot change after creation, so a plain pin would strand a pod whose node is cordoned or fills up.
//! A pod gets up to three terms, of which one must match:
//!
//! - reserved: the node chosen at admission, unless it has been revoked for this pod;
//! - invited: any node that is labelled for this pod later;
//! - open: any node that is not invite-only, which means one-card nodes and those that an autoscaler imagines.
//!
//! Karpenter ignores pods that select on the hostname and drops terms from the front, hence our own node label
//! and this order.

use serde_json::{Value, json};
use vramshare_shared::{
    names::{label, node_label_value},
    restore::{PREFERRED, REQUIRED, has_rules},
    ticket::Steering,
};

pub(super) fn steer(spec: &mut Value, id: &str, steering: &Steering) {
    if !steering.invited {
        return;
    }
    let rule = |key: &str, operator: &str| json!({"key": key, "operator": operator});
    let reserved = steering.pin.as_ref().map(|node| {
        let is_node = json!({"key": label::NODE, "operator": "In", "values": [node_label_value(node)]});
        vec![is_node, rule(&label::revoked(id), "DoesNotExist")]
    });
    let particular: Vec<_> =
        reserved.into_iter().chain([vec![rule(&label::invited(id), "Exists")]]).collect();
    let open = steering.open.then(|| vec![rule(label::INVITE_ONLY, "DoesNotExist")]);

    let affinity = &mut spec["affinity"]["nodeAffinity"];
    let own = match affinity.get(REQUIRED).filter(|required| !required.is_null()) {
        // A term with no rules matches no node. Adding ours to it would widen it.
        Some(required) => required["nodeSelectorTerms"]
            .as_array()
            .into_iter()
            .flatten()
            .filter(|t| has_rules(t))
            .cloned()
            .collect(),
        None => vec![json!({})],
    };
    let terms = particular.iter().chain(&open).flat_map(|rules| {
        own.iter().cloned().map(move |mut term| {
            super::rewrite::append(&mut term["matchExpressions"], rules.iter().cloned());
            term
        })
    });
    let terms: Vec<_> = terms.collect();
    if !terms.is_empty() {
        affinity[REQUIRED]["nodeSelectorTerms"] = terms.into();
    }
    if steering.open {
        let preferences =
            particular.iter().map(|rules| json!({"weight": 100, "preference": {"matchExpressions": rules}}));
        super::rewrite::append(&mut affinity[PREFERRED], preferences);
    }
}
