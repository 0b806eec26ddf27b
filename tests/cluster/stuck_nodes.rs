//! Nodes whose agent, kubelet or disk is in trouble.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::json;
use vramshare_dev::{
    Cluster, ClusterSpec, Component, Namespace, NodeSpec, PodExt, SYSTEM_NAMESPACE, Signal, TestPod,
};

use crate::install::support::cli::{diagnosis, recovery};
use crate::sharing::{check_cards, ledger, sized, waits};

fn one_node() -> ClusterSpec {
    ClusterSpec::new([NodeSpec::new("a").cards(2, "Tesla T4", 16384)]).set("webhook.replicas=1")
}

#[tokio::test]
async fn a_frozen_agent_closes_its_node_is_named_and_is_ended_within_a_minute() -> Result<()> {
    let cluster = one_node().start().await?;
    let (namespace, agent) = (cluster.namespace().await?, cluster.agent_pod("a").await?);
    let process =
        cluster.node("a").machine.path(format!("/proc/{}", cluster.container_pid(&agent, "agent")?));
    cluster.signal_pod(&agent, Signal::SIGSTOP).await?;
    let is_ended = async || (!process.exists()).then_some(()).context("it is still there");
    let meanwhile = async {
        namespace.create(&sized("blocks-the-kubelet", 4)).await?;
        diagnosis(&cluster, "a: the agent or the kubelet is stuck", "within a minute").await?;
        let later = namespace.create_all([sized("later", 4), TestPod::new("plain")]).await?;
        ensure!(later[0].booked_uuid().is_none(), "a pod was sent to the frozen node");
        namespace.wait_for_pod("later", "say why it waits", |pod| waits(pod, "is stuck")).await
    };
    tokio::try_join!(
        cluster.wait_within("the agent to be ended", Duration::from_secs(60), is_ended),
        meanwhile
    )?;

    namespace.wait_for_phase("plain", "Running").await?;
    check_cards(&cluster, &namespace, &[namespace.wait_for_phase("later", "Running").await?]).await?;
    let names_it =
        async || recovery(&cluster).await?.has_finding("warn", "a: the agent was killed", "--previous");
    cluster.wait_for("doctor to name the restart", names_it).await
}

#[tokio::test]
async fn a_stray_agent_works_though_nobody_reads_its_logs_and_the_next_agent_ends_it() -> Result<()> {
    let cluster = one_node().start().await?;
    let (namespace, agent) = (cluster.namespace().await?, cluster.agent_pod("a").await?);
    let (machine, first) = (cluster.node("a").machine, cluster.container_pid(&agent, "agent")?);
    let has_ended =
        async |pid: u32| (!machine.path(format!("/proc/{pid}")).exists()).then_some(()).context("it runs");
    cluster.kill(Component::Kubelet("a")).await?;
    // A copy of the agent that the kubelet does not know, whose output is a full pipe.
    let script = format!(
        r"cd /tmp; mkfifo unread; exec 3<>unread
        dd if=/dev/zero of=unread bs=4096 oflag=nonblock 2>/dev/null || true
        {{ cat /proc/{first}/environ; printf '%s\0' /usr/bin/nsenter -t {first} -m -n -r -w; cat /proc/{first}/cmdline; }} >words
        xargs -0 -a words env >&3 2>&3 &
        echo $!"
    );
    let stray: u32 = machine.shell(&script).await?.trim().parse()?;
    cluster.wait_for("the copy to end the first agent", async || has_ended(first).await).await?;

    cluster.revive(Component::Kubelet("a")).await?;
    cluster.wait_for("the next agent to end the copy", async || has_ended(stray).await).await?;
    let says_so = async || {
        let log = cluster.kubectl(&["logs", "-n", SYSTEM_NAMESPACE, &agent.name_any()]).await?;
        log.contains("ending another agent").then_some(()).context("the copy has ended by itself")
    };
    cluster.wait_for("the next agent to say so", says_so).await?;
    let create = async || namespace.create_object(&sized("after", 4).deployment(1)?).await;
    cluster.wait_for("the webhook to answer", create).await?;
    namespace.wait_for_running(1).await.map(drop)
}

#[tokio::test]
async fn a_container_keeps_its_own_share_when_the_kubelet_has_lost_its_checkpoint() -> Result<()> {
    let cluster = one_node().start().await?;
    let namespace = cluster.namespace().await?;
    let pod = TestPod::new("pair")
        .gpu_mem("8Gi")
        .container("small")
        .gpu_mem("1Gi")
        .spec(json!({"restartPolicy": "Always"}));
    small_container_keeps_its_share(&cluster, &namespace, &namespace.run(&pod).await?).await
}

/// Restarts the container `small`, of 1 GiB, in the pod `pair` on node `a`, once the kubelet has forgotten its devices.
pub async fn small_container_keeps_its_share(
    cluster: &Cluster,
    namespace: &Namespace,
    pod: &Pod,
) -> Result<()> {
    let first = cluster.container_pid(pod, "small")?;
    cluster.kill(Component::Kubelet("a")).await?;
    cluster.node("a").machine.shell("rm /var/lib/kubelet/device-plugins/kubelet_internal_checkpoint").await?;
    cluster.revive(Component::Kubelet("a")).await?;
    // A pod that is sent before the agent has registered again fails, and is replaced.
    let probes = cluster.namespace().await?;
    cluster
        .wait_for("the webhook to answer", async || {
            probes.create_object(&sized("probe", 1).deployment(1)?).await
        })
        .await?;
    probes.wait_for_running(1).await?;
    cluster.node("a").machine.signal(first, Signal::SIGKILL).await?;
    let has_restarted = |pod: &Pod| cluster.container_pid(pod, "small").is_ok_and(|pid| pid != first);
    let pod = namespace.wait_for_pod("pair", "restart its small container", has_restarted).await?;
    let variables = cluster.container_env(&pod, "small").await?;
    assert_eq!(variables["VRAMSHARE_GPU_MEM_BYTES"], (1u64 << 30).to_string());
    assert_eq!(Some(&*variables["NVIDIA_VISIBLE_DEVICES"]), pod.booked_uuid());
    Ok(())
}

#[tokio::test]
async fn a_pod_is_not_bound_to_a_one_card_node_while_a_force_deleted_pod_runs_on_there() -> Result<()> {
    let cluster = ClusterSpec::new([NodeSpec::new("a").cards(1, "Tesla T4", 16384)]).start().await?;
    let namespace = cluster.namespace().await?;
    namespace.run(&sized("lingers", 12)).await?;
    namespace.create(&sized("next", 12)).await?;
    namespace.wait_for_pod("next", "say why it waits", |pod| waits(pod, "12 GiB")).await?;
    // With no kubelet to stop it and no agent to report it, the scheduler counts its memory as free.
    cluster.signal_agent("a", Signal::SIGSTOP).await?;
    cluster.kill(Component::Kubelet("a")).await?;
    namespace.force_delete("lingers").await?;
    namespace.create(&sized("later", 12)).await?;
    namespace.wait_for_event("later", "FailedScheduling").await?;
    namespace
        .wait_for_pod("later", "say why it waits", |pod| waits(pod, "the largest free share is 4 GiB"))
        .await?;
    assert_eq!(namespace.pod("next").await?.node(), None);

    cluster.signal_agent("a", Signal::SIGCONT).await?;
    cluster.revive(Component::Kubelet("a")).await?;
    check_cards(&cluster, &namespace, &[namespace.wait_for_phase("next", "Running").await?]).await.map(drop)
}

#[tokio::test]
async fn a_new_agent_keeps_a_whole_card_and_a_failed_one_closed_and_reports_its_state_folder() -> Result<()> {
    let cluster = one_node().set("headroom=2Gi").start().await?;
    let (namespace, node) = (cluster.namespace().await?, cluster.node("a"));
    let whole = TestPod::new("whole")
        .annotation("vramshare.io/fraction", "1")
        .annotation("vramshare.io/uuids", node.uuid(0));
    namespace.run(&whole).await?;
    node.edit_driver(|driver| driver.cards[1].events.push(nvml_sim::Event::Xid(79)))?;
    let shows = async |capacity: u64| {
        let cards = ledger(&cluster, "a").await?.spec.cards;
        ensure!(cards[1].fault.is_some() && cards[0].capacity_mib.get() == capacity, "they are {cards:?}");
        Ok(())
    };
    cluster.wait_for("the card to be withdrawn", async || shows(14336).await).await?;

    cluster.install(&["headroom=0"]).await?;
    cluster.wait_for("the new agent to keep the card withdrawn", async || shows(16384).await).await?;
    namespace.create(&sized("squeezes-in", 1)).await?;
    namespace
        .wait_for_pod("squeezes-in", "find no room", |pod| waits(pod, "the largest free share is 0 MiB"))
        .await?;

    // The agent has no capability that overrides a file's mode.
    node.machine.shell("chmod a-w /var/lib/vramshare").await?;
    diagnosis(&cluster, "a: the agent cannot write to its state folder", "make it writable").await?;
    node.machine.shell("chmod u+w /var/lib/vramshare").await?;
    recovery(&cluster).await?;
    let agent = cluster.agent_pod("a").await?.name_any();
    assert!(!cluster.kubectl(&["logs", "-n", SYSTEM_NAMESPACE, &agent]).await?.contains("CardRecovered"));
    Ok(())
}
