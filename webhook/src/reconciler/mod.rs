//! The reconciler's loop: plan a pass when something changes, and carry out its actions side by side.
//!
//! What to do is decided in `vramshare_shared::plan`. A pass does not wait for the last one's actions, so it often
//! plans them again; those are skipped here. An action that fails is simply planned again.

mod election;
mod perform;

use std::{collections::HashMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use kube::Client;
use tokio::{
    sync::Semaphore,
    task::{Id, JoinSet},
    time::{Instant, sleep, timeout},
};
use tracing::{info, warn};
use vramshare_shared::{
    Settings,
    cluster::Edit,
    plan::{Action, Planner},
};

pub use self::election::Election;
use self::perform::Performer;
use crate::{books::Books, cache::Cache, metrics::Metrics};

/// Some steps wait on time alone.
const TICK: Duration = Duration::from_millis(500);
/// Changes that come close together share a pass.
const MIN_PAUSE: Duration = Duration::from_millis(10);
/// A pass holds the index, which admission needs, so the pause after it is this many times as long.
const PAUSE_PER_PASS: u32 = 20;
const ACTION_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_DELAY: Duration = Duration::from_secs(1);

pub struct Reconciler {
    cache: Arc<Cache>,
    books: Arc<Books>,
    settings: Settings,
    metrics: Arc<Metrics>,
    performer: Arc<Performer>,
    /// Writes that only inform get a narrow lane of their own, so that they never hold up an invitation.
    steering_lane: Arc<Semaphore>,
    informing_lane: Arc<Semaphore>,
}

/// Sets the gauge back however leadership ends.
struct Leading<'a>(&'a Metrics);

impl Drop for Leading<'_> {
    fn drop(&mut self) {
        self.0.leader.set(0);
    }
}

impl Reconciler {
    pub fn new(
        client: Client,
        cache: Arc<Cache>,
        books: Arc<Books>,
        settings: Settings,
        metrics: Arc<Metrics>,
        identity: &str,
    ) -> Self {
        let performer =
            Arc::new(Performer::new(client, cache.clone(), books.clone(), metrics.clone(), identity));
        let [steering_lane, informing_lane] = [16, 4].map(|width| Arc::new(Semaphore::new(width)));
        Self { cache, books, settings, metrics, performer, steering_lane, informing_lane }
    }

    pub async fn run(&self) {
        self.metrics.leader.set(1);
        let _leading = Leading(&self.metrics);
        let mut planner = Planner::default();
        let (mut tasks, mut in_flight) = (JoinSet::new(), HashMap::<String, Id>::new());
        loop {
            let mut finished = std::collections::HashSet::new();
            while let Some(ended) = tasks.try_join_next_with_id() {
                finished.insert(ended.map_or_else(|error| error.id(), |(id, ())| id));
            }
            in_flight.retain(|_, task| !finished.contains(task));

            let began = Instant::now();
            let actions =
                self.cache.update_quietly(|cluster| planner.pass(cluster, &self.settings, Timestamp::now()));
            let pause = MIN_PAUSE.max(began.elapsed() * PAUSE_PER_PASS).min(TICK);
            for action in actions {
                if let Action::Edit { node, edit: edit @ Edit::Reserve { pod, .. } } = &action {
                    info!(
                        reservation = edit.id(),
                        namespace = pod.namespace,
                        pod = pod.name,
                        node,
                        "placing a waiting pod"
                    );
                    // Its tentative hold keeps it from being planned twice, and must not be left behind.
                    drop(self.books.submit(node, edit.clone()));
                    continue;
                }
                let key = subject(&action);
                in_flight.entry(key.clone()).or_insert_with(|| tasks.spawn(self.attempt(key, action)).id());
            }
            sleep(pause).await;
            timeout(TICK - pause, self.cache.changed()).await.ok();
        }
    }

    fn attempt(&self, subject: String, action: Action) -> impl Future<Output = ()> + use<> {
        let informs = match &action {
            // An invitation waits for this one.
            Action::PatchPod(patch) if patch.pod.node.is_none() => {
                patch.mirror.as_ref().is_none_or(|mirror| mirror.is_empty())
            }
            Action::PatchPod(_) | Action::Moving { .. } | Action::Evict { .. } => true,
            _ => false,
        };
        let lane = if informs { self.informing_lane.clone() } else { self.steering_lane.clone() };
        let performer = self.performer.clone();
        async move {
            let result = {
                let _turn = lane.acquire().await;
                timeout(ACTION_TIMEOUT, performer.perform(action))
                    .await
                    .unwrap_or_else(|late| Err(late.into()))
            };
            if let Err(error) = result {
                warn!(subject, %error, "an action failed and will be planned again");
                sleep(RETRY_DELAY).await;
            }
        }
    }
}

/// What an action works on. Only one action runs for each subject at a time.
fn subject(action: &Action) -> String {
    match action {
        Action::Edit { node, edit } => format!("reservation {node}/{}", edit.id()),
        Action::Verify(check) => format!("reservation {}/{}", check.node, check.id),
        Action::RefreshLedger { node } | Action::DeleteLedger { node } => format!("ledger {node}"),
        Action::PatchNode { node, .. } => format!("node {node}"),
        Action::PatchPod(patch) => format!("pod {}/{}", patch.pod.namespace, patch.pod.name),
        Action::Moving { pod, .. } => format!("move of {}/{}", pod.namespace, pod.name),
        Action::Evict { pod, .. } => format!("eviction of {}/{}", pod.namespace, pod.name),
    }
}
