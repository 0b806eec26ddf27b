//! Pods that are suspended, on the local cluster.

use anyhow::{Result, ensure};
use serde_json::Value;
use vramshare_dev::{Cluster, Namespace, PodExt, Signal, TestPod};

use super::pods::{hold, pod, spec};
use crate::operating::{assert_says, metric};

async fn site() -> Result<(Cluster, Namespace)> {
    let cluster = spec().shared().await?;
    let namespace = cluster.namespace().await?;
    namespace.suspend_after("1s").await?;
    Ok((cluster, namespace))
}

#[tokio::test]
async fn three_notebooks_of_9_gib_take_turns_on_15_and_keep_their_data() -> Result<()> {
    let (cluster, namespace) = site().await?;
    let exhaustions = cluster.node("a").exhaustions()?;
    // It leaves 15 GiB of the card.
    namespace.create(&pod("neighbour").gpu_mem("1Gi")).await?;
    namespace.create_all(["a", "b", "c"].map(|name| TestPod::notebook(name, "1Gi", "10Gi"))).await?;
    namespace.wait_for_running(4).await?;
    namespace.open_notebook("a", 9216).await?;
    namespace.run_cell("a").await?;
    namespace.open_notebook("b", 9216).await?;
    assert_says(&namespace.wait_for_sleep("a", "Suspended").await?, "9658 MiB in the host's memory");
    namespace.open_notebook("c", 9216).await?;
    for name in ["a", "b", "c"] {
        assert!(namespace.run_cell(name).await? > 1000.0, "{name} was not asleep");
    }

    namespace.wait_for_sleep("c", "Awake").await?;
    let top: Value = serde_json::from_str(&namespace.kubectl(&["vramshare", "top", "-o", "json"]).await?)?;
    assert_eq!(
        (&top["pods"][1]["state"], &top["pods"][1]["suspendedMib"]),
        (&"Suspended".into(), &9658.into())
    );
    assert!(top["pods"][2]["lastWakeMs"].as_u64() > Some(1000), "{top}");
    assert_says(&namespace.kubectl(&["vramshare", "top"]).await?, "ON HOST WOKE IN");
    assert_says(
        &namespace.kubectl(&["vramshare", "status", "a"]).await?,
        "suspended, with 9658 MiB on the host",
    );
    assert_says(&namespace.kubectl(&["vramshare", "explain", "a"]).await?, "its next CUDA call wakes it");
    let metrics = cluster.http_get(&cluster.agent_pod("a").await?, "/metrics").await?;
    let of_a = |name| metric(&metrics, &format!("vramshare_pod_{name}"), &["pod=\"a\""]);
    assert_eq!(
        [of_a("suspensions_total")?, of_a("wakes_total")?, of_a("suspended_bytes")?],
        [2.0, 1.0, 9658.0 * 1048576.0]
    );
    assert!(of_a("waking_seconds_total")? > 1.0);
    for event in ["GpuSuspended", "GpuWoken"] {
        namespace.wait_for_event("a", event).await?;
    }
    assert!(namespace.pods().await?.iter().all(PodExt::is_running));
    assert_eq!(cluster.node("a").exhaustions()?, exhaustions);
    Ok(())
}

#[tokio::test]
async fn a_booking_suspends_a_borrower_which_then_waits_through_the_agents_death_and_wakes() -> Result<()> {
    let (cluster, namespace) = site().await?;
    let exhaustions = cluster.node("a").exhaustions()?;
    namespace.run(&TestPod::notebook("notebook", "1Gi", "10Gi")).await?;
    namespace.open_notebook("notebook", 4096).await?;
    let can_go = async || {
        let said = namespace.kubectl(&["vramshare", "explain", "notebook"]).await?;
        let proof =
            std::fs::read_to_string(cluster.node("a").machine.path("/var/lib/vramshare/record.json"))?;
        ensure!(proof.contains("suspends") && !said.contains("never suspended"), "{said}");
        Ok(())
    };
    cluster.wait_for("the proof", can_go).await?;
    // A pod that would otherwise be evicted need not have been idle for that long.
    namespace.suspend_after("1h").await?;
    namespace.run(&pod("owner").gpu_mem("14Gi")).await?;
    hold(&namespace, "owner", "main", 14336 - 400).await?;
    namespace.wait_for_sleep("notebook", "Suspended").await?;

    namespace.begin_cell("notebook").await?;
    let why = namespace.wait_for_sleep("notebook", "WaitingForMemory").await?;
    assert_says(&why, "waits for 4538 MiB of card a/0, which other pods have booked");
    namespace.wait_for_event("notebook", "GpuWaitingToWake").await?;
    let typo = namespace.kubectl(&["annotate", "pod", "notebook", "vramshare.io/suspend=flase"]).await;
    assert!(typo.is_err_and(|error| format!("{error:#}").contains("is not known")));
    cluster.signal_agent("a", Signal::SIGKILL).await?;
    namespace.delete("owner").await?;
    namespace.finish_cell("notebook").await?;
    namespace.wait_for_sleep("notebook", "Awake").await?;
    assert_eq!(cluster.node("a").exhaustions()?, exhaustions);
    Ok(())
}

#[tokio::test]
async fn nobody_is_suspended_while_there_is_room_and_explain_says_who_never_is() -> Result<()> {
    let (cluster, namespace) = site().await?;
    let notebook = |name| TestPod::notebook(name, "1Gi", "10Gi");
    let pods = [
        notebook("idle"),
        notebook("unwilling").annotation("vramshare.io/suspend", "false"),
        notebook("cramped").host_memory(2),
    ];
    namespace.create_all(pods).await?;
    namespace.wait_for_running(3).await?;
    for name in ["idle", "unwilling", "cramped"] {
        namespace.open_notebook(name, 3072).await?;
    }
    for (name, why) in [
        ("unwilling", "its annotation vramshare.io/suspend forbids"),
        ("cramped", "its GPU memory would not fit in the host's"),
    ] {
        let says = async || {
            let said = namespace.kubectl(&["vramshare", "explain", name]).await?;
            let said = said.split_whitespace().collect::<Vec<_>>().join(" ");
            ensure!(said.contains(&format!("never suspended: {why}")), "{said}");
            Ok(())
        };
        cluster.wait_for(&format!("explain to say why {name} stays"), says).await?;
    }
    namespace.run(&notebook("late")).await?;
    namespace.open_notebook("late", 4096).await?;
    assert!(namespace.pods().await?.iter().all(|pod| pod.condition("vramshare.io/Awake").is_none()));
    hold(&namespace, "late", "main", 2048).await?;
    namespace.wait_for_sleep("idle", "Suspended").await?;
    assert!(!super::borrowing::can_take(&namespace, "late", 3072).await?);

    namespace.exec("idle", "main", "killall -9 gpu-use").await?;
    assert_says(&namespace.wait_for_sleep("idle", "Awake").await?, "have ended");
    Ok(())
}
