//! Cards that fail, and drivers that misbehave.

use anyhow::Result;
use nvml_sim::{Event, Fault};
use vramshare_dev::{PodExt, TestPod};
use vramshare_shared::api::GpuNodeSpec;

use super::{Site, assert_says, metric};

impl Site {
    /// Each card's fault, or "", in the order in which the cards started.
    fn faults(&self, ledger: &GpuNodeSpec) -> [String; 3] {
        self.uuids.each_ref().map(|uuid| {
            ledger
                .card(uuid)
                .map_or("gone".into(), |card| card.fault.clone().map(|it| it.message).unwrap_or_default())
        })
    }

    async fn agent_restarts(&self) -> Result<i32> {
        let statuses = self.cluster.agent_pod("a").await?.status.and_then(|status| status.container_statuses);
        Ok(statuses.iter().flatten().map(|status| status.restart_count).sum())
    }
}

#[tokio::test]
async fn only_a_fatal_xid_or_ecc_event_withdraws_its_card_and_the_card_returns() -> Result<()> {
    let site = Site::shared().await?;
    site.run("tenant", "2Gi", 1).await?;
    site.edit(|driver| {
        driver.cards[0].events.extend([13, 31, 43].map(Event::Xid));
        driver.cards[1].events.push(Event::Xid(79));
        driver.cards[2].events.push(Event::DoubleBitEcc);
    })?;
    site.wait_for_ledger("two faults", |ledger| site.faults(ledger) == ["", "Xid 79", "Xid 48"]).await?;
    let metrics = site.ask_agent("/metrics").await?;
    let healthy = |card: usize| metric(&metrics, "vramshare_card_healthy", &[&site.uuids[card]]);
    assert_eq!([healthy(0)?, healthy(1)?], [1.0, 0.0]);
    assert_eq!(site.namespace.create(&site.pod("next", "2Gi", 1)).await?.booked_uuid(), None);
    site.namespace.wait_for_event("tenant", "takes no new pods: Xid 79").await?;
    assert_eq!(site.faults(&site.ledger().await?)[0], "");

    site.namespace.wait_for_event("tenant", "CardRecovered").await?;
    site.namespace.wait_for_running(2).await.map(drop)
}

#[tokio::test]
async fn ecc_errors_and_mig_mode_withdraw_a_card_and_unsupported_calls_do_not() -> Result<()> {
    let site = Site::shared().await?;
    let restarts = site.agent_restarts().await?;
    site.edit(|driver| {
        driver.cards[0].uncorrected_ecc_errors = 1;
        driver.cards[1].mig = true;
        for call in [
            "TotalEccErrors",
            "MigMode",
            "MinorNumber",
            "ComputeRunningProcesses",
            "GraphicsRunningProcesses",
        ] {
            driver.cards[2].faults.insert(format!("nvmlDeviceGet{call}"), Fault::Unsupported);
        }
    })?;
    let wanted = ["uncorrectable ECC errors; reset the card", "MIG mode is on", ""];
    site.wait_for_ledger("two faults", |ledger| site.faults(ledger) == wanted).await?;
    let pod = site.namespace.run(&TestPod::new("anywhere").gpu_mem("2Gi")).await?;
    assert_eq!(site.cluster.container_env(&pod, "main").await?["NVIDIA_VISIBLE_DEVICES"], site.uuids[2]);
    assert_says(&site.cli("status").await?, "faulty MIG mode is on");

    site.edit(|driver| (driver.cards[0].uncorrected_ecc_errors, driver.cards[1].mig) = (0, false))?;
    site.wait_for_ledger("no fault", |ledger| site.faults(ledger) == ["", "", ""]).await?;
    assert_eq!(site.agent_restarts().await?, restarts);
    Ok(())
}

#[tokio::test]
async fn a_compute_mode_withdraws_a_card_and_one_that_needs_a_reset_stays_out_and_marks_its_pods()
-> Result<()> {
    let site = Site::shared().await?;
    site.run("serving", "2Gi", 1).await?;
    site.edit(|driver| {
        driver.cards[0].compute_mode = 3;
        driver.cards[1].recovery_action = 1;
        driver.cards[1..].iter_mut().for_each(|card| card.events.push(Event::Xid(79)));
    })?;
    site.wait_for_card(2, "the Xid", |card| card.fault.is_some()).await?;
    let ledger = site.wait_for_card(2, "the end of the quiet period", |card| card.fault.is_none()).await?;
    let [mode, reset, _] = site.faults(&ledger);
    assert!(mode.starts_with("the compute mode is exclusive-process; "), "{mode}");
    assert_eq!(reset, "the driver asks for a reset of the card");
    let top = site.cli("top").await?;
    assert_says(&top, "CardFailed");
    assert_says(&top, &format!("card a/1 has failed: {reset}"));
    assert_says(
        &site.cli("uncordon a/1").await?,
        &format!("already uncordoned; it is still withdrawn: {reset}"),
    );

    site.edit(|driver| (driver.cards[0].compute_mode, driver.cards[1].recovery_action) = (0, 0))?;
    site.wait_for_ledger("no fault", |ledger| site.faults(ledger) == ["", "", ""]).await.map(drop)
}

#[tokio::test]
async fn a_lost_card_is_withdrawn_alone_while_the_others_indexes_shift() -> Result<()> {
    let site = Site::shared().await?;
    tokio::try_join!(site.run("unlucky", "2Gi", 0), site.run("neighbour", "10Gi", 1))?;
    site.edit(|driver| driver.cards[0].lost = true)?;
    site.namespace.wait_for_event("unlucky", "the card is lost").await?;
    site.edit(|driver| drop(driver.cards.remove(0)))?;
    let ledger = site.wait_for_card(2, "the shift", |card| card.index == 1).await?;
    assert_eq!(site.faults(&ledger), ["the card is lost or does not answer", "", ""]);

    // The card that is now at index 1 is empty. The one that was there still holds its 10 GiB.
    let pod = site.namespace.run(&TestPod::new("newcomer").gpu_mem("10Gi")).await?;
    assert_eq!(site.cluster.container_env(&pod, "main").await?["NVIDIA_VISIBLE_DEVICES"], site.uuids[2]);
    let has_moved = |pod: &_| PodExt::annotation(pod, "vramshare.io/gpu-index") == Some("0");
    site.namespace.wait_for_pod("neighbour", "show its card's new index", has_moved).await?;

    site.edit(|driver| driver.clone_from(&site.cluster.node("a").spec.driver))?;
    site.namespace.wait_for_event("unlucky", "CardRecovered").await?;
    let told = site.namespace.events("neighbour").await?;
    assert!(told.iter().all(|event| event.reason.as_deref() != Some("CardWithdrawn")), "{told:?}");
    Ok(())
}

#[tokio::test]
async fn a_call_that_hangs_costs_one_card_until_it_returns() -> Result<()> {
    let site = Site::shared().await?;
    let restarts = site.agent_restarts().await?;
    site.edit(|driver| _ = driver.cards[0].faults.insert("nvmlDeviceGetMemoryInfo".into(), Fault::Hang))?;
    site.run("meanwhile", "2Gi", 1).await?;
    let ledger = site.wait_for_card(0, "the fault", |card| card.fault.is_some()).await?;
    assert_eq!(site.faults(&ledger)[1..], ["", ""]);
    site.wait_for_usage("the other two cards", |usage| usage.cards.len() == 2).await?;

    site.edit(|driver| driver.cards[0].faults.clear())?;
    site.wait_for_card(0, "the recovery", |card| card.fault.is_none()).await?;
    assert_eq!(site.agent_restarts().await?, restarts);
    Ok(())
}
