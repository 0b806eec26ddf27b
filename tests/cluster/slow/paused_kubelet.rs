//! A kubelet that gets twenty pods at once. That takes both cores, and would starve the kubelets of a test beside it.

use anyhow::Result;
use vramshare_dev::{ClusterSpec, Component, PodExt, Signal};

use crate::sharing::{check_cards, many, sized, wait_for_clean_ledgers};

#[tokio::test]
#[ignore = "slow tier"]
async fn a_pod_deleted_between_bind_and_start_holds_up_nobody() -> Result<()> {
    let cluster = ClusterSpec::standard().start().await?;
    // As when the hook fails open: no bind is checked, and so none waits for the kubelet.
    let patch = r#"{"webhooks": [{"name": "bindings.vramshare.io", "$patch": "delete"}]}"#;
    cluster.kubectl(&["patch", "mutatingwebhookconfiguration", "vramshare", "--patch", patch]).await?;
    let namespace = cluster.namespace().await?;
    // A paused kubelet gets all twenty pods, and then the deletion, when it wakes.
    let machine = cluster.node("a").machine;
    let kubelet = machine.service_pid("kubelet").expect("the kubelet runs");
    machine.signal(kubelet, Signal::SIGSTOP).await?;
    namespace.create_all(many(20, |name| sized(name, 1).on_node("a"))).await?;
    for n in 0..20 {
        namespace.wait_for_pod(&format!("p{n}"), "be bound", |pod| pod.node().is_some()).await?;
    }
    namespace.force_delete("p0").await?;
    machine.signal(kubelet, Signal::SIGCONT).await?;

    check_cards(&cluster, &namespace, &namespace.wait_for_running(19).await?).await?;
    assert!(!cluster.log_of(Component::Kubelet("a")).contains("vramshare: "), "the agent refused a pod");
    namespace.delete_pods().await?;
    wait_for_clean_ledgers(&cluster).await
}
