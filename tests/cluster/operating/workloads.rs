//! Whole workloads: where their pods go, and what `explain` says of them.

use anyhow::{Result, ensure};
use serde_json::json;
use vramshare_dev::{PodExt, TestPod};

use super::{Site, assert_says};
use crate::install::support::cli::diagnosis;

impl Site {
    async fn wait_until_explained(&self, target: &str, text: &str) -> Result<()> {
        let check = async || {
            let answer = self.cli(&format!("explain {target}")).await?;
            ensure!(
                answer.split_whitespace().collect::<Vec<_>>().join(" ").contains(text),
                "it says {answer}"
            );
            Ok(())
        };
        self.cluster.wait_for(&format!("explain to say `{text}`"), check).await
    }
}

#[tokio::test]
async fn a_deployment_that_fills_its_node_replaces_its_own_pods_and_is_told_how_to_roll_out() -> Result<()> {
    let site = Site::shared().await?;
    let deployment = TestPod::new("web").gpu_mem("12Gi").deployment(3)?;
    site.namespace.create_object(&deployment).await?;
    site.namespace.wait_for_running(3).await?;
    let (fits, text) = site.explain(&json!(deployment).to_string(), &[]).await?;
    assert!(fits, "{text}");
    assert_says(&text, "It replaces the 3 pods that it has now. All 3 pods fit");
    assert_says(&text, "a rollout would wait");

    site.namespace.kubectl(&["rollout", "restart", "deploy/web"]).await?;
    site.wait_until_explained("deploy/web", "with maxSurge: 0").await?;
    let missing =
        site.cluster.command("kubectl").args(["vramshare", "explain", "-f", "absent.yaml"]).output().await?;
    assert_eq!(missing.status.code(), Some(2));
    Ok(())
}

#[tokio::test]
async fn replicas_over_quota_book_nothing_and_a_group_larger_than_its_job_is_told_so() -> Result<()> {
    let site = Site::shared().await?;
    let member = TestPod::new("train").gpu_mem("1Mi").annotation("vramshare.io/group", "g");
    site.namespace.create_object(&member.annotation("vramshare.io/group-size", "3").job(2)?).await?;
    site.wait_until_explained("job/train", "it runs 2 at once, and the group needs 3").await?;

    site.namespace.kubectl(&["create", "quota", "q", "--hard=requests.vramshare.io/gpu-mem=8Gi"]).await?;
    let counts = "--for=jsonpath={.status.used.requests\\.vramshare\\.io/gpu-mem}=2Mi";
    site.namespace.kubectl(&["wait", "quota/q", counts]).await?;
    site.namespace.create_object(&TestPod::new("many").gpu_mem("7Gi").deployment(8)?).await?;
    site.wait_until_explained("deploy/many", "its controller cannot create a pod").await?;
    site.namespace.wait_for_running(1).await?;
    assert_eq!(site.ledger().await?.reservations.len(), 1);
    site.wait_until_explained("deploy/many", "/q has").await
}

#[tokio::test]
async fn replicas_get_two_cards_and_none_that_a_pod_has_filled_beyond_its_booking() -> Result<()> {
    let site = Site::shared().await?;
    let greedy = site.run("greedy", "2Gi", 0).await?;
    site.use_memory(&greedy, 0, 15 * 1024)?;
    site.wait_for_card(0, "13 GiB beyond its booking", |card| card.outside_mib.get() == 13 * 1024).await?;
    let status = site.cli("status").await?;
    assert!(!status.contains("outside any share"), "{status}");
    site.namespace.create_object(&TestPod::new("web").gpu_mem("2Gi").deployment(3)?).await?;
    let pods = site.namespace.wait_for_running(4).await?;
    let counts =
        site.uuids.each_ref().map(|uuid| pods.iter().filter(|pod| pod.booked_uuid() == Some(uuid)).count());
    assert!(counts == [1, 2, 1] || counts == [1, 1, 2], "{counts:?}");

    site.edit(|driver| driver.cards[0].mib = 1024)?;
    diagnosis(&site.cluster, "the pods of card 0 have booked more than its 1 GiB", "restart some")
        .await
        .map(drop)
}
