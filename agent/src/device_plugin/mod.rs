//! The kubelet device plugin: serve, register, and do both again whenever the kubelet comes back.

mod service;

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use futures::future::try_join_all;
use jiff::Timestamp;
use tokio::{
    net::{UnixListener, UnixStream},
    task::JoinSet,
    time::{Instant, sleep, timeout},
};
use tokio_stream::wrappers::UnixListenerStream;
use tokio_util::sync::CancellationToken;
use tracing::info;

use self::service::Service;
use crate::{
    allocate::{AllocateCalls, Allocator},
    decide::devices,
    host::{checkpoint, kubelet},
    proto::device_plugin::device_plugin_server::DevicePluginServer,
    rivals,
    state::{PluginState, Served, State},
};

/// Between two sessions, so that a kubelet that hangs up at once is not called in a tight loop.
const SESSION_GAP: Duration = Duration::from_millis(50);
const POLL: Duration = Duration::from_secs(1);
/// Aliyun's plugin is also gone for a moment when it, or the kubelet, restarts.
const OLD_PLUGIN_ABSENCE: Duration = Duration::from_secs(5);
const FIRST_LIST: Duration = Duration::from_secs(10);

pub async fn serve(allocator: Arc<Allocator>) {
    let (state, folder) = (&allocator.state, &allocator.options.device_plugin_dir);
    state.until(State::is_synced).await;
    let mut old_plugin_seen: Option<Instant> = None;
    loop {
        if rivals::aliyun_is_alive(folder).await {
            old_plugin_seen = Some(Instant::now());
        }
        let must_wait = old_plugin_seen.is_some_and(|at| at.elapsed() < OLD_PLUGIN_ABSENCE);
        if !must_wait && !state.read(State::has_taken_over) {
            match checkpoint::given_cards(folder) {
                Ok(given) => state.update(|state| state.given = given),
                Err(error) => {
                    info!(%error, "cannot read the kubelet's checkpoint, so running pods go by their annotations")
                }
            }
        }
        let (plugin, pause) = if must_wait {
            (PluginState::WaitingForOldPlugin, POLL)
        } else if state.read(|state| state.shared_cards().next().is_none()) {
            (PluginState::Unregistered(None), POLL)
        } else if let Err(error) = UnixStream::connect(folder.join(kubelet::SOCKET)).await {
            let cause = format!(
                "the kubelet is down, or its folder is not the chart's kubelet path ({})",
                error.kind()
            );
            state.set(|state| &mut state.plugin, PluginState::Unregistered(Some(cause)));
            timeout(POLL, kubelet::until_up(&folder.join(kubelet::SOCKET))).await.ok();
            continue;
        } else {
            match session(&allocator).await {
                Ok(()) => (PluginState::Unregistered(None), SESSION_GAP),
                Err(error) => (
                    PluginState::Unregistered(Some(format!("cannot register with the kubelet: {error:#}"))),
                    POLL,
                ),
            }
        };
        state.set(|state| &mut state.plugin, plugin);
        sleep(pause).await;
    }
}

/// Serves until the kubelet hangs up, the cards change, or Aliyun's plugin comes back.
async fn session(allocator: &Arc<Allocator>) -> anyhow::Result<()> {
    let (state, folder) = (&allocator.state, &allocator.options.device_plugin_dir);
    let ended = CancellationToken::new();
    let _hang_up = ended.clone().drop_guard();
    let cards = state.read(State::card_sizes);
    state.update(|state| state.pods.kubelet_relists(Instant::now().into_std()));
    // A kubelet with no checkpoint knows of no holder either.
    let holders = checkpoint::holders(folder, Served::Aliyun.resource()).unwrap_or_default();
    let plugins = state
        .read(|state| devices::aliyun_ids(&cards, allocator.options.aliyun_unit, &holders, &state.pods))
        .map(|ids| (Served::Aliyun, ids))
        .into_iter()
        .chain([(Served::Share, devices::share_ids())]);

    let calls = Arc::new(AllocateCalls::default());
    let (mut sockets, mut registrations, mut servers) = (Vec::new(), Vec::new(), JoinSet::new());
    kubelet::remove_our_sockets(folder);
    for (served, device_ids) in plugins {
        // A newer kubelet refuses a name for as long as it takes the last plugin of that name to be there.
        let name =
            format!("{}{}-{:x}.sock", kubelet::OUR_SOCKETS, served.name(), Timestamp::now().as_millisecond());
        let path = folder.join(&name);
        let listener =
            UnixListener::bind(&path).with_context(|| format!("cannot listen on {}", path.display()))?;
        let listed = CancellationToken::new();
        let service = Service {
            served,
            device_ids,
            allocator: allocator.clone(),
            calls: calls.clone(),
            listed: listed.clone(),
            ended: ended.clone(),
        };
        let server = tonic::transport::Server::builder().add_service(DevicePluginServer::new(service));
        servers.spawn(server.serve_with_incoming_shutdown(
            UnixListenerStream::new(listener),
            ended.clone().cancelled_owned(),
        ));
        registrations.push(async move {
            kubelet::register(&folder.join(kubelet::SOCKET), &name, served.resource()).await?;
            timeout(FIRST_LIST, listed.cancelled()).await.context("the kubelet did not ask for the devices")
        });
        sockets.push(path);
    }
    // Together, since a restarted kubelet fails the pods that it checks before it has the devices.
    try_join_all(registrations).await?;
    info!("registered with the kubelet");
    let at = Timestamp::from_second(Timestamp::now().as_second())?;
    state.update(|state| state.plugin = PluginState::Registered { at, cards: cards.clone() });

    let is_displaced = async {
        while sockets.iter().all(|path| path.exists()) && !rivals::aliyun_is_alive(folder).await {
            sleep(POLL).await;
        }
    };
    // Hanging up would fail the pods that are on their way, so the ledger closes the node first.
    let is_outdated = async {
        loop {
            state.until(|state| state.card_sizes() != cards).await;
            allocator.ledger.drain().await;
            if state.read(State::card_sizes) != cards {
                break;
            }
        }
    };
    tokio::select! {
        () = ended.cancelled() => {}
        () = is_displaced => {}
        () = is_outdated => {}
    }
    // The kubelet must have seen this session end before the next begins, or it would take that one for ended.
    ended.cancel();
    timeout(POLL, servers.join_all()).await.ok();
    Ok(())
}
