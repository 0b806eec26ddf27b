//! The kubelets and their agents. The agents' decisions are the real ones.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use vramshare_shared::{
    Mib,
    cluster::PodFacts,
    ledger::{Arrival, EndedPod, GpuNodeSpec, PodRef, Reservation, Violation, ViolationKind},
    queue::group_of,
};

use crate::{
    support::ledger,
    world::{NODES, World},
};

fn arrival(pod: &PodFacts) -> Arrival {
    Arrival {
        id: Some(pod.name.clone()),
        namespace: pod.namespace.clone(),
        pod: PodRef { name: pod.name.clone(), uid: pod.uid.clone() },
        request: pod.sharing.as_ref().unwrap().request.clone(),
        hint: Vec::new(),
    }
}

impl World {
    pub fn bound_to(&self, node: &str) -> Vec<PodFacts> {
        let here = self
            .pods
            .objects
            .values()
            .filter(|pod| pod.spec.as_ref().unwrap().node_name.as_deref() == Some(node));
        here.map(PodFacts::of).collect()
    }

    /// The agent starts the reservations of pods that the kubelet has not got to.
    pub fn start_ahead(&mut self, node: &str) {
        let has_several_cards = NODES.iter().any(|(name, cards)| *name == node && cards.len() > 1);
        for pod in self.bound_to(node).into_iter().filter(|_| has_several_cards) {
            self.ledgers.change(node, |ledger| ledger.spec.start_reserved(&arrival(&pod)).is_some());
        }
    }

    /// The agent repairs the ledger, and the kubelet admits the pods bound here. Unless `stops_pods`, the processes of
    /// deleted pods run on, and the agent cannot tell whether they do.
    pub fn run_node(&mut self, node: &str, stops_pods: bool) {
        if !self.ledgers.objects.contains_key(node) {
            let mut fresh = ledger(node, NODES.iter().find(|(name, _)| *name == node).unwrap().1);
            fresh.spec.restore(self.record(node));
            self.ledgers.put(fresh);
        }
        self.running.retain(|pod, (on, _)| on != node || !stops_pods || self.pods.objects.contains_key(pod));
        let mut spec = self.ledgers.objects[node].spec.clone();
        self.repair(node, &mut spec, stops_pods);
        self.ledgers.change(node, |ledger| ledger.spec = spec);

        let here = self.bound_to(node);
        for pod in here.iter().filter(|pod| !self.running.contains_key(&pod.name)).collect::<Vec<_>>() {
            let is_bound = |held: &Reservation| here.iter().any(|pod| pod.name == held.id);
            let spec = &self.ledgers.objects[node].spec;
            let was_reserved = spec.reservation(&pod.name).is_some();
            let any_is_ending = spec
                .reservations
                .iter()
                .filter_map(Reservation::uid)
                .any(|uid| !self.pods.objects.contains_key(uid));
            match self
                .ledgers
                .change(node, |ledger| ledger.spec.start(&arrival(pod), is_bound, self.now))
                .unwrap()
            {
                Ok(started) => self.note_start(pod, node, started.reservation),
                Err(why) if was_reserved => {
                    self.broken = Some(format!("{} was reserved on {node}, and refused: {why}", pod.name))
                }
                // The agent keeps the kubelet waiting.
                Err(_) if any_is_ending => return,
                Err(_) => {
                    self.tally.refused += 1;
                    self.pods.delete(&pod.name);
                }
            }
        }
    }

    fn record(&self, node: &str) -> impl Iterator<Item = &Reservation> {
        self.running.values().filter(move |(on, _)| on == node).map(|(_, held)| held)
    }

    fn repair(&self, node: &str, spec: &mut GpuNodeSpec, sees_processes: bool) {
        if self.compare_and_swap {
            spec.restore(self.record(node));
        }
        spec.release(|uid| {
            let has_processes = sees_processes.then(|| self.running.contains_key(uid));
            let pod = EndedPod {
                age: Duration::from_secs(2),
                has_vanished: true,
                has_processes,
                is_listed: Some(false),
            };
            (!self.pods.objects.contains_key(uid)).then(|| pod.ending())
        });
        for held in &mut spec.reservations {
            let card = held.cards.keys().next().unwrap().clone();
            let seen = Violation {
                kind: ViolationKind::OverShare,
                card,
                used_mib: Mib::gib(99),
                seen_at: MicroTime(self.now),
            };
            held.violation = held.violation.take().or(Some(seen)).filter(|_| self.greedy.contains(&held.id));
        }
    }

    fn note_start(&mut self, pod: &PodFacts, node: &str, held: Reservation) {
        self.running.insert(pod.name.clone(), (node.to_owned(), held));
        self.tally.pods_run += 1;
        if let Some(group) = group_of(pod) {
            self.tally.members_run += 1;
            if !self.whole_groups.contains(&group.name) {
                self.broken = Some(format!("{} runs, and its group never had room for all", pod.name));
            }
        }
    }
}
