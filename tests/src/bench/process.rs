//! Memory and CPU time of the cluster's programs, from `/proc`.

use std::collections::BTreeMap;
use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::fleet::REAL_NODE;
use crate::Cluster;
use crate::local::control_plane::{API_SERVER, CONTROLLER_MANAGER, ETCD, SCHEDULER};
use crate::local::node::{CONTAINERD, KUBELET};

const PEAK: &str = "VmHWM:";

/// The most memory that any pod of a component has had resident, in MiB. It includes the program's own code.
pub async fn peak_mib(cluster: &Cluster, component: &str) -> Result<f64> {
    largest_mib(cluster, component, PEAK).await
}

/// What the largest holds now, without its code.
pub async fn data_mib(cluster: &Cluster, component: &str) -> Result<f64> {
    largest_mib(cluster, component, "RssAnon:").await
}

async fn largest_mib(cluster: &Cluster, component: &str, field: &str) -> Result<f64> {
    let sizes = read(cluster, component, "status").await?.into_iter().map(|status| mib(&status, field));
    Ok(sizes
        .collect::<Option<Vec<_>>>()
        .with_context(|| format!("/proc gives no {field}"))?
        .into_iter()
        .fold(f64::NAN, f64::max))
}

/// Returns once the cluster's programs have used under a tenth of a core for a moment.
pub async fn wait_until_idle(cluster: &Cluster) -> Result<()> {
    const SPAN: Duration = Duration::from_millis(400);
    let used = async || anyhow::Ok(cpu_seconds(cluster).await?.values().sum::<f64>());
    let is_idle = async || {
        let before = used().await?;
        tokio::time::sleep(SPAN).await;
        let cores = (used().await? - before) / SPAN.as_secs_f64();
        ensure!(cores <= 0.1, "it uses {cores:.2} cores");
        Ok(())
    };
    cluster.wait_for("the cluster to fall idle", is_idle).await
}

/// What the real node's agent has used so far.
pub async fn agent_cpu_ms(cluster: &Cluster) -> Result<f64> {
    Ok(1000.0 * cpu_seconds(cluster).await?.get("agent").context("no agent runs")?)
}

/// The API server's peak since the last call, in MiB.
pub fn take_api_peak_mib(cluster: &Cluster) -> Result<f64> {
    let plane = cluster.control_plane();
    let pid = plane.service_pid(API_SERVER).context("the API server is not running")?;
    let peak = mib(&fs::read_to_string(plane.path(format!("/proc/{pid}/status")))?, PEAK);
    fs::write(plane.path(format!("/proc/{pid}/clear_refs")), "5")?;
    peak.context("/proc gives no VmHWM")
}

/// The CPU time that each program spends on some pods, and the requests that are made for them.
#[derive(Default)]
pub struct Profile {
    seconds: BTreeMap<&'static str, f64>,
    requests: BTreeMap<String, f64>,
    pods: usize,
}

impl Profile {
    pub fn api_seconds(&self) -> f64 {
        self.seconds.get(API_SERVER).copied().unwrap_or(0.0)
    }

    pub async fn add<T>(
        &mut self,
        cluster: &Cluster,
        pods: usize,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let (asked, before) = (requests(cluster).await?, cpu_seconds(cluster).await?);
        let result = work.await?;
        for ((name, after), before) in cpu_seconds(cluster).await?.into_iter().zip(before.values()) {
            *self.seconds.entry(name).or_default() += after - before;
        }
        for (name, count) in requests(cluster).await? {
            let more = count - asked.get(&name).unwrap_or(&0.0);
            *self.requests.entry(name).or_default() += more;
        }
        self.pods += pods;
        Ok(result)
    }

    /// For a figure's numbers. Rare requests are left out.
    pub fn named(&self, side: &str) -> Vec<(String, f64)> {
        let cpu = self
            .seconds
            .iter()
            .map(|(name, seconds)| (format!("cpu_ms_a_pod.{side}.{name}"), 1000.0 * seconds));
        let requests =
            self.requests.iter().map(|(name, count)| (format!("requests_a_pod.{side}.{name}"), *count));
        let each = cpu.chain(requests).map(|(name, total)| (name, total / self.pods as f64));
        each.filter(|(_, each)| *each >= 0.02).collect()
    }
}

/// How many the API server has answered so far.
async fn requests(cluster: &Cluster) -> Result<BTreeMap<String, f64>> {
    Ok(count_requests(
        &cluster.client().request_text(http::Request::get("/metrics").body(Vec::new())?).await?,
    ))
}

fn count_requests(metrics: &str) -> BTreeMap<String, f64> {
    let mut counts = BTreeMap::new();
    for (labels, count) in
        metrics.lines().filter_map(|it| it.strip_prefix("apiserver_request_total{")?.split_once("} "))
    {
        let label = |name: &str| labels.split(',').find_map(|it| it.strip_prefix(name)?.split('"').nth(1));
        let [verb, resource, part, code] =
            ["verb=", "resource=", "subresource=", "code="].map(|it| label(it).unwrap_or(""));
        let path = format!("{resource}/{part}");
        *counts.entry(format!("{verb} {} {code}", path.trim_matches('/'))).or_default() +=
            count.parse().unwrap_or(0.0);
    }
    counts
}

/// What Kubernetes' programs and ours have used so far.
async fn cpu_seconds(cluster: &Cluster) -> Result<BTreeMap<&'static str, f64>> {
    let plane = [API_SERVER, CONTROLLER_MANAGER, ETCD, SCHEDULER].map(|name| (name, cluster.control_plane()));
    let node = cluster.node(REAL_NODE);
    let mut stats = Vec::new();
    for (name, machine) in plane.into_iter().chain([(KUBELET, node.machine), (CONTAINERD, node.machine)]) {
        let pid = machine.service_pid(name).with_context(|| format!("{name} is not running"))?;
        stats.push((name, fs::read_to_string(machine.path(format!("/proc/{pid}/stat")))?));
    }
    stats.push(("load_and_stand_ins", fs::read_to_string("/proc/self/stat")?));
    for name in ["webhook", "agent"] {
        stats.extend(read(cluster, name, "stat").await?.into_iter().map(|stat| (name, stat)));
    }
    let mut totals = BTreeMap::new();
    for (name, stat) in stats {
        *totals.entry(name).or_default() += seconds(&stat).context("/proc gives no CPU time")?;
    }
    Ok(totals)
}

async fn read(cluster: &Cluster, component: &str, file: &str) -> Result<Vec<String>> {
    let machine = cluster.node(REAL_NODE).machine;
    let read = |pod| {
        let pid = cluster.container_pid(&pod, component)?;
        Ok(fs::read_to_string(machine.path(format!("/proc/{pid}/{file}")))?)
    };
    cluster.product_pods(component).await?.into_iter().map(read).collect()
}

fn mib(status: &str, field: &str) -> Option<f64> {
    let line = status.lines().find_map(|line| line.strip_prefix(field))?;
    Some(line.split_whitespace().next()?.parse::<f64>().ok()? / 1024.0)
}

/// User and system time. Linux reports them in hundredths of a second, after a name that may hold anything.
fn seconds(stat: &str) -> Option<f64> {
    let times = stat.rsplit_once(')')?.1.split_whitespace().skip(11).take(2);
    times.map(|ticks| Some(ticks.parse::<f64>().ok()? / 100.0)).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_are_added_up_by_verb_resource_and_code() {
        let line = |scope| {
            format!(
                r#"apiserver_request_total{{code="409",resource="pods",scope="{scope}",subresource="status",verb="PUT"}} 2"#
            )
        };
        let metrics = [line("a"), line("b"), "apiserver_request_totals 7".into()].join("\n");
        assert_eq!(count_requests(&metrics), [("PUT pods/status 409".into(), 4.0)].into());
    }

    #[test]
    fn proc_files_give_mib_and_seconds() {
        assert_eq!(mib("VmPeak:\t 99999 kB\nVmHWM:\t    2560 kB\nVmRSS:\t 1024 kB\n", PEAK), Some(2.5));
        assert_eq!(seconds("7 (a) b) S 1 7 7 0 -1 4194560 900 0 0 0 150 25 3 4 20 0"), Some(1.75));
    }
}
