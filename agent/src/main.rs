//! `vramshare-agent`: reports a node's cards, hands them to containers, and has the last word on who gets what.

mod books;
mod events;
mod http;
mod metrics;
mod node;
mod nvml;
mod options;
mod plugin;
mod pods;
mod run;
mod usage;

use clap::Parser;
use tracing_subscriber::EnvFilter;

use crate::options::{LogFormat, Options};

fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    // kube logs every failed request and watch. Those that matter are logged here, and paced.
    let wanted = std::env::var("RUST_LOG").unwrap_or_else(|_| "info".into());
    let filter = EnvFilter::new(format!("kube_client=off,kube_runtime=off,{wanted}"));
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_ansi(false);
    match options.log_format {
        LogFormat::Text => logs.init(),
        LogFormat::Json => logs.json().flatten_event(true).init(),
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(run::run(options));
    // A call into a wedged driver never returns, so do not wait for the blocking threads.
    runtime.shutdown_background();
    result
}
