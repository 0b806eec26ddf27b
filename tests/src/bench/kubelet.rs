//! The rows that need a real kubelet and the agent: start-up time, the agent's memory, and idle writes.

use std::fs;
use std::time::Duration;

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::Node;
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};
use vramshare_shared::names::CONDITION;

use super::fleet::{self, CARD_GIB, CARDS, REAL_NODE};
use super::load::{self, Kind, PLAIN_RESOURCE, RUNNING};
use super::side::{Side, compare};
use super::{Figure, Options, Row, process};
use crate::host::checkout;
use crate::host::process::step;
use crate::local::control_plane::API_SERVER;
use crate::{Cluster, ClusterSpec, PodExt, TestPod};

/// After one that fills caches.
const ROUNDS: usize = 7;
const AUDIT_LOG: &str = "/var/log/audit.log";
/// Longer than the slowest of the product's timers, which is a minute.
pub const IDLE_SECONDS: usize = 65;

/// A cluster of one real node with cards, which logs vramshare's writes.
pub fn audited(options: &Options) -> ClusterSpec {
    let policy = checkout::root().join("tests/src/bench/audit.yaml");
    fleet::spec(options, true)
        .flag(API_SERVER, &format!("--audit-policy-file={}", policy.display()))
        .flag(API_SERVER, &format!("--audit-log-path={AUDIT_LOG}"))
}

pub async fn run(options: &Options) -> Result<Vec<Figure>> {
    let spec = audited(options);
    let mut ours = Side::new(spec.clone().start().await?, Kind::Sharing);
    let mut figures = Vec::new();
    if options.wants(Row::Startup) {
        let mut baseline = Side::new(spec.without_install().start().await?, Kind::Plain);
        let memory = json!({PLAIN_RESOURCE: format!("{}Gi", CARDS as u64 * CARD_GIB)});
        let offer = Patch::Merge(json!({"status": {"capacity": memory, "allocatable": memory}}));
        baseline.cluster.api::<Node>().patch_status(REAL_NODE, &PatchParams::default(), &offer).await?;
        let count = options.scaled(40);
        start_ups([&mut baseline, &mut ours], count).await?;
        let what = format!("{count} pods from create to Running");
        figures.push(compare(Row::Startup, what, [&baseline, &ours], "s").at_most(1.15));
    }
    let cluster = ours.cluster;
    if !options.wants(Row::AgentMemory) && !options.wants(Row::Idle) {
        return Ok(figures);
    }

    let (namespace, pods) = (cluster.namespace().await?, pods(Kind::Sharing, options.scaled(100), 1));
    step(format!("Running {} pods", pods.len()), load::burst(&cluster, &namespace, &pods, RUNNING)).await?;
    if options.wants(Row::Idle) {
        // A waiting pod is where a reconciler is most likely to repeat itself.
        let waiter = load::pod(Kind::Sharing, "waiter", CARD_GIB).annotation("vramshare.io/cards", "8");
        namespace.create(&waiter).await?;
        namespace.wait_for_pod("waiter", "be told to wait", |pod| pod.condition(CONDITION).is_some()).await?;
        let seconds = options.scaled(IDLE_SECONDS);
        let what = format!("API writes in {seconds} idle seconds, the Lease aside");
        figures.push(idle(&cluster, Row::Idle, what, seconds).await?);
    }
    if options.wants(Row::AgentMemory) {
        let what = format!("Agent's peak memory, {CARDS} cards and {} pods", pods.len());
        let peak = process::peak_mib(&cluster, "agent").await?;
        figures.push(Figure::new(Row::AgentMemory, what, peak, "MiB").at_most(20.0));
    }
    Ok(figures)
}

/// The agent's CPU time for each pod that starts, and for each that runs, among 20 and among 200.
pub async fn crowded(options: &Options) -> Result<Vec<Figure>> {
    const AT_REST: Duration = Duration::from_secs(20);
    let mut spec = fleet::spec(options, true);
    spec.nodes[0].kubelet_flags.push("--max-pods=250".into());
    let (cluster, mut costs) = (spec.start().await?, Vec::new());
    let (namespace, used) = (cluster.namespace().await?, async || process::agent_cpu_ms(&cluster).await);
    for count in [20, 200].map(|count| options.scaled(count)) {
        let pod = |number| TestPod::new(format!("pod-{number}")).gpu_mem("512Mi");
        let (pods, began) = ((0..count).map(pod).collect::<Vec<_>>(), used().await?);
        step(format!("Running {count} pods"), load::burst(&cluster, &namespace, &pods, RUNNING)).await?;
        let running = used().await?;
        tokio::time::sleep(AT_REST).await;
        costs.push(
            [running - began, (used().await? - running) / AT_REST.as_secs_f64()].map(|ms| ms / count as f64),
        );
        if costs.len() == 1 {
            namespace.delete_pods().await?;
        }
    }
    let peak = process::peak_mib(&cluster, "agent").await?;
    let figures =
        ["to start a pod", "a second for a running pod"].into_iter().enumerate().map(|(at, what)| {
            let what = format!("Agent's CPU {what}, among 200 over 20");
            Figure::ratio(Row::CrowdedNode, what, [("many_ms", costs[1][at]), ("few_ms", costs[0][at])])
                .at_most(1.0)
        });
    Ok(figures
        .chain([Figure::new(Row::CrowdedNode, "Agent's peak memory with 200 pods", peak, "MiB")])
        .collect())
}

fn pods(kind: Kind, count: usize, gib: u64) -> Vec<TestPod> {
    (0..count).map(|number| load::pod(kind, &format!("pod-{number}"), gib)).collect()
}

async fn start_ups(mut sides: [&mut Side; 2], count: usize) -> Result<()> {
    for round in 0..=ROUNDS {
        for side in &mut sides {
            let (what, pods) = (format!("Starting {count} pods, {}", side.name), pods(side.kind, count, 2));
            step(what, side.burst(&pods, RUNNING)).await?.delete_pods().await?;
            if side.kind == Kind::Sharing {
                side.cluster.wait_for_empty_ledger().await?;
            }
            side.finish_turn().await?;
            if round == 0 {
                side.forget();
            }
        }
    }
    Ok(())
}

pub async fn idle(cluster: &Cluster, row: Row, what: String, seconds: usize) -> Result<Figure> {
    let log = || anyhow::Ok(writes(&fs::read_to_string(cluster.control_plane().path(AUDIT_LOG))?));
    // The last pods' annotations follow their start. Two renewals of the Lease in a row show that this is over.
    let is_quiet = async || {
        ensure!(log()?.ends_with(&["leases".into(), "leases".into()]), "it still writes");
        Ok(())
    };
    cluster.wait_for("vramshare to fall quiet", is_quiet).await?;
    let before = log()?.len();
    eprintln!("Doing nothing for {seconds} s ...");
    tokio::time::sleep(Duration::from_secs(seconds as u64)).await;
    let (leases, others): (Vec<_>, Vec<_>) = log()?.into_iter().skip(before).partition(|to| to == "leases");
    let figure = Figure::new(row, what, others.len() as f64, "").at_most(0.0);
    let count = |resource: &String| others.iter().filter(|other| *other == resource).count() as f64;
    Ok(figure.with([("leases", leases.len() as f64)]).with(others.iter().map(|to| (to, count(to)))))
}

/// The resource of each write in an audit log. The last line may be unfinished.
fn writes(log: &str) -> Vec<String> {
    let entries = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    entries.map(|entry| entry["objectRef"]["resource"].as_str().unwrap_or("other").to_owned()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_whole_line_of_an_audit_log_is_a_write() {
        let log = "{\"objectRef\":{\"resource\":\"leases\"}}\n{\"verb\":\"create\"}\n{\"objectRef\":{\"reso";
        assert_eq!(writes(log), ["leases", "other"]);
    }
}
