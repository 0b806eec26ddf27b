//! The stored formats: the `GpuNode`, the ticket, the affinity terms and the annotations.
//!
//! What one release has stored, every later one must open whole, and two releases run side by side during an upgrade
//! or a rollback. `docs/design.md` has the rules, and `tests/fixtures` has samples of each release.

pub mod affinity;
pub mod annotations;
mod card;
mod claim;
mod compute;
mod condition;
mod decode;
mod definition;
mod gpu_node;
mod links;
mod request;
mod reservation;
mod selector;
mod stretch;
mod suspension;
pub mod ticket;
mod unknown;
mod violation;

pub use self::{
    card::{Card, CardName, Fault, FaultReason, Slice},
    claim::{CardClaim, ClaimKind, ClaimPause, Emptied},
    compute::Compute,
    condition::{Condition, ConditionReason},
    decode::Decoded,
    gpu_node::{Agent, AgentState, GpuNode, GpuNodeSpec, Summary},
    request::{Amount, Group, Policy, Request},
    reservation::{PodRef, Reservation, Shares, Stray},
    selector::{CardSelector, ModelPattern, Slices},
    stretch::{Resize, ResizeReason, Stretch},
    suspension::{Awake, AwakeReason, Suspension},
    unknown::{UnknownFields, UnknownValue},
    violation::{Uncapped, Violation, ViolationKind},
};

/// What an agent can do. The first release lists nothing.
pub mod feature {
    /// It keeps the ledger's fields that it does not know.
    pub const UNKNOWN_FIELDS: &str = "unknown-fields";
    /// It refuses a pod whose ticket it cannot read, or that requires a feature that it lacks.
    pub const TICKET_CHECKS: &str = "ticket-checks";
    /// It gives no other pod a card that is held alone.
    pub const EXCLUSIVE: &str = "exclusive";
    /// It lends unbooked memory, and resizes running pods.
    pub const LOANS: &str = "loans";

    /// It has proved the memory cap on the node's driver.
    pub const MEMORY_CAP: &str = "memory-cap";
    /// It has the pods on each card take turns.
    pub const COMPUTE_SHARES: &str = "compute-shares";

    /// Those that depend on the node and on the chart's values.
    pub const OPTIONAL: [&str; 2] = [MEMORY_CAP, COMPUTE_SHARES];
    /// Those that every agent of this release has.
    pub const ALL: [&str; 4] = [UNKNOWN_FIELDS, TICKET_CHECKS, EXCLUSIVE, LOANS];
}
