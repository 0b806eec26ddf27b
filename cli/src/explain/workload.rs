//! Finding the pods in a manifest's objects.

use anyhow::{Context, Result, anyhow, bail, ensure};
use itertools::Itertools;
use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::OwnerReference};
use kube::ResourceExt;
use serde_json::{Value, json};
use vramshare_shared::{
    admission::strip::{containers, strip},
    cluster::JOB_INDEX,
    explain::Workload,
    request::{JOB_SET, REPLICATED_JOB},
    text::quote,
};

const REPLICATED: [&str; 4] = ["Deployment", "StatefulSet", "ReplicaSet", "ReplicationController"];

/// The object, or else each pod template within it, as a PyTorchJob or a RayCluster has them.
pub fn all_in(object: &Value, namespace: &str) -> Result<Vec<Workload>> {
    if let Some(workload) = of(object, namespace)? {
        return Ok(vec![workload]);
    }
    let (mut found, mut parts) = (Vec::new(), vec![("spec", &object["spec"], 1, "")]);
    while let Some((key, part, copies, jobs)) = parts.pop() {
        let inner =
            of(&json!({"kind": object["kind"], "metadata": object["metadata"], "spec": part}), namespace)?;
        match (inner, part) {
            (Some(mut it), _) => {
                if it.kind == "JobSet" {
                    it.pod
                        .labels_mut()
                        .extend([(JOB_SET.into(), it.name.clone()), (REPLICATED_JOB.into(), jobs.into())]);
                }
                let replicas = it.replicas.map(|pods| pods.saturating_mul(copies));
                found.insert(
                    0,
                    Workload {
                        name: format!("{} ({})", it.name, if jobs.is_empty() { key } else { jobs }),
                        replicas,
                        ..it
                    },
                );
            }
            (None, Value::Object(fields)) => {
                let copies = copies.saturating_mul(part["replicas"].as_u64().unwrap_or(1));
                let jobs = part["name"].as_str().filter(|_| key == "replicatedJobs").unwrap_or(jobs);
                parts.extend(fields.iter().map(|(key, part)| (key.as_str(), part, copies, jobs)));
            }
            (None, Value::Array(items)) => parts.extend(items.iter().map(|item| (key, item, copies, jobs))),
            _ => {}
        }
    }
    Ok(found)
}

/// `None` for an object that has no pod template in the usual place.
pub fn of(object: &Value, namespace: &str) -> Result<Option<Workload>> {
    let (kind, meta) = (object["kind"].as_str().unwrap_or_default(), &object["metadata"]);
    let name = meta["name"].as_str().or(meta["generateName"].as_str()).unwrap_or("(unnamed)");
    let namespace = meta["namespace"].as_str().filter(|name| !name.is_empty()).unwrap_or(namespace);
    let read = || {
        let spec = if kind == "CronJob" { &object["spec"]["jobTemplate"]["spec"] } else { &object["spec"] };
        let number = |field: &str| match &spec[field] {
            Value::Null => Ok(None),
            value => {
                let whole = value.as_f64().filter(|number| *number >= 0.0 && number.fract() == 0.0);
                whole
                    .map(|n| Some(n as u64))
                    .with_context(|| format!("{field} is {value}, not a whole number"))
            }
        };
        let is_built_in = ["apps/v1", "batch/v1"].iter().any(|version| object["apiVersion"] == *version);
        let has_template = spec["template"]["spec"]["containers"].is_array();
        let (template, replicas) = match kind {
            "Pod" => (object, Some(1)),
            "DaemonSet" => (&spec["template"], None),
            "Job" | "CronJob" => {
                let at_once = number("parallelism")?.unwrap_or(1);
                (&spec["template"], Some(at_once.min(number("completions")?.unwrap_or(at_once))))
            }
            _ if is_built_in && has_template && !REPLICATED.contains(&kind) => {
                bail!("{} has no such kind; check its spelling", object["apiVersion"])
            }
            _ if has_template || REPLICATED.contains(&kind) => {
                (&spec["template"], Some(number("replicas")?.or(number("parallelism")?).unwrap_or(1)))
            }
            _ if object["apiVersion"] == "v1" && spec["containers"].is_array() => {
                bail!("its kind must be Pod")
            }
            _ => return Ok(None),
        };
        let (mut pod, unknown_fields) = pod_of(template)?;
        (pod.metadata.name, pod.metadata.namespace) = (Some(name.to_owned()), Some(namespace.to_owned()));
        if spec["completionMode"] == "Indexed" || kind == "JobSet" {
            pod.metadata.annotations.get_or_insert_default().insert(JOB_INDEX.into(), "0".into());
        }
        let controller = if kind == "Deployment" { "ReplicaSet" } else { kind };
        let owner = OwnerReference {
            kind: controller.into(),
            uid: format!("{kind}/{name}"),
            controller: Some(true),
            ..Default::default()
        };
        pod.metadata.owner_references = (kind != "Pod").then(|| vec![owner]);
        anyhow::Ok(Some(Workload {
            kind: kind.to_owned(),
            name: name.to_owned(),
            replicas,
            pod,
            object: object.clone(),
            gang: Value::Null,
            unknown_fields,
        }))
    };
    read().with_context(|| format!("cannot read {kind} {name}"))
}

/// With its unknown fields.
fn pod_of(template: &Value) -> Result<(Pod, Vec<String>)> {
    ensure!(
        template["spec"]["containers"].as_array().is_some_and(|all| !all.is_empty()),
        "it has no containers"
    );
    let [labels, annotations] = ["labels", "annotations"].map(|field| &template["metadata"][field]);
    for (key, value) in [labels, annotations].into_iter().filter_map(Value::as_object).flatten() {
        if value.is_number() || value.is_boolean() {
            bail!("Kubernetes takes only text for {}; put quotes around {value}", quote(key));
        }
    }
    let mut object =
        json!({"metadata": {"labels": labels, "annotations": annotations}, "spec": template["spec"]});
    normalise(&mut object);
    let typed: Pod = serde_path_to_error::deserialize(&object).map_err(|error| anyhow!("{error}"))?;
    let mut unknown = dropped(&object["spec"], &json!(typed.spec), "spec");
    let metadata = template["metadata"].as_object().into_iter().flatten().map(|(key, _)| key);
    unknown.extend(
        metadata
            .filter(|key| {
                ["label", "annotation"].contains(&key.to_lowercase().trim_end_matches('s'))
                    && !["labels", "annotations"].contains(&key.as_str())
            })
            .map(|key| format!("metadata.{key}")),
    );
    // The API server fills in requests from limits before any webhook is called.
    for resources in containers(&mut object).filter_map(|container| container.get_mut("resources")) {
        for (name, limit) in resources["limits"].as_object().cloned().unwrap_or_default() {
            if resources["requests"][&name].is_null() {
                resources["requests"][&name] = limit;
            }
        }
    }
    Ok((strip(&mut object)?.0, unknown))
}

/// The paths of the fields that were written, and that reading has not kept.
fn dropped(written: &Value, kept: &Value, path: &str) -> Vec<String> {
    match written {
        Value::Object(fields) if kept.is_object() => {
            let of_field = |(key, field): (&String, &Value)| match kept.get(key) {
                Some(kept) => dropped(field, kept, &format!("{path}.{key}")),
                None => vec![format!("{path}.{key}")],
            };
            fields.iter().flat_map(of_field).collect()
        }
        Value::Array(items) => items
            .iter()
            .enumerate()
            .flat_map(|(at, item)| dropped(item, &kept[at], &format!("{path}[{at}]")))
            .collect_vec(),
        _ => Vec::new(),
    }
}

/// Kubernetes takes a key with no value as absent, and 80.0 as 80.
fn normalise(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, value| !value.is_null());
            fields.values_mut().for_each(normalise);
        }
        Value::Array(items) => items.iter_mut().for_each(normalise),
        Value::Number(number) if number.is_f64() => {
            if let Some(whole) = number.as_f64().filter(|it| it.fract() == 0.0 && it.abs() < 1e15) {
                *value = json!(whole as i64);
            }
        }
        _ => {}
    }
}
