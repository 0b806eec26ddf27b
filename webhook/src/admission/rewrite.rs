//! Writing a decision into the pod.
//!
//! The object has been read as a `Pod` by now, so each field that is indexed here is an object or absent.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Pod, PodSpec, Toleration};
use serde_json::{Value, json};
use vramshare_shared::{
    Mib, Unit,
    mirror::Mirror,
    names::{aliyun, env, label, resource},
    request::{Amount, Asked, all_containers},
    restore::{VARIABLES, containers, remove_variables, set_resource, spread_rules},
    text::quote,
    ticket::{Replacement, Steering, Ticket},
};

use super::affinity;

/// The settings that say how pods are rewritten.
#[derive(Clone, Debug, Default)]
pub struct Rewriting {
    pub scheduler: String,
    /// Names left in manifests for schedulers that vramshare replaces.
    pub legacy_schedulers: Vec<String>,
    pub runtime_class: Option<String>,
    pub tolerations: Vec<Toleration>,
    pub unit: Unit,
}

pub(super) struct Decided {
    pub id: String,
    pub node: Option<String>,
    /// The pod's `vramshare.io/gpu-mem`.
    pub charge: Mib,
    pub mirror: Mirror,
}

pub(super) fn append(list: &mut Value, items: impl IntoIterator<Item = Value>) {
    match list.as_array_mut() {
        Some(list) => list.extend(items),
        None => *list = items.into_iter().collect(),
    }
}

impl Rewriting {
    pub(super) fn replace_legacy_scheduler(&self, object: &mut Value) {
        if let Some(name) = object.pointer_mut("/spec/schedulerName")
            && self.legacy_schedulers.iter().any(|legacy| name == legacy)
        {
            *name = self.scheduler.as_str().into();
        }
    }

    /// Adds the tolerations that sharing pods get. The picker must see them, so this comes before the decision.
    pub(super) fn tolerate(&self, object: &mut Value, pod: &mut Pod) {
        let Some(spec) = &mut pod.spec else { return };
        for toleration in &self.tolerations {
            let present = spec.tolerations.get_or_insert_default();
            if !present.contains(toleration) {
                present.push(toleration.clone());
                append(&mut object["spec"]["tolerations"], [json!(toleration)]);
            }
        }
    }

    /// Returns warnings.
    pub(super) fn apply(&self, object: &mut Value, pod: &Pod, asked: Asked, decided: Decided) -> Vec<String> {
        let Some(spec) = &pod.spec else { return Vec::new() };
        self.replace_legacy_scheduler(object);
        if matches!(spec.scheduler_name.as_deref(), None | Some("" | "default-scheduler")) {
            object["spec"]["schedulerName"] = self.scheduler.as_str().into();
        }
        if let (None, Some(class)) = (&spec.runtime_class_name, &self.runtime_class) {
            object["spec"]["runtimeClassName"] = class.as_str().into();
        }
        object["metadata"]["labels"][label::RESERVATION] = decided.id.as_str().into();
        for (key, value) in decided.mirror {
            object["metadata"]["annotations"][key] = value.into();
        }

        let is_scheduled = spec.node_name.as_deref().is_none_or(str::is_empty);
        // The scheduler would keep a spread rule only among the open nodes.
        let mut spread = spec.topology_spread_constraints.iter().flatten();
        let must_spread = spread.any(|rule| rule.when_unsatisfiable == "DoNotSchedule");
        let steering = Steering {
            pin: decided.node,
            invited: is_scheduled,
            open: is_scheduled && asked.request.is_plain() && !must_spread,
        };
        affinity::steer(&mut object["spec"], &decided.id, &steering);
        let replaced = set_resources(object, spec, &asked, decided.charge);
        let rules = spread_rules(object).enumerate();
        let min_domains = rules
            .filter_map(|(at, rule)| Some((at, rule.remove("minDomains")?.as_i64()?.try_into().ok()?)))
            .collect();
        let Asked { request, shares, .. } = asked;
        let ticket = Ticket { id: decided.id, request, shares, steering, replaced, min_domains };
        self.set_variables(object, spec, &ticket)
    }

    /// Whatever depends on the card is left to the agent, since a pod's own variables beat the agent's and cannot
    /// change when the pod moves.
    fn set_variables(&self, object: &mut Value, spec: &PodSpec, ticket: &Ticket) -> Vec<String> {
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
                        let units = |size| self.unit.share(size).to_string();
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
}

/// Returns what was there before, by container and resource, wherever that differs.
fn set_resources(
    object: &mut Value,
    spec: &PodSpec,
    asked: &Asked,
    charge: Mib,
) -> BTreeMap<String, BTreeMap<String, Replacement>> {
    // A share held in common is charged once, to a container that lasts as long as the pod if there is one.
    let mut holders =
        spec.containers.iter().chain(all_containers(spec)).filter(|c| asked.shares.contains_key(&c.name));
    let payer = holders.next().map(|container| &container.name);

    let mut replaced: BTreeMap<String, BTreeMap<_, _>> = BTreeMap::new();
    for (container, typed) in containers(object).zip(all_containers(spec)) {
        let share = asked.shares.get(&typed.name);
        let charge = match share {
            Some(Amount::Memory(size)) if asked.itemised => Some(*size * asked.request.cards.into()),
            _ => (!asked.itemised && payer == Some(&typed.name)).then_some(charge),
        };
        let consumed = asked.consumed.iter().map(|resource| (*resource, None));
        for (resource, amount) in consumed.chain([(resource::GPU_MEM, charge.map(Mib::quantity))]) {
            let before = set_resource(container, resource, amount.as_deref());
            if before != amount {
                replaced
                    .entry(typed.name.clone())
                    .or_default()
                    .insert(resource.to_owned(), Replacement { was: before, now: amount });
            }
        }
        if share.is_some() {
            set_resource(container, resource::SHARE, Some("1"));
        }
    }
    replaced
}
