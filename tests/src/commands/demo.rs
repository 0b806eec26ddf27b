//! `demo`: a few pods share the cards of two nodes.

use anyhow::{Context, Result, ensure};
use kube::ResourceExt;
use serde_json::Value;
use vramshare_dev::host::process::step;
use vramshare_dev::{ClusterSpec, GPU_WORKLOAD_IMAGE, Namespace, NodeSpec, PodExt, TestPod};

pub async fn run() -> Result<()> {
    let nodes =
        [NodeSpec::new("a").cards(2, "Tesla T4", 15360), NodeSpec::new("b").cards(1, "NVIDIA L4", 23552)];
    let cluster = ClusterSpec::new(nodes).set("enforcement.memoryCap=true").start().await?;
    let namespace = cluster.open_namespace("default", true).await?;
    show_the_cap(&namespace).await?;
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
            namespace.create(pod).await?;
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

    // The containers only idle, so the simulated driver is told of processes in their name.
    for (name, mib) in
        [("llm", 17100), ("trainer", 9400), ("notebook", 2100), ("embedder", 3300), ("legacy", 1500)]
    {
        let pod = namespace.pod(name).await?;
        cluster.use_memory(&pod, pod.booked_uuid().context("the pod has no card")?, mib)?;
    }
    let waiting = namespace.create(&TestPod::new("latecomer").gpu_mem("8Gi")).await?.name_any();
    let explained = |pod: &_| PodExt::condition(pod, "vramshare.io/Reserved").is_some();
    namespace.wait_for_pod(&waiting, "say why it waits", explained).await?;
    cluster
        .wait_for("the agents to see the processes", async || {
            let top: Value =
                serde_json::from_str(&cluster.kubectl(&["vramshare", "top", "-o", "json"]).await?)?;
            let seen =
                top["pods"].as_array().into_iter().flatten().filter(|pod| pod["usedMib"].as_u64() > Some(0));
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

/// Two pods fill one card, and one of them wants more.
async fn show_the_cap(namespace: &Namespace) -> Result<()> {
    let pod = |name, size| TestPod::new(name).image(GPU_WORKLOAD_IMAGE).gpu_mem(size).on_node("b");
    step("Running two pods on one card, under the memory cap", async {
        namespace.create_all([pod("greedy", "4Gi"), pod("neighbour", "19Gi")]).await?;
        namespace.wait_for_running(2).await
    })
    .await?;
    for (pod, command, code) in [
        ("greedy", "gpu-use info", 0),
        ("greedy", "gpu-use memory 8000", 2),
        ("neighbour", "gpu-use info", 0),
        ("neighbour", "gpu-use memory 19156", 0),
    ] {
        let script = format!("{command} 2>&1; [ $? = {code} ]");
        print!("\n$ kubectl exec {pod} -- {command}\n{}", namespace.exec(pod, "main", &script).await?);
    }
    let event = namespace.wait_for_event("greedy", "GpuMemoryRefused").await?;
    println!("\nEvent on pod greedy: {}\n", event.message.unwrap_or_default());
    namespace.delete_pods().await
}
