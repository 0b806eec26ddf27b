//! The agent's side of the ledger: its cards, and every started reservation.

use std::{
    collections::HashMap,
    path::PathBuf,
    sync::{Arc, Once},
    time::Duration,
};

use anyhow::{Context, bail};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client,
    api::{ListParams, PostParams},
};
use tokio::{
    sync::Mutex,
    task::spawn_blocking,
    time::{Instant, sleep, timeout, timeout_at},
};
use tracing::{info, warn};
use vramshare_runtime::{Backoff, events::Events, ledger};
use vramshare_shared::{
    api::{AgentState, Decoded, GpuNode, GpuNodeSpec, Reservation},
    ledger::{Arrival, Ending, Shortfall},
};

use crate::{
    decide::{announce, release::EndedPods, repair::Knowledge, start},
    host::{kubelet, processes::pods_with_processes, record_file::RecordFile},
    metrics::Counters,
    options::Options,
    state::{LocalPod, PluginState, Served, SharedState, State},
};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
const ATTEMPTS: usize = 20;
/// How often to look while a pod's processes are ending.
const POLL: Duration = Duration::from_millis(250);
/// A pod can come with no reservation, if the webhook never saw it or did not check its bind. The scheduler counts a pod's
/// memory as free a moment before the agent does, and some seconds before if the pod was force-deleted.
const WAIT_FOR_ROOM: Duration = Duration::from_secs(1);
const WAIT_FOR_ENDING: Duration = Duration::from_secs(12);
/// The longest that a change waits for others to share its write.
const GATHERING: Duration = Duration::from_millis(500);
/// Within the agent's grace period for termination.
const DRAIN: Duration = Duration::from_secs(8);

static OLD_CRD: Once = Once::new();

pub struct LedgerWriter {
    options: Arc<Options>,
    /// Where the node's processes are listed.
    proc: PathBuf,
    api: Api<Decoded<GpuNode>>,
    state: SharedState,
    record: Arc<RecordFile>,
    events: Events,
    counters: Counters,
    /// Held for the whole of a write, so that the agent never races with itself.
    writing: Mutex<EndedPods>,
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("{0}")]
    NoRoom(Shortfall),
    #[error("the ledger cannot be written: {0:#}")]
    Ledger(anyhow::Error),
}

impl LedgerWriter {
    pub fn new(
        options: Arc<Options>,
        proc: PathBuf,
        client: Client,
        state: SharedState,
        record: Arc<RecordFile>,
        events: Events,
        counters: Counters,
    ) -> Self {
        Self {
            options,
            proc,
            api: Api::all(client),
            state,
            record,
            events,
            counters,
            writing: Mutex::default(),
        }
    }

    /// Keeps the ledger true, and writes only when it is not.
    pub async fn keep(self: Arc<Self>) {
        self.state.until(|state| state.is_synced() && state.plugin != PluginState::Starting).await;
        let (mut changes, mut backoff) = (self.state.changes(), Backoff::new(POLL, Duration::from_secs(6)));
        loop {
            changes.mark_unchanged();
            let began = Instant::now();
            match self.write(|_, _| ()).await {
                Ok(((), is_ending)) => {
                    backoff.succeed();
                    // Changes that come close together share a write, and more of them do while the API server is slow.
                    let pause = (began.elapsed() * 4).clamp(Duration::from_millis(20), GATHERING);
                    timeout(if is_ending { POLL } else { Duration::MAX }, changes.changed()).await.ok();
                    sleep(pause).await;
                }
                Err(error) => {
                    if backoff.is_worth_logging() {
                        warn!(error = format!("{error:#}"), "cannot write the ledger; retrying");
                    }
                    sleep(backoff.fail()).await;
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
            state.spec().is_none_or(|spec| {
                is_closed(spec.agent.state) && spec.reservations.iter().all(Reservation::is_started)
            }) && state.pods.iter().all(|pod| pod.containers.is_empty() || pod.is_admitted || pod.is_finished)
        };
        let drained = async {
            self.state.until(is_quiet).await;
            // A bind that was allowed just before may be under way.
            sleep(Duration::from_secs(1)).await;
            self.state.until(is_quiet).await;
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
        let is_gathered = |state: &State| !start::expects_company(state, arrival, Timestamp::now());
        timeout(GATHERING, self.state.until(is_gathered)).await.ok();
        let (mut began, mut backoff) = (Instant::now(), Backoff::new(POLL, Duration::from_secs(3)));
        let answered = self.record.read(|record| record.answers_to(&arrival.pod.uid).count(Served::Share));
        let has_nothing = !is_admitted && answered == 0 && arrival.id.is_some();
        let mut failure = StartError::Ledger(anyhow::anyhow!("the API server did not answer in time"));
        let tries = async {
            let mut has_listed = false;
            loop {
                let pause = match self
                    .write(|spec, state| start::start(spec, state, arrival, has_nothing, Timestamp::now()))
                    .await
                {
                    Ok((Ok(held), _)) => return Some(held),
                    // After an outage the watch can be behind the scheduler, which has seen a pod end.
                    Ok((Err(shortfall), false)) if !has_listed => {
                        failure = StartError::NoRoom(shortfall);
                        has_listed = self.refresh_pods().await.is_ok();
                        began = Instant::now();
                        if has_listed { Duration::ZERO } else { backoff.fail() }
                    }
                    Ok((Err(shortfall), is_ending)) => {
                        failure = StartError::NoRoom(shortfall);
                        let patience = if is_ending { WAIT_FOR_ENDING } else { WAIT_FOR_ROOM };
                        (began.elapsed() < patience).then_some(POLL)?
                    }
                    Err(error) => {
                        failure = StartError::Ledger(error);
                        backoff.fail()
                    }
                };
                sleep(pause).await;
                // A refusal writes nothing, so no conflict would show that the cached ledger is behind.
                self.refresh().await.ok();
            }
        };
        // A write that is cut off here may still land. The kubelet fails the pod, and that releases it.
        timeout_at(deadline, tries).await.ok().flatten().ok_or(failure)
    }

    /// Repairs the ledger, applies `change`, and writes the result if it differs. Also returns whether some pod has
    /// ended and is not yet gone.
    async fn write<T>(
        &self,
        mut change: impl FnMut(&mut GpuNodeSpec, &State) -> T,
    ) -> anyhow::Result<(T, bool)> {
        let ended = &mut *self.writing.lock().await;
        let endings = self.look_at(ended).await;
        let is_ending = endings.values().any(|ending| *ending != Ending::Gone);
        for _ in 0..ATTEMPTS {
            let (before, mut after, is_damaged) = self.repaired(&endings)?;
            let result = self.state.read(|state| change(&mut after.spec, state));
            if before.metadata.resource_version.is_none() || is_damaged || after.spec != before.spec {
                let Some(written) = self.send(after.clone()).await? else {
                    self.counters.conflicts.inc();
                    self.refresh().await?;
                    continue;
                };
                // What was sent is kept as written, so an old CRD costs one such write for each true one.
                if written.object.metadata.resource_version == before.metadata.resource_version {
                    OLD_CRD.call_once(|| warn!("the GpuNode CRD is older than this agent, and drops some fields; apply the chart's CRD"));
                }
                self.state.update(|state| state.observe_ledger(written));
                self.announce(&before.spec, &after.spec);
            }
            self.remember(after.spec);
            return Ok((result, is_ending));
        }
        bail!("other writers won {ATTEMPTS} times in a row")
    }

    /// How far along the pods are that have ended and still hold memory.
    async fn look_at(&self, ended: &mut EndedPods) -> HashMap<String, Ending> {
        let recorded = self.record.read(|record| record.started.clone());
        let known = self.state.read(|state| {
            let written = state.spec().into_iter().flat_map(|spec| &spec.reservations);
            ended.update(&state.pods, recorded.iter().chain(written), Instant::now().into_std());
            ended.uids().next()?;
            Some(state.pods.iter().map(|pod| &pod.uid).chain(ended.uids()).cloned().collect())
        });
        let Some(known) = known else { return HashMap::new() };
        // The list comes first: a pod that has left it can get no new process.
        let listed = match ended.any_has_vanished() {
            true => kubelet::pods_it_may_start(&self.options.pod_resources_socket).await,
            false => None,
        };
        let proc = self.proc.clone();
        let running = spawn_blocking(move || pods_with_processes(&proc, &known)).await;
        let running = running.unwrap_or_else(|error| Err(error.into()));
        let problem = running.as_ref().err().map(|error| {
            format!(
                "the agent cannot read the node's processes ({}), so ended pods keep their memory; let it read /proc, \
                 as agent.privileged=true does",
                error.kind()
            )
        });
        self.state.set(|state| &mut state.process_problem, problem);
        ended.endings(listed.as_deref(), running.ok().as_ref(), Instant::now().into_std())
    }

    /// The ledger as it is and as it should be, and whether the stored one is damaged.
    fn repaired(&self, endings: &HashMap<String, Ending>) -> anyhow::Result<(GpuNode, GpuNode, bool)> {
        let (options, record) = (&self.options, &self.record.read(Clone::clone));
        self.state.read(|state| {
            // Without this the agent and the reconciler would create and delete the ledger in turn.
            state
                .choice
                .as_ref()
                .context("the Node object does not exist; restart the kubelet to register it")?;
            let restored = || GpuNodeSpec {
                cordoned: record.cordoned.clone(),
                cordon_reasons: record.cordon_reasons.clone(),
                ..Default::default()
            };
            let before = state.ledger.clone().unwrap_or_else(|| GpuNode::new(&options.node_name, restored()));
            let mut after = before.clone();
            let (headroom, aliyun_unit) = (options.headroom, options.aliyun_unit);
            let grace = SignedDuration::from_secs(options.grace_seconds.into());
            Knowledge { headroom, grace, aliyun_unit, state, record, endings, now: Timestamp::now() }
                .repair(&mut after.spec);
            Ok((before, after, state.ledger_is_damaged))
        })
    }

    /// `None` if another writer was first.
    async fn send(&self, ledger: GpuNode) -> anyhow::Result<Option<Decoded<GpuNode>>> {
        let exists = ledger.metadata.resource_version.is_some();
        let request = async {
            match exists {
                true => {
                    ledger::replace(&self.api.clone().into_client(), ledger.sealed()).await.map(Into::into)
                }
                false => self.api.create(&PostParams::default(), &ledger.sealed().into()).await,
            }
        };
        match timeout(REQUEST_TIMEOUT, request).await? {
            Err(kube::Error::Api(status)) if status.code == 409 || (exists && status.is_not_found()) => {
                Ok(None)
            }
            written => Ok(Some(written?)),
        }
    }

    /// It does not wait for the API server: the kubelet may be waiting for the caller.
    fn announce(&self, before: &GpuNodeSpec, after: &GpuNodeSpec) {
        let (node, now) = (&self.options.node_name, Timestamp::now());
        for (subject, notice) in self.state.read(|state| announce::events(node, before, after, state, now)) {
            tokio::spawn(self.events.publish(subject, notice));
        }
        if before.agent.state != after.agent.state {
            info!(state = ?after.agent.state, cards = after.cards.len(), "the agent's state changed");
        }
        for held in before.reservations.iter().filter(|held| after.reservation(&held.id).is_none()) {
            let step = if held.is_started() { "released" } else { "displaced" };
            info!(reservation = held.id, namespace = held.namespace, "{step} a reservation");
        }
    }

    fn remember(&self, spec: GpuNodeSpec) {
        self.record.change(|record| {
            record.started = spec.reservations.into_iter().filter(Reservation::is_started).collect();
            (record.cordoned, record.cordon_reasons) = (spec.cordoned, spec.cordon_reasons);
            self.state.read(|state| record.answers.retain(|uid, _| state.pods.is_remembered(uid)));
        });
    }

    async fn refresh_pods(&self) -> anyhow::Result<()> {
        let before: Vec<_> = self.state.read(|state| state.pods.iter().cloned().collect());
        let pods = Api::<Decoded<Pod>>::all(self.api.clone().into_client());
        let live =
            timeout(REQUEST_TIMEOUT, pods.list(&ListParams::default().fields(&self.options.own_pods())))
                .await??;
        let live = live.iter().map(|pod| LocalPod::read(&pod.object, &self.options)).collect();
        self.state.update(|state| state.pods.catch_up(before, live, Instant::now().into_std()));
        Ok(())
    }

    async fn refresh(&self) -> anyhow::Result<()> {
        let before = self.state.read(State::ledger_version);
        let live = timeout(REQUEST_TIMEOUT, self.api.get_opt(&self.options.node_name)).await??;
        self.state.update(|state| match live {
            // Unless the watch has brought something meanwhile, a read is believed even where it goes back in time.
            _ if state.ledger_version() == before => state.set_ledger(live),
            Some(live) => state.observe_ledger(live),
            None => {}
        });
        Ok(())
    }
}

#[cfg(test)]
#[path = "ledger_writer_tests.rs"]
mod tests;
