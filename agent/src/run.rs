//! Starting the parts, and stopping them in order.

use std::{os::unix::fs::MetadataExt, path::Path, sync::Arc, time::Duration};

use anyhow::{Context, bail};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    sync::watch,
    task::JoinSet,
    time::{sleep, timeout},
};
use tracing::{info, warn};
use vramshare_runtime::events::Events;

use crate::{
    allocate::Allocator,
    cap::{MemoryCap, lender},
    device_plugin, dra,
    host::{lock_file, nvml, processes::PROC, record_file::RecordFile},
    http,
    ledger_writer::LedgerWriter,
    metrics::Counters,
    options::Options,
    rivals,
    state::{SharedState, State, Survey},
    usage, watches,
};

const FOLDER_CHECK: Duration = Duration::from_secs(2);
const WITHOUT_DRIVER: Duration = Duration::from_secs(10);

pub async fn run(options: Options) -> anyhow::Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let client = kube::Client::try_default().await.context("cannot find credentials for the API server")?;
    std::fs::create_dir_all(&options.state_dir)
        .with_context(|| format!("cannot create the state folder {}", options.state_dir.display()))?;
    if let Err(error) = lock_file::take(&options.state_dir).await {
        warn!("another agent may run on this node: {error:#}");
    }
    let address = options.http_listen;
    let listener = TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;

    let (options, state, counters) = (Arc::new(options), SharedState::default(), Counters::default());
    let record = Arc::new(RecordFile::open(&options.state_dir)?);
    let events = Events::new(client.clone(), "vramshare-agent", &options.node_name, "Share");
    let ledger = Arc::new(LedgerWriter::new(
        options.clone(),
        PROC.into(),
        client.clone(),
        state.clone(),
        record.clone(),
        events.clone(),
        counters.clone(),
    ));
    let cap = Arc::new(MemoryCap::new(options.clone(), state.clone(), record.clone(), events.clone()));
    let allocator = Allocator {
        options: options.clone(),
        client: client.clone(),
        state: state.clone(),
        record: record.clone(),
        ledger: ledger.clone(),
        cap: cap.clone(),
        events,
        counters: counters.clone(),
    };

    // None of these ends by itself. If one does, the process exits and Kubernetes starts a sound one.
    let mut tasks = JoinSet::new();
    tasks.spawn(http::serve(listener, options.clone(), state.clone(), counters));
    tasks.spawn(watches::follow(options.clone(), client.clone(), state.clone()));
    tasks.spawn(dra::follow(options.node_name.clone(), client.clone(), state.clone()));
    let (survey, surveys) = watch::channel(Survey::default());
    let xids = record.read(|record| record.xids.clone());
    tasks.spawn(nvml::survey(options.driver_root.clone(), options.xids.clone(), xids, survey));
    tasks.spawn(usage::attribute(options.clone(), state.clone(), record, cap.files(), surveys));
    let (files, lent) = (cap.files(), state.clone());
    tasks.spawn_blocking(move || lender::run(files, lent));
    tasks.spawn(ledger.clone().keep());
    tasks.spawn(cap.clone().keep_proved());
    tasks.spawn(cap.keep_files());
    tasks.spawn(device_plugin::serve(Arc::new(allocator)));
    tasks.spawn(rivals::watch(options.clone(), state.clone()));
    tokio::select! {
        _ = terminate.recv() => {}
        () = is_removed(&options.state_dir) => warn!("the state folder has been removed; exiting, to be given a new one"),
        () = stays_without_driver(&state), if options.driver_root.is_none() => {
            bail!("the runtime gave this container no working NVIDIA driver; exiting, so that the next may get one")
        }
        ended = tasks.join_next() => bail!("a task ended unexpectedly: {ended:?}"),
    }

    // The kubelet fails a pod that arrives while no agent runs. So first stop new reservations, then serve the
    // pods that are already on their way.
    info!("draining");
    state.update(|state| state.is_stopping = true);
    ledger.drain().await;
    Ok(())
}

/// A container keeps its mount of a folder that the node has removed, and can write nothing there.
async fn is_removed(folder: &Path) {
    while folder.metadata().is_ok_and(|folder| folder.nlink() > 0) {
        sleep(FOLDER_CHECK).await;
    }
}

/// NVIDIA's runtime hands out the driver only as a container starts, and starts it without while the driver is not
/// loaded, as after a reboot under the GPU Operator. The wait is long enough for the ledger to say so.
async fn stays_without_driver(state: &SharedState) {
    let lacks = |state: &State| state.survey.as_ref().is_some_and(|survey| survey.cannot_open);
    loop {
        state.until(lacks).await;
        if timeout(WITHOUT_DRIVER, state.until(|state| !lacks(state))).await.is_err() {
            return;
        }
    }
}

/// It takes the second survey, by which time it is known whether each card reports Xids.
pub async fn print_cards(options: Options) -> anyhow::Result<()> {
    let (survey, mut surveys) = watch::channel(Survey::default());
    tokio::spawn(nvml::survey(options.driver_root, options.xids, Default::default(), survey));
    surveys.changed().await?;
    surveys.changed().await?;
    let survey = surveys.borrow().clone();
    println!("{}", serde_json::to_string_pretty(&survey)?);
    survey.driver_error.map_or(Ok(()), |error| bail!(error))
}
