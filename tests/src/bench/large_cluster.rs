//! A replica's memory and start, and the plugin's commands, as a cluster of running pods grows.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::api::LogParams;
use kube::{Api, ResourceExt};

use super::filled::{Filled, PODS_A_NODE};
use super::{Figure, Options, Row, process};
use crate::host::process::step;
use crate::{Cluster, PodExt, SYSTEM_NAMESPACE, Signal};

/// Nodes, and the turns of each command. `simulate` takes at most 5,000, with those that it adds.
const SIZES: [(usize, usize); 3] = [(20, 5), (1000, 5), (4990, 1)];
/// The arguments of each, some text that it must print, and whether it is to be as quick as the baseline.
const BASELINE: (&str, &str, bool) = ("get pods -A", "waiter-1", false);
const COMMANDS: [(&str, &str, bool); 10] = [
    ("vramshare status", "waiter-1", true),
    ("vramshare top -A", "2 GiB", true),
    ("vramshare explain waiter-1", "card", true),
    ("vramshare doctor", "namespaces", true),
    ("vramshare simulate --add node/gpu-0001=1", "wait", false),
    ("vramshare rebalance --dry-run", "dry run", false),
    ("vramshare migration", "nothing to move", false),
    ("vramshare drain gpu-0001/0 --dry-run", "inference-server", false),
    ("vramshare cordon gpu-0001/0", "cordoned", false),
    ("vramshare uncordon gpu-0001/0", "gpu-0001", false),
];

pub async fn run(options: &Options) -> Result<Vec<Figure>> {
    let (mut filled, mut figures, mut peaks) =
        (Filled::start(options, SIZES.len()).await?, Vec::new(), Vec::new());
    let cluster = filled.cluster.clone();
    let empty = process::peak_mib(&cluster, "webhook").await?;
    for (size, turns) in SIZES {
        let nodes = options.scaled(size);
        filled.grow_to(nodes).await?;
        let watched = process::peak_mib(&cluster, "webhook").await?;
        // A new replica lists everything, which could take more memory than following the watches did.
        let seconds = step("Restarting the webhook", restart(&cluster, peaks.len())).await?;
        filled.wait_until_seen().await?;
        peaks.push([
            watched,
            process::peak_mib(&cluster, "webhook").await?,
            process::data_mib(&cluster, "webhook").await?,
        ]);
        figures.push(Figure::new(
            Row::ReplicaStart,
            format!("A replica's start, {nodes} nodes"),
            seconds,
            "s",
        ));
        if options.wants(Row::Commands) {
            figures
                .extend(step("Running the commands", commands(&filled, nodes, turns, size == 1000)).await?);
        }
    }

    let (nodes, [watched, listed, data]) = (options.scaled(1000), peaks[1]);
    let what = format!("Webhook's peak memory, {nodes} nodes and {} pods", nodes * PODS_A_NODE);
    let parts = [
        ("empty_mib", empty),
        ("after_watching_mib", watched),
        ("after_restart_mib", listed),
        ("without_code_mib", data),
    ];
    let growth = [("large_mib", peaks[2][0].max(peaks[2][1])), ("small_mib", watched.max(listed))];
    figures.extend([
        Figure::new(Row::WebhookMemory, what, growth[1].1, "MiB").at_most(40.0).with(parts),
        Figure::ratio(Row::WebhookMemory, "Webhook's peak memory, at five times both", growth).at_most(5.0),
    ]);
    figures.retain(|figure| options.wants(figure.row));
    Ok(figures)
}

async fn commands(filled: &Filled, nodes: usize, turns: usize, has_target: bool) -> Result<Vec<Figure>> {
    let time = async |(args, expected, _): (&str, &str, bool)| {
        // A dry run of `rebalance` plans thousands of moves here, so it is timed until the first.
        let until = if args.contains("rebalance") { "| { head -n 1; kill 0; }" } else { "" };
        let mut shell = filled.cluster.command("sh");
        shell
            .args(["-c", &format!("kubectl {args} --namespace {} {until}", filled.opted_in.name)])
            .process_group(0);
        // `doctor` finds fault with the missing scheduler, so the exit code says nothing.
        let (began, output) = (Instant::now(), shell.output().await?);
        let seconds = began.elapsed().as_secs_f64();
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        ensure!(text.contains(expected), "`kubectl {args}` printed: {text:.2000}");
        anyhow::Ok(seconds)
    };
    let (mut baseline, mut times) = (Vec::new(), COMMANDS.map(|_| Vec::new()));
    for _ in 0..turns {
        baseline.push(time(BASELINE).await?);
        for (command, times) in COMMANDS.into_iter().zip(&mut times) {
            times.push(time(command).await?);
        }
    }
    let figures = COMMANDS.into_iter().zip(times).map(|((args, _, is_bounded), times)| {
        let sides = [("seconds", &times[..]), ("get_pods_seconds", &baseline[..])];
        let figure = Figure::of_turns(Row::Commands, format!("{args}, {nodes} nodes"), sides);
        if has_target && is_bounded { figure.at_most(1.0) } else { figure }
    });
    Ok(figures.collect())
}

/// Kills both replicas, and returns the seconds that the slower one takes from its first line of log until it serves.
async fn restart(cluster: &Cluster, earlier_restarts: usize) -> Result<f64> {
    cluster.signal_webhooks(Signal::SIGKILL).await?;
    let pods = Api::<Pod>::namespaced(cluster.client(), SYSTEM_NAMESPACE);
    let is_back = async || {
        let mut longest = 0.0_f64;
        for replica in cluster.product_pods("webhook").await? {
            let mut containers = replica.status.iter().flat_map(|it| &it.container_statuses).flatten();
            let is_new = containers.any(|container| container.restart_count as usize > earlier_restarts);
            ensure!(is_new && replica.is_ready(), "{} is not back", replica.name_any());
            let log =
                pods.logs(&replica.name_any(), &LogParams { timestamps: true, ..Default::default() }).await?;
            let time_of =
                |text| log.lines().find(|it| it.contains(text))?.split(' ').next()?.parse::<Timestamp>().ok();
            let (first, serving) =
                time_of("").zip(time_of("serving admission")).context("it does not serve")?;
            longest = longest.max(serving.duration_since(first).as_secs_f64());
        }
        Ok(longest)
    };
    cluster.wait_within("the replicas to restart", 3 * crate::wait::PATIENCE, is_back).await
}
