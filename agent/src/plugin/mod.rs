//! The kubelet device plugin: serve, register, and do both again whenever the kubelet comes back.

mod handover;
mod identity;
pub mod kubelet;
mod overlap;
mod proto;
mod rivals;
mod service;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::Context;
use jiff::Timestamp;
use tokio::{
    net::{UnixListener, UnixStream},
    time::{Instant, sleep, timeout},
};
use tokio_stream::wrappers::UnixListenerStream;
use tokio_util::sync::CancellationToken;
use tracing::info;
use vramshare_shared::{
    Mib, Unit,
    ledger::{Card, GpuNodeSpec},
};

pub use self::{handover::Handover, rivals::watch_for_rivals};
use self::{proto::device_plugin::device_plugin_server::DevicePluginServer, service::Service};
use crate::{
    books::Books,
    node::{Node, PluginState, State},
    pods::Served,
};

const KUBELET_SOCKET: &str = "kubelet.sock";
const SOCKET_PREFIX: &str = "vramshare-";
/// One is used for each GPU container, so this only has to be more than a node can run.
const SHARES: usize = 1000;
/// A restarted kubelet fails the pods that it admits before the agent is back, so the agent is quick about it.
const KUBELET_POLL: Duration = Duration::from_millis(50);
const POLL: Duration = Duration::from_secs(1);
/// Aliyun's plugin is also gone for a moment when it, or the kubelet, restarts.
const OLD_PLUGIN_ABSENCE: Duration = Duration::from_secs(5);
const FIRST_LIST: Duration = Duration::from_secs(10);

pub async fn serve(node: Arc<Node>, books: Arc<Books>) {
    node.until(State::is_synced).await;
    let folder = &node.options.device_plugin_dir;
    let set = |plugin: PluginState| {
        if node.read(|state| state.plugin != plugin) {
            node.update(|state| state.plugin = plugin);
        }
    };
    let mut old_plugin_seen: Option<Instant> = None;
    loop {
        if rivals::aliyun_is_alive(folder).await {
            old_plugin_seen = Some(Instant::now());
        }
        let (state, pause) = if old_plugin_seen.is_some_and(|at| at.elapsed() < OLD_PLUGIN_ABSENCE) {
            (PluginState::WaitingForOldPlugin, POLL)
        } else if node.read(|state| state.shared_cards().next().is_none()) {
            (PluginState::Unregistered(None), POLL)
        } else if let Err(error) = UnixStream::connect(folder.join(KUBELET_SOCKET)).await {
            let cause = format!(
                "the kubelet is down, or its folder is not the chart's kubelet path ({})",
                error.kind()
            );
            (PluginState::Unregistered(Some(cause)), KUBELET_POLL)
        } else {
            match session(&node, &books).await {
                Ok(()) => (PluginState::Unregistered(None), KUBELET_POLL),
                Err(error) => (
                    PluginState::Unregistered(Some(format!("cannot register with the kubelet: {error:#}"))),
                    POLL,
                ),
            }
        };
        set(state);
        sleep(pause).await;
    }
}

/// The IDs that Aliyun's plugin would give these cards, so that the devices its pods hold stay known.
fn aliyun_ids(sizes: &BTreeMap<String, Mib>, unit: Unit) -> Option<Vec<String>> {
    let cards = sizes.values().map(|size| Card { total_mib: *size, ..Default::default() }).collect();
    let mut spec = GpuNodeSpec { cards, ..Default::default() };
    spec.agent.aliyun_unit = unit;
    let ids =
        sizes.iter().flat_map(|(uuid, size)| (0..unit.count(*size)).map(move |n| format!("{uuid}-_-{n}")));
    spec.serves_aliyun_devices().then(|| ids.collect())
}

/// Serves until the kubelet hangs up, the cards change, or Aliyun's plugin comes back.
async fn session(node: &Arc<Node>, books: &Arc<Books>) -> anyhow::Result<()> {
    let folder = &node.options.device_plugin_dir;
    let ended = CancellationToken::new();
    let _hang_up = ended.clone().drop_guard();
    let cards = node.read(State::card_sizes);
    node.update(|state| state.pods.kubelet_relists(Duration::ZERO));
    let shares = (0..SHARES).map(|n| format!("share-{n}")).collect();
    let plugins = aliyun_ids(&cards, node.options.aliyun_unit)
        .map(|ids| (Served::Aliyun, "aliyun", ids))
        .into_iter()
        .chain([(Served::Share, "share", shares)]);

    let calls = Arc::new(overlap::Calls::default());
    let (mut sockets, mut servers) = (Vec::new(), tokio::task::JoinSet::new());
    for (served, name, device_ids) in plugins {
        let name = format!("{SOCKET_PREFIX}{name}.sock");
        let path = folder.join(&name);
        std::fs::remove_file(&path).ok();
        let listener =
            UnixListener::bind(&path).with_context(|| format!("cannot listen on {}", path.display()))?;
        let listed = CancellationToken::new();
        let service = Service {
            served,
            device_ids,
            node: node.clone(),
            books: books.clone(),
            calls: calls.clone(),
            listed: listed.clone(),
            ended: ended.clone(),
        };
        let server = tonic::transport::Server::builder().add_service(DevicePluginServer::new(service));
        servers.spawn(server.serve_with_incoming_shutdown(
            UnixListenerStream::new(listener),
            ended.clone().cancelled_owned(),
        ));
        kubelet::register(&folder.join(KUBELET_SOCKET), &name, served.resource()).await?;
        timeout(FIRST_LIST, listed.cancelled()).await.context("the kubelet did not ask for the devices")?;
        sockets.push(path);
    }
    info!("registered with the kubelet");
    let at = Timestamp::from_second(Timestamp::now().as_second())?;
    node.update(|state| state.plugin = PluginState::Registered { at, cards: cards.clone() });

    let is_displaced = async {
        while sockets.iter().all(|path| path.exists()) && !rivals::aliyun_is_alive(folder).await {
            sleep(POLL).await;
        }
    };
    // Hanging up would fail the pods that are on their way, so the ledger closes the node first.
    let is_outdated = async {
        loop {
            node.until(|state| state.card_sizes() != cards).await;
            books.drain().await;
            if node.read(State::card_sizes) != cards {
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
