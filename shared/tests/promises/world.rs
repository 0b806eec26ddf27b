//! Everything around the replicas: users, the scheduler, the kubelets and their agents, and time.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::{Node, Pod, PodCondition},
    apimachinery::pkg::apis::meta::v1::Time,
};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IteratorRandom};
use serde_json::json;
use vramshare_shared::{
    Fraction, Mib, Settings, SignedDuration, Timestamp,
    cluster::{NodeFacts, PodFacts, Sharing},
    ledger::{Arrival, GpuNode, PodRef, Reservation},
    names::label,
    request::{Amount, Group, Request},
    text::digest,
};

use crate::{
    api::Store,
    replica::{Fate, Replica},
    support::{at, gib, ledger, node},
};

pub const NODES: [(&str, &[u64]); 4] =
    [("one", &[16]), ("solo", &[24]), ("pair", &[16, 16]), ("odd", &[8, 16, 24])];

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
    pub pods_run: usize,
    replicas: Vec<Replica>,
    random: StdRng,
    created: usize,
}

/// Whether one of a pod's three terms matches a node.
pub fn affinity_matches(pod: &Sharing, name: &str, node: &NodeFacts) -> bool {
    let has = |key: &str| node.labels.contains_key(key);
    (pod.steering.pin.as_deref() == Some(name) && !has(&label::revoked(&pod.id)))
        || has(&label::invited(&pod.id))
        || (pod.steering.open && !has(label::INVITE_ONLY))
}

/// A scheduling rule that the picker does not know: some pods cannot run on one of the nodes.
pub fn scheduler_allows(pod: &str, node: &str) -> bool {
    NODES.get(digest([pod]) as usize % 11).is_none_or(|(barred, _)| *barred != node)
}

impl World {
    pub fn new(seed: u64, compare_and_swap: bool) -> Self {
        let mut world = Self {
            compare_and_swap,
            settings: Settings { strict: seed.is_multiple_of(4), ..Default::default() },
            now: at(0),
            ledgers: Store::default(),
            nodes: Store::default(),
            pods: Store::default(),
            arriving: Vec::new(),
            running: BTreeMap::new(),
            pods_run: 0,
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
            840..870 => self.run_node(node),
            870..880 => self.start_ahead(node),
            880..905 => self.pods.delete(&pod),
            905..985 => self.now += SignedDuration::from_millis(self.random.random_range(0..2000)),
            985..993 => self.cordon(node, kind == 0),
            993..995 => self.ledgers.delete(node),
            995..997 => self.now += SignedDuration::from_secs(40),
            _ => self.replicas[which] = Replica::started(self),
        }
    }

    fn create(&mut self, which: usize) {
        let size = self.random.random_range(1..=12);
        let half = Amount::Fraction(Fraction::from_millionths(500_000).unwrap());
        let group = Some(Group { name: format!("g{}", self.created), size: 3 });
        let (request, count) = match self.random.random_range(0..12) {
            0 => (Request::of(half), 1),
            1 => (Request::of(Amount::Whole), 1),
            2 => (Request { cards: 2, ..gib(size) }, 1),
            3 => (Request { group, ..gib(size) }, 3),
            _ => (gib(size), 1),
        };
        for _ in 0..count {
            self.created += 1;
            let id = format!("p{:03}", self.created);
            self.with_replica(which, |replica, world| replica.admit(world, &id, request.clone()));
        }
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

    fn cordon(&mut self, node: &str, cordoned: bool) {
        self.nodes.change(node, |node| node.spec.get_or_insert_default().unschedulable = Some(cordoned));
    }

    fn schedule(&mut self, name: &str) {
        let Some(pod) = self.pods.objects.get(name).map(PodFacts::of).filter(|pod| pod.node.is_none()) else {
            return;
        };
        let (sharing, pods) = (pod.sharing.as_ref().unwrap(), self.facts());
        let fits = |(name, node): &(&String, &Node)| {
            let node = NodeFacts::of(node);
            let bound = pods.iter().filter(|other| other.node.as_ref() == Some(name));
            let charged: Mib = bound.map(|other| other.sharing.as_ref().unwrap().charged).sum();
            affinity_matches(sharing, name, &node)
                && !node.cordoned
                && scheduler_allows(&pod.name, name)
                && node.published[0][1] >= Some((charged + sharing.charged).bytes())
        };
        let chosen =
            self.nodes.objects.iter().filter(fits).choose(&mut self.random).map(|(name, _)| name.clone());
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

    /// The agent starts the reservations of pods that the kubelet has not got to.
    fn start_ahead(&mut self, node: &str) {
        for pod in self.facts().iter().filter(|pod| pod.node.as_deref() == Some(node)) {
            self.ledgers.change(node, |ledger| ledger.spec.start_reserved(&arrival(pod)).is_some());
        }
    }

    /// The node stops deleted pods, restores a lost ledger, and admits the pods bound to it.
    fn run_node(&mut self, node: &str) {
        if !self.ledgers.objects.contains_key(node) {
            let mut restored = ledger(node, NODES.iter().find(|(name, _)| *name == node).unwrap().1);
            let started = self.running.values().filter(|(on, _)| on == node);
            restored.spec.reservations = started.map(|(_, held)| held.clone()).collect();
            self.ledgers.put(restored);
        }
        self.running.retain(|pod, (on, _)| on != node || self.pods.objects.contains_key(pod));
        self.ledgers.change(node, |ledger| {
            ledger
                .spec
                .reservations
                .retain(|held| held.uid().is_none_or(|uid| self.pods.objects.contains_key(uid)));
        });

        let here: Vec<_> = self.facts().into_iter().filter(|pod| pod.node.as_deref() == Some(node)).collect();
        for pod in here.iter().filter(|pod| !self.running.contains_key(&pod.name)).collect::<Vec<_>>() {
            let arrival = arrival(pod);
            let is_bound = |held: &Reservation| here.iter().any(|pod| pod.name == held.id);
            match self.ledgers.change(node, |ledger| ledger.spec.start(&arrival, is_bound, self.now)).unwrap()
            {
                Ok(started) => {
                    self.running.insert(pod.name.clone(), (node.to_owned(), started.reservation));
                    self.pods_run += 1;
                }
                Err(_) => self.pods.delete(&pod.name),
            }
        }
    }

    /// A second in which nothing goes wrong, with one leader.
    fn calm_round(&mut self) {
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
        NODES.iter().for_each(|(node, _)| self.run_node(node));
        let unbound =
            self.pods.objects.iter().filter(|(_, pod)| pod.spec.as_ref().unwrap().node_name.is_none());
        unbound.map(|(name, _)| name.clone()).collect::<Vec<_>>().iter().for_each(|pod| self.schedule(pod));
    }

    /// Runs calm rounds until `goal` holds, for ten minutes at most.
    pub fn settle(
        &mut self,
        always: fn(&Self) -> Result<(), String>,
        goal: fn(&Self) -> Result<(), String>,
    ) -> Result<(), String> {
        for _ in 0..600 {
            self.calm_round();
            always(self)?;
            if goal(self).is_ok() {
                break;
            }
        }
        goal(self)
    }

    pub fn delete_all_pods(&mut self) {
        self.pods.objects.keys().cloned().collect::<Vec<_>>().iter().for_each(|pod| self.pods.delete(pod));
    }
}

fn arrival(pod: &PodFacts) -> Arrival {
    Arrival {
        id: Some(pod.name.clone()),
        namespace: pod.namespace.clone(),
        pod: PodRef { name: pod.name.clone(), uid: pod.uid.clone() },
        request: pod.sharing.as_ref().unwrap().request.clone(),
        hint: Vec::new(),
    }
}
