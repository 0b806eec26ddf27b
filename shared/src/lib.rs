//! vramshare's vocabulary and its decisions.
//!
//! Everything here is synchronous and has no client, clock or NVML. Callers feed in objects and the time, and
//! carry out what comes back, so the webhook, the agent, the CLI and the tests all run the same code.
//!
//! Each of these modules uses only those before it: [`api`], [`ledger`], [`request`], [`cluster`], [`placement`],
//! [`queue`], [`pools`], [`steering`], [`admission`], [`plan`], [`explain`]. A pod meets [`admission`] first, [`plan`] if it waits, and
//! [`steering`] on the way to its node.

pub mod admission;
pub mod api;
pub mod cluster;
pub mod containers;
pub mod enforcement;
pub mod explain;
pub mod ledger;
pub mod memory_cap;
pub mod names;
pub mod placement;
pub mod plan;
pub mod pools;
pub mod price;
pub mod quantity;
pub mod queue;
pub mod request;
pub mod settings;
pub mod size;
pub mod steering;
pub mod synthetic;
pub mod text;
pub mod usage;

pub use jiff::{SignedDuration, Timestamp};
pub use settings::{Pool, Settings};
pub use size::{Fraction, Mib, Unit};
