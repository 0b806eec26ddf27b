//! Starting the parts, and stopping them in order.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, bail};
use kube::Client;
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    task::JoinSet,
};
use tokio_util::sync::CancellationToken;
use tracing::info;

use crate::{
    admission::{Binds, Reviewer},
    cache::Cache,
    ledger_writer::LedgerWriter,
    metrics::Metrics,
    options::Options,
    reconciler::{Election, Reconciler},
    server::{self, Lifecycle},
    tenants::Tenants,
};

pub async fn run(options: Options) -> anyhow::Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let config = kube::Config::infer().await.context("cannot find credentials for the API server")?;
    let client = Client::try_from(config.clone())?;
    let bind = async |address| {
        TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))
    };
    let (cache, metrics) = (Arc::new(Cache::default()), Arc::new(Metrics::new()));
    let lifecycle = Arc::new(Lifecycle::default());

    // None of these ends by itself. If one does, the process exits and Kubernetes starts a sound one.
    let mut tasks = JoinSet::new();
    tasks.spawn(server::serve_status(
        bind(options.http_listen).await?,
        lifecycle.clone(),
        cache.clone(),
        metrics.clone(),
        options.settings(),
    ));
    tasks.spawn(cache.clone().follow(client.clone()));
    if options.settings().growing_pools().next().is_some() {
        tasks.spawn(cache.clone().follow_autoscalers(client.clone()));
    }

    let starting = async {
        let certificates =
            vramshare_certs::start(options.tls.clone(), client.clone(), &options.namespace).await?;
        cache.synced().await;
        anyhow::Ok(certificates)
    };
    let certificates = tokio::select! {
        certificates = starting => certificates?,
        _ = terminate.recv() => return Ok(()),
        ended = tasks.join_next() => bail!("a task ended unexpectedly: {ended:?}"),
    };

    let ledgers = LedgerWriter::new(client.clone(), cache.clone(), metrics.clone());
    let reviewer = Reviewer {
        client: client.clone(),
        cache: cache.clone(),
        ledgers: ledgers.clone(),
        binds: Binds::new(options.replicas.get()),
        settings: options.settings(),
        metrics: metrics.clone(),
    };
    let tenants = Tenants {
        client: client.clone(),
        cache: cache.clone(),
        namespace: options.namespace.clone(),
        agent_port: options.agent_http_port,
        settings: options.settings(),
        turn: Default::default(),
    };
    let stop = CancellationToken::new();
    let (listener, tls) = (bind(options.listen).await?, certificates.server_config());
    let serving = tokio::spawn(server::serve_admission(
        listener,
        tls,
        reviewer,
        tenants,
        lifecycle.clone(),
        stop.clone(),
    ));

    let identity = options.identity.clone().unwrap_or_else(|| format!("{:016x}", rand::random::<u64>()));
    let election = Election::new(
        client.clone(),
        &options.namespace,
        &options.lease_name,
        &identity,
        &options.settings(),
    );
    // kube would repeat a request that a disruption budget refuses fifteen times. The reconciler has its own backoff.
    let mut no_retries = config;
    no_retries.default_retry = false;
    let reconciler =
        Reconciler::new(no_retries.try_into()?, cache, ledgers, options.settings(), metrics, &identity);
    lifecycle.serve(certificates);
    info!(address = %options.listen, "serving admission");
    tokio::select! {
        () = election.lead(|| reconciler.run()) => {}
        _ = terminate.recv() => {}
        ended = tasks.join_next() => bail!("a task ended unexpectedly: {ended:?}"),
    }

    info!(seconds = options.drain_seconds, "draining");
    lifecycle.drain();
    tokio::join!(election.resign(), tokio::time::sleep(Duration::from_secs(options.drain_seconds)));
    stop.cancel();
    // The API server gives up on a review after 10 s, so nothing older is worth finishing.
    tokio::time::timeout(Duration::from_secs(10), serving).await.ok();
    Ok(())
}
