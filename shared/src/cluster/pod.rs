//! The little that is kept of each pod. A cluster's pods would not fit in memory whole.

use std::{cmp::Reverse, sync::Arc};

use jiff::Timestamp;
use k8s_openapi::{
    api::core::v1::{Pod, PodSpec, PodStatus},
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference},
};

use super::{
    Cluster,
    constraints::{Constraints, Labels, PodTerm},
    movable::is_movable,
    resources::Resources,
    status::{Attempt, End, Start, attempt, condition, end, scheduled_at, start},
};
use crate::{
    Mib,
    api::{Awake, Condition, Request, Resize, affinity::Terms, annotations, ticket::Ticket},
    containers::{all_containers, charged, is_sidecar},
    names::{self, label},
    request::{Denial, Gang, JOB_SET, REPLICATED_JOB, Wish},
    text::digest,
};

pub const JOB_INDEX: &str = "batch.kubernetes.io/job-completion-index";
const RAY_NODE: &str = "ray.io/node-type";

/// What is known of the pod that a reservation is for.
#[derive(Clone, Copy, Debug)]
pub enum Presence<'a> {
    /// It is still being created, or its create failed.
    Unseen,
    Present(&'a Arc<PodFacts>),
    /// It has finished or been deleted.
    Departed,
}

/// Resource versions of one kind are increasing integers. They let the answer to a write enter the index at once,
/// without the watch then setting it back.
pub fn version(meta: &ObjectMeta) -> u64 {
    meta.resource_version.as_deref().and_then(|version| version.parse().ok()).unwrap_or(0)
}

#[derive(Clone, Debug, Default)]
pub struct PodFacts {
    pub uid: String,
    pub namespace: String,
    pub name: String,
    pub version: u64,
    /// Kept of every pod, since any pod's affinity may select it.
    pub labels: Arc<Labels>,
    pub created: Timestamp,
    pub priority: i32,
    /// A digest of its controller, or else of its labels. Pods with the same one are taken to be alike.
    pub owner: String,
    pub has_controller: bool,
    /// Whether it is a DaemonSet's pod or a static one.
    pub is_daemon: bool,
    /// Whether it is a ReplicaSet's or a StatefulSet's, and so one of several that serve alike.
    pub is_replica: bool,
    /// Whether it is an indexed Job's or a Ray worker, and so may be one of several that compute together.
    pub is_rank: bool,
    pub node: Option<String>,
    /// Whether nothing says that it will finish: it is restarted, and it is no Job's.
    pub is_server: bool,
    pub terminating: bool,
    /// While it is terminating: when it will be killed.
    pub grace_ends: Option<Timestamp>,
    pub end: Option<End>,
    pub resources: Resources,
    pub ports: Vec<HostPort>,
    pub anti_affinity: Vec<PodTerm>,
    /// See [`annotations::fingerprint`].
    pub fingerprint: u64,
    pub sharing: Option<Box<Sharing>>,
    /// For a pod that has no share: the PodGroup that it names.
    pub pod_group: Option<Box<str>>,
    /// See [`Ticket::of`].
    pub has_unreadable_ticket: bool,
    /// Whether it asks for `vramshare.io/gpu-mem` and the webhook never saw it.
    pub lacks_ticket: bool,
    pub start: Start,
    pub is_ready: bool,
    /// Whether its condition `PodScheduled` says so.
    pub is_unschedulable: bool,
    /// For a sharing pod that the kubelet has not yet taken on: when it was bound.
    pub awaits_kubelet_since: Option<Timestamp>,
}

/// What only a sharing pod has.
#[derive(Clone, Debug)]
pub struct Sharing {
    pub id: String,
    pub request: Arc<Request>,
    pub terms: Terms,
    /// Its `vramshare.io/gpu-mem`, which is what the scheduler counts.
    pub charged: Mib,
    pub condition: Option<Condition>,
    /// Dropped once the pod is bound.
    pub unbound: Option<Box<Unbound>>,
    /// For a bound pod that may be evicted to free its cards: where its replacement can run.
    pub movable: Option<Arc<Constraints>>,
    /// `None` unless it has, or has had, a limit or a new size.
    pub stretching: Option<Box<Stretching>>,
}

#[derive(Clone, Debug)]
pub struct Stretching {
    pub wish: Result<Wish, Denial>,
    pub condition: Option<Resize>,
    pub stays_awake: bool,
    pub awake: Option<Awake>,
}

#[derive(Clone, Debug, Default)]
pub struct Unbound {
    pub constraints: Constraints,
    /// Pods of one shape fit in the same places, so one answer serves them all.
    pub shape: u64,
    pub gated: bool,
    /// Whether its `preemptionPolicy` is `Never`.
    pub never_preempts: bool,
    /// The node on which the scheduler is preempting for it.
    pub nominated: Option<String>,
    pub attempt: Attempt,
    pub scheduler: String,
    /// Whether it asks for devices by Dynamic Resource Allocation, of which the picker knows nothing.
    pub has_resource_claims: bool,
    pub priority_class: Option<String>,
    /// While the models are tried for its group one after another: the present one.
    pub model: Option<String>,
}

impl Unbound {
    /// Whether a scheduler is at work on it. Room that is given to any other pod may never be used.
    pub fn is_schedulable(&self) -> bool {
        !self.gated && self.attempt != Attempt::None
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostPort {
    pub port: i32,
    protocol: String,
    /// `None` for all addresses.
    address: Option<String>,
}

impl HostPort {
    pub fn clashes(&self, other: &Self) -> bool {
        (self.port, &self.protocol) == (other.port, &other.protocol)
            && (self.address.is_none() || other.address.is_none() || self.address == other.address)
    }
}

/// Priority, then age.
pub type QueueKey = (Reverse<i32>, Timestamp, String);

impl PodFacts {
    /// A pod as the API server has it.
    pub fn of(pod: &Pod) -> Self {
        Self::build(pod, pod.spec.as_ref().and_then(Ticket::of), false)
    }

    /// A pod that does not exist yet.
    pub fn proposed(pod: &Pod, id: &str, request: Request) -> Self {
        Self::build(pod, Some(Ticket::new(id, request)), true)
    }

    fn build(pod: &Pod, ticket: Option<Ticket>, proposed: bool) -> Self {
        let (no_spec, no_status) = (PodSpec::default(), PodStatus::default());
        let (meta, spec) = (&pod.metadata, pod.spec.as_ref().unwrap_or(&no_spec));
        let status = pod.status.as_ref().filter(|_| !proposed).unwrap_or(&no_status);
        let namespace = meta.namespace.clone().unwrap_or_default();
        let annotated = |key: &str| meta.annotations.as_ref()?.get(key);
        let mut labels = meta.labels.clone().unwrap_or_default();
        let labelled_id = labels.remove(label::RESERVATION).filter(|_| ticket.is_some());
        let created = meta.creation_timestamp.as_ref().map(|time| time.0).unwrap_or_default();
        let controller = meta.owner_references.iter().flatten().find(|owner| owner.controller == Some(true));
        let without = spec.affinity.iter().flat_map(|affinity| &affinity.pod_anti_affinity);
        let anti_affinity =
            without.flat_map(|a| &a.required_during_scheduling_ignored_during_execution).flatten();

        let attempt = if proposed { Attempt::default() } else { attempt(status, created) };
        let restart = spec.restart_policy.as_deref();

        let mut facts = Self {
            uid: meta.uid.clone().unwrap_or_default(),
            name: meta.name.clone().unwrap_or_default(),
            version: version(meta),
            created,
            priority: spec.priority.unwrap_or(0),
            owner: owner(controller, &namespace, &labels),
            has_controller: controller.is_some(),
            is_daemon: controller.is_some_and(|owner| matches!(owner.kind.as_str(), "DaemonSet" | "Node")),
            is_replica: controller.is_some_and(|owner| {
                matches!(owner.kind.as_str(), "ReplicaSet" | "StatefulSet" | "ReplicationController")
            }),
            is_rank: annotated(JOB_INDEX).is_some()
                || labels.get(RAY_NODE).is_some_and(|kind| kind == "worker"),
            node: spec.node_name.clone().filter(|node| !node.is_empty()),
            is_server: restart != Some("Never") && controller.is_none_or(|owner| owner.kind != "Job"),
            terminating: meta.deletion_timestamp.is_some(),
            grace_ends: meta.deletion_timestamp.as_ref().map(|time| time.0),
            end: end(status, created),
            resources: Resources::held_by(spec, status),
            ports: host_ports(spec),
            anti_affinity: anti_affinity.map(|term| PodTerm::of(term, &namespace, &labels)).collect(),
            fingerprint: annotations::fingerprint(annotated, labelled_id.as_deref()),
            sharing: None,
            pod_group: Gang::of(pod)
                .filter(|it| ticket.is_none() && it.counts_all_pods())
                .map(|it| it.name.into()),
            has_unreadable_ticket: ticket.as_ref().is_some_and(|ticket| !ticket.is_readable()),
            lacks_ticket: ticket.is_none() && !charged(spec).is_zero(),
            start: start(status, created),
            is_ready: condition(status, "Ready").is_some_and(|ready| ready.status == "True"),
            is_unschedulable: !proposed && matches!(attempt, Attempt::Unschedulable(_)),
            awaits_kubelet_since: None,
            namespace,
            labels: labels.into(),
        };
        let Some(Ticket { id, request, terms, min_domains, .. }) = ticket else { return facts };

        if facts.node.is_some() && !facts.terminating && status.start_time.is_none() {
            facts.awaits_kubelet_since = Some(scheduled_at(status, created));
        }
        let constraints = || {
            let mut constraints = Constraints::of(spec, &facts.name, &facts.namespace, &facts.labels);
            for (at, rule) in constraints.spread.iter_mut().enumerate() {
                rule.min_domains =
                    min_domains.get(&at).map_or(rule.min_domains, |n| n.unsigned_abs() as usize);
            }
            constraints
        };
        let (wish, resize) =
            (Wish::of(meta.annotations.as_ref()), condition(status, names::RESIZED).map(Resize::of));
        let awake = condition(status, names::AWAKE).map(Awake::of);
        let stretching = (wish != Ok(Wish::default()) || resize.is_some() || awake.is_some()).then(|| {
            let stays_awake = Wish::stays_awake(meta.annotations.as_ref()) != Ok(false);
            Box::new(Stretching { wish, condition: resize, stays_awake, awake })
        });
        // The replacement of a pod that has been resized would have the old size.
        let may_move = annotated(names::annotation::REQUEST).is_none()
            && facts.is_replica
            && facts.node.is_some()
            && terms.invited
            && !facts.has_unreadable_ticket;
        let movable = (may_move && is_movable(meta, spec, &request)).then(|| Arc::new(constraints()));
        let unbound = (proposed || facts.node.is_none()).then(|| {
            let constraints = constraints();
            let PodFacts { owner, priority, resources, ports, anti_affinity, .. } = &facts;
            let asks = (resources, ports, anti_affinity, &request, &constraints);
            let shape = format!("{:?}", (owner, priority, &spec.scheduler_name, asks));
            Box::new(Unbound {
                constraints,
                shape: digest([shape.as_str()]),
                gated: spec.scheduling_gates.as_ref().is_some_and(|gates| !gates.is_empty()),
                never_preempts: spec.preemption_policy.as_deref() == Some("Never"),
                priority_class: spec.priority_class_name.clone(),
                nominated: status.nominated_node_name.clone().filter(|node| !node.is_empty()),
                attempt,
                model: None,
                scheduler: spec.scheduler_name.clone().unwrap_or_default(),
                has_resource_claims: spec.resource_claims.as_ref().is_some_and(|claims| !claims.is_empty()),
            })
        });
        facts.sharing = Some(Box::new(Sharing {
            id,
            request: request.into(),
            terms,
            charged: charged(spec),
            condition: condition(status, names::CONDITION).map(Condition::of),
            unbound,
            movable,
            stretching,
        }));
        facts
    }

    /// Another pod like it, with this as its UID and its id.
    pub fn copy(&self, id: String) -> Self {
        let mut pod = self.clone();
        pod.sharing.iter_mut().for_each(|sharing| sharing.id.clone_from(&id));
        Self { uid: id, ..pod }
    }

    pub fn id(&self) -> Option<&str> {
        self.sharing.as_ref().map(|sharing| sharing.id.as_str())
    }

    pub fn unbound(&self) -> Option<&Unbound> {
        self.sharing.as_ref()?.unbound.as_deref()
    }

    pub fn unbound_mut(&mut self) -> Option<&mut Unbound> {
        self.sharing.as_mut()?.unbound.as_deref_mut()
    }

    pub fn condition(&self) -> Option<&Condition> {
        self.sharing.as_ref()?.condition.as_ref()
    }

    pub fn stretching(&self) -> Option<&Stretching> {
        self.sharing.as_ref()?.stretching.as_deref()
    }

    /// Annotations that cannot be read ask for nothing.
    pub fn wish(&self) -> Wish {
        self.stretching().and_then(|it| it.wish.as_ref().ok()).copied().unwrap_or_default()
    }

    /// Whether it asks for `aliyun.com/gpu-mem`.
    pub fn is_aliyuns(&self) -> bool {
        self.resources.get(names::resource::ALIYUN_MEM) > 0
    }

    /// Whether it is still being admitted.
    pub fn is_proposed(&self) -> bool {
        self.version == 0
    }

    pub fn queue_key(&self) -> QueueKey {
        (Reverse(self.priority), self.created, self.id().unwrap_or_default().to_owned())
    }
}

impl PodTerm {
    pub fn selects(&self, pod: &PodFacts, cluster: &Cluster) -> bool {
        self.matches(&pod.namespace, &pod.labels, &cluster.namespaces)
    }
}

fn owner(controller: Option<&OwnerReference>, namespace: &str, labels: &Labels) -> String {
    let digest = match (controller, [JOB_SET, REPLICATED_JOB].map(|key| labels.get(key))) {
        // These Jobs are made from one template.
        (Some(_), [Some(set), Some(jobs)]) => digest([namespace, set, jobs]),
        (Some(controller), _) => digest([namespace, &controller.uid]),
        (None, _) => digest(labels.iter().flat_map(|(key, value)| [key.as_str(), value]).chain([namespace])),
    };
    format!("{:012x}", digest >> 16)
}

fn host_ports(spec: &PodSpec) -> Vec<HostPort> {
    let inits = spec.init_containers.as_ref().map_or(0, Vec::len);
    let lasting =
        all_containers(spec).enumerate().filter(|(at, container)| *at >= inits || is_sidecar(container));
    let ports = lasting.flat_map(|(_, container)| container.ports.iter().flatten());
    ports
        .filter_map(|port| {
            let on_host = (spec.host_network == Some(true)).then_some(port.container_port);
            Some(HostPort {
                port: port.host_port.filter(|port| *port > 0).or(on_host)?,
                protocol: port.protocol.clone().unwrap_or_else(|| "TCP".into()),
                address: port.host_ip.clone().filter(|address| !["", "0.0.0.0"].contains(&address.as_str())),
            })
        })
        .collect()
}
