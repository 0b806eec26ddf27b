//! The cluster-wide settings that decisions depend on. The leading replica publishes them for the CLI.

use jiff::SignedDuration;
use k8s_openapi::api::core::v1::{Pod, Toleration};
use serde::{Deserialize, Serialize};

use crate::{
    Mib,
    enforcement::{Enforcement, FailedCardEviction},
    pools::Pool,
    request::{self, Asked, Denial, Policy, Spellings},
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Settings {
    pub spellings: Spellings,
    /// For pods that name no policy.
    pub policy: Policy,
    /// Whether one-card nodes too take only the pods reserved on them.
    pub strict: bool,
    /// The largest card that an autoscaler may add. With it, a request that no present card can serve waits.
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
    /// Whether `nvidia.com/gpu` asks for cards of ours.
    pub whole_cards: bool,
    pub pools: Vec<Pool>,
    /// Whether thinly used nodes of the pools are emptied.
    pub consolidate: bool,
    /// For how long a node's pods must have run before that.
    pub consolidate_after: SignedDuration,
}

impl Settings {
    /// A pod's request, in the spellings that are on. `None` means that it asks for no share.
    pub fn read(&self, pod: &Pod) -> Result<Option<Asked>, Denial> {
        request::read_all(pod, self.spellings, self.whole_cards)
    }

    /// The pools that an autoscaler grows.
    pub fn growing_pools(&self) -> impl Iterator<Item = &Pool> + Clone {
        self.pools.iter().filter(|pool| !pool.fixed)
    }
}
