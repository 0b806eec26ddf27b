//! Many pods at once, on nodes with stand-ins: how fast they are bound, and what that costs the API server.

use std::time::Instant;

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::DeleteParams;
use kube::core::PartialObjectMeta;

use super::load::{self, Arrivals, BOUND, Kind, RUNNING};
use super::side::Side;
use super::{Figure, Options, Row, fleet, idle_webhook};
use crate::host::process::step;
use crate::{Cluster, Namespace, TestPod};

const TURNS: usize = 5;
/// They fill three quarters of the small cluster.
const SMALL_NODES: usize = 20;
const SMALL_PODS: usize = 500;

/// Plain Kubernetes, the same with a webhook that does nothing, and vramshare.
type Sides = [Side; 3];

/// The pods of each turn stay, so the last one ends with ten for each node.
pub async fn large(options: &Options) -> Result<Vec<Figure>> {
    let (nodes, count) = (options.scaled(1000), options.scaled(2000));
    let mut sides = start(options, nodes).await?;
    for _ in 0..TURNS {
        for side in &mut sides {
            burst(side, count).await?;
        }
    }
    let what = format!("Pods created and bound a second, {count} on {nodes} nodes");
    let [rate, limit] = rates(Row::Throughput, &what, &sides, count);
    let cpu = costs(Row::Throughput, "The API server's CPU for a pod", &sides, "ms", |it| &it.api_cpu_ms);
    let peak = costs(Row::Throughput, "The API server's peak memory", &sides, "mib", |it| &it.api_peak_mib);
    Ok(vec![rate.at_least(0.45), limit, cpu.at_most(2.5), peak.at_most(1.4)])
}

/// Each turn fills the empty cluster, and then replaces every pod.
pub async fn small(options: &Options) -> Result<Vec<Figure>> {
    let (nodes, count, mut figures) = (options.scaled(SMALL_NODES), options.scaled(SMALL_PODS), Vec::new());
    let mut sides = start(options, nodes).await?;
    if options.wants(Row::SmallCluster) {
        for _ in 0..TURNS {
            for side in &mut sides {
                burst(side, count).await?.delete_pods().await?;
                side.finish_turn().await?;
            }
        }
        let what = format!("Pods created and bound a second, {count} on {nodes} nodes");
        let [rate, limit] = rates(Row::SmallCluster, &what, &sides, count);
        figures.extend([rate.at_least(0.35), limit]);
    }
    if options.wants(Row::Churn) {
        let mut namespaces = Vec::new();
        for side in &mut sides {
            namespaces.push(burst(side, count).await?);
            side.forget();
        }
        for turn in 1..=TURNS {
            for (side, namespace) in sides.iter_mut().zip(&namespaces) {
                let (cluster, kind) = (side.cluster.clone(), side.kind);
                let what = format!("Replacing {count} pods, {}", side.name);
                step(what, side.turn(count, replace(&cluster, namespace, kind, count, turn))).await?;
            }
        }
        let what = format!("Pods ended and replaced a second, {count} on {nodes} nodes");
        figures.extend(rates(Row::Churn, &what, &sides, count));
        figures.push(costs(Row::Churn, "The API server's CPU for each", &sides, "ms", |it| &it.api_cpu_ms));
    }
    Ok(figures)
}

async fn start(options: &Options, nodes: usize) -> Result<Sides> {
    let start = async |kind| fleet::start(options, kind, nodes).await;
    let mut limit = start(Kind::Plain).await?;
    limit.name = "idle_webhook";
    let webhook = idle_webhook::install(&limit.cluster).await?;
    Ok([start(Kind::Plain).await?, limit.with(webhook), start(Kind::Sharing).await?])
}

async fn burst(side: &mut Side, count: usize) -> Result<Namespace> {
    let pods: Vec<_> = (0..count).map(|number| load::nth_pod(side.kind, number)).collect();
    step(format!("Creating {count} pods at once, {}", side.name), side.burst(&pods, BOUND)).await
}

/// As a controller does it: the replacement is created as soon as the old pod is told to end.
async fn replace(
    cluster: &Cluster,
    namespace: &Namespace,
    kind: Kind,
    count: usize,
    turn: usize,
) -> Result<f64> {
    // A multiple of the number of sizes, so that each pod is replaced by its like.
    let pod = |turn: usize, number: usize| -> TestPod { load::nth_pod(kind, 4 * count * turn + number) };
    let (pods, mut arrivals) =
        (namespace.api::<PartialObjectMeta<Pod>>(), Arrivals::watch(namespace, RUNNING).await?);
    let began = Instant::now();
    let replacing = load::side_by_side(0..count, async |number| {
        pods.delete(&pod(turn - 1, number).build()?.name_any(), &DeleteParams::default()).await?;
        load::create(cluster, namespace, &pod(turn, number)).await
    });
    tokio::try_join!(replacing, arrivals.reach(2 * count))?;
    Ok(began.elapsed().as_secs_f64())
}

/// vramshare's over the baseline's, and the idle webhook's.
fn rates(row: Row, what: &str, [baseline, limit, ours]: &Sides, count: usize) -> [Figure; 2] {
    let rate = |side: &Side| side.turns.iter().map(|seconds| count as f64 / seconds).collect();
    [(what, ours), ("The same with a webhook that does nothing", limit)].map(|(what, side)| {
        side.over(baseline, row, what, "per_s", rate).with(side.profile()).with(baseline.profile())
    })
}

fn costs(
    row: Row,
    what: &str,
    [baseline, _, ours]: &Sides,
    unit: &str,
    cost: fn(&Side) -> &Vec<f64>,
) -> Figure {
    ours.over(baseline, row, what, unit, |side| cost(side).clone())
}
