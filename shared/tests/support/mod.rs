//! Builders for the objects that the index takes in.

#![allow(dead_code, clippy::unwrap_used, reason = "each test program uses some of these")]

pub mod odd;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use k8s_openapi::api::core::v1::{Node, Pod};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use vramshare_shared::{
    Mib, Timestamp,
    api::{Agent, AgentState, Amount, Card, GpuNode, GpuNodeSpec, Request, affinity::Terms, ticket::Ticket},
    cluster::Cluster,
};

pub fn at(second: i64) -> Timestamp {
    Timestamp::from_second(1_800_000_000 + second).unwrap()
}

pub fn gib(gib: u64) -> Request {
    Request::of(Amount::Memory(Mib::gib(gib)))
}

/// Merges `patch` into `value`, object by object.
pub fn merge(value: &mut Value, patch: Value) {
    match patch {
        Value::Object(fields) if value.is_object() => {
            fields.into_iter().for_each(|(key, field)| merge(&mut value[key], field));
        }
        patch => *value = patch,
    }
}

/// A ready node with 8 CPUs and a live agent.
pub fn node(name: &str, patch: Value) -> Node {
    let resources = json!({"cpu": "8", "memory": "64Gi", "pods": "110", "vramshare.io/share": "1k", "vramshare.io/gpu-mem": "1"});
    let mut node = json!({
        "metadata": {"name": name, "labels": {"vramshare.io/node": name, "host": name}},
        "status": {"capacity": resources, "allocatable": resources, "conditions": [{"type": "Ready", "status": "True"}]},
    });
    merge(&mut node, patch);
    serde_json::from_value(node).unwrap()
}

/// Applies a pass's changes to a node's labels.
pub fn relabel(cluster: &mut Cluster, name: &str, changes: BTreeMap<String, Option<String>>) {
    let mut labels = cluster.node(name).and_then(|node| node.facts.clone()).expect("it is a node").labels;
    labels.retain(|key, _| !changes.contains_key(key));
    labels.extend(changes.into_iter().filter_map(|(key, value)| Some((key, value?))));
    cluster.apply_node(&node(name, json!({"metadata": {"labels": labels}})));
}

/// Cards of these sizes in GiB, with the UUIDs `GPU-<node><index>`.
pub fn ledger(node: &str, sizes: &[u64]) -> GpuNode {
    let card = |(index, gib): (u32, &u64)| Card {
        uuid: format!("GPU-{node}{index}"),
        index,
        minor: index,
        model: "Tesla T4".into(),
        total_mib: Mib::gib(*gib),
        capacity_mib: Mib::gib(*gib),
        ..Default::default()
    };
    let agent = Agent { state: AgentState::Serving, ..Default::default() };
    GpuNode::new(
        node,
        GpuNodeSpec { agent, cards: (0..).zip(sizes).map(card).collect(), ..Default::default() },
    )
}

pub fn pod(name: &str, patch: Value) -> Pod {
    let mut pod = json!({
        "metadata": {"name": name, "namespace": "ns", "uid": name},
        "spec": {"containers": [{"name": "main"}]},
    });
    merge(&mut pod, patch);
    serde_json::from_value(pod).unwrap()
}

/// A pod as the webhook lets it through. Its name is also its UID and its reservation id.
pub fn admitted(name: &str, request: Request, pin: Option<String>, charge: Mib) -> Pod {
    let terms = Terms { pin, invited: true, open: false };
    let shares = [("main".to_owned(), request.amount)].into();
    let ticket = Ticket { shares, terms, ..Ticket::new(name, request) };
    let container = json!({
        "name": "main",
        "env": [{"name": "VRAMSHARE_TICKET", "value": json!(ticket).to_string()}],
        "resources": {"limits": {"vramshare.io/gpu-mem": charge.quantity()}},
    });
    pod(name, json!({"spec": {"containers": [container]}}))
}

/// The scheduler of a pod that is never tried.
pub const ABSENT: &str = "absent";

/// Marks a pod as the scheduler does that finds no node for it, unless it has been bound or tried.
pub fn try_to_schedule(pod: &mut Value) {
    let mut conditions = pod["status"]["conditions"].as_array().cloned().unwrap_or_default();
    if conditions.iter().all(|it| it["type"] != "PodScheduled")
        && pod["spec"]["nodeName"].is_null()
        && pod["spec"]["schedulerName"] != ABSENT
    {
        conditions.push(json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}));
        pod["status"]["conditions"] = conditions.into();
    }
}

/// Any other object.
pub fn object<K: DeserializeOwned>(value: Value) -> K {
    serde_json::from_value(value).unwrap()
}

/// The objects of every release whose file names begin so, each with its path.
pub fn fixtures(prefix: &str) -> Vec<(String, Value)> {
    let entries = |folder: &Path| std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let files =
        entries(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures")).flat_map(|it| entries(&it));
    let read = |file: PathBuf| {
        (file.display().to_string(), serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap())
    };
    files.filter(|file| file.file_name().unwrap().to_string_lossy().starts_with(prefix)).map(read).collect()
}

/// An object as commit e1b1850 stored it.
pub fn fixture(name: &str) -> Value {
    let file = format!("{}/../tests/fixtures/e1b1850/{name}.json", env!("CARGO_MANIFEST_DIR"));
    serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap()
}
