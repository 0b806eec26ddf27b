//! The pods that are bound to this node.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use super::local_pod::{Arrived, LocalPod};

/// Longer than a live read is in flight, or a working kubelet is behind.
const REMEMBER_DELETED: Duration = Duration::from_secs(120);

/// How a pod stands in the API server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Live,
    Terminating,
    Finished,
    /// Deleted, without the kubelet having reported its end.
    Vanished,
}

#[derive(Default)]
pub struct Pods {
    by_uid: HashMap<String, LocalPod>,
    deleted: HashMap<String, Deleted>,
    /// Until then the kubelet may be listing afresh, and so may never hear of a pod that comes and goes.
    unsure_until: Option<Instant>,
}

struct Deleted {
    pod: LocalPod,
    at: Instant,
    /// Whether the kubelet is sure to come across it, in its turn.
    is_queued: bool,
}

impl Deleted {
    fn is_recent(&self, now: Instant) -> bool {
        now.saturating_duration_since(self.at) < REMEMBER_DELETED
    }
}

impl Pods {
    pub fn get(&self, uid: &str) -> Option<&LocalPod> {
        self.by_uid.get(uid)
    }

    pub fn iter(&self) -> impl Iterator<Item = &LocalPod> {
        self.by_uid.values()
    }

    pub fn named(&self, namespace: &str, name: &str) -> Option<&LocalPod> {
        self.iter().filter(|pod| pod.name == name && pod.namespace == namespace).max_by_key(|pod| pod.version)
    }

    pub fn standing(&self, uid: &str) -> Standing {
        match (self.get(uid), self.deleted.get(uid)) {
            (Some(LocalPod { is_finished: true, .. }), _)
            | (None, Some(Deleted { pod: LocalPod { is_finished: true, .. }, .. })) => Standing::Finished,
            (Some(pod), _) if pod.is_terminating => Standing::Terminating,
            (Some(_), _) => Standing::Live,
            (None, _) => Standing::Vanished,
        }
    }

    pub fn arrived(&self, pod: &LocalPod) -> Arrived {
        let bound = self.get(&pod.uid).unwrap_or(pod).arrived.bound;
        let deleted = self.deleted.values().map(|old| &old.pod);
        let namesakes = deleted.filter(|old| old.name == pod.name && old.namespace == pod.namespace);
        Arrived { bound, namesake_deleted: namesakes.map(|old| old.version).filter(|at| *at < bound).max() }
    }

    /// The pods of this name, deleted or not, that the kubelet has yet to admit.
    pub fn queued(&self, namespace: &str, name: &str, now: Instant) -> impl Iterator<Item = &LocalPod> {
        let deleted =
            self.deleted.values().filter(move |old| old.is_queued && old.is_recent(now)).map(|old| &old.pod);
        self.iter()
            .chain(deleted)
            .filter(move |pod| pod.name == name && pod.namespace == namespace && !pod.is_admitted)
    }

    pub fn is_remembered(&self, uid: &str) -> bool {
        self.by_uid.contains_key(uid) || self.deleted.contains_key(uid)
    }

    /// The kubelet lists afresh when it restarts, and up to two minutes after an outage of the API server.
    pub fn kubelet_relists(&mut self, by: Instant) {
        self.deleted.values_mut().for_each(|old| old.is_queued = false);
        self.unsure_until = self.unsure_until.max(Some(by));
    }

    /// Takes in a pod from the watch or from a live read, whichever is ahead.
    pub fn observe(&mut self, pod: LocalPod) {
        if self.deleted.contains_key(&pod.uid) {
            return;
        }
        let known = self.by_uid.entry(pod.uid.clone()).or_insert_with(|| pod.clone());
        let bound = known.arrived.bound.min(pod.arrived.bound);
        if known.version <= pod.version {
            *known = pod;
        }
        known.arrived.bound = bound;
    }

    pub fn remove(&mut self, mut pod: LocalPod, now: Instant) {
        pod.arrived = self.by_uid.remove(&pod.uid).map_or(pod.arrived, |known| known.arrived);
        let (at, is_queued) = (now, self.unsure_until < Some(now));
        self.deleted.retain(|_, old| old.is_recent(now));
        self.deleted.insert(pod.uid.clone(), Deleted { pod, at, is_queued });
    }

    /// Takes in a live list beside the watch. Only a pod that was known `before` the read can be missing from it.
    pub fn catch_up(&mut self, before: Vec<LocalPod>, live: Vec<LocalPod>, now: Instant) {
        for old in before {
            if self.by_uid.contains_key(&old.uid) && live.iter().all(|pod| pod.uid != old.uid) {
                self.remove(old, now);
            }
        }
        live.into_iter().for_each(|pod| self.observe(pod));
    }

    pub fn replace(&mut self, listed: Vec<LocalPod>) {
        self.by_uid.retain(|uid, _| listed.iter().any(|pod| pod.uid == *uid));
        listed.into_iter().for_each(|pod| self.observe(pod));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod(uid: &str, version: u64) -> LocalPod {
        let arrived = Arrived { bound: version, namesake_deleted: None };
        LocalPod {
            uid: uid.into(),
            name: "p".into(),
            namespace: "n".into(),
            version,
            arrived,
            ..Default::default()
        }
    }

    #[test]
    fn a_live_list_ends_the_pods_that_it_lacks_but_not_one_that_came_after_it() {
        let mut pods = Pods::default();
        let before = vec![pod("gone", 1), pod("finished", 2)];
        before.iter().chain([&pod("new", 9)]).for_each(|pod| pods.observe(pod.clone()));
        pods.catch_up(before, vec![LocalPod { is_finished: true, ..pod("finished", 3) }], Instant::now());
        assert_eq!(
            ["gone", "finished", "new"].map(|uid| pods.standing(uid)),
            [Standing::Vanished, Standing::Finished, Standing::Live]
        );
    }

    #[test]
    fn a_deleted_pod_that_the_kubelet_never_asked_about_stops_standing_for_its_name() {
        let (mut pods, now) = (Pods::default(), Instant::now());
        pods.remove(pod("rejected", 1), now);
        pods.observe(pod("namesake", 2));
        let queued = |after| pods.queued("n", "p", now + after).map(|pod| &*pod.uid).collect::<Vec<_>>();
        assert_eq!(queued(Duration::from_secs(5)), ["namesake", "rejected"]);
        assert_eq!(queued(Duration::from_secs(3600)), ["namesake"]);
    }

    #[test]
    fn a_pod_deleted_while_the_kubelet_may_be_listing_is_not_taken_to_reach_it() {
        let (mut pods, now) = (Pods::default(), Instant::now());
        pods.remove(pod("before", 1), now);
        pods.kubelet_relists(now + Duration::from_secs(10));
        pods.remove(pod("during", 2), now + Duration::from_secs(5));
        pods.remove(pod("after", 3), now + Duration::from_secs(15));
        assert!(pods.queued("n", "p", now).map(|pod| &pod.uid).eq(["after"]));
    }

    #[test]
    fn a_late_answer_neither_sets_a_pod_back_nor_revives_it() {
        let mut pods = Pods::default();
        pods.observe(LocalPod { is_admitted: true, ..pod("u", 9) });
        pods.observe(pod("u", 4));
        assert!(pods.get("u").is_some_and(|pod| pod.is_admitted && pod.arrived.bound == 4));
        pods.remove(pod("u", 10), Instant::now());
        pods.observe(pod("u", 9));
        assert_eq!(pods.standing("u"), Standing::Vanished);
    }
}
