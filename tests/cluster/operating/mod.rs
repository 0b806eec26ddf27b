//! Usage, enforcement, health, monitoring, and the commands that show them.

mod commands;
mod enforcement;
mod health;
mod monitoring;
mod usage;
mod workloads;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Pod;
use serde_json::Value;
use vramshare_dev::{Cluster, ClusterSpec, Namespace, NodeSpec, TestPod};
use vramshare_shared::{
    api::{Card, GpuNode, GpuNodeSpec},
    usage::NodeUsage,
};

/// One node, `a`, with three cards of 16 GiB and short grace and recovery periods.
struct Site {
    cluster: Cluster,
    namespace: Namespace,
    /// In the order in which the cards started.
    uuids: [String; 3],
}

fn spec(node: impl FnOnce(NodeSpec) -> NodeSpec) -> ClusterSpec {
    ClusterSpec::new([node(NodeSpec::new("a").cards(3, "Tesla T4", 16384))])
        .set("enforcement.gracePeriod=3s,agent.recoveryPeriod=10s,webhook.replicas=1,log.format=json")
        .set("billing.prices.T4=0.5,billing.podLabels={user}")
}

impl Site {
    async fn shared() -> Result<Self> {
        Self::on(spec(|node| node).shared().await?).await
    }

    async fn on(cluster: Cluster) -> Result<Self> {
        let uuids = [0, 1, 2].map(|index| cluster.node("a").uuid(index).to_owned());
        Ok(Self { namespace: cluster.namespace().await?, cluster, uuids })
    }

    /// A pod that accepts only this card.
    fn pod(&self, name: &str, size: &str, card: usize) -> TestPod {
        TestPod::new(name).gpu_mem(size).annotation("vramshare.io/uuids", &self.uuids[card])
    }

    async fn run(&self, name: &str, size: &str, card: usize) -> Result<Pod> {
        self.namespace.run(&self.pod(name, size, card)).await
    }

    fn use_memory(&self, pod: &Pod, card: usize, mib: u64) -> Result<()> {
        self.cluster.use_memory(pod, &self.uuids[card], mib)
    }

    fn edit(&self, edit: impl FnOnce(&mut nvml_sim::Driver)) -> Result<()> {
        self.cluster.node("a").edit_driver(edit)
    }

    async fn ledger(&self) -> Result<GpuNodeSpec> {
        Ok(self.cluster.api::<GpuNode>().get("a").await?.spec)
    }

    async fn wait_for_ledger(&self, what: &str, holds: impl Fn(&GpuNodeSpec) -> bool) -> Result<GpuNodeSpec> {
        let check = async || {
            let ledger = self.ledger().await?;
            ensure!(holds(&ledger), "it is {ledger:?}");
            Ok(ledger)
        };
        self.cluster.wait_for(&format!("the ledger to show {what}"), check).await
    }

    async fn wait_for_card(
        &self,
        card: usize,
        what: &str,
        holds: impl Fn(&Card) -> bool,
    ) -> Result<GpuNodeSpec> {
        self.wait_for_ledger(what, |ledger| ledger.card(&self.uuids[card]).is_some_and(&holds)).await
    }

    async fn ask_agent(&self, path: &str) -> Result<String> {
        self.cluster.http_get(&self.cluster.agent_pod("a").await?, path).await
    }

    async fn wait_for_usage(&self, what: &str, holds: impl Fn(&NodeUsage) -> bool) -> Result<NodeUsage> {
        let check = async || {
            let usage = serde_json::from_str(&self.ask_agent("/usage").await?)?;
            ensure!(holds(&usage), "it reports {usage:?}");
            Ok(usage)
        };
        self.cluster.wait_for(&format!("the agent to report {what}"), check).await
    }

    async fn wait_for_used(&self, card: usize, mib: u64) -> Result<NodeUsage> {
        let holds =
            |usage: &NodeUsage| usage.cards.get(&self.uuids[card]).is_some_and(|it| it.used_mib.get() == mib);
        self.wait_for_usage(&format!("{mib} MiB used on card {card}"), holds).await
    }

    /// Waits until the pod's condition gives a reason for waiting that holds `text`.
    async fn wait_until_refused(&self, pod: &str, text: &str) -> Result<()> {
        let says = |pod: &Pod| {
            let condition = vramshare_dev::PodExt::condition(pod, "vramshare.io/Reserved");
            condition.and_then(|it| it.message.as_ref()).is_some_and(|message| message.contains(text))
        };
        self.namespace.wait_for_pod(pod, &format!("say `{text}`"), says).await.map(drop)
    }

    /// `kubectl vramshare` in the test's namespace. `line` is split at spaces.
    async fn cli(&self, line: &str) -> Result<String> {
        self.namespace.kubectl(&["vramshare"].into_iter().chain(line.split(' ')).collect::<Vec<_>>()).await
    }

    async fn cli_json(&self, line: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.cli(&format!("{line} -o json")).await?)?)
    }
}

/// The value of the first series of this name whose labels hold all of `parts`.
pub fn metric(text: &str, name: &str, parts: &[&str]) -> Result<f64> {
    let mut lines = text.lines().filter(|line| line.split(['{', ' ']).next() == Some(name));
    let line = lines.find(|line| parts.iter().all(|part| line.contains(part)));
    let line = line.with_context(|| format!("no {name} with {parts:?} in:\n{text}"))?;
    Ok(line.rsplit(' ').next().unwrap_or_default().parse()?)
}

/// Compares words, whatever the alignment and the line breaks.
#[track_caller]
pub fn assert_says(text: &str, wanted: &str) {
    assert!(
        text.split_whitespace().collect::<Vec<_>>().join(" ").contains(wanted),
        "no `{wanted}` in:\n{text}"
    );
}
