//! The kubelets and their agents. The agents' decisions are the real ones.

use std::time::Duration;

use itertools::Itertools;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube_core::ResourceExt;
use vramshare_shared::{
    Mib, Timestamp,
    api::{GpuNodeSpec, PodRef, Reservation, Violation, ViolationKind},
    cluster::{NodeFacts, PodFacts},
    ledger::{Arrival, EndedPod},
    names::annotation,
    queue::group_of,
    steering::arrival::{Gate, Starting, start},
};

use crate::{
    scheduler::affinity_matches,
    support::ledger,
    world::{NODES, World},
};

pub struct Admitting {
    pod: String,
    since: Timestamp,
    is_answered: bool,
}

fn arrival(pod: &PodFacts) -> Arrival {
    Arrival {
        id: Some(pod.name.clone()),
        namespace: pod.namespace.clone(),
        pod: PodRef { name: pod.name.clone(), uid: pod.uid.clone() },
        request: (*pod.sharing.as_ref().unwrap().request).clone(),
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

    /// The agent repairs the ledger, and the kubelet admits the pods bound here. Unless `stops_pods`, the processes of
    /// deleted pods run on, and the agent cannot tell whether they do.
    pub fn run_node(&mut self, node: &str, stops_pods: bool, is_calm: bool) {
        if !self.ledgers.objects.contains_key(node) {
            let mut fresh = ledger(node, NODES.iter().find(|(name, _)| *name == node).unwrap().1);
            fresh.spec.restore(self.record(node));
            self.ledgers.put(fresh);
        }
        self.running.retain(|pod, (on, _)| on != node || !stops_pods || self.pods.objects.contains_key(pod));
        let mut spec = self.ledgers.objects[node].spec.clone();
        self.repair(node, &mut spec, stops_pods);
        self.ledgers.change(node, |ledger| ledger.spec = spec);

        // Unless it is calm, other things happen between the agent's answer and the kubelet's check.
        while self.admit_next(node, is_calm)
            && (is_calm || !self.admitting.get(node).is_some_and(|it| it.is_answered))
        {}
    }

    /// One step of the kubelet's admission of pods, which takes them one at a time. False if it has to wait.
    fn admit_next(&mut self, node: &str, is_calm: bool) -> bool {
        if let Some(admitting) = self.admitting.remove(node) {
            return self.go_on(node, admitting, is_calm);
        }
        let queued: Vec<_> =
            self.bound_to(node).into_iter().filter(|pod| !self.running.contains_key(&pod.name)).collect();
        let Some(pod) = queued.first() else { return false };
        let spec = &self.ledgers.objects[node].spec;
        let was_reserved = spec.reservation(&pod.name).is_some();
        let mut uids = spec.reservations.iter().filter_map(Reservation::uid);
        let any_is_ending = uids.any(|uid| !self.pods.objects.contains_key(uid));
        let arrivals: Vec<_> = queued.iter().map(arrival).collect();
        match self
            .ledgers
            .change(node, |ledger| start(&mut ledger.spec, &arrivals[0], &arrivals, self.now))
            .unwrap()
        {
            Ok(held) => {
                self.note_start(pod, node, held);
                let admitting = Admitting { pod: pod.name.clone(), since: self.now, is_answered: false };
                self.admitting.insert(node.to_owned(), admitting);
            }
            Err(why) if was_reserved => {
                self.broken = Some(format!("{} was reserved on {node}, and refused: {why}", pod.name));
                return false;
            }
            // The agent keeps the kubelet waiting.
            Err(_) if any_is_ending => return false,
            Err(_) => self.reject(&pod.name),
        }
        true
    }

    /// The agent waits at the gate, and the kubelet then checks the pod by the Node as it is by that time.
    fn go_on(&mut self, node: &str, mut admitting: Admitting, is_calm: bool) -> bool {
        let Some((stored, (_, held))) =
            self.pods.objects.get(&admitting.pod).zip(self.running.get(&admitting.pod))
        else {
            return true;
        };
        let facts = NodeFacts::of(&self.nodes.objects[node]);
        let counted = self.bound_to(node).into_iter().filter(|pod| self.running.contains_key(&pod.name));
        let charged = counted.map(|pod| pod.sharing.unwrap().charged).sum();
        if admitting.is_answered {
            if !affinity_matches(stored, node, &facts) || charged > facts.gpu_mem() {
                self.reject(&admitting.pod);
            }
            return true;
        }
        let is_annotated =
            stored.annotations().get(annotation::GPU_UUID) == Some(&held.cards.keys().join(","));
        let terms = &PodFacts::of(stored).sharing.unwrap().terms;
        let gate =
            Gate::of(&Starting { id: &admitting.pod, terms, held, is_annotated, charged }, node, &facts);
        admitting.is_answered = self.now.duration_since(admitting.since) >= gate.patience();
        self.tally.held_at_gate += usize::from(!admitting.is_answered && !is_calm);
        let goes_on = admitting.is_answered;
        self.admitting.insert(node.to_owned(), admitting);
        goes_on
    }

    fn reject(&mut self, pod: &str) {
        self.tally.refused += 1;
        self.pods.delete(pod);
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
            held.violation =
                held.violation.take().or(Some(Box::new(seen))).filter(|_| self.greedy.contains(&held.id));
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
