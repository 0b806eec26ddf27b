//! A program that waits for each result: a server whose requests come at random, or a small model that the CPU holds back.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::value_parser;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use vramshare_probe::{
    Cuda,
    rounds::{Call, Kernel},
};

/// Its neighbours start, and the library learns its kernels, before anything counts.
const WARM_UP: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Options {
    #[arg(value_parser = value_parser!(u64).range(1..))]
    seconds: u64,
    /// The length of each kernel
    #[arg(long, value_name = "MICROSECONDS", default_value_t = 100)]
    kernel: u32,
    /// The kernels of one request
    #[arg(long, default_value_t = 100)]
    kernels: u32,
    /// The CPU's time before each launch
    #[arg(long, value_name = "MICROSECONDS", default_value_t = 0, conflicts_with = "graph")]
    gap: u64,
    /// The mean time from an answer to the next request
    #[arg(long, value_name = "MICROSECONDS", default_value_t = 30_000)]
    pause: u32,
    /// Launch each request's kernels as one graph
    #[arg(long)]
    graph: bool,
    /// Of the pauses
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// What `round` has printed on the idle card [default: measure it now, which a neighbour can spoil]
    #[arg(long, value_name = "SECONDS")]
    round: Option<f64>,
}

pub fn run(cuda: &Cuda, options: &Options) -> Result<()> {
    let (kernel, mut random) = (Kernel::load(cuda)?, StdRng::seed_from_u64(options.seed));
    let round = options.round.map_or_else(|| kernel.time_round(), Ok)?;
    let rounds = (f64::from(options.kernel) / 1e6 / round).round() as u64;
    let launch = || {
        (0..options.kernels).try_for_each(|_| {
            sleep(Duration::from_micros(options.gap));
            kernel.launch(Call::Plain, rounds)
        })
    };
    let graph = options.graph.then(|| kernel.capture(launch)).transpose()?;

    let (start, mut took) = (Instant::now() + WARM_UP, Vec::new());
    while start.elapsed().as_secs() < options.seconds {
        let began = Instant::now();
        graph.map_or_else(launch, |graph| kernel.launch_graph(graph))?;
        kernel.wait()?;
        took.extend((began >= start).then(|| began.elapsed()));
        sleep(Duration::from_micros(options.pause.into()).mul_f64(-(1.0 - random.random::<f64>()).ln()));
    }
    ensure!(!took.is_empty(), "no request was answered in time");
    let work = took.len() as f64 * f64::from(options.kernels) * rounds as f64 * round;
    took.sort();
    let [median, p99] = [50, 99].map(|percent| took[took.len() * percent / 100].as_secs_f64() * 1e3);
    println!("{median:.2} {p99:.2} {:.2}", 100.0 * work / start.elapsed().as_secs_f64());
    Ok(())
}
