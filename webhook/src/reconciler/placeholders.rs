//! Creating and deleting the pods that ask autoscalers for nodes.

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api,
    api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions},
};
use serde_json::json;
use tracing::info;
use vramshare_shared::{cluster::PodFacts, names::PLACEHOLDERS, pools::Placeholder};

use super::actions::{Performer, unless_stale};

impl Performer {
    fn placeholders(&self) -> Api<Pod> {
        Api::namespaced(self.client.clone(), PLACEHOLDERS)
    }

    /// The watch brings it to the next pass, which marks it.
    pub async fn create_placeholder(
        &self,
        Placeholder { name, mut manifest, .. }: Placeholder,
    ) -> Result<()> {
        manifest["metadata"]["name"] = name.as_str().into();
        match self.placeholders().create(&PostParams::default(), &serde_json::from_value(manifest)?).await {
            Err(kube::Error::Api(status)) if status.code == 409 => {}
            created => created.map(|_| info!(placeholder = name, "asking for a card"))?,
        }
        Ok(())
    }

    pub async fn mark_placeholder(&self, pod: &PodFacts) -> Result<()> {
        let message = "stands for pods that wait for a GPU node, and never runs";
        let condition =
            json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message});
        let patch = Patch::Strategic(json!({"status": {"conditions": [condition]}}));
        match unless_stale(
            self.placeholders().patch_status(&pod.name, &PatchParams::default(), &patch).await,
        )? {
            Some(marked) => self.cache.remember(marked.into()),
            None => self.refresh_pod(pod).await?,
        }
        Ok(())
    }

    pub async fn delete_placeholder(&self, pod: &PodFacts) -> Result<()> {
        let only_this_pod = DeleteParams::default()
            .preconditions(Preconditions { uid: Some(pod.uid.clone()), resource_version: None });
        unless_stale(self.placeholders().delete(&pod.name, &only_this_pod).await)?;
        self.cache.update(|cluster| cluster.remove_pod(&pod.uid));
        Ok(())
    }
}
