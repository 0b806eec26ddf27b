//! Isolation: the pod gets the smallest MIG slice that holds its share, or else a whole card, and has it to itself.

use k8s_openapi::api::core::v1::Pod;
use kube_core::ResourceExt;

use crate::{
    Fraction,
    api::{Amount, Slices},
    cluster::Cluster,
    request::{Asked, Denial, is_isolated},
};

/// Rewrites the request of a pod that is isolated by its annotation or by its namespace. A pod cannot opt out of the latter.
pub(super) fn apply(cluster: &Cluster, pod: &Pod, asked: &mut Asked) -> Result<(), Denial> {
    let namespace = pod.metadata.namespace.as_deref().unwrap_or_default();
    let by_namespace = cluster.namespace(namespace).map_or(Ok(false), is_isolated);
    let by_namespace = by_namespace.map_err(|cause| Denial(format!("the namespace's label {cause}")))?;
    let request = &mut asked.request;
    if !(is_isolated(pod.annotations())? || by_namespace) || request.selector.slices.is_some() {
        return Ok(());
    }
    let part = match request.amount {
        Amount::Memory(size) => {
            request.selector.min_mib = size;
            Fraction::ZERO
        }
        Amount::Fraction(part) => part,
        Amount::Whole if request.selector.min_mib.is_zero() => return Ok(()),
        Amount::Whole => Fraction::ZERO,
    };
    // Slices have no way to reach each other, so NCCL cannot use them.
    let works_alone = request.cards == 1 && request.group.as_ref().is_none_or(|group| !group.distinct_cards);
    request.selector.slices = works_alone.then_some(Slices::AtLeast(part));
    (request.amount, request.isolated, asked.itemised) = (Amount::Whole, true, false);
    asked.shares.values_mut().for_each(|share| *share = Amount::Whole);
    Ok(())
}
