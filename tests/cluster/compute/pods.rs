//! Pods that take turns on the local cluster.

use anyhow::{Result, ensure};
use serde_json::Value;
use vramshare_dev::{Cluster, ClusterSpec, GPU_WORKLOAD_IMAGE, IDLE, Namespace, NodeSpec, Signal, TestPod};

fn spec() -> ClusterSpec {
    ClusterSpec::new([NodeSpec::new("a").cards(1, "Tesla T4", 16384)])
        .set("enforcement.memoryCap=false,webhook.replicas=1,spellings.hami=true")
}

fn busy(name: &str, options: &str) -> TestPod {
    TestPod::new(name).image(GPU_WORKLOAD_IMAGE).script(&format!("gpu-use busy 900 {options} & {IDLE}"))
}

/// Waits until three seconds to come give the pod this percentage, within 4 points.
async fn wait_for_share(cluster: &Cluster, namespace: &Namespace, pod: &str, wanted: f64) -> Result<()> {
    let seconds = async || {
        let log = namespace.logs(pod, "main").await?;
        anyhow::Ok(
            log.lines()
                .filter_map(|line| line.rsplit(' ').next()?.strip_suffix('%')?.parse().ok())
                .collect::<Vec<f64>>(),
        )
    };
    let past = seconds().await?.len();
    let check = async || {
        let seconds = seconds().await?.split_off(past);
        ensure!(
            seconds.windows(3).any(|three| (three.iter().sum::<f64>() / 3.0 - wanted).abs() < 4.0),
            "it got {seconds:?}"
        );
        Ok(())
    };
    cluster.wait_for(&format!("{pod} to get {wanted}% of the card"), check).await
}

#[tokio::test]
async fn a_kubeshare_pod_gets_all_of_the_card_alone_and_half_beside_a_second_one() -> Result<()> {
    let cluster = spec().shared().await?;
    let namespace = cluster.namespace().await?;
    let half = |pod: TestPod| pod.label("sharedgpu/gpu_request", "0.5").label("sharedgpu/gpu_limit", "1.0");
    namespace.run(&half(busy("first", ""))).await?;
    wait_for_share(&cluster, &namespace, "first", 100.0).await?;
    namespace.run(&half(busy("second", "--kernel 100000"))).await?;
    wait_for_share(&cluster, &namespace, "first", 50.0).await?;
    wait_for_share(&cluster, &namespace, "second", 50.0).await?;
    assert_eq!(
        namespace.exec("first", "main", "gpu-use info").await?.split(' ').nth(1),
        Some("16384"),
        "the cap is off"
    );

    namespace.exec("second", "main", "killall -STOP gpu-use").await?;
    wait_for_share(&cluster, &namespace, "first", 100.0).await?;
    namespace.exec("second", "main", "killall -CONT gpu-use").await?;
    wait_for_share(&cluster, &namespace, "first", 50.0).await?;
    namespace.exec("second", "main", "killall -KILL gpu-use").await?;
    wait_for_share(&cluster, &namespace, "first", 100.0).await
}

#[tokio::test]
async fn a_hami_pair_keeps_its_shares_with_no_agent_and_a_third_guarantee_waits() -> Result<()> {
    let cluster = spec().shared().await?;
    let namespace = cluster.namespace().await?;
    let hami =
        |pod: TestPod, cores| pod.limit("nvidia.com/gpumem", "1024").limit("nvidia.com/gpucores", cores);
    let pods = [
        hami(busy("small", "--graph"), "30"),
        hami(busy("large", ""), "60"),
        TestPod::new("notebook").gpu_mem("4Gi"),
    ];
    namespace.create_all(pods).await?;
    namespace.wait_for_running(3).await?;

    namespace.create(&TestPod::new("third").gpu_mem("1Gi").annotation("vramshare.io/compute", "10%")).await?;
    namespace.wait_for_event("third", "only 0% of its compute is free").await?;
    let cli = async |line: &str| {
        namespace.kubectl(&["vramshare"].into_iter().chain(line.split(' ')).collect::<Vec<_>>()).await
    };
    assert!(cli("explain third").await?.contains("Ask for no guaranteed compute"));
    assert!(cli("status").await?.contains("90% of its compute booked"));
    let is_seen = async || {
        let top: Value = serde_json::from_str(&cli("top -o json").await?)?;
        let is_near = |at: usize, wanted: u64| {
            top["pods"][at]["utilizationPercent"].as_u64().is_some_and(|it| it.abs_diff(wanted) < 6)
        };
        ensure!(is_near(0, 60) && is_near(1, 0) && is_near(2, 30), "it shows {top}");
        let idle = cli("top --idle=2s").await?;
        ensure!(idle.lines().count() == 2 && idle.contains("notebook"), "it shows {idle}");
        Ok(())
    };
    cluster.wait_for("top to show who uses the card", is_seen).await?;

    cluster.spoil();
    cluster.signal_agent("a", Signal::SIGSTOP).await?;
    wait_for_share(&cluster, &namespace, "small", 30.0).await?;
    cluster.signal_agent("a", Signal::SIGKILL).await?;
    wait_for_share(&cluster, &namespace, "large", 60.0).await?;
    namespace.delete("small").await?;
    namespace.wait_for_phase("third", "Running").await.map(drop)
}

#[tokio::test]
async fn a_running_pod_begins_to_take_turns_when_a_critical_one_arrives_that_is_charged_for_its_guarantee()
-> Result<()> {
    let cluster = spec().shared().await?;
    let namespace = cluster.namespace().await?;
    namespace.run(&busy("training", "").gpu_mem("14Gi")).await?;
    wait_for_share(&cluster, &namespace, "training", 100.0).await?;
    // The node has 2 GiB left, and the scheduler must find room for 12.
    let server = busy("server", "").gpu_mem("1Gi").annotation("vramshare.io/compute", "75%");
    let server = namespace.run(&server.annotation("vramshare.io/latency", "critical")).await?;
    let limits = &serde_json::json!(server)["spec"]["containers"][0]["resources"]["limits"];
    assert_eq!(limits["vramshare.io/gpu-mem"], "12Gi");
    wait_for_share(&cluster, &namespace, "training", 25.0).await?;
    assert!(namespace.exec("server", "main", "cat /.vramshare/compute").await?.contains("\ncritical\n"));
    namespace.run(&TestPod::new("last").gpu_mem("1Gi")).await.map(drop)
}
