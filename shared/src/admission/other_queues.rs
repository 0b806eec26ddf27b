//! Warnings for pods that another project queues or gangs, where it and vramshare would not agree.

use k8s_openapi::api::core::v1::Pod;
use serde_json::Value;

use crate::{
    api::{Amount, Request},
    containers::charged,
    names::{annotation, resource},
};

const KUEUE_QUEUE: &str = "kueue.x-k8s.io/queue-name";

/// Where a pod names a gang that is not [read](crate::request::Gang): the part of the pod, the key, and whose it is.
const GANGS: [(&str, &str, &str); 4] = [
    ("/metadata/annotations", "pod-group-name", "KAI's PodGroup"),
    ("/metadata/annotations", "gang.scheduling.koordinator.sh/name", "Koordinator's gang"),
    ("/metadata/labels", "pod-group.scheduling.sigs.k8s.io", "the coscheduling plugin's PodGroup"),
    ("/spec", "workloadRef", "Kubernetes' Workload"),
];

pub(super) fn warn_of_gang(pod: &Value, request: &Request) -> Option<String> {
    let has = |part: &str, key: &str| pod.pointer(part).is_some_and(|part| !part[key].is_null());
    let (_, key, gang) = GANGS.iter().find(|(part, key, _)| request.group.is_none() && has(part, key))?;
    Some(format!(
        "vramshare does not read {gang} ({key}), so two gangs can each reserve a part of their cards and wait for ever; \
         add the annotations {} and {}",
        annotation::GROUP,
        annotation::GROUP_SIZE
    ))
}

/// Kueue counts a Job by its template, before the webhook has charged its pods. Other workloads it counts pod by pod.
pub(super) fn warn_of_miscount(workload: &Value, template: &Pod, request: &Request) -> Option<String> {
    let job = workload.pointer("/spec/jobTemplate").or((workload["kind"] == "Job").then_some(workload))?;
    job["metadata"]["labels"].get(KUEUE_QUEUE)?;
    let (counted, name) = (charged(template.spec.as_ref()?), resource::GPU_MEM);
    let fix = match request.amount {
        Amount::Memory(size) if size * request.cards.into() == counted => return None,
        _ if request.cards > 1 => "have Kueue queue its pods in place of the Job".to_owned(),
        _ => format!("ask with {name}, or give Kueue a resource transformation"),
    };
    Some(format!("Kueue will count {counted} of {name} for each pod, though each takes {request}; {fix}"))
}
