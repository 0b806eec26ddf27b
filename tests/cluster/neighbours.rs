//! Other projects on the same nodes, by the objects that they make. The peers tier has their real programs.

use anyhow::{Result, ensure};
use serde_json::json;
use vramshare_dev::{Cluster, ClusterSpec, NodeSpec, SYSTEM_NAMESPACE, TestPod};

use crate::install::support::cli::{diagnosis, finding, recovery};
use crate::install::support::kubectl;
use crate::sharing::{ledger, received, sized};

async fn sockets(cluster: &Cluster) -> Result<String> {
    cluster.node("a").machine.shell("cd /var/lib/kubelet/device-plugins; echo vramshare-*").await
}

#[tokio::test]
async fn cards_of_the_dra_driver_are_left_alone_a_pool_lets_the_operator_in_and_an_agent_can_be_paused()
-> Result<()> {
    let machine = NodeSpec::new("a").cards(2, "Tesla T4", 16384).in_pool("t4");
    let spec =
        ClusterSpec::new([machine.clone(), NodeSpec::new("cpu")]).pool(&machine).set("webhook.replicas=1");
    let cluster = spec.start().await?;
    let (namespace, node) = (cluster.namespace().await?, cluster.node("a"));

    let slice = json!({
        "apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice", "metadata": {"name": "a"},
        "spec": {
            "driver": "gpu.nvidia.com", "nodeName": "a", "pool": {"name": "a", "generation": 1, "resourceSliceCount": 1},
            "devices": [{"name": "gpu-0", "attributes": {"uuid": {"string": node.uuid(0)}}}],
        },
    });
    namespace.apply(&slice.to_string()).await?;
    finding(
        &cluster,
        "warn",
        "card 0 is withdrawn: it is left to NVIDIA's DRA driver",
        "keep other GPU drivers off it",
    )
    .await?;
    let pod = namespace.run(&sized("beside", 1)).await?;
    assert_eq!(received(&cluster, &pod).await?, node.uuid(1));
    kubectl(&cluster, "delete resourceslice a").await?;
    namespace.run(&sized("after", 16)).await?;

    let selector = json!({"nodeSelector": {"nvidia.com/gpu.deploy.driver": "true"}});
    namespace.create_object(&TestPod::new("nvidia-driver-daemonset").spec(selector).daemon_set()?).await?;
    diagnosis(&cluster, "so a pool's nodes would get no driver", "gpu-operator/values.yaml").await?;
    let tolerant = json!({"spec": {"template": {"spec": {"tolerations": [{"key": "vramshare.io/pool", "operator": "Exists"}]}}}});
    namespace
        .kubectl(&["patch", "daemonset", "nvidia-driver-daemonset", "-p", &tolerant.to_string()])
        .await?;
    recovery(&cluster).await?;

    let before = sockets(&cluster).await?;
    kubectl(&cluster, "label node a vramshare.io/paused=true").await?;
    let has_stopped = async || {
        let agents = kubectl(
            &cluster,
            &format!("get pods -n {SYSTEM_NAMESPACE} -l app.kubernetes.io/component=agent -o name"),
        )
        .await?;
        ensure!(agents.is_empty(), "there is {agents}");
        Ok(())
    };
    cluster.wait_for("the agent to stop", has_stopped).await?;
    assert!(finding(&cluster, "warn", "its agent is paused", "vramshare.io/paused-").await?.success);
    assert_eq!(ledger(&cluster, "a").await?.spec.reservations.len(), 2);
    assert!(kubectl(&cluster, "vramshare status").await?.contains("the agent is paused"));
    kubectl(&cluster, "label node a vramshare.io/paused-").await?;
    namespace.run(&sized("resumed", 1)).await?;
    let after = sockets(&cluster).await?;
    assert!(
        after.split_whitespace().count() == 2 && after.split_whitespace().all(|it| !before.contains(it)),
        "{before} {after}"
    );
    Ok(())
}
