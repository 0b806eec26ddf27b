//! What being suspendable costs a pod: in each CUDA call, and in waking.

use anyhow::Result;
use vramshare_cap::file;
use vramshare_probe::Orders;

use super::{Figure, Options, Row};
use crate::host::process::step;
use crate::{ClusterSpec, Namespace, NodeSpec, Rig, TestPod, run as output};

const TURNS: usize = 7;

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

pub async fn run(options: &Options) -> Result<Vec<Figure>> {
    let rig = Rig::new("580.178.04", &[4096], true).await?;
    Orders::prepare(&rig.path(""), 4096 << 20)?;
    let (library, mut calls) = (rig.path(file::LIBRARY).display().to_string(), [Vec::new(), Vec::new()]);
    for _ in 0..TURNS {
        for (library, calls) in [&library, ""].into_iter().zip(&mut calls) {
            calls.push(output(&mut rig.gpu_use(library, "calls 20000000")).await?.trim().parse()?);
        }
    }
    let [with, without] = calls.map(median);
    let call =
        Figure::new(Row::Suspension, "Added to a CUDA call of a pod that is awake", with - without, "ns");

    let spec = ClusterSpec::new([NodeSpec::new("a").cards(1, "Tesla T4", 15360)]);
    let cluster = spec.kubernetes(&options.kubernetes).start().await?;
    let namespace = cluster.namespace().await?;
    let [ours, drivers] = step("Suspending and waking", wakes(&namespace)).await?;
    let (slowest, own) = (ours.iter().copied().fold(0.0, f64::max), median(drivers));
    let added = |what: &str, time: f64| {
        let figure = Figure::new(
            Row::Suspension,
            format!("Added to the driver's time for waking, {what}"),
            time - own,
            "ms",
        );
        figure.with([("with_ms", time), ("without_ms", own)]).at_most(100.0)
    };
    Ok(vec![
        call.with([("with", with), ("without", without)]).at_most(10.0),
        added("median", median(ours)),
        added("slowest", slowest),
    ])
}

/// The milliseconds of each wake, and of each restore that a process of the same size makes by itself.
async fn wakes(namespace: &Namespace) -> Result<[Vec<f64>; 2]> {
    namespace.suspend_after("1s").await?;
    namespace.run(&TestPod::notebook("sleeper", "1Gi", "15Gi")).await?;
    namespace
        .run(&TestPod::notebook("other", "1Gi", "15Gi").annotation("vramshare.io/suspend", "false"))
        .await?;
    namespace.open_notebook("sleeper", 4096).await?;
    let [mut ours, mut drivers] = [Vec::new(), Vec::new()];
    for _ in 0..TURNS {
        let displace = async || namespace.exec("other", "main", "gpu-use memory 12000").await;
        namespace.cluster.wait_for("the sleeper to make room", displace).await?;
        drivers.push(namespace.exec("other", "main", "gpu-use restore 4096").await?.trim().parse()?);
        ours.push(namespace.run_cell("sleeper").await?);
    }
    Ok([ours, drivers])
}
