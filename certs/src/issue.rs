//! Issues a CA and one serving certificate under it.
//!
//! The CA's key signs once and is dropped, so a leaked Secret cannot mint further certificates, and
//! the CA is renewed by the same steps as the certificate.

use jiff::{SignedDuration, Timestamp};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    KeyUsagePurpose, PKCS_ECDSA_P256_SHA256,
};

use crate::pair::Pem;

/// Certificates are dated back by this much, for API servers whose clocks run behind ours.
pub const BACKDATE: SignedDuration = SignedDuration::from_mins(5);

pub fn issue(host: &str, now: Timestamp, lifetime: SignedDuration) -> Result<Pem, rcgen::Error> {
    let dated = |names: Vec<String>, common_name: String| -> Result<_, rcgen::Error> {
        let mut params = CertificateParams::new(names)?;
        params.distinguished_name.push(DnType::CommonName, common_name);
        params.not_before = date(now - BACKDATE)?;
        params.not_after = date(now + lifetime)?;
        Ok(params)
    };

    let mut authority = dated(Vec::new(), format!("vramshare CA {now}"))?;
    authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let authority = CertifiedIssuer::self_signed(authority, new_key()?)?;

    let mut leaf = dated(vec![host.to_owned()], "vramshare webhook".to_owned())?;
    leaf.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    leaf.use_authority_key_identifier_extension = true;
    let key = new_key()?;

    Ok(Pem {
        chain: leaf.signed_by(&key, &authority)?.pem().into_bytes(),
        key: key.serialize_pem().into_bytes(),
        authorities: authority.pem().into_bytes(),
    })
}

/// The curve that the chart asks of cert-manager too. See [`crate::provider`].
fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)
}

fn date(moment: Timestamp) -> Result<time::OffsetDateTime, rcgen::Error> {
    time::OffsetDateTime::from_unix_timestamp(moment.as_second()).map_err(|_| rcgen::Error::Time)
}
