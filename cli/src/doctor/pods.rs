//! The cluster's pods that some check needs, read in one pass.

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use kube::{ResourceExt, api::ListParams};
use vramshare_shared::{
    Timestamp,
    api::ticket::Ticket,
    cluster::{Cluster as Index, NodeState, PodFacts, Start},
    names::{label, resource},
    request::{self, Spellings},
    steering::Delay,
};

use super::{
    facts::{Facts, is_left_out},
    finding::Finding,
    rivals,
};
use crate::{
    connection::{Cluster, list},
    objects::{asks_for, full_name, is_finished, node_of},
    terminal::some_of,
};

/// Each with its cause and its fix.
const DELAYS: [(Delay, &str, &str); 3] = [
    (
        Delay::NotTried,
        "no scheduler has tried these pods",
        "check their schedulerName and their resource claims, and that the scheduler runs",
    ),
    (
        Delay::NotBound,
        "these pods fit, and the scheduler does not bind them",
        "read their FailedScheduling events: kubectl describe pod POD",
    ),
    (
        Delay::NotStarted,
        "these pods hold GPU memory, and none of their containers has started",
        "look for an image that cannot be pulled or a volume that cannot be mounted: kubectl describe pod POD",
    ),
];

pub async fn read(cluster: &Cluster, facts: &Facts) -> Result<Vec<Pod>> {
    let is_troubled =
        |pod: PodFacts| pod.has_unreadable_ticket || (pod.sharing.is_some() && pod.start != Start::Done);
    let matters = |pod: &Pod| {
        !is_finished(pod)
            && (rivals::which(pod).is_some()
                || is_left_out(facts, pod)
                || lacks_ticket(facts, pod)
                || lacks_agent(facts, pod)
                || is_troubled(PodFacts::of(pod)))
    };
    list(&cluster.all(), ListParams::default(), matters).await.context("cannot list the cluster's pods")
}

/// Whether it has a share on a node that no agent is meant to run on.
fn lacks_agent(facts: &Facts, pod: &Pod) -> bool {
    asks_for(pod, resource::SHARE) && node_of(pod).is_some_and(|node| facts.without_agent.contains(node))
}

/// Whether it asks to share, and the webhook never saw it.
fn lacks_ticket(facts: &Facts, pod: &Pod) -> bool {
    let reads =
        |flag| facts.has_opted_in(&pod.namespace().unwrap_or_default()) && facts.webhook_flag(flag).is_some();
    let spellings = Spellings { hami: reads("read-hami"), kai: reads("read-kai"), ..Default::default() };
    pod.spec.as_ref().and_then(Ticket::of).is_none() && request::read(pod, spellings) != Ok(None)
}

/// The agents book pods in Aliyun's spelling that have no ticket, and other projects may serve the nodes that are not ours.
fn is_unbooked(facts: &Facts, index: &Index, pod: &Pod) -> bool {
    let is_ours = match node_of(pod) {
        Some(node) => index.node(node).and_then(NodeState::spec).is_some(),
        None => facts.has_opted_in(&pod.namespace().unwrap_or_default()),
    };
    lacks_ticket(facts, pod)
        && !asks_for(pod, resource::ALIYUN_MEM)
        && (is_ours || asks_for(pod, resource::GPU_MEM))
}

pub fn check(facts: &Facts, index: &Index, pods: &[Pod], now: Timestamp) -> Vec<Finding> {
    let named = |is_meant: &dyn Fn(&Pod) -> bool| {
        let names: Vec<_> = pods.iter().filter(|pod| is_meant(pod)).map(full_name).collect();
        (!names.is_empty()).then(|| some_of(&names))
    };
    let unbooked = named(&|pod| is_unbooked(facts, index, pod)).map(|names| {
        Finding::fail(
            format!("these pods ask for a share and have no booking, as the webhook never saw them: {names}"),
            "delete them, and their controllers will create them again",
        )
    });
    let unreadable = named(&|pod| PodFacts::of(pod).has_unreadable_ticket).map(|names| {
        Finding::warn(
            format!("the tickets of these pods are from a newer vramshare, or damaged: {names}"),
            "those that run keep their share; create the others again, or upgrade vramshare",
        )
    });
    let unattended = named(&|pod| lacks_agent(facts, pod)).map(|names| {
        Finding::warn(
            format!("these pods hold shares on nodes that have no agent, so nothing watches or releases them: {names}"),
            format!("kubectl label node NODE {}=true --overwrite, or drain those nodes", label::ENABLED),
        )
    });
    let delayed = DELAYS.into_iter().filter_map(|(kind, cause, fix)| {
        let names =
            named(&|pod| Delay::of(index, &PodFacts::of(pod), now).is_some_and(|(delay, _)| delay == kind))?;
        Some(Finding::warn(format!("{cause}: {names}"), fix))
    });
    unbooked.into_iter().chain(unreadable).chain(unattended).chain(delayed).collect()
}
