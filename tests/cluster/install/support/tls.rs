//! Fresh handshakes with each replica. The API server keeps its connections, so its calls alone would not
//! show a certificate that a restarted API server could not trust.

use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore};
use vramshare_dev::Cluster;
use vramshare_dev::local::forward::Forward;

pub const HOST: &str = "vramshare-webhook.vramshare-system.svc";

pub type Certificate = CertificateDer<'static>;

/// The webhook's replicas as they were when this was made.
pub struct Replicas {
    cluster: Cluster,
    forwards: Vec<Forward>,
}

impl Replicas {
    pub async fn of(cluster: &Cluster) -> Result<Self> {
        let mut forwards = Vec::new();
        for pod in cluster.product_pods("webhook").await? {
            let address = pod.status.and_then(|status| status.pod_ip).context("a replica has no address")?;
            forwards.push(cluster.forward(SocketAddr::new(address.parse()?, 8443)).await?);
        }
        ensure!(forwards.len() == 2, "there are {} replicas", forwards.len());
        Ok(Self { cluster: cluster.clone(), forwards })
    }

    /// What each replica serves to a client that trusts the `caBundle` as it is now.
    pub async fn served(&self) -> Result<Vec<Certificate>> {
        let mut served = Vec::new();
        for forward in &self.forwards {
            let (address, trusted) = (forward.address, trusted(&self.cluster).await?);
            served.push(tokio::task::spawn_blocking(move || handshake(address, trusted)).await??);
        }
        Ok(served)
    }

    /// Waits until all replicas serve one certificate that is not `old`, and returns it.
    pub async fn wait_for_other_than(&self, old: Option<&Certificate>) -> Result<Certificate> {
        let agreed = async || {
            let served = self.served().await?;
            ensure!(served[0] == served[1], "the replicas differ");
            ensure!(Some(&served[0]) != old, "they serve the old one");
            Ok(served[0].clone())
        };
        self.cluster.wait_for("the replicas to serve a new certificate", agreed).await
    }
}

/// The CAs in the pod webhook's `caBundle`.
pub async fn trusted(cluster: &Cluster) -> Result<Vec<Certificate>> {
    let configuration = cluster.api::<MutatingWebhookConfiguration>().get("vramshare").await?;
    let first = configuration.webhooks.into_iter().flatten().next();
    let bundle = first.and_then(|webhook| webhook.client_config.ca_bundle).unwrap_or_default();
    Ok(CertificateDer::pem_slice_iter(&bundle.0).collect::<Result<_, _>>()?)
}

fn handshake(address: SocketAddr, trusted: Vec<Certificate>) -> Result<Certificate> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(trusted);
    #[allow(deprecated, reason = "the workspace enables one provider, which this picks")]
    let config = ClientConfig::builder().with_root_certificates(roots).with_no_client_auth();
    let mut connection = ClientConnection::new(Arc::new(config), HOST.try_into()?)?;
    let mut socket = TcpStream::connect(address)?;
    socket.set_read_timeout(Some(Duration::from_secs(20)))?;
    while connection.is_handshaking() {
        connection.complete_io(&mut socket).context("a handshake with a replica failed")?;
    }
    connection.peer_certificates().and_then(|chain| chain.first()).cloned().context("it sent no certificate")
}
