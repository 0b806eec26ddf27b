//! Where a pod would go, or why no node takes it.
//!
//! The kubectl plugin answers by itself if its user may read the whole cluster. Otherwise it sends the [`Question`] to the
//! webhook, whose answer names nothing of another namespace.

mod advice;
mod answer;
mod existing;
mod proposed;
mod room;
mod step;
mod turn;
mod workload;

use std::sync::Arc;

use itertools::Itertools;
use jiff::Timestamp;
use k8s_openapi::api::{
    core::v1::{LimitRange, Namespace, Pod, ResourceQuota},
    scheduling::v1::PriorityClass,
};
use kube_core::ResourceExt;
use serde::{Deserialize, Serialize};

pub use self::{
    advice::no_surge,
    answer::{Advice, Answer, NodeRefusal, Place, Verdict},
    existing::explain_pod,
    proposed::admit,
    room::{ModelRoom, NamespaceRoom},
    step::Step,
    turn::Turn,
    workload::Workload,
};
use crate::{
    Settings,
    cluster::{Cluster, PodFacts},
    text::count,
};

/// What the webhook takes on for a tenant in one question.
const MAX_OBJECTS: usize = 200;
const MAX_PODS: u64 = 10_000;

#[derive(Clone, Default)]
pub struct World {
    pub index: Cluster,
    pub settings: Settings,
    /// The only namespace that the asker may see. `None` for an operator.
    pub tenant: Option<String>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Question {
    /// Pods that exist.
    pub pods: Vec<Pod>,
    pub workloads: Vec<Workload>,
    // The rest come in the same files as the workloads, and will exist when their pods do.
    pub namespaces: Vec<Namespace>,
    pub quotas: Vec<ResourceQuota>,
    pub ranges: Vec<LimitRange>,
    pub classes: Vec<PriorityClass>,
    /// The names of volume claims.
    pub claims: Vec<String>,
}

impl Question {
    /// The namespaces that it asks about.
    pub fn asked_namespaces(&self) -> Vec<String> {
        let pods = self.pods.iter().chain(self.workloads.iter().map(|workload| &workload.pod));
        pods.filter_map(Pod::namespace).unique().collect()
    }

    /// The part of it that is about one namespace.
    pub fn within(mut self, namespace: &str) -> Self {
        fn keep<K>(all: &mut Vec<K>, namespace: &str, of: impl Fn(&K) -> Option<String>) {
            all.retain(|object| of(object).as_deref() == Some(namespace));
        }
        keep(&mut self.pods, namespace, Pod::namespace);
        keep(&mut self.workloads, namespace, |workload| workload.pod.namespace());
        keep(&mut self.namespaces, namespace, |it| it.metadata.name.clone());
        keep(&mut self.quotas, namespace, ResourceQuota::namespace);
        keep(&mut self.ranges, namespace, LimitRange::namespace);
        self
    }

    /// Why the webhook does not take it on.
    pub fn excess(&self) -> Option<String> {
        let objects = self.pods.len() + self.workloads.len() + self.quotas.len();
        let pods = self.workloads.iter().filter_map(|it| it.replicas).fold(0, u64::saturating_add);
        (objects > MAX_OBJECTS || pods > MAX_PODS).then(|| {
            format!("a tenant can ask about at most {MAX_OBJECTS} objects and {MAX_PODS} pods at once; ask about a part")
        })
    }
}

impl World {
    pub fn answer(mut self, mut question: Question, now: Timestamp) -> Vec<Answer> {
        let existing = question.pods.iter().map(|pod| explain_pod(pod, Some(&self), now)).collect_vec();
        self.assume(&mut question);
        existing.into_iter().chain(proposed::explain(&question.workloads, &self, now)).collect()
    }

    /// Takes in what comes with the question's workloads.
    pub fn assume(&mut self, question: &mut Question) {
        for mut namespace in std::mem::take(&mut question.namespaces) {
            let mut labels = self.index.namespace(&namespace.name_any()).cloned().unwrap_or_default();
            labels.append(namespace.labels_mut());
            namespace.metadata.labels = Some(labels);
            self.index.apply(&namespace);
        }
        question.quotas.iter().for_each(|quota| self.index.assume_quota(quota));
        question.ranges.iter().for_each(|range| self.index.apply(range));
        question.classes.iter().for_each(|class| self.index.apply(class));
        // The picker would take a claim that has yet to be applied to be missing.
        for Workload { pod, .. } in &mut question.workloads {
            let namespace = pod.namespace().unwrap_or_default();
            let is_new = |claim: &String| {
                question.claims.contains(claim) && !self.index.volumes().has_claim(&namespace, claim)
            };
            for volumes in pod.spec.iter_mut().flat_map(|spec| &mut spec.volumes) {
                volumes.retain(|volume| {
                    volume.persistent_volume_claim.as_ref().is_none_or(|it| !is_new(&it.claim_name))
                });
            }
        }
    }

    fn may_name(&self, pod: &PodFacts) -> bool {
        self.tenant.as_ref().is_none_or(|namespace| *namespace == pod.namespace)
    }

    fn name_victims<'a>(&self, victims: impl Iterator<Item = &'a Arc<PodFacts>>) -> Vec<String> {
        let (named, others): (Vec<_>, Vec<_>) = victims.partition(|pod| self.may_name(pod));
        let named =
            named.iter().map(|pod| format!("{}/{} (priority {})", pod.namespace, pod.name, pod.priority));
        let others =
            (!others.is_empty()).then(|| format!("{} of other namespaces", count(others.len(), "pod")));
        named.sorted().chain(others).collect()
    }
}
