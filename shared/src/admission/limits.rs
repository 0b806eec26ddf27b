//! What a namespace allows its pods. Quotas and LimitRanges are checked after us, so one on a resource that we take off a pod
//! would do nothing.

use k8s_openapi::api::core::v1::{Container, PodSpec};

use super::builds::builds;
use crate::{
    Mib, Settings,
    api::{Amount, Request},
    cluster::{Bound, Cluster, GPU_QUOTA, ModelRules, max_gpu_mem},
    containers::{all_containers, effective, resource_of},
    names::{annotation, label, resource},
    quantity,
    request::{Asked, Denial, HAMI_RESOURCES},
};

const ALIYUN_QUOTA: &str = "requests.aliyun.com/gpu-mem";

/// Whether a quota's key is meant for GPUs, and does not count every sharing pod.
pub fn misses_shares(key: &str, settings: &Settings) -> bool {
    let named = key.trim_start_matches("requests.").trim_start_matches("limits.");
    (key != GPU_QUOTA && [resource::GPU_MEM, resource::ALIYUN_MEM, resource::ALIYUN_COUNT].contains(&named))
        || (settings.spellings.hami && HAMI_RESOURCES.contains(&named))
        || (settings.spellings.nvidia && resource::is_nvidias(named))
}

/// Denies a pod that would escape its namespace's only GPU quota. Beside one that does count it, it gets a warning.
pub(super) fn check_quotas(
    cluster: &Cluster,
    namespace: &str,
    asked: &mut Asked,
    settings: &Settings,
) -> Result<(), Denial> {
    let quotas = cluster.quotas().of(namespace);
    let is_counted = quotas.clone().any(|(_, quota)| quota.gpu_mem().is_some());
    let fix = format!("kubectl create quota gpu-mem -n {namespace} --hard={GPU_QUOTA}=32Gi");
    for (name, key) in quotas.flat_map(|(name, quota)| quota.keys.iter().map(move |key| (name, key))) {
        let named = key.trim_start_matches("requests.").trim_start_matches("limits.");
        // Where we serve whole cards, a pod could otherwise get them by another spelling.
        let is_removed = asked.consumes(named) || (settings.spellings.nvidia && resource::is_nvidias(named));
        let cause = format!("the quota {name} on {key} cannot count this pod");
        if is_removed && !is_counted {
            return Err(Denial(format!(
                "{cause}, as vramshare serves its cards; add a quota on their memory: {fix}"
            )));
        } else if is_removed {
            asked.warnings.push(format!("{cause}; only the one on {GPU_QUOTA} does"));
        } else if misses_shares(key, settings)
            && !is_counted
            && !(key == ALIYUN_QUOTA && asked.aliyun_units.is_some())
        {
            asked.warnings.push(format!("{cause}; write {GPU_QUOTA} there"));
        }
    }
    Ok(())
}

/// The quota would refuse the pod after us, with its memory reserved.
pub(super) fn check_class(cluster: &Cluster, namespace: &str, spec: &PodSpec) -> Result<(), Denial> {
    let class = spec.priority_class_name.as_deref().unwrap_or_default();
    cluster.quotas().forbidding_class(namespace, class).map_or(Ok(()), |quota| {
        Err(Denial(format!(
            "the quota {quota} allows no pods of the PriorityClass {class}; name another class"
        )))
    })
}

/// Keeps a LimitRange's `max` for it, and leaves it the limit of 0 without which it would refuse the pod.
pub(super) fn check_ranges(
    cluster: &Cluster,
    namespace: &str,
    spec: &PodSpec,
    asked: &mut Asked,
) -> Result<(), Denial> {
    for (name, Bound { resource, is_for_pod, min, max, .. }) in cluster.quotas().bounds(namespace) {
        let removed = asked.removed().find(|removed| removed == resource).map(String::from);
        if removed.is_none() && ![resource::GPU_MEM, resource::ALIYUN_MEM].contains(&resource.as_str()) {
            continue;
        }
        if removed.is_some() && min.is_some_and(|min| min > 0) {
            return Err(Denial(format!(
                "the LimitRange {name} has a min of {resource}, which vramshare must take off the pod; remove that min"
            )));
        }
        let amount = |container: &Container| {
            resource_of(container, resource).and_then(|text| quantity::units(text).ok()).unwrap_or(0)
        };
        let most = if *is_for_pod {
            effective(spec, amount)
        } else {
            all_containers(spec).map(amount).max().unwrap_or(0)
        };
        if let Some(max) = max.filter(|max| most > *max) {
            let show = |amount: u64| match resource.as_str() {
                resource::GPU_MEM => Mib::from_bytes_up(amount).to_string(),
                _ => amount.to_string(),
            };
            let (max, most) = (show(max), show(most));
            return Err(Denial(format!(
                "the LimitRange {name} allows {max} of {resource}, not {most}; ask for less"
            )));
        }
        asked.zeroed.extend(removed);
    }
    Ok(())
}

/// In words, where it is the guarantee that sets the charge.
pub(super) fn of_guarantee(request: &Request, charge: Mib) -> Option<String> {
    let is_larger = match request.amount {
        Amount::Memory(size) => charge > size * request.cards.into(),
        Amount::Fraction(part) => request.compute.booked() > part,
        Amount::Whole => false,
    };
    let guarantee = request.compute.guarantee.filter(|_| is_larger)?;
    Some(format!(
        "the pod's guarantee of {guarantee} of a card's time counts as up to {charge} of {}",
        resource::GPU_MEM
    ))
}

pub(super) fn check_size(
    cluster: &Cluster,
    namespace: &str,
    request: &Request,
    charge: impl FnOnce() -> Mib,
) -> Result<(), Denial> {
    let Some(most) = cluster.namespace(namespace).map_or(Ok(None), max_gpu_mem)? else { return Ok(()) };
    match charge() {
        size if size > most => Err(Denial(format!(
            "{}, but its namespace's label {} allows one pod {most}; ask for less",
            of_guarantee(request, size).unwrap_or(format!("the pod could book {size}")),
            label::MAX_GPU_MEM
        ))),
        _ => Ok(()),
    }
}

/// Denies a pod that is too large for the whole quota of each model that could hold it.
pub(super) fn check_model_quotas(
    cluster: &Cluster,
    rules: &ModelRules,
    request: &Request,
    settings: &Settings,
) -> Result<(), Denial> {
    let mut refusal = None;
    for cards in builds(cluster, settings).take_while(|_| !rules.0.is_empty()) {
        for card in cards.iter().filter(|card| request.suits(card)) {
            let need = request.charge_on(card.capacity_mib);
            let Some(quota) = rules.quota(&card.model).filter(|quota| *quota < need) else { return Ok(()) };
            refusal = Some(Denial(format!(
                "the pod would book {need} of {}, but its namespace's annotation {} allows {quota}; ask for less, or for another model",
                card.model,
                annotation::MODELS
            )));
        }
    }
    refusal.map_or(Ok(()), Err)
}

/// Kubernetes' quota still counts a resized pod at its first size.
pub(super) fn check_growth(
    cluster: &Cluster,
    namespace: &str,
    charge: impl FnOnce() -> Mib,
) -> Result<(), Denial> {
    let grown = cluster.growth(namespace);
    match (!grown.is_zero()).then(|| cluster.quota_refusal(namespace, charge())).flatten() {
        Some(why) => Err(Denial(format!(
            "the pod exceeds its quota: {why}, as running pods have grown by {grown}; ask for less, or shrink or end other pods"
        ))),
        None => Ok(()),
    }
}
