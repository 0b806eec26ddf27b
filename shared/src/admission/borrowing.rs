//! A pod's limit, and the changes of its size and limit. However the limit is written, the stored pod has it as an annotation.

use k8s_openapi::api::core::v1::{Container, Pod};
use serde_json::Value;

use super::strip::{containers, read, set_resource};
use crate::{
    Mib,
    api::{Amount, Request},
    cluster::{Cluster, PodFacts},
    containers::{all_containers, charged},
    names::{annotation, resource::GPU_MEM},
    request::{Asked, Denial, Wish},
};

/// Kubernetes refuses an extended resource whose request is below its limit. So the request takes the place of both.
/// Returns the pod's limit, if it was written that way.
pub(super) fn fold_limit(object: &mut Value, pod: &Pod) -> Option<Mib> {
    let spec = pod.spec.as_ref()?;
    let lower_request = |container: &Container| {
        let resources = container.resources.as_ref()?;
        let [request, limit] = [&resources.requests, &resources.limits]
            .map(|list| list.as_ref()?.get(GPU_MEM)?.0.parse::<Mib>().ok());
        request.filter(|size| !size.is_zero() && request < limit)
    };
    if all_containers(spec).all(|container| lower_request(container).is_none()) {
        return None;
    }
    for (container, typed) in containers(object).zip(all_containers(spec)) {
        lower_request(typed).inspect(|size| drop(set_resource(container, GPU_MEM, Some(&size.quantity()))));
    }
    Some(charged(spec))
}

/// Settles the limit of a new pod.
pub(super) fn vet(cluster: &Cluster, pod: &Pod, asked: &mut Asked) -> Result<(), Denial> {
    let namespace = pod.metadata.namespace.as_deref().unwrap_or_default();
    let (wish, request) = (Wish::of(pod.metadata.annotations.as_ref())?, &asked.request);
    let wish = Wish { limit: wish.limit.or(asked.limit), ..wish };
    check(cluster, namespace, request, wish)?;
    Wish::stays_awake(pod.metadata.annotations.as_ref())?;
    cluster.suspend_after(namespace)?;
    if let Some(size) = wish.size {
        asked.warnings.push(format!(
            "the pod starts with {request}, and {} then resizes it to {size}",
            annotation::REQUEST
        ));
    }
    if wish.limit.is_some() && !asked.is_capped {
        asked.warnings.push("the pod cannot borrow: the memory cap is off here".into());
    }

    // To evict one member of a group would stop them all, so they borrow only if they ask to.
    let is_meant = cluster.allows_borrowing(namespace)? && asked.is_capped && request.group.is_none();
    let largest = cluster.largest_share(namespace, request.cards)?.map(|(most, _)| most);
    let default =
        cluster.default_limit(namespace)?.map(|limit| largest.map_or(limit, |most| limit.min(most)));
    let is_larger = |limit: &Mib| request.amount != Amount::Whole && *limit > request.amount.on(Mib::ZERO);
    asked.limit = wish.limit.or(default.filter(|limit| is_meant && is_larger(limit)));
    Ok(())
}

/// Denies an update that asks for a size or a limit that the pod can never have. Otherwise it may return a warning.
pub fn vet_resize(cluster: &Cluster, new: &Value, old: &Value) -> Result<Option<String>, Denial> {
    let has_changed = |key: &str| new["metadata"]["annotations"][key] != old["metadata"]["annotations"][key];
    if has_changed(annotation::SUSPEND) {
        Wish::stays_awake(serde_json::from_value(new["metadata"]["annotations"].clone()).ok().as_ref())?;
    }
    let [of_size, of_limit] = [annotation::REQUEST, annotation::LIMIT].map(has_changed);
    let Some(pod) = (of_size || of_limit).then(|| read(&mut new.clone()).ok()).flatten() else {
        return Ok(None);
    };
    let facts = PodFacts::of(&pod);
    let (Some(sharing), Some(stretching)) = (&facts.sharing, facts.stretching()) else { return Ok(None) };
    // A pod may grow past its old limit, and then borrows no more.
    let wish = stretching.wish.clone()?;
    check(
        cluster,
        &facts.namespace,
        &sharing.request,
        Wish { limit: wish.limit.filter(|_| of_limit), ..wish },
    )?;
    let size = wish.size.filter(|_| of_size);
    let Some(node) = &facts.node else {
        return Ok(size.map(|_| {
            format!("the pod still waits for {}, and is resized only once it runs", sharing.request)
        }));
    };
    let too_small = || {
        let node = cluster.node(node)?;
        node.smaller_card(node.spec()?.started_by(&facts.uid)?, size?)
    };
    too_small().map_or(Ok(None), |why| {
        Err(Denial(format!("the pod can never have that size, as {why}; ask for less")))
    })
}

fn check(cluster: &Cluster, namespace: &str, request: &Request, wish: Wish) -> Result<(), Denial> {
    let size = wish.size.unwrap_or(request.amount.on(Mib::ZERO));
    if let Some(limit) = wish.limit.filter(|limit| *limit < size) {
        return Err(Denial(format!(
            "the pod's limit of {limit} is below its request of {size}; raise the limit"
        )));
    }
    let Some(asked) = wish.limit.max(wish.size) else { return Ok(()) };
    match cluster.largest_share(namespace, request.cards)? {
        Some((most, rule)) if asked > most => Err(Denial(format!(
            "the pod could hold {}, but {rule}; ask for less",
            asked * request.cards.into()
        ))),
        _ => Ok(()),
    }
}
