//! The little that the agent keeps of a pod.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Pod, PodSpec, PodStatus};
use kube::ResourceExt;
use vramshare_shared::{
    Mib, Unit,
    api::{Amount, PodRef, Request, affinity::Terms, ticket::Ticket},
    cluster::version,
    containers::{all_containers, asks_for_devices, charged, is_sidecar, resource_of},
    ledger::Arrival,
    names::{aliyun, annotation, resource},
    quantity,
    request::{self, Spellings},
};

use crate::options::Options;

/// The resources for which the kubelet calls the agent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Served {
    Share,
    Aliyun,
}

impl Served {
    /// In the record, and in its socket's name.
    pub fn name(self) -> &'static str {
        match self {
            Self::Share => "share",
            Self::Aliyun => "aliyun",
        }
    }

    pub fn resource(self) -> &'static str {
        match self {
            Self::Share => resource::SHARE,
            Self::Aliyun => resource::ALIYUN_MEM,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct LocalPod {
    pub uid: String,
    pub namespace: String,
    pub name: String,
    pub node: String,
    pub version: u64,
    pub priority: i32,
    pub arrived: Arrived,
    /// Whether the kubelet has reported taking it on.
    pub is_admitted: bool,
    pub is_terminating: bool,
    pub is_finished: bool,
    pub is_deleted: bool,
    /// The containers that ask for a served resource, in the order of the kubelet's calls.
    pub containers: Vec<GpuContainer>,
    pub wants: Option<Wants>,
    /// Whether it is a DaemonSet's.
    pub is_daemon: bool,
    /// Whether another device plugin may have given it a card.
    pub asks_for_devices: bool,
    /// Whether something may have done so of which the kubelet keeps no record.
    pub may_have_another_sharer: bool,
    /// The values of the labels by which the bill is divided.
    pub bill_labels: Vec<String>,
}

/// Where a pod stands in the stream of events that the kubelet works through, by resource version.
#[derive(Clone, Copy, Debug, Default)]
pub struct Arrived {
    /// When it was bound to this node.
    pub bound: u64,
    /// When an earlier pod of the same name was deleted from this node, if one lately was.
    pub namesake_deleted: Option<u64>,
}

#[derive(Clone, Debug)]
pub struct GpuContainer {
    pub served: Served,
    pub name: String,
    /// How many of the resource it asks for.
    pub devices: u64,
    /// Sidecars too.
    pub is_init: bool,
    pub state: ContainerState,
    /// JAX refuses to start if its memory fraction is set under both of its names.
    pub sets_jax_fraction: bool,
}

/// As the kubelet last reported it, from the likeliest to be started next to the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ContainerState {
    ToStart,
    /// It has ended, and is not to run again.
    Done,
    Running,
}

#[derive(Clone, Debug)]
pub struct Wants {
    /// `None` for a pod that the webhook never saw.
    pub id: Option<String>,
    /// See [`Ticket::of`].
    pub has_unreadable_ticket: bool,
    pub request: Request,
    pub shares: BTreeMap<String, Amount>,
    pub terms: Terms,
    /// Its `vramshare.io/gpu-mem`.
    pub charged: Mib,
    /// What its annotations say: our node and UUIDs, and Aliyun's minor number.
    pub noted_node: Option<String>,
    pub noted_uuids: Vec<String>,
    pub noted_minor: Option<u32>,
}

impl LocalPod {
    /// As [`Self::of`], with its labels for the bill.
    pub fn read(pod: &Pod, options: &Options) -> Self {
        let value = |key| pod.labels().get(key).cloned().unwrap_or_default();
        Self {
            bill_labels: options.bill.bill_labels.iter().map(value).collect(),
            ..Self::of(pod, options.aliyun_unit)
        }
    }

    pub fn of(pod: &Pod, unit: Unit) -> Self {
        let status = pod.status.as_ref();
        let containers = pod.spec.as_ref().map(|spec| gpu_containers(spec, status)).unwrap_or_default();
        Self {
            bill_labels: Vec::new(),
            uid: pod.uid().unwrap_or_default(),
            namespace: pod.namespace().unwrap_or_default(),
            name: pod.name_any(),
            node: pod.spec.as_ref().and_then(|spec| spec.node_name.clone()).unwrap_or_default(),
            version: version(&pod.metadata),
            priority: pod.spec.as_ref().and_then(|spec| spec.priority).unwrap_or(0),
            arrived: Arrived { bound: version(&pod.metadata), namesake_deleted: None },
            is_admitted: status.is_some_and(|status| status.start_time.is_some()),
            is_terminating: pod.metadata.deletion_timestamp.is_some(),
            is_finished: matches!(
                status.and_then(|status| status.phase.as_deref()),
                Some("Succeeded" | "Failed")
            ),
            wants: if containers.is_empty() { None } else { wants(pod, unit) },
            containers,
            is_deleted: false,
            is_daemon: pod.owner_references().iter().any(|owner| owner.kind == "DaemonSet"),
            asks_for_devices: pod.spec.as_ref().is_some_and(asks_for_devices),
            may_have_another_sharer: request::may_have_another_sharer(pod),
        }
    }

    pub fn containers(&self, served: Served) -> impl Iterator<Item = &GpuContainer> + Clone {
        self.containers.iter().filter(move |container| container.served == served)
    }

    pub fn id(&self) -> Option<&str> {
        self.wants.as_ref()?.id.as_deref()
    }

    pub fn arrival(&self) -> Option<Arrival> {
        let wants = self.wants.as_ref()?;
        Some(Arrival {
            id: wants.id.clone(),
            namespace: self.namespace.clone(),
            pod: PodRef { name: self.name.clone(), uid: self.uid.clone() },
            request: wants.request.clone(),
            hint: wants.noted_uuids.clone(),
        })
    }
}

fn gpu_containers(spec: &PodSpec, status: Option<&PodStatus>) -> Vec<GpuContainer> {
    let inits = spec.init_containers.as_ref().map_or(0, Vec::len);
    let statuses = status
        .iter()
        .flat_map(|it| it.init_container_statuses.iter().chain(&it.container_statuses))
        .flatten();
    let mut found = Vec::new();
    for (at, container) in all_containers(spec).enumerate() {
        let is_init = at < inits;
        let reported = statuses.clone().find(|it| it.name == container.name).and_then(|it| it.state.as_ref());
        let exit_code = reported.and_then(|state| state.terminated.as_ref()).map(|ended| ended.exit_code);
        let state = match (exit_code, spec.restart_policy.as_deref()) {
            _ if reported.is_some_and(|state| state.running.is_some()) => ContainerState::Running,
            _ if is_sidecar(container) => ContainerState::ToStart,
            (Some(0), _) if is_init => ContainerState::Done,
            (Some(0), Some("OnFailure")) | (Some(_), Some("Never")) => ContainerState::Done,
            _ => ContainerState::ToStart,
        };
        let sets_jax_fraction =
            container.env.iter().flatten().any(|env| env.name == "XLA_CLIENT_MEM_FRACTION");
        for served in [Served::Share, Served::Aliyun] {
            let asked = resource_of(container, served.resource())
                .map(|amount| quantity::units(amount).unwrap_or(u64::MAX));
            if let Some(devices) = asked.filter(|devices| *devices > 0) {
                found.push(GpuContainer {
                    served,
                    name: container.name.clone(),
                    devices,
                    is_init,
                    state,
                    sets_jax_fraction,
                });
            }
        }
    }
    found
}

fn wants(pod: &Pod, aliyun_unit: Unit) -> Option<Wants> {
    let spec = pod.spec.as_ref()?;
    let (id, ticket) = match Ticket::of(spec) {
        Some(ticket) => (Some(ticket.id.clone()), ticket),
        None => {
            // Only the spec: its annotations can be edited, and nobody has checked them.
            let bare = Pod { spec: pod.spec.clone(), ..Default::default() };
            let asked = request::read(&bare, Spellings { aliyun_unit, ..Default::default() }).ok()??;
            (None, Ticket { shares: asked.shares, ..Ticket::new("", asked.request) })
        }
    };
    let (is_ticketed, has_unreadable_ticket) = (id.is_some(), !ticket.is_readable());
    let Ticket { request, shares, terms, .. } = ticket;
    let noted = |key| pod.annotations().get(key);
    let noted_uuids =
        noted(annotation::GPU_UUID).iter().flat_map(|list| list.split(',')).map(str::to_owned).collect();
    Some(Wants {
        id,
        has_unreadable_ticket,
        terms,
        charged: if is_ticketed { charged(spec) } else { Mib::ZERO },
        request,
        shares,
        noted_node: noted(annotation::RESERVED_NODE).cloned(),
        noted_uuids,
        noted_minor: noted(aliyun::IDX).and_then(|n| n.parse().ok()),
    })
}
