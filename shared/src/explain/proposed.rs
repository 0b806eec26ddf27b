//! Explaining workloads that are not applied yet. Admission reads each, and its pods are then placed one by one in a copy
//! of the cluster, so each sees what the earlier ones took.

use std::sync::Arc;

use itertools::Itertools;
use jiff::Timestamp;
use serde_json::json;

use super::{
    World,
    advice::{advise, no_surge, opt_in},
    answer::{Advice, Answer, Place, Verdict},
    turn::Turn,
    workload::Workload,
};
use crate::{
    Mib, Settings,
    admission::{self, Proposal},
    cluster::{Cluster as Index, Edit, Labels, PodFacts, QuotaUse},
    names::label,
    placement::{Picker, Reason, Refusal},
    queue::{Waiters, WhatIf, forming_group, would_evict},
    request::Denial,
    text::{count, quote, some_of},
};

/// A group's members are all tried at once, so at most this many of one workload are.
const MAX_MEMBERS: usize = 10_000;

/// A workload that admission would let through.
struct Admitted {
    /// Among the answers.
    position: usize,
    first: PodFacts,
    /// `None` for a DaemonSet.
    replicas: Option<usize>,
}

impl Admitted {
    fn pod(&self, number: usize) -> PodFacts {
        self.first.copy(format!("trial{}x{number}", self.position))
    }
}

struct Trial<'a> {
    world: &'a World,
    what_if: WhatIf,
    answers: Vec<Answer>,
    /// What the present workload's placed pods have added to their quota's use.
    charged: Vec<QuotaUse>,
    now: Timestamp,
}

pub(super) fn explain(workloads: &[Workload], world: &World, now: Timestamp) -> Vec<Answer> {
    let mut trial = Trial {
        what_if: WhatIf::new(&world.index, world.settings.policy, now),
        world,
        answers: Vec::new(),
        charged: Vec::new(),
        now,
    };
    let mut admitted = Vec::new();
    for (position, workload) in workloads.iter().enumerate() {
        let (kind, name, namespace) =
            (workload.kind.clone(), workload.name.clone(), workload.pod.metadata.namespace.clone());
        let mut answer = Answer { kind, name, namespace: namespace.unwrap_or_default(), ..Answer::default() };
        let replaced = trial.remove_pods_of(workload);
        let replicas = workload.replicas_after(replaced).map(|replicas| replicas.max(1));
        match admit(workload, trial.what_if.cluster(), &world.settings, now, &mut answer) {
            Ok(Some(first)) => {
                let has_room = || {
                    Picker::new(&world.index, &first, now)
                        .is_some_and(|it| it.pick(world.settings.policy, None).is_some())
                };
                let surge = if replaced > 0 {
                    admission::surge(&workload.object, replicas.unwrap_or(1) as u64)
                } else {
                    0
                };
                let victims = would_evict(&world.index, &world.settings, &first, surge, now);
                let outcome = match world.name_victims(victims.values()) {
                    names if !names.is_empty() => Some(format!("evict {}", some_of(&names))),
                    _ => (replaced > 0 && workload.surges_first() && !has_room()).then(|| "wait".into()),
                };
                if let Some(outcome) = outcome {
                    answer.warnings.push(format!(
                        "a rollout would {outcome}, as it starts a new pod before it ends an old one"
                    ));
                    answer.advice.push(no_surge(&answer.namespace, &answer.name));
                }
                answer.replaces = replaced;
                admitted.push(Admitted { position, first, replicas });
            }
            Ok(None) => answer.conclude(Verdict::NotSharing, "vramshare leaves it alone."),
            Err(denial) => answer.conclude(Verdict::Denied, format!("It would be denied: {denial}.")),
        }
        trial.answers.push(answer);
    }

    let group = |workload| group_of(world, workload);
    let mut groups = admitted.iter().filter_map(|it| Some((group(it)?, it))).into_group_map();
    for workload in &admitted {
        match (group(workload), workload.replicas) {
            // A group takes its turn with its first member.
            (Some(key), _) => groups.remove(&key).into_iter().for_each(|members| trial.place_group(&members)),
            (None, Some(replicas)) => trial.place_replicas(workload, replicas),
            (None, None) => trial.place_on_each_node(workload),
        }
    }

    let is_enabled = |labels: &Labels| labels.get(label::ENABLED).is_some_and(|value| value == "true");
    for workload in admitted.iter().filter(|_| world.index.namespaces().next().is_some()) {
        let answer = &mut trial.answers[workload.position];
        if !world.index.namespace(&answer.namespace).is_some_and(is_enabled) {
            let summary =
                format!("Its namespace has not opted in to vramshare. After that: {}", answer.summary);
            answer.conclude(Verdict::Denied, summary);
            answer.advice = vec![opt_in(&answer.namespace, "")];
        }
    }
    trial.answers
}

fn group_of<'a>(world: &World, workload: &'a Admitted) -> Option<(&'a str, &'a str)> {
    workload.replicas.and(forming_group(&world.index, &workload.first))
}

/// The workload's pod as the picker sees it, if it asks for a share.
pub fn admit(
    workload: &Workload,
    index: &Index,
    settings: &Settings,
    now: Timestamp,
    answer: &mut Answer,
) -> Result<Option<PodFacts>, Denial> {
    let unknown = workload.unknown_fields.iter().take(8);
    answer.warnings.extend(unknown.map(|path| {
        format!("the field {} is not known, and is left out; check its spelling and its indent", quote(path))
    }));
    let namespace = workload.pod.metadata.namespace.as_deref().unwrap_or_default();
    let mut proposal = Proposal::read(json!(workload.pod), namespace, settings)?;
    proposal.gang().inspect(|gang| proposal.join(gang, &workload.gang, settings));
    answer.request = proposal.asked()?.map(|asked| asked.request.to_string());
    proposal.vet(index, settings);
    proposal.vet_workload(index, &workload.object, settings);
    answer.warnings.extend(proposal.warnings(index, settings)?);
    let (Some(asked), Some(pod)) = (proposal.asked()?, proposal.facts("trial")) else { return Ok(None) };
    answer.request = Some(asked.request.to_string());
    let pod = index.with_priority(pod);
    admission::decide(index, &pod, settings, now, None)?;
    answer.warnings.extend(index.quotas().unforeseen(namespace).map(|name| {
        format!("the {name} is considered only in part; a server-side dry run of a pod shows the rest")
    }));
    if pod.unbound().is_some_and(|unbound| unbound.gated) {
        answer.warnings.push("it holds nothing until its scheduling gates are gone".into());
    }
    Ok(Some(PodFacts { created: now, ..pod }))
}

impl Trial<'_> {
    /// Returns how many sharing pods the workload has already.
    fn remove_pods_of(&mut self, workload: &Workload) -> usize {
        let pods = self.what_if.cluster().pods().iter().filter(|pod| pod.end.is_none() && workload.owns(pod));
        let pods = pods.filter_map(|pod| Some((pod.clone(), pod.sharing.as_ref()?.charged))).collect_vec();
        for (pod, charged) in &pods {
            self.what_if.remove(pod);
            self.what_if.as_mut().change_quota_use(&pod.namespace, |used| {
                used.minus(QuotaUse::of_pod(*charged, &pod.resources))
            });
        }
        pods.len()
    }

    /// A quota has the first word, since it refuses the create.
    fn count_against_quota(&mut self, workload: &Admitted, wanted: usize) {
        let (answer, pod) = (&mut self.answers[workload.position], &workload.first);
        let waiting = QuotaUse::of_pod(
            admission::charge_of(self.what_if.cluster(), pod, None, &self.world.settings),
            &pod.resources,
        );
        let placed = std::mem::take(&mut self.charged).into_iter().fold(QuotaUse::default(), QuotaUse::plus);
        self.what_if.as_mut().change_quota_use(&pod.namespace, |used| used.minus(placed));
        let need = placed.plus(waiting.times(wanted.saturating_sub(answer.places.len()) as u64));
        let Some(why) = self.what_if.cluster().quotas().refusal(&pod.namespace, need) else {
            return self.what_if.as_mut().change_quota_use(&pod.namespace, |used| used.plus(need));
        };
        answer.conclude(
            Verdict::Denied,
            format!("It would be refused: {why}, which is too little for {}.", count(wanted, "pod")),
        );
        answer.places.clear();
        answer.advice =
            vec![Advice::new("Ask for less, end other pods of the namespace, or have the quota raised.")];
    }

    fn note_place(&mut self, workload: &Admitted, (node, edit): &(String, Edit)) {
        if let Edit::Reserve { reservation, .. } = edit {
            let (pod, place) = (&workload.first, Some((node.as_str(), &reservation.cards)));
            let charge = admission::charge_of(self.what_if.cluster(), pod, place, &self.world.settings);
            let charge = QuotaUse::of_pod(charge, &pod.resources);
            self.what_if.as_mut().change_quota_use(&pod.namespace, |used| used.plus(charge));
            self.charged.push(charge);
            // The index holds the place already.
            let no_more = reservation.cards.keys().map(|uuid| (uuid.clone(), Mib::ZERO)).collect();
            self.answers[workload.position].recalls_loans |=
                self.what_if.cluster().node(node).is_some_and(|it| it.has_lent(&no_more));
            self.answers[workload.position].places.push(Place::of(
                self.what_if.cluster(),
                node,
                &reservation.cards,
            ));
        }
    }

    fn note_refusal(&mut self, workload: &Admitted, waiters: &Waiters, refusal: &Refusal) {
        let (answer, cluster) = (&mut self.answers[workload.position], self.what_if.cluster());
        answer.refused(refusal, self.world.tenant.as_deref());
        answer.advice = advise(self.world, cluster, &waiters.pods, refusal, self.now);
        answer.turn =
            Turn::of(self.world, cluster, waiters, Some(refusal), self.now).filter(|_| waiters.needed == 1);
    }

    fn conclude(&mut self, workload: &Admitted, wanted: usize) {
        let answer = &mut self.answers[workload.position];
        let evicts = answer.turn.as_ref().is_some_and(|turn| !turn.victims.is_empty());
        let (verdict, summary) = match answer.places.len() {
            0 if evicts => (Verdict::Waits, "It would evict other pods: no node takes it now.".to_owned()),
            placed if placed < wanted && evicts => (
                Verdict::Waits,
                format!("Of {}, {placed} fit, and the next would evict other pods:", count(wanted, "pod")),
            ),
            0 => (Verdict::Waits, "It would wait: no node takes it now.".to_owned()),
            placed if placed < wanted => (
                Verdict::Waits,
                format!("Of {}, {} would wait. The rest fit:", count(wanted, "pod"), wanted - placed),
            ),
            _ if answer.recalls_loans => (
                Verdict::Waits,
                "It needs memory that other pods have borrowed, and would evict those that still use it:"
                    .to_owned(),
            ),
            1 => (Verdict::Fits, "It fits:".to_owned()),
            placed => (Verdict::Fits, format!("All {placed} pods fit:")),
        };
        answer.conclude(verdict, summary);
        self.count_against_quota(workload, wanted);
    }

    fn place_replicas(&mut self, workload: &Admitted, replicas: usize) {
        for number in 0..replicas {
            match self.what_if.add(&Arc::new(workload.pod(number))) {
                Ok(place) => self.note_place(workload, &place),
                Err(refusal) => {
                    let waiters = Waiters::one(&Arc::new(workload.pod(number)));
                    refusal.inspect(|refusal| self.note_refusal(workload, &waiters, refusal));
                    break;
                }
            }
        }
        self.conclude(workload, replicas);
    }

    fn place_group(&mut self, workloads: &[&Admitted]) {
        let pods = |it: &&Admitted| {
            (0..it.replicas.unwrap_or(1).min(MAX_MEMBERS)).map(|n| Arc::new(it.pod(n))).collect_vec()
        };
        let pods = workloads.iter().flat_map(pods).collect_vec();
        let Some(places) = self.what_if.add_group(&pods) else { return };
        for workload in workloads {
            let prefix = format!("trial{}x", workload.position);
            for place in places.placed.iter().filter(|(_, edit)| edit.id().starts_with(&prefix)) {
                self.note_place(workload, place);
            }
            if let Some((pod, Some(refusal))) =
                places.unplaced.iter().find(|(pod, _)| pod.uid.starts_with(&prefix))
            {
                let all = || Waiters { needed: pods.len(), pods: pods.clone() };
                self.note_refusal(
                    workload,
                    &places.shortfall.as_ref().map_or_else(|| Waiters::one(pod), |_| all()),
                    refusal,
                );
            }
            match &places.shortfall {
                Some(why) => {
                    self.answers[workload.position]
                        .conclude(Verdict::Waits, format!("It would wait: {why}."));
                    self.count_against_quota(workload, workload.replicas.unwrap_or(1));
                }
                None => self.conclude(workload, workload.replicas.unwrap_or(1)),
            }
        }
    }

    /// A DaemonSet wants a pod on each node that it selects and tolerates, cordoned or not.
    fn place_on_each_node(&mut self, workload: &Admitted) {
        let cluster = self.what_if.cluster();
        let Some(mut refusal) =
            Picker::new(cluster, &workload.first, self.now).map(|picker| picker.refusal())
        else {
            return;
        };
        let is_skipped = |name: &String| {
            let mut reasons = refusal.nodes.iter().filter(|(node, _)| node == name);
            reasons.any(|(_, reason)| matches!(reason, Reason::Selector | Reason::Taint(_)))
        };
        let nodes = cluster.nodes().filter(|node| node.ledger.is_some() && !is_skipped(&node.name));
        let nodes = nodes.map(|node| node.name.clone()).collect_vec();
        if nodes.is_empty() {
            self.note_refusal(workload, &Waiters::one(&Arc::new(workload.first.clone())), &refusal);
            return self.conclude(workload, 0);
        }
        refusal.nodes.clear();
        for (number, node) in nodes.iter().enumerate() {
            match self.what_if.add(&Arc::new(PodFacts { node: Some(node.clone()), ..workload.pod(number) })) {
                Ok(place) => self.note_place(workload, &place),
                Err(refused) => refusal.nodes.extend(refused.into_iter().flat_map(|it| it.nodes)),
            }
        }
        let answer = &mut self.answers[workload.position];
        answer.refused(&refusal, self.world.tenant.as_deref());
        if !refusal.nodes.is_empty() {
            answer.advice.push(Advice::new("Ask for less, make room on those nodes, or select other nodes."));
        }
        self.conclude(workload, nodes.len());
    }
}
