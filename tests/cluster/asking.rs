//! Ways of asking that other GPU sharers have got wrong in the field.

use anyhow::Result;
use k8s_openapi::api::{batch::v1::Job, core::v1::Node};
use kube::ResourceExt;
use serde_json::json;
use vramshare_dev::{ClusterSpec, NodeSpec, PodExt, TestPod};

use crate::sharing::{RESERVED_NODE, booked, check_cards, denial, ledger, received, resize, sized};

#[tokio::test]
async fn a_job_written_for_a_scheduler_that_is_not_there_runs_on_the_default_one() -> Result<()> {
    let cluster = ClusterSpec::standard().shared().await?;
    let namespace = cluster.namespace().await?;
    let job: Job = TestPod::new("train")
        .aliyun(3)
        .on_node("a")
        .spec(json!({"schedulerName": "gpushare-scheduler"}))
        .job(1)?;
    namespace.create_object(&job).await?;
    let pod = &namespace.wait_for_running(1).await?[0];

    assert_eq!(json!(pod.spec)["schedulerName"], "default-scheduler");
    assert_eq!(booked(&cluster, "a").await?, [3072, 0]);
    let env = cluster.container_env(pod, "main").await?;
    assert_eq!(env["NVIDIA_VISIBLE_DEVICES"], cluster.node("a").uuid(0));
    let aliyun = |name: &str| format!("ALIYUN_COM_GPU_MEM_{name}");
    // Under the cap, the card that the container sees is its share.
    assert_eq!(["IDX", "POD", "CONTAINER", "DEV"].map(|name| &env[&aliyun(name)]), ["0", "3", "3", "3"]);
    let pod = namespace
        .wait_for_pod(&pod.name_any(), "be assigned", |pod| {
            pod.annotation(&aliyun("ASSIGNED")) == Some("true")
        })
        .await?;
    assert_eq!(["IDX", "POD", "DEV"].map(|name| pod.annotation(&aliyun(name))), ["0", "3", "16"].map(Some));
    Ok(())
}

#[tokio::test]
async fn asking_for_512_of_the_wrong_unit_is_refused_with_the_right_line() -> Result<()> {
    let cluster = ClusterSpec::standard().shared().await?;
    let namespace = cluster.namespace().await?;
    resize(&cluster, "a", [32510, 32510]).await?;
    let message = denial(&namespace, &TestPod::new("player").aliyun(512)).await?;
    for part in [
        "asks for 512 GiB",
        "the largest card has 31 GiB",
        "to ask for 512 MiB, write vramshare.io/gpu-mem: 512Mi",
    ] {
        assert!(message.contains(part), "{message}");
    }
    assert_eq!(cluster.reservations().await?.len(), 0);
    Ok(())
}

#[tokio::test]
async fn containers_share_one_card_and_each_is_told_its_own_part() -> Result<()> {
    let cluster = ClusterSpec::standard().shared().await?;
    let namespace = cluster.namespace().await?;
    let pod = TestPod::new("pair").aliyun(1).env("NVIDIA_VISIBLE_DEVICES", "all").on_node("a");
    let pod = pod.container("second").aliyun(2).container("proxy").env("NVIDIA_VISIBLE_DEVICES", "all");
    let pod = namespace.run(&pod).await?;

    assert_eq!(booked(&cluster, "a").await?, [3072, 0]);
    for (container, gib) in [("main", 1u64), ("second", 2)] {
        let env = cluster.container_env(&pod, container).await?;
        assert_eq!(env["NVIDIA_VISIBLE_DEVICES"], cluster.node("a").uuid(0));
        assert_eq!(
            [&env["ALIYUN_COM_GPU_MEM_CONTAINER"], &env["ALIYUN_COM_GPU_MEM_POD"]],
            [&gib.to_string(), "3"]
        );
        assert_eq!(env["VRAMSHARE_GPU_MEM_BYTES"], (gib << 30).to_string());
    }
    assert_eq!(cluster.container_env(&pod, "proxy").await?["NVIDIA_VISIBLE_DEVICES"], "void");
    Ok(())
}

#[tokio::test]
async fn init_containers_take_turns_and_sidecars_add_up() -> Result<()> {
    let cluster = ClusterSpec::standard().shared().await?;
    let namespace = cluster.namespace().await?;
    let inits = ["i", "j", "k"]
        .iter()
        .fold(TestPod::new("inits").aliyun(4), |pod, name| pod.init_container(name).aliyun(10));
    let sidecar = sized("sidecar", 4).sidecar("s").gpu_mem("2Gi").init_container("i").gpu_mem("10Gi");
    let (inits, sidecar) = (inits.on_node("a"), sidecar.on_node("b"));
    let (inits, _) = tokio::try_join!(namespace.run(&inits), namespace.run(&sidecar))?;

    assert_eq!([booked(&cluster, "a").await?, booked(&cluster, "b").await?], [[10240, 0], [12288, 0]]);
    for (container, gib) in [("i", 10u64), ("k", 10), ("main", 4)] {
        let env = cluster.container_env(&inits, container).await?;
        assert_eq!(env["NVIDIA_VISIBLE_DEVICES"], cluster.node("a").uuid(0));
        assert_eq!(env["VRAMSHARE_GPU_MEM_BYTES"], (gib << 30).to_string());
    }
    Ok(())
}

#[tokio::test]
async fn of_two_cards_of_different_sizes_only_the_large_one_qualifies() -> Result<()> {
    let cluster = ClusterSpec::standard().shared().await?;
    let namespace = cluster.namespace().await?;
    resize(&cluster, "b", [15360, 46080]).await?;
    let pod = namespace.run(&TestPod::new("large").aliyun(30)).await?;
    assert_eq!(received(&cluster, &pod).await?, cluster.node("b").uuid(1));
    assert_eq!(pod.annotation("ALIYUN_COM_GPU_MEM_DEV"), Some("45"));
    Ok(())
}

#[tokio::test]
async fn a_pod_that_names_its_node_is_booked_there_or_refused() -> Result<()> {
    let cluster = ClusterSpec::standard().shared().await?;
    let namespace = cluster.namespace().await?;
    namespace.create_object(&sized("daemon", 10).daemon_set()?).await?;
    let daemons = namespace.wait_for_running(2).await?;
    assert!(daemons.iter().all(|pod| pod.annotation(RESERVED_NODE) == pod.node()));

    let named = |name| sized(name, 10).spec(json!({"nodeName": "b"}));
    let pod = namespace.run(&named("fits")).await?;
    check_cards(&cluster, &namespace, &[daemons, vec![pod]].concat()).await?;
    assert_eq!(booked(&cluster, "b").await?, [10240, 10240]);
    let message = denial(&namespace, &named("too-many")).await?;
    assert!(
        message.contains("the largest free share is 6 GiB") && message.contains("nodeSelector"),
        "{message}"
    );
    Ok(())
}

#[tokio::test]
async fn eight_large_cards_counted_in_mib_are_advertised_and_used() -> Result<()> {
    let nodes = [
        NodeSpec::new("large").cards(8, "NVIDIA H200", 144_384),
        NodeSpec::new("small").cards(1, "Tesla T4", 15360),
    ];
    let cluster = ClusterSpec::new(nodes).set("aliyunUnit=MiB").start().await?;
    let namespace = cluster.namespace().await?;
    // The large node's units are too many for a device plugin; the small node's are served as devices.
    for (node, mib, total, cards) in [("large", 140_000, "1155072", "8"), ("small", 512, "15360", "1")] {
        let pod = namespace.run(&TestPod::new(node).aliyun(mib).on_node(node)).await?;
        assert_eq!(
            cluster.container_env(&pod, "main").await?["ALIYUN_COM_GPU_MEM_CONTAINER"],
            mib.to_string()
        );
        check_cards(&cluster, &namespace, &[pod]).await?;
        let status = json!(cluster.api::<Node>().get(node).await?.status);
        assert_eq!(
            [&status["allocatable"]["aliyun.com/gpu-mem"], &status["allocatable"]["aliyun.com/gpu-count"]],
            [total, cards]
        );
    }
    Ok(())
}

#[tokio::test]
async fn an_agent_with_no_driver_or_no_card_says_so_and_recovers_without_a_restart() -> Result<()> {
    let node = NodeSpec::new("a").cards(2, "Tesla T4", 16384).driver(|driver| driver.loaded = false);
    let cluster = ClusterSpec::new([node]).start().await?;
    let namespace = cluster.namespace().await?;
    let says = async |text: &str| {
        let check = async || {
            let agent = ledger(&cluster, "a").await?.spec.agent;
            anyhow::ensure!(
                agent.message.as_ref().is_some_and(|message| message.contains(text)),
                "it says {agent:?}"
            );
            Ok(())
        };
        cluster.wait_for("the agent to say what is wrong", check).await
    };
    says("the NVIDIA driver does not answer").await?;
    namespace.create(&sized("early", 4)).await?;
    namespace.wait_for_event("early", "the agent cannot reach the NVIDIA driver").await?;

    let node = cluster.node("a");
    node.edit_driver(|driver| (driver.loaded, driver.cards) = (true, Vec::new()))?;
    says("the driver finds no card").await?;
    node.edit_driver(|driver| driver.cards.clone_from(&node.spec.driver.cards))?;
    namespace.wait_for_phase("early", "Running").await?;
    assert_eq!(json!(cluster.agent_pod("a").await?.status)["containerStatuses"][0]["restartCount"], 0);
    Ok(())
}
