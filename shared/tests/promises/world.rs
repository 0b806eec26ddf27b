//! Everything around the replicas: users, the scheduler, and time.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use k8s_openapi::{
    api::core::v1::{Node, Pod, PodCondition},
    apimachinery::pkg::apis::meta::v1::Time,
};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IteratorRandom};
use serde_json::{Value, json};
use vramshare_shared::{
    Mib, Settings, SignedDuration, Timestamp,
    cluster::{NodeFacts, PodFacts, term_matches},
    enforcement::Enforcement,
    ledger::{GpuNode, Reservation},
    queue::group_of,
    text::digest,
};

use crate::{
    api::Store,
    replica::{Fate, Replica},
    support::{at, ledger, node},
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
    replicas: Vec<Replica>,
    pub random: StdRng,
    created: usize,
}

pub fn affinity_matches(pod: &Pod, name: &str, node: &NodeFacts) -> bool {
    let nodes = pod.spec.as_ref().and_then(|spec| spec.affinity.as_ref()?.node_affinity.as_ref()).unwrap();
    let terms =
        &nodes.required_during_scheduling_ignored_during_execution.as_ref().unwrap().node_selector_terms;
    terms.iter().any(|term| term_matches(term, name, &node.labels))
}

/// A scheduling rule that the picker does not know: some pods cannot run on one of the nodes.
pub fn scheduler_allows(pod: &PodFacts, node: &str) -> bool {
    group_of(pod).is_some()
        || NODES.get(digest([&*pod.name]) as usize % 11).is_none_or(|(barred, _)| *barred != node)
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
                strict: seed.is_multiple_of(4),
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
            740..840 => self.schedule(&pod),
            840..865 => self.run_node(node, kind != 0),
            865..873 => self.start_ahead(node),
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
        self.create_with(which, priority);
    }

    /// Returns the names of the pods.
    pub fn create_with(&mut self, which: usize, priority: i32) -> Vec<String> {
        let size = json!({"vramshare.io/gpu-mem": format!("{}Gi", self.random.random_range(1..=12))});
        let group = json!({"vramshare.io/group": format!("g{}", self.created), "vramshare.io/group-size": GROUP_SIZE.to_string()});
        let (annotations, limits, count) = match self.random.random_range(0..12) {
            0 => (json!({"vramshare.io/fraction": "0.5"}), json!({}), 1),
            1 => (json!({"vramshare.io/fraction": "1"}), json!({}), 1),
            2 => (json!({"vramshare.io/cards": "2"}), size, 1),
            3 | 4 => (group, size, GROUP_SIZE),
            _ => (json!({}), size, 1),
        };
        (0..count).map(|_| self.create_one(which, priority, &annotations, &limits)).collect()
    }

    pub fn create_one(&mut self, which: usize, priority: i32, annotations: &Value, limits: &Value) -> String {
        self.created += 1;
        let id = format!("p{:03}", self.created);
        let labels = json!({"app": id, "protected": is_protected(&id).to_string()});
        let metadata =
            json!({"name": id, "uid": id, "namespace": "ns", "labels": labels, "annotations": annotations});
        let containers = json!([{"name": "main", "resources": {"limits": limits}}]);
        let spec = json!({"priority": priority, "restartPolicy": "Never", "containers": containers});
        self.with_replica(which, |replica, world| {
            replica.admit(world, &id, json!({"metadata": metadata, "spec": spec}))
        });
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
        if !self.settings.preemption || victim.priority >= waiter.priority || is_protected(&victim.name) {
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

    fn schedule(&mut self, name: &str) {
        let Some(pod) = self.pods.objects.get(name).map(PodFacts::of).filter(|pod| pod.node.is_none()) else {
            return;
        };
        let charge = |pod: &PodFacts| pod.sharing.as_ref().unwrap().charged;
        let fits = |(name, node): &(&String, &Node)| {
            let node = NodeFacts::of(node);
            let charged = || self.bound_to(name).iter().chain([&pod]).map(charge).sum::<Mib>();
            affinity_matches(&self.pods.objects[&pod.name], name, &node)
                && !node.cordoned
                && scheduler_allows(&pod, name)
                && node.published[0][1] >= Some(charged().bytes())
        };
        let fitting = self.nodes.objects.iter().filter(fits).map(|(name, _)| name.clone()).collect_vec();
        let chosen = fitting.into_iter().choose(&mut self.random);
        let refusal = PodCondition {
            type_: "PodScheduled".into(),
            reason: Some("Unschedulable".into()),
            last_transition_time: Some(Time(self.now)),
            ..Default::default()
        };
        self.pods.change(name, |live| match chosen {
            Some(node) => live.spec.as_mut().unwrap().node_name = Some(node),
            None if pod.unbound().unwrap().unschedulable.is_some() => {}
            None => live.status.get_or_insert_default().conditions.get_or_insert_default().push(refusal),
        });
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
        NODES.iter().for_each(|(node, _)| self.run_node(node, true));
        let unbound = self.pods.objects.values().filter(|pod| pod.spec.as_ref().unwrap().node_name.is_none());
        for pod in unbound.map(PodFacts::of).sorted_by_key(PodFacts::queue_key) {
            self.schedule(&pod.name);
        }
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
