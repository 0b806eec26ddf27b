//! `/healthz`, `/readyz` and `/metrics`.

use axum::{
    Router,
    http::{StatusCode, header},
    routing::get,
};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// `unready` says why the program is not ready, while it is not.
pub fn routes(
    unready: impl Fn() -> Option<&'static str> + Clone + Send + Sync + 'static,
    metrics: impl Fn() -> String + Clone + Send + Sync + 'static,
) -> Router {
    let ready = async move || match unready() {
        Some(why) => (StatusCode::SERVICE_UNAVAILABLE, format!("{why}\n")),
        None => (StatusCode::OK, "ok\n".into()),
    };
    Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(async move || ([(header::CONTENT_TYPE, OPEN_METRICS)], metrics())))
}

/// Label values are written out as they are, so anything that could end one is replaced.
pub fn label_value(text: &str) -> String {
    text.replace(|c: char| c.is_control() || c == '"' || c == '\\', "_")
}
