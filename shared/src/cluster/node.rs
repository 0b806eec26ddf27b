//! One node: its Node object, its ledger and its pods, with the totals that placement reads.

use std::{collections::BTreeMap, sync::Arc};

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Node, Taint};

use super::{
    constraints::Labels,
    holdings::Holdings,
    movable::is_kept,
    pod::{PodFacts, Presence, version},
    resources::Resources,
};
use crate::{
    Mib,
    api::{GpuNode, GpuNodeSpec, Reservation},
    ledger::Room,
    names::{POOL_TAINT, label, resource},
    quantity,
};

/// A kubelet reports a dead plugin within its 10 s status period. Until then it rejects every pod sent to it.
const REST: SignedDuration = SignedDuration::from_secs(12);

/// An agent answers for a bound pod within moments. After this long, it or the kubelet is stuck.
const STALL: SignedDuration = SignedDuration::from_secs(10);

/// The node resources that the reconciler may publish.
pub const PUBLISHED: [&str; 3] = [resource::GPU_MEM, resource::ALIYUN_COUNT, resource::ALIYUN_MEM];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeFacts {
    pub version: u64,
    pub labels: Labels,
    pub taints: Vec<Taint>,
    pub cordoned: bool,
    pub ready: bool,
    pub allocatable: Resources,
    pub max_pods: u64,
    /// Whether the kubelet has a live agent.
    pub has_plugin: bool,
    /// Whether the reconciler has given it the label and the capacity that a reserved pod needs.
    pub is_published: bool,
    /// The capacity and the allocatable amount of each of [`PUBLISHED`].
    pub published: [[Option<u64>; 2]; 3],
    /// Whether its annotations keep autoscalers from removing it.
    pub is_kept: bool,
    /// The 35 of 1.35, or 0 if that is not known.
    pub kubelet_minor: u32,
}

impl NodeFacts {
    /// Its allocatable `vramshare.io/gpu-mem`.
    pub fn gpu_mem(&self) -> Mib {
        let [[_, allocatable], ..] = self.published;
        Mib::from_bytes_down(allocatable.unwrap_or(0))
    }

    pub fn has_pool_taint(&self) -> bool {
        self.taints.iter().any(|taint| taint.key == POOL_TAINT && taint.effect != "PreferNoSchedule")
    }

    /// Whether its labels put an agent on it.
    pub fn wants_agent(&self) -> bool {
        let says = |key: &str, value: &str| self.labels.get(key).is_some_and(|own| own == value);
        let by_older_label =
            !says(label::ENABLED, "false") && label::LEGACY_ENABLED.iter().any(|key| says(key, "true"));
        (says(label::ENABLED, "true") || by_older_label) && !self.is_paused()
    }

    pub fn is_paused(&self) -> bool {
        self.labels.get(label::PAUSED).is_some_and(|value| value == "true")
    }

    pub fn of(node: &Node) -> Self {
        let (spec, status) = (node.spec.as_ref(), node.status.as_ref());
        let lists = [status.and_then(|s| s.capacity.as_ref()), status.and_then(|s| s.allocatable.as_ref())];
        let amounts = |name: &str| lists.map(|list| quantity::units(&list?.get(name)?.0).ok());
        let labels = node.metadata.labels.clone().unwrap_or_default();
        let mut conditions = status.iter().flat_map(|status| &status.conditions).flatten();
        let kubelet = status.and_then(|status| Some(&status.node_info.as_ref()?.kubelet_version));
        Self {
            version: version(&node.metadata),
            taints: spec.and_then(|spec| spec.taints.clone()).unwrap_or_default(),
            cordoned: spec.is_some_and(|spec| spec.unschedulable == Some(true)),
            ready: conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True"),
            allocatable: Resources::listed(lists[1]),
            max_pods: amounts("pods")[1].unwrap_or(0),
            has_plugin: amounts(resource::SHARE)[1].is_some_and(|shares| shares > 0),
            is_published: labels.contains_key(label::NODE) && amounts(resource::GPU_MEM)[1].is_some(),
            published: PUBLISHED.map(amounts),
            is_kept: is_kept(&node.metadata),
            kubelet_minor: kubelet.and_then(|text| text.split('.').nth(1)?.parse().ok()).unwrap_or(0),
            labels,
        }
    }
}

/// Kubernetes' own taints mark a passing state, such as a cordon.
pub fn is_lasting(taint: &str) -> bool {
    !taint.starts_with("node.kubernetes.io/")
}

#[derive(Clone, Debug, Default)]
pub struct NodeState {
    pub name: String,
    /// `None` while only a ledger or pods name this node.
    pub facts: Option<NodeFacts>,
    pub ledger: Option<GpuNode>,
    /// Why the ledger could be read only in part. Nothing may be booked in it, and it must not be written back.
    pub ledger_problem: Option<String>,
    /// Reservations that this process has decided on and not yet written.
    pub(crate) tentative: Vec<Reservation>,
    /// Its unfinished pods, by UID.
    pub bound: BTreeMap<String, Arc<PodFacts>>,
    pub(super) rejected_at: Option<Timestamp>,
    /// When another process last reserved here.
    pub(super) other_replica_at: Option<Timestamp>,

    // The rest is derived from the above whenever that changes.
    /// With no regard to claims; see [`Cluster::rooms_for`](super::Cluster::rooms_for).
    pub rooms: Vec<Room>,
    pub holdings: Holdings,
    /// The requests of the bound pods and of those on their way.
    pub load: Resources,
    pub pod_count: u64,
    /// Pods that are reserved here and not yet bound.
    pub expected: Vec<Arc<PodFacts>>,
    /// Reservations whose pods have not appeared.
    pub unseen: Vec<Reservation>,
    /// When the oldest sharing pod that the agent has not answered for was bound.
    pub unanswered_since: Option<Timestamp>,
}

impl NodeState {
    pub fn spec(&self) -> Option<&GpuNodeSpec> {
        self.ledger.as_ref().map(|ledger| &ledger.spec)
    }

    /// The reservations that are in the ledger.
    pub fn written(&self) -> &[Reservation] {
        self.spec().map_or(&[], |spec| &spec.reservations)
    }

    /// The written reservations, then the tentative ones.
    pub fn reservations(&self) -> impl Iterator<Item = &Reservation> + Clone {
        let unwritten = |held: &&Reservation| self.written().iter().all(|written| written.id != held.id);
        self.written().iter().chain(self.tentative.iter().filter(unwritten))
    }

    /// The pods that are here or on their way.
    pub fn occupants(&self) -> impl Iterator<Item = &PodFacts> {
        self.bound.values().chain(&self.expected).map(Arc::as_ref)
    }

    /// Whether no pod but DaemonSets' holds any of its cards.
    pub fn is_vacant(&self) -> bool {
        let is_daemons = |held: &Reservation| {
            held.uid().and_then(|uid| self.bound.get(uid)).is_some_and(|pod| pod.is_daemon)
        };
        self.reservations().all(is_daemons)
    }

    /// The millicores and the bytes of host memory that no pod has asked for.
    pub fn spare(&self) -> [u64; 2] {
        let Some(NodeFacts { allocatable, .. }) = &self.facts else { return [0; 2] };
        [
            allocatable.cpu_milli.saturating_sub(self.load.cpu_milli),
            allocatable.memory_bytes.saturating_sub(self.load.memory_bytes),
        ]
    }

    /// Whether the kubelet has just rejected a sharing pod. Its controller makes another at once, which would be
    /// rejected in turn, so the node rests for a moment unless the agent has registered since.
    pub fn is_resting(&self, now: Timestamp) -> bool {
        let Some(rejected) = self.rejected_at else { return false };
        let registered = self.spec().and_then(|spec| spec.agent.registered_at.as_ref());
        now.duration_since(rejected) < REST
            && registered.is_none_or(|at| at.0.as_second() <= rejected.as_second())
    }

    /// Whether a pod has waited too long for its agent, which may be frozen and so cannot say so in the ledger.
    pub fn is_stalled(&self, now: Timestamp) -> bool {
        let registered = self.spec().and_then(|spec| spec.agent.registered_at.as_ref());
        let since = self.unanswered_since.zip(registered).map(|(bound, registered)| bound.max(registered.0));
        since.is_some_and(|since| now.duration_since(since) >= STALL)
    }

    /// Takes in a ledger, unless it is older than the one that is known.
    pub(super) fn observe(&mut self, ledger: GpuNode, problem: Option<String>) {
        if self.ledger.as_ref().is_some_and(|known| version(&known.metadata) > version(&ledger.metadata)) {
            return;
        }
        let is_new = |held: &&Reservation| {
            !held.is_started()
                && self.written().iter().chain(&self.tentative).all(|known| known.id != held.id)
        };
        let newest = ledger.spec.reservations.iter().filter(is_new).map(|held| held.at.0).max();
        self.other_replica_at = self.other_replica_at.max(newest);
        (self.ledger, self.ledger_problem) = (Some(ledger), problem);
    }

    pub(super) fn is_unused(&self) -> bool {
        self.facts.is_none() && self.ledger.is_none() && self.tentative.is_empty() && self.bound.is_empty()
    }

    pub(super) fn derive<'a>(&mut self, pod_of: impl Fn(&str) -> Presence<'a>) {
        let (mut expected, mut unseen) = (Vec::new(), Vec::new());
        for held in self.reservations().filter(|held| !held.is_started()) {
            match pod_of(&held.id) {
                Presence::Present(pod) if pod.node.is_none() => expected.push(pod.clone()),
                Presence::Unseen => unseen.push(held.clone()),
                Presence::Present(_) | Presence::Departed => {}
            }
        }
        (self.expected, self.unseen) = (expected, unseen);
        let is_started = |pod: &PodFacts| self.spec().is_some_and(|spec| spec.started_by(&pod.uid).is_some());
        let bound_at = |pod: &Arc<PodFacts>| pod.awaits_kubelet_since.filter(|_| !is_started(pod));
        self.unanswered_since = self.bound.values().filter_map(bound_at).min();

        let reservations: Vec<_> = self.reservations().collect();
        let rooms =
            self.spec().map(|spec| spec.rooms_beside(reservations.iter().copied())).unwrap_or_default();
        let mut load = Resources::default();
        self.occupants().for_each(|pod| load.add(&pod.resources));
        for held in &self.unseen {
            load.add(&Resources {
                cpu_milli: held.cpu_milli,
                memory_bytes: held.memory_mib.bytes(),
                other: Vec::new(),
            });
        }
        let holdings = self.spec().map(|spec| Holdings::of(spec, &reservations, &self.bound, pod_of));
        // Counting reservations too caps the ledger at the node's pod limit, even while pods linger in it.
        self.pod_count = (self.occupants().count() + self.unseen.len()).max(reservations.len()) as u64;
        (self.holdings, self.rooms, self.load) = (holdings.unwrap_or_default(), rooms, load);
    }
}
