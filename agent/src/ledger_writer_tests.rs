//! The writer against a fake API server, under the real client and on a paused clock.

use std::sync::atomic::{AtomicU64, Ordering};

use clap::Parser;
use kube::client::Body;
use serde_json::Value;

use super::*;
use crate::decide::testing::{gib, pod, state};

/// The server takes `delay` over each request. It changes a ledger's version only if what it keeps, which is all but the
/// agent's features, has changed.
fn writer(delay: Duration) -> (LedgerWriter, Arc<AtomicU64>, tempfile::TempDir) {
    let requests = Arc::new(AtomicU64::new(0));
    let (counted, stored) = (requests.clone(), Arc::new(parking_lot::Mutex::new((Value::Null, 0))));
    let serve = move |request: http::Request<Body>| {
        counted.fetch_add(1, Ordering::Relaxed);
        let stored = stored.clone();
        async move {
            sleep(delay).await;
            let body = request.into_body().collect_bytes().await.unwrap();
            let mut ledger: Value = serde_json::from_slice(&body).unwrap_or_default();
            ledger["spec"]["agent"].as_object_mut().unwrap().remove("features");
            let (spec, version) = &mut *stored.lock();
            *version += u64::from(std::mem::replace(spec, ledger["spec"].clone()) != *spec);
            ledger["metadata"]["resourceVersion"] = version.to_string().into();
            http::Response::builder().body(Body::from(ledger.to_string().into_bytes()))
        }
    };
    let (client, folder) = (Client::new(tower::service_fn(serve), "default"), tempfile::tempdir().unwrap());
    let shared = SharedState::default();
    shared.update(|shared| *shared = state([pod("p", gib(4))]));
    let options = Arc::new(Options::parse_from(["agent", "--node-name=a"]));
    let (record, events) =
        (Arc::new(RecordFile::open(folder.path()).unwrap()), Events::new(client.clone(), "c", "i", "a"));
    (
        LedgerWriter::new(options, "/proc".into(), client, shared, record, events, Counters::default()),
        requests,
        folder,
    )
}

#[tokio::test(start_paused = true)]
async fn a_slow_api_server_holds_the_kubelet_no_longer_than_the_deadline() {
    let (writer, _, _folder) = writer(Duration::from_secs(3600));
    let deadline = Instant::now() + Duration::from_secs(30);
    let refusal = writer.start(&pod("p", gib(4)).arrival().unwrap(), false, deadline).await.unwrap_err();
    assert!(matches!(refusal, StartError::Ledger(_)), "{refusal}");
    assert_eq!(Instant::now(), deadline);
}

#[tokio::test(start_paused = true)]
async fn a_crd_that_drops_new_fields_does_not_make_the_agent_write_for_ever() {
    let (writer, requests, _folder) = writer(Duration::ZERO);
    // The watch brings each new version once, as it is stored.
    let mut watched = None;
    let mut settle = async || {
        for _ in 0..5 {
            writer.state.update(|state| {
                let version = state.ledger_version();
                if std::mem::replace(&mut watched, version) != version {
                    state.ledger.iter_mut().for_each(|ledger| ledger.spec.agent.features.clear());
                }
            });
            writer.write(|_, _| ()).await.unwrap();
        }
        requests.load(Ordering::Relaxed)
    };
    assert_eq!(settle().await, 2);
    writer.start(&pod("p", gib(4)).arrival().unwrap(), false, Instant::now() + POLL).await.unwrap();
    assert_eq!(settle().await, 4);
}
