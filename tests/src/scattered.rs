//! Pods that `rebalance` has reason to move.

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::api::PostParams;

use crate::{Namespace, PodExt, TestPod};

impl Namespace {
    /// Runs two Deployments of one pod of 2Gi each, on different cards of an empty node.
    pub async fn deployments_on_two_cards(&self, node: &str) -> Result<Vec<Pod>> {
        let pod = |name| TestPod::new(name).gpu_mem("2Gi").on_node(node);
        self.create_object(&pod("first").deployment(1)?).await?;
        let first = self.wait_for_running(1).await?.remove(0);
        let card =
            format!("{node}/{}", first.annotation("vramshare.io/gpu-index").context("it names no card")?);
        self.kubectl(&["vramshare", "cordon", &card]).await?;
        let goes_elsewhere = async || {
            let dry_run = PostParams { dry_run: true, ..Default::default() };
            ensure!(
                self.api::<Pod>().create(&dry_run, &pod("trial").build()?).await?.booked_uuid()
                    != first.booked_uuid()
            );
            Ok(())
        };
        self.cluster.wait_for("the cordon to show", goes_elsewhere).await?;
        self.create_object(&pod("second").deployment(1)?).await?;
        let pods = self.wait_for_running(2).await?;
        self.kubectl(&["vramshare", "uncordon", &card]).await?;
        Ok(pods)
    }
}
