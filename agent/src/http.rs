//! Probes, metrics and usage over HTTP.

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::State,
    http::{StatusCode, header},
    routing::get,
};
use jiff::Timestamp;
use tokio::net::TcpListener;

use crate::{metrics, node::Node};

pub async fn serve(listener: TcpListener, node: Arc<Node>) {
    // A node without a driver is no reason to hold up a rollout; its ledger says what is wrong.
    let ready = async |State(node): State<Arc<Node>>| match node.read(|state| state.is_synced()) {
        true => (StatusCode::OK, "ok\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "waiting for the API server\n"),
    };
    let scrape = async |State(node): State<Arc<Node>>| {
        (
            [(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")],
            metrics::render(&node),
        )
    };
    let usage =
        async |State(node): State<Arc<Node>>| Json(node.read(|state| state.usage.report(Timestamp::now())));
    let routes = Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(scrape))
        .route("/usage", get(usage));
    axum::serve(listener, routes.with_state(node)).await.ok();
}
