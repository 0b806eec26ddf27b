//! NVIDIA's real container toolkit, over the simulated driver. The agent too gets the driver only from it.

use anyhow::{Result, ensure};
use vramshare_dev::{Cluster, ClusterSpec, DRIVER_ROOT, GPU_WORKLOAD_IMAGE, TestPod, run};
use vramshare_shared::api::AgentState;

use crate::install::handover::{FILES, gpu_cluster, seen, the_runtime_reads_each_way_of_naming_cards};
use crate::install::support::cli::{diagnosis, vramshare};
use crate::install::support::wait_for_agents;
use crate::operating::assert_says;
use crate::sharing::ledger;

/// How the GPU Operator sets the runtime up: bare names are of a kind that has no single cards.
const OPERATOR: &str = "nvidia-container-runtime.mode=cdi nvidia-container-runtime.modes.cdi.default-kind=management.nvidia.com/gpu";

#[tokio::test]
#[ignore = "peers tier"]
async fn nvidias_runtime_starts_capped_pods_in_each_mode_and_the_agent_finds_the_driver_after_a_reboot()
-> Result<()> {
    let cluster = gpu_cluster().await?;
    let node = cluster.node("a");
    node.install_nvidia_toolkit().await?;
    let works = async |values: &str| {
        assert_eq!(seen(&cluster, &format!("agent.driverRoot=,{values}"), "").await?, FILES, "{values}");
        anyhow::Ok(())
    };

    node.use_nvidia_toolkit("").await?;
    the_runtime_reads_each_way_of_naming_cards(&cluster).await?;
    works("handover=env").await?;
    let checked = vramshare(&cluster, "doctor --run-pod").await?;
    assert!(checked.success && checked.text.contains("by nvidia-smi"), "{}", checked.text);
    works("passDeviceSpecs=true").await?;

    let generate = format!(
        "nvidia-ctk cdi generate --driver-root={DRIVER_ROOT} --dev-root=/ --nvidia-cdi-hook-path=/opt/bin/nvidia-cdi-hook \
         --output=/etc/cdi/nvidia.yaml"
    );
    node.machine.shell(&generate).await?;
    works("handover=cdi").await?;
    works("handover=cdi-annotations").await?;
    node.machine.shell("rm /etc/cdi/nvidia.yaml").await?;

    let by_mounts_only = "accept-nvidia-visible-devices-as-volume-mounts=true accept-nvidia-visible-devices-envvar-when-unprivileged=false";
    node.use_nvidia_toolkit(by_mounts_only).await?;
    works("handover=volume-mounts").await?;

    node.use_nvidia_toolkit(OPERATOR).await?;
    works("handover=jit-cdi").await?;
    the_agent_starts_before_the_driver(&cluster).await
}

async fn the_agent_starts_before_the_driver(cluster: &Cluster) -> Result<()> {
    let node = cluster.node("a");
    node.remove_nvidia_runtime()?;
    cluster.reboot("a").await?;
    diagnosis(cluster, "a: the agent finds no NVIDIA driver", "nvidia-smi").await?;
    node.use_nvidia_toolkit(OPERATOR).await?;
    let serves = async || {
        ensure!(ledger(cluster, "a").await?.spec.agent.state == AgentState::Serving);
        Ok(())
    };
    cluster.wait_for("the agent's next container to find the cards", serves).await?;
    cluster.wait_until_placing().await?;
    cluster.namespace().await?.run(&TestPod::new("after").gpu_mem("1Gi")).await.map(drop)
}

#[tokio::test]
#[ignore = "peers tier"]
async fn nvidias_runtime_gives_a_pod_its_slice_and_no_other() -> Result<()> {
    let cluster = ClusterSpec::new(["a=A100:40960/3g.20gb+2g.10gb".parse()?])
        .set("webhook.replicas=1")
        .without_install()
        .start()
        .await?;
    let node = cluster.node("a");
    node.make_slice_files().await?;
    node.install_nvidia_toolkit().await?;
    node.use_nvidia_toolkit("").await?;
    let generate = format!(
        "nvidia-ctk cdi generate --driver-root={DRIVER_ROOT} --dev-root=/ --nvidia-cdi-hook-path=/opt/bin/nvidia-cdi-hook \
         --output=/etc/cdi/nvidia.yaml"
    );
    for mode in ["env", "jit-cdi", "cdi"] {
        if mode == "cdi" {
            node.machine.shell(&generate).await?;
        }
        run(cluster
            .install_command()
            .args(["--set", &format!("agent.driverRoot=,agent.mig=true,handover={mode}")]))
        .await?;
        wait_for_agents(&cluster).await?;
        cluster.wait_until_placing().await?;
        let namespace = cluster.namespace().await?;
        let pod = TestPod::new("p")
            .image(GPU_WORKLOAD_IMAGE)
            .gpu_mem("4Gi")
            .annotation("vramshare.io/isolated", "true");
        namespace.run(&pod).await?;
        let said =
            namespace.exec("p", "main", "echo /dev/nvidia[0-9] /dev/nvidia-caps/*; gpu-use info").await?;
        assert_says(
            &said,
            "/dev/nvidia0 /dev/nvidia-caps/nvidia-cap104 /dev/nvidia-caps/nvidia-cap105 total 9984 MiB",
        );
        namespace.delete_pods().await?;
    }
    Ok(())
}
