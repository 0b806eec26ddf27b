//! Waiting for room, choosing right the first time, and moving when the scheduler says no.

use anyhow::{Result, ensure};
use k8s_openapi::api::{
    batch::v1::Job,
    core::v1::{Node, Pod},
};
use kube::ResourceExt;
use serde_json::json;
use vramshare_dev::{ClusterSpec, Component, NodeSpec, PodExt};

use crate::operating::assert_says;
use crate::sharing::{
    CONDITION, HIGH, RESERVED_NODE, check_cards, ledger, many, sized, wait_for_clean_ledgers, waits,
};

#[tokio::test]
async fn waiting_pods_say_why_and_start_by_priority_and_then_age() -> Result<()> {
    let cluster = ClusterSpec::standard().shared().await?;
    let namespace = cluster.namespace().await?;
    namespace
        .apply(&HIGH.replace("high", "patient").replace("1000", r#"1000, "preemptionPolicy": "Never""#))
        .await?;
    let ten = |name| sized(name, 10).on_node("a");
    namespace.create_all([ten("first"), ten("second")]).await?;
    namespace.wait_for_running(2).await?;
    let why = "needs 10 GiB on one card; the largest free share is 6 GiB, on a/0";
    for pod in [ten("z-older"), ten("y-younger"), ten("urgent").spec(json!({"priorityClassName": "patient"}))]
    {
        let name = namespace.create(&pod).await?.name_any();
        namespace.wait_for_pod(&name, "say why it waits", |pod| waits(pod, why)).await?;
    }
    namespace.wait_for_event("z-older", why).await?;

    for (leaves, starts) in [("first", "urgent"), ("urgent", "z-older"), ("z-older", "y-younger")] {
        namespace.delete(leaves).await?;
        let pod = namespace.wait_for_phase(starts, "Running").await?;
        check_cards(&cluster, &namespace, &[pod]).await?;
        namespace
            .wait_for_pod(starts, "say so", |pod| {
                pod.condition(CONDITION).is_some_and(|c| c.status == "True")
            })
            .await?;
    }
    namespace.delete_pods().await?;
    wait_for_clean_ledgers(&cluster).await
}

#[tokio::test]
async fn a_node_with_the_best_card_but_no_cpu_or_host_port_is_passed_over_at_once() -> Result<()> {
    let cluster = ClusterSpec::standard().shared().await?;
    let namespace = cluster.namespace().await?;
    let cpus: u64 = json!(cluster.api::<Node>().get("a").await?.status)["allocatable"]["cpu"]
        .as_str()
        .unwrap_or("")
        .parse()?;
    let cpu = json!({"resources": {"requests": {"cpu": format!("{}m", cpus * 550)}}});
    let port = json!({"ports": [{"containerPort": 80, "hostPort": 8099}]});
    let pack = |name, gib| sized(name, gib).annotation("vramshare.io/policy", "pack");
    namespace
        .run(&pack("resident", 12).on_node("a").merge_container(cpu.clone()).merge_container(port.clone()))
        .await?;

    for (name, needs, node) in [("cpu", cpu, "b"), ("port", port, "b"), ("neither", json!({}), "a")] {
        let created = namespace.create(&pack(name, 2).merge_container(needs)).await?;
        assert_eq!(created.annotation(RESERVED_NODE), Some(node), "{name}");
        assert_eq!(namespace.wait_for_phase(name, "Running").await?.node(), Some(node));
        assert!(!json!(namespace.events(name).await?).to_string().contains("FailedScheduling"));
    }
    Ok(())
}

#[tokio::test]
async fn replicas_created_together_keep_their_spread_and_anti_affinity() -> Result<()> {
    let cluster = ClusterSpec::standard().shared().await?;
    let namespace = cluster.namespace().await?;
    let by_host = |app| json!({"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": app}}});
    let mut rule = by_host("spread");
    json_patch::merge(&mut rule, &json!({"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}));
    let apart =
        json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [by_host("apart")]}});
    let spread = many(6, |name| {
        sized(name, 1).label("app", "spread").spec(json!({"topologySpreadConstraints": [rule]}))
    });
    let apart = ["x", "y"].map(|name| sized(name, 1).label("app", "apart").spec(json!({"affinity": apart})));
    namespace.create_all(spread.chain(apart)).await?;

    let pods = namespace.wait_for_running(8).await?;
    let on_a =
        |app: &str| pods.iter().filter(|pod| pod.labels()["app"] == app && pod.node() == Some("a")).count();
    assert_eq!([on_a("spread"), on_a("apart")], [3, 1]);
    Ok(())
}

#[tokio::test]
async fn a_jobs_pod_that_the_scheduler_refuses_is_moved_with_no_retry_spent() -> Result<()> {
    let cluster = ClusterSpec::standard().shared().await?;
    let namespace = cluster.namespace().await?;
    let mounts = namespace.volume_that_only_the_scheduler_places("b").await?;
    namespace.create_object(&sized("job", 4).spec(mounts).job(1)?).await?;
    let pods = namespace.wait_for_running(1).await?;
    assert_eq!(pods[0].node(), Some("b"));
    namespace.wait_for_event(&pods[0].name_any(), "giving up the reservation on node a").await?;
    check_cards(&cluster, &namespace, &pods).await?;
    assert_eq!((namespace.pods().await?.len(), cluster.reservations().await?.len()), (1, 1));
    assert_eq!(namespace.api::<Job>().get("job").await?.status.and_then(|status| status.failed), None);
    Ok(())
}

#[tokio::test]
async fn a_pod_whose_node_is_cordoned_tainted_deleted_or_full_before_the_bind_runs_elsewhere() -> Result<()> {
    let node = |name| NodeSpec::new(name).cards(2, "Tesla T4", 16384);
    let [cordoned, tainted, deleted] = ["cordoned", "tainted", "deleted"].map(node);
    let cluster = ClusterSpec::new([cordoned, tainted, deleted.kubelet_flag("--max-pods=20"), node("spare")])
        .start()
        .await?;
    let namespace = cluster.namespace().await?;
    let prefers = |node: &str| {
        let term = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
        let preferred =
            json!({"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "preference": term}]});
        sized(node, 4).spec(json!({"affinity": {"nodeAffinity": preferred}}))
    };

    // A node with no pod slot left is passed over at the first try.
    let slots = async |node: &str| {
        let on_node = kube::api::ListParams::default().fields(&format!("spec.nodeName={node}"));
        anyhow::Ok(20 - cluster.api::<Pod>().list(&on_node).await?.items.len())
    };
    let filler = |name| {
        vramshare_dev::TestPod::new(name)
            .merge_container(json!({"image": "localhost/none", "imagePullPolicy": "Never"}))
    };
    namespace
        .create_all(many(slots("deleted").await?, |name| filler(name).spec(json!({"nodeName": "deleted"}))))
        .await?;
    let dry_run = kube::api::PostParams { dry_run: true, ..Default::default() };
    let would_go_to_it = async |expected: bool| {
        let pod = namespace.api::<Pod>().create(&dry_run, &prefers("deleted").build()?).await?;
        ensure!(
            pod.annotation(RESERVED_NODE).is_some_and(|node| (node == "deleted") == expected),
            "it has {:?}",
            pod.annotations()
        );
        Ok(())
    };
    cluster.wait_for("the full node to be passed over", async || would_go_to_it(false).await).await?;
    namespace.delete_pods().await?;
    cluster.wait_for("the node to be chosen again", async || would_go_to_it(true).await).await?;

    cluster.kill(Component::Scheduler).await?;
    let created = namespace.create_all(["cordoned", "tainted", "deleted"].map(prefers)).await?;
    assert!(created.iter().all(|pod| pod.annotation(RESERVED_NODE) == Some(&pod.name_any())));
    cluster.cordon("cordoned", true).await?;
    cluster
        .patch_node("tainted", json!({"spec": {"taints": [{"key": "k", "effect": "NoSchedule"}]}}))
        .await?;
    cluster.kill(Component::Kubelet("deleted")).await?;
    cluster.kubectl(&["delete", "node", "deleted"]).await?;
    cluster.revive(Component::Scheduler).await?;

    let running = namespace.wait_for_running(3).await?;
    assert!(
        running
            .iter()
            .all(|pod| pod.node() == Some("spare") && created.iter().any(|same| same.uid() == pod.uid()))
    );
    check_cards(&cluster, &namespace, &running).await?;
    assert_eq!(cluster.reservations().await?.len(), 3);
    assert!(ledger(&cluster, "deleted").await.is_err());

    // The deleted node registers again, and takes pods as before.
    cluster.revive(Component::Kubelet("deleted")).await?;
    let back = namespace.run(&sized("back", 4).on_node("deleted")).await?;
    check_cards(&cluster, &namespace, &[back]).await?;
    namespace.delete_pods().await?;
    wait_for_clean_ledgers(&cluster).await
}

#[tokio::test]
async fn on_a_one_card_node_a_reservation_holds_until_it_lapses_and_a_pod_that_is_never_tried_evicts_nobody()
-> Result<()> {
    let cluster = ClusterSpec::new([NodeSpec::new("x").cards(1, "Tesla T4", 16384)]).start().await?;
    let namespace = cluster.namespace().await?;
    namespace.apply(HIGH).await?;
    let never_tried =
        |name| sized(name, 16).spec(json!({"schedulerName": "not-running", "priorityClassName": "high"}));
    assert_eq!(namespace.create(&never_tried("first")).await?.annotation(RESERVED_NODE), Some("x"));
    namespace.create(&sized("ordinary", 4)).await?;
    namespace.wait_for_pod("ordinary", "wait", |pod| waits(pod, "the largest free share is 0")).await?;
    namespace
        .wait_for_event("first", "giving up the reservation on node x: no scheduler has tried the pod")
        .await?;
    let ordinary = namespace.wait_for_phase("ordinary", "Running").await?;

    namespace.create(&never_tried("second")).await?;
    let why = r#"no scheduler has tried it; check that a scheduler named "not-running" runs"#;
    for name in ["first", "second"] {
        namespace.wait_for_pod(name, "say why", |pod| waits(pod, why)).await?;
    }
    assert_says(&namespace.kubectl(&["vramshare", "explain", "second"]).await?, why);
    let doctor = namespace.kubectl(&["vramshare", "doctor"]).await?;
    assert_says(
        &doctor,
        &format!("no scheduler has tried these pods: {0}/first, {0}/second", namespace.name),
    );
    assert_eq!(namespace.pod("ordinary").await?.metadata.deletion_timestamp, None);
    check_cards(&cluster, &namespace, &[ordinary]).await?;
    assert_eq!(cluster.reservations().await?.len(), 1);
    Ok(())
}
