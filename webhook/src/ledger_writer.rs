//! Writing ledgers. Each node has one write in flight at most, and the edits that queue behind it share the next.
//!
//! A write costs the API server more than the create that it is for. So during a burst each write waits a moment
//! for more edits, and the replicas keep to different nodes.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use kube::Client;
use parking_lot::Mutex;
use tokio::{
    sync::oneshot,
    time::{Instant, sleep, timeout},
};
use tracing::warn;
use vramshare_runtime::ledger;
use vramshare_shared::{
    api::GpuNode,
    cluster::{Edit, Outcome, PodFacts},
};

use crate::{cache::Cache, metrics::Metrics};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
const ATTEMPTS: usize = 6;
/// A burst begins when this many edits are open at once, and lasts for this long after they last were.
const BURST_EDITS: usize = 4;
const BURST_LASTS: Duration = Duration::from_secs(1);
const GATHERING: Duration = Duration::from_millis(180);

type Queue = Vec<(Edit, oneshot::Sender<Outcome>)>;

#[derive(Default)]
struct Queues {
    /// A node has an entry for as long as its writer runs.
    by_node: HashMap<String, Queue>,
    /// The edits that are queued or being written.
    open: usize,
    burst_until: Option<Instant>,
}

pub struct LedgerWriter {
    client: Client,
    cache: Arc<Cache>,
    metrics: Arc<Metrics>,
    queues: Mutex<Queues>,
}

impl LedgerWriter {
    pub fn new(client: Client, cache: Arc<Cache>, metrics: Arc<Metrics>) -> Arc<Self> {
        Arc::new(Self { client, cache, metrics, queues: Mutex::default() })
    }

    /// Queues an edit at once. It is carried through, and its tentative hold ended, even if nobody waits for it.
    pub fn submit(self: &Arc<Self>, node: &str, edit: Edit) -> impl Future<Output = Outcome> + use<> {
        let (reply, outcome) = oneshot::channel();
        let mut queues = self.queues.lock();
        queues.open += 1;
        if queues.open >= BURST_EDITS {
            queues.burst_until = Some(Instant::now() + BURST_LASTS);
        }
        match queues.by_node.entry(node.to_owned()) {
            Entry::Occupied(queue) => queue.into_mut().push((edit, reply)),
            Entry::Vacant(idle) => {
                idle.insert(vec![(edit, reply)]);
                tokio::spawn(self.clone().drain(node.to_owned()));
            }
        }
        async { outcome.await.unwrap_or(Outcome::Unknown) }
    }

    pub fn is_in_burst(&self) -> bool {
        self.queues.lock().burst_until > Some(Instant::now())
    }

    /// Reads a ledger live, into the cache.
    pub async fn refresh(&self, node: &str) -> anyhow::Result<()> {
        Ok(timeout(REQUEST_TIMEOUT, self.cache.refresh::<GpuNode>(&self.client, node)).await??)
    }

    async fn drain(self: Arc<Self>, node: String) {
        while let Some(batch) = self.next_batch(&node).await {
            let (edits, replies): (Vec<_>, Vec<_>) = batch.into_iter().unzip();
            let outcomes = self.write(&node, &edits).await.unwrap_or_else(|error| {
                self.metrics.ledger_write("error");
                warn!(node, %error, "cannot write the ledger");
                vec![Outcome::Unknown; edits.len()]
            });
            self.cache.update(|cluster| cluster.let_go(&node, &edits));
            self.queues.lock().open -= edits.len();
            for (reply, outcome) in replies.into_iter().zip(outcomes) {
                reply.send(outcome).ok();
            }
        }
    }

    async fn next_batch(&self, node: &str) -> Option<Queue> {
        if self.is_in_burst() {
            sleep(GATHERING).await;
        }
        let queues = &mut self.queues.lock().by_node;
        let batch = queues.get_mut(node).map(std::mem::take).filter(|batch| !batch.is_empty());
        if batch.is_none() {
            queues.remove(node);
        }
        batch
    }

    async fn write(&self, node: &str, edits: &[Edit]) -> anyhow::Result<Vec<Outcome>> {
        for _ in 0..ATTEMPTS {
            let write = self.cache.update_quietly(|cluster| cluster.prepare(node, edits, Timestamp::now()));
            if let Some(ledger) = write.ledger {
                match timeout(REQUEST_TIMEOUT, ledger::replace(&self.client, ledger)).await? {
                    Ok(written) => self.cache.remember(written.into()),
                    Err(kube::Error::Api(status)) if status.is_conflict() || status.is_not_found() => {
                        self.metrics.ledger_write("conflict");
                        self.refresh(node).await?;
                        if self.should_give_way(node, edits) {
                            break;
                        }
                        continue;
                    }
                    Err(error) => return Err(error.into()),
                }
                self.metrics.ledger_write("written");
            }
            return Ok(write
                .accepted
                .iter()
                .map(|ok| if *ok { Outcome::Written } else { Outcome::Refused })
                .collect());
        }
        Ok(vec![Outcome::Refused; edits.len()])
    }

    /// The loser of a race places its pods elsewhere. If it stayed, the two would go on meeting, or it would join a
    /// sibling of which it had not heard.
    fn should_give_way(&self, node: &str, edits: &[Edit]) -> bool {
        // The reconciler, which places stored pods, would only choose this node again.
        let is_free_to_go = |pod: &PodFacts| pod.is_proposed() && pod.node.is_none();
        let (is_in_burst, now) = (self.is_in_burst(), Timestamp::now());
        edits.iter().all(|edit| matches!(edit, Edit::Reserve { pod, .. } if is_free_to_go(pod)))
            && self.cache.read(|cluster| {
                let joins = |edit: &Edit| matches!(edit, Edit::Reserve { pod, .. } if cluster.has_new_sibling(pod, node, now));
                (is_in_burst && cluster.is_contested(node, now)) || edits.iter().any(joins)
            })
    }
}
