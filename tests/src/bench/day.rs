//! A day of one pool, in simulated time. Admission and the reconciler's passes are the real code. The autoscaler, the
//! controllers and the nodes are stand-ins, and every write lands at once.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow};
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, from_value, json};
use vramshare_shared::Pool;
use vramshare_shared::admission::{Admission, Proposal, Step};
use vramshare_shared::api::PodRef;
use vramshare_shared::cluster::{Cluster, Edit, Outcome, PodFacts};
use vramshare_shared::names::{POOL_TAINT, resource};
use vramshare_shared::plan::{Action, Planner};
use vramshare_shared::synthetic::SyntheticNode;
use vramshare_shared::{Mib, Settings, SignedDuration, Timestamp};

// Times are in seconds.
pub const DAY: i64 = 86_400;
const STEP: i64 = 5;
/// From a node's order until it serves. It is paid for from the order.
const BOOT: i64 = 180;
/// For how long a node must be empty to be removed.
const UNNEEDED: i64 = 300;
/// From a pod's bind until it is ready.
const START: i64 = 30;
const CARDS: u64 = 4;
const CARD_GIB: u64 = 16;

/// A controller with one pod.
pub struct Workload {
    pub arrives: i64,
    pub leaves: i64,
    pub gib: u64,
    pub is_job: bool,
}

#[derive(Default)]
pub struct Bill {
    pub node_hours: f64,
    /// At each moment, the running pods' memory over a node's, rounded up.
    pub least_node_hours: f64,
    pub moves: usize,
    pub mean_wait: f64,
}

struct LivePod {
    workload: usize,
    object: Value,
    bound_at: Option<i64>,
}

#[derive(Default)]
struct Day<'a> {
    workloads: &'a [Workload],
    cluster: Cluster,
    settings: Settings,
    planner: Planner,
    second: i64,
    /// By id, which is also the pod's name and UID.
    pods: BTreeMap<String, LivePod>,
    /// When each node that is on order will serve.
    booting: Vec<i64>,
    /// By node: when it last had a pod.
    used_at: BTreeMap<String, i64>,
    names_given: usize,
    bill: Bill,
}

/// `workloads` are in the order of their arrival.
pub fn live(workloads: &[Workload], consolidate: bool) -> Result<Bill> {
    let (node_selector, card_memory) = ([("pool".into(), "t4".into())].into(), Mib::gib(CARD_GIB));
    let pool = Pool {
        name: "t4".into(),
        node_selector,
        model: "T4".into(),
        card_memory,
        cards: CARDS as u8,
        ..Default::default()
    };
    let settings = Settings {
        pools: vec![pool],
        consolidate,
        consolidate_after: SignedDuration::from_mins(5),
        tolerations: from_value(json!([{"key": POOL_TAINT, "operator": "Exists"}]))?,
        ..Default::default()
    };
    let (mut day, mut coming) =
        (Day { workloads, settings, ..Default::default() }, (0..workloads.len()).peekable());
    while day.second < DAY {
        day.second += STEP;
        day.tend_pods()?;
        while let Some(workload) = coming.next_if(|at| workloads[*at].arrives <= day.second) {
            day.create(workload)?;
        }
        day.reconcile()?;
        day.autoscale()?;
        day.count();
    }
    Ok(day.bill)
}

impl Day<'_> {
    fn now(&self) -> Timestamp {
        Timestamp::UNIX_EPOCH + SignedDuration::from_secs(DAY + self.second)
    }

    fn name(&mut self) -> String {
        self.names_given += 1;
        format!("n{:05}", self.names_given)
    }

    fn count(&mut self) {
        let (running, waiting): (Vec<_>, Vec<_>) = self.pods.values().partition(|pod| pod.bound_at.is_some());
        let gib: u64 = running.iter().map(|pod| self.workloads[pod.workload].gib).sum();
        let hours = STEP as f64 / 3600.0;
        self.bill.node_hours += hours * (self.used_at.len() + self.booting.len()) as f64;
        self.bill.least_node_hours += hours * gib.div_ceil(CARDS * CARD_GIB) as f64;
        self.bill.mean_wait += (STEP as usize * waiting.len()) as f64 / self.workloads.len() as f64;
    }

    fn create(&mut self, workload: usize) -> Result<()> {
        let (id, now, Workload { gib, is_job, .. }) = (self.name(), self.now(), &self.workloads[workload]);
        let (kind, owner) = (if *is_job { "Job" } else { "ReplicaSet" }, workload.to_string());
        let owner =
            json!({"apiVersion": "v1", "kind": kind, "name": owner, "uid": owner, "controller": true});
        let object = json!({
            "metadata": {"name": id, "uid": id, "namespace": "day", "creationTimestamp": now, "ownerReferences": [owner]},
            "spec": {"containers": [{"name": "main", "resources": {"limits": {resource::GPU_MEM: format!("{gib}Gi")}}}]},
        });
        let mut admission = Admission::new(Proposal::read(object, "day", &self.settings)?, &id, false);
        while let Step::Write { node, edit } = admission.step(&mut self.cluster, &self.settings, now, None) {
            admission.written(if self.write(&node, &edit) { Outcome::Written } else { Outcome::Unknown });
        }
        let admitted = admission.answer(&self.settings)?;
        self.pods.insert(id.clone(), LivePod { workload, object: admitted.object, bound_at: None });
        let tried = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable"});
        match admitted.booking.and_then(|booking| booking.node) {
            Some(node) => self.bind(&id, &node),
            None => self.patch(&id, json!({"status": {"conditions": [tried]}})),
        }
    }

    fn patch(&mut self, id: &str, patch: Value) -> Result<()> {
        let object = &mut self.pods.get_mut(id).context("a pod is missing")?.object;
        json_patch::merge(object, &patch);
        self.cluster.apply_pod(PodFacts::of(&from_value::<Pod>(object.clone())?));
        Ok(())
    }

    fn write(&mut self, node: &str, edit: &Edit) -> bool {
        let write = self.cluster.prepare(node, std::slice::from_ref(edit), self.now());
        write.ledger.into_iter().for_each(|ledger| self.cluster.apply_ledger(ledger));
        self.cluster.let_go(node, [edit]);
        write.accepted == [true]
    }

    fn bind(&mut self, id: &str, node: &str) -> Result<()> {
        self.patch(id, json!({"spec": {"nodeName": node}, "status": {"startTime": self.now()}}))?;
        self.pods.entry(id.into()).and_modify(|pod| pod.bound_at = Some(self.second));
        let mut ledger =
            self.cluster.node(node).and_then(|node| node.ledger.clone()).context("a ledger is missing")?;
        for held in ledger.spec.reservations.iter_mut().filter(|held| held.id == id) {
            held.pod = Some(PodRef { name: id.into(), uid: id.into() });
        }
        self.cluster.apply_ledger(ledger);
        Ok(())
    }

    /// An evicted pod ends within a step.
    fn tend_pods(&mut self) -> Result<()> {
        let ends = |pod: &LivePod| {
            self.workloads[pod.workload].leaves <= self.second
                || !pod.object["metadata"]["deletionTimestamp"].is_null()
        };
        for (id, _) in self.pods.extract_if(.., |_, pod| ends(pod)) {
            self.cluster.remove_pod(&id);
            if let Some(mut ledger) =
                self.cluster.holders(&id).first().and_then(|node| self.cluster.node(node)?.ledger.clone())
            {
                ledger.spec.reservations.retain(|held| held.id != id);
                self.cluster.apply_ledger(ledger);
            }
        }
        let ready = self.pods.iter().filter(|(_, pod)| pod.bound_at == Some(self.second - START));
        for id in ready.map(|(id, _)| id.clone()).collect::<Vec<_>>() {
            self.patch(&id, json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}}))?;
        }
        Ok(())
    }

    fn reconcile(&mut self) -> Result<()> {
        let now = self.now();
        for action in self.planner.pass(&mut self.cluster.snapshot(), &self.settings, now) {
            match action {
                Action::Edit { node, edit }
                    if self.write(&node, &edit) && matches!(edit, Edit::Reserve { .. }) =>
                {
                    self.bind(edit.id(), &node)?
                }
                Action::Evict { pod, .. } => {
                    self.bill.moves += 1;
                    self.patch(&pod.uid, json!({"metadata": {"deletionTimestamp": now}}))?;
                    self.create(self.pods[&pod.uid].workload)?;
                }
                Action::CreatePlaceholder(mut it) => {
                    json_patch::merge(
                        &mut it.manifest,
                        &json!({"metadata": {"name": it.name, "uid": it.name, "creationTimestamp": now}}),
                    );
                    self.cluster.apply_pod(PodFacts::of(&from_value(it.manifest)?));
                }
                Action::DeletePlaceholder(pod) => self.cluster.remove_pod(&pod.uid),
                _ => {}
            }
        }
        Ok(())
    }

    fn autoscale(&mut self) -> Result<()> {
        let (second, mut empty) = (self.second, 0);
        let wanted: u64 = self
            .cluster
            .pods()
            .placeholders()
            .values()
            .map(|it| it.resources.get(resource::NVIDIA_GPU))
            .sum();
        for (name, used_at) in &mut self.used_at {
            let is_vacant =
                self.cluster.node(name).ok_or_else(|| anyhow!("node {name} is missing"))?.is_vacant();
            empty += u64::from(is_vacant);
            *used_at = if is_vacant { *used_at } else { second };
        }
        let lacking = wanted.div_ceil(CARDS).saturating_sub(empty + self.booting.len() as u64);
        self.booting.extend((0..lacking).map(|_| second + BOOT));
        for (name, _) in self.used_at.extract_if(.., |_, used_at| second - *used_at >= UNNEEDED) {
            self.cluster.remove_node(&name);
            self.cluster.remove_ledger(&name);
        }
        for _ in 0..self.booting.extract_if(.., |serves_at| *serves_at <= second).count() {
            let cards = vec![("T4".into(), Mib::gib(CARD_GIB)); CARDS as usize];
            let synthetic = SyntheticNode {
                name: self.name(),
                cpu_milli: 48_000,
                memory: Mib::gib(192),
                max_pods: 110,
                cards,
            };
            let mut node = synthetic.node();
            node.metadata.labels.get_or_insert_default().insert("pool".into(), "t4".into());
            node.spec = from_value(json!({"taints": [{"key": POOL_TAINT, "effect": "NoSchedule"}]}))?;
            self.cluster.apply_node(&node);
            self.cluster.apply_ledger(synthetic.ledger());
            self.used_at.insert(synthetic.name, second);
        }
        Ok(())
    }
}
