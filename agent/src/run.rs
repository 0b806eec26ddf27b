//! Starting the parts, and stopping them in order.

use std::sync::Arc;

use anyhow::{Context, bail};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    task::JoinSet,
};
use tracing::info;

use crate::{books::Books, http, node::Node, nvml, options::Options, plugin, usage};

pub async fn run(options: Options) -> anyhow::Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let client = kube::Client::try_default().await.context("cannot find credentials for the API server")?;
    let address = options.http_listen;
    let listener = TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
    let node = Arc::new(Node::new(options, client));
    let books = Arc::new(Books::open(node.clone())?);

    // None of these ends by itself. If one does, the process exits and Kubernetes starts a sound one.
    let mut tasks = JoinSet::new();
    tasks.spawn(http::serve(listener, node.clone()));
    tasks.spawn(node.clone().follow());
    let (survey, surveys) = tokio::sync::watch::channel(nvml::Survey::default());
    tasks.spawn(nvml::survey(node.options.driver_root.clone(), node.options.recovery_seconds, survey));
    tasks.spawn(usage::attribute(node.clone(), surveys));
    tasks.spawn(books.clone().keep());
    tasks.spawn(plugin::serve(node.clone(), books.clone()));
    tasks.spawn(plugin::watch_for_rivals(node.clone()));
    tokio::select! {
        _ = terminate.recv() => {}
        ended = tasks.join_next() => bail!("a task ended unexpectedly: {ended:?}"),
    }

    // The kubelet fails a pod that arrives while no agent runs. So first stop new reservations, then serve the
    // pods that are already on their way.
    info!("draining");
    node.update(|state| state.is_stopping = true);
    books.drain().await;
    Ok(())
}
