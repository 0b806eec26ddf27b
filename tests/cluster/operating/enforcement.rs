//! Pods that leave their share.

use anyhow::{Result, ensure};
use jiff::Timestamp;
use nvml_sim::Fault;
use vramshare_dev::{PodExt, Signal, TestPod};
use vramshare_shared::api::{GpuNodeSpec, Violation};

use super::{Site, assert_says, metric, spec};

fn violation(ledger: &GpuNodeSpec) -> Option<&Violation> {
    ledger.reservations.iter().find_map(|held| held.violation.as_deref())
}

impl Site {
    async fn set_policy(&self, policy: &str) -> Result<()> {
        let label = format!("vramshare.io/enforcement={policy}");
        self.cluster.kubectl(&["label", "namespace", &self.namespace.name, &label]).await.map(drop)
    }

    async fn assert_untouched(&self, name: &str) -> Result<()> {
        let pod = self.namespace.pod(name).await?;
        assert!(pod.is_running() && pod.metadata.deletion_timestamp.is_none(), "{name} was evicted");
        Ok(())
    }

    /// Turns eviction on while a disruption budget forbids it, and takes the budget away after the first try.
    async fn evict_against_a_budget(&self) -> Result<()> {
        let refusals = async || {
            let metrics = self.cluster.kubectl(&["get", "--raw=/metrics"]).await?;
            let labels = ["subresource=\"eviction\"", "code=\"429\""];
            anyhow::Ok(metric(&metrics, "apiserver_request_total", &labels).unwrap_or_default())
        };
        let before = refusals().await?;
        let every_pod = "--selector=vramshare.io/reservation";
        self.namespace.kubectl(&["create", "pdb", "all", every_pod, "--min-available=9"]).await?;
        self.set_policy("evict").await?;
        let subject = format!("eviction of {}/", self.namespace.name);
        let has_failed = async || {
            ensure!(
                self.cluster.product_logs().into_iter().any(|(_, log)| log.contains(&subject)),
                "none has"
            );
            Ok(())
        };
        self.cluster.wait_for("an eviction to fail", has_failed).await?;
        let requests = refusals().await? - before;
        assert!((1.0..=3.0).contains(&requests), "the first try took {requests} requests");
        self.namespace.kubectl(&["delete", "pdb", "all"]).await.map(drop)
    }

    async fn wait_for_eviction(&self, name: &str) -> Result<()> {
        self.namespace.wait_for_event(name, "EvictedForGpuMemory").await?;
        let is_gone = async || {
            ensure!(
                self.namespace.pods().await?.iter().all(|pod| pod.metadata.name.as_deref() != Some(name)),
                "it is there"
            );
            Ok(())
        };
        self.cluster.wait_for(&format!("pod {name} to go"), is_gone).await
    }
}

#[tokio::test]
async fn a_pod_that_books_2_gib_and_takes_10_is_named_and_then_evicted_only_on_a_fresh_reading() -> Result<()>
{
    let site = Site::shared().await?;
    let (greedy, modest) = tokio::try_join!(site.run("greedy", "2Gi", 0), site.run("modest", "2Gi", 0))?;
    site.use_memory(&modest, 0, 2048)?;
    site.use_memory(&greedy, 0, 10240)?;
    let event = site.namespace.wait_for_event("greedy", "OverShare").await?;
    assert_says(
        &event.message.unwrap_or_default(),
        &format!("uses 10 GiB of card {}, but booked 2 GiB", site.uuids[0]),
    );
    let metrics = site.ask_agent("/metrics").await?;
    assert_eq!(metric(&metrics, "vramshare_pod_violation", &["pod=\"greedy\"", "over_share"])?, 1.0);
    assert_eq!(metric(&metrics, "vramshare_pod_used_bytes", &["pod=\"greedy\""])?, (10u64 << 30) as f64);
    assert!(metric(&metrics, "vramshare_pod_violation", &["pod=\"modest\""]).is_err());
    assert_says(&site.cli("top").await?, "greedy a/0 2 GiB 10 GiB 10 GiB ██████████ OverShare");

    // Under `warn` the recorded reading just grows old. With the agent frozen, no newer one can come.
    let is_old = |found: &Violation| Timestamp::now().duration_since(found.seen_at.0).as_secs() > 15;
    site.wait_for_ledger("an old violation", |ledger| violation(ledger).is_some_and(is_old)).await?;
    let agent = site.cluster.agent_pod("a").await?;
    site.cluster.signal_pod(&agent, Signal::SIGSTOP).await?;
    site.set_policy("evict").await?;
    let cleared =
        site.wait_for_ledger("the old violation cleared", |ledger| violation(ledger).is_none()).await;
    let greedy = site.namespace.pod("greedy").await;
    site.cluster.signal_pod(&agent, Signal::SIGCONT).await?;
    cleared?;
    assert!(greedy?.metadata.deletion_timestamp.is_none(), "it was evicted on a stale reading");

    site.wait_for_eviction("greedy").await?;
    site.assert_untouched("modest").await
}

#[tokio::test]
async fn a_pod_on_the_wrong_card_is_evicted_and_pods_with_no_reading_are_not() -> Result<()> {
    let site = Site::shared().await?;
    let (stray, unlisted, unmeasured) = tokio::try_join!(
        site.run("stray", "2Gi", 0),
        site.run("unlisted", "2Gi", 1),
        site.run("unmeasured", "2Gi", 2)
    )?;
    let hidden = site.cluster.container_pid(&unmeasured, "main")?;
    site.edit(|driver| {
        driver.cards[1].faults.insert("nvmlDeviceGetComputeRunningProcesses".into(), Fault::Unsupported);
        driver.cards[2]
            .processes
            .push(nvml_sim::Process { bytes_available: false, ..nvml_sim::Process::new(hidden, 3072) });
    })?;
    site.use_memory(&unlisted, 1, 3072)?;
    site.wait_for_used(1, 3072).await?;

    // This one offends last, so by its eviction the others' grace periods are long over.
    site.use_memory(&stray, 2, 512)?;
    site.namespace.wait_for_event("stray", "WrongCard").await?;
    let metrics = site.ask_agent("/metrics").await?;
    assert_eq!(
        metric(&metrics, "vramshare_pod_violation", &["pod=\"stray\"", "card=\"2\"", "wrong_card"])?,
        1.0
    );
    assert_says(&site.cli("status").await?, "/stray: 0 MiB booked, 512 MiB used: not its card");
    site.evict_against_a_budget().await?;
    site.wait_for_eviction("stray").await?;
    for name in ["unlisted", "unmeasured"] {
        site.assert_untouched(name).await?;
        assert!(metric(&metrics, "vramshare_pod_used_bytes", &[name]).is_err());
        assert_says(
            &site.cli("top").await?,
            &format!("{name} a/{} 2 GiB - 0 MiB - Started", 1 + usize::from(name == "unmeasured")),
        );
    }
    Ok(())
}

/// The chart's other settings are tried together, since each set of them costs a cluster.
#[tokio::test]
async fn the_charts_eviction_policy_headroom_and_unit_take_effect() -> Result<()> {
    let spec =
        spec(|node| node.driver(|driver| driver.cards.iter_mut().for_each(|card| card.reserved_mib = 384)));
    let site =
        Site::on(spec.set("enforcement.policy=evict,headroom=640Mi,aliyunUnit=MiB").start().await?).await?;
    assert!(site.ledger().await?.cards.iter().all(|card| card.capacity_mib.get() == 16384 - 384 - 640));
    let denial = site.namespace.create(&TestPod::new("big").gpu_mem("15361Mi")).await.unwrap_err();
    assert_says(&format!("{denial:#}"), "the largest card has 15 GiB");
    let (_, text) = site.explain(&TestPod::new("legacy").aliyun(512).json().to_string(), &[]).await?;
    assert_says(&text, "asks for 512 MiB on one card");

    let lenient = Site::on(site.cluster.clone()).await?;
    lenient.set_policy("warn").await?;
    let (greedy, spared) = tokio::try_join!(site.run("greedy", "2Gi", 0), lenient.run("spared", "2Gi", 1))?;
    lenient.use_memory(&spared, 1, 10240)?;
    site.use_memory(&greedy, 0, 10240)?;
    lenient.namespace.wait_for_event("spared", "OverShare").await?;
    site.wait_for_eviction("greedy").await?;
    lenient.assert_untouched("spared").await?;
    let webhook = site.cluster.product_pods("webhook").await?.remove(0);
    assert_eq!(
        metric(&site.cluster.http_get(&webhook, "/metrics").await?, "vramshare_evictions_total", &[])?,
        1.0
    );
    Ok(())
}
