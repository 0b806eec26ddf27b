//! Turning a pod that carries our fields back into the pod that its author wrote.
//!
//! Such pods are common: YAML copied from a running pod, a restored backup, or the API server calling the webhook
//! a second time. The work is done on JSON, so that fields newer than our types are left alone.

use k8s_openapi::api::core::v1::Pod;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::{
    api::{
        affinity, annotations,
        ticket::{Replacement, Ticket},
    },
    names::{aliyun, env, label, resource},
    quantity,
};

/// The variables that the webhook or the agent sets. A pod's own value would beat the agent's.
pub const VARIABLES: [&str; 9] = [
    env::VISIBLE_DEVICES,
    env::TICKET,
    env::UUIDS,
    env::BYTES,
    env::FRACTION,
    aliyun::IDX,
    aliyun::POD,
    aliyun::CONTAINER,
    aliyun::DEV,
];

/// Strips our fields from `object`. Returns the pod that is left, and the ticket that it had.
pub fn strip(object: &mut Value) -> serde_json::Result<(Pod, Option<Ticket>)> {
    let pod = read(object)?;
    let ticket = pod.spec.as_ref().and_then(Ticket::of);
    let mut changed = ticket.is_some();

    for (map, keys) in
        [("/metadata/annotations", &annotations::KEYS[..]), ("/metadata/labels", &[label::RESERVATION])]
    {
        if let Some(map) = object.pointer_mut(map).and_then(Value::as_object_mut) {
            keys.iter().for_each(|key| changed |= map.remove(*key).is_some());
        }
    }
    for container in containers(object) {
        let name = container.get("name").and_then(Value::as_str).unwrap_or_default();
        let replaced = ticket.as_ref().and_then(|ticket| ticket.replaced.get(name));
        changed |= set_resource(container, resource::SHARE, None).is_some() | show_cards_again(container);
        for (resource, Replacement { was, now }) in replaced.into_iter().flatten() {
            // Whoever edits the copy means what they wrote.
            let current = container["resources"]["limits"][resource].as_str();
            if current.map(quantity::micros) == now.as_deref().map(quantity::micros) {
                set_resource(container, resource, was.as_deref());
            }
        }
        if ticket.is_some() {
            remove_variables(container, &VARIABLES);
        }
    }
    for (at, domains) in ticket.iter().flat_map(|ticket| &ticket.min_domains) {
        if let Some(rule) = spread_rules(object).nth(*at) {
            rule.entry("minDomains").or_insert((*domains).into());
        }
    }
    if let Some(stored) = pod.spec.as_ref().and_then(|spec| spec.affinity.as_ref()?.node_affinity.as_ref()) {
        let own = affinity::without_our_terms(stored.clone());
        if own != *stored {
            object["spec"]["affinity"]["nodeAffinity"] = serde_json::to_value(own)?;
            changed = true;
        }
    }
    Ok((if changed { read(object)? } else { pod }, ticket))
}

/// Leaves out the parts that say nothing of the request, since they may hold values that our types refuse.
pub(super) fn read(object: &mut Value) -> serde_json::Result<Pod> {
    let unused = ["/metadata/managedFields", "/status"];
    let taken = unused.map(|path| object.pointer_mut(path).map(Value::take));
    let pod = Pod::deserialize(&*object);
    for (path, value) in unused.into_iter().zip(taken) {
        if let Some((place, value)) = object.pointer_mut(path).zip(value) {
            *place = value;
        }
    }
    pod
}

/// A pod's init containers, then its others.
pub fn containers(pod: &mut Value) -> impl Iterator<Item = &mut Value> {
    let fields = pod.get_mut("spec").and_then(Value::as_object_mut).into_iter().flatten();
    let mut lists: Vec<_> =
        fields.filter(|(key, _)| ["initContainers", "containers"].contains(&key.as_str())).collect();
    lists.sort_by_key(|(key, _)| *key == "containers");
    lists.into_iter().filter_map(|(_, list)| list.as_array_mut()).flatten()
}

pub fn spread_rules(pod: &mut Value) -> impl Iterator<Item = &mut Map<String, Value>> {
    let rules = pod.pointer_mut("/spec/topologySpreadConstraints").and_then(Value::as_array_mut);
    rules.into_iter().flatten().filter_map(Value::as_object_mut)
}

/// Sets or removes both the limit and the request, and returns what the limit was.
pub fn set_resource(container: &mut Value, resource: &str, amount: Option<&str>) -> Option<String> {
    let [_, limit] = ["requests", "limits"].map(|list| match amount {
        Some(amount) => Some(std::mem::replace(&mut container["resources"][list][resource], amount.into())),
        None => container.get_mut("resources")?.get_mut(list)?.as_object_mut()?.remove(resource),
    });
    limit?.as_str().map(str::to_owned)
}

/// Undoes what a pod with no request is given. Returns whether the container had that.
pub(super) fn show_cards_again(container: &mut Value) -> bool {
    remove_variables(container, &[env::NO_GPU]) && remove_variables(container, &[env::VISIBLE_DEVICES])
}

/// Returns whether there were any.
pub fn remove_variables(container: &mut Value, names: &[&str]) -> bool {
    let Some(variables) = container.get_mut("env").and_then(Value::as_array_mut) else { return false };
    let before = variables.len();
    variables.retain(|variable| !names.iter().any(|name| variable["name"] == *name));
    variables.len() < before
}
