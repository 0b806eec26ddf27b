//! `simulate`: replay lists of nodes and pods through the code that places pods in a cluster.

mod files;
mod replay;
mod sheet;

use std::{
    io::{self, IsTerminal, Write},
    path::PathBuf,
    process::ExitCode,
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use clap::value_parser;
use itertools::Itertools;
use serde::Serialize;
use vramshare_shared::{api::Policy, synthetic::SyntheticNode, text::count};

use self::{
    files::PodRow,
    replay::{CpuPods, Outcome, Replay},
    sheet::Sheet,
};
use crate::terminal;

const MOST_DEMAND: u32 = 1000;

#[derive(clap::Args)]
pub struct Args {
    /// CSV with the columns sn, cpu_milli, memory_mib, gpu and model; gpu_memory_mib gives the cards' size
    #[arg(long, value_name = "FILE")]
    nodes: PathBuf,
    /// CSV with the columns name, cpu_milli, memory_mib, num_gpu, gpu_milli or gpu_memory_mib, gpu_spec and compute_milli
    #[arg(long, value_name = "FILE")]
    pods: PathBuf,
    /// fragmentation, pack or spread
    #[arg(long, default_value = "fragmentation")]
    policy: Policy,
    /// How many runs to average, each with the pods in another order
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = value_parser!(u32).range(1..=1000))]
    seeds: u32,
    /// Repeat or drop pods at random until they ask for this much of all GPU memory
    #[arg(long, value_name = "PERCENT", default_value_t = 130)]
    #[arg(value_parser = value_parser!(u32).range(1..=i64::from(MOST_DEMAND)))]
    demand: u32,
    /// Place each pod of the file once, to see whether they fit
    #[arg(long, conflicts_with = "demand")]
    as_listed: bool,
    /// How to place the pods that ask for no GPU
    #[arg(long, value_name = "HOW", default_value = "policy")]
    cpu_pods: CpuPods,
    /// The form of the result
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

/// Numbers that vary from run to run are means.
#[derive(Serialize)]
struct Report {
    policy: Policy,
    cpu_pods: CpuPods,
    nodes: usize,
    cards: usize,
    seeds: u32,
    allocated_percent: f64,
    allocated_percent_by_seed: Vec<f64>,
    demand_percent: f64,
    pods: f64,
    unplaced_pods: f64,
    idle_cards: f64,
    /// The allocated percentage when demand reached 0%, 1% and so on.
    allocated_percent_by_demand: Vec<f64>,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let node_sheet = Sheet::open(&args.nodes, &files::NODE_COLUMNS)?;
    let nodes = files::nodes(&node_sheet)?;
    let pod_sheet = Sheet::open(&args.pods, &files::POD_COLUMNS)?;
    let pods = files::pods(&pod_sheet, node_sheet.has("gpu_memory_mib"))?;
    note(&files::warn_of_columns(&node_sheet, &pod_sheet));
    warn_of_unknown_models(&nodes, &pods);
    let demand = (!args.as_listed).then_some(args.demand);
    let replay = Replay { nodes: &nodes, pods: &pods, policy: args.policy, cpu_pods: args.cpu_pods, demand };
    let report = Report::new(&replay, &run_seeds(&replay, args.seeds as usize)?);
    match args.output {
        Format::Json => terminal::print(&format!("{}\n", serde_json::to_string_pretty(&report)?)),
        Format::Text => terminal::print(&report.text()),
    }
    Ok(ExitCode::SUCCESS)
}

/// A misspelt model would otherwise show only as a low figure.
fn warn_of_unknown_models(nodes: &[SyntheticNode], pods: &[PodRow]) {
    let models = nodes.iter().flat_map(|node| &node.cards).map(|(model, _)| model).unique().collect_vec();
    let wanted = pods.iter().flat_map(|pod| &pod.request).flat_map(|request| &request.selector.models);
    let unknown = wanted.unique().filter(|pattern| !models.iter().any(|model| pattern.matches(model)));
    let unknown = unknown.map(ToString::to_string).collect_vec();
    if !unknown.is_empty() {
        note(&format!(
            "warning: gpu_spec names {}, which no node's model matches\n",
            terminal::some_of(&unknown)
        ));
    }
}

fn note(text: &str) {
    io::stderr().write_all(text.as_bytes()).ok();
}

/// Runs the seeds from 1, on all cores, with progress on standard error.
fn run_seeds(replay: &Replay<'_>, seeds: usize) -> Result<Vec<Outcome>> {
    let threads = thread::available_parallelism().map_or(1, usize::from).min(seeds);
    let (sender, steps) = mpsc::channel();
    let outcomes = thread::scope(|scope| {
        let spawn = |first: usize| {
            let sender = sender.clone();
            let run = move |at: usize| {
                Ok((at, replay.run(at as u64 + 1, |done| sender.send((at, done)).unwrap_or_default())?))
            };
            scope.spawn(move || (first..seeds).step_by(threads).map(run).collect::<Result<Vec<_>>>())
        };
        let workers = (0..threads).map(spawn).collect_vec();
        drop(sender);
        show_progress(steps, seeds);
        let ended = workers.into_iter().map(|worker| worker.join().map_err(|_| anyhow!("a run crashed"))?);
        ended.flatten_ok().collect::<Result<Vec<_>>>()
    })?;
    Ok(outcomes.into_iter().sorted_by_key(|(at, _)| *at).map(|(_, outcome)| outcome).collect())
}

/// One line that is rewritten on a terminal; elsewhere a new line now and then.
fn show_progress(steps: mpsc::Receiver<(usize, f64)>, seeds: usize) {
    let is_terminal = io::stderr().is_terminal();
    let (pause, end) = if is_terminal { (100, '\r') } else { (2000, '\n') };
    let (mut done, mut shown) = (vec![0.0; seeds], None::<Instant>);
    for (at, part) in steps {
        done[at] = part;
        if shown.is_none_or(|shown| shown.elapsed() >= Duration::from_millis(pause)) {
            let percent = 100.0 * done.iter().sum::<f64>() / seeds as f64;
            note(&format!("simulating {}: {percent:.0}%{end}", count(seeds, "seed")));
            shown = Some(Instant::now());
        }
    }
    if is_terminal {
        note(&format!("{:40}\r", ""));
    }
}

impl Report {
    fn new(replay: &Replay<'_>, outcomes: &[Outcome]) -> Self {
        let rounded = |value: f64| (value * 1000.0).round() / 1000.0;
        let mean = |value: &dyn Fn(&Outcome) -> f64| {
            rounded(outcomes.iter().map(value).sum::<f64>() / outcomes.len() as f64)
        };
        let points = outcomes.iter().map(|run| run.curve.len()).min().unwrap_or(0);
        Self {
            policy: replay.policy,
            cpu_pods: replay.cpu_pods,
            nodes: replay.nodes.len(),
            cards: replay.nodes.iter().map(|node| node.cards.len()).sum(),
            seeds: outcomes.len() as u32,
            allocated_percent: mean(&|run| run.allocated_percent),
            allocated_percent_by_seed: outcomes.iter().map(|run| rounded(run.allocated_percent)).collect(),
            demand_percent: mean(&|run| run.demand_percent),
            pods: mean(&|run| run.pods as f64),
            unplaced_pods: mean(&|run| run.unplaced as f64),
            idle_cards: mean(&|run| run.idle_cards as f64),
            allocated_percent_by_demand: (0..points).map(|at| mean(&|run| run.curve[at])).collect(),
        }
    }

    fn text(&self) -> String {
        let by_seed = self.allocated_percent_by_seed.iter().copied();
        let (least, most) = by_seed.minmax().into_option().unwrap_or_default();
        let policy = format!("{:?}", self.policy).to_lowercase();
        let lines = [
            ("Cluster", format!("{}, {}", count(self.nodes, "node"), count(self.cards, "card"))),
            ("Policy", format!("{policy}, mean of {}", count(self.seeds as usize, "seed"))),
            ("Demand", format!("{:.1}% of the GPU memory", self.demand_percent)),
            ("Allocated", format!("{:.2}% (from {least:.2}% to {most:.2}%)", self.allocated_percent)),
            ("Unplaced", format!("{:.1} of {:.0} pods", self.unplaced_pods, self.pods)),
            ("Idle cards", format!("{:.1}", self.idle_cards)),
        ];
        lines.map(|(name, value)| format!("{name:<12}{value}\n")).concat()
    }
}
