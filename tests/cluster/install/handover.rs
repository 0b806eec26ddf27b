//! Each way of handing over a card, seen from inside a container.

use anyhow::{Result, ensure};
use serde_json::json;
use vramshare_dev::{
    Cluster, ClusterSpec, DRIVER_ROOT, GPU_WORKLOAD_IMAGE, Node, NodeSpec, PodExt, TestPod, run,
};
use vramshare_shared::ledger::{AgentState, GpuNode};

use super::support::{kubectl, wait_for_agents};

/// The second card's minor number, which is neither card's index.
const MINOR: u32 = 5;

const REPORT: &str = "echo env=$NVIDIA_VISIBLE_DEVICES cdi=$FROM_CDI; \
    ls -d /dev/nvidia* /var/run/nvidia-container-devices/* /usr/local/nvidia/usr/lib/libnvidia*.so.1 2>/dev/null; gpu-use info";
/// Only the cap makes the card of 16 GiB look like this.
const CAPPED: &str = "total 10240 MiB, free 9940 MiB";

#[tokio::test]
async fn every_handover_mode_shows_a_container_its_share_of_its_own_card_and_no_other() -> Result<()> {
    let node = NodeSpec::new("a").cards(1, "Small", 8192).cards(1, "Large", 16384);
    let node = node.driver(|driver| (driver.cards[0].minor, driver.cards[1].minor) = (4, MINOR));
    let spec = ClusterSpec::new([node])
        .set("webhook.replicas=1,webhook.tolerations[0].key=sku,webhook.tolerations[0].operator=Exists");
    let spec = spec
        .set("enforcement.memoryCap=true")
        .set("runtimeClassName=nvidia,sharingTolerations[0].key=sku,sharingTolerations[0].operator=Exists");
    let cluster = spec.without_install().start().await?;
    let node = cluster.node("a");
    prepare(&cluster, &node).await?;
    let (uuid, own) = (node.uuid(1), format!("/dev/nvidia{MINOR}"));

    assert_eq!(seen(&cluster, "handover=env").await?, [format!("env={uuid} cdi="), own.clone()]);
    assert_eq!(
        seen(&cluster, "handover=volume-mounts").await?,
        [
            "env=/var/run/nvidia-container-devices cdi=",
            &own,
            &format!("/var/run/nvidia-container-devices/{uuid}")
        ]
    );

    // From here on containerd and the kubelet do the work, with no help from a runtime of NVIDIA's.
    node.remove_nvidia_runtime()?;
    for mode in ["handover=cdi", "handover=cdi-annotations"] {
        let seen = seen(&cluster, mode).await?;
        assert!(seen[0].ends_with(&format!(" cdi={uuid}")), "{mode}: {seen:?}");
        assert_eq!(seen[1..], [own.as_str()], "{mode}");
    }
    assert_eq!(
        seen(&cluster, &format!("handover=device-nodes,deviceNodes.driverDir={DRIVER_ROOT}")).await?[1..],
        [
            "/dev/nvidia-uvm",
            "/dev/nvidia-uvm-tools",
            &own,
            "/dev/nvidiactl",
            "/usr/local/nvidia/usr/lib/libnvidia-ml.so.1"
        ]
    );
    Ok(())
}

/// Gives the node what a GPU node has: a taint, a RuntimeClass, device files and a CDI spec.
async fn prepare(cluster: &Cluster, node: &Node) -> Result<()> {
    kubectl(cluster, "taint node a sku=gpu:NoSchedule").await?;
    let class = json!({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "nvidia"}, "handler": "nvidia"});
    cluster.open_namespace("default", true).await?.apply(&class.to_string()).await?;
    node.machine
        .shell("for name in 4 5 ctl -uvm -uvm-tools; do cp -a /dev/null /dev/nvidia$name; done")
        .await?;
    let devices = node.spec.driver.cards.iter().map(|card| {
        let file = json!({"path": format!("/dev/nvidia{}", card.minor)});
        json!({"name": card.uuid, "containerEdits": {"env": [format!("FROM_CDI={}", card.uuid)], "deviceNodes": [file]}})
    });
    let spec =
        json!({"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices.collect::<Vec<_>>()});
    node.machine.write("/etc/cdi/nvidia.json", spec.to_string())
}

/// Installs with these values, and returns the report of a pod that fits only the larger card.
async fn seen(cluster: &Cluster, values: &str) -> Result<Vec<String>> {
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

    let namespace = cluster.namespace().await?;
    let pod =
        namespace.create(&TestPod::new("p").image(GPU_WORKLOAD_IMAGE).gpu_mem("10Gi").script(REPORT)).await?;
    assert_eq!(pod.spec.and_then(|spec| spec.runtime_class_name).as_deref(), Some("nvidia"));
    let ended =
        namespace.wait_for_pod("p", "end", |pod| matches!(pod.phase(), "Succeeded" | "Failed")).await?;
    ensure!(ended.phase() == "Succeeded", "with {values}, its status is {:?}", ended.status);
    let mut lines: Vec<_> = namespace.logs("p", "main").await?.lines().map(str::to_owned).collect();
    assert_eq!(lines.pop().as_deref(), Some(CAPPED), "with {values}");
    Ok(lines)
}
