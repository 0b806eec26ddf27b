//! MIG slices on a real node.

use anyhow::{Result, ensure};
use nvml_sim::{Event, Fault};
use vramshare_dev::{Cluster, ClusterSpec, GPU_WORKLOAD_IMAGE, Namespace, PodExt, TestPod};

use crate::install::support::cli::{diagnosis, recovery, vramshare};
use crate::install::support::plugin::StandIn;
use crate::operating::assert_says;
use crate::sharing::{ledger, received, sized, wait_for_waiting};

const NO_PERMISSION: u32 = 4;

fn isolated(name: &str, gib: u64) -> TestPod {
    sized(name, gib).annotation("vramshare.io/isolated", "true").image(GPU_WORKLOAD_IMAGE)
}

/// Each card is its name and its model, and then its fault.
async fn wait_for_cards(cluster: &Cluster, wanted: &[&str]) -> Result<()> {
    let check = async || {
        let cards = ledger(cluster, "a").await?.spec.cards;
        let fault = |card: &vramshare_shared::api::Card| {
            card.fault.as_ref().map(|it| format!(": {it}")).unwrap_or_default()
        };
        let cards: Vec<_> =
            cards.iter().map(|card| format!("{} {}{}", card.name(), card.model, fault(card))).collect();
        ensure!(cards == wanted, "they are {cards:?}");
        Ok(())
    };
    cluster.wait_for(&format!("the cards to be {wanted:?}"), check).await
}

async fn until_says(cluster: &Cluster, command: &str, text: &str) -> Result<()> {
    let check = async || {
        let said = vramshare(cluster, command).await?.text;
        ensure!(said.split_whitespace().collect::<Vec<_>>().join(" ").contains(text), "it says {said}");
        Ok(())
    };
    cluster.wait_for(&format!("`{command}` to say `{text}`"), check).await
}

#[tokio::test]
async fn each_slice_serves_one_pod_follows_its_card_and_a_new_layout_needs_no_restart() -> Result<()> {
    let spec = ClusterSpec::new(["a=A100:40960/3g.20gb+2g.10gb".parse()?]);
    let cluster =
        spec.set("webhook.replicas=1,spellings.nvidia=true,agent.recoveryPeriod=5s").start().await?;
    let namespace = cluster.namespace().await?;
    let checked = vramshare(&cluster, "doctor --run-pod").await?;
    assert!(checked.success && checked.text.contains("A100 MIG 2g.10gb"), "{}", checked.text);
    recovery(&cluster).await?;
    one_pod_to_a_slice(&cluster, &namespace).await?;

    let (node, slices) = (cluster.node("a"), ["0:0 A100 MIG 3g.20gb", "0:1 A100 MIG 2g.10gb"]);
    node.edit_driver(|driver| driver.cards[0].events.push(Event::Xid(79)))?;
    wait_for_cards(&cluster, &["0:0 A100 MIG 3g.20gb: Xid 79", "0:1 A100 MIG 2g.10gb: Xid 79"]).await?;
    wait_for_cards(&cluster, &slices).await?;

    let plugin = StandIn::nvidia(&node, node.uuid(1)).await?;
    wait_for_cards(
        &cluster,
        &["0:0 A100 MIG 3g.20gb: it is left to another device plugin, which offers it too", slices[1]],
    )
    .await?;
    plugin.leave().await?;

    // The cordon is the card's, so it outlasts the layout.
    assert!(vramshare(&cluster, "drain a/0 --force").await?.success);
    node.split_card(0, "1g.5gb+4g.20gb")?;
    wait_for_cards(&cluster, &["0:0 A100 MIG 1g.5gb", "0:1 A100 MIG 4g.20gb"]).await?;
    namespace.delete_pods().await?;
    namespace.create(&isolated("later", 2)).await?;
    wait_for_waiting(&cluster, &namespace, 1, "cordoned").await?;
    assert!(!vramshare(&cluster, "uncordon a/0:1").await?.success);
    assert!(vramshare(&cluster, "cordon a/0:1").await?.success);
    vramshare(&cluster, "uncordon a/0").await?;
    let later = namespace.wait_for_phase("later", "Running").await?;
    assert_eq!(received(&cluster, &later).await?, node.driver()?.cards[1].uuid);
    namespace.delete_pods().await?;

    let hidden = ["nvmlDeviceGetMemoryInfo", "nvmlDeviceGetMigDeviceHandleByIndex"];
    node.edit_driver(|driver| {
        driver.cards[0].faults = hidden.map(|call| (call.into(), Fault::Error(NO_PERMISSION))).into()
    })?;
    diagnosis(&cluster, "MIG mode is on", "agent.mig=true").await?;
    node.edit_driver(|driver| driver.cards[0].faults.clear())?;
    node.split_card(0, "")?;
    wait_for_cards(&cluster, &["0 A100"]).await?;
    namespace.run(&sized("plain", 30)).await?;
    let restarts = "jsonpath={.items[*].status.containerStatuses[*].restartCount}";
    assert_eq!(
        cluster.kubectl(&["get", "pods", "-n", "vramshare-system", "-o", restarts]).await?.trim(),
        "0 0"
    );
    Ok(())
}

async fn one_pod_to_a_slice(cluster: &Cluster, namespace: &Namespace) -> Result<()> {
    let node = cluster.node("a");
    let small = namespace.run(&isolated("small", 1).script("gpu-use memory 6000 --hold 9999")).await?;
    let named = namespace.run(&TestPod::new("named").limit("nvidia.com/mig-3g.20gb", "1")).await?;
    assert_eq!(
        [received(cluster, &small).await?, received(cluster, &named).await?],
        [node.uuid(2), node.uuid(1)]
    );
    assert_says(
        &namespace.exec("small", "main", "CUDA_VISIBLE_DEVICES=0 gpu-use info").await?,
        "total 9984 MiB",
    );
    until_says(cluster, &format!("top -n {}", namespace.name), "small a/0:1 9.75 GiB 6300 MiB").await?;
    until_says(cluster, "status", "0:1 MIG 2g.10gb").await?;
    recovery(cluster).await?;

    assert_eq!(namespace.create(&isolated("third", 1)).await?.booked_uuid(), None);
    until_says(cluster, &format!("explain third -n {}", namespace.name), &format!("End {}/", namespace.name))
        .await?;
    namespace.delete("named").await?;
    let third = namespace.wait_for_phase("third", "Running").await?;
    assert_eq!(received(cluster, &third).await?, node.uuid(1));
    Ok(())
}
