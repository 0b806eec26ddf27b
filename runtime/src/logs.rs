//! Logging to standard output.

use std::{sync::mpsc, thread, time::Duration};

use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::{EnvFilter, fmt::MakeWriter};

const QUEUED_LINES: usize = 2048;
const FLUSH: Duration = Duration::from_secs(1);

#[derive(clap::ValueEnum, Clone, Copy, Debug)]
pub enum Format {
    Text,
    Json,
}

/// For a program that soon ends. Each line is written at once.
pub fn init(format: Format) {
    init_with(format, std::io::stdout);
}

/// For a server, which must go on when nobody reads its output: lines queue, and are dropped once the queue is full.
pub fn init_non_blocking(format: Format) -> Flush {
    let (queue, guard) = NonBlockingBuilder::default()
        .lossy(true)
        .buffered_lines_limit(QUEUED_LINES)
        .finish(std::io::stdout());
    init_with(format, queue);
    Flush(Some(guard))
}

/// Writes the queued lines when it is dropped.
#[must_use = "logging ends when this is dropped"]
pub struct Flush(Option<WorkerGuard>);

impl Drop for Flush {
    /// The guard itself can wait for ever, since it reports a full queue on standard output.
    fn drop(&mut self) {
        let (guard, (sender, receiver)) = (self.0.take(), mpsc::channel::<()>());
        thread::Builder::new().spawn(move || drop((guard, sender))).ok();
        receiver.recv_timeout(FLUSH).ok();
    }
}

fn init_with(format: Format, writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static) {
    // These log every failed request, watch and handshake. Those that matter are logged by us, and paced.
    let quiet = "kube_client=off,kube_runtime=off,tls_listener=off";
    // The filter takes a word that it does not know for a module's name, which must not silence all the others.
    let wanted = std::env::var("RUST_LOG").unwrap_or_default();
    let filter = EnvFilter::new(format!("info,{quiet},{}", wanted.replace("warning", "warn")));
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_ansi(false).with_writer(writer);
    match format {
        Format::Text => logs.init(),
        Format::Json => logs.json().flatten_event(true).with_span_list(false).init(),
    }
}
