//! Pods that keep data on their card, and use it when they are told to.

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::{GPU_WORKLOAD_IMAGE, IDLE, Namespace, TestPod};

impl TestPod {
    /// It sees a node with 64 GiB of memory free, which the simulated driver does not take.
    pub fn notebook(name: &str, request: &str, limit: &str) -> Self {
        let pod = Self::new(name).image(GPU_WORKLOAD_IMAGE).script(IDLE).gpu_mem(request);
        pod.annotation("vramshare.io/gpu-mem-limit", limit).host_memory(64)
    }

    /// Replaces the container's `/proc/meminfo`, and its other mounts.
    pub fn host_memory(self, gib: u64) -> Self {
        let file = json!({"path": "meminfo", "fieldRef": {"fieldPath": "metadata.annotations['meminfo']"}});
        self.annotation("meminfo", &format!("MemAvailable: {} kB", gib << 20))
            .spec(json!({"volumes": [{"name": "meminfo", "downwardAPI": {"items": [file]}}]}))
            .merge_container(json!({"volumeMounts": [{"name": "meminfo", "mountPath": "/proc/meminfo", "subPath": "meminfo"}]}))
    }
}

impl Namespace {
    pub async fn suspend_after(&self, time: &str) -> Result<()> {
        let label = format!("vramshare.io/suspend-after={time}");
        self.cluster.kubectl(&["label", "--overwrite", "namespace", &self.name, &label]).await.map(drop)
    }

    /// Starts `gpu-use notebook` in a pod, and tries again for as long as that is refused its memory.
    pub async fn open_notebook(&self, pod: &str, mib: u64) -> Result<()> {
        let script = format!(
            "rm -f /tmp/cells /tmp/said; mkfifo /tmp/cells /tmp/said; exec 3<>/tmp/said
            gpu-use notebook {mib} <>/tmp/cells 1<>/tmp/said 2>&1 & head -n 1 /tmp/said"
        );
        let open = async || {
            let said = self.exec(pod, "main", &script).await?;
            ensure!(said.starts_with("it holds"), "it said {said:?}");
            Ok(())
        };
        self.cluster.wait_for(&format!("{pod} to get {mib} MiB"), open).await
    }

    pub async fn begin_cell(&self, pod: &str) -> Result<()> {
        self.exec(pod, "main", "echo 1<>/tmp/cells").await.map(drop)
    }

    /// Returns the cell's milliseconds.
    pub async fn finish_cell(&self, pod: &str) -> Result<f64> {
        let said = self.exec(pod, "main", "timeout 90 head -n 1 /tmp/said").await?;
        let time =
            said.split_once(" found its data in ").and_then(|(_, rest)| rest.split(' ').next()?.parse().ok());
        time.with_context(|| format!("{pod} said {said:?}"))
    }

    pub async fn run_cell(&self, pod: &str) -> Result<f64> {
        self.begin_cell(pod).await?;
        self.finish_cell(pod).await
    }

    /// Waits until the pod's condition `vramshare.io/Awake` has this reason, and returns its message.
    pub async fn wait_for_sleep(&self, pod: &str, reason: &str) -> Result<String> {
        let message = |pod: &_| {
            let condition = crate::PodExt::condition(pod, "vramshare.io/Awake")?;
            condition.message.clone().filter(|_| condition.reason.as_deref() == Some(reason))
        };
        Ok(message(&self.wait_for_pod(pod, &format!("be {reason}"), |pod| message(pod).is_some()).await?)
            .unwrap_or_default())
    }
}
