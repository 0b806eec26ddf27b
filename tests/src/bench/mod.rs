//! The benchmarks behind `docs/evidence.md`.
//!
//! Speeds are ratios against plain Kubernetes, measured in the same run, so that they carry over between machines.
//! Each group of rows gets a fresh cluster, and so does its baseline, which never has vramshare installed.

mod bursts;
mod cap;
mod compute;
mod creates;
mod day;
mod decision;
mod filled;
pub mod fleet;
mod growth;
mod idle_webhook;
mod kubelet;
mod large_cluster;
mod load;
mod loans;
mod node_hours;
mod notebooks;
mod packing;
mod plot;
mod preemption;
mod process;
mod reaction;
mod replay;
mod report;
mod serving;
mod side;
mod stand_in;
mod suspension;
mod trace;
mod waiting;

use std::path::PathBuf;

use anyhow::Result;
use clap::ValueEnum;

pub use self::report::{Figure, Report};
use crate::DEFAULT_KUBERNETES;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Row {
    /// GPU allocated on a trace; needs --trace
    Packing,
    /// Pods created and bound a second on 1,000 nodes, and the API server's CPU and memory
    Throughput,
    /// Pods created and bound a second on 20 nodes
    SmallCluster,
    /// Pods ended and replaced a second on 20 nodes
    Churn,
    /// The time of one create
    Latency,
    /// The time of one create that asks for no GPU
    Bystander,
    /// The time of one placement decision
    Decision,
    /// The time to bind a pod behind many that wait
    Waiting,
    /// The time from create to Running on a real kubelet
    Startup,
    /// The webhook's peak memory
    WebhookMemory,
    /// The time that a new replica takes to serve
    ReplicaStart,
    /// The time of each command of the plugin
    Commands,
    /// How a pass and an urgent pod's admission grow with the cluster
    Growth,
    /// The agent's CPU and memory with 200 pods
    CrowdedNode,
    /// The agent's peak memory
    AgentMemory,
    /// API writes while nothing changes
    Idle,
    /// The time to bind a waiting pod once there is room, and to move a stuck one
    Reaction,
    /// What the memory cap's library adds to a call and to a process's start
    Cap,
    /// What busy pods get of a simulated card's time, and the cost of a launch
    Compute,
    /// A critical server beside training, and small pods together, on a simulated card
    Serving,
    /// The time to evict for an urgent pod and to bind it, and what choosing and waiting cost
    Preemption,
    /// What a simulated day of an autoscaled pool costs, with and without consolidation
    NodeHours,
    /// What a loan adds to an allocation and to another pod's start, and the time of a resize
    Loans,
    /// What being suspendable adds to a CUDA call, and to the driver's time for waking
    Suspension,
    /// How many notebooks the same cards hold in a simulated day, with and without borrowing and suspending
    Notebooks,
}

#[derive(clap::Args)]
pub struct Options {
    /// The rows to measure [default: all]
    #[arg(value_name = "ROW")]
    rows: Vec<Row>,
    /// Multiply the numbers of nodes and pods, for a quick trial; targets are judged only at 1
    #[arg(long, value_name = "FACTOR", default_value_t = 1.0, value_parser = scale)]
    scale: f64,
    /// The folder of the openb trace's CSV files
    #[arg(long, value_name = "FOLDER")]
    trace: Option<PathBuf>,
    /// Draw allocation against demand for each policy, as SVG
    #[arg(long, value_name = "FILE", requires = "trace")]
    plot: Option<PathBuf>,
    /// The Kubernetes version, such as 1.29
    #[arg(long, value_name = "VERSION", default_value = DEFAULT_KUBERNETES)]
    kubernetes: String,
}

fn scale(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|scale| *scale > 0.0 && *scale <= 1.0)
        .ok_or("write a number above 0 and at most 1")
}

impl Options {
    pub fn need_optimisations(&self) -> bool {
        // These count, or are bounds that an unoptimised build must keep too.
        self.rows.is_empty()
            || self.rows.iter().any(|row| ![Row::Reaction, Row::Loans, Row::Notebooks].contains(row))
    }

    fn wants(&self, row: Row) -> bool {
        self.rows.is_empty() || self.rows.contains(&row)
    }

    fn scaled(&self, count: usize) -> usize {
        ((count as f64 * self.scale).round() as usize).max(2)
    }
}

/// A group that fails is reported as such, and the others still run.
pub async fn run(options: &Options) -> Report {
    let mut report = Report::new(options);
    let any = |rows: &[Row]| rows.iter().any(|row| options.wants(*row));
    if options.rows.is_empty() && options.trace.is_none() {
        eprintln!("Leaving out the packing row: it needs --trace (see docs/evidence.md)");
    } else if any(&[Row::Packing]) {
        report.add("packing", packing::run(options));
    }
    if any(&[Row::Throughput]) {
        report.add("throughput", bursts::large(options).await);
    }
    if any(&[Row::SmallCluster, Row::Churn]) {
        report.add("small cluster", bursts::small(options).await);
    }
    if any(&[Row::Latency, Row::Bystander, Row::Decision]) {
        report.add("creates", creates::run(options).await);
    }
    if any(&[Row::Waiting]) {
        report.add("waiting", waiting::run(options).await);
    }
    if any(&[Row::Startup, Row::AgentMemory, Row::Idle]) {
        report.add("kubelet", kubelet::run(options).await);
    }
    if any(&[Row::WebhookMemory, Row::ReplicaStart, Row::Commands]) {
        report.add("large cluster", large_cluster::run(options).await);
    }
    if any(&[Row::Growth]) {
        report.add("growth", growth::run(options));
    }
    if any(&[Row::CrowdedNode]) {
        report.add("crowded node", kubelet::crowded(options).await);
    }
    if any(&[Row::Reaction]) {
        report.add("reaction", reaction::run(options).await);
    }
    if any(&[Row::Cap]) {
        report.add("cap", cap::run().await);
    }
    if any(&[Row::Compute]) {
        report.add("compute", compute::run().await);
    }
    if any(&[Row::Serving]) {
        report.add("serving", serving::run().await);
    }
    if any(&[Row::Preemption]) {
        report.add("preemption", preemption::run(options).await);
    }
    if any(&[Row::NodeHours]) {
        report.add("node-hours", node_hours::run(options));
    }
    if any(&[Row::Loans]) {
        report.add("loans", loans::run(options).await);
    }
    if any(&[Row::Suspension]) {
        report.add("suspension", suspension::run(options).await);
    }
    if any(&[Row::Notebooks]) {
        report.add("notebooks", notebooks::run());
    }
    report
}
