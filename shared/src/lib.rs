//! vramshare's vocabulary and its decisions.
//!
//! Everything here is synchronous and has no client, clock or NVML. Callers feed in objects and the time, and
//! carry out what comes back, so the webhook, the agent, the CLI and the tests all run the same code.

pub mod admit;
pub mod cluster;
pub mod ledger;
pub mod mirror;
pub mod names;
pub mod placement;
pub mod plan;
pub mod quantity;
pub mod request;
pub mod restore;
pub mod settings;
pub mod size;
pub mod sketch;
pub mod text;
pub mod ticket;
pub mod usage;

pub use jiff::{SignedDuration, Timestamp};
pub use settings::Settings;
pub use size::{Fraction, Mib, Unit};
