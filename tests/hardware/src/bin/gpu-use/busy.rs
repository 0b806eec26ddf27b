//! Keeping the card busy, as a training loop would: each step is launched while the two before it run.

use std::time::Instant;

use anyhow::Result;
use clap::value_parser;
use vramshare_probe::{
    Cuda,
    rounds::{Call, Kernel},
};

const STEP_MICROSECONDS: u32 = 20_000;

#[derive(clap::Args)]
pub struct Options {
    #[arg(value_parser = value_parser!(u32).range(1..))]
    seconds: u32,
    /// The length of each kernel
    #[arg(long, value_name = "MICROSECONDS", default_value_t = 500, value_parser = value_parser!(u32).range(10..=1_000_000))]
    kernel: u32,
    /// The function that launches it: plain, per-thread, extended or cooperative
    #[arg(long, default_value = "plain", value_parser = parse_call)]
    call: Call,
    /// Launch each step's kernels as one graph
    #[arg(long)]
    graph: bool,
    /// What `round` has printed on the idle card [default: measure it now, which a neighbour can spoil]
    #[arg(long, value_name = "SECONDS")]
    round: Option<f64>,
}

fn parse_call(name: &str) -> Result<Call, &'static str> {
    Ok(match name {
        "plain" => Call::Plain,
        "per-thread" => Call::PerThread,
        "extended" => Call::Extended,
        "cooperative" => Call::Cooperative,
        _ => return Err("write plain, per-thread, extended or cooperative"),
    })
}

pub fn run(cuda: &Cuda, options: &Options) -> Result<()> {
    let (kernel, launches) = (Kernel::load(cuda)?, STEP_MICROSECONDS.div_ceil(options.kernel));
    let round = options.round.map_or_else(|| kernel.time_round(), Ok)?;
    let rounds = (f64::from(options.kernel) / 1e6 / round).round() as u64;
    let step_seconds = f64::from(launches) * rounds as f64 * round;
    let launch_step = || (0..launches).try_for_each(|_| kernel.launch(options.call, rounds));
    let graph = options.graph.then(|| kernel.capture(launch_step)).transpose()?;
    let events = [kernel.new_event()?, kernel.new_event()?, kernel.new_event()?];

    let (began, mut steps, mut shown) = (Instant::now(), 0, (0, 0.0));
    let percent = |steps: usize, seconds: f64| 100.0 * steps as f64 * step_seconds / seconds;
    while shown.1 < options.seconds.into() {
        graph.map_or_else(launch_step, |graph| kernel.launch_graph(graph))?;
        kernel.record(events[steps % 3])?;
        steps += 1;
        kernel.wait_for(events[steps % 3])?;
        let (done, now) = (steps.saturating_sub(2), began.elapsed().as_secs_f64());
        if now.floor() > shown.1 {
            println!("second {}: {:.1}%", now.floor(), percent(done - shown.0, now - shown.1));
            shown = (done, now);
        }
    }
    // The steps that are left would run with no neighbour, if that ends too.
    println!("{:.1}", percent(steps.saturating_sub(2), began.elapsed().as_secs_f64()));
    kernel.wait_for(events[(steps + 2) % 3])
}
