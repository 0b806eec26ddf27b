//! What the agent knows of the memory cap.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use vramshare_cap::usage::Refusals;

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
    /// Whether the pause after that failure is over.
    pub may_retry: bool,
    /// While the probe runs. Its memory is not an outsider's.
    pub probe_pid: Option<u32>,
    /// By UID, for the capped pods.
    pub pods: BTreeMap<String, Refusals>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Proof {
    pub driver: String,
    pub library: u64,
    /// Bytes that the driver takes for each process, beyond what the library counts.
    pub overhead: u64,
}
