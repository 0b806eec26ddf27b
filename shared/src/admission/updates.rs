//! Updates of a pod that admission has rewritten.
//!
//! A second `kubectl apply` of the same file would set the rewritten fields back, which Kubernetes refuses. So wherever a field
//! comes back as its author wrote it, the rewritten value is kept. Any other change is left for Kubernetes to judge.

use serde_json::{Value, json};

use super::{
    borrowing::fold_limit,
    no_share::zero_hami_resources,
    strip::{VARIABLES, containers, remove_variables, set_resource, spread_rules, strip},
};
use crate::{
    Settings,
    api::{
        affinity::{self, append},
        ticket::{Replacement, Ticket},
    },
    containers::charged,
    names::{annotation, env},
    quantity,
};

/// The pod as it is to be stored. `None` if it is no pod.
pub fn keep_decision(mut new: Value, mut old: Value, settings: &Settings) -> Option<Value> {
    let (_, ticket) = strip(&mut old.clone()).ok()?;
    // Only what reads as a pod can be indexed as one.
    let (pod, _) = strip(&mut new.clone()).ok().filter(|_| new["spec"].is_object())?;
    let is_replaced = |name: &str| {
        (name == "default-scheduler" && ticket.is_some())
            || settings.legacy_schedulers.iter().any(|it| it == name)
    };
    if new["spec"]["schedulerName"].as_str().is_some_and(is_replaced) {
        new["spec"]["schedulerName"] = old["spec"]["schedulerName"].clone();
    }
    let Some(ticket) = ticket else {
        if settings.read(&pod) == Ok(None) {
            zero_hami_resources(&mut new, &pod, settings);
        }
        keep_cards_hidden(&mut new, &mut old);
        return Some(new);
    };
    if ticket.written_limit.is_some() && ticket.written_limit == pod.spec.as_ref().map(charged) {
        fold_limit(&mut new, &pod);
    }
    for container in containers(&mut new) {
        if let Some(stored) = containers(&mut old).find(|it| it["name"] == container["name"]) {
            keep_container(container, stored, &ticket);
        }
    }
    for (at, rule) in spread_rules(&mut new).enumerate() {
        if ticket.min_domains.get(&at).is_some_and(|domains| rule.get("minDomains") == Some(&json!(domains)))
        {
            rule.remove("minDomains");
        }
    }
    let (spec, stored) = (&mut new["spec"], &old["spec"]);
    keep_affinity(spec, stored, &ticket);
    if let Some((now, before)) = spec["tolerations"].as_array().zip(stored["tolerations"].as_array())
        && now.iter().all(|toleration| before.contains(toleration))
    {
        spec["tolerations"] = stored["tolerations"].clone();
    }
    hide_cards_from_debuggers(spec, stored);
    Some(new)
}

/// Kubernetes lets the labels and annotations change that asked for a share, and the pod keeps the share all the same.
pub fn warn_of_new_request(new: &Value, old: &Value, settings: &Settings) -> Option<String> {
    let read = |object: &Value| {
        let (pod, ticket) = strip(&mut object.clone()).ok()?;
        Some((settings.read(&pod).map(|asked| asked.map(|it| it.request)), ticket))
    };
    let ((now, _), (before, ticket)) = read(new).zip(read(old))?;
    let request = ticket.filter(|_| now != before)?.request;
    let is_resized = old["metadata"]["annotations"].get(annotation::REQUEST).is_some();
    let held = if is_resized { "its share".into() } else { request.to_string() };
    let fix = "change its size with `kubectl vramshare resize`, or delete it and create it again";
    Some(format!("the pod keeps {held}; {}", now.map_or_else(|denial| denial.0, |_| fix.into())))
}

fn keep_container(container: &mut Value, stored: &Value, ticket: &Ticket) {
    let replaced = container["name"].as_str().and_then(|name| ticket.replaced.get(name));
    for (resource, Replacement { was, .. }) in replaced.into_iter().flatten() {
        if container["resources"]["limits"][resource].as_str().map(quantity::micros)
            == was.as_deref().map(quantity::micros)
        {
            set_resource(container, resource, stored["resources"]["limits"][resource].as_str());
        }
    }
    let is_dropped = |name: &&str| !has_variable(stored, name);
    let ours: Vec<_> =
        VARIABLES.into_iter().chain(env::DRIVER_LIMITS.into_iter().filter(is_dropped)).collect();
    keep_variables(container, stored, &ours);
}

/// For a pod with no request.
fn keep_cards_hidden(new: &mut Value, old: &mut Value) {
    let hidden: Vec<_> =
        containers(old).filter(|it| has_variable(it, env::NO_GPU)).map(|it| it.clone()).collect();
    for container in containers(new) {
        if let Some(stored) = hidden.iter().find(|it| it["name"] == container["name"]) {
            keep_variables(container, stored, &[env::VISIBLE_DEVICES, env::NO_GPU]);
        }
    }
    if !hidden.is_empty() {
        hide_cards_from_debuggers(&mut new["spec"], &old["spec"]);
    }
}

fn has_variable(container: &Value, name: &str) -> bool {
    container["env"].as_array().into_iter().flatten().any(|it| it["name"] == name)
}

fn keep_variables(container: &mut Value, stored: &Value, ours: &[&str]) {
    let authors = |container: &Value| {
        let mut only = json!({"env": container["env"].as_array().cloned().unwrap_or_default()});
        remove_variables(&mut only, ours);
        only
    };
    if !stored["env"].is_null() && authors(container) == authors(stored) {
        container["env"] = stored["env"].clone();
    }
}

/// An apply replaces the required and the preferred terms apart, each only if the file has it.
fn keep_affinity(spec: &mut Value, stored: &Value, ticket: &Ticket) {
    let mut steered = json!({"affinity": {"nodeAffinity": spec["affinity"]["nodeAffinity"]}});
    ticket.terms.add_to(&mut steered, &ticket.id);
    for list in [affinity::REQUIRED, affinity::PREFERRED] {
        let before = &stored["affinity"]["nodeAffinity"][list];
        if !before.is_null() && steered["affinity"]["nodeAffinity"][list] == *before {
            spec["affinity"]["nodeAffinity"][list] = before.clone();
        }
    }
}

/// CUDA images ask the runtime for every card.
fn hide_cards_from_debuggers(spec: &mut Value, stored: &Value) {
    let is_new = |container: &&mut Value| {
        stored["ephemeralContainers"]
            .as_array()
            .into_iter()
            .flatten()
            .all(|it| it["name"] != container["name"])
    };
    for container in spec
        .get_mut("ephemeralContainers")
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten()
        .filter(|it| it.is_object())
        .filter(is_new)
    {
        remove_variables(container, &[env::VISIBLE_DEVICES]);
        append(&mut container["env"], [json!({"name": env::VISIBLE_DEVICES, "value": "void"})]);
    }
}
