//! Carrying out one planned action against the API server.

use std::sync::Arc;

use anyhow::ensure;
use jiff::Timestamp;
use k8s_openapi::{
    api::core::v1::{Node, Pod},
    apimachinery::pkg::apis::meta::v1::Time,
};
use kube::{
    Api, Client,
    api::{DeleteParams, ListParams, Patch, PatchParams},
};
use serde_json::{Value, json};
use tracing::info;
use vramshare_runtime::events::{Events, Subject};
use vramshare_shared::{
    Settings,
    api::{Awake, AwakeReason, Decoded, GpuNode, Resize, ResizeReason, annotations},
    cluster::{Edit, NodeFacts, Outcome, PodFacts, Presence},
    names::{self, label},
    plan::{Action, Notice, PodPatch, Verification},
};

use crate::{cache::Cache, ledger_writer::LedgerWriter, metrics::Metrics};

pub(super) struct Performer {
    pub client: Client,
    pub cache: Arc<Cache>,
    pub ledgers: Arc<LedgerWriter>,
    pub settings: Settings,
    pub metrics: Arc<Metrics>,
    pub events: Events,
}

impl Performer {
    pub async fn perform(&self, action: Action) -> anyhow::Result<()> {
        match action {
            Action::Edit { node, edit } => self.edit(&node, edit).await?,
            Action::Verify(check) => self.verify(check).await?,
            Action::RefreshLedger { node } => self.ledgers.refresh(&node).await?,
            Action::DeleteLedger { node } => self.delete_ledger(&node).await?,
            Action::PatchNode { node, version, labels, resources } => {
                let patch = json!({
                    "metadata": {"resourceVersion": version.to_string(), "labels": labels},
                    "status": {"capacity": resources, "allocatable": resources},
                });
                if !resources.is_empty() {
                    info!(node, ?resources, "publishing a node's capacity");
                }
                self.patch_node(&node, patch).await?;
            }
            Action::PatchPod(patch) => self.patch_pod(patch).await?,
            Action::ShowResize { pod, condition } => self.show_resize(&pod, condition).await?,
            Action::ShowAwake { pod, condition } => self.show_awake(&pod, condition).await?,
            Action::Moving { pod, notice } => {
                self.metrics.moves.inc();
                self.tell(&pod, notice).await;
            }
            Action::Evict { pod, notice } => self.evict(&pod, notice).await?,
            Action::Preempt(preempt) => self.preempt(preempt).await?,
            Action::CreatePlaceholder(placeholder) => self.create_placeholder(placeholder).await?,
            Action::MarkPlaceholder(pod) => self.mark_placeholder(&pod).await?,
            Action::DeletePlaceholder(pod) => self.delete_placeholder(&pod).await?,
        }
        Ok(())
    }

    fn pods(&self, namespace: &str) -> Api<Decoded<Pod>> {
        Api::namespaced(self.client.clone(), namespace)
    }

    async fn edit(&self, node: &str, edit: Edit) -> anyhow::Result<()> {
        let step = match edit {
            Edit::Reserve { .. } => "making a reservation",
            Edit::Withdraw { .. } => "withdrawing a reservation",
            Edit::Drop { .. } => "dropping a reservation",
            Edit::Stretch { .. } => "changing a size or a limit",
            Edit::Recheck { .. } => "asking for a fresh reading of a pod",
            Edit::Claim(_) => "claiming cards",
            Edit::Unclaim { .. } => "dropping a claim",
        };
        info!(reservation = edit.id(), node, "{step}");
        ensure!(self.ledgers.submit(node, edit).await != Outcome::Unknown, "the ledger was not written");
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
        let live = found.iter().map(|pod| PodFacts::of(&pod.object)).find(|pod| pod.id() == Some(&check.id));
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
        if let Some(Decoded { object: live, .. }) =
            Api::<Decoded<Node>>::all(self.client.clone()).get_opt(node).await?
        {
            self.cache.update(|cluster| cluster.apply_node(&live));
            let facts = NodeFacts::of(&live);
            if facts.wants_agent() || facts.has_plugin {
                return Ok(());
            }
        }
        info!(node, "deleting the ledger of a node that is gone or has no agent");
        unless_stale(
            Api::<Decoded<GpuNode>>::all(self.client.clone()).delete(node, &DeleteParams::default()).await,
        )?;
        self.ledgers.refresh(node).await
    }

    /// Labels can be written through the status subresource too, which needs no right to cordon or taint.
    async fn patch_node(&self, node: &str, patch: Value) -> anyhow::Result<()> {
        let nodes = Api::<Decoded<Node>>::all(self.client.clone());
        match unless_stale(nodes.patch_status(node, &PatchParams::default(), &Patch::Merge(patch)).await)? {
            Some(written) => self.cache.remember(written),
            None => self.cache.refresh::<Node>(&self.client, node).await?,
        }
        Ok(())
    }

    /// Likewise for a pod's annotations, which needs no right to change its images.
    async fn patch_pod(
        &self,
        PodPatch { pod, annotations, condition, notice }: PodPatch,
    ) -> anyhow::Result<()> {
        let mut of_condition = json!({"metadata": {"uid": pod.uid}});
        if let Some(new) = &condition {
            let statuses = (pod.condition().map(|old| old.is_reserved()), new.is_reserved());
            of_condition["status"]["conditions"] =
                json!([condition_entry(names::CONDITION, statuses, json!(new.reason), &new.message)]);
        }
        let mut whole = of_condition.clone();
        if let Some(wanted) = &annotations {
            whole["metadata"]["annotations"] = annotations::patch(wanted);
            whole["metadata"]["labels"][label::RESERVATION] = json!(pod.id());
            // If it has been bound since, it may have other cards.
            if pod.node.is_none() {
                whole["metadata"]["resourceVersion"] = pod.version.to_string().into();
            }
        }
        let pods = self.pods(&pod.namespace);
        let send = async |patch| {
            pods.patch_status(&pod.name, &PatchParams::default(), &Patch::Strategic(patch)).await
        };
        let mut written = send(whole).await;
        // The pod's own annotations may leave no room for ours.
        let is_invalid = matches!(&written, Err(kube::Error::Api(status)) if status.is_invalid());
        if is_invalid && annotations.is_some() && condition.is_some() {
            written = send(of_condition).await;
        }
        let Some(written) = unless_stale(written)? else { return self.refresh_pod(&pod).await };
        self.cache.remember(written);
        if let Some(notice) = notice {
            self.tell(&pod, notice).await;
        }
        Ok(())
    }

    /// False if the pod has changed or gone meanwhile.
    async fn write_condition(&self, pod: &PodFacts, entry: serde_json::Value) -> anyhow::Result<bool> {
        let patch =
            Patch::Strategic(json!({"metadata": {"uid": pod.uid}, "status": {"conditions": [entry]}}));
        let written =
            self.pods(&pod.namespace).patch_status(&pod.name, &PatchParams::default(), &patch).await;
        let Some(written) = unless_stale(written)? else {
            return self.refresh_pod(pod).await.map(|()| false);
        };
        self.cache.remember(written);
        Ok(true)
    }

    async fn show_awake(&self, pod: &PodFacts, new: Awake) -> anyhow::Result<()> {
        let old = pod.stretching().and_then(|it| it.awake.as_ref()).map(Awake::is_awake);
        let entry = condition_entry(names::AWAKE, (old, new.is_awake()), json!(new.reason), &new.message);
        if self.write_condition(pod, entry).await? && new.reason == AwakeReason::WaitingForMemory {
            self.tell(
                pod,
                Notice { is_warning: false, reason: "GpuWaitingToWake".into(), message: new.message },
            )
            .await;
        }
        Ok(())
    }

    async fn show_resize(&self, pod: &PodFacts, new: Resize) -> anyhow::Result<()> {
        let old = pod.stretching().and_then(|it| it.condition.as_ref());
        let entry = condition_entry(
            names::RESIZED,
            (old.map(Resize::is_done), new.is_done()),
            json!(new.reason),
            &new.message,
        );
        let is_news = new.is_done()
            || (new.reason != ResizeReason::InProgress && old.is_none_or(|old| old.reason != new.reason));
        if self.write_condition(pod, entry).await? && is_news {
            let reason =
                if new.is_done() { "GpuResized".into() } else { format!("GpuResize{:?}", new.reason) };
            self.tell(pod, Notice { is_warning: !new.is_done(), reason, message: new.message }).await;
        }
        Ok(())
    }

    pub async fn refresh_pod(&self, pod: &PodFacts) -> anyhow::Result<()> {
        let live = self.pods(&pod.namespace).get_opt(&pod.name).await?;
        match live.filter(|live| live.object.metadata.uid.as_ref() == Some(&pod.uid)) {
            Some(live) => self.cache.remember(live),
            None => self.cache.update(|cluster| cluster.remove_pod(&pod.uid)),
        }
        Ok(())
    }

    pub async fn tell(&self, pod: &PodFacts, notice: Notice) {
        self.events.publish(Subject::pod(&pod.namespace, &pod.name, &pod.uid, pod.id()), notice).await;
    }
}

fn condition_entry(
    kind: &str,
    (was_true, is_true): (Option<bool>, bool),
    reason: Value,
    message: &str,
) -> Value {
    let status = if is_true { "True" } else { "False" };
    let mut entry = json!({"type": kind, "status": status, "reason": reason, "message": message});
    if was_true != Some(is_true) {
        entry["lastTransitionTime"] = json!(Time(Timestamp::now()));
    }
    entry
}

/// `None` where the object has changed or gone, which the next pass will see for itself.
pub fn unless_stale<T>(result: kube::Result<T>) -> kube::Result<Option<T>> {
    match result {
        Err(kube::Error::Api(status)) if status.is_conflict() || status.is_not_found() => Ok(None),
        result => result.map(Some),
    }
}
