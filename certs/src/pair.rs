//! A certificate chain and its key, checked as a client would check them.

use std::sync::Arc;

use jiff::Timestamp;
use rustls::{
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
    server::ParsedCertificate,
    sign::CertifiedKey,
};

/// The three entries of a TLS Secret.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Pem {
    pub chain: Vec<u8>,
    pub key: Vec<u8>,
    pub authorities: Vec<u8>,
}

impl Pem {
    pub const CHAIN: &str = "tls.crt";
    pub const KEY: &str = "tls.key";
    pub const AUTHORITIES: &str = "ca.crt";
}

/// What is wrong with a pair.
#[derive(Debug, thiserror::Error)]
pub enum Unusable {
    #[error("tls.crt holds no readable PEM certificate")]
    Certificate,
    #[error("tls.key holds no readable PEM private key")]
    Key,
    #[error("tls.key does not go with tls.crt ({0})")]
    Mismatch(rustls::Error),
    #[error("it is not for {0}, the name that the API server calls")]
    Name(String),
    #[error("it is valid from {from} until {until}, and this node's clock says {now:.0}")]
    Dates { from: Timestamp, until: Timestamp, now: Timestamp },
}

/// A pair that a client which trusts its issuer accepts.
#[derive(Clone, Debug)]
pub struct Pair {
    pub certified: Arc<CertifiedKey>,
    pub not_before: Timestamp,
    pub not_after: Timestamp,
}

impl Pair {
    pub fn check(pem: &Pem, host: &str, now: Timestamp) -> Result<Self, Unusable> {
        let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&pem.chain).collect();
        let chain = chain.map_err(|_| Unusable::Certificate)?;
        let leaf = chain.first().ok_or(Unusable::Certificate)?;
        let (not_before, not_after) = validity(leaf).ok_or(Unusable::Certificate)?;
        if now < not_before || now >= not_after {
            return Err(Unusable::Dates { from: not_before, until: not_after, now });
        }
        let parsed = ParsedCertificate::try_from(leaf).map_err(|_| Unusable::Certificate)?;
        let is_for_host = ServerName::try_from(host)
            .is_ok_and(|name| rustls::client::verify_server_name(&parsed, &name).is_ok());
        if !is_for_host {
            return Err(Unusable::Name(host.to_owned()));
        }
        let key = PrivateKeyDer::from_pem_slice(&pem.key).map_err(|_| Unusable::Key)?;
        let certified = CertifiedKey::from_der(chain, key, &crate::provider()).map_err(Unusable::Mismatch)?;
        Ok(Self { certified: Arc::new(certified), not_before, not_after })
    }

    pub fn is_same(&self, other: &Self) -> bool {
        self.certified.cert == other.certified.cert
    }
}

/// A certificate's first and last moments.
pub fn validity(certificate: &CertificateDer) -> Option<(Timestamp, Timestamp)> {
    let (_, parsed) = x509_parser::parse_x509_certificate(certificate).ok()?;
    let from = Timestamp::from_second(parsed.validity().not_before.timestamp()).ok()?;
    // "No expiry" is written as the last second of the year 9999, just beyond what jiff holds.
    let until = Timestamp::from_second(parsed.validity().not_after.timestamp()).unwrap_or(Timestamp::MAX);
    Some((from, until))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{HOST, YEAR, issued};

    #[test]
    fn each_way_of_being_broken_is_named() {
        let now = Timestamp::now();
        let good = issued(now);
        let refusal = |pem: &Pem, host, now| Pair::check(pem, host, now).unwrap_err().to_string();

        assert!(Pair::check(&good, HOST, now).is_ok());
        assert!(refusal(&Pem::default(), HOST, now).contains("no readable PEM certificate"));
        let cut = Pem { chain: good.chain[..200].to_vec(), ..good.clone() };
        assert!(refusal(&cut, HOST, now).contains("no readable PEM certificate"));
        let keyless = Pem { key: b"nonsense".to_vec(), ..good.clone() };
        assert!(refusal(&keyless, HOST, now).contains("no readable PEM private key"));
        let mixed = Pem { key: issued(now).key, ..good.clone() };
        assert!(refusal(&mixed, HOST, now).contains("does not go with"));
        assert!(refusal(&good, "other.svc", now).contains("not for other.svc"));
        assert!(refusal(&good, HOST, now + YEAR).contains("valid from"));
        assert!(refusal(&good, HOST, now - YEAR).contains("valid from"));
    }
}
