//! What an agent serves at `/usage`. Usage changes all the time, so it is fetched on demand and never stored.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    Mib,
    api::{Card, GpuNode, GpuNodeSpec},
};

/// How many pods one request for [`OwnShares`] may name.
pub const MAX_OWN_PODS: usize = 100;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeUsage {
    /// By UUID. A card whose latest reading failed or is stale is absent.
    pub cards: BTreeMap<String, CardUsage>,
    /// By UID, for each capped pod: how many allocations it has been refused.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub capped: BTreeMap<String, u64>,
    /// By UID: the most that each pod has used of any one card.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub peaks: BTreeMap<String, Mib>,
}

impl NodeUsage {
    /// Joins the answers about two sets of pods.
    pub fn add(&mut self, more: Self) {
        self.capped.extend(more.capped);
        self.peaks.extend(more.peaks);
        for (uuid, mut card) in more.cards {
            if let Some(known) = self.cards.remove(&uuid) {
                card.pods.iter_mut().for_each(|pods| pods.extend(known.pods.iter().flatten().cloned()));
                card.activity.extend(known.activity);
            }
            self.cards.insert(uuid, card);
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CardUsage {
    pub read_at: Timestamp,
    pub used_mib: Mib,
    /// Held by processes that belong to no sharing pod.
    pub outside_mib: Mib,
    /// The sharing pods that have processes on the card. `None` where the driver lists no processes.
    pub pods: Option<Vec<PodUsage>>,
    /// The node's other pods that have. Their memory is a part of the outside memory.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub others: Vec<PodUsage>,
    /// The percentage of the time in which a kernel ran. `None` where the driver does not say.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub utilization: Option<u32>,
    /// By UID, for the pods that hold the card. Empty where the driver does not say who uses it.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub activity: BTreeMap<String, Activity>,
}

impl CardUsage {
    /// The pods that have processes on the card, with a share or not.
    pub fn users(&self) -> impl Iterator<Item = &PodUsage> {
        self.pods.iter().flatten().chain(&self.others)
    }

    pub fn user(&self, uid: &str) -> Option<&PodUsage> {
        self.users().find(|pod| pod.uid == uid)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Activity {
    /// As a percentage of the card's time, since the reading before.
    pub utilization: u32,
    /// For how long no reading has shown any work of the pod's, as far as this agent has seen.
    pub idle_seconds: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PodUsage {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    /// `None` where the driver gives no figure for a process.
    pub used_mib: Option<Mib>,
    /// What it had been lent at the time of the reading.
    #[serde(default, skip_serializing_if = "Mib::is_zero")]
    pub loan_mib: Mib,
    /// How many of its processes use the card, and how many of those the memory cap holds.
    #[serde(default)]
    pub processes: u32,
    #[serde(default)]
    pub capped_processes: u32,
}

/// All that the owner of some pods may know of their node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OwnShares {
    /// With only their reservations, and the cards of those.
    pub ledger: GpuNode,
    /// `None` if the agent did not answer.
    pub usage: Option<NodeUsage>,
}

impl OwnShares {
    /// `ids` are those of the pods' reservations.
    pub fn of(node: &str, spec: &GpuNodeSpec, ids: &[String], usage: Option<NodeUsage>) -> Self {
        let reservations: Vec<_> =
            spec.reservations.iter().filter(|held| ids.contains(&held.id)).cloned().collect();
        let is_own = |uid: &String| reservations.iter().any(|held| held.uid() == Some(uid));
        let is_used = |uuid: &String| {
            reservations.iter().any(|held| {
                held.cards.contains_key(uuid) || held.violation.as_ref().is_some_and(|it| it.card == *uuid)
            })
        };
        let usage = usage.map(|mut usage| {
            usage.capped.retain(|uid, _| is_own(uid));
            usage.peaks.retain(|uid, _| is_own(uid));
            usage.cards.retain(|uuid, _| is_used(uuid));
            for card in usage.cards.values_mut() {
                card.pods.iter_mut().for_each(|pods| pods.retain(|pod| is_own(&pod.uid)));
                card.activity.retain(|uid, _| is_own(uid));
                (card.used_mib, card.outside_mib, card.others, card.utilization) = Default::default();
            }
            usage
        });
        let cards = spec.cards.iter().filter(|card| is_used(&card.uuid));
        let cards = cards
            .map(|card| Card {
                outside_mib: Mib::ZERO,
                short_mib: Mib::ZERO,
                lendable_mib: Mib::ZERO,
                ..card.clone()
            })
            .collect();
        Self { ledger: GpuNode::new(node, GpuNodeSpec { cards, reservations, ..Default::default() }), usage }
    }
}
