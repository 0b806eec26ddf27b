//! Each way of handing over a card, seen from inside a container.

use anyhow::{Result, ensure};
use serde_json::json;
use vramshare_dev::{Cluster, ClusterSpec, DRIVER_ROOT, GPU_WORKLOAD_IMAGE, NodeSpec, PodExt, TestPod, run};
use vramshare_shared::api::{AgentState, GpuNode};

use super::support::{cli::diagnosis, kubectl, wait_for_agents};

/// The second card's minor number is neither card's index.
pub const FILES: &str = "/dev/nvidia-uvm /dev/nvidia-uvm-tools /dev/nvidia5 /dev/nvidiactl";
/// Only the cap makes the card of 16 GiB look like this.
const CAPPED: &str = "total 10240 MiB, free 9940 MiB";

#[tokio::test]
async fn every_handover_mode_shows_a_container_its_share_of_its_own_card_and_no_other() -> Result<()> {
    let cluster = gpu_cluster().await?;
    let node = cluster.node("a");
    node.make_device_files().await?;
    for mode in ["env", "jit-cdi", "volume-mounts"] {
        assert_eq!(seen(&cluster, &format!("handover={mode}"), "").await?, FILES, "{mode}");
    }
    the_runtime_reads_each_way_of_naming_cards(&cluster).await?;

    // From here on containerd and the kubelet do the work, with no help from a runtime of NVIDIA's. The agent's probe
    // needs the cards too, but the cap is proved by now.
    node.remove_nvidia_runtime()?;
    assert_eq!(seen(&cluster, "passDeviceSpecs=true", "").await?, FILES);
    let file = |name: &str| json!({"path": format!("/dev/nvidia{name}")});
    let cards = node.spec.driver.cards.iter();
    let devices = cards.map(
        |card| json!({"name": card.uuid, "containerEdits": {"deviceNodes": [file(&card.minor.to_string())]}}),
    );
    let spec = json!({
        "cdiVersion": "0.5.0",
        "kind": "nvidia.com/gpu",
        "devices": devices.collect::<Vec<_>>(),
        "containerEdits": {"deviceNodes": (["ctl", "-uvm", "-uvm-tools"].map(file))},
    });
    node.machine.write("/etc/cdi/nvidia.json", spec.to_string())?;
    for mode in ["handover=cdi", "handover=cdi-annotations"] {
        assert_eq!(seen(&cluster, mode, "").await?, FILES, "{mode}");
    }

    node.machine.shell("rm /dev/nvidia-uvm-tools").await?;
    let (mode, library) = (
        format!("handover=device-nodes,deviceNodes.driverDir={DRIVER_ROOT}"),
        "/usr/local/nvidia/usr/lib/libnvidia-ml.so.1",
    );
    assert_eq!(
        seen(&cluster, &mode, library).await?,
        format!("/dev/nvidia-uvm /dev/nvidia5 /dev/nvidiactl {library}")
    );
    node.machine.shell("rm /dev/nvidia-uvm").await?;
    diagnosis(&cluster, "the node has no /dev/nvidia-uvm; run `nvidia-modprobe", "").await?;
    let namespace = cluster.namespace().await?;
    assert_eq!(namespace.create(&TestPod::new("waits").gpu_mem("1Gi")).await?.booked_uuid(), None);
    node.make_device_files().await?;
    namespace.wait_for_phase("waits", "Running").await.map(drop)
}

/// One node as GPU nodes are, with a taint and a RuntimeClass. The chart is not yet installed.
pub async fn gpu_cluster() -> Result<Cluster> {
    let node = NodeSpec::new("a").cards(1, "Small", 8192).cards(1, "Large", 16384);
    let node = node.driver(|driver| (driver.cards[0].minor, driver.cards[1].minor) = (4, 5));
    let spec = ClusterSpec::new([node])
        .set("webhook.replicas=1,webhook.tolerations[0].key=sku,webhook.tolerations[0].operator=Exists")
        .set("runtimeClassName=nvidia,sharingTolerations[0].key=sku,sharingTolerations[0].operator=Exists");
    let cluster = spec.without_install().start().await?;
    kubectl(&cluster, "taint node a sku=gpu:NoSchedule").await?;
    let class = json!({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "nvidia"}, "handler": "nvidia"});
    cluster.open_namespace("default", true).await?.apply(&class.to_string()).await?;
    Ok(cluster)
}

/// The stand-in and NVIDIA's own runtime must both pass this.
pub async fn the_runtime_reads_each_way_of_naming_cards(cluster: &Cluster) -> Result<()> {
    let (namespace, node) = (cluster.plain_namespace().await?, cluster.node("a"));
    let both = FILES.replace("/dev/nvidia5", "/dev/nvidia4 /dev/nvidia5");
    let ways =
        [("1", FILES), ("all", &both), (&format!("0,{}", node.uuid(1)), &both), ("void", "/dev/nvidia*")];
    for (number, (named, files)) in ways.into_iter().enumerate() {
        let (name, tolerant) = (format!("p{number}"), json!({"tolerations": [{"operator": "Exists"}]}));
        let pod = TestPod::new(&name).env("NVIDIA_VISIBLE_DEVICES", named).spec(tolerant);
        namespace.create(&pod.script("echo /dev/nvidia*")).await?;
        namespace.wait_for_phase(&name, "Succeeded").await?;
        assert_eq!(namespace.logs(&name, "main").await?.trim(), files, "{named}");
    }
    Ok(())
}

/// Installs with these values, and runs a pod that fits only the larger card. Returns which of the device files and
/// `more` it has.
pub async fn seen(cluster: &Cluster, values: &str, more: &str) -> Result<String> {
    let registration = async || anyhow::Ok(cluster.api::<GpuNode>().get("a").await?.spec.agent);
    let before = registration().await.ok().and_then(|agent| agent.registered_at);
    run(cluster.install_command().args(["--set", values])).await?;
    wait_for_agents(cluster).await?;
    let registered = async || {
        let agent = registration().await?;
        ensure!(agent.state == AgentState::Serving && agent.registered_at != before, "it is {agent:?}");
        Ok(())
    };
    cluster.wait_for("the new agent to register", registered).await?;
    cluster.wait_until_placing().await?;

    let (namespace, report) =
        (cluster.namespace().await?, format!("echo $(ls -d /dev/nvidia* {more}); gpu-use info"));
    let pod = namespace
        .create(&TestPod::new("p").image(GPU_WORKLOAD_IMAGE).gpu_mem("10Gi").script(&report))
        .await?;
    assert_eq!(pod.spec.and_then(|spec| spec.runtime_class_name).as_deref(), Some("nvidia"));
    let ended =
        namespace.wait_for_pod("p", "end", |pod| matches!(pod.phase(), "Succeeded" | "Failed")).await?;
    let log = namespace.logs("p", "main").await?;
    ensure!(
        ended.phase() == "Succeeded",
        "with {values}, it said {log:?}, and its status is {:?}",
        ended.status
    );
    let (files, card) = log.trim().split_once('\n').unwrap_or_default();
    assert_eq!(card, CAPPED, "with {values}");
    Ok(files.into())
}
