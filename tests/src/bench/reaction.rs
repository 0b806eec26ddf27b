//! How soon a pod is bound once there is room for it, or once its reserved node turns out not to take it.
//!
//! These are bounds in seconds and not ratios: they are set by the reconciler's own timers. So an unoptimised
//! build serves.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::runtime::wait::await_condition;
use vramshare_shared::names::{CONDITION, annotation::RESERVED_NODE};

use super::report::percentile;
use super::{Figure, Options, Row};
use crate::host::process::step;
use crate::wait::PATIENCE;
use crate::{Cluster, ClusterSpec, Component, Namespace, PodExt, TestPod};

const WAITS: usize = 9;
const MOVES: usize = 3;

pub async fn run(options: &Options) -> Result<Vec<Figure>> {
    let cluster = ClusterSpec::standard().kubernetes(&options.kubernetes).start().await?;
    let figure = |what: &str, times: Vec<Duration>, percent| {
        let [value, least, most] = [percent, 0, 100].map(|percent| percentile(&times, percent) / 1000.0);
        Figure::new(Row::Reaction, what, value, "s").with([("least_s", least), ("most_s", most)])
    };
    Ok(vec![
        figure(
            "A waiting pod bound after room appears, median",
            step("Freeing room", waits(&cluster)).await?,
            50,
        )
        .at_most(2.0),
        figure(
            "A pod bound after its node is cordoned, slowest",
            step("Cordoning", cordons(&cluster)).await?,
            100,
        )
        .at_most(30.0),
        figure(
            "A pod bound that the scheduler refused, slowest",
            step("Refusing", refusals(&cluster)).await?,
            100,
        )
        .at_most(30.0),
    ])
}

/// When a watch first shows that `holds` is true of the pod, or of its absence.
async fn when(namespace: &Namespace, name: &str, holds: fn(Option<&Pod>) -> bool) -> Result<Instant> {
    tokio::time::timeout(PATIENCE, await_condition(namespace.api::<Pod>(), name, holds)).await??;
    Ok(Instant::now())
}

fn is_bound(pod: Option<&Pod>) -> bool {
    pod.is_some_and(|pod| pod.node().is_some())
}

/// Room appears when the kubelet reports that the pod which held it has ended.
async fn waits(cluster: &Cluster) -> Result<Vec<Duration>> {
    let (namespace, mut times) = (cluster.namespace().await?, Vec::new());
    let name = |number: usize| format!("pod-{number}");
    let pod = |number| TestPod::new(name(number)).gpu_mem("16Gi").on_node("a");
    namespace.create_all([pod(WAITS + 1), pod(0)]).await?;
    for round in 0..WAITS {
        let (leaves, waits) = (name(round), name(round + 1));
        namespace.wait_for_running(2).await?;
        namespace.create(&pod(round + 1)).await?;
        namespace.wait_for_pod(&waits, "be refused", |pod| pod.condition(CONDITION).is_some()).await?;
        let ended = when(&namespace, &leaves, |pod| pod.is_none_or(|pod| !pod.is_running()));
        let (ended, bound, ()) =
            tokio::try_join!(ended, when(&namespace, &waits, is_bound), namespace.delete(&leaves))?;
        times.push(bound - ended);
    }
    namespace.delete_pods().await?;
    Ok(times)
}

/// The scheduler is down from the reservation to the cordon. Its start counts towards the time.
async fn cordons(cluster: &Cluster) -> Result<Vec<Duration>> {
    let (namespace, mut times) = (cluster.namespace().await?, Vec::new());
    for round in 0..MOVES {
        let name = format!("pod-{round}");
        cluster.kill(Component::Scheduler).await?;
        let pod = namespace.create(&TestPod::new(&name).gpu_mem("1Gi")).await?;
        let (node, began) = (pod.annotation(RESERVED_NODE).unwrap_or_default(), Instant::now());
        cluster.cordon(node, true).await?;
        cluster.revive(Component::Scheduler).await?;
        times.push(when(&namespace, &name, is_bound).await? - began);
        cluster.cordon(node, false).await?;
    }
    namespace.delete_pods().await?;
    Ok(times)
}

async fn refusals(cluster: &Cluster) -> Result<Vec<Duration>> {
    let (namespace, mut times) = (cluster.namespace().await?, Vec::new());
    let mounts = namespace.volume_that_only_the_scheduler_places("b").await?;
    for round in 0..MOVES {
        let (name, began) = (format!("pod-{round}"), Instant::now());
        let pod = namespace.create(&TestPod::new(&name).gpu_mem("16Gi").spec(mounts.clone())).await?;
        ensure!(pod.annotation(RESERVED_NODE) == Some("a"), "the pod was not reserved on the wrong node");
        times.push(when(&namespace, &name, is_bound).await? - began);
        namespace.delete_pods().await?;
        cluster.wait_for_empty_ledger().await?;
    }
    Ok(times)
}
