//! Components that can be killed at any moment.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::{coordination::v1::Lease, core::v1::Pod};
use kube::{Api, ResourceExt};
use serde_json::json;
use vramshare_dev::{
    Cluster, ClusterSpec, Component, Namespace, NodeSpec, PodExt, SYSTEM_NAMESPACE, Signal, TestPod,
};
use vramshare_shared::{api::AgentState, names::annotation};

use crate::install::support::{assert_undisturbed, cli::diagnosis, kubectl, wait_for_agents};
use crate::sharing::{booked, check_cards, ledger, sized, wait_for_clean_ledgers, waits};

async fn leader(cluster: &Cluster) -> Result<Pod> {
    let lease = Api::<Lease>::namespaced(cluster.client(), SYSTEM_NAMESPACE).get("vramshare").await?;
    let holder = lease.spec.and_then(|spec| spec.holder_identity).context("nobody leads")?;
    Ok(Api::namespaced(cluster.client(), SYSTEM_NAMESPACE).get(&holder).await?)
}

/// Frees a card of node `a` for a waiting pod, which takes a working leader, agent and kubelet.
async fn hand_over(cluster: &Cluster, namespace: &Namespace, from: &str, to: &str) -> Result<()> {
    let create = async || namespace.create(&sized(to, 16).on_node("a")).await;
    cluster.wait_for("the webhook to answer", create).await?;
    namespace.delete(from).await?;
    let pod = namespace.wait_for_phase(to, "Running").await?;
    check_cards(cluster, namespace, &[pod]).await.map(drop)
}

#[tokio::test]
async fn running_pods_outlive_every_component_and_new_ones_start_after_each() -> Result<()> {
    let cluster = ClusterSpec::standard().start().await?;
    let namespace = cluster.namespace().await?;
    // One pod comes in by its reserved term, and one by invitation.
    let pinned = namespace.run(&TestPod::new("pinned").aliyun(5).on_node("a")).await?;
    let spread = json!([{"topologyKey": "kubernetes.io/hostname", "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}]);
    let invited = namespace
        .run(&sized("invited", 5).on_node("a").spec(json!({"topologySpreadConstraints": spread})))
        .await?;
    namespace.run(&sized("start", 16).on_node("a")).await?;
    let pids =
        || anyhow::Ok([cluster.container_pid(&pinned, "main")?, cluster.container_pid(&invited, "main")?]);
    let before = pids()?;

    cluster.restart(Component::Kubelet("a")).await?;
    hand_over(&cluster, &namespace, "start", "after-kubelet").await?;

    // With its record gone too, the agent books the running pods by what their annotations say.
    let agent = cluster.agent_pod("a").await?;
    cluster.signal_pod(&agent, Signal::SIGSTOP).await?;
    cluster.node("a").machine.shell("rm /var/lib/vramshare/record.json").await?;
    cluster.kubectl(&["delete", "gpunode", "a"]).await?;
    cluster.signal_pod(&agent, Signal::SIGKILL).await?;
    cluster
        .wait_for("the ledger to return", async || {
            ensure!(booked(&cluster, "a").await? == [10240, 16384]);
            Ok(())
        })
        .await?;
    hand_over(&cluster, &namespace, "after-kubelet", "after-agent").await?;

    // The paused leader's watches break while the API server is away, and it wakes believing that it still leads.
    let old_leader = leader(&cluster).await?;
    cluster.signal_pod(&old_leader, Signal::SIGSTOP).await?;
    cluster.restart(Component::ApiServer).await?;
    cluster
        .wait_for("a new leader", async || {
            ensure!(leader(&cluster).await?.uid() != old_leader.uid());
            Ok(())
        })
        .await?;
    cluster.signal_pod(&old_leader, Signal::SIGCONT).await?;
    hand_over(&cluster, &namespace, "after-agent", "after-api-server").await?;

    cluster.signal_webhooks(Signal::SIGKILL).await?;
    hand_over(&cluster, &namespace, "after-api-server", "after-webhooks").await?;

    assert_eq!(pids()?, before);
    let running = namespace.wait_for_running(3).await?;
    check_cards(&cluster, &namespace, &running).await?;
    namespace.delete_pods().await?;
    wait_for_clean_ledgers(&cluster).await
}

#[tokio::test]
async fn a_dead_agent_does_not_make_a_replica_set_spin_out_failed_pods() -> Result<()> {
    // With the kubelet's usual period, its node goes on showing the dead agent's devices for up to 10 s.
    let node = |name, cards| {
        let node = NodeSpec::new(name).cards(cards, "Tesla T4", 16384);
        node.kubelet_flag("--node-status-update-frequency=10s")
    };
    let cluster = ClusterSpec::new([node("one", 1), node("two", 2)]).start().await?;
    let namespace = cluster.namespace().await?;
    for node in ["one", "two"] {
        // An agent that cannot open its record does not come back until it can.
        cluster.node(node).machine.write("/var/lib/vramshare/record.json", r#"{"version": 999}"#)?;
        cluster.signal_agent(node, Signal::SIGKILL).await?;
        namespace.create_object(&sized(node, 4).on_node(node).deployment(1)?).await?;
    }
    let both_wait = async || {
        let waiting = namespace.pods().await?.into_iter().filter(|pod| waits(pod, "no live vramshare agent"));
        ensure!(
            waiting.map(|pod| pod.labels()["app"].clone()).collect::<BTreeSet<_>>().len() == 2,
            "not both do"
        );
        Ok(())
    };
    cluster.wait_for("both replica sets' pods to wait for the agent", both_wait).await?;
    for node in ["one", "two"] {
        cluster.node(node).machine.shell("rm /var/lib/vramshare/record.json").await?;
        cluster
            .kubectl(&[
                "delete",
                "pod",
                "--namespace",
                SYSTEM_NAMESPACE,
                &cluster.agent_pod(node).await?.name_any(),
            ])
            .await?;
    }
    namespace.wait_for_running(2).await?;
    let failed = namespace.pods().await?.iter().filter(|pod| pod.phase() == "Failed").count();
    assert!(failed <= 6, "{failed} pods failed, where only those already on their way may");
    Ok(())
}

#[tokio::test]
async fn an_agent_that_is_told_to_stop_first_serves_the_pod_on_its_way() -> Result<()> {
    let cluster = ClusterSpec::new([NodeSpec::new("a").cards(2, "Tesla T4", 16384)]).start().await?;
    let (namespace, agent) = (cluster.namespace().await?, cluster.agent_pod("a").await?);
    let first = cluster.container_pid(&agent, "agent")?;
    // Paused, it meets the kubelet's call and the signal together.
    cluster.signal_pod(&agent, Signal::SIGSTOP).await?;
    namespace.create(&sized("on-its-way", 4)).await?;
    namespace.wait_for_pod("on-its-way", "be bound", |pod| pod.node().is_some()).await?;
    cluster.signal_pod(&agent, Signal::SIGTERM).await?;
    cluster.signal_pod(&agent, Signal::SIGCONT).await?;

    let pod = namespace.wait_for_phase("on-its-way", "Running").await?;
    check_cards(&cluster, &namespace, &[pod]).await?;
    let is_new = async || {
        ensure!(cluster.container_pid(&cluster.agent_pod("a").await?, "agent")? != first);
        Ok(())
    };
    cluster.wait_for("the agent to stop and start again", is_new).await
}

#[tokio::test]
async fn an_agent_whose_cards_change_serves_the_pod_on_its_way_before_it_registers_again() -> Result<()> {
    let cluster = ClusterSpec::new([NodeSpec::new("a").cards(2, "Tesla T4", 16384)]).start().await?;
    let (namespace, machine) = (cluster.namespace().await?, cluster.node("a").machine);
    let reaches = async |state: AgentState| {
        let spec = ledger(&cluster, "a").await?.spec;
        ensure!((spec.agent.state, spec.cards.len()) == (state, 1), "it is {:?}", spec.agent.state);
        Ok(())
    };
    machine.shell("kill -STOP $(cat /run/kubelet.pid)").await?;
    namespace.create(&sized("on-its-way", 4)).await?;
    namespace.wait_for_pod("on-its-way", "be bound", |pod| pod.node().is_some()).await?;
    cluster.kubectl(&["annotate", "node", "a", &format!("{}=1", annotation::EXCLUDE_CARDS)]).await?;
    cluster.wait_for("the node to close", async || reaches(AgentState::Starting).await).await?;
    machine.shell("kill -CONT $(cat /run/kubelet.pid)").await?;

    let pod = namespace.wait_for_phase("on-its-way", "Running").await?;
    check_cards(&cluster, &namespace, &[pod]).await?;
    cluster.wait_for("the node to open", async || reaches(AgentState::Serving).await).await
}

#[tokio::test]
async fn after_a_reboot_the_agent_exits_until_it_is_given_a_driver_and_controllers_replace_their_pods()
-> Result<()> {
    let spec = ClusterSpec::new([
        NodeSpec::new("a").cards(2, "Tesla T4", 16384),
        NodeSpec::new("b").label("role", "system"),
    ]);
    let cluster = spec.set("webhook.replicas=1,webhook.nodeSelector.role=system").start().await?;
    // As under NVIDIA's runtime, the agent has the driver's library only if it is given the cards.
    let from_runtime = json!([
        {"op": "test", "path": "/spec/template/spec/containers/0/args/10", "value": "--driver-root=/driver-root"},
        {"op": "remove", "path": "/spec/template/spec/containers/0/args/10"},
        {"op": "add", "path": "/spec/template/spec/containers/0/env/-", "value": {"name": "LD_LIBRARY_PATH", "value": nvml_sim::INJECTED}},
    ]);
    kubectl(
        &cluster,
        &format!("patch daemonset vramshare-agent -n {SYSTEM_NAMESPACE} --type=json -p {from_runtime}"),
    )
    .await?;
    wait_for_agents(&cluster).await?;
    let namespace = cluster.namespace().await?;
    namespace.create_object(&sized("served", 4).deployment(1)?).await?;
    namespace.create(&sized("bare", 4)).await?;
    namespace.wait_for_running(2).await?;

    cluster.node("a").remove_nvidia_runtime()?;
    cluster.reboot("a").await?;
    let failed = namespace.wait_for_phase("bare", "Failed").await?;
    assert_eq!(failed.status.and_then(|status| status.reason).as_deref(), Some("UnexpectedAdmissionError"));
    diagnosis(&cluster, "a: the agent finds no NVIDIA driver (cannot load libnvidia-ml", "nvidia-smi")
        .await?;

    cluster.node("a").install_nvidia_runtime()?;
    cluster.wait_for_cards("a").await?;
    let replaced = namespace.wait_for_running(1).await?;
    check_cards(&cluster, &namespace, &replaced).await?;
    assert_eq!(booked(&cluster, "a").await?.iter().sum::<u64>(), 4096);
    Ok(())
}

/// For the first pods that it lists, a restarted kubelet takes every device in its checkpoint to be in use.
#[tokio::test]
async fn a_restarted_kubelet_gives_a_new_pod_the_aliyun_units_of_one_that_has_ended() -> Result<()> {
    let spec = ClusterSpec::new([NodeSpec::new("a").cards(1, "Tesla T4", 16384)]);
    let cluster = spec.set("webhook.replicas=1").start().await?;
    let (namespace, node, plane) = (cluster.namespace().await?, cluster.node("a"), cluster.control_plane());
    let stays = namespace.run(&TestPod::new("stays").aliyun(4)).await?;
    namespace.run(&TestPod::new("ends").aliyun(12)).await?;
    namespace.kubectl(&["delete", "pod", "ends"]).await?;
    let is_released = async || {
        ensure!(booked(&cluster, "a").await? == [4096]);
        Ok(())
    };
    cluster.wait_for("its memory to be released", is_released).await?;
    node.machine.shell("kill -STOP $(cat /run/kubelet.pid)").await?;
    namespace.create(&TestPod::new("next").aliyun(12)).await?;
    namespace.wait_for_pod("next", "be bound", |pod| pod.node().is_some()).await?;

    // The API server is paused, so that the agent is back before the kubelet has its pods.
    let api_server = plane.service_pid("kube-apiserver").context("no API server runs")?;
    plane.signal(api_server, Signal::SIGSTOP).await?;
    cluster.restart(Component::Kubelet("a")).await?;
    let is_back = async || {
        let logs = cluster.product_logs();
        ensure!(logs.iter().any(|(_, log)| log.matches("registered with the kubelet").count() > 1));
        Ok(())
    };
    cluster.wait_for("the agent to register again", is_back).await?;
    plane.signal(api_server, Signal::SIGCONT).await?;

    let is_taken_on = |pod: &Pod| pod.phase() != "Pending";
    let next = namespace.wait_for_pod("next", "start or fail", is_taken_on).await?;
    assert_eq!(next.phase(), "Running", "{:?}", next.status);
    assert_undisturbed(&cluster, &namespace, &stays).await?;
    let units = async || {
        let capacity =
            kubectl(&cluster, r"get node a -o jsonpath={.status.capacity.aliyun\.com/gpu-mem}").await?;
        ensure!(capacity == "16", "it shows {capacity}");
        Ok(())
    };
    cluster.wait_for("the node to show its units", units).await
}
