//! Logging to standard output.

use tracing_subscriber::EnvFilter;

#[derive(clap::ValueEnum, Clone, Copy, Debug)]
pub enum Format {
    Text,
    Json,
}

pub fn init(format: Format) {
    // These log every failed request, watch and handshake. Those that matter are logged by us, and paced.
    let wanted = std::env::var("RUST_LOG").unwrap_or_else(|_| "info".into());
    let filter = EnvFilter::new(format!("kube_client=off,kube_runtime=off,tls_listener=off,{wanted}"));
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_ansi(false);
    match format {
        Format::Text => logs.init(),
        Format::Json => logs.json().flatten_event(true).with_span_list(false).init(),
    }
}
