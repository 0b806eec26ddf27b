//! Notebooks that must take turns on one card. They have a node of their own, which faults strike like any other.

use anyhow::Result;
use serde_json::json;

use super::{Run, findings_that_last, journal, quiet_node};
use crate::{NodeSpec, PodExt};

pub const NODE: &str = "sleepers";
const KEPT: [&str; 2] = ["sleeper-1", "sleeper-2"];
const KILLED: &str = "sleeper-killed";
/// A cell that takes longer has waited for a restore.
const WAKE_MS: f64 = 400.0;

/// Its card holds one of them.
pub fn node() -> NodeSpec {
    quiet_node(NODE, &[("Tesla T4", 4608)]).kubelet_flag("--register-with-taints=sleepers=only:NoSchedule")
}

impl Run {
    pub(super) async fn start_sleepers(&self) -> Result<()> {
        let home = &self.sleepers_namespace;
        home.suspend_after("1s").await?;
        let place = json!({"nodeSelector": {"kubernetes.io/hostname": NODE}, "tolerations": [{"key": "sleepers", "operator": "Exists"}]});
        let pod = |name| journal::sleeper(name, name == KILLED).spec(place.clone());
        home.create_all(KEPT.into_iter().chain([KILLED]).map(pod)).await?;
        home.wait_for_running(3).await.map(drop)
    }

    /// How often they have woken, and what is wrong. Each that is never killed must run one more cell.
    pub(super) async fn judge_sleepers(&self) -> Result<(usize, Vec<String>)> {
        let said = |name| journal::cells(&self.cluster.node(NODE), name);
        let cells = |name| said(name).matches("found its data").count();
        let before = KEPT.map(cells);
        let mut findings = findings_that_last(async || {
            let stuck = KEPT.into_iter().zip(before).filter(|(name, before)| cells(name) == *before);
            Ok(stuck.map(|(name, _)| format!("{name} does not wake")).collect())
        })
        .await?;

        let (pods, mut wakes) = (self.sleepers_namespace.pods().await?, 0);
        findings.extend(
            (pods.iter().filter(|pod| pod.is_running()).count() < 3).then(|| "a sleeper has gone".into()),
        );
        for name in KEPT.into_iter().chain([KILLED]) {
            for line in said(name).lines() {
                match line.split(' ').collect::<Vec<_>>()[..] {
                    ["cell", .., time, "ms"] => wakes += usize::from(time.parse::<f64>()? > WAKE_MS),
                    ["it", "holds", ..] | ["out", "of", "memory"] | ["ended", "with", "2"] => {}
                    ["ended", "with", "137"] | ["Killed"] if name == KILLED => {}
                    _ => findings.push(format!("{name} said: {line}")),
                }
            }
        }
        self.sleepers_namespace.delete_pods().await?;
        Ok((wakes, findings))
    }
}
