//! `vramshare-agent`: reports a node's cards, hands them to containers, and has the last word on who gets what.
//!
//! `state` is what the agent knows, `decide` has pure functions of that, and `host` talks to the node. The other
//! modules are the tasks that join them. A container's way through is `device_plugin`, `allocate`, `ledger_writer`.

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
mod state;
mod usage;
mod watches;

use clap::Parser;

use crate::options::Options;

fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = if options.print_cards {
        runtime.block_on(run::print_cards(options))
    } else {
        let _logs = vramshare_runtime::logs::init_non_blocking(options.log_format);
        runtime.block_on(async {
            tokio::select! {
                result = run::run(options) => result,
                failure = host::watchdog::kill_if_frozen() => failure,
            }
        })
    };
    // A call into a wedged driver never returns, so do not wait for the blocking threads.
    runtime.shutdown_background();
    result
}
