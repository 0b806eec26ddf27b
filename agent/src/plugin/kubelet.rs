//! Calling the kubelet. Each call has a connection of its own, so a kubelet restart leaves nothing to repair.

use std::{path::Path, time::Duration};

use anyhow::Context;
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tonic::transport::{Channel, Endpoint};

pub use super::proto::pod_resources::ListedPod;
use super::proto::{
    device_plugin::{Enrolment, registration_client::RegistrationClient},
    pod_resources::{Query, offers::Offer, pod_resources_lister_client::PodResourcesListerClient},
};

const TIMEOUT: Duration = Duration::from_secs(5);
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

pub async fn register(kubelet_socket: &Path, socket_name: &str, resource: &str) -> anyhow::Result<()> {
    let enrolment =
        Enrolment { version: "v1beta1".into(), socket_name: socket_name.into(), resource: resource.into() };
    RegistrationClient::new(connect(kubelet_socket).await?).register(enrolment).await?;
    Ok(())
}

async fn lister(socket: &Path) -> anyhow::Result<PodResourcesListerClient<Channel>> {
    Ok(PodResourcesListerClient::new(connect(socket).await?).max_decoding_message_size(MAX_ANSWER_BYTES))
}

/// The pods that the kubelet knows, the one that it is admitting included.
pub async fn list_pods(socket: &Path) -> anyhow::Result<Vec<ListedPod>> {
    Ok(lister(socket).await?.list(Query {}).await?.into_inner().pods)
}

/// The healthy devices of every plugin.
pub async fn list_offers(socket: &Path) -> anyhow::Result<Vec<Offer>> {
    Ok(lister(socket).await?.get_allocatable_resources(Query {}).await?.into_inner().offers)
}
