//! Calling the kubelet. Each call has a connection of its own, so a kubelet restart leaves nothing to repair.

use std::{
    io::ErrorKind,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::Context;
use hyper_util::rt::TokioIo;
use tokio::{net::UnixStream, time::sleep};
use tonic::transport::{Channel, Endpoint};

use crate::proto::{
    device_plugin::{RegisterRequest, registration_client::RegistrationClient},
    pod_resources::{
        AllocatableResourcesRequest, ContainerDevices, ListPodResourcesRequest, PodResources,
        pod_resources_lister_client::PodResourcesListerClient,
    },
};

/// In the folder of the device plugins.
pub const SOCKET: &str = "kubelet.sock";
/// How the names of our own sockets there begin.
pub const OUR_SOCKETS: &str = "vramshare-";
const TIMEOUT: Duration = Duration::from_secs(5);
/// A restarted kubelet can check its pods within 0.1 s of listening, and fails those that find no plugin. The pause grows
/// to ten times this while the kubelet stays away.
const RETURN_POLL: Duration = Duration::from_millis(5);
/// With the unit MiB, the kubelet lists tens of thousands of devices.
const MAX_ANSWER_BYTES: usize = 64 << 20;

async fn connect(socket: &Path) -> anyhow::Result<Channel> {
    let path = socket.to_owned();
    let connector = tower::service_fn(move |_| {
        let path = path.clone();
        async move { UnixStream::connect(path).await.map(TokioIo::new) }
    });
    let endpoint = Endpoint::from_static("http://localhost").connect_timeout(TIMEOUT).timeout(TIMEOUT);
    endpoint
        .connect_with_connector(connector)
        .await
        .with_context(|| format!("cannot reach the kubelet at {}", socket.display()))
}

pub fn remove_our_sockets(folder: &Path) {
    for file in std::fs::read_dir(folder).into_iter().flatten().flatten() {
        if file.file_name().to_string_lossy().starts_with(OUR_SOCKETS) {
            std::fs::remove_file(file.path()).ok();
        }
    }
}

pub async fn until_up(socket: &Path) {
    let began = Instant::now();
    while UnixStream::connect(socket).await.is_err() {
        sleep((began.elapsed() / 4000).clamp(RETURN_POLL, 10 * RETURN_POLL)).await;
    }
}

pub async fn register(kubelet_socket: &Path, socket_name: &str, resource: &str) -> anyhow::Result<()> {
    let request = RegisterRequest {
        version: "v1beta1".into(),
        endpoint: socket_name.into(),
        resource_name: resource.into(),
    };
    RegistrationClient::new(connect(kubelet_socket).await?).register(request).await?;
    Ok(())
}

async fn lister(socket: &Path) -> anyhow::Result<PodResourcesListerClient<Channel>> {
    Ok(PodResourcesListerClient::new(connect(socket).await?).max_decoding_message_size(MAX_ANSWER_BYTES))
}

/// The pods that the kubelet knows, the one that it is admitting included.
pub async fn list_pods(socket: &Path) -> anyhow::Result<Vec<PodResources>> {
    Ok(lister(socket).await?.list(ListPodResourcesRequest {}).await?.into_inner().pod_resources)
}

/// The pods that the kubelet may yet start: none if it is down, since it lists afresh when it returns. `None` if it is
/// up and does not answer.
pub async fn pods_it_may_start(socket: &Path) -> Option<Vec<PodResources>> {
    match UnixStream::connect(socket).await.map_err(|error| error.kind()) {
        Err(ErrorKind::NotFound | ErrorKind::ConnectionRefused) => Some(Vec::new()),
        _ => list_pods(socket).await.ok(),
    }
}

/// The healthy devices of every plugin.
pub async fn list_devices(socket: &Path) -> anyhow::Result<Vec<ContainerDevices>> {
    Ok(lister(socket)
        .await?
        .get_allocatable_resources(AllocatableResourcesRequest {})
        .await?
        .into_inner()
        .devices)
}

#[cfg(test)]
mod tests {
    use tokio::{net::UnixListener, time::timeout};

    use super::*;

    #[tokio::test]
    async fn the_socket_that_a_killed_kubelet_left_is_not_taken_for_its_return() {
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join(SOCKET);
        drop(UnixListener::bind(&socket).unwrap());
        let mut waiting = std::pin::pin!(until_up(&socket));
        assert!(timeout(4 * RETURN_POLL, &mut waiting).await.is_err());
        std::fs::remove_file(&socket).unwrap();
        let _returned = UnixListener::bind(&socket).unwrap();
        timeout(TIMEOUT, waiting).await.unwrap();
    }

    #[tokio::test(start_paused = true)]
    async fn a_kubelet_that_does_not_answer_is_told_from_one_that_is_down() {
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join(SOCKET);
        assert_eq!(pods_it_may_start(&socket).await, Some(Vec::new()));
        let silent = UnixListener::bind(&socket).unwrap();
        assert_eq!(pods_it_may_start(&socket).await, None);
        drop(silent);
        assert_eq!(pods_it_may_start(&socket).await, Some(Vec::new()));
    }
}
