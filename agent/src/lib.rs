//! The node agent: it reports a node's cards, hands them to containers, and has the last word on who gets what.
//!
//! `state` is what the agent knows, `decide` has pure functions of that, and `host` talks to the node. The other
//! modules are the tasks that join them. A container's way through is `device_plugin`, `allocate`, `ledger_writer`.
//!
//! Beside the program, the benchmarks use this library, to keep the ledgers of nodes that have no kubelet.

mod allocate;
mod cap;
mod decide;
mod device_plugin;
mod dra;
mod host;
mod http;
mod ledger_writer;
mod metrics;
mod options;
mod proto;
mod rivals;
mod run;
pub mod state;
mod usage;
mod watches;

pub use self::{
    decide::start::vet,
    host::{record_file::RecordFile, watchdog::kill_if_frozen},
    ledger_writer::LedgerWriter,
    options::Options,
    run::{print_cards, run},
};
