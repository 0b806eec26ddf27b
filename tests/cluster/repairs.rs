//! Ledgers, labels and annotations that are repaired.

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{Api, ResourceExt};
use serde_json::json;
use vramshare_dev::{ClusterSpec, PodExt};
use vramshare_shared::api::GpuNode;

use crate::sharing::{booked, check_cards, ledger, sized, waits};

#[tokio::test]
async fn edited_annotations_labels_and_capacity_are_put_right() -> Result<()> {
    let cluster = ClusterSpec::standard().shared().await?;
    let namespace = cluster.namespace().await?;
    let pod = namespace.run(&sized("edited", 4).on_node("a")).await?;
    let notes = json!({"vramshare.io/gpu-uuid": "GPU-other", "vramshare.io/gpu-index": null, "ALIYUN_COM_GPU_MEM_POD": "1"});
    let edit = json!({"metadata": {"annotations": notes, "labels": {"vramshare.io/reservation": "other"}}});
    namespace.kubectl(&["patch", "pod", "edited", "--type=merge", "--patch", &edit.to_string()]).await?;
    let is_true = |now: &Pod| {
        let keys = ["vramshare.io/gpu-uuid", "vramshare.io/gpu-index", "ALIYUN_COM_GPU_MEM_POD"];
        keys.iter().all(|key| now.annotation(key) == pod.annotation(key)) && now.labels() == pod.labels()
    };
    namespace.wait_for_pod("edited", "be true again", is_true).await?;
    assert_eq!(booked(&cluster, "a").await?, [4096, 0]);

    let before = cluster.api::<Node>().get("a").await?;
    let labels = json!({"invited.vramshare.io/old": "true", "revoked.vramshare.io/old": "true", "vramshare.io/invite-only": null});
    let edit =
        json!({"metadata": {"labels": labels}, "status": {"capacity": {"vramshare.io/gpu-mem": "1Ti"}}});
    cluster
        .kubectl(&[
            "patch",
            "node",
            "a",
            "--subresource=status",
            "--type=merge",
            "--patch",
            &edit.to_string(),
        ])
        .await?;
    let is_restored = async || {
        let node = cluster.api::<Node>().get("a").await?;
        ensure!(node.labels() == before.labels(), "its labels are {:?}", node.labels());
        ensure!(json!(node.status)["capacity"]["vramshare.io/gpu-mem"] == "32Gi");
        Ok(())
    };
    cluster.wait_for("the node to be put right", is_restored).await
}

#[tokio::test]
async fn a_deleted_or_emptied_ledger_is_restored_by_the_agent() -> Result<()> {
    let cluster = ClusterSpec::standard().shared().await?;
    let namespace = cluster.namespace().await?;
    namespace.create_all(["one", "two"].map(|name| sized(name, 10).on_node("a"))).await?;
    let running = namespace.wait_for_running(2).await?;
    namespace.create(&sized("third", 10).on_node("a")).await?;
    let empty = json!({"spec": {"cards": []}}).to_string();
    for damage in
        [&["delete", "gpunode", "a"][..], &["patch", "gpunode", "a", "--type=merge", "--patch", &empty]]
    {
        cluster.kubectl(damage).await?;
        cluster
            .wait_for("the ledger to return", async || {
                ensure!(booked(&cluster, "a").await? == [10240, 10240]);
                Ok(())
            })
            .await?;
        check_cards(&cluster, &namespace, &running).await?;
        namespace.wait_for_pod("third", "go on waiting", |pod| waits(pod, "6 GiB")).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_reservation_whose_pod_never_appears_expires() -> Result<()> {
    let cluster = ClusterSpec::standard().shared().await?;
    let entry = |id: &str, age: i64| {
        let at = jiff::Timestamp::now() - jiff::SignedDuration::from_secs(age);
        vramshare_shared::api::Reservation::new(
            id,
            "default",
            vramshare_shared::api::Shares::from_iter([(
                cluster.node("a").uuid(0).into(),
                vramshare_shared::Mib::gib(1),
            )]),
            at,
        )
    };
    let mut stored = ledger(&cluster, "a").await?;
    stored.spec.reservations = vec![entry("old", 61), entry("young", 50)];
    Api::<GpuNode>::all(cluster.client()).replace("a", &Default::default(), &stored).await?;
    let left = async || {
        let ids: Vec<_> = cluster.reservations().await?.iter().map(|held| held["id"].clone()).collect();
        ensure!(!ids.contains(&json!("old")), "it is still there");
        Ok(ids)
    };
    assert_eq!(cluster.wait_for("the old one to expire", left).await?, ["young"]);
    cluster.wait_for_empty_ledger().await
}

#[tokio::test]
async fn the_agent_refuses_a_pod_that_it_has_no_room_for() -> Result<()> {
    let cluster = ClusterSpec::standard().shared().await?;
    let namespace = cluster.namespace().await?;
    namespace.create_all(["one", "two"].map(|name| sized(name, 10).on_node("a"))).await?;
    namespace.wait_for_running(2).await?;
    // A binding made by hand passes the scheduler and the affinity by, but not the agent.
    namespace.create(&sized("pushy", 10).on_node("a")).await?;
    let binding = json!({"apiVersion": "v1", "kind": "Binding", "metadata": {"name": "pushy"}, "target": {"name": "a"}});
    namespace
        .api::<Pod>()
        .create_subresource::<_, serde_json::Value>("binding", "pushy", &Default::default(), &binding)
        .await?;
    let event = namespace.wait_for_event("pushy", "GpuRefused").await?.message.unwrap_or_default();
    assert!(
        event.contains("needs 10 GiB on one card of node a, but: the largest free share is 6 GiB"),
        "{event}"
    );
    namespace.wait_for_phase("pushy", "Failed").await?;
    assert_eq!(booked(&cluster, "a").await?, [10240, 10240]);
    // The node now rests for some seconds, which would upset the next test.
    cluster.spoil();
    Ok(())
}
