//! Isolation: the pod gets the smallest MIG slice that holds its share, or else a whole card, and has it to itself.

use itertools::Itertools;
use k8s_openapi::api::core::v1::Pod;
use kube_core::ResourceExt;

use super::builds::builds;
use crate::{
    Fraction, Mib, Settings,
    api::{Amount, Request, Slices},
    cluster::{Cluster, max_gpu_mem},
    request::{Asked, Denial, is_isolated},
};

/// Rewrites the request of a pod that is isolated by its annotation or by its namespace. A pod cannot opt out of the latter.
pub(super) fn apply(
    cluster: &Cluster,
    pod: &Pod,
    asked: &mut Asked,
    settings: &Settings,
) -> Result<(), Denial> {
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
    request.selector.max_mib = largest_affordable(cluster, namespace, request, settings)?;
    Ok(())
}

/// A pod that waits is charged for the largest card that it might get. Without this bound, one large card in the cluster would
/// have a small pod refused. It lasts for the pod's life, so it goes by the namespace's limits and not by what is left of them.
/// `None` where the namespace can afford them all.
fn largest_affordable(
    cluster: &Cluster,
    namespace: &str,
    request: &Request,
    settings: &Settings,
) -> Result<Option<Mib>, Denial> {
    let per_pod = cluster.namespace(namespace).map_or(Ok(None), max_gpu_mem)?;
    let quotas = cluster.quotas().of(namespace).filter_map(|(_, quota)| quota.gpu_mem());
    let Some(most) = quotas.chain(per_pod).min() else { return Ok(None) };
    let sizes = builds(cluster, settings).flat_map(|cards| {
        cards.iter().filter(|card| request.suits(card)).map(|card| card.capacity_mib).dedup().collect_vec()
    });
    let sizes = sizes.unique().sorted().collect_vec();
    // If it can afford none, the refusal is to name the smallest.
    let largest = sizes.iter().rfind(|size| **size * request.cards.into() <= most).or(sizes.first());
    Ok(largest.filter(|_| largest != sizes.last()).copied())
}
