//! The webhook's serving certificate, kept fresh without a restart.
//!
//! There are two sources. With `--tls-dir`, cert-manager issues the pair and the kubelet mounts it.
//! Without, the replicas issue their own and share it through a Secret. Either way a pair is checked
//! before it is served, so a broken one leaves the last good one in place.

mod issue;
mod mounted;
mod pair;
mod renewal;
mod self_issued;
mod served;
#[cfg(test)]
mod testing;

use std::{path::PathBuf, time::Duration};

use jiff::SignedDuration;

pub use pair::Unusable;
pub use served::Certificates;

/// How long API servers get to load a changed `caBundle` before a pair that needs it is served.
const SETTLE: Duration = Duration::from_secs(3);
/// How long [`start`] tries for a first pair before it gives the reason up to the caller.
const START_TIMEOUT: Duration = Duration::from_secs(60);
/// A third of the lifetime is left at renewal, and that has to cover [`SETTLE`] with room to spare.
const MIN_LIFETIME: SignedDuration = SignedDuration::from_secs(30);
const MAX_LIFETIME: SignedDuration = SignedDuration::from_hours(100 * 365 * 24);

/// Where the serving certificate comes from.
#[derive(clap::Args, Clone, Debug)]
#[group(id = "tls")]
#[command(next_help_heading = "TLS")]
pub struct Options {
    /// A mounted Secret with tls.crt and tls.key, as cert-manager writes it [default: issue our own]
    #[arg(long, value_name = "DIR")]
    pub tls_dir: Option<PathBuf>,

    /// The Secret through which replicas share a self-issued certificate
    #[arg(long, value_name = "NAME", default_value = "vramshare-webhook-self-issued")]
    pub tls_secret: String,

    /// How long a self-issued certificate lasts; it is renewed after two thirds of that
    #[arg(long, value_name = "DURATION", default_value = "8760h", value_parser = parse_lifetime)]
    pub tls_lifetime: SignedDuration,

    /// The Service through which the API server calls the webhook
    #[arg(long, value_name = "NAME", default_value = "vramshare-webhook")]
    pub service_name: String,

    /// The MutatingWebhookConfiguration that has to trust a self-issued certificate
    #[arg(long, value_name = "NAME", default_value = "vramshare")]
    pub webhook_configuration: String,
}

/// Why there is no certificate to serve, or why it could not be refreshed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {}: {reason}; check that the certificate's Secret is mounted there", path.display())]
    ReadFile { path: PathBuf, reason: std::io::Error },
    #[error("the certificate in {place} cannot be served: {reason}")]
    Unusable { place: String, reason: Unusable },
    #[error("cannot {action}: {reason}; check the webhook's RBAC with `kubectl vramshare doctor`")]
    Api { action: String, reason: Box<kube::Error> },
    #[error("cannot issue a certificate: {0}")]
    Issue(#[from] rcgen::Error),
    #[error("cannot set up TLS: {0}")]
    Tls(#[from] rustls::Error),
}

/// Returns once a pair can be served, and keeps it fresh in a background task.
pub async fn start(options: Options, client: kube::Client, namespace: &str) -> Result<Certificates, Error> {
    let host = format!("{}.{namespace}.svc", options.service_name);
    match options.tls_dir.clone() {
        Some(dir) => mounted::start(dir, host).await,
        None => self_issued::start(options, client, namespace, host).await,
    }
}

/// The cryptography of every TLS server.
///
/// The API server opens a connection for each review in flight, and keeps only 25. rustls chooses P-384 wherever it may,
/// and the handshakes of a burst then take a seventh of the API server's CPU time.
#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but it is the provider that kube uses")]
pub fn provider() -> rustls::crypto::CryptoProvider {
    use rustls::crypto::ring::{default_provider, kx_group};
    let kx_groups = vec![kx_group::X25519, kx_group::SECP256R1];
    rustls::crypto::CryptoProvider { kx_groups, ..default_provider() }
}

fn parse_lifetime(text: &str) -> Result<SignedDuration, String> {
    match text.parse() {
        Ok(lifetime) if (MIN_LIFETIME..=MAX_LIFETIME).contains(&lifetime) => Ok(lifetime),
        _ => Err(format!("give a duration from {MIN_LIFETIME:#} to {MAX_LIFETIME:#}, such as 8760h")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lifetime_that_leaves_no_time_to_renew_is_refused() {
        assert_eq!(parse_lifetime("8760h"), Ok(SignedDuration::from_hours(8760)));
        for text in ["5s", "-1h", "soon", "", "9999999h"] {
            assert!(parse_lifetime(text).unwrap_err().contains("from 30s"), "{text}");
        }
    }
}
