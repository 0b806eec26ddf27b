//! What the self-issued Secret should hold at a given moment. No client and no clock.
//!
//! `ca.crt` lists the serving certificate's CA first. For a while after a renewal the CAs that were
//! trusted before follow it, because a replica may still be serving under one of them.

use jiff::{SignedDuration, Timestamp};
use rustls::{
    RootCertStore,
    pki_types::{CertificateDer, UnixTime, pem::PemObject},
    server::ParsedCertificate,
};

use crate::{
    issue::{BACKDATE, issue},
    pair::{self, Pair, Pem},
};

/// Ample for every replica to switch, and short enough that deleting the Secret revokes a leaked key.
const MAX_OVERLAP: SignedDuration = SignedDuration::from_hours(1);
const PEM_END: &str = "-----END CERTIFICATE-----";

pub enum Step {
    /// The Secret is right until this time.
    Keep { pair: Pair, until: Timestamp, overlapping: bool },
    /// The Secret has to be rewritten.
    Write { pem: Pem, why: String },
}

pub struct Schedule {
    pub host: String,
    pub lifetime: SignedDuration,
}

impl Schedule {
    /// `trusted` is the `caBundle` that the API server has now.
    pub fn next(&self, stored: &Pem, trusted: &[u8], now: Timestamp) -> Result<Step, rcgen::Error> {
        let renew = |why: String| {
            let mut pem = issue(&self.host, now, self.lifetime)?;
            for old in authorities(trusted, now) {
                pem.authorities.extend(old);
            }
            Ok(Step::Write { pem, why })
        };
        if stored.chain.is_empty() {
            return renew("the Secret is empty".to_owned());
        }
        let pair = match Pair::check(stored, &self.host, now) {
            Ok(pair) => pair,
            Err(reason) => return renew(reason.to_string()),
        };
        let listed = authorities(&stored.authorities, now);
        let Some(own) = listed.first().filter(|first| is_issuer(first, &pair, now)) else {
            return renew("ca.crt does not start with the certificate's CA".to_owned());
        };

        // The shorter of the two, so that replicas with different settings never undo each other's work.
        let issued = pair.not_before + BACKDATE;
        let lifetime = self.lifetime.min(pair.not_after.duration_since(issued));
        let renewal = issued + lifetime / 3 * 2;
        if now >= renewal {
            return renew(format!("the certificate expires at {}", pair.not_after));
        }
        if listed.len() == 1 {
            return Ok(Step::Keep { pair, until: renewal, overlapping: false });
        }
        let overlap_end = issued + MAX_OVERLAP.min(lifetime / 2);
        if now < overlap_end {
            return Ok(Step::Keep { pair, until: overlap_end, overlapping: true });
        }
        let pem = Pem { authorities: own.clone(), ..stored.clone() };
        Ok(Step::Write { pem, why: "the previous CA is no longer needed".to_owned() })
    }
}

/// The unexpired certificates of a bundle, each as PEM.
fn authorities(bundle: &[u8], now: Timestamp) -> Vec<Vec<u8>> {
    let is_current = |pem: &[u8]| {
        let validity = CertificateDer::from_pem_slice(pem).ok().and_then(|der| pair::validity(&der));
        validity.is_some_and(|(_, until)| now < until)
    };
    String::from_utf8_lossy(bundle)
        .split_inclusive(PEM_END)
        .map(|block| format!("{}\n", block.trim()).into_bytes())
        .filter(|pem| is_current(pem))
        .collect()
}

fn is_issuer(authority: &[u8], pair: &Pair, now: Timestamp) -> bool {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::from_pem_slice(authority));
    let now = UnixTime::since_unix_epoch(now.as_duration().unsigned_abs());
    let algorithms = crate::provider().signature_verification_algorithms.all;
    pair.certified
        .end_entity_cert()
        .and_then(ParsedCertificate::try_from)
        .and_then(|leaf| {
            rustls::client::verify_server_cert_signed_by_trust_anchor(&leaf, &roots, &[], now, algorithms)
        })
        .is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{HOST, YEAR, handshake, issued, serving};

    fn next(stored: &Pem, trusted: &[u8], now: Timestamp) -> Step {
        Schedule { host: HOST.to_owned(), lifetime: YEAR }.next(stored, trusted, now).unwrap()
    }

    fn written(step: Step) -> Pem {
        match step {
            Step::Write { pem, .. } => pem,
            Step::Keep { until, .. } => panic!("the Secret is kept until {until}"),
        }
    }

    fn kept_until(step: Step) -> Timestamp {
        match step {
            Step::Keep { until, .. } => until,
            Step::Write { why, .. } => panic!("the Secret is rewritten: {why}"),
        }
    }

    #[tokio::test]
    async fn an_empty_secret_gets_a_pair_that_its_own_bundle_trusts() {
        let now = Timestamp::now();
        let pem = written(next(&Pem::default(), b"", now));
        assert!(handshake(&serving(&pem), &pem.authorities).await.is_ok());
        assert_eq!(kept_until(next(&pem, b"", now)).as_second(), (now + YEAR / 3 * 2).as_second());
    }

    #[tokio::test]
    async fn after_a_renewal_both_pairs_are_trusted_until_the_overlap_ends() {
        let now = Timestamp::now();
        let old = issued(now - YEAR / 4 * 3);
        let new = written(next(&old, &old.authorities, now));
        assert!(handshake(&serving(&old), &new.authorities).await.is_ok());
        assert!(handshake(&serving(&new), &new.authorities).await.is_ok());
        assert!(handshake(&serving(&new), &old.authorities).await.is_err(), "the CA is renewed too");

        let overlap_end = kept_until(next(&new, &new.authorities, now));
        assert_eq!(overlap_end.as_second(), (now + MAX_OVERLAP).as_second());
        let pruned = written(next(&new, &new.authorities, overlap_end));
        assert_eq!(pruned.chain, new.chain);
        assert!(handshake(&serving(&new), &pruned.authorities).await.is_ok());
        assert!(handshake(&serving(&old), &pruned.authorities).await.is_err());
    }

    #[tokio::test]
    async fn a_lost_or_broken_secret_is_replaced_without_distrusting_running_replicas() {
        let now = Timestamp::now();
        let running = issued(now);
        let broken = [
            Pem::default(),
            Pem { key: b"nonsense".to_vec(), ..running.clone() },
            Pem { authorities: issued(now).authorities, ..running.clone() },
            Pem { authorities: vec![0xff; 9], ..running.clone() },
            issue("another.svc", now, YEAR).unwrap(),
            issued(now - YEAR * 2),
        ];
        for stored in broken {
            let new = written(next(&stored, &running.authorities, now));
            assert!(handshake(&serving(&running), &new.authorities).await.is_ok());
            assert!(handshake(&serving(&new), &new.authorities).await.is_ok());
        }
    }

    #[test]
    fn a_replica_with_a_longer_lifetime_keeps_a_short_certificate_until_it_is_due() {
        let now = Timestamp::now();
        let short = issue(HOST, now, SignedDuration::from_hours(3)).unwrap();
        assert_eq!(kept_until(next(&short, b"", now)).as_second(), now.as_second() + 2 * 3600);
    }
}
