//! The pod that a controller would make in place of one that is moved.

use crate::{
    Mib,
    api::feature,
    cluster::{Cluster, PodFacts, QuotaUse, Resources, Unbound, max_gpu_mem},
    names::{label, resource},
    text::digest,
};

/// `None` unless the pod is of a kind that may be moved.
pub(super) fn replacement(cluster: &Cluster, pod: &PodFacts) -> Option<PodFacts> {
    let constraints = pod.sharing.as_ref()?.movable.as_deref().filter(|_| !pod.terminating)?.clone();
    let id = format!("move{:012x}", digest([pod.uid.as_str()]) >> 16);
    let mut next = PodFacts { uid: id.clone(), node: None, ..pod.clone() };
    let sharing = next.sharing.as_mut()?;
    (sharing.id, sharing.unbound) = (id, Some(Box::new(Unbound { constraints, ..Default::default() })));
    let request = std::sync::Arc::make_mut(&mut sharing.request);
    request.selector.allowed_models = cluster.model_rules(&pod.namespace).ok()?.allowed();
    let may_get_a_slice = request.selector.slices.is_some();
    let cap = cluster.namespace(&pod.namespace).and_then(|labels| labels.get(label::MEMORY_CAP));
    request
        .requires
        .extend(cap.filter(|it| *it == "required" && !may_get_a_slice).map(|_| feature::MEMORY_CAP.into()));
    Some(next)
}

/// Why the pod's namespace would refuse a replacement that books this much. Its limits may have been lowered since the pod
/// was created.
pub fn refusal_of_replacement(cluster: &Cluster, pod: &PodFacts, size: Mib) -> Option<String> {
    let (namespace, quotas) = (&pod.namespace, cluster.quotas());
    if let Some(labels) = cluster.namespace(namespace) {
        match max_gpu_mem(labels) {
            _ if labels.get(label::ENABLED).is_none_or(|value| value != "true") => {
                return Some("its namespace has not opted in".into());
            }
            Ok(Some(most)) if size > most => {
                return Some(format!("its namespace's {} is {most}", label::MAX_GPU_MEM));
            }
            Ok(_) => {}
            Err(denial) => return Some(denial.0),
        }
    }
    let mut bounds = quotas.bounds(namespace).filter(|(_, bound)| bound.resource == resource::GPU_MEM);
    let range = bounds.find(|(_, bound)| bound.max.is_some_and(|max| size.bytes() > max));
    let growth = QuotaUse::of_pod(size, &Resources::default())
        .minus(QuotaUse::of_pod(pod.sharing.as_ref()?.charged, &Resources::default()));
    (range.map(|(name, _)| format!("the LimitRange {name} allows less")))
        .or_else(|| quotas.refusal_of_same(namespace, &pod.resources))
        .or_else(|| quotas.refusal(namespace, growth))
}
