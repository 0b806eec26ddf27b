//! Whether pods that wait for room hold up a pod that has room.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::api::ListParams;
use vramshare_shared::names::{CONDITION, annotation};

use super::fleet::{self, CARD_GIB, CARDS};
use super::load::{self, Arrivals, BOUND, Kind};
use super::process::Profile;
use super::report::percentile;
use super::{Figure, Options, Row};
use crate::host::process::step;
use crate::{Cluster, Namespace, PodExt};

pub async fn run(options: &Options) -> Result<Vec<Figure>> {
    let (nodes, waiters) = (options.scaled(1000), options.scaled(5000));
    let side = fleet::start(options, Kind::Sharing, nodes).await?;
    let cluster = side.cluster.clone();
    // With a GiB taken from every card, a pod that wants all of one must wait, and small pods still fit.
    let blocker = |number| {
        load::pod(Kind::Sharing, &format!("blocker-{number}"), 1)
            .annotation(annotation::CARDS, &CARDS.to_string())
    };
    let namespace = cluster.namespace().await?;
    let blockers: Vec<_> = (0..nodes).map(|n| blocker(n).on_node(&fleet::synthetic(n).name)).collect();
    step("Putting a pod on every card", load::burst(&cluster, &namespace, &blockers, BOUND)).await?;
    let probes = options.scaled(300);
    let (mut alone_cpu, mut behind_cpu) = (Profile::default(), Profile::default());
    let alone = alone_cpu.add(&cluster, probes, probe(&cluster, probes)).await?;

    let namespace = cluster.namespace().await?;
    let waiter = |number| load::pod(Kind::Sharing, &format!("waiter-{number:05}"), CARD_GIB);
    let create =
        load::side_by_side(0..waiters, async |n| load::create(&cluster, &namespace, &waiter(n)).await);
    step(format!("Creating {waiters} pods that find no room"), create).await?;
    step("Waiting until each has been told so", all_told(&cluster, &namespace, waiters)).await?;
    let behind = behind_cpu.add(&cluster, probes, probe(&cluster, probes)).await?;

    let what = format!("Create to bound, behind {waiters} waiting pods, median");
    let medians = [("behind_ms", percentile(&behind, 50)), ("alone_ms", percentile(&alone, 50))];
    let tails = [("behind_p99_ms", percentile(&behind, 99)), ("alone_p99_ms", percentile(&alone, 99))];
    let figure = Figure::ratio(Row::Waiting, what, medians).at_most(1.5).with(tails);
    Ok(vec![figure.with(behind_cpu.named("behind")).with(alone_cpu.named("alone"))])
}

/// The times from create to bound of small pods, one after another.
async fn probe(cluster: &Cluster, count: usize) -> Result<Vec<Duration>> {
    let namespace = cluster.namespace().await?;
    let mut arrivals = Arrivals::watch(&namespace, BOUND).await?;
    let mut times = Vec::new();
    for number in 1..=count {
        let (pod, began) = (load::pod(Kind::Sharing, &format!("probe-{number}"), 1), Instant::now());
        tokio::try_join!(load::create(cluster, &namespace, &pod), arrivals.reach(number))?;
        times.push(began.elapsed());
    }
    Ok(times)
}

/// Until the scheduler has tried each pod once, a newcomer queues behind them, as it would without vramshare.
/// Pods are told in about the order of their names, so the last one is polled before all are read.
async fn all_told(cluster: &Cluster, namespace: &Namespace, count: usize) -> Result<()> {
    let is_told = |pod: &Pod| {
        ["PodScheduled", CONDITION]
            .iter()
            .all(|kind| pod.condition(kind).is_some_and(|it| it.status == "False"))
    };
    let check = async || {
        ensure!(is_told(&namespace.pod(&format!("waiter-{:05}", count - 1)).await?), "the last one has not");
        let pods = namespace.api::<Pod>().list(&ListParams::default()).await?;
        let told = pods.iter().filter(|pod| is_told(pod)).count();
        ensure!(told == count, "{told} of {count} have");
        Ok(())
    };
    crate::wait::until("the pods to be marked as waiting", Duration::from_secs(600), check).await?;
    cluster.check_placing().await
}
