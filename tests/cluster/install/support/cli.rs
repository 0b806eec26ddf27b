//! Running `kubectl vramshare`.

use anyhow::{Context, Result, ensure};
use vramshare_dev::Cluster;

pub struct Outcome {
    pub success: bool,
    /// Standard output, then standard error.
    pub text: String,
}

/// `line` is the plugin's arguments, which hold no spaces.
pub async fn vramshare(cluster: &Cluster, line: &str) -> Result<Outcome> {
    let mut kubectl = cluster.command("kubectl");
    let output = kubectl.arg("vramshare").args(line.split_whitespace()).kill_on_drop(true).output().await?;
    let text = String::from_utf8([output.stdout, output.stderr].concat())?;
    Ok(Outcome { success: output.status.success(), text })
}

impl Outcome {
    /// Checks that doctor gave a finding of this level that holds `cause`, and under it a fix that holds `fix`.
    pub fn has_finding(&self, level: &str, cause: &str, fix: &str) -> Result<()> {
        let mut lines =
            self.text.lines().skip_while(|line| !(line.starts_with(level) && line.contains(cause)));
        let advice =
            lines.nth(1).with_context(|| format!("no `{level}` says `{cause}` in:\n{}", self.text))?;
        ensure!(advice.contains("fix: ") && advice.contains(fix), "no fix says `{fix}` in:\n{}", self.text);
        ensure!(level != "FAIL" || !self.success, "doctor passed in spite of:\n{}", self.text);
        Ok(())
    }
}

/// Waits until doctor fails with this cause and this fix.
pub async fn diagnosis(cluster: &Cluster, cause: &str, fix: &str) -> Result<Outcome> {
    finding(cluster, "FAIL", cause, fix).await
}

pub async fn finding(cluster: &Cluster, level: &str, cause: &str, fix: &str) -> Result<Outcome> {
    let check = async || {
        let outcome = vramshare(cluster, "doctor").await?;
        outcome.has_finding(level, cause, fix).map(|()| outcome)
    };
    cluster.wait_for(&format!("doctor to say `{cause}`"), check).await
}

/// Waits until doctor passes.
pub async fn recovery(cluster: &Cluster) -> Result<Outcome> {
    let check = async || {
        let outcome = vramshare(cluster, "doctor").await?;
        ensure!(outcome.success, "it says:\n{}", outcome.text);
        Ok(outcome)
    };
    cluster.wait_for("doctor to pass", check).await
}
