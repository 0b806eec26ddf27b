//! Carrying out one planned action against the API server.

use std::{sync::Arc, time::Duration};

use anyhow::ensure;
use jiff::Timestamp;
use k8s_openapi::{
    api::core::v1::{Node, ObjectReference, Pod},
    apimachinery::pkg::apis::meta::v1::Time,
};
use kube::{
    Api, Client,
    api::{DeleteParams, ListParams, Patch, PatchParams, PostParams},
    runtime::events::{Event, EventType, Recorder, Reporter},
};
use serde_json::{Value, json};
use tracing::{info, warn};
use vramshare_shared::{
    cluster::{Edit, NodeFacts, PodFacts, Presence},
    ledger::GpuNode,
    mirror,
    names::{self, label},
    plan::{Action, Notice, PodPatch, Verification},
    text::shorten,
};

use crate::{
    books::{Books, Outcome},
    cache::Cache,
    metrics::Metrics,
};

/// How long to leave a pod alone whose disruption budget forbids its eviction.
const BUDGET_PAUSE: Duration = Duration::from_secs(5);

pub(super) struct Performer {
    client: Client,
    cache: Arc<Cache>,
    books: Arc<Books>,
    metrics: Arc<Metrics>,
    reporter: Reporter,
}

impl Performer {
    pub fn new(
        client: Client,
        cache: Arc<Cache>,
        books: Arc<Books>,
        metrics: Arc<Metrics>,
        identity: &str,
    ) -> Self {
        let reporter = Reporter { controller: "vramshare".into(), instance: Some(identity.to_owned()) };
        Self { client, cache, books, metrics, reporter }
    }

    pub async fn perform(&self, action: Action) -> anyhow::Result<()> {
        match action {
            Action::Edit { node, edit } => self.edit(&node, edit).await?,
            Action::Verify(check) => self.verify(check).await?,
            Action::RefreshLedger { node } => self.books.refresh(&node).await?,
            Action::DeleteLedger { node } => self.delete_ledger(&node).await?,
            Action::PatchNode { node, version, labels, resources } => {
                let patch = json!({
                    "metadata": {"resourceVersion": version.to_string(), "labels": labels},
                    "status": {"capacity": resources, "allocatable": resources},
                });
                self.patch_node(&node, patch).await?;
            }
            Action::PatchPod(patch) => self.patch_pod(patch).await?,
            Action::Moving { pod, notice } => {
                self.metrics.moves.inc();
                self.tell(&pod, notice).await;
            }
            Action::Evict { pod, notice } => self.evict(&pod, notice).await?,
        }
        Ok(())
    }

    fn pods(&self, namespace: &str) -> Api<Pod> {
        Api::namespaced(self.client.clone(), namespace)
    }

    async fn edit(&self, node: &str, edit: Edit) -> anyhow::Result<()> {
        let step = match edit {
            Edit::Reserve { .. } => "making",
            Edit::Withdraw { .. } => "withdrawing",
            Edit::Drop { .. } => "dropping",
            Edit::Recheck { .. } => "asking for a fresh reading of",
        };
        info!(reservation = edit.id(), node, "{step} a reservation");
        ensure!(self.books.submit(node, edit).await != Outcome::Unknown, "the ledger was not written");
        Ok(())
    }

    async fn verify(&self, check: Verification) -> anyhow::Result<()> {
        let pods = self.pods(&check.namespace);
        let found = match &check.pod {
            Some(known) => pods.get_opt(&known.name).await?.into_iter().collect(),
            None => {
                pods.list(&ListParams::default().labels(&format!("{}={}", label::RESERVATION, check.id)))
                    .await?
                    .items
            }
        };
        let live = found.iter().map(PodFacts::of).find(|pod| pod.id() == Some(&check.id));
        let may_drop = check.may_drop(live.as_ref());
        // The watch may be broken, so the cache learns what the read found.
        self.cache.update(|cluster| match (live, &check.pod) {
            (Some(_), _) if matches!(cluster.pods().presence(&check.id), Presence::Departed) => {}
            (Some(live), _) => cluster.apply_pod(live),
            (None, Some(known)) => cluster.remove_pod(&known.uid),
            (None, None) => {}
        });
        if may_drop { self.edit(&check.node, Edit::Drop { id: check.id }).await } else { Ok(()) }
    }

    async fn delete_ledger(&self, node: &str) -> anyhow::Result<()> {
        if let Some(live) = Api::<Node>::all(self.client.clone()).get_opt(node).await? {
            self.cache.update(|cluster| cluster.apply_node(&live));
            let facts = NodeFacts::of(&live);
            if facts.wants_agent() || facts.has_plugin {
                return Ok(());
            }
        }
        info!(node, "deleting the ledger of a node that is gone or has no agent");
        unless_stale(Api::<GpuNode>::all(self.client.clone()).delete(node, &DeleteParams::default()).await)?;
        self.books.refresh(node).await
    }

    /// Labels can be written through the status subresource too, which needs no right to cordon or taint.
    async fn patch_node(&self, node: &str, patch: Value) -> anyhow::Result<()> {
        let nodes = Api::<Node>::all(self.client.clone());
        let written =
            unless_stale(nodes.patch_status(node, &PatchParams::default(), &Patch::Merge(patch)).await)?;
        match if written.is_some() { written } else { nodes.get_opt(node).await? } {
            Some(current) => self.cache.remember(current),
            None => self.cache.update(|cluster| cluster.remove_node(node)),
        }
        Ok(())
    }

    /// Likewise for a pod's annotations, which needs no right to change its images.
    async fn patch_pod(&self, PodPatch { pod, mirror, condition, notice }: PodPatch) -> anyhow::Result<()> {
        let mut patch = json!({"metadata": {"uid": pod.uid}});
        if let Some(mirror) = mirror {
            patch["metadata"]["annotations"] =
                mirror::KEYS.iter().map(|key| (*key, json!(mirror.get(key)))).collect();
            patch["metadata"]["labels"][label::RESERVATION] = json!(pod.id());
        }
        if let Some(new) = condition {
            let status = if new.reserved { "True" } else { "False" };
            let mut entry = json!({"type": names::CONDITION, "status": status, "reason": new.reason, "message": new.message});
            let old = pod.sharing.as_ref().and_then(|sharing| sharing.condition.as_ref());
            if old.is_none_or(|old| old.reserved != new.reserved) {
                entry["lastTransitionTime"] = json!(Time(Timestamp::now()));
            }
            patch["status"]["conditions"] = json!([entry]);
        }
        let pods = self.pods(&pod.namespace);
        match pods.patch_status(&pod.name, &PatchParams::default(), &Patch::Strategic(patch)).await {
            Ok(written) => self.cache.remember(written),
            Err(kube::Error::Api(status)) if status.is_not_found() => {
                self.cache.update(|cluster| cluster.remove_pod(&pod.uid));
                return Ok(());
            }
            Err(error) => return Err(error.into()),
        }
        if let Some(notice) = notice {
            self.tell(&pod, notice).await;
        }
        Ok(())
    }

    async fn evict(&self, pod: &PodFacts, notice: Notice) -> anyhow::Result<()> {
        let eviction = json!({
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod.name, "namespace": pod.namespace},
            "deleteOptions": {"preconditions": {"uid": pod.uid}},
        });
        let pods = self.pods(&pod.namespace);
        let evicted: kube::Result<Value> =
            pods.create_subresource("eviction", &pod.name, &PostParams::default(), &eviction).await;
        if matches!(&evicted, Err(kube::Error::Api(status)) if status.code == 429) {
            warn!(
                namespace = pod.namespace,
                pod = pod.name,
                "a disruption budget forbids the eviction for now"
            );
            tokio::time::sleep(BUDGET_PAUSE).await;
        } else if unless_stale(evicted)?.is_some() {
            self.metrics.evictions.inc();
            self.tell(pod, notice).await;
            // The next pass must see that the pod is terminating, or it would be evicted and counted again.
            match pods.get_opt(&pod.name).await? {
                Some(live) => self.cache.remember(live),
                None => self.cache.update(|cluster| cluster.remove_pod(&pod.uid)),
            }
        }
        Ok(())
    }

    async fn tell(&self, pod: &PodFacts, Notice { is_warning, reason, message }: Notice) {
        info!(reservation = pod.id(), namespace = pod.namespace, pod = pod.name, reason, "{message}");
        let regarding = ObjectReference {
            api_version: Some("v1".into()),
            kind: Some("Pod".into()),
            namespace: Some(pod.namespace.clone()),
            name: Some(pod.name.clone()),
            uid: Some(pod.uid.clone()),
            ..Default::default()
        };
        let type_ = if is_warning { EventType::Warning } else { EventType::Normal };
        let event = Event {
            type_,
            reason,
            note: Some(shorten(&message, 1024)),
            action: "Reserve".into(),
            secondary: None,
        };
        // A lasting Recorder would fold events that share a reason into one, and lose the later messages.
        let recorder = Recorder::new(self.client.clone(), self.reporter.clone());
        if let Err(error) = recorder.publish(&event, &regarding).await {
            warn!(%error, "cannot record an event");
        }
    }
}

/// `None` where the object has changed or gone, which the next pass will see for itself.
fn unless_stale<T>(result: kube::Result<T>) -> kube::Result<Option<T>> {
    match result {
        Err(kube::Error::Api(status)) if status.is_conflict() || status.is_not_found() => Ok(None),
        result => result.map(Some),
    }
}
