//! Writing ledgers. Each node has one write in flight at most, and the edits that queue behind it share the next.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use kube::{Api, Client, api::PostParams};
use parking_lot::Mutex;
use tokio::{sync::oneshot, time::timeout};
use tracing::warn;
use vramshare_shared::{cluster::Edit, ledger::GpuNode};

use crate::{cache::Cache, metrics::Metrics};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
const ATTEMPTS: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Written,
    /// Another writer took the room, or kept winning the race.
    Refused,
    /// The API server did not say. The reconciler mends the books either way.
    Unknown,
}

type Queue = Vec<(Edit, oneshot::Sender<Outcome>)>;

pub struct Books {
    api: Api<GpuNode>,
    cache: Arc<Cache>,
    metrics: Arc<Metrics>,
    /// A node has an entry for as long as its writer runs.
    queues: Mutex<HashMap<String, Queue>>,
}

impl Books {
    pub fn new(client: Client, cache: Arc<Cache>, metrics: Arc<Metrics>) -> Arc<Self> {
        Arc::new(Self { api: Api::all(client), cache, metrics, queues: Mutex::default() })
    }

    /// Queues an edit at once. It is carried through, and its tentative hold ended, even if nobody waits for it.
    pub fn submit(self: &Arc<Self>, node: &str, edit: Edit) -> impl Future<Output = Outcome> + use<> {
        let (reply, outcome) = oneshot::channel();
        match self.queues.lock().entry(node.to_owned()) {
            Entry::Occupied(queue) => queue.into_mut().push((edit, reply)),
            Entry::Vacant(idle) => {
                idle.insert(vec![(edit, reply)]);
                tokio::spawn(self.clone().drain(node.to_owned()));
            }
        }
        async { outcome.await.unwrap_or(Outcome::Unknown) }
    }

    /// Reads a ledger live, into the cache.
    pub async fn refresh(&self, node: &str) -> anyhow::Result<()> {
        match timeout(REQUEST_TIMEOUT, self.api.get_opt(node)).await?? {
            Some(ledger) => self.cache.update(|cluster| cluster.apply_ledger(ledger)),
            None => self.cache.update(|cluster| cluster.remove_ledger(node)),
        }
        Ok(())
    }

    async fn drain(self: Arc<Self>, node: String) {
        while let Some(batch) = self.next_batch(&node) {
            let (edits, replies): (Vec<_>, Vec<_>) = batch.into_iter().unzip();
            let outcomes = self.write(&node, &edits).await.unwrap_or_else(|error| {
                self.metrics.ledger_write("error");
                warn!(node, %error, "cannot write the ledger");
                vec![Outcome::Unknown; edits.len()]
            });
            self.cache.update(|cluster| cluster.let_go(&node, &edits));
            for (reply, outcome) in replies.into_iter().zip(outcomes) {
                reply.send(outcome).ok();
            }
        }
    }

    fn next_batch(&self, node: &str) -> Option<Queue> {
        let mut queues = self.queues.lock();
        let batch = queues.get_mut(node).map(std::mem::take).filter(|batch| !batch.is_empty());
        if batch.is_none() {
            queues.remove(node);
        }
        batch
    }

    async fn write(&self, node: &str, edits: &[Edit]) -> anyhow::Result<Vec<Outcome>> {
        for _ in 0..ATTEMPTS {
            let write = self.cache.update_quietly(|cluster| cluster.prepare(node, edits, Timestamp::now()));
            if let Some(ledger) = &write.ledger {
                match timeout(REQUEST_TIMEOUT, self.api.replace(node, &PostParams::default(), ledger)).await?
                {
                    Ok(written) => self.cache.remember(written),
                    Err(kube::Error::Api(status)) if status.is_conflict() || status.is_not_found() => {
                        self.metrics.ledger_write("conflict");
                        self.refresh(node).await?;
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
}
