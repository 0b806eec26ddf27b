//! The cluster's certificate authority, and the kubeconfigs that it signs.

use anyhow::Result;
use k8s_openapi::ByteString;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, PKCS_ECDSA_P256_SHA256,
};
use serde_json::{Value, json};

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

/// A certificate and its key, in PEM. It serves for both ends of a connection.
pub struct Identity {
    pub certificate: String,
    pub key: String,
}

/// The API server verifies a client's certificate on every request. On rcgen's default curve, P-384, that would be
/// half of its work for a pod, and would flatter every benchmark's ratio.
pub fn new_key() -> Result<KeyPair> {
    Ok(KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?)
}

impl Authority {
    pub fn new() -> Result<Self> {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, "local cluster");
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Ok(Self(CertifiedIssuer::self_signed(params, new_key()?)?))
    }

    pub fn certificate(&self) -> String {
        self.0.pem()
    }

    pub fn issue(&self, user: &str, group: &str, hosts: &[&str]) -> Result<Identity> {
        let mut params = CertificateParams::new(hosts.iter().map(ToString::to_string).collect::<Vec<_>>())?;
        params.distinguished_name.push(DnType::CommonName, user);
        params.distinguished_name.push(DnType::OrganizationName, group);
        let key = new_key()?;
        Ok(Identity { certificate: params.signed_by(&key, &self.0)?.pem(), key: key.serialize_pem() })
    }

    pub fn kubeconfig(&self, server: &str, identity: &Identity) -> Value {
        let data = |pem: &str| ByteString(pem.into());
        json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "local",
            "contexts": [{"name": "local", "context": {"cluster": "local", "user": "local"}}],
            "clusters": [{"name": "local", "cluster": {
                "server": server,
                "certificate-authority-data": data(&self.certificate()),
            }}],
            "users": [{"name": "local", "user": {
                "client-certificate-data": data(&identity.certificate),
                "client-key-data": data(&identity.key),
            }}],
        })
    }
}
