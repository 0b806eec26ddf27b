//! What stands behind the cap, with the default settings.

use anyhow::{Result, ensure};
use serde_json::json;
use vramshare_dev::{Cluster, Namespace, PodExt};

use super::pods::{hold, hold_with, pod, spec, take};
use crate::install::support::cli::finding;
use crate::operating::assert_says;

async fn wait_until_evicted(cluster: &Cluster, namespace: &Namespace, name: &str, why: &str) -> Result<()> {
    namespace.wait_for_event(name, &format!("{why}, and other pods have booked that memory")).await?;
    let has_gone = async || {
        ensure!(namespace.pod(name).await.is_err(), "it is there");
        Ok(())
    };
    cluster.wait_for(&format!("pod {name} to go"), has_gone).await
}

#[tokio::test]
async fn a_program_that_does_not_load_the_cap_is_shown_as_uncapped_and_evicted_once_it_does_harm()
-> Result<()> {
    let cluster = spec().shared().await?;
    let namespace = cluster.namespace().await?;
    let pods = [("greedy", "1Gi"), ("modest", "1Gi"), ("neighbour", "8Gi")];
    namespace.create_all(pods.map(|(name, size)| pod(name).gpu_mem(size))).await?;
    namespace.wait_for_running(3).await?;
    hold_with("gpu-use-unloaded", &namespace, "modest", "main", 1000).await?;
    hold(&namespace, "neighbour", "main", 1000).await?;

    hold_with("gpu-use-unloaded", &namespace, "greedy", "main", 4000).await?;
    namespace
        .wait_for_event("greedy", "NotCapped: the pod runs a program that the memory cap does not reach")
        .await?;
    let top = namespace.kubectl(&["vramshare", "top"]).await?;
    assert_says(&top, "OverShare uncapped");
    assert_says(&top, "Started on");
    finding(&cluster, "warn", "a program that the memory cap does not reach", "VRAMSHARE_GPU_MEM_BYTES")
        .await?;
    assert!(namespace.pod("greedy").await?.metadata.deletion_timestamp.is_none(), "it has harmed nobody");

    hold_with("gpu-use-unloaded", &namespace, "greedy", "main", 8000).await?;
    let taker = format!("is held by pod {}/greedy (12.5 GiB used, 1 GiB booked)", namespace.name);
    namespace.wait_for_event("neighbour", &taker).await?;
    wait_until_evicted(&cluster, &namespace, "greedy", "but booked 1 GiB").await?;
    assert_eq!(take(&namespace, "neighbour", "main", "sh -c", 8192 - 1400 - 410).await?, 0);
    let modest = namespace.pod("modest").await?;
    assert!(modest.metadata.deletion_timestamp.is_none(), "one eviction was enough");
    Ok(())
}

#[tokio::test]
async fn a_pod_with_no_share_is_evicted_from_any_namespace_but_not_a_daemon_sets() -> Result<()> {
    let cluster = spec().shared().await?;
    let (namespace, elsewhere) = (cluster.namespace().await?, cluster.plain_namespace().await?);
    let daemon = pod("daemon").spec(json!({"restartPolicy": "Always"})).daemon_set()?;
    elsewhere.create_object(&daemon).await?;
    let stray = pod("stray");
    let paying = pod("paying").gpu_mem("14Gi");
    tokio::try_join!(namespace.run(&paying), elsewhere.run(&stray))?;
    let pods = elsewhere.wait_for_running(2).await?;
    let daemon =
        pods.iter().filter_map(|pod| pod.metadata.name.as_deref()).find(|name| *name != "stray").unwrap();

    hold(&elsewhere, daemon, "main", 5000).await?;
    namespace
        .wait_for_event("paying", &format!("is held by pod {}/{daemon} (5400 MiB used", elsewhere.name))
        .await?;
    assert_says(
        &cluster.kubectl(&["vramshare", "status"]).await?,
        "of what its pods have booked is held by others",
    );

    elsewhere.kubectl(&["create", "pdb", "kept", "--selector=!no-such-label", "--min-available=9"]).await?;
    hold(&elsewhere, "stray", "main", 1000).await?;
    elsewhere.wait_for_event("stray", "NoShare: the pod uses 1400 MiB of card").await?;
    assert_says(&cluster.kubectl(&["vramshare", "status"]).await?, "/stray: 1400 MiB used: has no share");
    let metrics = cluster.http_get(&cluster.agent_pod("a").await?, "/metrics").await?;
    assert!(metrics.contains("pod=\"stray\",kind=\"no_share\"} 1"), "{metrics}");
    elsewhere.kubectl(&["delete", "pdb", "kept"]).await?;

    wait_until_evicted(&cluster, &elsewhere, "stray", "but asked for no GPU share").await?;
    for pod in [elsewhere.pod(daemon).await?, namespace.pod("paying").await?] {
        assert!(pod.is_running() && pod.metadata.deletion_timestamp.is_none());
    }
    Ok(())
}
