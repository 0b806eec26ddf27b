//! Finding the pods whose reserved term names a node on which they have no place.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use jiff::Timestamp;

use super::Action;
use crate::{
    cluster::{Cluster, PodFacts},
    names::label,
    steering::timing::WATCH_LAG,
};

/// By id: since when the reservation that a pod was admitted with has been missing.
#[derive(Clone, Debug, Default)]
pub(super) struct Pins(HashMap<String, Timestamp>);

#[derive(Default)]
pub(super) struct CheckedPins {
    /// By node.
    pub lost: BTreeMap<String, Vec<Arc<PodFacts>>>,
    /// Pods and ledgers arrive on separate watches, so the reservations of these ids may yet show.
    pub in_doubt: HashSet<String>,
    pub reads: Vec<Action>,
}

impl Pins {
    pub fn check(&mut self, cluster: &Cluster, now: Timestamp) -> CheckedPins {
        let (mut checked, missing_since) = (CheckedPins::default(), std::mem::take(&mut self.0));
        for pod in cluster.pods().unbound() {
            let Some((id, pin)) = pod.sharing.as_ref().and_then(|it| Some((&it.id, it.terms.pin.as_ref()?)))
            else {
                continue;
            };
            let node = cluster.node(pin);
            if node.and_then(|node| node.spec()?.reservation(id)).is_some() {
                continue;
            }
            let facts = node.and_then(|node| node.facts.as_ref());
            if cluster.holders(id).is_empty()
                && facts.is_none_or(|it| !it.labels.contains_key(&label::revoked(id)))
            {
                let since = missing_since.get(id).copied();
                checked.reads.extend(since.is_none().then(|| Action::RefreshLedger { node: pin.clone() }));
                self.0.insert(id.clone(), since.unwrap_or(now));
                if since.is_none_or(|since| now.duration_since(since) < WATCH_LAG) {
                    checked.in_doubt.insert(id.clone());
                    continue;
                }
            }
            checked.lost.entry(pin.clone()).or_default().push(pod.clone());
        }
        checked
    }
}
