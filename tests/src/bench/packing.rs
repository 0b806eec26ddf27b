//! GPU allocated on a trace, by `kubectl vramshare simulate`.

use std::fs;

use anyhow::{Context, Result};
use serde::Deserialize;
use tokio::process::Command;

use super::{Figure, Options, Row, plot};
use crate::host::checkout;
use crate::host::process::{self, step};

#[derive(Deserialize)]
struct Simulated {
    allocated_percent: f64,
    allocated_percent_by_demand: Vec<f64>,
}

pub async fn run(options: &Options) -> Result<Vec<Figure>> {
    let trace = options.trace.as_ref().context("it needs --trace; docs/evidence.md says where to get one")?;
    let (program, seeds) = (checkout::build(true).await?.join("kubectl-vramshare"), options.scaled(10));
    let simulate = async |policy: &str, cpu_pods: &str| {
        let mut command = Command::new(&program);
        command.args(["simulate", "--policy", policy, "--cpu-pods", cpu_pods, "--output", "json"]);
        command.arg("--seeds").arg(seeds.to_string());
        command.arg("--nodes").arg(trace.join("openb_node_list_gpu_node.csv"));
        command.arg("--pods").arg(trace.join("openb_pod_list_default.csv"));
        let what = format!("Simulating {policy}, with CPU-only pods placed by the {cpu_pods}");
        anyhow::Ok(serde_json::from_str::<Simulated>(&step(what, process::run(&mut command)).await?)?)
    };

    let (mut figures, mut curves) = (Vec::new(), Vec::new());
    for policy in ["fragmentation", "pack", "spread"] {
        let (placed, spread) = (simulate(policy, "policy").await?, simulate(policy, "scheduler").await?);
        let what = format!("GPU allocated, {policy}, mean of {seeds} seeds");
        let figure = Figure::new(Row::Packing, what, placed.allocated_percent, "%")
            .with([("percent_with_cpu_pods_spread", spread.allocated_percent)]);
        figures.push(if figures.is_empty() { figure.at_least(96.3) } else { figure });
        curves.push((policy, placed.allocated_percent_by_demand));
    }
    if let Some(file) = &options.plot {
        fs::write(file, plot::draw(&curves)).with_context(|| format!("cannot write {}", file.display()))?;
    }
    Ok(figures)
}
