//! Probes, metrics and usage over HTTP.

use std::sync::Arc;

use axum::{Json, routing::get};
use jiff::Timestamp;
use tokio::net::TcpListener;
use vramshare_runtime::probes;
use vramshare_shared::usage::NodeUsage;

use crate::{
    decide::cap,
    metrics::{self, Counters},
    options::Options,
    state::{SharedState, State},
};

pub async fn serve(listener: TcpListener, options: Arc<Options>, state: SharedState, counters: Counters) {
    let (probed, scraped) = (state.clone(), state.clone());
    // A node without a driver is no reason to hold up a rollout; its ledger says what is wrong.
    let unready = move || (!probed.read(State::is_synced)).then_some("waiting for the API server");
    let scrape = move || metrics::render(&options, &scraped, &counters);
    let report = |state: &State| NodeUsage {
        capped: cap::capped_pods(state).map(|(uid, refusals)| (uid.clone(), refusals.count)).collect(),
        ..state.usage.report(Timestamp::now())
    };
    let usage = async move || Json(state.read(report));
    axum::serve(listener, probes::routes(unready, scrape).route("/usage", get(usage))).await.ok();
}
