//! What tempts vramshare to block or evict pods in vain: pods that will never run or never end, and lowered quotas.

use std::time::Duration;

use anyhow::Result;
use kube::ResourceExt;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::Run;
use super::order::{Hindrance, Need, Order, Rank, Role, Size};
use crate::Namespace;

/// It has one card.
const NOTEBOOKS_NODE: &str = "one-t4";
const LARGE_WAITERS: usize = 3;
const PERIOD: Duration = Duration::from_secs(30);
const QUOTA_LOWERED: Duration = Duration::from_secs(2);

async fn set_quota(namespace: &Namespace, size: &str) -> Result<()> {
    let spec = json!({"hard": {"requests.vramshare.io/gpu-mem": size}});
    let quota =
        json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "gpu"}, "spec": spec});
    namespace.apply(&quota.to_string()).await.map(drop)
}

impl Run {
    async fn create_hindrance(&self, hindrance: Hindrance) -> Order {
        let on_node = |size| Need { node: Some(NOTEBOOKS_NODE.into()), ..Need::of(size) };
        let (need, rank) = match hindrance {
            Hindrance::NeverTried => (Need::of(Size::Percent(100)), Rank::Urgent),
            Hindrance::Notebook => (on_node(Size::Gib(1)), Rank::Patient),
            Hindrance::TooLarge => (on_node(Size::Percent(100)), Rank::Usual),
        };
        let usual = Order::on_card(self.orders.borrow().len(), Role::Greedy, 1, &self.cards[0]);
        let order = Order { need, rank, hindrance: Some(hindrance), ..usual };
        self.orders.borrow_mut().push(order.clone());
        self.insist(async || self.namespace.create(&order.pod(&order.name())).await.map(drop)).await;
        order
    }

    /// On the empty cluster, so that the notebook runs and the first pod that is never tried has a card.
    pub(super) async fn place_hindrances(&self) -> Result<()> {
        self.namespace
            .wait_for_phase(&self.create_hindrance(Hindrance::Notebook).await.name(), "Running")
            .await?;
        for hindrance in [Hindrance::TooLarge; LARGE_WAITERS].into_iter().chain([Hindrance::NeverTried]) {
            self.create_hindrance(hindrance).await;
        }
        Ok(())
    }

    pub(super) async fn hinder(&self, length: Duration) -> Result<()> {
        let end = Instant::now() + length;
        while Instant::now() + PERIOD < end {
            sleep(PERIOD - QUOTA_LOWERED).await;
            self.create_hindrance(Hindrance::NeverTried).await;
            self.insist(async || set_quota(&self.namespace, "1Gi").await).await;
            sleep(QUOTA_LOWERED).await;
            let delete = ["delete", "quota", "gpu", "--ignore-not-found"];
            self.insist(async || self.namespace.kubectl(&delete).await.map(drop)).await;
        }
        Ok(())
    }

    /// On the emptied cluster: the pods that `rebalance` evicts though their quota has been lowered.
    pub(super) async fn moves_in_vain(&self) -> Result<Vec<String>> {
        let namespace = self.cluster.open_namespace("chaos-moves", true).await?;
        let before = namespace.deployments_on_two_cards("four").await?;
        set_quota(&namespace, "3Gi").await?;
        namespace.kubectl(&["wait", "quota/gpu", "--for=jsonpath={.status.used}"]).await?;
        let said = namespace.kubectl(&["vramshare", "rebalance", "--timeout=60s"]).await;
        let after = namespace.pods().await?;
        let evicted = before.iter().filter(|old| after.iter().all(|pod| pod.uid() != old.uid()));
        Ok(evicted
            .map(|pod| format!("{} was moved, and its quota refuses another: {said:?}", pod.name_any()))
            .collect())
    }
}
