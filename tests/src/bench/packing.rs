//! GPU allocated on each list of a trace.

use std::{fs, thread};

use anyhow::{Context, Result};
use vramshare_shared::api::Policy;

use super::{
    Figure, Options, Row, plot,
    replay::{CpuPods, Outcome, Replay},
    trace,
};

const DEMAND: u32 = 130;
const DEFAULT_TARGET: f64 = 96.3;
/// What the authors of FGD have published for it, on the lists other than the default.
const FGD: [(&str, f64); 16] = [
    ("cpu050", 95.21),
    ("cpu100", 95.35),
    ("cpu200", 95.05),
    ("cpu250", 93.41),
    ("gpushare40", 94.15),
    ("gpushare60", 91.40),
    ("gpushare80", 89.31),
    ("gpushare100", 86.90),
    ("gpuspec10", 94.95),
    ("gpuspec20", 94.84),
    ("gpuspec25", 94.74),
    ("gpuspec33", 94.55),
    ("multigpu20", 95.65),
    ("multigpu30", 96.46),
    ("multigpu40", 96.99),
    ("multigpu50", 97.18),
];

pub fn run(options: &Options) -> Result<Vec<Figure>> {
    let folder =
        options.trace.as_ref().context("it needs --trace; docs/evidence.md says where to get one")?;
    let open = |name: &str| fs::File::open(folder.join(name)).with_context(|| format!("cannot read {name}"));
    let (nodes, seeds) = (trace::nodes(open("openb_node_list_gpu_node.csv")?)?, options.scaled(10));
    let simulate = |list: &str, policy: Policy, cpu_pods| {
        eprintln!("Replaying the list {list} with the policy {policy:?}");
        let pods = trace::pods(open(&format!("openb_pod_list_{list}.csv"))?)?;
        let replay = &Replay { nodes: &nodes, pods: &pods, policy, cpu_pods, demand: DEMAND };
        let runs: Vec<_> = thread::scope(|scope| {
            let threads: Vec<_> =
                (1..=seeds as u64).map(|seed| scope.spawn(move || replay.run(seed))).collect();
            threads.into_iter().map(|thread| thread.join().ok()).collect::<Option<_>>()
        })
        .context("a run crashed")?;
        let mean = |of: &dyn Fn(&Outcome) -> f64| runs.iter().map(of).sum::<f64>() / seeds as f64;
        let curve = (0..=DEMAND as usize).map(|at| mean(&|run| run.curve[at])).collect::<Vec<_>>();
        let what = format!("GPU allocated, list {list}, policy {policy:?}, mean of {seeds} seeds");
        anyhow::Ok((mean(&|run| run.allocated_percent), curve, what))
    };

    let (mut figures, mut curves) = (Vec::new(), Vec::new());
    for name in ["fragmentation", "pack", "spread"] {
        let policy = name.parse().map_err(anyhow::Error::msg)?;
        let (percent, curve, what) = simulate("default", policy, CpuPods::Policy)?;
        let (spread, ..) = simulate("default", policy, CpuPods::Scheduler)?;
        let figure =
            Figure::new(Row::Packing, what, percent, "%").with([("percent_with_cpu_pods_spread", spread)]);
        figures.push(if figures.is_empty() { figure.at_least(DEFAULT_TARGET) } else { figure });
        curves.push((name, curve));
    }
    for (list, of_fgd) in FGD {
        let (percent, _, what) = simulate(list, Policy::Fragmentation, CpuPods::Policy)?;
        figures.push(Figure::new(Row::Packing, what, percent, "%").at_least(of_fgd));
    }
    if let Some(file) = &options.plot {
        fs::write(file, plot::draw(&curves)).with_context(|| format!("cannot write {}", file.display()))?;
    }
    Ok(figures)
}
