//! A mutating webhook that allows every pod as it is. No design that has a webhook can be faster.

use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::Result;
use axum::routing::post;
use axum::serve::ListenerExt;
use axum::{Json, Router};
use k8s_openapi::ByteString;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde_json::{Value, json};
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;

use super::load;
use crate::Cluster;
use crate::local::forward;
use crate::local::pki::Authority;

/// It serves until the result is dropped.
pub async fn install(cluster: &Cluster) -> Result<JoinSet<()>> {
    let authority = Authority::new()?;
    let identity = authority.issue("idle", "webhooks", &["127.0.0.1"])?;
    let tls = rustls::ServerConfig::builder_with_provider(Arc::new(vramshare_certs::provider()))
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(
            vec![CertificateDer::from_pem_slice(identity.certificate.as_bytes())?],
            PrivateKeyDer::from_pem_slice(identity.key.as_bytes())?,
        )?;
    let listener = forward::listen_in(cluster.control_plane(), Ipv4Addr::LOCALHOST)?;
    let url = format!("https://{}", listener.local_addr()?);
    let listener = tls_listener::TlsListener::new(TlsAcceptor::from(Arc::new(tls)), listener)
        .tap_io(|connection| _ = connection.get_ref().0.set_nodelay(true));
    let allow = async |Json(review): Json<Value>| {
        let response = json!({"uid": review["request"]["uid"], "allowed": true});
        Json(json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}))
    };
    let mut server = JoinSet::new();
    server.spawn(async move { _ = axum::serve(listener, Router::new().route("/", post(allow))).await });

    let hook = json!({
        "name": "idle.example.com",
        "admissionReviewVersions": ["v1"],
        "clientConfig": {"url": url, "caBundle": ByteString(authority.certificate().into())},
        "rules": [{"operations": ["CREATE"], "apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]}],
        "sideEffects": "None",
    });
    let configuration = json!({"metadata": {"name": "idle"}, "webhooks": [hook]});
    load::post(
        cluster,
        "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations",
        &configuration,
    )
    .await?;
    Ok(server)
}
