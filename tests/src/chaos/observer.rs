//! The last known state of every pod of a run, deleted ones included.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use futures::StreamExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::runtime::watcher::{Config, Event, watcher};
use kube::{Api, ResourceExt};

use super::order::ORDER_LABEL;
use crate::PodExt;

#[derive(Default)]
pub struct Observer(RefCell<Pods>);

/// Each by its UID.
#[derive(Default)]
struct Pods {
    live: BTreeMap<String, Pod>,
    gone: BTreeMap<String, Pod>,
    failed: BTreeMap<String, Failed>,
    /// The numbers of the orders that have had a pod evicted.
    evicted: BTreeSet<usize>,
}

#[derive(Clone)]
pub struct Failed {
    pub seen: Timestamp,
    pub pod: Pod,
    /// Whether the kubelet had reported it as started.
    pub had_started: bool,
    /// When it was bound. A kubelet that rejects a pod can erase that from its status.
    pub bound: Option<Timestamp>,
}

pub fn order_of(pod: &Pod) -> Option<usize> {
    pod.labels().get(ORDER_LABEL)?.parse().ok()
}

pub fn evicted_at(pod: &Pod) -> Option<Timestamp> {
    let disrupted = pod.condition("DisruptionTarget").filter(|condition| condition.status == "True")?;
    let is_evicted =
        matches!(disrupted.reason.as_deref()?, "EvictionByEvictionAPI" | "PreemptionByScheduler");
    disrupted.last_transition_time.as_ref().filter(|_| is_evicted).map(|time| time.0)
}

pub fn bound_at(pod: &Pod) -> Option<Timestamp> {
    let scheduled = pod.condition("PodScheduled").filter(|condition| condition.status == "True")?;
    Some(scheduled.last_transition_time.as_ref()?.0)
}

impl Observer {
    pub async fn watch(&self, api: Api<Pod>) -> Infallible {
        let mut events = pin!(watcher(api, Config::default()));
        let mut listed = BTreeSet::new();
        loop {
            let Some(Ok(event)) = events.next().await else {
                // No growing backoff: the longer the gap after an outage, the more last states are missed.
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let pods = &mut *self.0.borrow_mut();
            match event {
                Event::Init => listed.clear(),
                Event::InitApply(pod) => _ = listed.insert(pods.note(pod)),
                Event::InitDone => pods.keep_only(&listed, Timestamp::now()),
                Event::Apply(pod) => _ = pods.note(pod),
                Event::Delete(pod) => {
                    let uid = pods.note(pod);
                    pods.gone.extend(pods.live.remove_entry(&uid));
                }
            }
        }
    }

    /// The names of an order's pods that are in one of `phases` and are not being deleted.
    pub fn names(&self, order: usize, phases: &[&str]) -> Vec<String> {
        let pods = self.0.borrow();
        let of_order = pods.live.values().filter(|pod| order_of(pod) == Some(order));
        let wanted = |pod: &&Pod| phases.contains(&pod.phase()) && pod.metadata.deletion_timestamp.is_none();
        of_order.filter(wanted).map(ResourceExt::name_any).collect()
    }

    pub fn find(&self, is_meant: impl Fn(&Pod) -> bool) -> Option<Pod> {
        self.0.borrow().live.values().find(|pod| is_meant(pod)).cloned()
    }

    pub fn has_evicted(&self, order: usize) -> bool {
        self.0.borrow().evicted.contains(&order)
    }

    /// The UIDs of the pods that have failed or been deleted.
    pub fn ended(&self) -> Vec<String> {
        let pods = self.0.borrow();
        pods.gone.keys().chain(pods.failed.keys()).cloned().collect()
    }

    pub fn count(&self) -> usize {
        let pods = self.0.borrow();
        pods.live.len() + pods.gone.len()
    }

    pub fn all(&self) -> Vec<Pod> {
        let pods = self.0.borrow();
        pods.live.values().chain(pods.gone.values()).cloned().collect()
    }

    /// The pods that failed before anyone asked to delete them.
    pub fn failures(&self) -> Vec<Failed> {
        self.0.borrow().failed.values().cloned().collect()
    }
}

impl Pods {
    /// The others were deleted while the watch was broken, and so by `now` at the latest.
    fn keep_only(&mut self, listed: &BTreeSet<String>, now: Timestamp) {
        for (uid, mut pod) in self.live.extract_if(.., |uid, _| !listed.contains(uid)) {
            pod.metadata.deletion_timestamp.get_or_insert(Time(now));
            self.gone.insert(uid, pod);
        }
    }

    fn note(&mut self, mut pod: Pod) -> String {
        let uid = pod.uid().unwrap_or_default();
        pod.metadata.managed_fields = None;
        if pod.phase() == "Failed" && pod.metadata.deletion_timestamp.is_none() {
            let before = self.live.get(&uid);
            let had_started = before.is_some_and(|before| before.phase() != "Pending");
            let bound = before.and_then(bound_at).or_else(|| bound_at(&pod));
            let failed = || Failed { seen: Timestamp::now(), pod: pod.clone(), had_started, bound };
            self.failed.entry(uid.clone()).or_insert_with(failed);
        }
        self.evicted.extend(evicted_at(&pod).and(order_of(&pod)));
        self.live.insert(uid.clone(), pod);
        uid
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_that_a_list_lacks_counts_as_deleted_from_then_on() {
        let (observer, now) = (Observer::default(), Timestamp::now());
        for uid in ["stays", "went"] {
            observer.0.borrow_mut().note(serde_json::from_value(json!({"metadata": {"uid": uid}})).unwrap());
        }
        observer.0.borrow_mut().keep_only(&["stays".to_owned()].into(), now);
        let deleted: Vec<_> = observer.all().into_iter().map(|pod| pod.metadata.deletion_timestamp).collect();
        assert_eq!((deleted, observer.ended()), (vec![None, Some(Time(now))], vec!["went".to_owned()]));
    }
}
