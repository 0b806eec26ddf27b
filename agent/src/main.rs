//! `vramshare-agent`.

use clap::Parser;
use vramshare_agent::{Options, kill_if_frozen, print_cards, run};

fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = if options.print_cards {
        runtime.block_on(print_cards(options))
    } else {
        let _logs = vramshare_runtime::logs::init_non_blocking(options.log_format);
        runtime.block_on(async {
            tokio::select! {
                result = run(options) => result,
                failure = kill_if_frozen() => failure,
            }
        })
    };
    // A call into a wedged driver never returns, so do not wait for the blocking threads.
    runtime.shutdown_background();
    result
}
