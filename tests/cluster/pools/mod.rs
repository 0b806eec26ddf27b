//! Pools that grow and shrink, whole cards, and `rebalance`. The peers tier has the real autoscalers.

pub mod cloud;
mod stand_in;

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Resource, ResourceExt};
use serde_json::json;
use vramshare_dev::{ClusterSpec, Namespace, PodExt, TestPod, run_with_input};

use self::cloud::{Cloud, half};
use crate::install::support::cli::{recovery, vramshare};
use crate::sharing::{booked, check_cards, denial, received, sized, wait_for_waiting};

fn whole(name: &str, cards: &str) -> TestPod {
    TestPod::new(name).limit("nvidia.com/gpu", cards)
}

#[tokio::test]
async fn under_a_stand_in_autoscaler_a_pool_grows_serves_whole_cards_is_consolidated_and_returns_to_zero()
-> Result<()> {
    let spec = cloud::cluster()
        .set("spellings.nvidia=true,autoscaling.consolidate=true,autoscaling.consolidateAfter=1s");
    let cloud = Cloud::new(spec.start().await?);
    let namespace = cloud.cluster.namespace().await?;
    at_zero_pods_are_told_what_the_pool_can_do(&cloud, &namespace).await?;
    let scenario = async {
        cloud.eight_halves_buy_one_node(&namespace).await?;
        whole_cards_come_from_the_same_pool(&cloud, &namespace).await?;
        two_half_empty_nodes_become_one(&cloud, &namespace).await?;
        namespace.kubectl(&["delete", "deployments", "--all"]).await?;
        cloud.wait_for_size(0).await
    };
    tokio::select! {
        failed = stand_in::autoscale(&cloud) => match failed? {},
        done = scenario => done?,
    }
    assert_eq!(cloud.bought.get(), 2);
    Ok(())
}

async fn at_zero_pods_are_told_what_the_pool_can_do(cloud: &Cloud, namespace: &Namespace) -> Result<()> {
    let cluster = &cloud.cluster;
    assert!(denial(namespace, &whole("five", "5")).await?.contains("no node or pool has more than 4 cards"));
    namespace.create(&half("picky").spec(json!({"nodeSelector": {"disk": "fast"}}))).await?;
    wait_for_waiting(cluster, namespace, 1, "no pool could hold it (t4: ").await?;
    namespace.create(&half("early")).await?;
    wait_for_waiting(cluster, namespace, 1, "pool t4 has been asked for a node").await?;
    let said = vramshare(cluster, &format!("explain early -n {}", namespace.name)).await?.text;
    assert!(said.contains("It waits for a new node: pool t4 has been asked"), "{said}");

    let placeholders = Api::<Pod>::namespaced(cluster.client(), "vramshare-placeholders");
    let event = json!({
        "apiVersion": "v1", "kind": "Event", "metadata": {"name": "refusal", "namespace": "vramshare-placeholders"},
        "involvedObject": placeholders.list(&Default::default()).await?.items[0].object_ref(&()),
        "reason": "NotTriggerScaleUp", "message": "1 max node group size reached",
    });
    run_with_input(cluster.command("kubectl").args(["create", "-f", "-"]), &event.to_string()).await?;
    wait_for_waiting(cluster, namespace, 1, "no other pool is left: 1 max node group size reached").await?;
    namespace.delete_pods().await?;
    cloud.wait_for_size(0).await
}

async fn whole_cards_come_from_the_same_pool(cloud: &Cloud, namespace: &Namespace) -> Result<()> {
    let cluster = &cloud.cluster;
    let pair = namespace.run(&whole("pair", "2")).await?;
    assert_eq!(received(cluster, &pair).await?.split(',').count(), 2);
    assert_eq!(booked(cluster, "t4-1").await?, [16384, 16384, 0, 0]);
    assert!(recovery(cluster).await?.text.contains("t4 has 2 nodes"));

    let outside = cluster.plain_namespace().await?;
    outside.create(&whole("stranger", "1")).await?;
    outside.wait_for_event("stranger", "untolerated taint").await?;

    let counted = cluster.namespace().await?;
    counted.kubectl(&["create", "quota", "cards", "--hard=requests.nvidia.com/gpu=1"]).await?;
    let is_denied = async || {
        let said = counted
            .kubectl(&[
                "run",
                "p",
                "--image=x",
                "--dry-run=server",
                "--overrides",
                &whole("p", "1").json().to_string(),
            ])
            .await;
        ensure!(
            said.as_ref().is_err_and(|it| it.to_string().contains("--hard=requests.vramshare.io/gpu-mem=")),
            "{said:?}"
        );
        Ok(())
    };
    cluster.wait_for("the quota to be known", is_denied).await
}

async fn two_half_empty_nodes_become_one(cloud: &Cloud, namespace: &Namespace) -> Result<()> {
    namespace.create_object(&half("more").deployment(4)?).await?;
    namespace.wait_for_running(13).await?;
    namespace.delete("pair").await?;
    namespace.kubectl(&["scale", "deployment", "halves", "--replicas=4"]).await?;
    cloud.wait_for_size(1).await?;
    check_cards(&cloud.cluster, namespace, &namespace.wait_for_running(8).await?).await?;
    let moved = namespace
        .kubectl(&["get", "events", "--field-selector=reason=EvictedToFreeCards", "-o=name"])
        .await?;
    assert_eq!(moved.lines().count(), 4, "{moved}");
    Ok(())
}

#[tokio::test]
async fn rebalance_makes_one_card_of_four_small_pods_on_two_and_explain_suggests_it() -> Result<()> {
    let cluster = ClusterSpec::standard().shared().await?;
    let namespace = cluster.namespace().await?;
    namespace.run(&sized("filler", 10).on_node("a")).await?;
    for number in 0..4 {
        namespace.create_object(&sized(format!("d{number}"), 3).on_node("a").deployment(1)?).await?;
        namespace.wait_for_running(number + 2).await?;
    }
    namespace.delete("filler").await?;
    namespace.create(&sized("large", 16).on_node("a")).await?;
    let suggests = async || {
        // Its memory is released before its object goes.
        ensure!(namespace.pods().await?.iter().all(|pod| pod.name_any() != "filler"));
        ensure!(booked(&cluster, "a").await? == [6144, 6144]);
        let said = vramshare(&cluster, &format!("explain large -n {}", namespace.name)).await?.text;
        ensure!(said.contains("kubectl vramshare rebalance"), "{said}");
        Ok(())
    };
    cluster.wait_for("explain to suggest it", suggests).await?;

    let before = namespace.wait_for_running(4).await?;
    let planned = vramshare(&cluster, "rebalance --dry-run").await?.text;
    assert!(
        planned.matches("moving pod").count() == 2 && planned.ends_with("1 card freed (dry run)\n"),
        "{planned}"
    );
    assert!(namespace.pods().await?.iter().all(|pod| pod.metadata.deletion_timestamp.is_none()));

    let done = vramshare(&cluster, "rebalance --timeout 90s").await?;
    assert!(done.success && done.text.ends_with("1 card freed\n"), "{}", done.text);
    let mut after = namespace.wait_for_running(5).await?;
    after.retain(|pod| pod.name_any() != "large");
    assert_eq!(check_cards(&cluster, &namespace, &after).await?.into_values().collect::<Vec<_>>(), [4]);
    assert_eq!(after.iter().filter(|pod| before.iter().any(|it| it.uid() == pod.uid())).count(), 2);
    assert!(namespace.pod("large").await?.is_running());
    Ok(())
}
