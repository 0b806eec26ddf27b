//! What the webhook and the agent both need around their decisions: logs, watches, writes, events, probes and backoff.

mod backoff;
pub mod events;
pub mod ledger;
pub mod logs;
pub mod probes;
mod watch;

pub use self::{
    backoff::Backoff,
    watch::{Interrupted, Selector, watch},
};
