//! A workload that somebody may apply.

use k8s_openapi::api::core::v1::Pod;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::cluster::PodFacts;

/// The API server cuts a generated name's prefix to this length.
const MAX_STEM: usize = 58;

/// An object that makes pods.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Workload {
    pub kind: String,
    pub name: String,
    /// How many pods run at once. `None` for a DaemonSet.
    pub replicas: Option<u64>,
    /// As the webhook would first see it.
    pub pod: Pod,
    pub object: Value,
    /// The object in the same files that has the size of its pods' gang, or null.
    pub gang: Value,
    /// The fields of its pod that Kubernetes does not have.
    pub unknown_fields: Vec<String>,
}

impl Workload {
    /// Whether a pod that exists is one of its own. Controllers name their pods after themselves.
    pub fn owns(&self, pod: &PodFacts) -> bool {
        let (name, label) = (&self.name, |key: &str| pod.labels.get(key).map_or("", String::as_str));
        let stem = |text: &'_ str| text.rsplit_once('-').map(|(stem, _)| stem.to_owned());
        let is_named_after = |owner: &str| match pod.name.get(..MAX_STEM).filter(|_| owner.len() >= MAX_STEM)
        {
            Some(cut) => owner.starts_with(cut),
            None => stem(&pod.name).as_deref() == Some(owner),
        };
        Some(&pod.namespace) == self.pod.metadata.namespace.as_ref()
            && match self.kind.as_str() {
                "Pod" => pod.name == *name,
                "Job" => label("job-name") == name,
                "CronJob" => stem(label("job-name")).as_ref() == Some(name),
                "Deployment" => {
                    pod.is_replica && is_named_after(&format!("{name}-{}", label("pod-template-hash")))
                }
                "DaemonSet" => pod.is_daemon && is_named_after(name),
                _ => pod.is_replica && is_named_after(name),
            }
    }

    /// How many pods it runs once it is applied. Where the file has no number, as under a HorizontalPodAutoscaler, it
    /// keeps those that it has.
    pub fn replicas_after(&self, present: usize) -> Option<usize> {
        let least = if self.keeps_its_replicas() { present } else { 0 };
        self.replicas.map(|replicas| usize::try_from(replicas).unwrap_or(usize::MAX).max(least))
    }

    fn keeps_its_replicas(&self) -> bool {
        self.object["spec"]["replicas"].is_null() && !["Pod", "Job", "CronJob"].contains(&self.kind.as_str())
    }

    /// Whether its rollouts start a new pod before they end any old one.
    pub fn surges_first(&self) -> bool {
        let strategy = &self.object["spec"]["strategy"];
        let unavailable = match &strategy["rollingUpdate"]["maxUnavailable"] {
            Value::Number(pods) => pods.as_u64(),
            other => other
                .as_str()
                .unwrap_or("25%")
                .trim_end_matches('%')
                .parse::<u64>()
                .ok()
                .zip(self.replicas)
                .map(|(percent, all)| percent.saturating_mul(all) / 100),
        };
        let has_no_surge = [json!(0), json!("0%")].contains(&strategy["rollingUpdate"]["maxSurge"]);
        self.kind == "Deployment" && strategy["type"] != "Recreate" && unavailable == Some(0) && !has_no_surge
    }
}
