//! Who uses the memory and the time, and what containers are told of their share.

use anyhow::Result;
use kube::ResourceExt;
use nvml_sim::{Fault, Process};
use serde_json::{Map, Value, json};
use tokio::process::Command;
use vramshare_dev::{TestPod, host::cache, run};
use vramshare_shared::api::GpuNode;

use super::{Site, assert_says, metric};

/// The node's first process, which is in no pod.
const HOST_PID: u32 = 1;

#[tokio::test]
async fn memory_that_a_host_process_holds_is_shown_and_not_handed_out() -> Result<()> {
    let site = Site::shared().await?;
    site.edit(|driver| driver.cards[0].processes.push(Process::new(HOST_PID, 12288)))?;
    site.wait_for_card(0, "12 GiB outside", |card| card.outside_mib.get() == 12288).await?;
    assert_says(&site.cli("status").await?, "12 GiB in use outside any share");
    let metrics = site.ask_agent("/metrics").await?;
    assert_eq!(metric(&metrics, "vramshare_card_outside_bytes", &["card=\"0\""])?, (12u64 << 30) as f64);

    site.namespace.create(&site.pod("large", "5Gi", 0)).await?;
    site.wait_until_refused("large", "the largest free share is 4 GiB").await?;
    assert_says(
        &site.cli("explain large").await?,
        "End the processes outside any share on a, which hold 12 GiB",
    );
    site.edit(|driver| driver.cards[0].processes.clear())?;
    site.namespace.wait_for_phase("large", "Running").await.map(drop)
}

#[tokio::test]
async fn mps_clients_count_for_their_pods_and_processes_that_cannot_be_told_apart_count_against_the_bookings()
-> Result<()> {
    let site = Site::shared().await?;
    let (client, _) = tokio::try_join!(site.run("client", "4Gi", 0), site.run("nested", "4Gi", 1))?;
    let pid = site.cluster.container_pid(&client, "main")?;
    site.edit(|driver| {
        driver.cards[0].processes =
            vec![Process::new(HOST_PID, 64), Process { mps: true, ..Process::new(pid, 3072) }];
        driver.cards[1].processes = vec![Process::new(4_000_000, 5120)];
    })?;
    let usage = site.wait_for_used(1, 5120).await?;
    let of = |card: usize| {
        let card = &usage.cards[&site.uuids[card]];
        (card.pods.as_ref().map(|pods| pods[0].used_mib.map(|used| used.get())), card.outside_mib.get())
    };
    assert_eq!([of(0), of(1)], [(Some(Some(3072)), 64), (Some(None), 1024)]);

    site.edit(|driver| driver.version = "535.54.03".into())?;
    site.wait_for_usage("no processes", |usage| usage.cards.values().all(|card| card.pods.is_none()))
        .await
        .map(drop)
}

#[tokio::test]
async fn utilization_is_shown_by_card_and_by_pod_and_is_unknown_where_the_driver_does_not_say() -> Result<()>
{
    let site = Site::shared().await?;
    let (worker, _) = tokio::try_join!(site.run("worker", "1Gi", 0), site.run("notebook", "1Gi", 0))?;
    let pid = site.cluster.container_pid(&worker, "main")?;
    let busy = |(pid, utilization)| Process { utilization, ..Process::new(pid, 100) };
    site.edit(|driver| driver.cards[0].processes.extend([(pid, 60), (HOST_PID, 15)].map(busy)))?;
    site.wait_for_usage("a busy card", |usage| usage.cards[&site.uuids[0]].utilization == Some(75)).await?;
    let metrics = site.ask_agent("/metrics").await?;
    let of_pod = |name| metric(&metrics, "vramshare_pod_utilization_ratio", &[name]);
    assert_eq!(
        [
            of_pod("worker")?,
            of_pod("notebook")?,
            metric(&metrics, "vramshare_card_utilization_ratio", &["card=\"0\""])?
        ],
        [0.6, 0.0, 0.75]
    );
    let top = site.cli("top --sort-by busy").await?;
    assert_says(
        top.lines().nth(1).unwrap_or_default(),
        "worker a/0 1 GiB 100 MiB 100 MiB █░░░░░░░░░ Started on 60% 75%",
    );
    assert_says(&site.cli("status -o wide").await?, "2 ok 75%");

    let functions = ["nvmlDeviceGetUtilizationRates", "nvmlDeviceGetProcessUtilization"];
    site.edit(|driver| driver.faults.extend(functions.map(|name| (name.into(), Fault::Unsupported))))?;
    site.wait_for_usage("none", |usage| {
        usage.cards.values().all(|card| card.utilization.is_none() && card.activity.is_empty())
    })
    .await?;
    let metrics = site.ask_agent("/metrics").await?;
    assert!(
        ["pod_utilization_ratio", "card_utilization_ratio", "pod_idle_seconds"].iter().all(|name| metric(
            &metrics,
            &format!("vramshare_{name}"),
            &[]
        )
        .is_err())
    );
    assert_eq!(site.cli_json("top").await?["pods"][0]["utilizationPercent"], Value::Null);
    assert_says(&site.cli("top --idle=0s").await?, "it is not known whether 2 more shares are idle");
    Ok(())
}

#[tokio::test]
async fn containers_are_told_their_share_and_changing_usage_writes_nothing() -> Result<()> {
    let site = Site::shared().await?;
    let pod = TestPod::new("model").gpu_mem("4Gi").container("tuned").gpu_mem("2Gi");
    let pod = pod.env("TF_FORCE_GPU_ALLOW_GROWTH", "false").env("XLA_CLIENT_MEM_FRACTION", "0.1");
    let pod = site.namespace.run(&pod.annotation("vramshare.io/uuids", &site.uuids[0])).await?;
    let names = [
        "VRAMSHARE_GPU_MEM_BYTES",
        "VRAMSHARE_GPU_MEM_FRACTION",
        "TF_FORCE_GPU_ALLOW_GROWTH",
        "XLA_PYTHON_CLIENT_MEM_FRACTION",
    ];
    for (container, wanted) in [
        ("main", ["4294967296", "0.7500", "true", "0.7500"]),
        ("tuned", ["2147483648", "0.5000", "false", "unset"]),
    ] {
        let env = site.cluster.container_env(&pod, container).await?;
        assert_eq!(names.map(|name| env.get(name).map_or("unset", String::as_str)), wanted);
    }

    // The simulated process has no library, and the ledger says so once.
    site.use_memory(&pod, 0, 500)?;
    site.namespace.wait_for_event("model", "NotCapped").await?;
    let version = async || anyhow::Ok(site.cluster.api::<GpuNode>().get("a").await?.resource_version());
    let before = version().await?;
    for mib in [1000, 3000] {
        site.use_memory(&pod, 0, mib)?;
        site.wait_for_used(0, mib).await?;
        assert_eq!(site.cli_json("top").await?["pods"][0]["usedMib"], mib);
    }
    assert_eq!(version().await?, before);
    Ok(())
}

#[tokio::test]
async fn nvidias_python_binding_reads_the_same_cards_memory_and_processes_as_the_agent() -> Result<()> {
    let binding = cache::nvidia_ml_py().await?;
    let site = Site::shared().await?;
    let (first, second) = tokio::try_join!(site.run("first", "4Gi", 1), site.run("second", "4Gi", 1))?;
    site.edit(|driver| {
        driver.cards[1].reserved_mib = 450;
        driver.cards[2].model = "NVIDIA A10".into();
        driver.cards[2].processes.push(Process { graphics: true, ..Process::new(HOST_PID, 30) });
    })?;
    site.use_memory(&first, 1, 1000)?;
    site.use_memory(&second, 1, 234)?;
    let usage = site.wait_for_used(1, 1234).await?;
    let ledger = site.wait_for_card(2, "the other model", |card| card.model == "NVIDIA A10").await?;

    let mut by_agent = Vec::new();
    for card in &ledger.cards {
        let (reading, mut processes) = (&usage.cards[&card.uuid], Map::new());
        for user in reading.pods.iter().flatten() {
            let pid = site.cluster.container_pid(&site.namespace.pod(&user.name).await?, "main")?;
            processes.insert(pid.to_string(), json!(user.used_mib));
        }
        processes.extend(
            (!reading.outside_mib.is_zero()).then(|| (HOST_PID.to_string(), json!(reading.outside_mib))),
        );
        by_agent.push(json!({
            "uuid": card.uuid, "index": card.index, "minor": card.minor, "model": card.model,
            "total": card.total_mib, "usable": card.capacity_mib, "used": reading.used_mib, "processes": processes,
        }));
    }
    let mut python = Command::new("/usr/bin/python3");
    python.args(["-B", "-c", include_str!("read_nvml.py")]).env("PYTHONPATH", binding);
    python.env("LD_LIBRARY_PATH", site.cluster.node("a").driver_folder());
    let by_nvidia: Vec<Value> = serde_json::from_str(&run(&mut python).await?)?;
    assert_eq!(by_nvidia, by_agent);
    assert_eq!(by_nvidia[1]["usable"], 16384 - 450);
    Ok(())
}
