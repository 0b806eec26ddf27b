//! Whether priorities were kept: who was evicted, and who waited while others passed. It goes by the pods' last states.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::check::Evidence;
use super::observer::{bound_at, evicted_at, order_of};
use super::order::{Hindrance, Kind, Order, Rank, Role};
use crate::PodExt;

pub const CLAIM_AFTER: SignedDuration = SignedDuration::from_secs(10);
/// A pod starves if more than this many that came after its claim was due, of no higher priority, were bound before it.
pub const MOST_OVERTAKERS: usize = 150;
/// Conditions' times are cut to the second, and a bind can meet an eviction that is under way.
const SLACK: SignedDuration = SignedDuration::from_secs(2);

/// The priority classes, and a budget that lets none of its pods be evicted.
pub const OBJECTS: &str = include_str!("queueing.yaml");

/// From its creation until it was bound or deleted.
fn wait_of(pod: &Pod) -> (Timestamp, Timestamp) {
    let deleted = pod.metadata.deletion_timestamp.as_ref().map(|time| time.0);
    let created = pod.creation_timestamp().map(|time| time.0).unwrap_or_default();
    // A kubelet that rejects a pod erases the time of its bind.
    let rejected =
        pod.node().and(pod.status.as_ref()).and_then(|status| status.start_time.as_ref()).map(|time| time.0);
    (created, bound_at(pod).or(rejected).or(deleted).unwrap_or(Timestamp::MAX))
}

impl Evidence<'_> {
    fn ordered(&self) -> impl Iterator<Item = (&Pod, &Order)> + Clone {
        self.pods.iter().filter_map(|pod| Some((pod, &self.orders[order_of(pod)?])))
    }

    /// All but the hoarders, which are there to be evicted.
    fn innocent(&self) -> impl Iterator<Item = (&Pod, &Order)> {
        self.ordered().filter(|(_, order)| order.role != Role::Hoarder)
    }

    pub fn evictions(&self) -> usize {
        self.innocent().filter_map(|(pod, _)| evicted_at(pod)).count()
    }

    /// Each eviction that a budget forbade, or at which no pod waited that had the right to it and a use for its cards.
    pub fn wrong_evictions(&self) -> Vec<String> {
        let judge = |(victim, order): (&Pod, &Order)| {
            let (name, at) = (victim.name_any(), evicted_at(victim)?);
            let fellows = self.ordered().filter(|(pod, other)| {
                other.number == order.number && (order.kind == Kind::Group || pod.uid() == victim.uid())
            });
            let uuids: BTreeSet<_> =
                fellows.filter_map(|(pod, _)| pod.booked_uuid()).flat_map(|it| it.split(',')).collect();
            let may_preempt = |(pod, other): (&Pod, &Order)| {
                let (from, until) = wait_of(pod);
                other.rank.priority() > order.rank.priority()
                    && other.rank != Rank::Patient
                    && other.hindrance != Some(Hindrance::NeverTried)
                    && from <= at + SLACK
                    && at - SLACK <= until
                    && self.cards.iter().any(|card| {
                        (uuids.is_empty() || uuids.contains(&*card.uuid)) && other.need.accepts(card)
                    })
            };
            if order.has_budget {
                return Some(format!("{name} was evicted against its budget"));
            }
            (!self.ordered().any(may_preempt))
                .then(|| format!("{name} was evicted at {at}, when no pod needed its room"))
        };
        self.innocent().filter_map(judge).collect()
    }

    /// The members that run on, of groups that have had a member evicted.
    pub fn split_groups(&self) -> Vec<String> {
        let members = self.ordered().filter(|(_, order)| order.kind == Kind::Group);
        let struck: BTreeSet<_> =
            members.clone().filter_map(|(pod, order)| evicted_at(pod).and(Some(order.number))).collect();
        let left = members.filter(|(pod, order)| {
            struck.contains(&order.number) && pod.is_running() && pod.metadata.deletion_timestamp.is_none()
        });
        left.map(|(pod, _)| format!("{} runs on without its evicted group", pod.name_any())).collect()
    }

    /// The pod that most others have overtaken, and how many did.
    pub fn most_overtaken(&self) -> (usize, String) {
        let bound = self.ordered().filter(|(pod, _)| pod.node().is_some());
        let bound: Vec<_> = bound.map(|(pod, order)| (order.rank.priority(), wait_of(pod))).collect();
        let overtakers = |(pod, order): (&Pod, &Order)| {
            let (from, until) = wait_of(pod);
            let passed = |(priority, (created, at)): &&(i32, (Timestamp, Timestamp))| {
                *priority <= order.rank.priority() && from + CLAIM_AFTER < *created && until > *at
            };
            (bound.iter().filter(passed).count(), pod.name_any())
        };
        // These could not run whatever the others did.
        self.ordered()
            .filter(|(_, order)| order.hindrance.is_none())
            .map(overtakers)
            .max()
            .unwrap_or_default()
    }
}
