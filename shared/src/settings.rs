//! The cluster-wide settings that decisions depend on. The leading replica publishes them for the CLI.

use std::collections::BTreeMap;

use jiff::SignedDuration;
use k8s_openapi::api::core::v1::{Pod, Toleration};
use serde::{Deserialize, Serialize};

use crate::{
    Mib,
    api::Policy,
    cluster::Labels,
    enforcement::{Enforcement, FailedCardEviction},
    request::{self, Asked, Denial, Spellings},
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Settings {
    pub spellings: Spellings,
    /// For pods that name no policy.
    pub policy: Policy,
    /// The largest card that may yet join the cluster. With it, a request that no present card can serve waits.
    pub largest_card: Option<Mib>,
    /// For namespaces that do not say.
    pub enforcement: Enforcement,
    /// Whether pods are held to their shares, in namespaces that do not say.
    pub memory_cap: bool,
    /// Whether pods get their shares of the cards' time.
    pub compute_shares: bool,
    /// Whether pods of lower priority are evicted for a pod that waits.
    pub preemption: bool,
    /// How long a pod waits before it claims cards. `None` for never.
    pub claim_after: Option<SignedDuration>,
    pub failed_cards: FailedCardEviction,
    /// The scheduler for sharing pods that name none, the default one or a legacy one.
    pub scheduler: Option<String>,
    /// Names left in manifests for schedulers that vramshare replaces.
    pub legacy_schedulers: Vec<String>,
    /// For sharing pods that name none.
    pub runtime_class: Option<String>,
    /// Added to every sharing pod.
    pub tolerations: Vec<Toleration>,
    pub pools: Vec<Pool>,
    /// Whether thinly used nodes of the pools are emptied.
    pub consolidate: bool,
    /// For how long a node's pods must have run before that.
    pub consolidate_after: SignedDuration,
}

/// GPU nodes of one kind, as the chart declares them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Pool {
    pub name: String,
    pub node_selector: Labels,
    /// The other labels of its nodes that pods may select.
    pub labels: Labels,
    pub model: String,
    /// What one card can hand out.
    pub card_memory: Mib,
    /// The most that one node has, as are the next two.
    pub cards: u8,
    pub cpu_milli: Option<u64>,
    pub memory: Option<Mib>,
    /// Others that it has, such as `ephemeral-storage`, in bytes or units. An autoscaler is asked for no others.
    pub resources: BTreeMap<String, u64>,
    /// No autoscaler grows it.
    pub fixed: bool,
}

impl Settings {
    /// A pod's request, in the spellings that are on. `None` means that it asks for no share.
    pub fn read(&self, pod: &Pod) -> Result<Option<Asked>, Denial> {
        request::read(pod, self.spellings)
    }

    /// The pools that an autoscaler grows.
    pub fn growing_pools(&self) -> impl Iterator<Item = &Pool> + Clone {
        self.pools.iter().filter(|pool| !pool.fixed)
    }
}
