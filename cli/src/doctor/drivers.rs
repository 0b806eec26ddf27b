//! Whether the DaemonSets that set a GPU node up can land on a pool's nodes. Without them a node gets no driver, and is billed all
//! the same.

use anyhow::{Context, Result};
use k8s_openapi::api::apps::v1::DaemonSet;
use kube::{ResourceExt, api::ListParams};
use vramshare_shared::{Pool, cluster::Constraints, names::POOL_TAINT, text::some_of};

use super::finding::Finding;
use crate::{
    connection::{Cluster, list},
    objects::full_name,
};

/// The GPU Operator steers each of its DaemonSets by such a label.
const OPERAND: &str = "nvidia.com/gpu.deploy.";
/// These serve cards, and must stay off a pool's nodes.
const RIVALS: [&str; 2] = ["device-plugin", "dra-"];

pub async fn check(cluster: &Cluster, pools: &[Pool]) -> Result<Vec<Finding>> {
    if pools.is_empty() {
        return Ok(Vec::new());
    }
    let kept_out =
        list(&cluster.all(), ListParams::default(), is_kept_out).await.context("cannot list DaemonSets")?;
    let names: Vec<_> = kept_out.iter().map(full_name).collect();
    Ok(Vec::from_iter((!names.is_empty()).then(|| {
        Finding::fail(
            format!(
                "the taint {POOL_TAINT} keeps out {}, so a pool's nodes would get no driver",
                some_of(&names)
            ),
            "have them tolerate it; for the GPU Operator, use deploy/examples/gpu-operator/values.yaml",
        )
    })))
}

fn is_kept_out(set: &DaemonSet) -> bool {
    let Some(pod) = set.spec.as_ref().and_then(|spec| spec.template.spec.as_ref()) else { return false };
    let name = set.name_any();
    let is_operand = pod.node_selector.iter().flatten().any(|(key, _)| key.starts_with(OPERAND));
    // The Operator finds GPU nodes by the labels of Node Feature Discovery.
    let is_needed = is_operand
        || name.contains("node-feature-discovery-worker")
        || name == "nfd-worker"
        || name.contains("nvidia-driver");
    let tolerant =
        Constraints { tolerations: pod.tolerations.clone().unwrap_or_default(), ..Default::default() };
    is_needed && !RIVALS.iter().any(|rival| name.contains(rival)) && !tolerant.tolerates(&Pool::taint())
}
