//! Capped pods on the local cluster.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use vramshare_dev::{Cluster, ClusterSpec, GPU_WORKLOAD_IMAGE, IDLE, Namespace, NodeSpec, TestPod};

/// The default enforcement, on one card that can hand out 16 GiB. Its driver takes 100 MiB for each process that no request
/// shows, and 10 MiB more that NVML puts down to nobody. So a pod's first process costs it 400 MiB, and any other 410.
pub fn spec() -> ClusterSpec {
    let node = NodeSpec::new("a").cards(1, "Tesla T4", 16384 + 16 * 10);
    let node = node.driver(|driver| (driver.overhead_mib, driver.uncharged_mib) = (100, 10));
    ClusterSpec::new([node]).set("webhook.replicas=1,spellings.hami=true")
}

pub fn pod(name: &str) -> TestPod {
    TestPod::new(name).image(GPU_WORKLOAD_IMAGE).script(IDLE)
}

pub async fn total_seen(namespace: &Namespace, pod: &str) -> Result<String> {
    let said = namespace.exec(pod, "main", "gpu-use info").await?;
    Ok(said.split(' ').nth(1).unwrap_or_default().into())
}

/// The exit code of `gpu-use memory`, run after `prefix`.
pub async fn take(namespace: &Namespace, pod: &str, container: &str, prefix: &str, mib: u64) -> Result<u8> {
    let script = format!("{prefix} '/usr/local/bin/gpu-use memory {mib}' >/dev/null 2>&1; echo $?");
    Ok(namespace.exec(pod, container, &script).await?.trim().parse()?)
}

/// Starts a process that keeps `mib`, and returns once it has them.
pub async fn hold(namespace: &Namespace, pod: &str, container: &str, mib: u64) -> Result<()> {
    hold_with("gpu-use", namespace, pod, container, mib).await
}

pub async fn hold_with(
    program: &str,
    namespace: &Namespace,
    pod: &str,
    container: &str,
    mib: u64,
) -> Result<()> {
    let script =
        format!("mkfifo /tmp/$$; {program} memory {mib} --hold 900 >/tmp/$$ 2>&1 & head -n 1 /tmp/$$");
    let said = namespace.exec(pod, container, &script).await?;
    ensure!(said.contains("pid"), "{pod} said {said:?}");
    Ok(())
}

pub async fn label(cluster: &Cluster, namespace: &Namespace, value: &str) -> Result<()> {
    let label = format!("vramshare.io/memory-cap={value}");
    cluster.kubectl(&["label", "--overwrite", "namespace", &namespace.name, &label]).await.map(drop)
}

#[tokio::test]
async fn a_greedy_pod_is_refused_at_its_share_while_its_neighbour_takes_all_of_its_own() -> Result<()> {
    let cluster = spec().shared().await?;
    let namespace = cluster.namespace().await?;
    namespace.create_all([pod("greedy").gpu_mem("4Gi"), pod("neighbour").gpu_mem("12Gi")]).await?;
    namespace.wait_for_running(2).await?;

    let seen = "gpu-use info; nvidia-smi; echo $VRAMSHARE_GPU_MEM_FRACTION $XLA_PYTHON_CLIENT_MEM_FRACTION";
    let seen = namespace.exec("greedy", "main", seen).await?;
    assert_eq!(seen, "total 4096 MiB, free 3696 MiB\n0  Tesla T4  0MiB / 4096MiB\n0.7500 0.7500\n");
    for prefix in ["sh -c", "env -i /bin/sh -c", "su - nobody -c"] {
        assert_eq!(take(&namespace, "greedy", "main", prefix, 3698).await?, 2, "{prefix}");
        assert_eq!(take(&namespace, "greedy", "main", prefix, 3696).await?, 0, "{prefix}");
    }
    hold(&namespace, "greedy", "main", 3696).await?;
    assert_eq!(take(&namespace, "greedy", "main", "su - nobody -c", 2).await?, 2, "a second context fits");
    let exhaustions = cluster.node("a").exhaustions()?;
    hold(&namespace, "neighbour", "main", 12 * 1024 - 400).await?;
    assert_eq!(cluster.node("a").exhaustions()?, exhaustions);

    let event = namespace.wait_for_event("greedy", "GpuMemoryRefused").await?;
    assert!(event.message.unwrap_or_default().contains("the share of container \"main\" is 4 GiB"));
    let reported = async || {
        let top: Value =
            serde_json::from_str(&namespace.kubectl(&["vramshare", "top", "-o", "json"]).await?)?;
        let figures =
            [0, 1].map(|at| json!([top["pods"][at]["usedMib"], top["pods"][at]["refusedAllocations"]]));
        ensure!(figures == [json!([4096, 4]), json!([12288, 0])], "it shows {top}");
        Ok(())
    };
    cluster.wait_for("top to show the refusals", reported).await?;
    assert!(namespace.kubectl(&["vramshare", "top"]).await?.contains("4 refused"));
    let metrics = cluster.http_get(&cluster.agent_pod("a").await?, "/metrics").await?;
    assert!(
        metrics.contains("pod=\"greedy\"} 4\n")
            && metrics.contains("vramshare_memory_cap_proved{node=\"a\"} 1")
    );
    let events = namespace.events("greedy").await?;
    assert_eq!(events.iter().filter(|it| it.reason.as_deref() == Some("GpuMemoryRefused")).count(), 1);

    namespace.exec("greedy", "main", "killall -9 gpu-use").await?;
    let is_back = async || {
        ensure!(take(&namespace, "greedy", "main", "sh -c", 3696).await? == 0);
        Ok(())
    };
    cluster.wait_for("the killed process's memory to be free", is_back).await?;
    namespace.delete_pods().await?;
    let folder = cluster.node("a").machine.path("/var/lib/vramshare/cap/pods");
    cluster
        .wait_for("the pods' files to go", async || {
            ensure!(folder.read_dir()?.count() == 0);
            Ok(())
        })
        .await
}

#[tokio::test]
async fn containers_keep_to_their_own_shares_or_to_the_one_that_they_hold_in_common() -> Result<()> {
    let cluster = spec().shared().await?;
    let namespace = cluster.namespace().await?;
    let second = |pod: TestPod| pod.container("second").image(GPU_WORKLOAD_IMAGE);
    let common = second(pod("common")).annotation("vramshare.io/fraction", "0.25");
    let common = common.annotation("vramshare.io/containers", "main,second");
    namespace.create_all([second(pod("own").gpu_mem("6Gi")).gpu_mem("2Gi"), common]).await?;
    namespace.wait_for_running(2).await?;

    for (pod, left) in [("own", 2048 - 400), ("common", 4096 - 1400 - 410)] {
        hold(&namespace, pod, "main", 1000).await?;
        assert_eq!(take(&namespace, pod, "second", "sh -c", left + 2).await?, 2, "{pod}");
        assert_eq!(take(&namespace, pod, "second", "sh -c", left).await?, 0, "{pod}");
    }
    namespace.wait_for_event("own", "the share of container \"second\" is 2 GiB").await.map(drop)
}

#[tokio::test]
async fn every_pod_of_a_fully_booked_card_takes_all_that_it_sees_as_free() -> Result<()> {
    let cluster = spec().shared().await?;
    let (namespace, exhaustions) = (cluster.namespace().await?, cluster.node("a").exhaustions()?);
    let names: Vec<_> = (0..8).map(|number| format!("p{number}")).collect();
    namespace
        .create_all(names.iter().map(|name| pod(name).annotation("vramshare.io/fraction", "0.125")))
        .await?;
    namespace.wait_for_running(names.len()).await?;
    for name in &names {
        hold(&namespace, name, "main", 2).await?;
        assert_eq!(namespace.exec(name, "main", "gpu-use info").await?, "total 2048 MiB, free 1236 MiB\n");
        hold(&namespace, name, "main", 1236).await?;
    }
    assert_eq!(cluster.node("a").exhaustions()?, exhaustions);
    Ok(())
}

#[tokio::test]
async fn a_namespace_can_opt_out_and_a_pod_cannot() -> Result<()> {
    let cluster = spec().shared().await?;
    let (capped, free) = (cluster.namespace().await?, cluster.namespace().await?);
    label(&cluster, &free, "false").await?;
    let hami = pod("p").limit("nvidia.com/gpu", "1").limit("nvidia.com/gpumem", "2048");
    let warnings = async |namespace: &Namespace| {
        let mut create = cluster.command("sh");
        create.args(["-c", "kubectl create --dry-run=server -n $0 -f - 2>&1", &namespace.name]);
        vramshare_dev::run_with_input(&mut create, &hami.json().to_string()).await
    };
    cluster
        .wait_for("the warning", async || {
            ensure!(warnings(&free).await?.contains("must limit itself"));
            Ok(())
        })
        .await?;
    assert!(!warnings(&capped).await?.contains("Warning"));

    let hopeful =
        hami.clone().label("vramshare.io/memory-cap", "false").annotation("vramshare.io/memory-cap", "false");
    let hopeful = hopeful
        .env("LD_PRELOAD", "")
        .env("CUDA_DISABLE_CONTROL", "true")
        .env("NVIDIA_GPU_MEMORY_LIMIT", "99999");
    tokio::try_join!(capped.run(&hopeful), free.run(&hami))?;
    assert_eq!([total_seen(&capped, "p").await?, total_seen(&free, "p").await?], ["2048", "16544"]);
    let rewrite =
        "echo >/etc/ld.so.preload || echo >/.vramshare/limits || echo ${NVIDIA_GPU_MEMORY_LIMIT:-kept}";
    assert_eq!(capped.exec("p", "main", rewrite).await?, "kept\n");

    let hiding = pod("hiding").gpu_mem("1Gi").host_path("/tmp", "/etc/./ld.so.preload");
    assert!(
        capped
            .create(&hiding)
            .await
            .unwrap_err()
            .to_string()
            .contains("where the files that hold it to its share go")
    );
    Ok(())
}

#[tokio::test]
async fn killing_and_removing_the_agent_lifts_no_cap() -> Result<()> {
    let cluster = spec().shared().await?;
    let namespace = cluster.namespace().await?;
    let restarting = pod("p").gpu_mem("2Gi").spec(json!({"restartPolicy": "Always"}));
    let before = namespace.run(&restarting).await?;
    hold(&namespace, "p", "main", 1000).await?;
    let is_held = async || {
        anyhow::Ok([
            take(&namespace, "p", "main", "sh -c", 240).await?,
            take(&namespace, "p", "main", "sh -c", 238).await?,
        ])
    };

    cluster.spoil();
    let old = cluster.agent_pod("a").await?;
    cluster.signal_pod(&old, vramshare_dev::Signal::SIGKILL).await?;
    assert_eq!(is_held().await?, [2, 0]);
    let knows = async || {
        let agent = cluster.agent_pod("a").await?;
        ensure!(cluster.container_pid(&agent, "agent")? > 0 && agent.status != old.status);
        ensure!(cluster.http_get(&agent, "/usage").await?.contains("capped"));
        Ok(())
    };
    cluster.wait_for("the next agent to know the pod", knows).await?;

    cluster
        .helm(&["uninstall", "vramshare", "--namespace", vramshare_dev::SYSTEM_NAMESPACE, "--wait"])
        .await?;
    assert_eq!(is_held().await?, [2, 0]);
    assert_eq!(
        cluster.container_pid(&namespace.pod("p").await?, "main")?,
        cluster.container_pid(&before, "main")?
    );

    // With no agent, a container that restarts is capped as before.
    cluster.signal_pod(&before, vramshare_dev::Signal::SIGKILL).await?;
    let is_fresh = async || {
        ensure!(namespace.exec("p", "main", "gpu-use info").await? == "total 2048 MiB, free 1648 MiB\n");
        Ok(())
    };
    cluster.wait_for("the container to restart under its cap", is_fresh).await
}
