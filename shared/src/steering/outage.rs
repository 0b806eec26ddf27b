//! After an outage of the API server a kubelet may go by an old copy of its Node, and fail a pod whose invitation is not on
//! that copy. Nothing shows what it has seen, so we go by our own watch of Nodes.

use jiff::Timestamp;

use super::timing::{KUBELET_BACKOFF, SAME_OUTAGE, SHORTEST_OUTAGE};
use crate::cluster::NodeFacts;

/// From Kubernetes 1.35 a kubelet reads its Node again before it fails a pod for its affinity.
const READS_AGAIN: u32 = 35;

#[derive(Clone, Copy, Debug, Default)]
pub struct Outage {
    /// The first and the last of the latest failures.
    failures: Option<(Timestamp, Timestamp)>,
    kubelets_back: Timestamp,
}

impl Outage {
    pub fn note_failure(&mut self, now: Timestamp) {
        let ongoing = self.failures.filter(|(_, last)| now.duration_since(*last) < SAME_OUTAGE);
        let first = ongoing.map_or(now, |(first, _)| first);
        self.failures = Some((first, now));
        if now.duration_since(first) >= SHORTEST_OUTAGE {
            self.kubelets_back = now + KUBELET_BACKOFF;
        }
    }

    pub fn last_failure(&self) -> Option<Timestamp> {
        self.failures.map(|(_, last)| last)
    }

    pub fn may_hide_labels(&self, node: &NodeFacts, now: Timestamp) -> bool {
        node.kubelet_minor < READS_AGAIN && now < self.kubelets_back
    }
}
