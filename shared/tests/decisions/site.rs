//! A cluster in which every write lands at once, for following one leader's decisions over time.

use std::collections::BTreeMap;

use k8s_openapi::api::{
    core::v1::{Namespace, Pod, ResourceQuota},
    policy::v1::PodDisruptionBudget,
};
use serde_json::{Value, json};
use vramshare_shared::{
    Mib, Pool, Settings, SignedDuration,
    admission::{Admission, Admitted, Proposal, Step},
    api::{CardClaim, GpuNodeSpec, PodRef, Request, Reservation, feature},
    cluster::{Cluster, Edit, Outcome, PodFacts},
    plan::{Action, Planner},
    request::Denial,
};

use crate::support::{admitted, at, ledger, merge, node, object, try_to_schedule};

pub struct Site {
    pub cluster: Cluster,
    pub settings: Settings,
    pub planner: Planner,
    pub second: i64,
    /// In order. An evicted pod stays, as terminating, until [`Self::end`].
    pub evicted: Vec<String>,
    /// The latest for each pod.
    pub told: BTreeMap<String, String>,
    /// The latest answer to each pod's resize, after its reason.
    pub resized: BTreeMap<String, String>,
    /// The same for its sleep.
    pub awake: BTreeMap<String, String>,
    /// Why each pod was evicted, other than by preemption.
    pub notices: BTreeMap<String, String>,
    pub ledger_writes: usize,
    pods: BTreeMap<String, Value>,
}

pub fn priority(priority: i32) -> Value {
    json!({"spec": {"priority": priority}})
}

/// A pod as its author writes it, with a container for each of the limits: `c0`, `c1` and so on.
pub fn manifest(limits: &[Value], patch: Value) -> Value {
    let container =
        |(n, limits)| json!({"name": format!("c{n}"), "resources": {"limits": limits, "requests": limits}});
    let containers: Vec<_> = limits.iter().enumerate().map(container).collect();
    let mut object = json!({"metadata": {"name": "p"}, "spec": {"containers": containers}});
    merge(&mut object, patch);
    object
}

pub fn annotated(annotations: Value) -> Value {
    json!({"metadata": {"annotations": annotations}})
}

impl Site {
    pub fn with_every_spelling(mut self) -> Self {
        (self.settings.spellings.hami, self.settings.spellings.kai, self.settings.spellings.nvidia) =
            (true, true, true);
        self
    }

    /// Its agents lend and resize, and its pods are capped.
    pub fn with_loans(mut self) -> Self {
        self.settings.memory_cap = true;
        for node in self.cluster.nodes().map(|node| node.name.clone()).collect::<Vec<_>>() {
            self.change(&node, |spec| _ = spec.agent.features.insert(feature::LOANS.into()));
        }
        self
    }

    pub fn reservation(&self, name: &str) -> &Reservation {
        self.cluster.nodes().flat_map(|node| node.written()).find(|held| held.id == name).expect("it has one")
    }

    /// As a dry run.
    pub fn admit(&mut self, object: Value) -> Result<Admitted, Denial> {
        let mut admission = Admission::new(Proposal::read(object, "ns", &self.settings)?, "id", true);
        admission.step(&mut self.cluster, &self.settings, at(self.second), None);
        admission.answer(&self.settings)
    }

    /// Admits and stores a pod, which the scheduler then tries. `gang` is the object that has its gang's size, or null.
    pub fn create(&mut self, object: Value, gang: &Value) -> Result<(), Denial> {
        let (name, now) =
            (object["metadata"]["name"].as_str().expect("it has a name").to_owned(), at(self.second));
        let mut proposal = Proposal::read(object, "ns", &self.settings)?;
        proposal.gang().inspect(|its| proposal.join(its, gang, &self.settings));
        let mut admission = Admission::new(proposal, &name, false);
        while let Step::Write { node, edit } = admission.step(&mut self.cluster, &self.settings, now, None) {
            admission.written(if self.store(&node, &edit) { Outcome::Written } else { Outcome::Refused });
        }
        let Admitted { object: mut pod, booking, .. } = admission.answer(&self.settings)?;
        let metadata =
            json!({"namespace": "ns", "uid": name, "creationTimestamp": now, "resourceVersion": "1"});
        merge(&mut pod, json!({"metadata": metadata}));
        try_to_schedule(&mut pod);
        self.add(pod);
        booking.and_then(|it| it.node).inspect(|node| self.start(&name, node));
        Ok(())
    }

    pub fn denial(&mut self, object: Value) -> String {
        self.admit(object).err().expect("it is denied").0
    }

    pub fn warnings(&mut self, object: Value) -> String {
        self.admit(object).expect("it is admitted").warnings.join("; ")
    }

    /// The quota `ns/q`.
    pub fn quota(&mut self, hard: Value, used: Value) {
        let metadata = json!({"namespace": "ns", "name": "q"});
        let quota = json!({"metadata": metadata, "spec": {"hard": hard}, "status": {"used": used}});
        self.cluster.apply(&object::<ResourceQuota>(quota));
    }

    pub fn label_namespace(&mut self, labels: Value) {
        self.cluster.apply(&object::<Namespace>(json!({"metadata": {"name": "ns", "labels": labels}})));
    }

    pub fn allow_models(&mut self, models: &str) {
        let (labels, annotations) =
            (json!({"vramshare.io/enabled": "true"}), json!({"vramshare.io/models": models}));
        let metadata = json!({"name": "ns", "labels": labels, "annotations": annotations});
        self.cluster.apply(&object::<Namespace>(json!({"metadata": metadata})));
    }

    /// Each node has cards of one model.
    pub fn of_models(nodes: &[(&str, &str, &[u64])]) -> Self {
        let mut site = Self::new(&nodes.iter().map(|(name, _, sizes)| (*name, *sizes)).collect::<Vec<_>>());
        for (name, model, _) in nodes {
            site.change(name, |spec| spec.cards.iter_mut().for_each(|card| card.model = (*model).into()));
        }
        site
    }

    pub fn new(nodes: &[(&str, &[u64])]) -> Self {
        let mut cluster = Cluster::default();
        for (name, sizes) in nodes {
            cluster.apply_node(&node(
                name,
                json!({"metadata": {"labels": {"vramshare.io/invite-only": "true"}}}),
            ));
            cluster.apply_ledger(ledger(name, sizes));
        }
        let settings = Settings {
            preemption: true,
            claim_after: Some(SignedDuration::from_mins(5)),
            ..Default::default()
        };
        let (planner, evicted, told, resized, awake, notices, pods) = Default::default();
        Self {
            cluster,
            settings,
            planner,
            second: 0,
            evicted,
            told,
            resized,
            awake,
            notices,
            ledger_writes: 0,
            pods,
        }
    }

    /// Creates a pod that ends by itself, with the label `name`.
    pub fn wait(&mut self, name: &str, request: Request, patch: Value) {
        self.pods.insert(name.into(), json!(admitted(name, request, None, Mib::gib(1))));
        let metadata =
            json!({"creationTimestamp": at(self.second), "labels": {"name": name}, "resourceVersion": "1"});
        self.patch(name, json!({"metadata": metadata, "spec": {"restartPolicy": "Never"}}));
        self.patch(name, json!({"spec": {"tolerations": self.settings.tolerations}}));
        self.patch(name, patch);
        self.pods.get_mut(name).into_iter().for_each(try_to_schedule);
        self.patch(name, json!({}));
    }

    /// Reserves as admission does, for a pod that is not bound.
    pub fn reserve(&mut self, name: &str, cards: &str, request: &Request) {
        let (node, indexes) = cards.split_at(1);
        let positions: Vec<_> = indexes.bytes().map(|digit| usize::from(digit - b'0')).collect();
        let now = at(self.second);
        self.change(node, |spec| {
            let mut held = Reservation::new(name, "ns", spec.shares(&positions, request.amount), now);
            held.follow(request);
            spec.reservations.push(held);
        });
    }

    /// Any pod, as the API server has it.
    pub fn add(&mut self, pod: Value) {
        let name = pod["metadata"]["name"].as_str().expect("it has a name").to_owned();
        self.pods.insert(name.clone(), pod);
        self.patch(&name, json!({}));
    }

    /// `cards` are as in "a0" or "a01".
    pub fn run(&mut self, name: &str, cards: &str, request: Request, patch: Value) {
        self.reserve(name, cards, &request);
        self.wait(name, request, patch);
        self.start(name, &cards[..1]);
    }

    pub fn object(&self, name: &str) -> Value {
        self.pods[name].clone()
    }

    pub fn patch(&mut self, name: &str, patch: Value) {
        let pod = self.pods.get_mut(name).expect("the pod exists");
        merge(pod, patch);
        self.cluster
            .apply_pod(PodFacts::of(&serde_json::from_value::<Pod>(pod.clone()).expect("it is a pod")));
    }

    pub fn change(&mut self, node: &str, change: impl FnOnce(&mut GpuNodeSpec)) {
        let mut ledger =
            self.cluster.node(node).and_then(|node| node.ledger.clone()).expect("it has a ledger");
        change(&mut ledger.spec);
        self.cluster.apply_ledger(ledger);
    }

    fn start(&mut self, name: &str, node: &str) {
        self.patch(name, json!({"spec": {"nodeName": node}}));
        self.change(node, |spec| {
            for held in spec.reservations.iter_mut().filter(|held| held.id == name) {
                held.pod = Some(PodRef { name: name.into(), uid: name.into() });
            }
        });
    }

    pub fn end(&mut self, name: &str) {
        let pod = self.pods.remove(name).unwrap_or_default();
        self.cluster.remove_pod(pod["metadata"]["uid"].as_str().unwrap_or(name));
        for node in self.cluster.holders(name).to_vec() {
            self.change(&node, |spec| spec.reservations.retain(|held| held.id != name));
        }
    }

    pub fn budget(&mut self, name: &str, pods: &[&str], allowed: i32) {
        self.budget_with(name, pods, json!({"status": {"disruptionsAllowed": allowed}}));
    }

    pub fn budget_with(&mut self, name: &str, pods: &[&str], patch: Value) {
        let selector = json!({"matchExpressions": [{"key": "name", "operator": "In", "values": pods}]});
        let mut budget =
            json!({"metadata": {"namespace": "ns", "name": name}, "spec": {"selector": selector}});
        merge(&mut budget, patch);
        self.cluster.apply(&object::<PodDisruptionBudget>(budget));
    }

    /// One pass a second. A pod that is reserved starts at once, unless its memory is lent.
    pub fn pass(&mut self, seconds: i64) {
        for _ in 0..seconds {
            self.pass_evicting(usize::MAX);
        }
    }

    /// The leader stops after this many evictions.
    pub fn pass_evicting(&mut self, most: usize) {
        self.second += 1;
        for action in self.planner.pass(&mut self.cluster.snapshot(), &self.settings, at(self.second)) {
            match action {
                Action::Edit { node, edit } => self.write(&node, edit),
                Action::Preempt(preempt) => {
                    preempt.victims.iter().take(most).for_each(|pod| self.evict(&pod.name))
                }
                Action::Verify(check) => self.write(&check.node, Edit::Drop { id: check.id }),
                Action::Evict { pod, notice } => {
                    self.notices.insert(pod.name.clone(), notice.message);
                    self.evict(&pod.name)
                }
                Action::ShowResize { pod, condition } => {
                    self.resized
                        .insert(pod.name.clone(), format!("{:?} {}", condition.reason, condition.message));
                }
                Action::ShowAwake { pod, condition } => {
                    self.awake
                        .insert(pod.name.clone(), format!("{:?} {}", condition.reason, condition.message));
                }
                Action::PatchPod(patch) => {
                    self.told.extend(patch.condition.map(|it| (patch.pod.name.clone(), it.message)))
                }
                Action::CreatePlaceholder(it) => {
                    self.pods.insert(it.name.clone(), it.manifest);
                    self.patch(&it.name, json!({"metadata": {"name": it.name, "uid": format!("{}@{}", it.name, self.second), "creationTimestamp": at(self.second)}}));
                }
                Action::DeletePlaceholder(pod) => self.end(&pod.name),
                _ => {}
            }
        }
    }

    /// Declares the pool `t4`, with cards of 16 GiB and 8 CPUs a node, and puts every node in it.
    pub fn with_pool(mut self, cards: u8) -> Self {
        let (name, model, node_selector) =
            ("t4".into(), "Tesla T4".into(), [("pool".into(), "t4".into())].into());
        self.settings.tolerations =
            serde_json::from_value(json!([{"key": "vramshare.io/pool", "operator": "Exists"}]))
                .expect("they are tolerations");
        self.settings.pools.push(Pool {
            name,
            node_selector,
            model,
            card_memory: Mib::gib(16),
            cards,
            cpu_milli: Some(8000),
            ..Default::default()
        });
        for name in self.cluster.nodes().map(|node| node.name.clone()).collect::<Vec<_>>() {
            self.join(&name);
        }
        self
    }

    /// A Node of the pool. It has no ledger unless it had one.
    pub fn join(&mut self, name: &str) {
        let labels =
            json!({"vramshare.io/invite-only": "true", "pool": "t4", "kubernetes.io/hostname": name});
        self.cluster.apply_node(&node(name, json!({"metadata": {"labels": labels}})));
    }

    pub fn placeholders(&self) -> Vec<&Value> {
        self.cluster.pods().placeholders().keys().map(|name| &self.pods[name]).collect()
    }

    /// As in "a0", or "" for a pod that has no card.
    pub fn card_of(&self, name: &str) -> String {
        let held = self.cluster.nodes().flat_map(|node| node.written()).filter(|held| held.id == name);
        held.flat_map(|held| held.cards.keys()).map(|uuid| &uuid["GPU-".len()..]).collect()
    }

    /// Returns whether the ledger took it.
    fn store(&mut self, node: &str, edit: &Edit) -> bool {
        let write = self.cluster.prepare(node, std::slice::from_ref(edit), at(self.second));
        self.ledger_writes += usize::from(write.ledger.is_some());
        write.ledger.into_iter().for_each(|ledger| self.cluster.apply_ledger(ledger));
        self.cluster.let_go(node, [edit]);
        write.accepted == [true]
    }

    fn write(&mut self, node: &str, edit: Edit) {
        let is_accepted = self.store(node, &edit);
        let spec = self.cluster.node(node).and_then(|node| node.spec());
        let is_held =
            spec.is_some_and(|spec| spec.reservation(edit.id()).is_some_and(|it| spec.awaits_loans(it)));
        if matches!(edit, Edit::Reserve { .. }) && is_accepted && !is_held {
            self.start(edit.id(), node);
        }
    }

    fn evict(&mut self, name: &str) {
        self.evicted.push(name.into());
        self.patch(name, json!({"metadata": {"deletionTimestamp": at(self.second + 30)}}));
    }

    /// Lets the victims be chosen and end, and returns them.
    pub fn preempt(&mut self) -> Vec<String> {
        self.pass(5);
        let mut evicted = std::mem::take(&mut self.evicted);
        evicted.iter().for_each(|name| self.end(name));
        self.pass(3);
        assert_eq!(self.evicted, [""; 0], "more were evicted after {evicted:?}");
        evicted.sort();
        evicted
    }

    pub fn runs(&self, name: &str) -> bool {
        !self.cluster.holders(name).is_empty()
    }

    /// Each as in "big GPU-a0".
    pub fn claims(&self) -> Vec<String> {
        let show = |claim: &CardClaim| {
            claim.cards.keys().fold(claim.name.clone(), |text, uuid| format!("{text} {uuid}"))
        };
        self.cluster.nodes().flat_map(|node| node.claims()).map(show).collect()
    }
}
