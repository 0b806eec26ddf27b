//! Actions that fail, against a fake API server and on a paused clock.

use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::MicroTime};
use parking_lot::Mutex;
use serde_json::{Value, json};
use vramshare_shared::{
    Mib,
    api::{Condition, ConditionReason, GpuNode, PodRef, Reservation, Shares, Violation, ViolationKind},
    cluster::PodFacts,
    enforcement::Enforcement,
    plan::{Notice, PodPatch},
};

use super::*;
use crate::testing::{client, reply};

type Requests = Arc<Mutex<Vec<(String, Value)>>>;

/// Refuses evictions as a disruption budget does, and annotations as too long.
fn lanes() -> (Lanes, Arc<Cache>, Requests) {
    let requests = Requests::default();
    let seen = requests.clone();
    let client = client(move |line, body: Value| {
        let answer = match () {
            () if line.ends_with("/eviction") => reply(429, "TooManyRequests"),
            () if body["metadata"].get("annotations").is_some() => reply(422, "Invalid"),
            () => (200, json!({"metadata": {}})),
        };
        seen.lock().push((line, body));
        std::future::ready(answer)
    });
    let (cache, metrics) = (Arc::new(Cache::default()), Arc::new(Metrics::new()));
    let ledgers = LedgerWriter::new(client.clone(), cache.clone(), metrics.clone());
    let settings = Settings { enforcement: Enforcement::Evict, ..Default::default() };
    let reconciler = Reconciler::new(client, cache.clone(), ledgers, settings, metrics, "me");
    (Lanes::new(reconciler.performer), cache, requests)
}

fn pod(name: &str) -> Arc<PodFacts> {
    let pod = json!({"metadata": {"name": name, "namespace": "ns", "uid": name}, "spec": {"nodeName": name}});
    Arc::new(PodFacts::of(&serde_json::from_value::<Pod>(pod).unwrap()))
}

/// Puts the pod on a node of its own, over its share or within it.
fn run(cache: &Cache, name: &str, is_over: bool) {
    let mut held =
        Reservation::new(name, "ns", Shares::from_iter([("GPU-a".into(), Mib::gib(1))]), Timestamp::now());
    held.pod = Some(PodRef { name: name.into(), uid: name.into() });
    held.violation = is_over
        .then(|| Violation {
            kind: ViolationKind::OverShare,
            card: "GPU-a".into(),
            used_mib: Mib::gib(2),
            seen_at: MicroTime(Timestamp::now()),
        })
        .map(Box::new);
    let mut ledger = GpuNode::new(name, Default::default());
    ledger.spec.reservations.push(held);
    cache.update(|cluster| {
        cluster.apply_ledger(ledger);
        cluster.apply_pod(PodFacts::clone(&pod(name)));
    });
}

fn evict(name: &str) -> Action {
    Action::Evict {
        pod: pod(name),
        notice: Notice { is_warning: true, reason: "R".into(), message: "m".into() },
    }
}

fn patch(name: &str, has_annotations: bool, has_condition: bool) -> Action {
    let condition = has_condition.then(|| Condition::new(ConditionReason::NoRoom, "m"));
    Action::PatchPod(PodPatch {
        pod: pod(name),
        annotations: has_annotations.then(Default::default),
        condition,
        notice: None,
    })
}

/// Plans the same actions ten times a second.
async fn plan_for(lanes: &mut Lanes, seconds: u32, actions: &[Action]) {
    for _ in 0..seconds * 10 {
        lanes.collect_finished();
        actions.iter().for_each(|action| lanes.start(action.clone()));
        sleep(Duration::from_millis(100)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn blocked_evictions_cost_one_request_a_try_and_hold_up_no_condition() {
    let (mut lanes, cache, requests) = lanes();
    let names: Vec<_> = (0..12).map(|n| format!("p{n}")).collect();
    names.iter().for_each(|name| run(&cache, name, true));
    plan_for(&mut lanes, 4, &names.iter().map(|name| evict(name)).collect::<Vec<_>>()).await;
    assert_eq!(requests.lock().len(), 12);
    assert_eq!(requests.lock()[0].1["deleteOptions"]["preconditions"]["uid"], "p0");

    lanes.start(patch("new", false, true));
    sleep(Duration::from_millis(1)).await;
    assert_eq!(requests.lock()[12].0, "PATCH /api/v1/namespaces/ns/pods/new/status");
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_is_back_within_its_share_is_not_evicted() {
    let (mut lanes, cache, requests) = lanes();
    run(&cache, "p", true);
    lanes.start(evict("p"));
    run(&cache, "p", false);
    plan_for(&mut lanes, 1, &[]).await;
    assert_eq!(*requests.lock(), []);
}

#[tokio::test(start_paused = true)]
async fn annotations_that_do_not_fit_back_off_and_the_condition_is_written_without_them() {
    let (mut lanes, _, requests) = lanes();
    plan_for(&mut lanes, 120, &[patch("full", true, false)]).await;
    let tries = std::mem::take(&mut *requests.lock()).len();
    assert!((4..=9).contains(&tries), "{tries} tries in two minutes");

    lanes.start(patch("full", true, true));
    sleep(Duration::from_millis(1)).await;
    let (_, last) = requests.lock().pop().unwrap();
    assert_eq!(
        (last["metadata"].get("annotations"), &last["status"]["conditions"][0]["reason"]),
        (None, &json!("NoRoom"))
    );
}
