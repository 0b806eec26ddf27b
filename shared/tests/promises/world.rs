//! Everything around the replicas: users, and time.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use k8s_openapi::{
    api::core::v1::{Node, Pod},
    apimachinery::pkg::apis::meta::v1::Time,
};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IteratorRandom};
use serde_json::{Value, json};
use vramshare_shared::{
    Settings, SignedDuration, Timestamp,
    api::{GpuNode, Reservation},
    cluster::PodFacts,
    enforcement::Enforcement,
};

use crate::{
    api::Store,
    nodes::Admitting,
    replica::{Fate, Replica},
    scheduler::is_never_tried,
    support::{ABSENT, at, ledger, merge, node},
};

pub const GROUP_SIZE: usize = 3;
pub const NODES: [(&str, &[u64]); 4] =
    [("one", &[16]), ("solo", &[24]), ("pair", &[16, 16]), ("odd", &[8, 16, 24])];

/// What a run has exercised.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub pods_run: usize,
    pub refused: usize,
    pub evicted: usize,
    pub members_run: usize,
    pub preempted: usize,
    pub moved: usize,
    pub binds_denied: usize,
    pub held_at_gate: usize,
    /// The holds that lasted long enough to need a reason.
    pub late_holds: usize,
}

pub struct World {
    pub compare_and_swap: bool,
    pub settings: Settings,
    pub now: Timestamp,
    pub ledgers: Store<GpuNode>,
    pub nodes: Store<Node>,
    pub pods: Store<Pod>,
    /// Admitted, and not yet stored.
    pub arriving: Vec<Pod>,
    /// The truth: by pod, its node and what its containers were given. It is also the agents' record.
    pub running: BTreeMap<String, (String, Reservation)>,
    /// The running pods that use more than their share, and those that ever did.
    pub greedy: BTreeSet<String>,
    pub once_greedy: BTreeSet<String>,
    /// The groups of which all members have held a reservation at one time.
    pub whole_groups: BTreeSet<String>,
    /// Each victim, with what it held.
    pub preempted: Vec<(PodFacts, Option<Reservation>)>,
    pub tally: Tally,
    /// A promise that was seen to break in the middle of a step.
    pub broken: Option<String>,
    /// By node, the pod for which its kubelet waits on the agent.
    pub admitting: BTreeMap<String, Admitting>,
    /// By id and time, the calm seconds for which each hold has lasted.
    pub holds: BTreeMap<(String, Timestamp), u32>,
    pub replicas: Vec<Replica>,
    pub random: StdRng,
    created: usize,
}

/// Whether a disruption budget forbids the pod's eviction.
pub fn is_protected(pod: &str) -> bool {
    pod.ends_with(['0', '3', '6'])
}

impl World {
    pub fn new(seed: u64, compare_and_swap: bool) -> Self {
        let mut world = Self {
            compare_and_swap,
            settings: Settings {
                enforcement: Enforcement::Evict,
                preemption: !seed.is_multiple_of(3),
                claim_after: Some(SignedDuration::from_secs(60)),
                ..Default::default()
            },
            now: at(0),
            ledgers: Store::default(),
            nodes: Store::default(),
            pods: Store::default(),
            arriving: Vec::new(),
            running: BTreeMap::new(),
            greedy: BTreeSet::new(),
            once_greedy: BTreeSet::new(),
            whole_groups: BTreeSet::new(),
            preempted: Vec::new(),
            tally: Tally::default(),
            broken: None,
            admitting: BTreeMap::new(),
            holds: BTreeMap::new(),
            replicas: Vec::new(),
            random: StdRng::seed_from_u64(seed),
            created: 0,
        };
        for (name, sizes) in NODES {
            world.nodes.put(node(name, json!({})));
            world.ledgers.put(ledger(name, sizes));
        }
        world.replicas = vec![Replica::started(&world), Replica::started(&world)];
        world.calm_round();
        world
    }

    pub fn facts(&self) -> Vec<PodFacts> {
        self.pods.objects.values().map(PodFacts::of).collect()
    }

    fn with_replica(&mut self, which: usize, step: impl FnOnce(&mut Replica, &mut Self)) {
        let mut replica = std::mem::take(&mut self.replicas[which]);
        step(&mut replica, self);
        self.replicas[which] = replica;
        self.note_whole_groups();
    }

    pub fn step_at_random(&mut self) {
        let which = self.random.random_range(0..2);
        let (node, _) = NODES[self.random.random_range(0..NODES.len())];
        let pod = self.pods.objects.keys().choose(&mut self.random).cloned().unwrap_or_default();
        let (kind, events) = (self.random.random_range(0..3), self.random.random_range(1..20));
        let fate = [Fate::Lost, Fate::AnswerLost]
            .get(self.random.random_range(0..12))
            .copied()
            .unwrap_or(Fate::Answered);
        match self.random.random_range(0..1000) {
            0..35 => self.create(which),
            35..250 => self.with_replica(which, |replica, world| replica.watch(world, kind, events)),
            250..350 => self.with_replica(which, |replica, world| replica.send(world)),
            350..480 => self.with_replica(which, |replica, world| replica.land(world, fate)),
            480..540 => self.with_replica(which, |replica, world| replica.plan(world)),
            540..690 => self.with_replica(which, |replica, world| replica.act(world)),
            690..740 => self.arrive(fate != Fate::Lost),
            740..840 => self.schedule(&pod, false),
            840..873 => self.run_node(node, kind != 0, false),
            873..880 => self.change_usage(),
            880..905 => self.pods.delete(&pod),
            905..985 => self.now += SignedDuration::from_millis(self.random.random_range(0..2000)),
            985..993 => self.cordon(node, kind == 0),
            993..995 => self.ledgers.delete(node),
            995..997 => self.now += SignedDuration::from_secs(40),
            _ => self.replicas[which] = Replica::started(self),
        }
    }

    pub fn restart_leader(&mut self) {
        self.replicas[0] = Replica::started(self);
    }

    fn create(&mut self, which: usize) {
        let priority = [0, 0, 100, 1000][self.random.random_range(0..4)];
        if self.random.random_bool(0.08) {
            let spec = json!({"priority": priority, "schedulerName": ABSENT});
            self.create_patched(which, json!({"spec": spec}), &json!({"vramshare.io/gpu-mem": "8Gi"}));
        } else {
            self.create_with(which, priority);
        }
    }

    /// Returns the names of the pods.
    pub fn create_with(&mut self, which: usize, priority: i32) -> Vec<String> {
        let size = json!({"vramshare.io/gpu-mem": format!("{}Gi", self.random.random_range(1..=12))});
        let mut group = json!({"vramshare.io/group": format!("g{}", self.created), "vramshare.io/group-size": GROUP_SIZE.to_string()});
        let (annotations, limits, count) = match self.random.random_range(0..12) {
            0 => (json!({"vramshare.io/fraction": "0.5"}), json!({}), 1),
            1 => (json!({"vramshare.io/fraction": "1"}), json!({}), 1),
            2 => (json!({"vramshare.io/cards": "2"}), size, 1),
            3 => (group, size, GROUP_SIZE),
            4 => {
                merge(&mut group, json!({"vramshare.io/group-allows": "shared-cards"}));
                (group, size, GROUP_SIZE)
            }
            _ => (json!({}), size, 1),
        };
        (0..count).map(|_| self.create_one(which, priority, &annotations, &limits)).collect()
    }

    pub fn create_one(&mut self, which: usize, priority: i32, annotations: &Value, limits: &Value) -> String {
        self.create_patched(
            which,
            json!({"metadata": {"annotations": annotations}, "spec": {"priority": priority}}),
            limits,
        )
    }

    pub fn create_patched(&mut self, which: usize, patch: Value, limits: &Value) -> String {
        self.created += 1;
        let id = format!("p{:03}", self.created);
        let labels = json!({"app": id, "protected": is_protected(&id).to_string()});
        let metadata = json!({"name": id, "uid": id, "namespace": "ns", "labels": labels});
        let containers = json!([{"name": "main", "resources": {"limits": limits}}]);
        let mut pod =
            json!({"metadata": metadata, "spec": {"restartPolicy": "Never", "containers": containers}});
        merge(&mut pod, patch);
        self.with_replica(which, |replica, world| replica.admit(world, &id, pod));
        id
    }

    /// A running pod leaves its share, or returns to it.
    pub fn change_usage(&mut self) {
        if let Some(pod) =
            self.running.keys().choose(&mut self.random).filter(|pod| !self.greedy.remove(*pod))
        {
            self.greedy.insert(pod.to_owned());
            self.once_greedy.insert(pod.to_owned());
        }
    }

    pub fn evict(&mut self, pod: &str) {
        if self.pods.objects.get(pod).is_some_and(|pod| PodFacts::of(pod).is_replica) {
            self.tally.moved += 1;
            return self.pods.delete(pod);
        }
        if !self.once_greedy.contains(pod) {
            self.broken = Some(format!("{pod} was evicted, and never left its share"));
        }
        if !is_protected(pod) && self.pods.objects.contains_key(pod) {
            self.pods.delete(pod);
            self.tally.evicted += 1;
        }
    }

    pub fn preempt(&mut self, waiter: &PodFacts, victim: &str) {
        let Some(victim) = self.pods.objects.get(victim).map(PodFacts::of) else { return };
        if !self.settings.preemption
            || is_never_tried(waiter)
            || victim.priority >= waiter.priority
            || is_protected(&victim.name)
        {
            self.broken = Some(format!("{} may not be preempted by {}", victim.name, waiter.name));
        }
        self.pods.delete(&victim.name);
        self.tally.preempted += 1;
        let held = self.running.get(&victim.name).map(|(_, held)| held.clone());
        self.preempted.push((victim, held));
    }

    fn note_whole_groups(&mut self) {
        let ledgers = self.ledgers.objects.values().flat_map(|ledger| &ledger.spec.reservations);
        let pods = ledgers
            .filter(|held| !held.is_withdrawn())
            .unique_by(|held| &held.id)
            .filter_map(|held| self.pods.objects.get(&held.id));
        let groups =
            pods.filter_map(|pod| pod.metadata.annotations.as_ref()?.get("vramshare.io/group")).counts();
        self.whole_groups
            .extend(groups.into_iter().filter(|(_, held)| *held == GROUP_SIZE).map(|(name, _)| name.clone()));
    }

    /// One admitted pod is stored, or its create fails.
    fn arrive(&mut self, succeeds: bool) {
        let Some(at) = (0..self.arriving.len()).choose(&mut self.random) else { return };
        let mut pod = self.arriving.remove(at);
        if succeeds {
            pod.metadata.creation_timestamp = Some(Time(self.now));
            self.pods.put(pod);
        }
    }

    pub fn cordon(&mut self, node: &str, cordoned: bool) {
        self.nodes.change(node, |node| node.spec.get_or_insert_default().unschedulable = Some(cordoned));
    }

    /// A second in which nothing goes wrong, with one leader.
    pub fn calm_round(&mut self) {
        self.now += SignedDuration::from_secs(1);
        for which in 0..2 {
            self.with_replica(which, |replica, world| {
                replica.catch_up(world);
                if which == 0 {
                    replica.plan(world);
                }
                while replica.is_busy() {
                    replica.act(world);
                    replica.send(world);
                    replica.land(world, Fate::Answered);
                }
            });
        }
        while !self.arriving.is_empty() {
            self.arrive(true);
        }
        NODES.iter().for_each(|(node, _)| self.run_node(node, true, true));
        let unbound = self.pods.objects.values().filter(|pod| pod.spec.as_ref().unwrap().node_name.is_none());
        for pod in unbound.map(PodFacts::of).sorted_by_key(PodFacts::queue_key) {
            self.schedule(&pod.name, true);
        }
        self.broken = self.check_holds().err().or(self.broken.take());
    }

    /// Runs calm rounds until `goal` holds twice in a row, for ten minutes at most. In the second round the replicas
    /// have seen all that the first one did.
    pub fn settle(
        &mut self,
        always: fn(&Self) -> Result<(), String>,
        goal: impl Fn(&Self) -> Result<(), String>,
    ) -> Result<(), String> {
        let mut held_before = false;
        for _ in 0..600 {
            self.calm_round();
            always(self)?;
            let holds = goal(self).is_ok();
            if holds && held_before {
                break;
            }
            held_before = holds;
        }
        goal(self)
    }

    pub fn delete_all_pods(&mut self) {
        self.pods.objects.keys().cloned().collect::<Vec<_>>().iter().for_each(|pod| self.pods.delete(pod));
    }
}
