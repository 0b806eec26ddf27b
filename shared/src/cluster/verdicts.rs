//! What autoscalers have said of the placeholders, in their events.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Event;

use super::{Cluster, Kept, key};
use crate::text::shorten;

/// The reasons of cluster-autoscaler and of Karpenter. No scheduler serves a placeholder, so the second is never a scheduler's.
const REFUSALS: [&str; 2] = ["NotTriggerScaleUp", "FailedScheduling"];
const PROMISES: [&str; 2] = ["TriggeredScaleUp", "Nominated"];

#[derive(Clone, Debug)]
pub(super) struct Verdict {
    /// The placeholder's UID.
    pod: String,
    at: Timestamp,
    refusal: Option<String>,
}

impl Kept for Event {
    fn add_to(&self, cluster: &mut Cluster) {
        let is_among =
            |reasons: [&str; 2]| reasons.iter().any(|reason| self.reason.as_deref() == Some(reason));
        let Some(pod) = self.involved_object.uid.clone().filter(|_| is_among(REFUSALS) || is_among(PROMISES))
        else {
            return;
        };
        let at =
            self.last_timestamp.as_ref().or(self.metadata.creation_timestamp.as_ref()).map(|time| time.0);
        let refusal = is_among(REFUSALS).then(|| shorten(self.message.as_deref().unwrap_or_default(), 200));
        cluster.verdicts.insert(key(self), Verdict { pod, at: at.unwrap_or_default(), refusal });
    }

    fn remove_from(cluster: &mut Cluster, key: &str) {
        cluster.verdicts.remove(key);
    }

    fn keys_in(cluster: &Cluster) -> Vec<String> {
        cluster.verdicts.keys().cloned().collect()
    }
}

impl Cluster {
    /// By UID, the placeholders of which an autoscaler has last said that it adds no node, with its words.
    pub fn refused_placeholders(&self) -> BTreeMap<&str, &str> {
        let mut verdicts: Vec<_> = self.verdicts.values().collect();
        // Within one second a promise counts as the later.
        verdicts.sort_by_key(|verdict| (verdict.at, verdict.refusal.is_none()));
        let latest: BTreeMap<_, _> =
            verdicts.into_iter().map(|it| (it.pod.as_str(), it.refusal.as_deref())).collect();
        latest.into_iter().filter_map(|(pod, refusal)| Some((pod, refusal?))).collect()
    }
}
