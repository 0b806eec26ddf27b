//! Explaining workloads that are not applied yet. Their pods are placed one by one in a copy of the cluster, so
//! each sees what the earlier ones took.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use vramshare_shared::{
    Timestamp, admit,
    cluster::PodFacts,
    names::label,
    placement::{Picker, Placement, Reason},
    request::{self, Denial, Request},
    text::{count, quote},
};

use super::{
    advice::{advise, opt_in},
    answer::{Advice, Answer, Place, Verdict},
    manifest::Workload,
    world::World,
};

struct Trial<'a> {
    world: &'a mut World,
    now: Timestamp,
    pods: usize,
    /// By namespace and name: a group's size, and the positions of the answers that have members of it.
    groups: BTreeMap<(String, String), (usize, Vec<usize>)>,
}

pub fn explain(workloads: &[Workload], world: &mut World, now: Timestamp) -> Vec<Answer> {
    let mut trial = Trial { world, now, pods: 0, groups: BTreeMap::new() };
    let mut answers = Vec::new();
    for (position, workload) in workloads.iter().enumerate() {
        let (kind, name) = (workload.kind.clone(), workload.name.clone());
        let mut answer = Answer {
            kind,
            name,
            namespace: workload.pod.namespace().unwrap_or_default(),
            ..Answer::default()
        };
        if let Err(denial) = trial.admit(workload, position, &mut answer) {
            answer.conclude(Verdict::Denied, format!("It would be denied: {denial}."));
        }
        answers.push(answer);
    }
    for ((_, name), (size, members)) in trial.groups {
        let fitting: usize = members.iter().map(|&at| answers[at].places.len()).sum();
        for at in members.into_iter().filter(|_| fitting < size) {
            let why = format!(
                "It would wait: group {} starts when {size} members fit, and {fitting} do.",
                quote(&name)
            );
            answers[at].conclude(Verdict::Waits, why);
            answers[at].places.clear();
        }
    }
    answers
}

impl Trial<'_> {
    /// The steps of admission, in the webhook's order.
    fn admit(&mut self, workload: &Workload, position: usize, answer: &mut Answer) -> Result<(), Denial> {
        let World { index, settings, tolerations, .. } = &*self.world;
        let Some(asked) = request::read(&workload.pod, settings.spellings)? else {
            answer.conclude(Verdict::NotSharing, "vramshare leaves it alone.");
            return Ok(());
        };
        answer.request = Some(asked.request.to_string());
        answer.warnings.extend(asked.warnings.iter().cloned().chain(admit::vet(index, &asked, settings)?));
        let is_enabled =
            |labels: &BTreeMap<_, _>| labels.get(label::ENABLED).is_some_and(|value| value == "true");
        let has_opted_in =
            index.namespaces.is_empty() || index.namespaces.get(&answer.namespace).is_some_and(is_enabled);

        let mut pod = workload.pod.clone();
        asked.consume(&mut pod);
        pod.spec
            .get_or_insert_default()
            .tolerations
            .get_or_insert_default()
            .extend(tolerations.iter().cloned());
        let first = self.propose(&pod, &asked.request);
        if first.node.is_some() {
            admit::decide(&self.world.index, &first, &self.world.settings, self.now, None)?;
        }
        if first.unbound().is_some_and(|unbound| unbound.gated) {
            answer.warnings.push("it holds nothing until its scheduling gates are gone".into());
        }
        if let Some(group) =
            asked.request.group.as_ref().filter(|_| !self.world.index.pods().group_has_started(&first))
        {
            let (size, members) =
                self.groups.entry((answer.namespace.clone(), group.name.clone())).or_default();
            *size = (*size).max(group.size as usize);
            members.push(position);
        }

        let wanted = match workload.replicas {
            Some(replicas) => self.place_replicas(&pod, &asked.request, replicas.max(1), answer),
            None => self.place_on_each_node(&pod, &asked.request, answer),
        };
        let (placed, verdict) =
            (answer.places.len(), if answer.advice.is_empty() { Verdict::Fits } else { Verdict::Waits });
        let summary = match (placed, verdict) {
            (0, _) => "It would wait: no node takes it now.".to_owned(),
            (1, Verdict::Fits) => "It fits:".to_owned(),
            (_, Verdict::Fits) => format!("All {placed} pods fit:"),
            _ => format!("Of {}, {} would wait. The rest fit:", count(wanted, "pod"), wanted - placed),
        };
        answer.conclude(verdict, &summary);
        if !has_opted_in {
            answer.conclude(
                Verdict::Denied,
                format!("Its namespace has not opted in to vramshare. After that: {summary}"),
            );
            answer.advice.insert(0, opt_in(&answer.namespace, ""));
        }
        Ok(())
    }

    fn propose(&mut self, pod: &Pod, request: &Request) -> PodFacts {
        self.pods += 1;
        let id = format!("trial{}", self.pods);
        PodFacts { uid: id.clone(), created: self.now, ..PodFacts::proposed(pod, &id, request.clone()) }
    }

    fn pick(&self, pod: &PodFacts) -> Option<Placement> {
        Picker::new(&self.world.index, pod, self.now)?.pick(self.world.settings.policy, None)
    }

    fn hold(&mut self, pod: PodFacts, placement: &Placement, answer: &mut Answer) {
        let index = &mut self.world.index;
        answer.places.push(Place::of(index, &placement.node, &placement.cards));
        index.hold(&Arc::new(pod.clone()), placement, self.now);
        index.apply_pod(pod);
    }

    /// Returns how many pods are wanted.
    fn place_replicas(&mut self, pod: &Pod, request: &Request, replicas: u64, answer: &mut Answer) -> usize {
        for _ in 0..replicas {
            let pod = self.propose(pod, request);
            if let Some(placement) = self.pick(&pod) {
                self.hold(pod, &placement, answer);
                continue;
            }
            if let Some(refusal) =
                Picker::new(&self.world.index, &pod, self.now).map(|picker| picker.refusal())
            {
                answer.refused(&refusal);
                answer.advice = advise(&self.world.index, &pod, &refusal, self.now);
            }
            break;
        }
        replicas.try_into().unwrap_or(usize::MAX)
    }

    /// A DaemonSet wants a pod on each node that it selects and tolerates, cordoned or not.
    fn place_on_each_node(&mut self, pod: &Pod, request: &Request, answer: &mut Answer) -> usize {
        let any = self.propose(pod, request);
        let Some(mut refusal) = Picker::new(&self.world.index, &any, self.now).map(|picker| picker.refusal())
        else {
            return 0;
        };
        let is_skipped = |name: &String| {
            refusal
                .nodes
                .iter()
                .any(|(node, reason)| node == name && matches!(reason, Reason::Selector | Reason::Taint(_)))
        };
        let nodes = self.world.index.nodes().filter(|node| node.ledger.is_some() && !is_skipped(&node.name));
        let nodes: Vec<_> = nodes.map(|node| node.name.clone()).collect();
        if !nodes.is_empty() {
            refusal.nodes.clear();
        }
        for node in &nodes {
            let pod = PodFacts { node: Some(node.clone()), ..self.propose(pod, request) };
            match self.pick(&pod) {
                Some(placement) => self.hold(pod, &placement, answer),
                None => refusal.nodes.extend(
                    Picker::new(&self.world.index, &pod, self.now)
                        .into_iter()
                        .flat_map(|it| it.refusal().nodes),
                ),
            }
        }
        answer.refused(&refusal);
        if nodes.is_empty() {
            answer.advice = advise(&self.world.index, &any, &refusal, self.now);
        } else if !refusal.nodes.is_empty() {
            answer.advice.push(Advice::new("Ask for less, make room on those nodes, or select other nodes."));
        }
        nodes.len()
    }
}
