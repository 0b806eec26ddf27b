//! The library that holds containers to their shares: proving its memory cap, giving it to containers, and keeping their
//! files.

pub mod lender;
mod probe;
mod sleeper;
mod upkeep;

use std::sync::Arc;

use anyhow::{Context, anyhow};
use tokio::{sync::Mutex, task::spawn_blocking};
use vramshare_cap::Uuid;
use vramshare_runtime::events::{Events, Subject};
use vramshare_shared::{
    api::{Amount, Card, Reservation},
    plan::Notice,
};
use vramshare_turns::Terms;

use crate::{
    decide::{cap, compute, handover::Enforced, proof, suspension},
    host::{
        cap_files::{CapFiles, Contents},
        processes,
        record_file::RecordFile,
    },
    options::Options,
    state::{LocalPod, SharedState, State},
};

const UNPROVED: &str = "the memory cap is not proved on this node, as no card has had room for the probe";
const ODD_UUID: &str = "a card's UUID has an unknown form";

pub struct MemoryCap {
    options: Arc<Options>,
    state: SharedState,
    record: Arc<RecordFile>,
    events: Events,
    files: CapFiles,
    /// Held while the pods' files are written or looked over, so that half-written ones are not taken for damaged.
    writing: Mutex<()>,
}

impl MemoryCap {
    pub fn new(options: Arc<Options>, state: SharedState, record: Arc<RecordFile>, events: Events) -> Self {
        let host_state_dir = options.host_state_dir.as_ref().unwrap_or(&options.state_dir);
        let files = CapFiles::new(&options.state_dir, host_state_dir, &options.cap_dir);
        state.update(|state| {
            (state.cap.is_on, state.cap.library) = (options.memory_cap, files.digest);
            state.compute.is_on = options.compute_shares;
            state.compute.is_noexec = options.compute_shares && !files.can_execute();
            state.cap.proof = record.read(|record| record.cap_proof.clone());
            state.cap.pods = files.refusals(&files.pods());
        });
        Self { options, state, record, events, files, writing: Mutex::new(()) }
    }

    pub fn files(&self) -> CapFiles {
        self.files.clone()
    }

    /// It fails only for a pod that requires the cap. Any other runs with what can be had, and an event.
    pub async fn prepare(
        &self,
        pod: &LocalPod,
        held: &Reservation,
        cards: &[Card],
        container: &str,
        share: Amount,
    ) -> anyhow::Result<Enforced> {
        if self.state.read(|state| cap::is_on_a_slice(state, held)) {
            return Ok(Enforced::default());
        }
        let uncapped = |error: anyhow::Error| match cap::requires(pod) {
            true => Err(error.context("the pod requires the memory cap")),
            false => {
                self.warn(pod, "NotCapped", &error);
                Ok(())
            }
        };
        let limits = self.state.read(|state| {
            cap::applies_to(state, pod).then(|| {
                let unproved = || cap::problem(state).unwrap_or(UNPROVED.into());
                let (proof, spec) = proof::standing(state).zip(state.spec()).with_context(unproved)?;
                let limits = cap::limits(spec, held, cards, share, proof.costs).context(ODD_UUID)?;
                let variables = (self.options.driver_limit)
                    .then(|| cap::driver_variables(&limits, proof, processes::has_cgroup_v2()));
                anyhow::Ok((variables.unwrap_or_default(), limits))
            })
        });
        let (variables, limits) = limits.transpose().or_else(|error| uncapped(error).map(|()| None))?.unzip();
        let turns = self.state.read(|state| Self::turns(state, pod, held));
        let has_asked = pod.wants.as_ref().is_some_and(|wants| !wants.request.compute.is_none());
        let unshared =
            |error: &anyhow::Error| _ = has_asked.then(|| self.warn(pod, "ComputeNotShared", error));
        let turns = turns.and_then(|turns| turns.inspect_err(unshared).ok());

        let (is_capped, takes_turns) = (limits.is_some(), turns.is_some());
        if !is_capped && !takes_turns {
            return Ok(Enforced::default());
        }
        let (files, uid) = (self.files.clone(), pod.uid.clone());
        // The driver's own limit cannot change.
        let can_stretch = variables.as_ref().is_some_and(Vec::is_empty);
        let grant = can_stretch.then(|| cap::grant(held, cards));
        let may_sleep = self.state.read(|state| suspension::is_prepared(state, held));
        let contents = Contents { name: container.into(), limits, grant, may_sleep, turns };
        let _turn = self.writing.lock().await;
        let mounts = spawn_blocking(move || files.prepare_container(&uid, contents)).await?;
        if is_capped && mounts.is_ok() {
            self.state.update(|state| _ = state.cap.pods.entry(pod.uid.clone()).or_default());
        }
        match mounts.context("the library's files cannot be written to the node's folder agent.stateDir") {
            Ok(mounts) => {
                Ok(Enforced { is_capped, can_stretch, mounts, variables: variables.unwrap_or_default() })
            }
            Err(error) => {
                takes_turns.then(|| unshared(&error));
                is_capped.then(|| uncapped(error)).transpose().map(|_| Enforced::default())
            }
        }
    }

    /// `None` for a pod that takes no turns.
    fn turns(
        state: &State,
        pod: &LocalPod,
        held: &Reservation,
    ) -> Option<anyhow::Result<(Terms, Vec<Uuid>)>> {
        compute::terms(state, pod, held).map(|terms| {
            compute::obstacle(state).map_or(Ok(()), |cause| Err(anyhow!("{cause}")))?;
            let cards: Option<_> = held.cards.keys().map(|uuid| Uuid::parse(uuid)).collect();
            Ok((terms, cards.context(ODD_UUID)?))
        })
    }

    fn warn(&self, pod: &LocalPod, reason: &str, error: &anyhow::Error) {
        let notice = Notice { is_warning: true, reason: reason.into(), message: format!("{error:#}") };
        tokio::spawn(
            self.events.publish(Subject::pod(&pod.namespace, &pod.name, &pod.uid, pod.id()), notice),
        );
    }
}
