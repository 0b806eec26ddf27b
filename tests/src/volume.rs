//! A scheduling rule that the picker does not know, for making the scheduler refuse a reserved node.

use anyhow::Result;
use serde_json::{Value, json};

use crate::Namespace;

const DRIVER: &str = "example.com";

impl Namespace {
    /// Binds a claim to a volume of a CSI driver that lets only `node` have any. The scheduler reads that limit, and the
    /// picker does not. Returns the part of a pod's spec that uses the claim. No container mounts it, as no driver runs.
    pub async fn volume_that_only_the_scheduler_places(&self, node: &str) -> Result<Value> {
        for name in self.cluster.nodes().iter().map(|node| &node.spec.name) {
            // The scheduler counts the attachment that an earlier pod left as a second volume.
            let count = if name == node { 2 } else { 0 };
            let driver = json!({"name": DRIVER, "nodeID": name, "allocatable": {"count": count}});
            let patch = json!({"spec": {"drivers": [driver]}}).to_string();
            self.kubectl(&["patch", "csinode", name, "--type=merge", "--patch", &patch]).await?;
        }
        let (size, modes) = (json!({"storage": "1Gi"}), ["ReadWriteOnce"]);
        let volume = json!({
            "apiVersion": "v1",
            "kind": "PersistentVolume",
            "metadata": {"name": self.name},
            "spec": {"capacity": size, "accessModes": modes, "csi": {"driver": DRIVER, "volumeHandle": self.name}},
        });
        let claim = json!({
            "apiVersion": "v1",
            "kind": "PersistentVolumeClaim",
            "metadata": {"name": "data"},
            "spec": {"volumeName": self.name, "storageClassName": "", "accessModes": modes, "resources": {"requests": size}},
        });
        self.apply(&format!("{volume}\n{claim}")).await?;
        self.kubectl(&["wait", "pvc/data", "--for=jsonpath={.status.phase}=Bound"]).await?;
        Ok(json!({"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]}))
    }
}
