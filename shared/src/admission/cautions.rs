//! Warnings about pods and workloads that will be admitted, and may not do what their authors expect.

use k8s_openapi::api::core::v1::{Pod, PodSpec};
use serde_json::Value;

use super::charge::charge_of;
use crate::{
    Settings, Timestamp,
    cluster::{Cluster, NodeState, PodFacts, is_lasting},
    containers::is_sidecar,
    ledger::choose_cards,
    names::{label, resource},
    placement::{Picker, Reason},
    request::{self, Asked, HAMI_RESOURCES, Spellings},
    text::{count, quote},
};

/// The API server notes there what a LimitRange has filled in.
const LIMIT_RANGER: &str = "kubernetes.io/limit-ranger";

pub(super) fn of_pod(pod: &Pod, asked: &Asked, settings: &Settings) -> Vec<String> {
    let Some(spec) = &pod.spec else { return Vec::new() };
    [of_scheduler(spec, settings), of_init_container(spec, asked), of_limit_range(pod)]
        .into_iter()
        .flatten()
        .collect()
}

/// Nothing lists a cluster's schedulers, so only a name that is close to a known one can be doubted.
fn of_scheduler(spec: &PodSpec, settings: &Settings) -> Option<String> {
    let known = ["default-scheduler"].into_iter().chain(settings.scheduler.as_deref());
    let known: Vec<_> = known.chain(settings.legacy_schedulers.iter().map(String::as_str)).collect();
    let name = spec.scheduler_name.as_deref().filter(|name| !name.is_empty() && !known.contains(name))?;
    Some(format!(
        "unless a scheduler named {} runs, the pod never starts and evicts nobody; did you mean {}?",
        quote(name),
        request::nearest(name, &known)?
    ))
}

pub(super) fn of_limit_range(pod: &Pod) -> Option<String> {
    let note = pod.metadata.annotations.as_ref()?.get(LIMIT_RANGER)?;
    let mut ours = HAMI_RESOURCES.into_iter().chain([resource::GPU_MEM, resource::ALIYUN_MEM]);
    let name = ours.find(|name| note.split([' ', ',']).any(|word| word == *name))?;
    Some(format!(
        "a LimitRange has given {name} to a container that did not ask for it; take it out of the LimitRange, or give that container a limit of 0"
    ))
}

/// A restarting kubelet wants a live plugin for the device of every container that is not running.
fn of_init_container(spec: &PodSpec, asked: &Asked) -> Option<String> {
    let mut inits = spec.init_containers.iter().flatten();
    let init = inits.find(|init| !is_sidecar(init) && asked.shares.contains_key(&init.name))?;
    Some(format!(
        "init container {} asks for GPU memory, so the kubelet will fail the running pod if it restarts before the \
         agent is back; if that matters, do its GPU work in a regular container",
        quote(&init.name)
    ))
}

/// For a pod that asks for no share in the spellings that are on, and does in one that is off.
pub fn warn_of_spelling(cluster: &Cluster, pod: &Pod, settings: &Settings) -> Option<String> {
    let is_read = |spellings| request::read(pod, spellings) != Ok(None);
    let has_plugin = |node: &NodeState| {
        node.facts.as_ref().is_some_and(|it| {
            it.allocatable.other.iter().any(|(name, _)| resource::is_nvidias(name))
                && !it.labels.contains_key(label::SHOWS_CARDS)
        })
    };
    let (cause, setting) = match settings.spellings {
        on if is_read(Spellings { hami: true, nvidia: false, ..on }) => {
            ("HAMi's resources are not read".to_owned(), "hami")
        }
        on if is_read(Spellings { kai: true, nvidia: false, ..on }) => {
            ("KAI's annotations are not read".to_owned(), "kai")
        }
        on if is_read(Spellings { nvidia: true, ..on }) && !cluster.nodes().any(has_plugin) => {
            (format!("no node serves {} or slices", resource::NVIDIA_GPU), "nvidia")
        }
        _ => return None,
    };
    Some(format!("{cause}; for cards of vramshare's, set the chart's spellings.{setting}=true"))
}

/// `pod` is the workload's, as proposed.
pub(super) fn of_workload(
    cluster: &Cluster,
    workload: &Value,
    pod: &PodFacts,
    settings: &Settings,
) -> Vec<String> {
    let mut warnings = Vec::from_iter(of_excluded_nodes(cluster, pod, settings));
    let Some(group) = pod.sharing.as_ref().and_then(|sharing| sharing.request.group.as_ref()) else {
        return warnings;
    };
    let (name, size) = (quote(&group.name), group.size);
    let spec = workload.pointer("/spec/jobTemplate/spec").unwrap_or(&workload["spec"]);
    let at_once =
        ["parallelism", "completions", "replicas"].iter().filter_map(|key| spec[key].as_u64()).min();
    if let Some(pods) = at_once.filter(|pods| (1..size.into()).contains(pods)) {
        warnings.push(format!(
            "group {name} starts with {size} members, but this runs {} at once; unless other workloads add the rest, it waits for ever",
            count(pods as usize, "pod")
        ));
    }
    let need = charge_of(cluster, pod, None, settings) * size.into();
    let mut quotas =
        cluster.quotas().of(&pod.namespace).filter_map(|(quota, it)| Some((quota, it.gpu_mem()?)));
    if let Some((quota, allowed)) = quotas.find(|(_, allowed)| *allowed < need) {
        warnings.push(format!("group {name} needs {need} at once, but the quota {quota} allows {allowed}, so it would wait for ever"));
    }
    warnings
}

/// A StatefulSet ends its running pod before it learns that the next has nowhere to go.
fn of_excluded_nodes(cluster: &Cluster, pod: &PodFacts, settings: &Settings) -> Option<String> {
    let (picker, request) =
        (Picker::new(cluster, pod, Timestamp::UNIX_EPOCH)?, &pod.sharing.as_ref()?.request);
    let would_hold = |node: &NodeState| {
        let is_excluded = match picker.admits(node) {
            Err(Reason::Taint(key)) => is_lasting(&key),
            other => matches!(other, Err(Reason::Selector | Reason::VolumeElsewhere(_))),
        };
        !is_excluded
            && node.spec().is_some_and(|spec| {
                choose_cards(&spec.cards, &node.holdings.empty_rooms, request, |_| 0).is_some()
            })
    };
    let has_pool = || settings.growing_pools().any(|pool| pool.could_hold(cluster, pod, settings).is_ok());
    (!cluster.offers(None).is_empty() && !cluster.nodes().any(would_hold) && !has_pool()).then(|| {
        format!("no node that its pods may use has {request} in service, even when empty; they will wait, and a rollout may end running pods for them")
    })
}
