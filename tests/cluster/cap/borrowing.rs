//! Pods that borrow, on the local cluster.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use vramshare_dev::{Cluster, Namespace, PodExt, Signal, TestPod};

use super::pods::{hold, pod, spec, take};

pub fn borrower(name: &str) -> TestPod {
    pod(name).gpu_mem("2Gi").annotation("vramshare.io/gpu-mem-limit", "12Gi")
}

pub async fn can_take(namespace: &Namespace, pod: &str, mib: u64) -> Result<bool> {
    Ok(take(namespace, pod, "main", "sh -c", mib).await? == 0)
}

async fn wait_until_it_can_take(cluster: &Cluster, namespace: &Namespace, pod: &str, mib: u64) -> Result<()> {
    let can = async || {
        ensure!(can_take(namespace, pod, mib).await?, "it is refused");
        Ok(())
    };
    cluster.wait_for(&format!("{pod} to get {mib} MiB"), can).await
}

#[tokio::test]
async fn an_unused_loan_costs_the_owner_nothing_and_one_in_use_costs_the_borrower_its_pod() -> Result<()> {
    let cluster = spec().shared().await?;
    let (namespace, exhaustions) = (cluster.namespace().await?, cluster.node("a").exhaustions()?);
    namespace.run(&borrower("notebook")).await?;
    let seen = namespace.exec("notebook", "main", "gpu-use info; echo $VRAMSHARE_GPU_MEM_FRACTION").await?;
    assert_eq!(seen, "total 12288 MiB, free 11888 MiB\n0.0833\n");
    assert!(
        can_take(&namespace, "notebook", 11888).await? && !can_take(&namespace, "notebook", 11890).await?
    );

    namespace.run(&pod("first").gpu_mem("8Gi")).await?;
    hold(&namespace, "first", "main", 8192 - 400).await?;
    assert_eq!(namespace.exec("notebook", "main", "gpu-use info").await?, "total 12288 MiB, free 7792 MiB\n");
    assert!(!can_take(&namespace, "notebook", 7794).await?);
    hold(&namespace, "notebook", "main", 6000).await?;
    let is_shown = async || {
        let top: Value =
            serde_json::from_str(&namespace.kubectl(&["vramshare", "top", "-o", "json"]).await?)?;
        let shown = ["state", "usedMib", "limitMib", "peakMib"].map(|key| top["pods"][1][key].clone());
        ensure!(shown == [json!("Borrowing"), json!(6400), json!(12288), json!(12288)], "it shows {top}");
        let metrics = cluster.http_get(&cluster.agent_pod("a").await?, "/metrics").await?;
        let billed = format!(
            "vramshare_borrowed_gib_hours_total{{node=\"a\",namespace=\"{}\",model=\"Tesla T4\"}} 0.0",
            namespace.name
        );
        ensure!(metrics.lines().any(|line| line.starts_with(&billed) && line != billed), "{metrics}");
        Ok(())
    };
    cluster.wait_for("the loan to show", is_shown).await?;

    namespace.run(&pod("second").gpu_mem("6Gi")).await?;
    hold(&namespace, "second", "main", 6144 - 400).await?;
    namespace
        .wait_for_event("notebook", "a request of 6.25 GiB in place of 2 GiB would have been safe")
        .await?;
    assert_eq!(cluster.node("a").exhaustions()?, exhaustions);
    let events = namespace.events("notebook").await?;
    assert!(events.iter().all(|it| it.reason.as_deref() != Some("OverShare")), "{events:?}");
    Ok(())
}

#[tokio::test]
async fn one_borrower_gets_what_another_has_stopped_using_and_a_budget_ends_the_borrowing() -> Result<()> {
    let cluster = spec().shared().await?;
    let namespace = cluster.namespace().await?;
    namespace.create_all([borrower("a"), borrower("b").label("app", "b")]).await?;
    namespace.wait_for_running(2).await?;
    hold(&namespace, "a", "main", 11000).await?;
    assert!(!can_take(&namespace, "b", 11000).await? && can_take(&namespace, "b", 4000).await?);
    namespace.exec("a", "main", "killall -9 gpu-use").await?;
    wait_until_it_can_take(&cluster, &namespace, "b", 11000).await?;

    namespace.kubectl(&["create", "pdb", "b", "--selector=app=b", "--max-unavailable=1"]).await?;
    namespace.wait_for_event("b", "a disruption budget").await?;
    assert!(!can_take(&namespace, "b", 1650).await? && can_take(&namespace, "b", 1648).await?);
    Ok(())
}

#[tokio::test]
async fn a_frozen_or_killed_agent_leaves_a_pod_its_request_and_its_loan() -> Result<()> {
    let cluster = spec().shared().await?;
    let namespace = cluster.namespace().await?;
    namespace.create_all([borrower("a"), borrower("b")]).await?;
    namespace.wait_for_running(2).await?;
    hold(&namespace, "a", "main", 6000).await?;
    assert!(can_take(&namespace, "a", 2000).await?);

    cluster.signal_agent("a", Signal::SIGSTOP).await?;
    assert!(can_take(&namespace, "a", 2000).await? && can_take(&namespace, "b", 1648).await?);
    assert!(!can_take(&namespace, "b", 4000).await?);
    cluster.signal_agent("a", Signal::SIGKILL).await?;
    wait_until_it_can_take(&cluster, &namespace, "b", 9000).await?;
    assert!(!can_take(&namespace, "b", 9600).await?, "the next agent has forgotten a's loan");
    assert!(namespace.pod("a").await?.is_running());
    Ok(())
}
