//! Real TLS handshakes for this crate's tests.

use std::{io, sync::Arc};

use jiff::{SignedDuration, Timestamp};
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::{
    Certificates,
    pair::{Pair, Pem},
};

pub const HOST: &str = "vramshare-webhook.vramshare-system.svc";
pub const YEAR: SignedDuration = SignedDuration::from_hours(8760);

pub fn issued(at: Timestamp) -> Pem {
    crate::issue::issue(HOST, at, YEAR).unwrap()
}

pub fn serving(pem: &Pem) -> Certificates {
    Certificates::new(Pair::check(pem, HOST, Timestamp::now()).unwrap()).unwrap().0
}

/// Connects as an API server whose `caBundle` is `bundle`.
pub async fn handshake(certificates: &Certificates, bundle: &[u8]) -> io::Result<()> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(bundle).flatten());
    let client = ClientConfig::builder_with_provider(Arc::new(crate::provider()))
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    let (near, far) = tokio::io::duplex(1 << 16);
    let connect = TlsConnector::from(Arc::new(client)).connect(HOST.try_into().unwrap(), near);
    let accept = TlsAcceptor::from(certificates.server_config()).accept(far);
    let (connected, accepted) = tokio::join!(connect, accept);
    connected.and(accepted).map(drop)
}
