//! Checking binds, and letting those to one node through a few at a time.
//!
//! A denial costs the pod the scheduler's backoff, and the API server two writes. Most causes pass within moments, so a
//! bind waits for that first. Two hooks share the wait. The first sees every bind, and so must be short and fail open. It
//! marks a bind that is only waiting for its turn. The second sees just those, and so can be long and fail closed.

use std::{
    collections::{HashMap, VecDeque},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{Api, ResourceExt};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::{
    sync::{OwnedMutexGuard, Semaphore},
    time::{Instant, sleep, sleep_until, timeout},
};
use tracing::{info, instrument};
use vramshare_shared::{
    cluster::Cluster,
    names::label,
    request::Denial,
    steering::{Crowding, deny_binding, timing::BIND_QUEUED},
    text::shorten,
};

use super::{Review, Reviewer, Verdict};

/// The API server waits 2 s for the first hook.
const PATIENCE: Duration = Duration::from_secs(1);
const LIVE_READ: Duration = Duration::from_millis(500);
const UNSEEN_POLL: Duration = Duration::from_millis(15);
/// The first bind in a node's line looks again when the cluster changes, but no more often than this.
const REST: Duration = Duration::from_millis(5);
/// The others look this often.
const POLL: Duration = Duration::from_millis(250);
/// A bind that has not shown by then has failed.
const KEPT: Duration = Duration::from_secs(2);
/// How many binds all replicas together hold in the second hook. Each takes one of the scheduler's seats in the API server's
/// priority and fairness, which are about 100 by default.
const HELD: usize = 48;
/// The API server refuses a Binding with this kind of target, so a marked bind fails where the second hook is missing.
const QUEUED_KIND: &str = "NodeStillTakingOnOtherPods";

pub struct Binds {
    replicas: usize,
    seats: Semaphore,
    /// Those that this replica has just allowed, and that its cache may not show yet: when, on which node, and the pod's UID.
    sent: Mutex<VecDeque<(Instant, String, String)>>,
    /// By node. The first bind in line holds the lock.
    lines: Mutex<HashMap<String, Arc<tokio::sync::Mutex<()>>>>,
}

enum Obstacle {
    Denied(Denial),
    Crowded(Crowding),
}

impl Binds {
    pub fn new(replicas: usize) -> Self {
        let seats = Semaphore::new(HELD.div_ceil(replicas));
        Self { replicas, seats, sent: Mutex::default(), lines: Mutex::default() }
    }

    /// Notes the bind unless something is in its way.
    fn allow(&self, cluster: &Cluster, uid: &str, node: &str) -> Result<(), Obstacle> {
        let (mut recent, now) = (self.sent.lock(), Timestamp::now());
        while recent.pop_front_if(|(at, ..)| at.elapsed() > KEPT).is_some() {}
        let sent: Vec<_> =
            recent.iter().filter(|(_, to, _)| to == node).map(|(.., uid)| uid.as_str()).collect();
        deny_binding(cluster, uid, node, now).map(Obstacle::Denied).map_or(Ok(()), Err)?;
        Crowding::of(cluster, uid, node, &sent, self.replicas, now)
            .map(Obstacle::Crowded)
            .map_or(Ok(()), Err)?;
        recent.push_back((Instant::now(), node.to_owned(), uid.to_owned()));
        Ok(())
    }

    async fn become_first(&self, node: &str) -> OwnedMutexGuard<()> {
        let line = {
            let mut lines = self.lines.lock();
            lines.retain(|_, line| Arc::strong_count(line) > 1);
            lines.entry(node.to_owned()).or_default().clone()
        };
        line.lock_owned().await
    }
}

impl Reviewer {
    /// The first hook.
    #[instrument(name = "review", skip_all, fields(uid = ?shorten(&review.uid, 36)))]
    pub async fn check_binding(&self, review: &Review) -> Verdict {
        match self.wait_for_turn(review, PATIENCE).await {
            Ok(()) => Verdict::warn(Vec::new()),
            Err(Obstacle::Crowded(Crowding::Passing)) => {
                let mut object = review.object.clone();
                object["metadata"]["labels"][label::QUEUED] = "true".into();
                object["target"]["kind"] = QUEUED_KIND.into();
                Verdict::Allow { object: Some(object), warnings: Vec::new() }
            }
            Err(obstacle) => deny(review, obstacle),
        }
    }

    /// The second hook. It takes the marks off again, the label too, since Kubernetes copies a Binding's labels to the pod.
    #[instrument(name = "review", skip_all, fields(uid = ?shorten(&review.uid, 36)))]
    pub async fn queue_binding(&self, review: &Review) -> Verdict {
        let seat = self.binds.seats.try_acquire();
        let in_line = if seat.is_ok() { BIND_QUEUED.unsigned_abs() } else { Duration::ZERO };
        if let Err(obstacle) = self.wait_for_turn(review, in_line).await {
            return deny(review, obstacle);
        }
        let mut object = review.object.clone();
        if let Some(kind) = object.pointer_mut("/target/kind") {
            *kind = "Node".into();
        }
        object
            .pointer_mut("/metadata/labels")
            .and_then(Value::as_object_mut)
            .map(|it| it.remove(label::QUEUED));
        Verdict::Allow { object: Some(object), warnings: Vec::new() }
    }

    /// It waits as long as `in_line` only while the pods before it move on.
    async fn wait_for_turn(&self, review: &Review, in_line: Duration) -> Result<(), Obstacle> {
        let ([uid, node], began) = (subject(review), Instant::now());
        self.catch_up(review, began + PATIENCE).await.map_err(Obstacle::Denied)?;
        let (mut changes, mut first) = (self.cache.changes(), None);
        let mut turn = pin!(self.binds.become_first(node));
        loop {
            changes.mark_unchanged();
            let Err(obstacle) = self.cache.read(|cluster| self.binds.allow(cluster, uid, node)) else {
                return Ok(());
            };
            let is_passing = matches!(obstacle, Obstacle::Crowded(Crowding::Passing));
            let deadline = began + if is_passing { in_line } else { PATIENCE };
            if Instant::now() >= deadline {
                return Err(obstacle);
            }
            tokio::select! {
                place = &mut turn, if first.is_none() => first = Some(place),
                _ = async { sleep(REST).await; changes.changed().await }, if first.is_some() => {}
                () = sleep_until(deadline.min(Instant::now() + POLL)) => {}
            }
        }
    }

    /// The scheduler can be quicker than our watches. A replica that has not seen a pod by the deadline does not know what the
    /// node has been sent or has rejected meanwhile either, so it lets no sharing pod through. If a read fails, the cache has to do.
    async fn catch_up(&self, review: &Review, deadline: Instant) -> Result<(), Denial> {
        let [uid, node] = subject(review);
        // A Binding that is made by hand may name no UID, and no watch will ever show that pod. The agent judges it.
        if uid.is_empty() {
            return Ok(());
        }
        let is_unseen = |cluster: &Cluster| {
            cluster.pods().get(uid).is_none() && cluster.node(node).is_some_and(|node| node.ledger.is_some())
        };
        while self.cache.read(is_unseen) {
            if Instant::now() >= deadline {
                let pods = Api::<Pod>::namespaced(self.client.clone(), &review.namespace);
                let pod = timeout(LIVE_READ, pods.get_metadata(review.name())).await;
                if matches!(pod, Ok(Ok(pod)) if pod.labels().contains_key(label::RESERVATION)) {
                    return Err(Denial(
                        "vramshare has not seen the pod yet; the scheduler will try again".into(),
                    ));
                }
                return Ok(());
            }
            sleep(UNSEEN_POLL).await;
        }
        // After an outage our copy of the Node may be as old as the scheduler's.
        let is_sharing = |cluster: &Cluster| cluster.pods().get(uid).is_some_and(|pod| pod.sharing.is_some());
        if self.cache.nodes_are_stale() && self.cache.read(is_sharing) {
            timeout(LIVE_READ, self.cache.refresh::<Node>(&self.client, node)).await.ok();
        }
        Ok(())
    }
}

/// The pod's UID, and the node.
fn subject(review: &Review) -> [&str; 2] {
    ["/metadata/uid", "/target/name"]
        .map(|path| review.object.pointer(path).and_then(Value::as_str).unwrap_or_default())
}

fn deny(review: &Review, obstacle: Obstacle) -> Verdict {
    let denial = match obstacle {
        Obstacle::Denied(denial) => denial,
        Obstacle::Crowded(_) => Crowding::denial(subject(review)[1]),
    };
    let (namespace, pod) = (shorten(&review.namespace, 63), shorten(review.name(), 253));
    info!(?namespace, ?pod, %denial, "denied a bind");
    Verdict::Deny(denial)
}

#[cfg(test)]
#[path = "binds_tests.rs"]
mod tests;
