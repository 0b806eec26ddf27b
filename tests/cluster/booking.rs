//! Bursts, races and failed creates: the ledgers stay exact.

use std::time::Duration;

use anyhow::{Result, ensure};
use k8s_openapi::api::{
    admissionregistration::v1::MutatingWebhookConfiguration,
    core::v1::{Pod, ResourceQuota},
};
use kube::{
    ResourceExt,
    api::{Patch, PostParams},
};
use serde_json::json;
use vramshare_dev::{Cluster, ClusterSpec, IDLE, NodeSpec, PodExt, Signal, TestPod, bench::fleet};

use crate::sharing::{
    booked, check_cards, denial, ledger, many, mixed, received, sized, wait_for_clean_ledgers,
    wait_for_waiting, waits,
};

/// Four cards of 15 GiB take exactly ten pods of 1.5 GiB each.
pub async fn forty_equal_pods_each_get_their_own_card(cluster: &Cluster) -> Result<()> {
    let namespace = cluster.namespace().await?;
    let created =
        namespace.create_all(many(40, |name| TestPod::new(name).gpu_mem("1536Mi").on_node("t4"))).await?;
    let running = namespace.wait_for_running(40).await?;
    let by_card = check_cards(cluster, &namespace, &running).await?;
    assert_eq!(by_card.into_values().collect::<Vec<_>>(), [10; 4]);
    for pod in &running {
        let promised =
            created.iter().find(|created| created.uid() == pod.uid()).and_then(|pod| pod.booked_uuid());
        let given = received(cluster, pod).await?;
        assert!(
            promised.is_none_or(|promised| promised == given),
            "{} was promised {promised:?}",
            pod.name_any()
        );
    }
    Ok(())
}

#[tokio::test]
async fn equal_pods_that_reach_a_node_at_once_get_the_cards_booked_for_them() -> Result<()> {
    forty_equal_pods_each_get_their_own_card(&mixed().shared().await?).await
}

#[tokio::test]
async fn of_fifty_pods_through_two_replicas_exactly_ten_run() -> Result<()> {
    let cluster = ClusterSpec::standard().shared().await?;
    let namespace = cluster.namespace().await?;
    let answers = async || {
        let mut counts = Vec::new();
        for replica in cluster.product_pods("webhook").await? {
            let metrics = cluster.http_get(&replica, "/metrics").await?;
            counts.extend(
                metrics
                    .lines()
                    .filter(|line| line.starts_with("vramshare_admission_duration_seconds_count"))
                    .map(String::from),
            );
        }
        anyhow::Ok(counts)
    };
    let before = answers().await?;
    namespace.create_all(many(50, |name| TestPod::new(name).aliyun(3).on_node("a"))).await?;
    let after = answers().await?;
    assert!(
        before.len() == 2 && before[0] != after[0] && before[1] != after[1],
        "both replicas admitted: {after:?}"
    );

    wait_for_waiting(&cluster, &namespace, 40, "the largest free share is 1 GiB").await?;
    let running = namespace.wait_for_running(10).await?;
    assert_eq!(check_cards(&cluster, &namespace, &running).await?.into_values().collect::<Vec<_>>(), [5, 5]);
    assert_eq!(cluster.reservations().await?.len(), 10);
    namespace.delete_pods().await?;
    wait_for_clean_ledgers(&cluster).await
}

#[tokio::test]
async fn memory_is_held_until_a_slow_pod_has_stopped_even_if_it_is_force_deleted() -> Result<()> {
    let cluster = ClusterSpec::standard().shared().await?;
    let namespace = cluster.namespace().await?;
    let stubborn = |name| sized(name, 16).on_node("a").script("trap '' TERM; while :; do sleep 1; done");
    let stubborn = |name| stubborn(name).spec(json!({"terminationGracePeriodSeconds": 600}));
    let (graceful, forced) =
        (namespace.run(&stubborn("graceful")).await?, namespace.run(&stubborn("forced")).await?);
    let forced_pid = cluster.container_pid(&forced, "main")?;
    namespace.delete("graceful").await?;
    namespace.create(&sized("next", 16).on_node("a").script(&format!("env; {IDLE}"))).await?;
    namespace.wait_for_pod("next", "wait", |pod| waits(pod, "the largest free share is 0 MiB")).await?;

    // With the kubelet paused, the force-deleted pod's object is gone and its container is not.
    let machine = cluster.node("a").machine;
    let kubelet = machine.service_pid("kubelet").expect("the kubelet runs");
    machine.signal(kubelet, Signal::SIGSTOP).await?;
    namespace.force_delete("forced").await?;
    let lingers = async || {
        ensure!(
            cluster.reservations().await?.iter().any(|held| held["uncounted"] == true),
            "it is not marked"
        );
        Ok(())
    };
    let lingered = cluster.wait_for("the agent to notice the lingering container", lingers).await;
    let (held, next) = (booked(&cluster, "a").await, namespace.pod("next").await);
    machine.signal(forced_pid, Signal::SIGKILL).await.ok();
    machine.signal(kubelet, Signal::SIGCONT).await?;
    lingered?;
    assert_eq!((held?, next?.node()), (vec![16384, 16384], None));

    let next = namespace.wait_for_phase("next", "Running").await?;
    assert_eq!(Some(received(&cluster, &next).await?.as_str()), forced.booked_uuid());
    assert_eq!(booked(&cluster, "a").await?, [16384, 16384]);
    cluster.signal_pod(&graceful, Signal::SIGKILL).await?;
    namespace.delete_pods().await?;
    wait_for_clean_ledgers(&cluster).await
}

#[tokio::test]
async fn creates_that_fail_after_admission_and_dry_runs_leave_room_for_others() -> Result<()> {
    let cluster = ClusterSpec::standard().shared().await?;
    let (noisy, quiet) = (cluster.namespace().await?, cluster.namespace().await?);
    let dry_run = PostParams { dry_run: true, ..Default::default() };
    for pod in many(10, |name| sized(name, 16)) {
        assert!(noisy.api::<Pod>().create(&dry_run, &pod.build()?).await?.booked_uuid().is_some());
    }
    assert_eq!(cluster.reservations().await?.len(), 0);

    // Admission foresees no quota that has a scope.
    noisy.kubectl(&["create", "quota", "none", "--hard=pods=0", "--scopes=NotTerminating"]).await?;
    let is_counted = async || {
        ensure!(json!(noisy.api::<ResourceQuota>().get("none").await?.status)["used"].is_object());
        Ok(())
    };
    cluster.wait_for("the quota to take effect", is_counted).await?;
    assert!(denial(&noisy, &sized("first", 16)).await?.contains("exceeded quota"));
    let retry_forever = async {
        loop {
            denial(&noisy, &sized("again", 16)).await?;
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
    let fill_the_cluster = async {
        let is_full = async || {
            ensure!(cluster.reservations().await?.len() >= 2, "there is still room");
            Ok(())
        };
        cluster.wait_for("the failed creates to hold memory", is_full).await?;
        quiet.create_all(many(4, |name| sized(name, 16))).await?;
        quiet.wait_for_running(4).await
    };
    let running = tokio::select! { running = fill_the_cluster => running, failed = retry_forever => failed }?;
    assert_eq!(check_cards(&cluster, &quiet, &running).await?.len(), 4);
    Ok(())
}

#[tokio::test]
async fn a_running_pods_yaml_is_placed_afresh_under_a_new_name() -> Result<()> {
    let cluster = ClusterSpec::standard().shared().await?;
    let namespace = cluster.namespace().await?;
    let original = namespace.run(&TestPod::new("original").aliyun(10)).await?;
    let copy = |name: &str, keep_node: bool| {
        let mut copy = original.clone();
        (copy.metadata.name, copy.metadata.resource_version) = (Some(name.into()), None);
        copy.spec.iter_mut().for_each(|spec| drop(spec.node_name.take_if(|_| !keep_node)));
        copy
    };
    namespace.create_object(&copy("with-node", true)).await?;
    let moved = namespace.create_object(&copy("without-node", false)).await?;

    let by_card = check_cards(&cluster, &namespace, &namespace.wait_for_running(3).await?).await?;
    assert_eq!(by_card.len(), 3);
    assert!(!json!(moved).to_string().contains(&original.labels()["vramshare.io/reservation"]));
    Ok(())
}

#[tokio::test]
async fn a_gated_pod_holds_nothing_until_it_is_ungated() -> Result<()> {
    let cluster = ClusterSpec::standard().shared().await?;
    let namespace = cluster.namespace().await?;
    namespace
        .create(&sized("gated", 16).spec(json!({"schedulingGates": [{"name": "example.com/queue"}]})))
        .await?;
    namespace.run(&sized("later", 16).on_node("a")).await?;
    assert_eq!(cluster.reservations().await?.len(), 1);

    // As Kueue does, the gate's owner narrows the pod's nodes as it lets it go.
    let ungate = json!({"spec": {"schedulingGates": null, "nodeSelector": {"kubernetes.io/hostname": "b"}}});
    namespace.kubectl(&["patch", "pod", "gated", "--type=merge", "--patch", &ungate.to_string()]).await?;
    let pod = namespace.wait_for_phase("gated", "Running").await?;
    assert_eq!(pod.node(), Some("b"));
    check_cards(&cluster, &namespace, &[pod]).await.map(drop)
}

/// From 16 nodes on, the replicas keep apart during a burst. These nodes have no kubelets, so the pods stay Pending.
#[tokio::test]
async fn a_burst_fills_a_large_cluster_exactly() -> Result<()> {
    let cluster = fleet::beside(NodeSpec::new("real")).start().await?;
    let nodes: Vec<_> = (0..16).map(fleet::synthetic).collect();
    for node in &nodes {
        fleet::add(&cluster, node).await?;
    }
    let namespace = cluster.namespace().await?;
    let places = nodes.len() * fleet::CARDS * 2;
    namespace.create_all(many(places + 10, |name| sized(name, fleet::CARD_GIB / 2))).await?;
    let is_full = async || {
        let pods = namespace.pods().await?;
        let bound: Vec<_> = pods.iter().filter(|pod| pod.node().is_some()).collect();
        ensure!(bound.len() == places, "{} pods are bound", bound.len());
        for node in &nodes {
            let spec = ledger(&cluster, &node.name).await?.spec;
            ensure!(spec.reservations.len() == fleet::CARDS * 2, "{} has too many or too few", node.name);
            for card in &spec.cards {
                let is_here =
                    |pod: &&&Pod| pod.node() == Some(&node.name) && pod.booked_uuid() == Some(&card.uuid);
                ensure!(bound.iter().filter(is_here).count() == 2, "{} has not two pods", card.uuid);
                ensure!(spec.booked(card) == card.capacity_mib, "{} is not booked exactly", card.uuid);
            }
        }
        Ok(())
    };
    cluster.wait_for("every card to hold two pods", is_full).await?;
    wait_for_waiting(&cluster, &namespace, 10, "needs 8 GiB").await.map(drop)
}

/// The node has no kubelet, so its pods stay on their way until the test says otherwise.
#[tokio::test]
async fn a_bind_behind_four_others_waits_in_the_second_hook_and_goes_on_when_they_do() -> Result<()> {
    let cluster = fleet::beside(NodeSpec::new("real")).start().await?;
    let node = fleet::synthetic(0);
    fleet::add(&cluster, &node).await?;
    let registered = json!({"spec": {"agent": {"registeredAt": "2020-01-01T00:00:00.000000Z"}}});
    cluster.ledgers().patch(&node.name, &Default::default(), &Patch::Merge(registered)).await?;
    let namespace = cluster.namespace().await?;
    let report = async |name: &str, status| {
        let patch = Patch::Strategic(json!({"status": status}));
        namespace.api::<Pod>().patch_status(name, &Default::default(), &patch).await
    };
    let is_bound = |pod: &Pod| pod.node().is_some();
    for name in ["a", "b", "c", "d"] {
        namespace.create(&sized(name, 1)).await?;
        namespace.wait_for_pod(name, "be bound", is_bound).await?;
        // So the kubelet does not seem to have stopped, however slow the test is.
        let scheduled = json!({"type": "PodScheduled", "lastTransitionTime": "2100-01-01T00:00:00Z"});
        report(name, json!({"conditions": [scheduled]})).await?;
    }

    namespace.create(&sized("fifth", 1)).await?;
    namespace.wait_for_event("fifth", "\"queued-bindings.vramshare.io\" denied the request: node").await?;

    // During a rollback, these replicas answer the hooks of a release that has no second one.
    let hooks = cluster.api::<MutatingWebhookConfiguration>();
    let mut configuration = hooks.get("vramshare").await?;
    configuration.webhooks.iter_mut().for_each(|all| all.retain(|hook| !hook.name.starts_with("queued-")));
    hooks.replace("vramshare", &Default::default(), &configuration).await?;
    namespace.wait_for_event("fifth", "NodeStillTakingOnOtherPods").await?;

    report("a", json!({"startTime": "2020-01-01T00:00:00Z"})).await?;
    namespace.wait_for_pod("fifth", "be bound", is_bound).await.map(drop)
}
