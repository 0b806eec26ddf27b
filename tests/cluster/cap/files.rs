//! A state folder that is wiped, removed or full.

use anyhow::{Result, ensure};
use serde_json::json;
use vramshare_dev::{ClusterSpec, GPU_WORKLOAD_IMAGE, NodeSpec, PodExt, Signal};

use super::nodes::{is_proved, says, wait_for_agent};
use super::pods::{label, pod, total_seen};

const FOLDER: &str = "/var/lib/vramshare";

#[tokio::test]
async fn a_wiped_folder_is_mended_and_a_full_one_sends_pods_that_require_the_cap_elsewhere() -> Result<()> {
    let nodes = [("a", 8192), ("b", 16384)].map(|(name, mib)| NodeSpec::new(name).cards(1, "Tesla T4", mib));
    let cluster =
        ClusterSpec::new(nodes).set("webhook.replicas=1,enforcement.computeShares=true").start().await?;
    let (namespace, machine) = (cluster.namespace().await?, cluster.node("a").machine);
    let two = pod("p").gpu_mem("2Gi").container("second").image(GPU_WORKLOAD_IMAGE).gpu_mem("1Gi");
    namespace.run(&two.on_node("a").spec(json!({"restartPolicy": "Always"}))).await?;

    machine.shell(&format!("rm -r {FOLDER}/*")).await?;
    namespace.wait_for_event("p", "NotCapped: the pod has lost the memory cap").await?;
    assert!(namespace.kubectl(&["vramshare", "top"]).await?.contains("uncapped"));
    cluster.signal_pod(&namespace.pod("p").await?, Signal::SIGKILL).await?;
    let is_capped = async || {
        ensure!(total_seen(&namespace, "p").await? == "2048");
        Ok(())
    };
    cluster.wait_for("the container to restart under its own cap", is_capped).await?;
    namespace.run(&pod("later").gpu_mem("1Gi").on_node("a")).await?;
    assert_eq!(total_seen(&namespace, "later").await?, "1024");
    assert!(machine.path(FOLDER).join("record.json").exists());

    // The agent's next container gets a new folder, which is small.
    namespace.delete_pods().await?;
    machine
        .shell(&format!("rm -r {FOLDER}; mkdir {FOLDER}; mount -t tmpfs -o size=8m state {FOLDER}"))
        .await?;
    let has_proved_again = async || {
        ensure!(machine.path(FOLDER).join("cap/probe").exists());
        Ok(())
    };
    cluster.wait_for("the agent to take up the new folder", has_proved_again).await?;
    wait_for_agent(&cluster, "a", "prove the cap", is_proved).await?;
    machine.shell(&format!("cat /dev/zero >{FOLDER}/filler || true")).await?;
    wait_for_agent(&cluster, "a", "offer no cap", says("agent.stateDir is full")).await?;
    let strict = cluster.namespace().await?;
    label(&cluster, &strict, "required").await?;
    let goes_elsewhere = async || {
        let pod = strict.create(&pod("careful").generate_name().gpu_mem("1Gi")).await?;
        ensure!(pod.annotation("vramshare.io/reserved-node") == Some("b"));
        Ok(pod.metadata.name.unwrap_or_default())
    };
    let name = cluster.wait_for("a pod that requires the cap to avoid the node", goes_elsewhere).await?;
    strict.wait_for_phase(&name, "Running").await?;

    machine.shell(&format!("rm {FOLDER}/filler")).await?;
    wait_for_agent(&cluster, "a", "offer the cap again", is_proved).await
}
