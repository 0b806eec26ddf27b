//! `vramshare-webhook`: admission, which every replica serves, and the reconciler, which the leader runs.

mod admission;
mod books;
mod cache;
mod metrics;
mod options;
mod reconciler;
mod run;
mod server;

use clap::Parser;
use tracing_subscriber::EnvFilter;

use crate::options::{LogFormat, Options};

// One thread for each core would be dozens on a large node, each with its own allocator arena.
#[tokio::main(worker_threads = 2)]
async fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    if options.print_crd {
        print!("{}", serde_saphyr::to_string(&vramshare_shared::ledger::GpuNode::definition())?);
        return Ok(());
    }
    // kube logs every failed request and watch. Those that matter are logged here, and paced.
    let wanted = std::env::var("RUST_LOG").unwrap_or_else(|_| "info".into());
    let filter = EnvFilter::new(format!("kube_client=off,kube_runtime=off,{wanted}"));
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_ansi(false);
    match options.log_format {
        LogFormat::Text => logs.init(),
        LogFormat::Json => logs.json().flatten_event(true).init(),
    }
    run::run(options).await
}
