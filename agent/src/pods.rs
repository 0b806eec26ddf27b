//! The pods that are bound to this node.

use std::{
    collections::{BTreeMap, HashMap},
    time::{Duration, Instant},
};

use k8s_openapi::api::core::v1::{Pod, PodSpec};
use kube::ResourceExt;
use vramshare_shared::{
    Mib, Unit,
    cluster::version,
    ledger::{Arrival, PodRef},
    names::{aliyun, annotation, resource},
    quantity,
    request::{self, Amount, Request, Spellings, all_containers, resource_of},
    ticket::{Steering, Ticket},
};

/// Longer than a live read is in flight, or a working kubelet is behind.
const REMEMBER_DELETED: Duration = Duration::from_secs(120);

/// The resources for which the kubelet calls the agent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Served {
    Share,
    Aliyun,
}

impl Served {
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
    pub arrived: Arrived,
    /// Whether the kubelet has reported taking it on.
    pub is_admitted: bool,
    pub is_terminating: bool,
    pub is_finished: bool,
    pub is_deleted: bool,
    /// The containers that ask for a served resource, in the order of the kubelet's calls.
    pub calls: Vec<Call>,
    pub wants: Option<Wants>,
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
pub struct Call {
    pub served: Served,
    pub container: String,
    pub is_init: bool,
    /// JAX refuses to start if its memory fraction is set under both of its names.
    pub sets_jax_fraction: bool,
}

#[derive(Clone, Debug)]
pub struct Wants {
    /// `None` for a pod that the webhook never saw.
    pub id: Option<String>,
    pub request: Request,
    pub shares: BTreeMap<String, Amount>,
    pub steering: Steering,
    /// Its `vramshare.io/gpu-mem`.
    pub charged: Mib,
    /// What its annotations say: our UUIDs, and Aliyun's minor number.
    pub noted_uuids: Vec<String>,
    pub noted_minor: Option<u32>,
}

impl LocalPod {
    pub fn of(pod: &Pod, unit: Unit) -> Self {
        let calls = pod.spec.as_ref().map(calls).unwrap_or_default();
        let status = pod.status.as_ref();
        Self {
            uid: pod.uid().unwrap_or_default(),
            namespace: pod.namespace().unwrap_or_default(),
            name: pod.name_any(),
            node: pod.spec.as_ref().and_then(|spec| spec.node_name.clone()).unwrap_or_default(),
            version: version(&pod.metadata),
            arrived: Arrived { bound: version(&pod.metadata), namesake_deleted: None },
            is_admitted: status.is_some_and(|status| status.start_time.is_some()),
            is_terminating: pod.metadata.deletion_timestamp.is_some(),
            is_finished: matches!(
                status.and_then(|status| status.phase.as_deref()),
                Some("Succeeded" | "Failed")
            ),
            wants: if calls.is_empty() { None } else { wants(pod, unit) },
            calls,
            is_deleted: false,
        }
    }

    pub fn calls(&self, served: Served) -> impl Iterator<Item = &Call> {
        self.calls.iter().filter(move |call| call.served == served)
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

fn calls(spec: &PodSpec) -> Vec<Call> {
    let inits = spec.init_containers.as_ref().map_or(0, Vec::len);
    let mut calls = Vec::new();
    for (at, container) in all_containers(spec).enumerate() {
        for served in [Served::Share, Served::Aliyun] {
            if resource_of(container, served.resource())
                .is_some_and(|amount| quantity::units(amount) != Ok(0))
            {
                let sets_jax_fraction =
                    container.env.iter().flatten().any(|env| env.name == "XLA_CLIENT_MEM_FRACTION");
                calls.push(Call {
                    served,
                    container: container.name.clone(),
                    is_init: at < inits,
                    sets_jax_fraction,
                });
            }
        }
    }
    calls
}

fn wants(pod: &Pod, aliyun_unit: Unit) -> Option<Wants> {
    let spec = pod.spec.as_ref()?;
    let (id, Ticket { request, shares, steering, .. }) = match Ticket::of(spec) {
        Some(ticket) => (Some(ticket.id.clone()), ticket),
        None => {
            // Only the spec: its annotations can be edited, and nobody has checked them.
            let bare = Pod { spec: pod.spec.clone(), ..Default::default() };
            let asked = request::read(&bare, Spellings { aliyun_unit, ..Default::default() }).ok()??;
            (None, Ticket { shares: asked.shares, ..Ticket::new("", asked.request) })
        }
    };
    let is_ticketed = id.is_some();
    let noted = |key| pod.annotations().get(key);
    let noted_uuids =
        noted(annotation::GPU_UUID).iter().flat_map(|list| list.split(',')).map(str::to_owned).collect();
    Some(Wants {
        id,
        steering,
        charged: if is_ticketed { request::charged(spec) } else { Mib::ZERO },
        request,
        shares,
        noted_uuids,
        noted_minor: noted(aliyun::IDX).and_then(|n| n.parse().ok()),
    })
}

/// How a pod stands in the API server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Live,
    Terminating,
    Finished,
    /// Deleted, without the kubelet having reported its end.
    Vanished,
}

#[derive(Default)]
pub struct Pods {
    by_uid: HashMap<String, LocalPod>,
    deleted: HashMap<String, Deleted>,
    /// Until then the kubelet may be listing afresh, and so may never hear of a pod that comes and goes.
    unsure_until: Option<Instant>,
}

struct Deleted {
    pod: LocalPod,
    at: Instant,
    /// Whether the kubelet is sure to come across it, in its turn.
    is_queued: bool,
}

impl Pods {
    pub fn get(&self, uid: &str) -> Option<&LocalPod> {
        self.by_uid.get(uid)
    }

    pub fn iter(&self) -> impl Iterator<Item = &LocalPod> {
        self.by_uid.values()
    }

    pub fn named(&self, namespace: &str, name: &str) -> Option<&LocalPod> {
        self.iter().filter(|pod| pod.name == name && pod.namespace == namespace).max_by_key(|pod| pod.version)
    }

    pub fn standing(&self, uid: &str) -> Standing {
        match (self.get(uid), self.deleted.get(uid)) {
            (Some(LocalPod { is_finished: true, .. }), _)
            | (None, Some(Deleted { pod: LocalPod { is_finished: true, .. }, .. })) => Standing::Finished,
            (Some(pod), _) if pod.is_terminating => Standing::Terminating,
            (Some(_), _) => Standing::Live,
            (None, _) => Standing::Vanished,
        }
    }

    pub fn arrived(&self, pod: &LocalPod) -> Arrived {
        let bound = self.get(&pod.uid).unwrap_or(pod).arrived.bound;
        let deleted = self.deleted.values().map(|old| &old.pod);
        let namesakes = deleted.filter(|old| old.name == pod.name && old.namespace == pod.namespace);
        Arrived { bound, namesake_deleted: namesakes.map(|old| old.version).filter(|at| *at < bound).max() }
    }

    /// The pods of this name, deleted or not, that the kubelet has yet to admit.
    pub fn queued(&self, namespace: &str, name: &str) -> impl Iterator<Item = &LocalPod> {
        let deleted = self.deleted.values().filter(|old| old.is_queued).map(|old| &old.pod);
        self.iter()
            .chain(deleted)
            .filter(move |pod| pod.name == name && pod.namespace == namespace && !pod.is_admitted)
    }

    pub fn is_remembered(&self, uid: &str) -> bool {
        self.by_uid.contains_key(uid) || self.deleted.contains_key(uid)
    }

    /// The kubelet lists afresh when it restarts, and up to two minutes after an outage of the API server.
    pub fn kubelet_relists(&mut self, within: Duration) {
        self.deleted.values_mut().for_each(|old| old.is_queued = false);
        self.unsure_until = self.unsure_until.max(Some(Instant::now() + within));
    }

    /// Takes in a pod from the watch or from a live read, whichever is ahead.
    pub fn observe(&mut self, pod: LocalPod) {
        if self.deleted.contains_key(&pod.uid) {
            return;
        }
        let known = self.by_uid.entry(pod.uid.clone()).or_insert_with(|| pod.clone());
        let bound = known.arrived.bound.min(pod.arrived.bound);
        if known.version <= pod.version {
            *known = pod;
        }
        known.arrived.bound = bound;
    }

    pub fn remove(&mut self, mut pod: LocalPod) {
        pod.arrived = self.by_uid.remove(&pod.uid).map_or(pod.arrived, |known| known.arrived);
        let (at, is_queued) = (Instant::now(), self.unsure_until < Some(Instant::now()));
        self.deleted.retain(|_, old| old.at.elapsed() < REMEMBER_DELETED);
        self.deleted.insert(pod.uid.clone(), Deleted { pod, at, is_queued });
    }

    pub fn replace(&mut self, listed: Vec<LocalPod>) {
        self.by_uid.retain(|uid, _| listed.iter().any(|pod| pod.uid == *uid));
        listed.into_iter().for_each(|pod| self.observe(pod));
    }
}
