//! Evicting pods. It always goes through the Eviction API, which keeps disruption budgets and grace periods.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use futures::future::{join_all, try_join_all};
use jiff::Timestamp;
use k8s_openapi::api::{core::v1::Pod, policy::v1::PodDisruptionBudget};
use kube::{
    Api,
    api::{DeleteParams, EvictParams, ListParams, PostParams, Preconditions},
};
use tracing::info;
use vramshare_shared::{
    api::Decoded,
    cluster::{Cluster, PodFacts},
    plan::{Notice, Preempt, eviction_stands, preemption_stands},
};

use super::actions::{Performer, unless_stale};

/// How many evictions are sent at once.
const SIDE_BY_SIDE: usize = 16;

impl Performer {
    pub async fn evict(&self, pod: &PodFacts, notice: Notice) -> Result<()> {
        if !self.cache.read(|cluster| eviction_stands(cluster, &self.settings, Timestamp::now(), pod)) {
            return Ok(());
        }
        if self.request_eviction(pod, false).await? {
            let counter = match &*notice.reason {
                Notice::FAILED_CARD => &self.metrics.failed_card_evictions,
                Notice::EMPTYING => &self.metrics.emptying_evictions,
                Notice::BORROWING => &self.metrics.borrower_evictions,
                _ => &self.metrics.evictions,
            };
            counter.inc();
            self.tell(pod, notice).await;
        }
        // The next pass must see that the pod is terminating, or it would be evicted and counted again.
        self.refresh_pod(pod).await
    }

    /// Half of the victims would free no room, so none is evicted until the API server would take them all.
    pub async fn preempt(&self, Preempt { waiter, victims, notice }: Preempt) -> Result<()> {
        if victims.len() > 1 {
            let live = self.live_budgets(victims.iter().map(|pod| pod.namespace.as_str()).collect()).await?;
            if let Some(protection) =
                live.budgets().protection(victims.iter().map(|pod| &**pod), [].into_iter())
            {
                bail!("{protection}");
            }
            for pods in victims.chunks(SIDE_BY_SIDE) {
                try_join_all(pods.iter().map(|pod| self.request_eviction(pod, true))).await?;
            }
        }
        self.refresh_pod(&waiter).await?;
        if !self.cache.read(|cluster| preemption_stands(cluster, &waiter)) {
            return Ok(());
        }
        let evict = async |pod: &PodFacts| {
            if self.request_eviction(pod, false).await? {
                info!(
                    reservation = waiter.id(),
                    namespace = pod.namespace,
                    pod = pod.name,
                    "preempted a pod"
                );
                self.metrics.preemptions.inc();
                self.tell(pod, notice.clone()).await;
            }
            self.refresh_pod(pod).await
        };
        // Side by side, or a group's first replacement would find the rest still running, and start alone.
        for pods in victims.chunks(SIDE_BY_SIDE) {
            join_all(pods.iter().map(|pod| evict(pod))).await.into_iter().collect::<Result<()>>()?;
        }
        Ok(())
    }

    /// Dry runs do not add up against a budget, and the watch may not have brought the last eviction's cost.
    async fn live_budgets(&self, namespaces: BTreeSet<&str>) -> Result<Cluster> {
        let mut index = Cluster::default();
        for namespace in namespaces {
            let api = Api::<Decoded<PodDisruptionBudget>>::namespaced(self.client.clone(), namespace);
            let listed = api.list(&ListParams::default()).await?;
            listed.iter().for_each(|read| index.apply(&read.object));
        }
        Ok(index)
    }

    /// False if the pod has gone by itself.
    async fn request_eviction(&self, pod: &PodFacts, is_dry_run: bool) -> Result<bool> {
        let only_this_pod = Preconditions { uid: Some(pod.uid.clone()), resource_version: None };
        let params = EvictParams {
            delete_options: Some(DeleteParams::default().preconditions(only_this_pod)),
            post_options: PostParams { dry_run: is_dry_run, ..Default::default() },
        };
        let evicted =
            Api::<Pod>::namespaced(self.client.clone(), &pod.namespace).evict(&pod.name, &params).await;
        if matches!(&evicted, Err(kube::Error::Api(status)) if status.code == 429) {
            bail!("a disruption budget forbids the eviction for now");
        }
        Ok(unless_stale(evicted)?.is_some())
    }
}
