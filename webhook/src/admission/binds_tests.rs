//! Both hooks against a cache, on a paused clock.

use futures::future::join_all;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use serde_json::json;
use vramshare_shared::{
    Mib, Settings,
    api::{Amount, Request, Reservation},
    cluster::PodFacts,
    synthetic::{self, SyntheticNode},
};

use super::*;
use crate::{
    cache::Cache,
    ledger_writer::LedgerWriter,
    metrics::Metrics,
    testing::{client, reply},
};

fn pod(number: usize) -> PodFacts {
    synthetic::pod(&number.to_string(), Default::default(), Some(Request::of(Amount::Memory(Mib::gib(1)))))
}

/// Twelve pods are reserved on node `a`, which the API server no longer has.
fn reviewer() -> Reviewer {
    let client = client(|_, _| std::future::ready(reply(404, "NotFound")));
    let (cache, metrics) = (Arc::new(Cache::default()), Arc::new(Metrics::new()));
    let cards = vec![("T4".into(), Mib::gib(16))];
    let node = SyntheticNode { name: "a".into(), cpu_milli: 1000, memory: Mib::gib(1), max_pods: 110, cards };
    let (mut ledger, now) = (node.ledger(), Timestamp::now());
    let share = ledger.spec.shares(&[0], Amount::Memory(Mib::gib(1)));
    ledger.spec.agent.registered_at = Some(MicroTime(now));
    ledger.spec.reservations =
        (0..12).map(|n| Reservation::new(&n.to_string(), "", share.clone(), now)).collect();
    cache.update(|cluster| {
        cluster.apply_node(&node.node());
        cluster.apply_ledger(ledger);
        (0..12).for_each(|number| cluster.apply_pod(pod(number)));
    });
    let ledgers = LedgerWriter::new(client.clone(), cache.clone(), metrics.clone());
    Reviewer { client, cache, ledgers, binds: Binds::new(2), settings: Settings::default(), metrics }
}

fn review(object: Value) -> Review {
    serde_json::from_value(json!({"uid": "r", "object": object})).unwrap()
}

fn binding(number: usize) -> Review {
    review(json!({"metadata": {"uid": number.to_string()}, "target": {"name": "a"}}))
}

/// `since` is `None` once the kubelet has taken it on.
fn show_bound(reviewer: &Reviewer, number: usize, since: Option<Timestamp>) {
    let mut pod = PodFacts { node: Some("a".into()), awaits_kubelet_since: since, ..pod(number) };
    pod.sharing.iter_mut().for_each(|sharing| sharing.unbound = None);
    reviewer.cache.update(|cluster| cluster.apply_pod(pod));
}

#[tokio::test(start_paused = true)]
async fn binds_take_turns_at_a_slow_kubelet_and_none_is_denied_or_keeps_the_label() {
    let (reviewer, began) = (reviewer(), Instant::now());
    let bind = async |number| {
        let mut verdict = reviewer.check_binding(&binding(number)).await;
        if let Verdict::Allow { object: Some(object), .. } = verdict {
            assert_eq!(object["metadata"]["labels"][label::QUEUED], "true");
            assert_ne!(object["target"]["kind"], "Node");
            verdict = reviewer.queue_binding(&review(object)).await;
        }
        let Verdict::Allow { object, .. } = verdict else { panic!("{verdict:?}") };
        assert!(object.is_none_or(
            |object| object["metadata"]["labels"] == json!({}) && object["target"]["kind"] == "Node"
        ));
        let bound_after = began.elapsed();
        show_bound(&reviewer, number, Some(Timestamp::now()));
        sleep(Duration::from_millis(1200)).await;
        show_bound(&reviewer, number, None);
        bound_after.as_millis()
    };
    let mut times = join_all((0..12).map(bind)).await;
    times.sort();
    assert_eq!(times, [[0; 4], [1200; 4], [2400; 4]].concat());
}

#[tokio::test(start_paused = true)]
async fn neither_hook_holds_a_bind_behind_a_kubelet_that_has_stopped() {
    let (reviewer, began) = (reviewer(), Instant::now());
    (0..4).for_each(|number| show_bound(&reviewer, number, Some(Timestamp::now() - 2 * BIND_QUEUED)));
    let next = binding(4);
    for verdict in <[_; 2]>::from(tokio::join!(reviewer.check_binding(&next), reviewer.queue_binding(&next)))
    {
        assert!(
            matches!(&verdict, Verdict::Deny(denial) if denial.0.contains("still taking on")),
            "{verdict:?}"
        );
    }
    assert_eq!(began.elapsed(), PATIENCE);
}

#[tokio::test(start_paused = true)]
async fn a_replica_holds_only_its_part_of_the_schedulers_seats() {
    let (reviewer, began) = (reviewer(), Instant::now());
    (0..4).for_each(|number| show_bound(&reviewer, number, Some(Timestamp::now())));
    let next = binding(4);
    let held_for = async |_| {
        assert!(matches!(reviewer.queue_binding(&next).await, Verdict::Deny(_)));
        began.elapsed()
    };
    let times = join_all((0..30).map(held_for)).await;
    assert_eq!(times.iter().filter(|time| !time.is_zero()).count(), HELD / 2);
}

#[tokio::test(start_paused = true)]
async fn the_second_hook_leaves_an_object_that_is_no_binding_as_it_is() {
    let odd = json!({"target": "a"});
    let verdict = reviewer().queue_binding(&review(odd.clone())).await;
    assert!(matches!(&verdict, Verdict::Allow { object: Some(object), .. } if *object == odd), "{verdict:?}");
}

#[tokio::test(start_paused = true)]
async fn while_the_watch_of_nodes_is_broken_a_bind_to_a_deleted_node_is_denied() {
    let reviewer = reviewer();
    assert!(matches!(reviewer.check_binding(&binding(0)).await, Verdict::Allow { .. }));
    reviewer.cache.note_failure_of_nodes();
    let verdict = reviewer.check_binding(&binding(0)).await;
    assert!(matches!(&verdict, Verdict::Deny(denial) if denial.0.contains("is gone")), "{verdict:?}");
}

#[tokio::test(start_paused = true)]
async fn while_the_watch_of_pods_is_behind_only_pods_without_a_share_are_bound() {
    let verdict_on = async |labels: Value| {
        let pod = json!({"metadata": {"name": "new", "labels": labels}});
        let client = client(move |_, _| std::future::ready((200, pod.clone())));
        let binding = json!({"metadata": {"uid": "new", "name": "new"}, "target": {"name": "a"}});
        let review = json!({"uid": "r", "namespace": "team", "name": "new", "object": binding});
        Reviewer { client, ..reviewer() }.check_binding(&serde_json::from_value(review).unwrap()).await
    };
    let verdict = verdict_on(json!({label::RESERVATION: "id"})).await;
    assert!(matches!(&verdict, Verdict::Deny(denial) if denial.0.contains("not seen")), "{verdict:?}");
    let verdict = verdict_on(json!({})).await;
    assert!(matches!(verdict, Verdict::Allow { object: None, .. }), "{verdict:?}");
}

#[tokio::test(start_paused = true)]
async fn a_binding_with_no_uid_is_left_to_the_agent_at_once() {
    let pod = json!({"metadata": {"name": "new", "labels": {label::RESERVATION: "id"}}});
    let client = client(move |_, _| std::future::ready((200, pod.clone())));
    let binding = json!({"metadata": {"name": "new"}, "target": {"name": "a"}});
    let review = json!({"uid": "r", "namespace": "team", "name": "new", "object": binding});
    let (reviewer, began) = (Reviewer { client, ..reviewer() }, Instant::now());
    let verdict = reviewer.check_binding(&serde_json::from_value(review).unwrap()).await;
    assert!(matches!(verdict, Verdict::Allow { object: None, .. }), "{verdict:?}");
    assert_eq!(began.elapsed(), Duration::ZERO);
}
