//! The agent's side of the ledger: its cards, and every started reservation.

mod endings;
mod mend;
mod news;
mod record;

use std::{sync::Arc, time::Duration};

use anyhow::{Context, bail};
use itertools::Itertools;
use jiff::Timestamp;
use kube::{Api, api::PostParams};
use tokio::time::{Instant, sleep, timeout};
use tracing::warn;
use vramshare_shared::ledger::{AgentState, Arrival, GpuNode, GpuNodeSpec, Reservation, Shortfall};

pub use self::record::Answers;
use self::{
    endings::{Ending, Endings},
    mend::Knowledge,
    record::RecordFile,
};
use crate::{
    node::{Node, PluginState, State},
    pods::{LocalPod, Served},
};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
const ATTEMPTS: usize = 20;
/// How often to look while a pod's processes are ending.
const POLL: Duration = Duration::from_millis(250);
/// The scheduler counts a pod's memory as free a moment before the agent does, and some seconds before if the pod
/// was force-deleted. A pod that is sent here on the strength of that is worth a short wait.
const WAIT_FOR_ROOM: Duration = Duration::from_secs(1);
const WAIT_FOR_ENDING: Duration = Duration::from_secs(12);
/// Within the agent's grace period for termination.
const DRAIN: Duration = Duration::from_secs(8);

pub struct Books {
    node: Arc<Node>,
    api: Api<GpuNode>,
    record: parking_lot::Mutex<RecordFile>,
    /// Held for the whole of a write, so that the agent never races with itself.
    endings: tokio::sync::Mutex<Endings>,
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("{0}")]
    NoRoom(Shortfall),
    #[error("the ledger cannot be written: {0:#}")]
    Ledger(anyhow::Error),
}

impl Books {
    pub fn open(node: Arc<Node>) -> anyhow::Result<Self> {
        let record = RecordFile::open(&node.options.state_dir)?.into();
        Ok(Self { api: Api::all(node.client.clone()), node, record, endings: Default::default() })
    }

    pub fn answers(&self, uid: &str) -> Answers {
        self.record.lock().get().answers.get(uid).cloned().unwrap_or_default()
    }

    pub fn note_answer(&self, uid: &str, note: impl FnOnce(&mut Answers)) {
        self.record.lock().change(|record| note(record.answers.entry(uid.to_owned()).or_default()));
    }

    /// Keeps the ledger true, and writes only when it is not.
    pub async fn keep(self: Arc<Self>) {
        self.node.until(|state| state.is_synced() && state.plugin != PluginState::Starting).await;
        let (mut changes, mut failures) = (self.node.changes(), 0u32);
        loop {
            changes.mark_unchanged();
            match self.write(|_, _| ()).await {
                Ok(((), is_ending)) => {
                    failures = 0;
                    timeout(if is_ending { POLL } else { Duration::MAX }, changes.changed()).await.ok();
                    // Changes that come close together share a write.
                    sleep(Duration::from_millis(20)).await;
                }
                Err(error) => {
                    if failures.is_multiple_of(30) {
                        warn!(error = format!("{error:#}"), "cannot write the ledger; retrying");
                    }
                    failures += 1;
                    sleep(Duration::from_secs(1)).await;
                }
            }
        }
    }

    /// Waits until the ledger has closed the node and no pod is on its way here, for [`DRAIN`] at most.
    pub async fn drain(&self) {
        let is_quiet = |state: &State| {
            let is_closed = |agent| {
                if state.is_stopping { agent == AgentState::Stopped } else { agent != AgentState::Serving }
            };
            let spec = state.ledger.as_ref().map(|ledger| &ledger.spec);
            spec.is_none_or(|spec| {
                is_closed(spec.agent.state) && spec.reservations.iter().all(Reservation::is_started)
            }) && state.pods.iter().all(|pod| pod.calls.is_empty() || pod.is_admitted || pod.is_finished)
        };
        let drained = async {
            self.node.until(is_quiet).await;
            // On a one-card node the scheduler may still send a pod, until the reconciler has closed the node.
            sleep(Duration::from_secs(1)).await;
            self.node.until(is_quiet).await;
        };
        timeout(DRAIN, drained).await.ok();
    }

    /// Starts a pod's reservation, in the ledger and the record, before its containers get any card.
    pub async fn start(
        &self,
        arrival: &Arrival,
        is_admitted: bool,
        deadline: Instant,
    ) -> Result<Reservation, StartError> {
        let began = Instant::now();
        let has_nothing = !is_admitted
            && !self.answers(&arrival.pod.uid).calls.contains_key(&Served::Share)
            && arrival.id.is_some();
        loop {
            let started = self.write(|spec, state| {
                let is_bound = |held: &Reservation| {
                    state.pods.iter().any(|pod| !pod.is_finished && pod.id() == Some(&held.id))
                };
                if has_nothing {
                    spec.drop_if_failed(&arrival.pod.uid);
                }
                let needs_write = spec.reservations.iter().all(|held| held.uid() != Some(&arrival.pod.uid));
                let started = spec.start(arrival, is_bound, Timestamp::now())?;
                if needs_write {
                    start_those_behind(spec, state);
                }
                Ok(started)
            });
            let (error, until) = match started.await {
                Ok((Ok(started), _)) => return Ok(started.reservation),
                Ok((Err(shortfall), is_ending)) => (
                    StartError::NoRoom(shortfall),
                    began + if is_ending { WAIT_FOR_ENDING } else { WAIT_FOR_ROOM },
                ),
                Err(error) => (StartError::Ledger(error), deadline),
            };
            if Instant::now() >= until.min(deadline) {
                return Err(error);
            }
            sleep(POLL).await;
            // A refusal writes nothing, so no conflict would show that the cached ledger is behind.
            self.refresh().await.ok();
        }
    }

    /// Mends the ledger, applies `change`, and writes the result if it differs. Also returns whether some pod has
    /// ended and is not yet gone.
    async fn write<T>(
        &self,
        mut change: impl FnMut(&mut GpuNodeSpec, &State) -> T,
    ) -> anyhow::Result<(T, bool)> {
        let mut tracker = self.endings.lock().await;
        let mut record = self.record.lock().get().clone();
        let written =
            self.node.read(|state| state.ledger.as_ref().map(|ledger| ledger.spec.reservations.clone()));
        let started = record.started.iter().chain(written.iter().flatten()).filter(|held| held.is_started());
        let endings =
            tracker.check(&self.node, &started.unique_by(|held| held.uid()).cloned().collect_vec()).await;
        let is_ending = endings.values().any(|ending| *ending != Ending::Gone);

        for _ in 0..ATTEMPTS {
            record.answers = self.record.lock().get().answers.clone();
            let (before, after, result) = self.node.read(|state| {
                // Without this the agent and the reconciler would create and delete the ledger in turn.
                state
                    .choice
                    .as_ref()
                    .context("the Node object does not exist; restart the kubelet to register it")?;
                let restored = || GpuNodeSpec { cordoned: record.cordoned.clone(), ..Default::default() };
                let before =
                    state.ledger.clone().unwrap_or_else(|| GpuNode::new(self.node.name(), restored()));
                let mut after = before.clone();
                let (options, now) = (&self.node.options, Timestamp::now());
                Knowledge { options, state, record: &record, endings: &endings, now }.mend(&mut after.spec);
                let result = change(&mut after.spec, state);
                anyhow::Ok((before, after, result))
            })?;

            let exists = before.metadata.resource_version.is_some();
            if !exists || after.spec != before.spec {
                let (sealed, params) = (after.clone().sealed(), PostParams::default());
                let request = async {
                    if exists {
                        self.api.replace(self.node.name(), &params, &sealed).await
                    } else {
                        self.api.create(&params, &sealed).await
                    }
                };
                match timeout(REQUEST_TIMEOUT, request).await? {
                    Ok(written) => self.node.update(|state| state.observe_ledger(written)),
                    Err(kube::Error::Api(status))
                        if status.code == 409 || (exists && status.is_not_found()) =>
                    {
                        self.node.counters.conflicts.inc();
                        self.refresh().await?;
                        continue;
                    }
                    Err(error) => return Err(error.into()),
                }
                news::announce(&self.node, &before.spec, &after.spec);
            }
            self.remember(after.spec);
            return Ok((result, is_ending));
        }
        bail!("other writers won {ATTEMPTS} times in a row")
    }

    fn remember(&self, spec: GpuNodeSpec) {
        self.record.lock().change(|record| {
            record.started = spec.reservations.into_iter().filter(Reservation::is_started).collect();
            record.cordoned = spec.cordoned;
            self.node.read(|state| {
                record.answers.retain(|uid, _| state.pods.is_remembered(uid));
            });
        });
    }

    async fn refresh(&self) -> anyhow::Result<()> {
        let live = timeout(REQUEST_TIMEOUT, self.api.get_opt(self.node.name())).await??;
        self.node.update(|state| state.ledger = live);
        Ok(())
    }
}

/// The kubelet asks about one pod at a time. The pods that queue for it share the first one's write.
fn start_those_behind(spec: &mut GpuNodeSpec, state: &State) {
    let queued = state.pods.iter().filter(|pod| !(pod.is_admitted || pod.is_terminating || pod.is_finished));
    for arrival in queued.filter_map(LocalPod::arrival) {
        spec.start_reserved(&arrival);
    }
}
