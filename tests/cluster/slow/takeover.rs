//! A node moves from Aliyun's plugin to the agent and back, under running pods.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{Patch, PatchParams};
use nvml_sim::Process;
use serde_json::json;
use vramshare_dev::{Cluster, ClusterSpec, Component, Namespace, NodeSpec, PodExt, TestPod, run};
use vramshare_shared::api::{AgentState, GpuNode};

use crate::install::support::cli::{recovery, vramshare};
use crate::install::support::plugin::StandIn;
use crate::install::support::{assert_undisturbed, kubectl};

const INDEX: &str = "ALIYUN_COM_GPU_MEM_IDX";

#[tokio::test]
#[ignore = "slow tier"]
async fn a_node_moves_off_aliyuns_plugin_and_back_with_no_pod_restarted() -> Result<()> {
    // Aliyun's index is the minor number, and here that is the reverse of NVML's.
    let node = NodeSpec::new("a").cards(2, "Tesla T4", 16384).without_agent().label("gpushare", "true");
    let node = node.driver(|driver| (driver.cards[0].minor, driver.cards[1].minor) = (1, 0));
    let cluster = ClusterSpec::new([node]).set("migration.enabled=true,webhook.replicas=1").without_install();
    let cluster = cluster.start().await?;
    let (node, legacy) = (cluster.node("a"), cluster.plain_namespace().await?);
    let (minor_0, minor_1) = (node.uuid(1), node.uuid(0));
    let (aliyun, old_pods) = run_as_aliyun_would(&cluster, &legacy).await?;
    let undisturbed = async || {
        for pod in &old_pods {
            assert_undisturbed(&cluster, &legacy, pod).await?;
        }
        anyhow::Ok(())
    };

    let preview = vramshare(&cluster, "migration").await?;
    assert!(!preview.success && preview.text.contains("first: install vramshare"), "{}", preview.text);
    assert!(preview.text.contains(&format!("card 1: 4 GiB will be booked for {}/small", legacy.name)));

    run(&mut cluster.install_command()).await?;
    wait_for_state(&cluster, AgentState::WaitingForOldPlugin).await?;
    let preview = vramshare(&cluster, "migration a").await?;
    let move_it = "label node a vramshare.io/enabled=true gpushare- --overwrite";
    assert!(preview.success && preview.text.contains(move_it), "{}", preview.text);

    kubectl(&cluster, move_it).await?;
    aliyun.leave().await?;
    wait_for_bookings(
        &cluster,
        &[
            ("large", minor_0, 10),
            ("small", minor_1, 4),
            ("mislabelled", minor_1, 1),
            ("by-index", minor_1, 1),
        ],
    )
    .await?;
    cluster.wait_until_placing().await?;
    cluster.wait_for_cards("a").await?;
    wait_for_aliyun_units(&cluster).await?;
    undisturbed().await?;

    // 6 and 10 GiB are free, so each of these has one place: the first through the webhook, the second adopted.
    let opted_in = cluster.namespace().await?;
    let reserved = opted_in.run(&TestPod::new("reserved").aliyun(10)).await?;
    assert_eq!(cluster.container_env(&reserved, "main").await?["NVIDIA_VISIBLE_DEVICES"], minor_1);
    let adopted = legacy.run(&TestPod::new("adopted").aliyun(5)).await?;
    assert_eq!(cluster.container_env(&adopted, "main").await?["NVIDIA_VISIBLE_DEVICES"], minor_0);
    recovery(&cluster).await?.has_finding(
        "warn",
        "have not opted in",
        &format!("label namespace {}", legacy.name),
    )?;

    a_pod_with_no_reservation_stays_pending_on_a_full_node(&opted_in, &legacy).await?;

    cluster.restart(Component::Kubelet("a")).await?;
    legacy.run(&TestPod::new("after-restart")).await?;
    undisturbed().await?;
    wait_for_state(&cluster, AgentState::Serving).await?;

    let preview = vramshare(&cluster, "migration a").await?.text;
    assert!(
        preview.contains("moved, with 6 running pods booked") && preview.contains("# drain it"),
        "{preview}"
    );
    let steps: Vec<_> = preview.lines().filter_map(|line| line.strip_prefix("    kubectl ")).collect();
    assert!(steps.len() == 4 && steps[2].contains("gpushare-schd-extender"), "{preview}");
    for step in steps {
        kubectl(&cluster, step).await?;
    }
    assert!(!kubectl(&cluster, "get pod -n vramshare-system -o name").await?.contains("agent"));
    let _aliyun = StandIn::aliyun(&node, "from-aliyun").await?;
    wait_for_aliyun_units(&cluster).await?;
    let back = legacy.run(&TestPod::new("back").aliyun(1)).await?;
    assert_eq!(cluster.container_env(&back, "main").await?["NVIDIA_VISIBLE_DEVICES"], "from-aliyun");
    // Aliyun's extender rebuilds its bookings from this annotation.
    assert_eq!(kube::ResourceExt::annotations(&opted_in.pod("reserved").await?)[INDEX], "1");
    assert_eq!(kube::ResourceExt::annotations(&legacy.pod("adopted").await?)[INDEX], "0");
    assert_undisturbed(&cluster, &opted_in, &reserved).await?;
    undisturbed().await
}

/// The scheduler's sum of Aliyun's units has room, since it leaves out a pod in our spelling.
async fn a_pod_with_no_reservation_stays_pending_on_a_full_node(
    opted_in: &Namespace,
    legacy: &Namespace,
) -> Result<()> {
    opted_in.run(&TestPod::new("native").gpu_mem("1Gi")).await?;
    legacy.create(&TestPod::new("extra").aliyun(1)).await?;
    legacy.wait_for_event("extra", "but: the largest free share is 0").await?;
    assert_eq!(legacy.pod("extra").await?.node(), None);
    legacy.delete("extra").await?;
    opted_in.delete("native").await
}

/// Pods with the extender's annotations, of which two mislead. One pod uses another card. The other is idle, and was
/// given its number, which the runtime reads as an index.
async fn run_as_aliyun_would(cluster: &Cluster, namespace: &Namespace) -> Result<(StandIn, Vec<Pod>)> {
    let plugin = StandIn::aliyun(&cluster.node("a"), "0").await?;
    let count = Patch::Merge(json!({"status": {"capacity": {"aliyun.com/gpu-count": "2"}}}));
    cluster.api::<Node>().patch_status("a", &PatchParams::default(), &count).await?;
    wait_for_aliyun_units(cluster).await?;
    namespace.run(&TestPod::new("by-index").aliyun(1).annotation(INDEX, "0")).await?;
    plugin.give("unknown");
    let mut pods = Vec::new();
    for (name, units, index) in [("large", 10, "0"), ("small", 4, "1"), ("mislabelled", 1, "0")] {
        let pod = TestPod::new(name).aliyun(units).annotation(INDEX, index);
        namespace.create(&pod.annotation("ALIYUN_COM_GPU_MEM_ASSIGNED", "true")).await?;
        pods.push(name);
    }
    let pods =
        futures::future::try_join_all(pods.iter().map(|name| namespace.wait_for_phase(name, "Running")))
            .await?;
    let pid = cluster.container_pid(&pods[2], "main")?;
    cluster.node("a").edit_driver(|driver| driver.cards[0].processes.push(Process::new(pid, 1024)))?;
    Ok((plugin, pods))
}

async fn wait_for_aliyun_units(cluster: &Cluster) -> Result<()> {
    let offered = async || {
        let allocatable = cluster.api::<Node>().get("a").await?.status.and_then(|status| status.allocatable);
        let units = allocatable.and_then(|mut all| all.remove("aliyun.com/gpu-mem")).unwrap_or_default();
        ensure!(units.0 == "32", "it offers {units:?}");
        Ok(())
    };
    cluster.wait_for("the node to offer aliyun.com/gpu-mem", offered).await
}

async fn wait_for_state(cluster: &Cluster, state: AgentState) -> Result<()> {
    let reached = async || {
        let agent = cluster.api::<GpuNode>().get("a").await?.spec.agent;
        ensure!(agent.state == state, "it is {agent:?}");
        Ok(())
    };
    cluster.wait_for(&format!("the agent to be {state:?}"), reached).await
}

/// Each entry is a pod, its card and its GiB.
async fn wait_for_bookings(cluster: &Cluster, expected: &[(&str, &str, u64)]) -> Result<()> {
    let expected: BTreeMap<_, _> =
        expected.iter().map(|(pod, card, gib)| (*pod, json!({*card: gib * 1024}))).collect();
    let booked = async || {
        let reservations = cluster.reservations().await?;
        let by_pod = reservations
            .iter()
            .map(|it| (it["pod"]["name"].as_str().unwrap_or_default(), it["cards"].clone()));
        let by_pod: BTreeMap<_, _> = by_pod.collect();
        ensure!(by_pod == expected, "the ledger holds {by_pod:?}");
        Ok(())
    };
    cluster.wait_for("the old pods to be booked", booked).await
}
