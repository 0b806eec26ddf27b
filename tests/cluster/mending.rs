//! Books that mend themselves, and components that can be killed at any moment.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::{
    coordination::v1::Lease,
    core::v1::{Node, Pod},
};
use kube::{Api, ResourceExt};
use serde_json::json;
use vramshare_dev::{Cluster, ClusterSpec, Component, Namespace, PodExt, SYSTEM_NAMESPACE, Signal};
use vramshare_shared::ledger::GpuNode;

use crate::sharing::{booked, check_cards, ledger, sized, wait_for_clean_books, waits};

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
        vramshare_shared::ledger::Reservation::new(
            id,
            "default",
            [(cluster.node("a").uuid(0).into(), vramshare_shared::Mib::gib(1))].into(),
            at,
        )
    };
    let mut books = ledger(&cluster, "a").await?;
    books.spec.reservations = vec![entry("old", 61), entry("young", 50)];
    Api::<GpuNode>::all(cluster.client()).replace("a", &Default::default(), &books).await?;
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

async fn leader(cluster: &Cluster) -> Result<Pod> {
    let lease = Api::<Lease>::namespaced(cluster.client(), SYSTEM_NAMESPACE).get("vramshare").await?;
    let holder = lease.spec.and_then(|spec| spec.holder_identity).context("nobody leads")?;
    Ok(Api::namespaced(cluster.client(), SYSTEM_NAMESPACE).get(&holder).await?)
}

/// Frees a card of node `a` for a waiting pod, which takes a working leader, agent and kubelet.
async fn hand_over(cluster: &Cluster, namespace: &Namespace, from: &str, to: &str) -> Result<()> {
    let create = async || namespace.create(&sized(to, 16).on_node("a")).await;
    cluster.wait_for("the webhook to answer", create).await?;
    namespace.delete(from).await?;
    let pod = namespace.wait_for_phase(to, "Running").await?;
    check_cards(cluster, namespace, &[pod]).await.map(drop)
}

#[tokio::test]
async fn running_pods_outlive_every_component_and_new_ones_start_after_each() -> Result<()> {
    let cluster = ClusterSpec::standard().start().await?;
    let namespace = cluster.namespace().await?;
    // One pod comes in by its reserved term, and one by invitation.
    let pinned = namespace.run(&vramshare_dev::TestPod::new("pinned").aliyun(5).on_node("a")).await?;
    let spread = json!([{"topologyKey": "kubernetes.io/hostname", "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}]);
    let invited = namespace
        .run(&sized("invited", 5).on_node("a").spec(json!({"topologySpreadConstraints": spread})))
        .await?;
    namespace.run(&sized("start", 16).on_node("a")).await?;
    let pids =
        || anyhow::Ok([cluster.container_pid(&pinned, "main")?, cluster.container_pid(&invited, "main")?]);
    let before = pids()?;

    cluster.restart(Component::Kubelet("a")).await?;
    hand_over(&cluster, &namespace, "start", "after-kubelet").await?;

    // With its record gone too, the agent books the running pods by what their annotations say.
    let agent = cluster.agent_pod("a").await?;
    cluster.signal_pod(&agent, Signal::SIGSTOP).await?;
    cluster.node("a").machine.shell("rm /var/lib/vramshare/record.json").await?;
    cluster.kubectl(&["delete", "gpunode", "a"]).await?;
    cluster.signal_pod(&agent, Signal::SIGKILL).await?;
    cluster
        .wait_for("the books to return", async || {
            ensure!(booked(&cluster, "a").await? == [10240, 16384]);
            Ok(())
        })
        .await?;
    hand_over(&cluster, &namespace, "after-kubelet", "after-agent").await?;

    // The paused leader's watches break while the API server is away, and it wakes believing that it still leads.
    let old_leader = leader(&cluster).await?;
    cluster.signal_pod(&old_leader, Signal::SIGSTOP).await?;
    cluster.restart(Component::ApiServer).await?;
    cluster
        .wait_for("a new leader", async || {
            ensure!(leader(&cluster).await?.uid() != old_leader.uid());
            Ok(())
        })
        .await?;
    cluster.signal_pod(&old_leader, Signal::SIGCONT).await?;
    hand_over(&cluster, &namespace, "after-agent", "after-api-server").await?;

    cluster.signal_webhooks(Signal::SIGKILL).await?;
    hand_over(&cluster, &namespace, "after-api-server", "after-webhooks").await?;

    assert_eq!(pids()?, before);
    let running = namespace.wait_for_running(3).await?;
    check_cards(&cluster, &namespace, &running).await?;
    namespace.delete_pods().await?;
    wait_for_clean_books(&cluster).await
}

#[tokio::test]
async fn a_dead_agent_does_not_make_a_replica_set_spin_out_failed_pods() -> Result<()> {
    // With the kubelet's usual period, its node goes on showing the dead agent's devices for up to 10 s.
    let node = |name, cards| {
        let node = vramshare_dev::NodeSpec::new(name).cards(cards, "Tesla T4", 16384);
        node.kubelet_flag("--node-status-update-frequency=10s")
    };
    let cluster = ClusterSpec::new([node("one", 1), node("two", 2)]).start().await?;
    let namespace = cluster.namespace().await?;
    for node in ["one", "two"] {
        // An agent that cannot open its record does not come back until it can.
        cluster.node(node).machine.write("/var/lib/vramshare/record.json", r#"{"version": 999}"#)?;
        cluster.signal_agent(node, Signal::SIGKILL).await?;
        namespace.create_object(&sized(node, 4).on_node(node).deployment(1)?).await?;
    }
    let both_wait = async || {
        let waiting = namespace.pods().await?.into_iter().filter(|pod| waits(pod, "no live vramshare agent"));
        ensure!(
            waiting.map(|pod| pod.labels()["app"].clone()).collect::<BTreeSet<_>>().len() == 2,
            "not both do"
        );
        Ok(())
    };
    cluster.wait_for("both replica sets' pods to wait for the agent", both_wait).await?;
    for node in ["one", "two"] {
        cluster.node(node).machine.shell("rm /var/lib/vramshare/record.json").await?;
        cluster
            .kubectl(&[
                "delete",
                "pod",
                "--namespace",
                SYSTEM_NAMESPACE,
                &cluster.agent_pod(node).await?.name_any(),
            ])
            .await?;
    }
    namespace.wait_for_running(2).await?;
    let failed = namespace.pods().await?.iter().filter(|pod| pod.phase() == "Failed").count();
    assert!(failed <= 6, "{failed} pods failed, where only those already on their way may");
    Ok(())
}
