//! The device plugin service, for one resource.

use std::{sync::Arc, time::Duration};

use anyhow::bail;
use futures::{StreamExt, stream::BoxStream};
use itertools::Itertools;
use kube::runtime::events::EventType;
use tokio::time::{Instant, sleep_until, timeout_at};
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status};
use tracing::{info, warn};
use vramshare_shared::names::label;

use super::{
    handover,
    identity::identify,
    overlap::{Call, Calls},
    proto::device_plugin::{
        AllocateRequest, AllocateResponse, DeviceList, Grant, Nothing, device_list::Device,
        device_plugin_server::DevicePlugin,
    },
};
use crate::{
    books::Books,
    events::Subject,
    node::Node,
    pods::{LocalPod, Served},
};

/// Allocate blocks the kubelet's main loop. This is long enough to ride out a restart of the API server.
const DEADLINE: Duration = Duration::from_secs(30);

/// Long enough for the reconciler's leadership to pass to the other replica.
const WELCOME: Duration = Duration::from_secs(15);
/// The kubelet has a watch of its own on the Node.
const KUBELET_LAG: Duration = Duration::from_millis(100);

pub struct Service {
    pub served: Served,
    /// They stand for no card, and are always healthy: a restarting kubelet fails pods whose devices are not.
    pub device_ids: Vec<String>,
    pub node: Arc<Node>,
    pub books: Arc<Books>,
    /// Those for either resource.
    pub calls: Arc<Calls>,
    /// Cancelled when the kubelet first asks for the devices.
    pub listed: CancellationToken,
    /// Cancelled when the kubelet hangs up, or to hang up on it.
    pub ended: CancellationToken,
}

#[tonic::async_trait]
impl DevicePlugin for Service {
    type ListAndWatchStream = BoxStream<'static, Result<DeviceList, Status>>;

    async fn get_device_plugin_options(&self, _: Request<Nothing>) -> Result<Response<Nothing>, Status> {
        Ok(Response::new(Nothing {}))
    }

    async fn list_and_watch(
        &self,
        _: Request<Nothing>,
    ) -> Result<Response<Self::ListAndWatchStream>, Status> {
        let devices =
            self.device_ids.iter().map(|id| Device { id: id.clone(), health: "Healthy".into() }).collect();
        let (ended, hang_up) = (self.ended.clone(), self.ended.clone().drop_guard());
        let stream = futures::stream::iter([Ok(DeviceList { devices })]).chain(futures::stream::pending());
        self.listed.cancel();
        let until_ended = async move {
            let _hang_up = hang_up;
            ended.cancelled().await;
        };
        Ok(Response::new(stream.take_until(until_ended).boxed()))
    }

    async fn allocate(
        &self,
        request: Request<AllocateRequest>,
    ) -> Result<Response<AllocateResponse>, Status> {
        let containers = self.answer_all(request.get_ref()).await.map_err(|error| {
            self.node.counters.refused.inc();
            Status::failed_precondition(format!("vramshare: {error:#}"))
        })?;
        Ok(Response::new(AllocateResponse { containers }))
    }
}

impl Service {
    async fn answer_all(&self, request: &AllocateRequest) -> anyhow::Result<Vec<Grant>> {
        let (call, mut grants) = (self.calls.begin(), Vec::new());
        for _ in &request.containers {
            grants.push(self.answer(&call).await?);
        }
        Ok(grants)
    }

    async fn answer(&self, call: &Call<'_>) -> anyhow::Result<Grant> {
        let deadline = Instant::now() + DEADLINE;
        let pod = identify(&self.node, &self.books, self.served, deadline).await;
        let pod = pod.inspect_err(|error| warn!(error = format!("{error:#}"), "refused a container"))?;
        // A refusal would turn a pod that has succeeded into one that has failed.
        let Some(pod) = pod else { return call.ensure_alone().map(|()| handover::nothing()) };
        let grant = self.grant(&pod, deadline).await;
        let overlap = call.ensure_alone();
        // The kubelet will ask again about a pod that it has admitted, so that one must not go down as refused.
        let grant = if pod.is_admitted { overlap.map(|()| grant)? } else { overlap.and(grant) };
        self.books.note_answer(&pod.uid, |answers| match grant {
            Ok(_) => *answers.calls.entry(self.served).or_default() += 1,
            Err(_) => answers.refused = true,
        });
        grant.inspect_err(|error| {
            self.node.tell(Subject::Pod(&pod), EventType::Warning, "GpuRefused", &error.to_string())
        })
    }

    async fn grant(&self, pod: &LocalPod, deadline: Instant) -> anyhow::Result<Grant> {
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
        if self.served == Served::Aliyun && pod.id().is_some() {
            return Ok(Grant::default());
        }
        let (options, calls) = (&self.node.options, pod.calls(self.served).collect_vec());
        let may_start = pod.id().is_some() || options.adopt;
        let (Some(wants), Some(arrival), true) = (&pod.wants, pod.arrival(), may_start) else {
            bail!(
                "the pod did not pass through the vramshare webhook; run `kubectl label namespace {} {}=true` and \
                 create it again",
                pod.namespace,
                label::ENABLED
            );
        };
        let held = match self.books.start(&arrival, pod.is_admitted, deadline).await {
            Ok(held) => held,
            Err(cause) => bail!("the pod needs {} of node {}, but: {cause}", wants.request, self.node.name()),
        };

        // The kubelet checks the pod's affinity and resources next. The node's labels or capacity may have changed
        // just as the pod was bound, and the reconciler makes room for a bound pod as soon as it sees it.
        let welcomed = self.node.until(|state| state.welcomes(self.node.name(), pod));
        timeout_at(deadline.min(Instant::now() + WELCOME), welcomed).await.ok();
        if let Some(at) = self.node.read(|state| state.steered_at) {
            sleep_until(at + KUBELET_LAG).await;
        }

        let cards = self.node.read(|state| {
            let cards = state.ledger.iter().flat_map(|ledger| &ledger.spec.cards);
            let cards = cards.filter(|card| held.cards.contains_key(&card.uuid));
            let surveyed = state.shared_cards().filter(|card| held.cards.contains_key(&card.uuid));
            // The ledger may have been deleted this very moment.
            cards.chain(surveyed).unique_by(|card| &card.uuid).cloned().collect_vec()
        });
        let answered = self.books.answers(&pod.uid).calls.get(&self.served).copied().unwrap_or(0);
        let (Some(call), true) = (calls.get(answered % calls.len().max(1)), cards.len() == held.cards.len())
        else {
            bail!("a card that was reserved for the pod is no longer on node {}", self.node.name());
        };
        let share = wants.shares.get(&call.container).copied().unwrap_or(wants.request.amount);
        let variables =
            handover::variables(&held, &cards, share, options.aliyun_unit, !call.sets_jax_fraction);
        info!(
            reservation = held.id,
            namespace = pod.namespace,
            pod = pod.name,
            container = call.container,
            cards = held.cards.keys().join(","),
            "gave a container its cards"
        );
        self.node.counters.granted.inc();
        Ok(options.handover.grant(&held.id, &cards, variables))
    }
}
