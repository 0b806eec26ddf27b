//! The proof on each node, and the namespaces that ask for the cap where the chart does not.

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::Event;
use nvml_sim::Fault;
use vramshare_dev::{Cluster, ClusterSpec, NodeSpec, PodExt};
use vramshare_shared::api::{Agent, GpuNode};

use super::pods::{label, pod, total_seen};
use crate::install::support::cli::finding;

pub async fn wait_for_agent(
    cluster: &Cluster,
    node: &str,
    what: &str,
    holds: impl Fn(&Agent) -> bool,
) -> Result<()> {
    let check = async || {
        let agent = cluster.api::<GpuNode>().get(node).await?.spec.agent;
        ensure!(holds(&agent), "it is {agent:?}");
        Ok(())
    };
    cluster.wait_for(&format!("the agent of {node} to {what}"), check).await
}

pub fn is_proved(agent: &Agent) -> bool {
    agent.features.contains("memory-cap") && agent.memory_cap_problem.is_none()
}

pub fn says(text: &str) -> impl Fn(&Agent) -> bool {
    move |agent| {
        !agent.features.contains("memory-cap")
            && agent.memory_cap_problem.as_ref().is_some_and(|it| it.contains(text))
    }
}

#[tokio::test]
async fn a_node_that_fails_its_proof_says_why_everywhere_and_gets_no_pod_that_requires_the_cap() -> Result<()>
{
    let old = NodeSpec::new("old")
        .cards(1, "Tesla T4", 16384)
        .driver(|driver| driver.version = "525.147.05".into());
    let cluster = ClusterSpec::new([NodeSpec::new("new").cards(1, "Tesla T4", 8192), old])
        .set("webhook.replicas=1,enforcement.memoryCap=false,enforcement.computeShares=false")
        .start()
        .await?;
    let (plain, asking, strict) =
        (cluster.namespace().await?, cluster.namespace().await?, cluster.namespace().await?);

    // Nobody is to be capped, so no probe has run, and the card is booked in full by the time that one is.
    plain
        .create_all(
            [("large", "7Gi"), ("small", "1Gi")].map(|(name, size)| pod(name).gpu_mem(size).on_node("new")),
        )
        .await?;
    plain.wait_for_running(2).await?;
    assert_eq!(total_seen(&plain, "large").await?, "8192");
    assert!(!cluster.node("old").machine.path("/var/lib/vramshare/cap").exists());
    label(&cluster, &asking, "true").await?;
    label(&cluster, &strict, "required").await?;
    let why = "NVML shows 16384 MiB under a cap of 1536 MiB";
    wait_for_agent(&cluster, "old", "fail its proof", says(why)).await?;

    let words =
        |text: Vec<u8>| String::from_utf8_lossy(&text).split_whitespace().collect::<Vec<_>>().join(" ");
    for command in ["status", "doctor"] {
        let output = cluster.command("kubectl").args(["vramshare", command]).output().await?;
        assert_eq!(output.status.success(), command == "status");
        assert!(words(output.stdout).contains(why), "{command}");
    }
    let metrics = cluster.http_get(&cluster.agent_pod("old").await?, "/metrics").await?;
    assert!(metrics.contains("vramshare_memory_cap_proved{node=\"old\"} 0"));
    let is_told = async || {
        let events = cluster
            .api::<Event>()
            .list(&kube::api::ListParams::default().fields("reason=MemoryCapUnproved"))
            .await?;
        ensure!(events.iter().any(|event| event.message.as_ref().is_some_and(|it| it.contains(why))));
        Ok(())
    };
    cluster.wait_for("the node's event", is_told).await?;

    asking.run(&pod("uncapped").gpu_mem("1Gi").on_node("old")).await?;
    asking
        .wait_for_event("uncapped", "NotCapped: the memory cap failed its proof on driver 525.147.05")
        .await?;
    assert_eq!(total_seen(&asking, "uncapped").await?, "16384");

    strict.create(&pod("careful").gpu_mem("1Gi")).await?;
    let waits = |pod: &_| {
        let message = PodExt::condition(pod, "vramshare.io/Reserved").and_then(|it| it.message.as_ref());
        message.is_some_and(|it| it.contains("requires the memory cap"))
    };
    strict.wait_for_pod("careful", "say why it waits", waits).await?;
    // The room of the pod that comes next is enough for the proof.
    plain.delete("small").await?;
    assert_eq!(strict.wait_for_phase("careful", "Running").await?.node(), Some("new"));
    assert_eq!(total_seen(&strict, "careful").await?, "1024");

    // Pods that ran before the cap was turned on are named.
    label(&cluster, &plain, "true").await?;
    finding(&cluster, "warn", "started without the memory cap, so it can pass its share", "create it again")
        .await?;
    assert!(plain.kubectl(&["vramshare", "top"]).await?.contains("uncapped"));

    // Each driver version is proved anew, and a failure that passes is not final.
    cluster.node("old").edit_driver(|driver| {
        driver.version = "580.95.05".into();
        driver.faults.insert("cuInit".into(), Fault::Error(802));
    })?;
    // A retry that began under the old version can meet the fault too.
    let why = "driver 580.95.05, so pods run uncapped: cuInit failed with CUDA error 802";
    wait_for_agent(&cluster, "old", "try the new driver", says(why)).await?;
    let break_with = |function: &str, fault| {
        cluster.node("old").edit_driver(|driver| driver.faults = [(function.into(), fault)].into())
    };
    break_with("cuGraphInstantiate", Fault::Hang)?;
    let has_probes = async |count: &str| {
        let script = "cat /proc/[0-9]*/comm | grep -c vramshare-probe || true";
        let found = cluster.node("old").machine.shell(script).await?;
        ensure!(found.trim() == count, "there are {found}");
        Ok(())
    };
    cluster.wait_for("the probe to start", async || has_probes("2").await).await?;
    // A pod does not wait for a second try.
    asking.run(&pod("meanwhile").gpu_mem("1Gi").on_node("old")).await?;
    wait_for_agent(&cluster, "old", "still be trying", says("cuInit failed")).await?;
    wait_for_agent(&cluster, "old", "give up", says("the probe hung for 20 s while capturing a graph"))
        .await?;
    cluster.wait_for("the probe to be killed", async || has_probes("0").await).await?;
    cluster.node("old").edit_driver(|driver| driver.faults.clear())?;
    wait_for_agent(&cluster, "old", "prove the new driver", is_proved).await?;
    asking.run(&pod("capped").gpu_mem("1Gi").on_node("old")).await?;
    assert_eq!(total_seen(&asking, "capped").await?, "1024");

    label(&cluster, &strict, "requierd").await?;
    let is_denied = async || {
        let denial = strict
            .create(&pod("p").generate_name().gpu_mem("1Mi"))
            .await
            .err()
            .map(|error| error.to_string());
        ensure!(denial.is_some_and(|it| it.contains("make it true, false or required")));
        Ok(())
    };
    cluster.wait_for("the misspelt label to be named", is_denied).await
}
