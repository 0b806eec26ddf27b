//! What a create costs at 1,000 nodes: one at a time, and in a burst.

use std::time::Duration;

use anyhow::Result;

use super::load::{self, Arrivals, BOUND, Kind};
use super::process::Profile;
use super::report::percentile;
use super::{Figure, Options, Row, decision, fleet};
use crate::host::process::step;

/// Creates that open connections and fill caches, and are not timed.
const WARM_UP: usize = 50;

#[derive(Default)]
struct Measured {
    creates: Vec<Duration>,
    creates_cpu: Profile,
    pods_a_second: f64,
    burst_cpu: Profile,
}

pub async fn run(options: &Options) -> Result<Vec<Figure>> {
    let (nodes, pods) = (options.scaled(1000), options.scaled(2000));
    let baseline = measure(options, Kind::Plain).await?;
    let mut figures = Vec::new();
    if options.wants(Row::Decision) {
        figures.extend(decision::run(options, percentile(&baseline.creates, 50))?);
    }
    if !options.wants(Row::Latency) && !options.wants(Row::Throughput) {
        return Ok(figures);
    }

    let ours = measure(options, Kind::Sharing).await?;
    let profile =
        |ours: &Profile, baseline: &Profile| [ours.named("vramshare"), baseline.named("baseline")].concat();
    if options.wants(Row::Throughput) {
        let what = format!("Pods created and bound a second, {pods} on {nodes} nodes");
        let rates = [("vramshare_per_s", ours.pods_a_second), ("baseline_per_s", baseline.pods_a_second)];
        let figure = Figure::ratio(Row::Throughput, what, rates).at_least(0.6);
        figures.push(figure.with(profile(&ours.burst_cpu, &baseline.burst_cpu)));
    }
    if options.wants(Row::Latency) {
        let at = |percent, name| {
            let [ours, baseline] = [&ours, &baseline].map(|side| percentile(&side.creates, percent));
            let times = [("vramshare_ms", ours), ("baseline_ms", baseline)];
            Figure::ratio(Row::Latency, format!("Create latency, one at a time, {name}"), times)
        };
        figures.push(at(50, "median").at_most(3.0).with(profile(&ours.creates_cpu, &baseline.creates_cpu)));
        figures.push(at(99, "p99"));
    }
    Ok(figures)
}

/// The single creates always run, so that the burst meets the same cluster whichever rows were asked for.
async fn measure(options: &Options, kind: Kind) -> Result<Measured> {
    let cluster = fleet::start(options, kind, options.scaled(1000)).await?;
    let (single, warm_up) = (options.scaled(500), options.scaled(WARM_UP));
    let namespace = cluster.namespace().await?;
    let one_at_a_time = async |numbers: std::ops::Range<usize>| {
        let mut times = Vec::new();
        for number in numbers.clone() {
            times.push(load::create(&cluster, &namespace, &load::nth_pod(kind, number)).await?);
        }
        Arrivals::watch(&namespace, BOUND).await?.reach(numbers.end).await?;
        anyhow::Ok(times)
    };
    one_at_a_time(0..warm_up).await?;
    let timed = Profile::of(&cluster, single, one_at_a_time(warm_up..warm_up + single));
    let (creates, creates_cpu) = step(format!("Creating {single} pods one at a time"), timed).await?;
    let mut measured = Measured { creates, creates_cpu, ..Default::default() };

    if options.wants(Row::Throughput) {
        let pods: Vec<_> = (0..options.scaled(2000)).map(|number| load::nth_pod(kind, number)).collect();
        let namespace = cluster.namespace().await?;
        let timed = Profile::of(&cluster, pods.len(), load::burst(&cluster, &namespace, &pods, BOUND));
        let (time, cpu) = step(format!("Creating {} pods at once", pods.len()), timed).await?;
        (measured.pods_a_second, measured.burst_cpu) = (pods.len() as f64 / time.as_secs_f64(), cpu);
    }
    Ok(measured)
}
