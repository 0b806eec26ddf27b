//! Telling the author of a workload that its pods would evict others.

use itertools::Itertools;
use jiff::Timestamp;
use serde_json::Value;

use crate::{
    Settings,
    cluster::{Cluster, PodFacts},
    queue::{Victims, would_evict},
    text::count,
};

const MOST_NAMES: usize = 3;

/// `pod` is the workload's, with its priority. `before` is the workload as it was, which is null if it is new.
pub fn warn_of_preemption(
    cluster: &Cluster,
    settings: &Settings,
    [before, workload]: [&Value; 2],
    pod: &PodFacts,
    now: Timestamp,
) -> Option<String> {
    let victims = |pods| name_victims(&would_evict(cluster, settings, pod, pods, now), &pod.namespace);
    let added = replicas(workload).saturating_sub(replicas(before));
    if let Some(victims) = victims(added) {
        return Some(format!("its new pods do not fit, and would evict {victims}"));
    }
    let is_rollout = !before.is_null() && before["spec"]["template"] != workload["spec"]["template"];
    let victims =
        is_rollout.then(|| victims(added.saturating_add(surge(workload, replicas(workload)))))??;
    Some(format!(
        "a rollout starts new pods before it ends old ones, and they would evict {victims}; to avoid that, set \
         maxSurge: 0 and maxUnavailable: 1 in strategy.rollingUpdate"
    ))
}

fn replicas(workload: &Value) -> u64 {
    let spec = workload.pointer("/spec/jobTemplate/spec").unwrap_or(&workload["spec"]);
    spec["replicas"].as_u64().or(spec["parallelism"].as_u64()).unwrap_or(u64::from(!workload.is_null()))
}

/// How many pods a rollout starts beside the old ones.
pub fn surge(workload: &Value, replicas: u64) -> u64 {
    let strategy = &workload["spec"]["strategy"];
    if workload["kind"] != "Deployment" || strategy["type"] == "Recreate" || replicas == 0 {
        return 0;
    }
    let surge = &strategy["rollingUpdate"]["maxSurge"];
    let percent = surge.as_str().and_then(|text| text.trim_end_matches('%').parse().ok()).unwrap_or(25_u64);
    surge.as_u64().unwrap_or(percent.saturating_mul(replicas).div_ceil(100))
}

/// For people of this namespace, who have no business with the names of others' pods.
pub(super) fn name_victims(victims: &Victims, namespace: &str) -> Option<String> {
    let own =
        victims.values().filter(|pod| pod.namespace == namespace).map(|pod| &pod.name).sorted().collect_vec();
    let named = own.iter().take(MOST_NAMES).map(|name| format!("pod {name}"));
    let more = (own.len() > MOST_NAMES).then(|| count(own.len() - MOST_NAMES, "more pod"));
    let foreign = victims.len() - own.len();
    let foreign =
        (foreign > 0).then(|| format!("{} of lower priority outside this namespace", count(foreign, "pod")));
    (!victims.is_empty()).then(|| named.chain(more).chain(foreign).join(", "))
}
