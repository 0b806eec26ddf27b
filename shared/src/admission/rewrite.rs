//! Writing a decision into the pod.
//!
//! The object has been read as a `Pod` by now, so each field that is indexed here is an object or absent.

use std::collections::BTreeMap;

use itertools::Itertools;
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use serde_json::{Value, json};

use super::strip::{VARIABLES, containers, remove_variables, set_resource, spread_rules};
use crate::{
    Mib, Settings, Unit,
    api::{
        Amount,
        affinity::{Terms, append},
        annotations::{self, Annotations},
        ticket::{Replacement, Ticket, VERSION},
    },
    containers::all_containers,
    names::{aliyun, annotation, env, label, resource},
    request::Asked,
    text::quote,
};

/// Bounds what one pod takes of a node's `vramshare.io/share`.
const MAX_SHARE_NUMBER: usize = 8;

pub(super) struct Decided {
    pub id: String,
    pub node: Option<String>,
    /// The pod's `vramshare.io/gpu-mem`.
    pub charge: Mib,
    pub annotations: Annotations,
}

/// Gives a pod the cluster's scheduler if it names one that vramshare replaces.
pub(super) fn replace_legacy_scheduler(object: &mut Value, settings: &Settings) {
    if let Some(name) = object.pointer_mut("/spec/schedulerName")
        && settings.legacy_schedulers.iter().any(|legacy| name == legacy)
    {
        *name = scheduler(settings);
    }
}

fn scheduler(settings: &Settings) -> Value {
    settings.scheduler.as_deref().unwrap_or("default-scheduler").into()
}

/// Adds the tolerations that sharing pods get. The picker must see them, so this comes before the decision.
pub(super) fn tolerate(object: &mut Value, pod: &mut Pod, settings: &Settings) {
    let Some(spec) = &mut pod.spec else { return };
    for toleration in &settings.tolerations {
        let present = spec.tolerations.get_or_insert_default();
        if !present.contains(toleration) {
            present.push(toleration.clone());
            append(&mut object["spec"]["tolerations"], [json!(toleration)]);
        }
    }
}

/// Returns warnings.
pub(super) fn apply(
    object: &mut Value,
    pod: &Pod,
    asked: Asked,
    decided: Decided,
    settings: &Settings,
) -> Vec<String> {
    let Some(spec) = &pod.spec else { return Vec::new() };
    replace_legacy_scheduler(object, settings);
    if matches!(spec.scheduler_name.as_deref(), None | Some("" | "default-scheduler")) {
        object["spec"]["schedulerName"] = scheduler(settings);
    }
    if let (None, Some(class)) = (&spec.runtime_class_name, &settings.runtime_class) {
        object["spec"]["runtimeClassName"] = class.as_str().into();
    }
    object["metadata"]["labels"][label::RESERVATION] = decided.id.as_str().into();
    let mut annotations = decided.annotations;
    let lacks_limit =
        pod.metadata.annotations.as_ref().is_none_or(|all| !all.contains_key(annotation::LIMIT));
    annotations
        .extend(asked.limit.filter(|_| lacks_limit).map(|limit| (annotation::LIMIT, limit.quantity())));
    let mut warnings = Vec::from_iter(annotate(object, pod, annotations));

    let is_scheduled = spec.node_name.as_deref().is_none_or(str::is_empty);
    let terms = Terms { pin: decided.node, invited: is_scheduled, open: false };
    terms.add_to(&mut object["spec"], &decided.id);

    let replaced = set_resources(object, spec, &asked, decided.charge);
    let rules = spread_rules(object).enumerate();
    let min_domains = rules
        .filter_map(|(at, rule)| Some((at, rule.remove("minDomains")?.as_i64()?.try_into().ok()?)))
        .collect();
    let Asked { request, shares, is_capped, written_limit, .. } = asked;
    // The agent sets them where the node can follow them.
    if is_capped
        && containers(object).filter_map(|it| remove_variables(it, &env::DRIVER_LIMITS).then_some(())).count()
            > 0
    {
        warnings.push(format!(
            "{} are dropped, as the memory cap sets the limit",
            env::DRIVER_LIMITS.join(" and ")
        ));
    }
    let ticket = Ticket {
        version: VERSION,
        id: decided.id,
        request,
        shares,
        terms,
        replaced,
        min_domains,
        written_limit,
    };
    warnings.extend(set_variables(object, spec, &ticket, settings.spellings.aliyun_unit));
    warnings
}

/// Returns a warning where they do not fit, since adding them would make the pod invalid.
fn annotate(object: &mut Value, pod: &Pod, annotations: Annotations) -> Option<String> {
    if annotations::size(&annotations) > annotations::room(&pod.metadata) {
        return Some(
            "the pod's annotations are at the limit of 256 KiB, so they will not show its card".into(),
        );
    }
    for (key, value) in annotations {
        object["metadata"]["annotations"][key] = value.into();
    }
    None
}

/// Whatever depends on the card is left to the agent, since a pod's own variables beat the agent's and cannot
/// change when the pod moves.
fn set_variables(object: &mut Value, spec: &PodSpec, ticket: &Ticket, unit: Unit) -> Vec<String> {
    let mut warnings = Vec::new();
    let mut unwritten = Some(json!(ticket).to_string());
    for (container, typed) in containers(object).zip(all_containers(spec)) {
        if remove_variables(container, &[env::VISIBLE_DEVICES]) {
            let name = quote(&typed.name);
            warnings.push(format!(
                "container {name}: its {} is dropped, as cards are assigned",
                env::VISIBLE_DEVICES
            ));
        }
        remove_variables(container, &VARIABLES);
        let mut variables = Vec::new();
        match ticket.shares.get(&typed.name) {
            // CUDA images set this to `all`.
            None => variables.push((env::VISIBLE_DEVICES, "void".to_owned())),
            Some(share) => {
                variables.extend(unwritten.take().map(|ticket| (env::TICKET, ticket)));
                if let (Amount::Memory(pod), Amount::Memory(own)) = (ticket.request.amount, *share) {
                    let units = |size| unit.share(size).to_string();
                    variables.extend([(aliyun::POD, units(pod)), (aliyun::CONTAINER, units(own))]);
                }
            }
        }
        if !variables.is_empty() {
            append(
                &mut container["env"],
                variables.iter().map(|(name, value)| json!({"name": name, "value": value})),
            );
        }
    }
    warnings.truncate(8);
    warnings
}

/// Returns what was there before, by container and resource, wherever that differs.
fn set_resources(
    object: &mut Value,
    spec: &PodSpec,
    asked: &Asked,
    charge: Mib,
) -> BTreeMap<String, BTreeMap<String, Replacement>> {
    let is_itemised = asked.itemised && super::limits::of_guarantee(&asked.request, charge).is_none();
    // A share held in common, or a guarantee, is charged once, to a container that lasts as long as the pod if there is one.
    let mut holders =
        spec.containers.iter().chain(all_containers(spec)).filter(|c| asked.shares.contains_key(&c.name));
    let payer = holders.next().map(|container| &container.name);

    // Allocate does not name the container, but it does say how many devices that asks for. So containers with
    // different shares ask for different numbers.
    let distinct =
        spec.containers.iter().chain(all_containers(spec)).filter_map(|c| asked.shares.get(&c.name));
    let distinct = distinct.unique().collect_vec();

    let mut replaced: BTreeMap<String, BTreeMap<_, _>> = BTreeMap::new();
    for (container, typed) in containers(object).zip(all_containers(spec)) {
        let share = asked.shares.get(&typed.name);
        let charge = match share {
            Some(Amount::Memory(size)) if is_itemised => Some(*size * asked.request.cards.into()),
            _ => (!is_itemised && payer == Some(&typed.name)).then_some(charge),
        };
        let consumed = asked
            .removed()
            .map(|resource| (resource, asked.zeroed.iter().any(|it| it == resource).then(|| "0".to_owned())));
        for (resource, amount) in consumed.chain([(resource::GPU_MEM, charge.map(Mib::quantity))]) {
            let before = set_resource(container, resource, amount.as_deref());
            if before != amount {
                replaced
                    .entry(typed.name.clone())
                    .or_default()
                    .insert(resource.to_owned(), Replacement { was: before, now: amount });
            }
        }
        if let Some(at) = distinct.iter().position(|other| share == Some(other)) {
            set_resource(container, resource::SHARE, Some(&MAX_SHARE_NUMBER.min(at + 1).to_string()));
        }
    }
    replaced
}
