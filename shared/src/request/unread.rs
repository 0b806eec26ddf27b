//! Other projects' fields that mean something there, and nothing here. None is passed over in silence.

use itertools::Itertools;
use serde_json::{Map, Value};

use super::{Source, hami, kai};
use crate::{containers::all_containers, text::quote};

const IN_A_GANG: &str = "to start pods together, use vramshare.io/group";
const BY_CLASS: &str = "use a PriorityClass";

/// The start of a label's or an annotation's key, and what to do. The first that matches counts.
const KEYS: [(&str, &str); 12] = [
    ("kai.scheduler/queue", "use a ResourceQuota on requests.vramshare.io/gpu-mem"),
    ("kai.scheduler/batch-min-member", IN_A_GANG),
    ("kai.scheduler/subgroup-name", IN_A_GANG),
    ("kai.scheduler/preempt", BY_CLASS),
    ("kai.scheduler/", "it is for KAI's own scheduler"),
    ("priorityClassName", "write it in the pod's spec"),
    (kai::BY_CONTAINER, "of KAI's fields for one container, only those for memory are read"),
    ("nvidia.com/numa-bind", "one NUMA node is only preferred"),
    (hami::MEMORY, "it is a resource, and belongs under a container's limits"),
    ("nvidia.com/gpucores", "it is a resource, and belongs under a container's limits"),
    ("hami.io/webhook", "vramshare takes the pod all the same"),
    ("hami.io/device-scoring-weights", "choose with vramshare.io/policy"),
];
/// These steer HAMi's own limiter.
const VARIABLES: [&str; 3] = ["CUDA_DISABLE_CONTROL", "GPU_CORE_UTILIZATION_POLICY", "CUDA_TASK_PRIORITY"];

pub(super) fn warn(source: Source<'_>, has_read_hami: bool, has_read_kai: bool) -> Vec<String> {
    let advice = |key: &String| {
        let is_hamis = hami::SELECTORS.contains(&key.as_str())
            || [hami::CARD_POLICY, hami::NODE_POLICY].contains(&key.as_str());
        if is_hamis {
            return (!has_read_hami).then_some(
                "HAMi's annotations are read only beside its resources, with spellings.hami=true",
            );
        }
        let is_read = has_read_kai && kai::BY_CONTAINER_FIELDS.iter().any(|end| key.ends_with(end));
        KEYS.iter().find(|(start, _)| key.starts_with(start) && !is_read).map(|(_, advice)| *advice)
    };
    let keys =
        source.labels.keys().chain(source.annotations.keys()).filter_map(|key| Some((key, advice(key)?)));
    let variables =
        all_containers(source.spec).flat_map(|container| container.env.iter().flatten()).map(|it| &it.name);
    let variables = variables
        .filter(|name| VARIABLES.contains(&name.as_str()))
        .map(|name| (name, "HAMi's limiter is not used here"));
    keys.chain(variables)
        .unique()
        .take(8)
        .map(|(key, advice)| format!("{} is not enforced: {advice}", quote(key)))
        .collect()
}

/// KAI reads its queue and its gang from the pod's owner too.
pub fn warn_of_workload(workload: &Value) -> impl Iterator<Item = String> {
    let maps = ["labels", "annotations"].map(|map| workload["metadata"][map].as_object());
    maps.into_iter().flatten().flat_map(Map::keys).take(64).filter_map(|key| {
        let (_, advice) =
            KEYS.iter().find(|(start, _)| start.starts_with("kai.") && key.starts_with(start))?;
        Some(format!("the workload's {} is not enforced: {advice}", quote(key)))
    })
}
