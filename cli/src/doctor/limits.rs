//! Namespaces' labels, quotas and LimitRanges that do not do what their authors meant.

use anyhow::Result;
use k8s_openapi::api::core::v1::Namespace;
use vramshare_shared::{
    Settings,
    admission::misses_shares,
    cluster::{Cluster as Index, GPU_QUOTA, Labels, max_gpu_mem},
    enforcement::Enforcement,
    memory_cap::MemoryCap,
    names::{annotation, label, resource},
    request::HAMI_RESOURCES,
    text::quote,
};

use super::finding::Finding;
use crate::{connection::Cluster, explain::world};

pub async fn check(cluster: &Cluster, settings: &Settings) -> Result<Vec<Finding>> {
    let mut index = Index::default();
    world::read_into::<Namespace>(cluster, &mut index).await?;
    world::read_quotas(cluster, &mut index).await?;
    let of_namespace = |(name, labels): (&String, &Labels)| {
        let has_opted_in = labels.get(label::ENABLED).is_some_and(|value| value == "true");
        let limits = if has_opted_in { of_limits(&index, name, settings) } else { Vec::new() };
        of_labels(&index, name, labels).into_iter().chain(limits)
    };
    Ok(index.namespaces().flat_map(of_namespace).collect())
}

fn of_labels(index: &Index, namespace: &str, labels: &Labels) -> Vec<Finding> {
    let judge = |(key, value): (&String, &String)| {
        let (is_read, values) = match key.as_str() {
            label::ENABLED => (["true", "false"].contains(&value.as_str()), "true"),
            label::ENFORCEMENT => (value.parse::<Enforcement>().is_ok(), "protect|evict|warn"),
            label::MEMORY_CAP => (MemoryCap::of(Some(value), false).is_ok(), "true|false|required"),
            label::MAX_GPU_MEM => (max_gpu_mem(labels).is_ok(), "8Gi"),
            label::DEFAULT_LIMIT => (index.default_limit(namespace).is_ok(), "12Gi"),
            label::BORROWING => (index.allows_borrowing(namespace).is_ok(), "true|false"),
            label::SUSPEND_AFTER => (index.suspend_after(namespace).is_ok(), "10m"),
            annotation::MODELS => return of_models(index, namespace),
            _ => return None,
        };
        let cause =
            format!("namespace {namespace} has the label {key}={}, which means nothing", quote(value));
        (!is_read).then(|| {
            Finding::fail(cause, format!("kubectl label namespace {namespace} --overwrite {key}={values}"))
        })
    };
    labels.iter().filter_map(judge).collect()
}

fn of_models(index: &Index, namespace: &str) -> Option<Finding> {
    let fix =
        format!("kubectl annotate namespace {namespace} --overwrite {}='T4, A100=80Gi'", annotation::MODELS);
    index
        .model_rules(namespace)
        .err()
        .map(|denial| Finding::fail(format!("namespace {namespace}: {denial}"), fix))
}

fn of_limits(index: &Index, namespace: &str, settings: &Settings) -> Vec<Finding> {
    let is_removed = |name: &str| {
        (settings.spellings.hami && HAMI_RESOURCES.contains(&name))
            || (settings.spellings.nvidia && name == resource::NVIDIA_GPU)
    };
    let (quotas, mut findings) = (index.quotas().of(namespace), Vec::new());
    let is_counted = quotas.clone().any(|(_, quota)| quota.gpu_mem().is_some());
    for (name, key) in
        quotas.flat_map(|(name, quota)| quota.keys.iter().map(move |key| (name, key))).filter(|_| !is_counted)
    {
        let cause = format!("the quota {name} on {key} does not count every sharing pod");
        let fix = format!("kubectl create quota gpu-mem -n {namespace} --hard={GPU_QUOTA}=32Gi");
        findings.extend(misses_shares(key, settings).then(|| Finding::warn(cause, fix)));
    }
    for (name, bound) in index.quotas().bounds(namespace) {
        let (key, is_ours) =
            (&bound.resource, [resource::GPU_MEM, resource::ALIYUN_MEM].contains(&&*bound.resource));
        let fix = format!(
            "take {key} out of it; to cap a pod's share: kubectl label namespace {namespace} {}=8Gi",
            label::MAX_GPU_MEM
        );
        if is_removed(key) && bound.min.is_some_and(|min| min > 0) {
            findings.push(Finding::fail(
                format!("the LimitRange {name} has a min of {key}, which no sharing pod can meet"),
                fix,
            ));
        } else if (is_ours || is_removed(key)) && bound.default.is_some_and(|default| default > 0) {
            findings.push(Finding::warn(
                format!("the LimitRange {name} gives {key} to every container that does not ask for it"),
                fix,
            ));
        }
    }
    findings
}
