//! The pair that new connections get.

use std::sync::Arc;

use jiff::Timestamp;
use rustls::{
    ServerConfig,
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};
use tokio::sync::watch;

use crate::{Error, pair::Pair};

/// A handle on the serving certificate, which may change at any time.
#[derive(Clone, Debug)]
pub struct Certificates {
    pair: watch::Receiver<Pair>,
    config: Arc<ServerConfig>,
}

impl Certificates {
    /// Also returns the sender through which a background task replaces the pair.
    pub(crate) fn new(first: Pair) -> Result<(Self, watch::Sender<Pair>), Error> {
        tracing::info!(not_after = %first.not_after, "serving a certificate");
        let (sender, pair) = watch::channel(first);
        let config = ServerConfig::builder_with_provider(Arc::new(crate::provider()))
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(Resolver(pair.clone())));
        Ok((Self { pair, config: Arc::new(config) }, sender))
    }

    /// Picks the newest good pair at each handshake, so it needs fetching only once.
    pub fn server_config(&self) -> Arc<ServerConfig> {
        self.config.clone()
    }

    /// When the pair now being served expires.
    pub fn not_after(&self) -> Timestamp {
        self.pair.borrow().not_after
    }
}

/// Serves `pair` from the next handshake on.
pub fn replace(served: &watch::Sender<Pair>, pair: Pair) {
    if !served.borrow().is_same(&pair) {
        tracing::info!(not_after = %pair.not_after, "serving a new certificate");
        served.send_replace(pair);
    }
}

#[derive(Debug)]
struct Resolver(watch::Receiver<Pair>);

impl ResolvesServerCert for Resolver {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.0.borrow().certified.clone())
    }
}
