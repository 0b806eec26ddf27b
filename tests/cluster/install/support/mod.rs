//! Stand-ins for other projects' programs, and probes that several install tests share.

pub mod cert_manager;
pub mod cli;
pub mod load;
pub mod plugin;
pub mod tls;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, ResourceExt};
use vramshare_dev::host::checkout;
use vramshare_dev::{Cluster, Namespace, PodExt, SYSTEM_NAMESPACE};

/// A file or folder under `deploy/`.
pub fn deploy(path: &str) -> PathBuf {
    checkout::root().join("deploy").join(path)
}

/// The values files of all platforms.
pub fn platforms() -> Result<Vec<PathBuf>> {
    let files = std::fs::read_dir(deploy("platforms"))?.map(|entry| Ok(entry?.path()));
    files.collect()
}

/// Runs kubectl with arguments that hold no spaces.
pub async fn kubectl(cluster: &Cluster, line: &str) -> Result<String> {
    cluster.kubectl(&line.split_whitespace().collect::<Vec<_>>()).await
}

/// Waits until every agent runs the DaemonSet's newest template.
pub async fn wait_for_agents(cluster: &Cluster) -> Result<()> {
    let sets = Api::<DaemonSet>::namespaced(cluster.client(), SYSTEM_NAMESPACE);
    let rolled_out = async || {
        let set = sets.get("vramshare-agent").await?;
        let status = set.status.unwrap_or_default();
        let all = Some(status.desired_number_scheduled);
        ensure!(
            status.observed_generation == set.metadata.generation
                && [status.updated_number_scheduled, status.number_available] == [all; 2],
            "the DaemonSet's status is {status:?}"
        );
        Ok(())
    };
    cluster.wait_for("the agents to roll out", rolled_out).await
}

/// Fails unless `pod`, as it was when it started, still runs the same process.
pub async fn assert_undisturbed(cluster: &Cluster, namespace: &Namespace, pod: &Pod) -> Result<()> {
    let now = namespace.pod(&pod.name_any()).await?;
    ensure!(now.is_running(), "{} has the status {:?}", pod.name_any(), now.status);
    let pid = cluster.container_pid(pod, "main")?;
    assert_eq!(cluster.container_pid(&now, "main")?, pid);
    assert!(cluster.node(pod.node().unwrap_or_default()).machine.path(format!("/proc/{pid}")).exists());
    Ok(())
}
