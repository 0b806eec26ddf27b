//! A pool of one node at a time. Each is tainted, left to empty and deleted, as by an autoscaler, and then the next joins.

use std::time::Duration;

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use tokio::time::{Instant, sleep_until};

use super::card::Card;
use super::journal::Journals;
use super::relists::{self, Relist};
use super::{Run, SETTLING, quiet_node};
use crate::wait::until;
use crate::{NodeSpec, PodExt};

const STAY: Duration = Duration::from_secs(20);
/// A local cluster has addresses for 100 nodes in all, so in a long run each stays longer.
const MOST_NODES: u32 = 60;
const TAINT: &str = "ToBeDeletedByClusterAutoscaler:NoSchedule";

/// Its cards are small, so that only some of the waiting pods ask for a node.
pub fn node(number: usize) -> NodeSpec {
    quiet_node(&format!("small-{number}"), &[("Tesla M4", 4096); 2]).in_pool("small")
}

/// What is kept of the nodes that have left.
#[derive(Default)]
pub struct Departed {
    pub count: usize,
    pub cards: Vec<Card>,
    pub journals: Journals,
    pub relists: Vec<Relist>,
}

impl Run {
    /// The last node stays.
    pub(super) async fn replace_nodes(&self, length: Duration) -> Result<()> {
        let end = Instant::now() + length;
        loop {
            let spec = node(self.departed.borrow().count);
            let (name, node) = (&spec.name, self.cluster.add_unready_node(spec.clone()).await?);
            // After outages the controller that takes its first taint off can be minutes behind.
            self.cluster
                .wait_within("the node to be ready", SETTLING, async || self.cluster.check_node(name).await)
                .await?;
            node.favour_container_starts().await?;
            sleep_until(end.min(Instant::now() + STAY.max(length / MOST_NODES))).await;
            self.taint(name, TAINT).await?;
            let left = end.saturating_duration_since(Instant::now());
            if until("the node to empty", left, async || self.check_empty(name).await).await.is_err() {
                return self.taint(name, &format!("{TAINT}-")).await;
            }
            self.keep_logs();
            {
                let departed = &mut *self.departed.borrow_mut();
                departed.count += 1;
                departed.cards.extend(Card::all_of(&spec));
                departed.journals.add(&node)?;
                departed.relists.extend(relists::of_kubelet(&self.cluster, name));
            }
            self.cluster.remove_node(name).await?;
        }
    }

    async fn taint(&self, node: &str, taint: &str) -> Result<()> {
        let command = ["taint", "node", node, taint, "--overwrite"];
        self.cluster
            .wait_for("the API server to answer", async || self.cluster.kubectl(&command).await.map(drop))
            .await
    }

    async fn check_empty(&self, node: &str) -> Result<()> {
        let is_there = |pod: &&Pod| pod.node() == Some(node) && ["Pending", "Running"].contains(&pod.phase());
        ensure!(
            self.cluster.ledgers().get(node).await?.data["spec"]["reservations"][0].is_null(),
            "it has reservations"
        );
        let left: Vec<_> = self.namespace.pods().await?.iter().filter(is_there).map(Pod::name_any).collect();
        ensure!(left.is_empty(), "it has the pods {left:?}");
        Ok(())
    }
}
