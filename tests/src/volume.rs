//! A scheduling rule that the picker does not know, for making the scheduler refuse a reserved node.

use anyhow::Result;
use serde_json::{Value, json};

use crate::Namespace;

impl Namespace {
    /// Gives each node a zone, and binds a claim to a volume that is labelled with the zone of `node`. The
    /// scheduler reads that label; the picker reads only a volume's node affinity. Returns the part of a pod's
    /// spec that uses the claim.
    pub async fn volume_that_only_the_scheduler_places(&self, node: &str) -> Result<Value> {
        let zone = |node: &str| json!({"topology.kubernetes.io/zone": node});
        for node in self.cluster.nodes() {
            self.cluster
                .patch_node(&node.spec.name, json!({"metadata": {"labels": zone(&node.spec.name)}}))
                .await?;
        }
        let (size, modes) = (json!({"storage": "1Gi"}), ["ReadWriteOnce"]);
        let volume = json!({
            "apiVersion": "v1",
            "kind": "PersistentVolume",
            "metadata": {"name": self.name, "labels": zone(node)},
            "spec": {"capacity": size, "accessModes": modes, "hostPath": {"path": "/tmp"}},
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
