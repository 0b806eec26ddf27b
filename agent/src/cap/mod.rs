//! The memory cap on this node: proving it, giving it to containers, and reporting what it refuses.

mod probe;
mod report;

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use tokio::{
    sync::{Mutex, MutexGuard},
    task::spawn_blocking,
    time::sleep,
};
use vramshare_runtime::{
    Backoff,
    events::{Events, Subject},
};
use vramshare_shared::{
    api::{Amount, Card, Reservation},
    plan::Notice,
};

use crate::{
    decide::{cap, grant::Capped},
    host::{cap_files::CapFiles, processes, record_file::RecordFile},
    options::Options,
    state::{LocalPod, SharedState},
};

const FIRST_RETRY: Duration = Duration::from_secs(5);
const LONGEST_RETRY: Duration = Duration::from_secs(3600);

pub struct MemoryCap {
    options: Arc<Options>,
    state: SharedState,
    record: Arc<RecordFile>,
    events: Events,
    files: CapFiles,
    /// Held by the probe, and while a pod's reservation starts. So the probe takes no pod's room.
    turn: Mutex<()>,
}

impl MemoryCap {
    pub fn new(options: Arc<Options>, state: SharedState, record: Arc<RecordFile>, events: Events) -> Self {
        let host_state_dir = options.host_state_dir.as_ref().unwrap_or(&options.state_dir);
        let files = CapFiles::new(&options.state_dir, host_state_dir, &options.cap_dir);
        state.update(|state| {
            (state.cap.is_on, state.cap.library) = (options.memory_cap, files.digest);
            state.cap.proof = record.read(|record| record.cap_proof.clone());
        });
        Self { options, state, record, events, files, turn: Mutex::new(()) }
    }

    /// Proves the cap whenever that is due. A failure can pass, as while a node boots, so it is tried again.
    pub async fn keep_proved(self: Arc<Self>) {
        let prove = async {
            loop {
                self.state.until(|state| cap::card_to_probe(state).is_some()).await;
                let _turn = self.turn.lock().await;
                let due = self
                    .state
                    .read(|state| Some((cap::card_to_probe(state)?.clone(), cap::driver(state)?.to_owned())));
                if let Some((card, driver)) = due {
                    self.prove(&card, driver).await;
                }
            }
        };
        let allow_retries = async {
            loop {
                let driver = self.state.read(|state| cap::driver(state).map(String::from));
                tokio::select! {
                    () = self.allow_retries() => {}
                    () = self.state.until(|state| cap::driver(state) != driver.as_deref()) => {}
                }
            }
        };
        tokio::join!(prove, allow_retries);
    }

    async fn allow_retries(&self) {
        let mut backoff = Backoff::new(FIRST_RETRY, LONGEST_RETRY);
        loop {
            self.state.until(|state| state.cap.failure.is_some() && !state.cap.may_retry).await;
            sleep(backoff.fail()).await;
            self.state.update(|state| state.cap.may_retry = state.cap.failure.is_some());
        }
    }

    /// Waits for a probe that is due, so that a node's first pod is capped too.
    pub async fn take_turn(&self) -> MutexGuard<'_, ()> {
        self.state.until(|state| cap::card_to_probe(state).is_none()).await;
        self.turn.lock().await
    }

    /// `None` for a container that runs uncapped. It fails only for a pod that requires the cap.
    pub async fn prepare(
        &self,
        pod: &LocalPod,
        held: &Reservation,
        cards: &[Card],
        share: Amount,
    ) -> anyhow::Result<Option<Capped>> {
        if !self.state.read(|state| cap::applies_to(state, pod)) {
            return Ok(None);
        }
        let prepare = async || {
            let (proof, problem) = self.state.read(|state| (cap::proof(state).cloned(), cap::problem(state)));
            let proof =
                proof.context(problem.unwrap_or("the memory cap is not proved on this node".into()))?;
            let limits = cap::limits(held, cards, share, &proof)
                .context("the memory cap cannot read a card's UUID")?;
            let variables = cap::driver_variables(&limits, &proof, processes::has_cgroup_v2());
            let (files, uid) = (self.files.clone(), pod.uid.clone());
            let mounts = spawn_blocking(move || files.prepare_container(&uid, limits)).await?;
            let mounts = mounts
                .context("the memory cap's files cannot be written to the node's folder agent.stateDir")?;
            anyhow::Ok(Capped { mounts, variables })
        };
        match prepare().await {
            Ok(capped) => Ok(Some(capped)),
            Err(error) if cap::requires(pod) => Err(error.context("the pod requires the memory cap")),
            Err(error) => {
                let notice =
                    Notice { is_warning: true, reason: "NotCapped".into(), message: format!("{error:#}") };
                tokio::spawn(
                    self.events.publish(Subject::pod(&pod.namespace, &pod.name, &pod.uid, pod.id()), notice),
                );
                Ok(None)
            }
        }
    }
}
