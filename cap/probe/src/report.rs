//! What the probe tells the agent: a line of JSON for each [`Report`]. A failure's cause goes to standard error.

use serde::{Deserialize, Serialize};

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Report {
    /// What it is about to do, so that a crash or a hang can be placed.
    Step(String),
    /// The limit is too small for a context and the probe's work. That says nothing of the cap.
    NoRoom,
    Measured(Costs),
    /// The memory cap holds.
    Proved,
    /// So does a compute limit.
    LimitHolds,
    /// The probe's copy can be suspended now. NVML knows it by this PID.
    Idle {
        pid: u32,
    },
    /// A process was suspended, and woke whole.
    Suspends,
}

/// With this last argument, the probe tries only that.
pub const SUSPENSION: &str = "suspension";

impl Report {
    pub fn tell(&self) {
        println!("{}", serde_json::json!(self));
    }
}

pub fn step(what: &str) {
    Report::Step(what.into()).tell();
}

/// What one process costs a card beyond the sizes in its requests, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Costs {
    /// The part that NVML puts down to the process.
    pub overhead: u64,
    /// The part that it puts down to nobody.
    #[serde(skip_serializing_if = "is_default")]
    pub uncharged: u64,
    /// Whether NVML knew the probe by another PID than its own, as where the node is a container.
    #[serde(skip_serializing_if = "is_default")]
    pub foreign_pids: bool,
}

impl Costs {
    pub fn total(self) -> u64 {
        self.overhead + self.uncharged
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
