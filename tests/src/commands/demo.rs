//! `demo`: a few pods share the cards of two nodes.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use kube::ResourceExt;
use serde_json::Value;
use vramshare_dev::host::process::step;
use vramshare_dev::{Cluster, ClusterSpec, GPU_WORKLOAD_IMAGE, Namespace, NodeSpec, PodExt, TestPod};

pub async fn run() -> Result<()> {
    let nodes =
        [NodeSpec::new("a").cards(2, "Tesla T4", 15360), NodeSpec::new("b").cards(1, "NVIDIA L4", 23552)];
    let cluster = ClusterSpec::new(nodes).start().await?;
    let namespace = cluster.open_namespace("default", true).await?;
    show_the_cap(&namespace).await?;
    cluster.wait_for_empty_ledger().await?;
    if cfg!(target_arch = "x86_64") {
        show_suspension(&cluster).await?;
    }
    show_eviction(&cluster, &namespace).await?;
    cluster.wait_for_empty_ledger().await?;

    let pods = [
        ("llm", "vramshare.io/gpu-mem: 18Gi", TestPod::new("llm").gpu_mem("18Gi")),
        ("trainer", "vramshare.io/gpu-mem: 10Gi", TestPod::new("trainer").gpu_mem("10Gi")),
        (
            "notebook",
            "vramshare.io/fraction: 0.6",
            TestPod::new("notebook").annotation("vramshare.io/fraction", "0.6"),
        ),
        ("embedder", "vramshare.io/gpu-mem: 4Gi", TestPod::new("embedder").gpu_mem("4Gi")),
        ("legacy", "aliyun.com/gpu-mem: 3", TestPod::new("legacy").aliyun(3)),
    ];
    step("Running sharing pods", async {
        for (_, _, pod) in &pods {
            namespace.create(&pod.clone().image(GPU_WORKLOAD_IMAGE)).await?;
        }
        namespace.wait_for_running(pods.len()).await
    })
    .await?;

    println!("\n{:<9} {:<27} {:<5} NVIDIA_VISIBLE_DEVICES IN ITS CONTAINER", "POD", "ASKS FOR", "CARD");
    for (name, request, _) in &pods {
        let pod = namespace.pod(name).await?;
        let env = cluster.container_env(&pod, "main").await?;
        let received = env.get("NVIDIA_VISIBLE_DEVICES").with_context(|| format!("{name} got no card"))?;
        let index = pod.annotation("vramshare.io/gpu-index").unwrap_or("?");
        let card = format!("{}/{index}", pod.node().unwrap_or("?"));
        println!("{name:<9} {request:<27} {card:<5} {received}");
    }

    for (name, mib) in
        [("llm", 16800), ("trainer", 9100), ("notebook", 1800), ("embedder", 3000), ("legacy", 1200)]
    {
        namespace.exec(name, "main", &format!("gpu-use memory {mib} --hold 600 >/dev/null 2>&1 &")).await?;
    }
    let waiting = namespace.create(&TestPod::new("latecomer").gpu_mem("8Gi")).await?.name_any();
    let explained = |pod: &_| PodExt::condition(pod, "vramshare.io/Reserved").is_some();
    namespace.wait_for_pod(&waiting, "say why it waits", explained).await?;
    cluster
        .wait_for("the agents to see the processes", async || {
            let top: Value =
                serde_json::from_str(&cluster.kubectl(&["vramshare", "top", "-o", "json"]).await?)?;
            let seen = top["pods"]
                .as_array()
                .into_iter()
                .flatten()
                .filter(|pod| pod["usedMib"].as_u64() > Some(1000));
            ensure!(seen.count() == pods.len(), "they report {top}");
            Ok(())
        })
        .await?;
    for command in [&["vramshare", "top"][..], &["vramshare", "status"], &["vramshare", "explain", &waiting]]
    {
        print!("\n$ kubectl {}\n{}", command.join(" "), cluster.kubectl(command).await?);
    }
    println!();

    drop((namespace, cluster));
    eprintln!("The cluster is gone. `cargo dev up` starts one that stays.");
    Ok(())
}

fn on_b(name: &str) -> TestPod {
    TestPod::new(name).image(GPU_WORKLOAD_IMAGE).on_node("b")
}

/// The two pods fill node b's card.
async fn run_greedy_and_neighbour(namespace: &Namespace) -> Result<()> {
    namespace.create_all([on_b("greedy").gpu_mem("4Gi"), on_b("neighbour").gpu_mem("19Gi")]).await?;
    namespace.wait_for_running(2).await.map(drop)
}

/// Fails unless the command exits with `code`.
async fn show(namespace: &Namespace, pod: &str, command: &str, code: u8) -> Result<()> {
    let script = format!("{command} 2>&1; [ $? = {code} ]");
    print!("\n$ kubectl exec {pod} -- {command}\n{}", namespace.exec(pod, "main", &script).await?);
    Ok(())
}

async fn show_event(namespace: &Namespace, pod: &str, reason: &str) -> Result<()> {
    let event = namespace.wait_for_event(pod, reason).await?;
    println!("\nEvent {reason} on pod {pod}: {}", event.message.unwrap_or_default());
    Ok(())
}

/// One pod wants more than its share, and one that has no share has an image that asks for every card.
async fn show_the_cap(namespace: &Namespace) -> Result<()> {
    step("Running two pods that fill a card, and one that asks for no GPU", async {
        run_greedy_and_neighbour(namespace).await?;
        namespace.run(&on_b("no-request")).await
    })
    .await?;
    show(namespace, "greedy", "gpu-use info", 0).await?;
    show(namespace, "greedy", "gpu-use memory 8000", 2).await?;
    show_event(namespace, "greedy", "GpuMemoryRefused").await?;
    show(namespace, "neighbour", "gpu-use memory 19156", 0).await?;
    show(namespace, "no-request", "ls /dev/nvidia0", 1).await?;
    println!();
    namespace.delete_pods().await
}

/// Two notebooks of 9 GiB use one card of 15 GiB in turn.
async fn show_suspension(cluster: &Cluster) -> Result<()> {
    let (hub, card) = (cluster.open_namespace("hub", true).await?, cluster.node("a").uuid(0).to_owned());
    step("Running two notebooks of 9 GiB on one card of 15 GiB, with suspend-after=1s", async {
        hub.suspend_after("1s").await?;
        for name in ["first", "second"] {
            hub.run(&TestPod::notebook(name, "1Gi", "10Gi").annotation("vramshare.io/uuids", &card)).await?;
            hub.open_notebook(name, 9216).await?;
        }
        Ok(())
    })
    .await?;
    show_event(&hub, "first", "GpuSuspended").await?;
    println!(
        "\nA cell of the first notebook finds its data after {:.1} s.",
        hub.run_cell("first").await? / 1e3
    );
    show_event(&hub, "first", "GpuWoken").await?;
    println!("\n$ kubectl vramshare top\n{}", hub.kubectl(&["vramshare", "top"]).await?);
    hub.delete_pods().await?;
    cluster.wait_for_empty_ledger().await
}

/// The same two pods, under a driver that the memory cap does not know.
async fn show_eviction(cluster: &Cluster, namespace: &Namespace) -> Result<()> {
    let node = cluster.node("b");
    let use_driver = async |version: &str, is_proved: bool| {
        node.edit_driver(|driver| driver.version = version.into())?;
        let has_verdict = async || {
            let agent = cluster.ledgers().get("b").await?.data["spec"]["agent"].take();
            ensure!(
                agent["state"] == "Serving" && agent["memoryCapProblem"].is_null() == is_proved,
                "it is {agent}"
            );
            Ok(())
        };
        cluster.wait_for("the proof of the memory cap", has_verdict).await
    };
    step("Running them again, on a driver that fails the memory cap's proof", async {
        use_driver("525.147.05", false).await?;
        run_greedy_and_neighbour(namespace).await
    })
    .await?;
    println!("\n$ kubectl exec greedy -- gpu-use memory 13000 --hold 600 &");
    let began = Instant::now();
    namespace.exec("greedy", "main", "gpu-use memory 13000 --hold 600 >/dev/null 2>&1 &").await?;
    show_event(namespace, "greedy", "EvictedForGpuMemory").await?;
    println!("That took {:.1} s.", began.elapsed().as_secs_f64());
    show_event(namespace, "neighbour", "GpuMemoryTaken").await?;
    let has_gone = async || {
        ensure!(namespace.pods().await?.len() == 1, "it is there");
        Ok(())
    };
    cluster.wait_for("the greedy pod to go", has_gone).await?;
    show(namespace, "neighbour", "gpu-use memory 19156", 0).await?;
    println!();
    namespace.delete_pods().await?;
    let is_forgotten = async || {
        ensure!(cluster.ledgers().get("b").await?.data["spec"]["cards"][0]["outsideMib"].is_null());
        Ok(())
    };
    cluster.wait_for("the card to be seen as empty", is_forgotten).await?;
    use_driver(&node.spec.driver.version, true).await
}
