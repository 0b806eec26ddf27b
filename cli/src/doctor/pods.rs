//! The cluster's pods that some check needs, read in one pass.

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use kube::api::ListParams;
use vramshare_shared::cluster::PodFacts;

use super::{
    facts::{Facts, is_left_out},
    finding::Finding,
    rivals,
};
use crate::{
    connection::{Cluster, list},
    objects::{full_name, is_finished},
    terminal::some_of,
};

pub async fn read(cluster: &Cluster, facts: &Facts) -> Result<Vec<Pod>> {
    let is_troubled = |pod: PodFacts| pod.has_unreadable_ticket || pod.awaits_kubelet_since.is_some();
    let matters = |pod: &Pod| {
        !is_finished(pod)
            && (rivals::which(pod).is_some() || is_left_out(facts, pod) || is_troubled(PodFacts::of(pod)))
    };
    list(&cluster.all(), ListParams::default(), matters).await.context("cannot list the cluster's pods")
}

pub fn check(pods: &[Pod]) -> Vec<Finding> {
    let unreadable: Vec<_> =
        pods.iter().filter(|pod| PodFacts::of(pod).has_unreadable_ticket).map(full_name).collect();
    let finding = Finding::warn(
        format!("the tickets of these pods are from a newer vramshare, or damaged: {}", some_of(&unreadable)),
        "those that run keep their share; create the others again, or upgrade vramshare",
    );
    Vec::from_iter((!unreadable.is_empty()).then_some(finding))
}
