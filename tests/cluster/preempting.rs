//! Preemption, claims and `drain`, with the real scheduler, Eviction API and disruption controller.

use anyhow::{Result, ensure};
use k8s_openapi::api::{
    core::v1::{Node, Pod},
    policy::v1::PodDisruptionBudget,
};
use kube::ResourceExt;
use serde_json::json;
use vramshare_dev::{Cluster, ClusterSpec, Namespace, NodeSpec, PodExt, TestPod};

use crate::{
    operating::assert_says,
    sharing::{HIGH, check_cards, ledger, many, sized, wait_for_clean_ledgers, wait_for_waiting, waits},
};

/// Node `a` has two cards, and `one` has one.
async fn start() -> Result<(Cluster, Namespace)> {
    let node = |name, cards| NodeSpec::new(name).cards(cards, "Tesla T4", 16384);
    let spec =
        ClusterSpec::new([node("a", 2), node("one", 1)]).set("queue.claimAfter=5s,evictFromFailedCards=true");
    let cluster = spec.shared().await?;
    let namespace = cluster.namespace().await?;
    namespace.apply(HIGH).await?;
    Ok((cluster, namespace))
}

fn urgent(pod: TestPod) -> TestPod {
    pod.spec(json!({"priorityClassName": "high"}))
}

/// It ends only once it is released.
fn lingering(pod: TestPod) -> TestPod {
    pod.script("until [ -e /tmp/released ]; do sleep 0.1; done")
        .spec(json!({"terminationGracePeriodSeconds": 300}))
}

async fn release(namespace: &Namespace, pod: &str) {
    // The container can end before the command does.
    namespace.exec(pod, "main", "touch /tmp/released").await.ok();
}

async fn on_card(cluster: &Cluster, pod: TestPod, card: usize) -> Result<TestPod> {
    Ok(pod.annotation("vramshare.io/uuids", &ledger(cluster, "a").await?.spec.cards[card].uuid))
}

/// Returns once the budget's controller has counted `healthy` pods with the label `app`.
async fn protect(
    cluster: &Cluster,
    namespace: &Namespace,
    app: &str,
    least: i32,
    healthy: i32,
) -> Result<()> {
    let spec = json!({"minAvailable": least, "selector": {"matchLabels": {"app": app}}});
    let budget = json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": app}, "spec": spec});
    namespace.apply(&budget.to_string()).await?;
    let is_counted = async || {
        let status = namespace.api::<PodDisruptionBudget>().get(app).await?.status;
        ensure!(
            status.is_some_and(|it| (it.current_healthy, it.desired_healthy) == (Some(healthy), Some(least)))
        );
        Ok(())
    };
    cluster.wait_for("the budget to be counted", is_counted).await
}

async fn untouched(namespace: &Namespace) -> Result<Vec<String>> {
    let pods = namespace.pods().await?.into_iter();
    Ok(pods
        .filter(|pod| pod.is_running() && pod.metadata.deletion_timestamp.is_none())
        .map(|pod| pod.name_any())
        .collect())
}

async fn cli(namespace: &Namespace, words: &str) -> Result<String> {
    namespace.kubectl(&[&["vramshare"], &words.split(' ').collect::<Vec<_>>()[..]].concat()).await
}

#[tokio::test]
async fn an_urgent_job_gets_two_cards_before_the_replacements_of_its_victims() -> Result<()> {
    let (cluster, namespace) = start().await?;
    namespace.create_object(&sized("low", 8).on_node("a").deployment(4)?).await?;
    let before = namespace.wait_for_running(4).await?;
    let pair = urgent(sized("pair", 8).annotation("vramshare.io/cards", "2"));
    namespace.create_object(&pair.job(1)?).await?;

    namespace.kubectl(&["wait", "job/pair", "--for=jsonpath={.status.ready}=1", "--timeout=90s"]).await?;
    wait_for_waiting(&cluster, &namespace, 2, "the largest free share is 0").await?;
    let running = namespace.wait_for_running(3).await?;
    check_cards(&cluster, &namespace, &running).await?;
    let victims: Vec<_> =
        before.iter().filter(|pod| running.iter().all(|other| other.uid() != pod.uid())).collect();
    assert_eq!(victims.len(), 2);
    for victim in victims {
        namespace
            .wait_for_event(
                &victim.name_any(),
                &format!("Preempted: preempted by pod {}/pair-", namespace.name),
            )
            .await?;
    }
    namespace.kubectl(&["delete", "deployments,jobs", "--all"]).await?;
    wait_for_clean_ledgers(&cluster).await
}

#[tokio::test]
async fn a_budget_keeps_its_pods_from_the_scheduler_too_until_it_allows_them_all_to_go() -> Result<()> {
    let (cluster, namespace) = start().await?;
    namespace.create_all(many(2, |name| sized(name, 8).on_node("one").label("app", "kept"))).await?;
    namespace.wait_for_running(2).await?;
    protect(&cluster, &namespace, "kept", 1, 2).await?;
    namespace.create(&urgent(sized("urgent", 12).on_node("one"))).await?;
    let why = format!("the disruption budget {}/kept does not allow it", namespace.name);
    namespace.wait_for_pod("urgent", "say why", |pod| waits(pod, &why)).await?;
    namespace.wait_for_event("urgent", "FailedScheduling").await?;
    assert_says(&cli(&namespace, "explain urgent").await?, &format!("Nobody can be evicted for it: {why}."));
    assert_eq!(untouched(&namespace).await?, ["p0", "p1"]);

    protect(&cluster, &namespace, "kept", 0, 2).await?;
    namespace.wait_for_phase("urgent", "Running").await?;
    assert_eq!(untouched(&namespace).await?, ["urgent"]);
    Ok(())
}

#[tokio::test]
async fn a_group_goes_from_all_its_nodes_and_a_new_leader_evicts_nobody_else() -> Result<()> {
    let (cluster, namespace) = start().await?;
    let member = |name, node| {
        let pod = lingering(sized(name, 16)).on_node(node);
        pod.annotation("vramshare.io/group", "g").annotation("vramshare.io/group-size", "2")
    };
    let members = [on_card(&cluster, member("m1", "a"), 0).await?, member("m2", "one")];
    namespace.create_all(members).await?;
    namespace.wait_for_running(2).await?;
    namespace.create_all(many(4, |name| sized(name, 4))).await?;
    namespace.wait_for_running(6).await?;
    let whole = urgent(TestPod::new("whole").annotation("vramshare.io/fraction", "1")).on_node("a");
    namespace.create(&whole).await?;
    for name in ["m1", "m2"] {
        let victim = namespace
            .wait_for_pod(name, "be evicted", |pod| pod.metadata.deletion_timestamp.is_some())
            .await?;
        assert_eq!(victim.metadata.deletion_grace_period_seconds, Some(300));
    }
    let name = &namespace.name;
    assert_says(
        &cli(&namespace, "status").await?,
        &format!("16 GiB claimed by {name}/whole, which is preempting"),
    );
    assert_says(
        &cli(&namespace, "explain whole").await?,
        &format!(
            "It is number 1 of 1 waiting pod, with priority 1000. Being evicted for it: {name}/m1 (priority 0), {name}/m2"
        ),
    );

    cluster.spoil();
    cluster.scale_webhook(0).await?;
    cluster.scale_webhook(1).await?;
    cluster.wait_until_placing().await?;
    namespace.create(&sized("late", 16).on_node("a")).await?;
    namespace.wait_for_pod("late", "be told by the new leader", |pod| waits(pod, "needs 16 GiB")).await?;
    release(&namespace, "m1").await;
    namespace.wait_for_phase("whole", "Running").await?;
    assert_eq!(untouched(&namespace).await?, ["p0", "p1", "p2", "p3", "whole"]);
    Ok(())
}

#[tokio::test]
async fn the_scheduler_takes_the_victims_for_cpu() -> Result<()> {
    let (cluster, namespace) = start().await?;
    let node = json!(cluster.api::<Node>().get("a").await?);
    let cpus: u64 = node["status"]["allocatable"]["cpu"].as_str().unwrap_or_default().parse()?;
    let cpu = json!({"resources": {"requests": {"cpu": format!("{}m", cpus * 550)}}});
    namespace.run(&TestPod::new("hog").on_node("a").merge_container(cpu.clone())).await?;
    namespace.run(&urgent(sized("urgent", 4)).on_node("a").merge_container(cpu)).await?;
    assert!(namespace.api::<Pod>().get_opt("hog").await?.is_none());
    Ok(())
}

#[tokio::test]
async fn a_pod_that_has_waited_long_gets_what_comes_free_before_smaller_ones() -> Result<()> {
    let (cluster, namespace) = start().await?;
    let here = |name: &str, gib| sized(name, gib).on_node("one");
    namespace.create_all([here("first", 8), here("second", 8)]).await?;
    namespace.wait_for_running(2).await?;
    namespace.create(&here("large", 16)).await?;
    namespace.wait_for_pod("large", "claim the card", |pod| waits(pod, "it has claimed one/0")).await?;
    assert_says(
        &cli(&namespace, "explain large").await?,
        "It has claimed one/0, and gets what comes free there.",
    );
    namespace.delete("first").await?;
    namespace.create(&here("small", 4)).await?;
    namespace.wait_for_pod("small", "wait", |pod| waits(pod, "its free memory is claimed by pod")).await?;
    namespace.delete("second").await?;
    check_cards(&cluster, &namespace, &[namespace.wait_for_phase("large", "Running").await?]).await?;
    assert_eq!(untouched(&namespace).await?, ["large"]);
    Ok(())
}

#[tokio::test]
async fn drain_empties_one_card_within_the_budgets() -> Result<()> {
    let (cluster, namespace) = start().await?;
    namespace.run(&on_card(&cluster, sized("stays", 2), 1).await?).await?;
    namespace.run(&on_card(&cluster, sized("bare", 2).label("app", "kept"), 0).await?).await?;
    protect(&cluster, &namespace, "kept", 1, 1).await?;
    let (bare, failure) = (format!("{}/bare", namespace.name), async |words| {
        cli(&namespace, words).await.unwrap_err().to_string()
    });

    assert_says(
        &failure("drain a/0 --dry-run").await,
        &format!("{bare}: no controller would replace it (pass --force)"),
    );
    assert_says(
        &cli(&namespace, "drain a/0 --dry-run --force").await?,
        &format!("would wait to evict pod {bare}: Cannot evict"),
    );
    assert!(ledger(&cluster, "a").await?.spec.cordoned.is_empty());
    assert_says(
        &failure("drain a/0 --force --timeout=1s --reason=fan").await,
        "still has 1 pod, and stays cordoned",
    );
    assert_says(&cli(&namespace, "status").await?, "cordoned cordoned: fan");

    protect(&cluster, &namespace, "kept", 0, 1).await?;
    assert_says(
        &cli(&namespace, "drain a/0 --dry-run=server --force").await?,
        &format!("evicting pod {bare} (dry run)"),
    );
    assert_eq!(untouched(&namespace).await?, ["bare", "stays"]);
    let said = cli(&namespace, "drain a/0 --force").await?;
    assert_eq!(said, format!("card a/0 already cordoned\nevicting pod {bare}\ncard a/0 drained\n"));
    assert_eq!(
        (untouched(&namespace).await?, cluster.reservations().await?.len()),
        (vec!["stays".to_owned()], 1)
    );
    cli(&namespace, "uncordon a/0").await?;
    assert!(ledger(&cluster, "a").await?.spec.cordon_reasons.is_empty());
    Ok(())
}

#[tokio::test]
async fn the_pods_of_a_card_that_is_lost_are_evicted() -> Result<()> {
    let (cluster, namespace) = start().await?;
    namespace.run(&on_card(&cluster, sized("stays", 2), 0).await?).await?;
    namespace.run(&on_card(&cluster, sized("struck", 2), 1).await?).await?;
    cluster.spoil();
    cluster.node("a").edit_driver(|driver| driver.cards[1].lost = true)?;
    namespace.wait_for_event("struck", "EvictedFromFailedCard: evicted because card a/1 has failed").await?;
    assert_eq!(untouched(&namespace).await?, ["stays"]);
    Ok(())
}

#[tokio::test]
async fn rebalance_moves_a_pod_only_if_its_replacement_can_run_and_waits_until_it_does() -> Result<()> {
    let (cluster, namespace) = start().await?;
    let before = namespace.deployments_on_two_cards("a").await?;
    let label = ["label", "namespace", &namespace.name, "--overwrite"];
    cluster.kubectl(&[&label[..], &["vramshare.io/max-gpu-mem=1Gi"]].concat()).await?;
    let said = cli(&namespace, "rebalance").await?;
    assert_says(
        &said,
        "as a replacement would be refused: its namespace's vramshare.io/max-gpu-mem is 1 GiB",
    );
    assert_says(&said, "No card can be freed");
    assert_eq!(untouched(&namespace).await?, before.iter().map(Pod::name_any).collect::<Vec<_>>());

    cluster.kubectl(&[&label[..], &["vramshare.io/max-gpu-mem-"]].concat()).await?;
    assert_says(&cli(&namespace, "rebalance").await?, "1 card freed");
    let after = namespace.pods().await?;
    let ready: Vec<_> = after.iter().filter(|pod| pod.is_ready()).map(Pod::booked_uuid).collect();
    assert!(ready.len() == 2 && ready[0] == ready[1], "{ready:?}");
    Ok(())
}

#[tokio::test]
async fn a_rollout_that_would_preempt_says_so_when_it_is_explained_and_when_it_is_applied() -> Result<()> {
    let (cluster, namespace) = start().await?;
    let server = urgent(sized("server", 8)).on_node("one");
    namespace.create_object(&server.clone().deployment(1)?).await?;
    namespace.wait_for_running(1).await?;
    namespace.run(&sized("training", 8).on_node("one")).await?;
    let next = json!(server.label("version", "2").deployment(1)?).to_string();
    let with_file = async |command: &str| {
        let script = format!("kubectl {command} -n {} 2>&1", namespace.name);
        vramshare_dev::run_with_input(cluster.command("sh").args(["-c", &script]), &next).await
    };
    let said = with_file("vramshare explain -f -").await?;
    assert_says(&said, &format!("a rollout would evict {}/training (priority 0)", namespace.name));
    assert_says(&said, "maxSurge: 0");
    let said =
        with_file("patch deployment server --dry-run=server --type=merge --patch-file=/dev/stdin").await?;
    assert_says(&said, "they would evict pod training; to avoid that, set maxSurge: 0");
    Ok(())
}

#[tokio::test]
async fn an_unready_pod_is_preempted_where_its_budget_always_allows_that() -> Result<()> {
    let (cluster, namespace) = start().await?;
    let never_ready = json!({"readinessProbe": {"exec": {"command": ["false"]}}});
    namespace
        .create(&sized("unready", 16).on_node("one").label("app", "kept").merge_container(never_ready))
        .await?;
    namespace.wait_for_phase("unready", "Running").await?;
    protect(&cluster, &namespace, "kept", 1, 0).await?;
    namespace.create(&urgent(sized("urgent", 12).on_node("one"))).await?;
    namespace.wait_for_pod("urgent", "say why", |pod| waits(pod, "does not allow it")).await?;
    let always = r#"{"spec": {"unhealthyPodEvictionPolicy": "AlwaysAllow"}}"#;
    namespace.kubectl(&["patch", "pdb", "kept", "--type=merge", "--patch", always]).await?;
    namespace.wait_for_phase("urgent", "Running").await.map(drop)
}
