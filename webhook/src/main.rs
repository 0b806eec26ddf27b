//! `vramshare-webhook`: admission, which every replica serves, and the reconciler, which the leader runs.

mod admission;
mod cache;
mod demand;
mod ledger_writer;
mod metrics;
mod options;
mod reconciler;
mod run;
mod server;
mod tenants;
#[cfg(test)]
mod testing;
mod uninstall;

use clap::Parser;
use vramshare_runtime::logs;

use crate::options::Options;

// One thread for each core would be dozens on a large node, each with its own allocator arena.
#[tokio::main(worker_threads = 2)]
async fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    if options.print_crd {
        print!("{}", serde_saphyr::to_string(&vramshare_shared::api::GpuNode::definition())?);
        return Ok(());
    }
    if options.remove_capacity {
        logs::init(options.log_format);
        return uninstall::remove_capacity().await;
    }
    let _logs = logs::init_non_blocking(options.log_format);
    run::run(options).await
}
