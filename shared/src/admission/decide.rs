//! Admission's decisions: deny, reserve now, or admit the pod as waiting.
//!
//! Waiting is always safe, since the reconciler places waiting pods in order with everything in view. So whenever
//! a quick answer could be wrong or unfair, admission leaves the pod to it.

use itertools::Itertools;
use jiff::{SignedDuration, Timestamp};

use super::charge_of;
use crate::{
    Mib, Settings,
    api::Reservation,
    cluster::{Cluster, PodFacts, QuotaUse, Resources},
    ledger::Placement,
    placement::{Picker, Refusal},
    queue::jumps_the_queue,
    request::Denial,
    text::quote,
};

/// A pod normally appears within milliseconds of its admission.
const OVERDUE: SignedDuration = SignedDuration::from_secs(2);
/// Quota and other webhooks run after us, so a create can fail with its memory reserved, and a controller will
/// retry it. These caps keep such a loop from booking the cluster full.
const MAX_OVERDUE_PER_OWNER: usize = 2;
const MAX_OVERDUE_PER_NAMESPACE: usize = 4;
const MAX_UNSEEN_PER_NAMESPACE: usize = 256;

const USE_A_SELECTOR: &str = "use a nodeSelector in place of nodeName, and the pod will wait until it fits";

#[derive(Clone, Debug, PartialEq)]
pub enum Decision {
    Reserve(Placement),
    /// There is no place for it now.
    Wait(Box<Refusal>),
    /// The reconciler is to place it.
    Defer,
    /// The same, and its best place has been lent to other pods.
    Recall,
}

/// Decides for a proposed pod that has passed [`vet`](super::vet()). See [`Picker::pick`] for `scatter`.
pub fn decide(
    cluster: &Cluster,
    pod: &PodFacts,
    settings: &Settings,
    now: Timestamp,
    scatter: Option<u64>,
) -> Result<Decision, Denial> {
    let (Some(sharing), Some(unbound), Some(picker)) =
        (&pod.sharing, pod.unbound(), Picker::new(cluster, pod, now))
    else {
        return Ok(Decision::Defer);
    };
    let charge_there =
        |place: &Placement| charge_of(cluster, pod, Some((&place.node, &place.cards)), settings);
    if let Some(node) = &pod.node {
        // It never meets the scheduler, so it cannot wait: the kubelet would fail it.
        let deny = |cause: String, fix: &str| {
            Denial(format!("the pod names its node, {}, {cause}; {fix}", quote(node)))
        };
        let placement = picker.pick(settings.policy, None).ok_or_else(|| {
            let refusal = picker.refusal().for_tenant(&pod.namespace);
            let cause = refusal.nodes.first().map_or("no such node".into(), |(_, reason)| reason.to_string());
            deny(format!("and needs {} there, but: {cause}", sharing.request), USE_A_SELECTOR)
        })?;
        if cluster.node(node).is_some_and(|it| it.has_lent(&placement.cards)) {
            return Err(deny("but other pods have borrowed the memory that it needs".into(), USE_A_SELECTOR));
        }
        if is_over_cap(cluster, pod, now) {
            let cause = "but earlier creates in this namespace failed after admission and still hold memory";
            return Err(deny(cause.into(), "remove their cause (often a quota) and try again in a minute"));
        }
        let charge = charge_there(&placement);
        // The kubelet would refuse it: a node's capacity makes room for a guarantee's charge only once the pod exists.
        if charge > placement.cards.values().copied().sum()
            && cluster.node(node).is_some_and(|it| it.uncharged() < charge)
        {
            return Err(deny(
                format!("but its guarantee counts as {charge}, which that node does not have left"),
                USE_A_SELECTOR,
            ));
        }
        if let Some(why) = quota_refusal(cluster, pod, charge, [].into_iter()) {
            return Err(Denial(format!("the pod exceeds its quota: {why}; ask for less, or end other pods")));
        }
        return Ok(Decision::Reserve(placement));
    }

    // Two replicas could each keep a spread rule and break it together. The scheduler would not notice, since a
    // reserved term hides the other nodes from it.
    let needs_one_picker =
        sharing.request.group.is_some() || unbound.constraints.spread.iter().any(|s| s.required);
    if unbound.gated || needs_one_picker || is_over_cap(cluster, pod, now) {
        return Ok(Decision::Defer);
    }
    Ok(match picker.pick(settings.policy, scatter) {
        None => Decision::Wait(Box::new(picker.refusal().for_tenant(&pod.namespace))),
        // Only an invitation can wait until the loans are back.
        Some(placement) if cluster.node(&placement.node).is_some_and(|it| it.has_lent(&placement.cards)) => {
            Decision::Recall
        }
        Some(placement)
            if cluster.node(&placement.node).is_some_and(|it| it.may_have_lent(&placement.cards)) =>
        {
            Decision::Defer
        }
        // Two replicas could each take the last of it.
        Some(placement) if has_model_quota(cluster, pod, &placement) => Decision::Defer,
        Some(placement) if jumps_the_queue(cluster, pod, &placement, now) => Decision::Defer,
        Some(placement)
            if quota_refusal(cluster, pod, charge_there(&placement), unseen(cluster, pod)).is_some() =>
        {
            Decision::Defer
        }
        Some(placement) => Decision::Reserve(placement),
    })
}

fn has_model_quota(cluster: &Cluster, pod: &PodFacts, placement: &Placement) -> bool {
    let rules = cluster.model_rules(&pod.namespace).unwrap_or_default();
    let model = |uuid: &String| Some(&cluster.node(&placement.node)?.spec()?.card(uuid)?.model);
    !rules.0.is_empty() && placement.cards.keys().filter_map(model).any(|model| rules.quota(model).is_some())
}

/// The reservations of the pod's namespace whose pods have not appeared.
fn unseen<'a>(cluster: &'a Cluster, pod: &'a PodFacts) -> impl Iterator<Item = &'a Reservation> {
    cluster.unseen().filter(|held| held.namespace == pod.namespace)
}

fn is_over_cap(cluster: &Cluster, pod: &PodFacts, now: Timestamp) -> bool {
    let unseen = unseen(cluster, pod).collect_vec();
    let overdue = unseen.iter().filter(|held| now.duration_since(held.at.0) > OVERDUE);
    unseen.len() >= MAX_UNSEEN_PER_NAMESPACE
        || overdue.clone().count() >= MAX_OVERDUE_PER_NAMESPACE
        || overdue.filter(|held| held.owner == pod.owner).count() >= MAX_OVERDUE_PER_OWNER
}

/// Why a quota will refuse the pod, if it comes after those that are `on_their_way`.
fn quota_refusal<'a>(
    cluster: &Cluster,
    pod: &PodFacts,
    charge: Mib,
    on_their_way: impl Iterator<Item = &'a Reservation>,
) -> Option<String> {
    cluster.quotas().of(&pod.namespace).next()?;
    let used_by = |held: &Reservation| {
        let resources =
            Resources { cpu_milli: held.cpu_milli, memory_bytes: held.memory_mib.bytes(), other: Vec::new() };
        QuotaUse::of_pod(held.total(), &resources)
    };
    let own = QuotaUse::of_pod(charge, &pod.resources);
    cluster.quotas().refusal(&pod.namespace, on_their_way.map(used_by).fold(own, QuotaUse::plus))
}
