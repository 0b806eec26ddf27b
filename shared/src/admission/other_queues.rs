//! Warnings for pods that another project queues or gangs, where it and vramshare would not agree.

use k8s_openapi::api::core::v1::Pod;
use serde_json::Value;

use crate::{
    api::{Amount, Request},
    containers::charged,
    names::{annotation, label, resource},
    request::Asked,
};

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
pub(super) fn warn_of_miscount(workload: &Value, template: &Pod, asked: &Asked) -> Option<String> {
    let job = workload.pointer("/spec/jobTemplate").or((workload["kind"] == "Job").then_some(workload))?;
    job["metadata"]["labels"].get(label::KUEUE_QUEUE)?;
    let (counted, name, request) = (charged(template.spec.as_ref()?), resource::GPU_MEM, &asked.request);
    let others =
        asked.aliyun_units.map(|_| resource::ALIYUN_MEM).or(asked.consumed.first().map(String::as_str));
    match (request.amount, others) {
        (_, Some(other)) => Some(format!(
            "Kueue admits a Job that asks for {} only if its configuration turns that into {name}, as vramshare's example does",
            other.escape_debug()
        )),
        (Amount::Memory(size), _)
            if size * request.cards.into() == counted && request.compute.guarantee.is_none() =>
        {
            None
        }
        _ => Some(format!(
            "Kueue will count {counted} of {name} for each pod, though each takes {request}; have Kueue queue its pods in \
             place of the Job"
        )),
    }
}
