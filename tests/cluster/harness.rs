//! The local cluster itself: what other tests take for granted.

use anyhow::Result;
use vramshare_dev::{ClusterSpec, Component, NodeSpec, OLDEST_KUBERNETES, PodExt, TestPod};

#[tokio::test]
async fn a_bare_cluster_survives_restarts_and_leaves_nothing_behind() -> Result<()> {
    let spec = ClusterSpec::new([NodeSpec::new("a")]).kubernetes(OLDEST_KUBERNETES).without_install();
    let cluster = spec.start().await?;
    let namespace = cluster.namespace().await?;
    let pod = TestPod::new("first").env("WORD", "main").init_container("init").env("WORD", "init");
    let pod = namespace.run(&pod).await?;
    assert_eq!(cluster.container_env(&pod, "main").await?["WORD"], "main");
    assert_eq!(cluster.container_env(&pod, "init").await?["WORD"], "init");
    let pid = cluster.container_pid(&pod, "main")?;

    cluster.restart(Component::Kubelet("a")).await?;
    cluster.restart(Component::ApiServer).await?;
    let added = cluster.add_node(NodeSpec::new("b")).await?;
    let second = namespace.run(&TestPod::new("second").on_node("b").host_path("/data", "/data")).await?;
    assert_eq!(second.node(), Some("b"));
    added.machine.write("/data/word", "from the node")?;
    assert_eq!(namespace.exec("second", "main", "cat /data/word").await?, "from the node");
    assert_eq!(cluster.container_pid(&namespace.pod("first").await?, "main")?, pid);
    let server = ["config", "view", "-o", "jsonpath={.clusters[0].cluster.server}"];
    assert_eq!(cluster.kubectl(&server).await?, "https://127.0.0.1");
    assert_eq!(cluster.control_plane().shell("ip route show default").await?, "");

    let machines = [cluster.control_plane(), cluster.node("a").machine, added.machine];
    drop((namespace, cluster));
    assert!(machines.iter().all(|machine| !machine.is_running()));
    Ok(())
}

#[tokio::test]
async fn a_shared_cluster_comes_back_clean() -> Result<()> {
    let cluster = ClusterSpec::standard().shared().await?;
    let namespace = cluster.namespace().await?;
    namespace.create_object(&TestPod::new("left-behind").gpu_mem("9Gi").deployment(2)?).await?;
    namespace.wait_for_running(2).await?;
    cluster.cordon("a", true).await?;
    cluster.node("b").edit_driver(|driver| driver.cards[1].lost = true)?;
    drop((namespace, cluster));

    let cluster = ClusterSpec::standard().shared().await?;
    assert_eq!(cluster.reservations().await?.len(), 0);
    let namespace = cluster.namespace().await?;
    namespace.create_object(&TestPod::new("on-every-card").gpu_mem("16Gi").deployment(4)?).await?;
    namespace.wait_for_running(4).await?;
    Ok(())
}
