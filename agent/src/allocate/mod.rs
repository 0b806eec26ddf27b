//! Answering the kubelet's Allocate call for one container.

mod guard;
mod listing;

use std::{sync::Arc, time::Duration};

use anyhow::{Context, anyhow};
use itertools::Itertools;
use jiff::Timestamp;
use kube::Client;
use tokio::time::{Instant, sleep, timeout_at};
use tracing::{info, instrument, warn};
use vramshare_runtime::events::{Events, Subject};
use vramshare_shared::{api::Reservation, plan::Notice, steering::arrival::Gate};

pub use self::guard::{AllocateCalls, AllocateGuard};
use crate::{
    cap::MemoryCap,
    decide::{container, handover, loans, start, variables},
    host::{device_files, record_file::RecordFile},
    ledger_writer::LedgerWriter,
    metrics::Counters,
    options::Options,
    proto::{device_plugin::ContainerAllocateResponse, pod_resources::PodResources},
    state::{LocalPod, Served, SharedState, State},
};

/// Allocate blocks the kubelet's main loop. This is long enough to ride out a restart of the API server.
const DEADLINE: Duration = Duration::from_secs(30);
/// What is kept back of that, however long the memory cap's probe takes.
const AFTER_THE_PROBE: Duration = Duration::from_secs(8);

pub struct Allocator {
    pub options: Arc<Options>,
    pub client: Client,
    pub state: SharedState,
    pub record: Arc<RecordFile>,
    pub ledger: Arc<LedgerWriter>,
    pub cap: Arc<MemoryCap>,
    pub events: Events,
    pub counters: Counters,
}

impl Allocator {
    /// `devices` is how many of the resource the container asks for.
    #[instrument(skip_all, fields(resource = served.resource(), devices))]
    pub async fn allocate(
        &self,
        call: &AllocateGuard<'_>,
        served: Served,
        devices: u64,
    ) -> anyhow::Result<ContainerAllocateResponse> {
        let deadline = Instant::now() + DEADLINE;
        let found = self.identify(served, deadline).await;
        let found = found.inspect_err(|error| warn!(error = format!("{error:#}"), "refused a container"))?;
        // A refusal would turn a pod that has succeeded into one that has failed.
        let Some((listed, pod)) = found else { return call.ensure_alone().map(|()| handover::nothing()) };

        let granted = self.grant(&pod, &listed, served, devices, deadline).await;
        let granted = call.ensure_alone().and(granted);
        self.record.change(|record| {
            record.answers.entry(pod.uid.clone()).or_default().note(served, granted.is_ok(), pod.is_admitted);
        });
        granted.inspect_err(|error| {
            let notice =
                Notice { is_warning: true, reason: "GpuRefused".into(), message: format!("{error:#}") };
            tokio::spawn(
                self.events.publish(Subject::pod(&pod.namespace, &pod.name, &pod.uid, pod.id()), notice),
            );
        })
    }

    async fn grant(
        &self,
        pod: &LocalPod,
        listed: &PodResources,
        served: Served,
        devices: u64,
        deadline: Instant,
    ) -> anyhow::Result<ContainerAllocateResponse> {
        // A kubelet can forget that it rejected a pod whose name is in use again. It then starts the pod after all,
        // and asks for its devices out of turn.
        if pod.is_deleted {
            info!(
                reservation = pod.id(),
                namespace = pod.namespace,
                pod = pod.name,
                "gave a deleted pod no card"
            );
            return Ok(handover::nothing());
        }
        // A pod with a ticket gets its cards with its share. Aliyun's resource is then only counted.
        if served == Served::Aliyun && pod.id().is_some() {
            return Ok(ContainerAllocateResponse::default());
        }
        let (options, node) = (&self.options, &self.options.node_name);
        let arrival = start::vet(pod, options.adopt).map_err(anyhow::Error::msg)?;
        timeout_at(deadline - AFTER_THE_PROBE, self.cap.wait_for_first_proof()).await.ok();
        let held = self.ledger.start(&arrival, pod.is_admitted, deadline).await;
        let held =
            held.map_err(|cause| anyhow!("the pod needs {} of node {node}, but: {cause}", arrival.request))?;
        let answered = self.record.read(|record| record.answers_to(&pod.uid).count(served));
        self.wait_until_let_in(pod, &held, answered == 0, deadline).await;
        // An invitation waits for this, so only a pod that came without one finds its memory lent.
        let is_back = |state: &State| pod.is_admitted || loans::are_back(state, &held);
        timeout_at(deadline, self.state.until(is_back)).await.ok().with_context(|| {
            format!("other pods on node {node} have borrowed the pod's memory, and still hold it; create the pod again")
        })?;

        let cards = self.state.read(|state| start::cards_of(state, &held));
        let cards = cards
            .with_context(|| format!("a card that was reserved for the pod is no longer on node {node}"))?;
        let container = container::find(pod, listed, served, devices, answered)
            .context("the pod has no GPU container")?;
        let share = container::share_of(pod, container).unwrap_or(arrival.request.amount);
        let enforced = self.cap.prepare(pod, &held, &cards, &container.name, share).await?;
        let (unit, for_jax) = (options.aliyun_unit, !container.sets_jax_fraction);
        let variables = variables::of_share(&held, &cards, share, unit, for_jax, &enforced);
        info!(
            reservation = held.id,
            namespace = pod.namespace,
            pod = pod.name,
            container = container.name,
            cards = held.cards.keys().join(","),
            is_capped = enforced.is_capped,
            "gave a container its cards"
        );
        self.counters.granted.inc();
        let missing = device_files::missing(options.dev_dir.as_deref());
        Ok(options.handover.grant(&held.id, &cards, &missing, variables, enforced))
    }

    /// The kubelet checks the pod's affinity and resources next. The node's labels or capacity may have changed just as
    /// the pod was bound. The reconciler invites a bound pod, and raises the capacity once it sees its reservation.
    async fn wait_until_let_in(
        &self,
        pod: &LocalPod,
        held: &Reservation,
        is_first_call: bool,
        deadline: Instant,
    ) {
        let (began, node) = (Instant::now(), &self.options.node_name);
        let gate = |state: &State| start::gate(state, node, pod, held);
        let by = |gate: Gate| deadline.min(began + gate.patience().unsigned_abs());
        if is_first_call {
            timeout_at(by(Gate::Unconfirmed), self.state.until(|state| gate(state) == Gate::Open)).await.ok();
        }
        timeout_at(by(Gate::Shut), self.state.until(|state| gate(state) != Gate::Shut)).await.ok();
        let lag = self.state.read(|state| start::kubelet_lag(state, Timestamp::now()));
        timeout_at(deadline, sleep(lag)).await.ok();
    }
}
