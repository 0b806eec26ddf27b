//! What the agent knows of the memory cap.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use vramshare_cap::usage::Refusals;
use vramshare_probe::report::Costs;
use vramshare_shared::{
    Mib,
    api::{Shares, Suspension},
    memory_cap::MemoryCap,
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Cap {
    /// For namespaces that do not say.
    pub is_on: bool,
    /// The values of the namespaces' labels.
    pub labels: BTreeMap<String, String>,
    /// The digest of this agent's library.
    pub library: u64,
    pub proof: Option<Proof>,
    /// The driver version on which the proof failed, and why.
    pub failure: Option<(String, String)>,
    /// The same for suspending, where the cap holds.
    pub suspension_failure: Option<(String, String)>,
    /// Whether the pause after either failure is over.
    pub may_retry: bool,
    /// The largest limit that the probe has found too small for its work.
    pub too_small: Mib,
    /// The probe's process group, while it runs. Its memory is not an outsider's.
    pub probe_group: Option<u32>,
    /// Why no container could be given the library's files, and the fix.
    pub folder_problem: Option<String>,
    /// By UID, for the pods that have the cap's files.
    pub pods: BTreeMap<String, Refusals>,
    /// The UIDs of the pods whose files have gone from under them.
    pub lost: BTreeSet<String>,
}

impl Cap {
    pub fn has_failed(&self) -> bool {
        self.failure.is_some() || self.suspension_failure.is_some()
    }

    /// For a namespace with this label. One that cannot be read caps, though the webhook admits no pod meanwhile.
    pub fn is_on_with(&self, label: Option<&String>) -> bool {
        MemoryCap::of(label.map(String::as_str), self.is_on) != Ok(MemoryCap::Off)
    }
}

/// What a pod's grant says.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Granted {
    /// The most that it can be holding of each card.
    pub cards: Shares,
    /// The part of that which is never taken back.
    pub sizes: Shares,
    /// Whether one of its cards has less unbooked memory than is borrowed and in use.
    pub is_recalled: bool,
    pub suspension: Suspension,
    /// What it must be granted to wake, while it is overdue.
    pub overdue_for: Mib,
    /// The time of all its wakes.
    pub waking_ms: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Proof {
    pub driver: String,
    pub library: u64,
    /// Whether a compute limit held too.
    #[serde(default, rename = "limitHolds", skip_serializing_if = "std::ops::Not::not")]
    pub limit_holds: bool,
    /// Whether a process could be suspended, and woke whole.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub suspends: bool,
    #[serde(flatten)]
    pub costs: Costs,
}
