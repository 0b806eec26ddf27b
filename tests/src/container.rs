//! Containers as their node sees them, whatever the API server or the ledger says.

use std::collections::BTreeMap;
use std::fs;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use kube::api::LogParams;
use kube::{Api, ResourceExt};
use nix::sys::signal::Signal;
use nvml_sim::Process;

use crate::local::machine::Machine;
use crate::{Cluster, PodExt};

impl Cluster {
    /// The PID, on its node, of a running container's first process. NVML would report this one.
    pub fn container_pid(&self, pod: &Pod, container: &str) -> Result<u32> {
        let missing = || format!("container {container} of pod {} is not running", pod.name_any());
        let status = pod.status.as_ref().with_context(missing)?;
        let mut statuses = status.container_statuses.iter().chain(&status.init_container_statuses).flatten();
        let id =
            statuses.find(|status| status.name == container).and_then(|status| status.container_id.as_ref());
        let id = id.with_context(missing)?.trim_start_matches("containerd://");
        let file = format!("/run/containerd/io.containerd.runtime.v2.task/k8s.io/{id}/init.pid");
        Ok(fs::read_to_string(self.machine_of(pod)?.path(file)).with_context(missing)?.trim().parse()?)
    }

    /// The environment that a container received.
    ///
    /// A running container's comes from the kernel. One that has ended must have printed its own, as a
    /// [`crate::TestPod`]'s containers do.
    pub async fn container_env(&self, pod: &Pod, container: &str) -> Result<BTreeMap<String, String>> {
        let pods = Api::<Pod>::namespaced(self.client(), &pod.namespace().unwrap_or_default());
        let name = pod.name_any();
        self.wait_for(&format!("the environment of container {container} in pod {name}"), async || {
            let pod = pods.get(&name).await?;
            let (text, separator) = match self.container_pid(&pod, container) {
                Ok(pid) => {
                    (fs::read_to_string(self.machine_of(&pod)?.path(format!("/proc/{pid}/environ")))?, '\0')
                }
                Err(_) => {
                    let params = LogParams { container: Some(container.into()), ..Default::default() };
                    (pods.logs(&name, &params).await?, '\n')
                }
            };
            let pairs = text.split(separator).filter_map(|pair| pair.split_once('='));
            let env: BTreeMap<_, _> = pairs.map(|(key, value)| (key.to_owned(), value.to_owned())).collect();
            // Every container gets this one, so without it we saw the runtime's own process, or no output yet.
            env.contains_key("KUBERNETES_SERVICE_HOST").then_some(env).context("it has not shown one")
        })
        .await
    }

    /// Has the simulated driver report that the pod's container `main` holds `mib` of the card with this UUID.
    pub fn use_memory(&self, pod: &Pod, uuid: &str, mib: u64) -> Result<()> {
        let pid = self.container_pid(pod, "main")?;
        self.node(pod.node().context("the pod is on no node")?).edit_driver(|driver| {
            for card in driver.cards.iter_mut().filter(|card| card.uuid == uuid) {
                card.processes.retain(|process| process.pid != pid);
                card.processes.push(Process::new(pid, mib));
            }
        })
    }

    /// Signals the first process of the pod's first container, from its node.
    pub async fn signal_pod(&self, pod: &Pod, signal: Signal) -> Result<()> {
        let first =
            pod.spec.as_ref().and_then(|spec| spec.containers.first()).context("the pod has no container")?;
        self.machine_of(pod)?.signal(self.container_pid(pod, &first.name)?, signal).await
    }

    fn machine_of(&self, pod: &Pod) -> Result<Machine> {
        Ok(self.node(pod.node().with_context(|| format!("pod {} is on no node", pod.name_any()))?).machine)
    }
}
