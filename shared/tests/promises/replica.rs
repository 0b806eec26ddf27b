//! One webhook replica: the real decisions, with each request to the API server as a step of its own.

use std::collections::{BTreeMap, VecDeque};

use k8s_openapi::{
    api::{core::v1::PodCondition, policy::v1::PodDisruptionBudget},
    apimachinery::pkg::api::resource::Quantity,
};
use serde_json::{Value, json};
use vramshare_shared::{
    admission::{Admission, Proposal, Step},
    api::annotations,
    cluster::{Cluster, Edit, Outcome, PodFacts, Write, version},
    names,
    plan::{Action, Planner, PodPatch, Preempt, eviction_stands, preemption_stands},
};

use crate::world::World;

/// Each edit, with the admission that waits for it.
type Batch = Vec<(Edit, Option<Admission>)>;

#[derive(Default)]
pub struct Replica {
    pub cluster: Cluster,
    planner: Planner,
    /// How far it has read the logs of ledgers, nodes and pods.
    cursors: [usize; 3],
    /// By node.
    queued: BTreeMap<String, Batch>,
    in_flight: VecDeque<(String, Batch, Write)>,
    actions: VecDeque<Action>,
}

/// What becomes of a write.
#[derive(Clone, Copy, PartialEq)]
pub enum Fate {
    Answered,
    AnswerLost,
    Lost,
}

impl Replica {
    /// Reads up to `events` of one kind.
    pub fn watch(&mut self, world: &World, kind: usize, events: usize) {
        fn next<'a, K>(log: &'a [K], cursor: &mut usize, events: usize) -> &'a [K] {
            let from = std::mem::replace(cursor, log.len().min(cursor.saturating_add(events)));
            &log[from..*cursor]
        }
        let (cluster, cursor) = (&mut self.cluster, &mut self.cursors[kind]);
        match kind {
            0 => next(&world.ledgers.log, cursor, events).iter().for_each(|(name, ledger)| match ledger {
                Some(ledger) => cluster.apply_ledger(ledger.clone()),
                None => cluster.remove_ledger(name),
            }),
            1 => next(&world.nodes.log, cursor, events)
                .iter()
                .flat_map(|(_, node)| node)
                .for_each(|node| cluster.apply_node(node)),
            _ => next(&world.pods.log, cursor, events).iter().for_each(|(uid, pod)| match pod {
                Some(pod) => cluster.apply_pod(PodFacts::of(pod)),
                None => cluster.remove_pod(uid),
            }),
        }
    }

    pub fn catch_up(&mut self, world: &World) {
        (0..3).for_each(|kind| self.watch(world, kind, usize::MAX));
    }

    /// A fresh process lists what is there, and knows nothing of what has been.
    pub fn started(world: &World) -> Self {
        let cursors = [world.ledgers.log.len(), world.nodes.log.len(), world.pods.log.len()];
        let mut replica = Self { cursors, ..Default::default() };
        let budget = json!({"metadata": {"namespace": "ns", "name": "protected"}, "spec": {"selector": {"matchLabels": {"protected": "true"}}}});
        let budget: PodDisruptionBudget = serde_json::from_value(budget).unwrap();
        replica.cluster.apply(&budget);
        world.ledgers.objects.values().for_each(|ledger| replica.cluster.apply_ledger(ledger.clone()));
        world.nodes.objects.values().for_each(|node| replica.cluster.apply_node(node));
        world.pods.objects.values().for_each(|pod| replica.cluster.apply_pod(PodFacts::of(pod)));
        replica
    }

    /// The pod's name is also its UID and its reservation id.
    pub fn admit(&mut self, world: &mut World, id: &str, pod: Value) {
        let proposal = Proposal::read(pod, "ns", &world.settings).unwrap();
        self.carry_on(world, Admission::new(proposal, id, false));
    }

    fn carry_on(&mut self, world: &mut World, mut admission: Admission) {
        match admission.step(&mut self.cluster, &world.settings, world.now, None) {
            Step::ReadLedger { .. } => unreachable!("no pod comes with a ticket"),
            Step::Write { node, edit } => self.queued.entry(node).or_default().push((edit, Some(admission))),
            // A request is denied while the only ledger that could serve it is lost.
            Step::Answer => {
                let admitted = admission.answer(&world.settings).ok();
                world
                    .arriving
                    .extend(admitted.map(|admitted| serde_json::from_value(admitted.object).unwrap()));
            }
        }
    }

    /// Sends the queued edits of each node that has no write in flight.
    pub fn send(&mut self, world: &World) {
        let is_idle = |node: &String, _: &mut _| self.in_flight.iter().all(|(busy, ..)| busy != node);
        for (node, batch) in self.queued.extract_if(.., is_idle).collect::<Vec<_>>() {
            let edits: Vec<_> = batch.iter().map(|(edit, _)| edit.clone()).collect();
            let write = self.cluster.prepare(&node, &edits, world.now);
            self.in_flight.push_back((node, batch, write));
        }
    }

    /// The oldest write in flight reaches the API server.
    pub fn land(&mut self, world: &mut World, fate: Fate) {
        let Some((node, batch, write)) = self.in_flight.pop_front() else { return };
        if let Some(ledger) = write.ledger.filter(|_| fate != Fate::Lost) {
            let live = world.ledgers.version(&node);
            if live.is_none() || (world.compare_and_swap && live != Some(version(&ledger.metadata))) {
                self.refresh(world, &node);
                self.queued.entry(node).or_default().splice(..0, batch);
                return;
            }
            let written = world.ledgers.put(ledger);
            if fate == Fate::Answered {
                self.cluster.apply_ledger(written);
            }
        }
        self.cluster.let_go(&node, batch.iter().map(|(edit, _)| edit));
        for ((_, admission), accepted) in batch.into_iter().zip(write.accepted) {
            let Some(mut admission) = admission else { continue };
            admission.written(match (fate, accepted) {
                (Fate::Answered, true) => Outcome::Written,
                (Fate::Answered, false) => Outcome::Refused,
                _ => Outcome::Unknown,
            });
            self.carry_on(world, admission);
        }
    }

    fn refresh(&mut self, world: &World, node: &str) {
        match world.ledgers.objects.get(node) {
            Some(ledger) => self.cluster.apply_ledger(ledger.clone()),
            None => self.cluster.remove_ledger(node),
        }
    }

    /// Plans a pass. What the last one left undone is lost, but for the oldest few, which may now be stale.
    pub fn plan(&mut self, world: &World) {
        self.actions.truncate(3);
        for action in self.planner.pass(&mut self.cluster.snapshot(), &world.settings, world.now) {
            if let Action::Edit { node, edit: Edit::Reserve { reservation, .. } } = &action {
                self.cluster.hold_reservation(node, reservation);
            }
            match action {
                Action::Edit { node, edit } => self.queued.entry(node).or_default().push((edit, None)),
                action => self.actions.push_back(action),
            }
        }
    }

    pub fn is_busy(&self) -> bool {
        !(self.actions.is_empty() && self.queued.is_empty() && self.in_flight.is_empty())
    }

    pub fn act(&mut self, world: &mut World) {
        match self.actions.pop_front() {
            Some(Action::Verify(check)) => {
                let live = world.pods.objects.get(&check.id).map(PodFacts::of);
                if check.may_drop(live.as_ref()) {
                    self.queued.entry(check.node).or_default().push((Edit::Drop { id: check.id }, None));
                }
            }
            Some(Action::RefreshLedger { node }) => self.refresh(world, &node),
            Some(Action::PatchNode { node, version, labels, resources })
                if world.nodes.version(&node) == Some(version) =>
            {
                world.nodes.change(&node, |node| {
                    labels.into_iter().for_each(|(key, value)| set(&mut node.metadata.labels, &key, value));
                    let status = node.status.as_mut().unwrap();
                    for (name, amount) in resources {
                        set(&mut status.capacity, name, amount.clone().map(Quantity));
                        set(&mut status.allocatable, name, amount.map(Quantity));
                    }
                });
            }
            Some(Action::Evict { pod, .. })
                if eviction_stands(&self.cluster, &world.settings, world.now, &pod) =>
            {
                world.evict(&pod.name);
            }
            // One victim at a time, as a leader can stop after any.
            Some(Action::Preempt(Preempt { waiter, victims, .. }))
                if preemption_stands(&self.cluster, &waiter) =>
            {
                world.preempt(&waiter, &victims[0].name);
            }
            Some(Action::PatchPod(PodPatch { pod, annotations: Some(_), .. }))
                if pod.node.is_none() && world.pods.version(&pod.name) != Some(pod.version) => {}
            Some(Action::PatchPod(PodPatch { pod, annotations, condition, .. })) => {
                world.pods.change(&pod.name, |live| {
                    if let Some(annotations) = annotations {
                        annotations::KEYS.iter().for_each(|key| {
                            set(&mut live.metadata.annotations, key, annotations.get(key).cloned())
                        });
                        set(
                            &mut live.metadata.labels,
                            names::label::RESERVATION,
                            pod.id().map(str::to_owned),
                        );
                    }
                    if let Some(new) = condition {
                        let conditions =
                            live.status.get_or_insert_default().conditions.get_or_insert_default();
                        conditions.retain(|old| old.type_ != names::CONDITION);
                        conditions.push(PodCondition {
                            type_: names::CONDITION.into(),
                            status: if new.is_reserved() { "True" } else { "False" }.into(),
                            reason: Some(format!("{:?}", new.reason)),
                            message: Some(new.message),
                            ..Default::default()
                        });
                    }
                });
            }
            _ => {}
        }
    }
}

fn set<V>(map: &mut Option<BTreeMap<String, V>>, key: &str, value: Option<V>) {
    match value {
        Some(value) => map.get_or_insert_default().insert(key.to_owned(), value),
        None => map.get_or_insert_default().remove(key),
    };
}
