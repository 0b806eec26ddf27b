//! How soon an urgent pod's victims go and it follows, what choosing them costs, and what waiting in vain costs.

use std::hint::black_box;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::ListParams;
use kube::runtime::watcher::{self, Event};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::json;
use vramshare_shared::api::{Amount, Request};
use vramshare_shared::cluster::{self, PodFacts, Resources};
use vramshare_shared::names::CONDITION;
use vramshare_shared::queue::{Preemptor, Victims, Waiters};
use vramshare_shared::{Mib, synthetic};

use super::fleet::{self, CARD_GIB, CARDS};
use super::load::{self, Kind, RUNNING};
use super::report::percentile;
use super::{Figure, Options, Row, growth, kubelet};
use crate::host::process::step;
use crate::wait::{PATIENCE, until};
use crate::{Cluster, Namespace, PodExt, TestPod};

const OBJECTS: &str = "
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {name: urgent}
value: 1000
";
const BUDGET: &str = "
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: all}
spec: {minAvailable: 10000, selector: {}}
";

pub async fn run(options: &Options) -> Result<Vec<Figure>> {
    let mut figures = choosing(options).await?;
    // Claims then fall before the idle time, as they would in the end.
    let cluster = kubelet::audited(options).set("queue.claimAfter=10s").start().await?;
    let namespace = cluster.namespace().await?;
    namespace.apply(OBJECTS).await?;
    let low: Vec<_> =
        (0..2 * CARDS).map(|n| load::pod(Kind::Sharing, &format!("low-{n}"), CARD_GIB / 2)).collect();
    step("Filling every card", load::burst(&cluster, &namespace, &low, RUNNING)).await?;

    let (mut evicted, mut bound) = (Vec::new(), Vec::new());
    for turn in 1..CARDS {
        let [first, second] =
            tokio::time::timeout(PATIENCE, preempt(&namespace, &format!("urgent-{turn}"))).await??;
        evicted.push(first);
        bound.push(second);
    }
    for (what, times) in [
        ("From an urgent pod's create to its victims' eviction", evicted),
        ("From their end to its bind", bound),
    ] {
        let longest =
            Figure::new(Row::Preemption, format!("{what}, at most"), percentile(&times, 100) / 1e3, "s");
        figures.push(longest.at_most(2.0).with([("median_s", percentile(&times, 50) / 1e3)]));
    }
    figures.push(waiting_in_vain(options, &cluster, &namespace).await?);
    Ok(figures)
}

fn urgent(name: &str) -> TestPod {
    load::pod(Kind::Sharing, name, CARD_GIB).spec(json!({"priorityClassName": "urgent"}))
}

/// The times until both victims are terminating, and from when both are gone until the pod is bound.
async fn preempt(namespace: &Namespace, name: &str) -> Result<[Duration; 2]> {
    let mut events = pin!(watcher::watcher(namespace.api::<Pod>(), watcher::Config::default()));
    while !matches!(events.try_next().await?, Some(Event::InitDone)) {}
    let (began, mut evicted, mut ended) = (Instant::now(), Vec::new(), Vec::new());
    namespace.create(&urgent(name)).await?;
    loop {
        let (Event::Apply(pod) | Event::Delete(pod)) = events.next().await.context("the watch ended")??
        else {
            continue;
        };
        let note = |seen: &mut Vec<(String, Instant)>| {
            seen.extend(
                seen.iter()
                    .all(|(name, _)| *name != pod.name_any())
                    .then(|| (pod.name_any(), Instant::now())),
            );
        };
        if pod.metadata.deletion_timestamp.is_some() && pod.is_running() {
            note(&mut evicted);
        } else if evicted.iter().any(|(name, _)| *name == pod.name_any()) {
            note(&mut ended);
        } else if pod.name_any() == name && pod.node().is_some() {
            ensure!((evicted.len(), ended.len()) == (2, 2), "{evicted:?} were evicted, and {ended:?} ended");
            return Ok([evicted[1].1 - began, ended[1].1.elapsed()]);
        }
    }
}

/// A third are kept from preempting by the budget, a third by their policy, and a third by their priority.
async fn waiting_in_vain(options: &Options, cluster: &Cluster, namespace: &Namespace) -> Result<Figure> {
    let patient = OBJECTS.replace("urgent", "patient") + "preemptionPolicy: Never\n";
    namespace.apply(&format!("{patient}---{BUDGET}")).await?;
    let count = options.scaled(1000);
    let waiter = |n: usize| {
        let class = [json!("urgent"), json!("patient"), json!(null)];
        urgent(&format!("waiter-{n}"))
            .label("kind", &(n % 100).to_string())
            .spec(json!({"priorityClassName": class[n % 3]}))
    };
    let create = load::side_by_side(0..count, async |n| load::create(cluster, namespace, &waiter(n)).await);
    step(format!("Creating {count} pods that cannot preempt"), create).await?;
    let all_are_told = async || {
        let pods = namespace.api::<Pod>().list(&ListParams::default()).await?;
        let reasons = pods
            .iter()
            .filter_map(|pod| pod.condition(CONDITION).filter(|it| it.status == "False")?.reason.clone());
        let reasons: Vec<_> = reasons.collect();
        ensure!(reasons.len() == count && reasons.contains(&"Claiming".into()), "{} are told", reasons.len());
        Ok(())
    };
    until("each to be told why it waits", Duration::from_secs(600), all_are_told).await?;
    let what = format!("API writes in 65 s, with {count} pods that cannot preempt");
    kubelet::idle(cluster, Row::Preemption, what, options.scaled(kubelet::IDLE_SECONDS)).await
}

async fn choosing(options: &Options) -> Result<Vec<Figure>> {
    let nodes = options.scaled(1000);
    let mut baseline = fleet::start(options, Kind::Plain, nodes).await?;
    let (mut random, mut times) = (StdRng::seed_from_u64(1), [Vec::new(), Vec::new()]);
    let cluster = growth::filled(nodes, CARD_GIB, &mut random)?;
    let pods: Vec<_> = (0..=options.scaled(50)).map(|number| load::nth_pod(Kind::Plain, number)).collect();
    baseline.one_at_a_time(&pods).await?;
    baseline.forget();
    // By turns, so that a change in the machine's speed touches both alike.
    for _ in 0..5 {
        baseline.one_at_a_time(&pods).await?;
        for (cards, times) in [1, 4].into_iter().zip(&mut times) {
            for _ in 0..options.scaled(100) {
                times.push(choose(&cluster, cards, &mut random)?);
            }
        }
    }
    let figure = |(what, times): (&str, Vec<Duration>)| {
        let both = [("choosing_ms", percentile(&times, 50)), ("baseline_create_ms", baseline.percentile(50))];
        let what = format!("Choosing victims among {nodes} full nodes, {what}");
        Figure::ratio(Row::Preemption, what, both)
            .at_most(1.0)
            .with([("choosing_p99_ms", percentile(&times, 99))])
    };
    Ok(["one card", "four cards"].into_iter().zip(times).map(figure).collect())
}

fn choose(cluster: &cluster::Cluster, cards: u8, random: &mut StdRng) -> Result<Duration> {
    let request =
        Request { cards, ..Request::of(Amount::Memory(Mib::gib(random.random_range(1..=CARD_GIB)))) };
    let pod = PodFacts { priority: 1000, ..synthetic::pod("urgent", Resources::default(), Some(request)) };
    let (waiters, began) = (Waiters::one(&Arc::new(pod)), Instant::now());
    let found =
        Preemptor { cluster, waiters: &waiters, doomed: &Victims::new(), now: Timestamp::now() }.choose(&[]);
    ensure!(
        black_box(found).is_ok_and(|found| !found.victims.is_empty()),
        "a pod found no victims in a full cluster"
    );
    Ok(began.elapsed())
}
