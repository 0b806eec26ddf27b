//! Sending a pod on to the next pool, when the one that was asked is out of stock or at its largest size.

use std::collections::{HashMap, HashSet};

use jiff::{SignedDuration, Timestamp};

use crate::{
    Settings,
    cluster::{Cluster, PodFacts},
    pools::{Packing, Shunned, choose_but},
};

/// Both autoscalers give up on a node after this long.
pub(super) const OVERDUE: SignedDuration = SignedDuration::from_mins(15);
/// A pool that has failed a pod is not asked again for this long, which is cluster-autoscaler's first backoff.
const RETRY: SignedDuration = SignedDuration::from_mins(5);

#[derive(Clone, Debug, Default)]
pub(super) struct Fallback {
    /// By the pod's UID.
    pub shunned: HashMap<String, Shunned>,
    /// The UIDs of the placeholders whose pods have gone on. Other pods must not inherit one, and its refusal with it.
    pub spent: HashSet<String>,
    /// By the pod's UID: what the autoscaler says, where no other pool is left.
    pub refusals: HashMap<String, String>,
}

impl Fallback {
    /// Returns whether any pod has gone on to another pool.
    pub fn heed(
        &mut self,
        cluster: &Cluster,
        settings: &Settings,
        packing: &Packing,
        now: Timestamp,
    ) -> bool {
        let present = cluster.pods().placeholders();
        self.shunned.retain(|uid, _| cluster.pods().get(uid).is_some_and(|pod| pod.node.is_none()));
        self.spent.retain(|uid| cluster.pods().get(uid).is_some());
        self.refusals.clear();
        let (refused, spent) = (cluster.refused_placeholders(), self.spent.len());
        for wanted in &packing.placeholders {
            let Some(placeholder) = present.get(&wanted.name).filter(|it| !self.spent.contains(&it.uid))
            else {
                continue;
            };
            let Some(pool) = pool_of(placeholder) else { continue };
            let refusal = refused.get(placeholder.uid.as_str());
            for pod in wanted.pods.iter().filter_map(|uid| cluster.pods().get(uid)) {
                if refusal.is_none() && now.duration_since(placeholder.created.max(pod.created)) <= OVERDUE {
                    continue;
                }
                let mut shunned = self.shunned.get(&pod.uid).cloned().unwrap_or_default();
                shunned.retain(|_, at| now.duration_since(*at) < RETRY);
                shunned.insert(pool.clone(), now);
                if let Some(Ok(_)) = choose_but(cluster, pod, settings, &shunned) {
                    self.shunned.insert(pod.uid.clone(), shunned);
                    self.spent.insert(placeholder.uid.clone());
                } else {
                    self.refusals.extend(refusal.map(|words| (pod.uid.clone(), words.to_string())));
                }
            }
        }
        self.spent.len() > spent
    }
}

pub(super) fn pool_of(placeholder: &PodFacts) -> Option<&String> {
    placeholder.labels.get("app.kubernetes.io/instance")
}
