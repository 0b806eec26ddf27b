//! A company's teams on one cluster: training jobs, models, the bill, and what tenants can ask.

mod bill;
mod models;
mod planning;
mod tenants;
mod training;

use anyhow::Result;
use vramshare_dev::{Cluster, ClusterSpec, Namespace, NodeSpec};

use crate::{daily::shell, operating::assert_says};

/// Node `a` has four T4s of 16 GiB, and node `b` an A100 of 40.
async fn site() -> Result<(Cluster, Namespace)> {
    let nodes =
        [NodeSpec::new("a").cards(4, "Tesla T4", 16384), NodeSpec::new("b").cards(1, "NVIDIA A100", 40960)];
    let billing = "billing.prices.T4=1,billing.prices.A100=8,billing.podLabels={cost-centre}";
    let cluster = ClusterSpec::new(nodes).set("webhook.replicas=1").set(billing).shared().await?;
    let namespace = cluster.namespace().await?;
    Ok((cluster, namespace))
}

/// Waits until the script succeeds and prints `text`, and returns all that it printed. See [`shell`].
async fn until_says(site: &(Cluster, Namespace), script: &str, input: &str, text: &str) -> Result<String> {
    let check = async || {
        let said = shell(&site.0, &site.1, script, input).await?;
        anyhow::ensure!(
            said.split_whitespace().collect::<Vec<_>>().join(" ").contains(text),
            "it says {said}"
        );
        Ok(said)
    };
    site.0.wait_for(&format!("`{script}` to say `{text}`"), check).await
}
