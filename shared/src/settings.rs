//! The cluster-wide settings that decisions depend on.

use serde::{Deserialize, Serialize};

use crate::{
    Mib,
    request::{Policy, Spellings},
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
    /// Whether to evict pods that stay outside their share, in namespaces that do not say.
    pub evict: bool,
}
