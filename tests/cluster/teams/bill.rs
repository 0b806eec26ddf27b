//! The bill's counters. `operating::monitoring` runs its query in Prometheus.

use anyhow::{Result, ensure};
use vramshare_dev::TestPod;

use super::site;
use crate::operating::metric;

#[tokio::test]
async fn a_gib_hour_costs_by_its_model_and_is_billed_to_the_pods_label() -> Result<()> {
    let (cluster, namespace) = site().await?;
    for (node, size, centre, model, per_gib_hour) in
        [("a", "8Gi", "research", "Tesla T4", 1.0 / 16.0), ("b", "20Gi", "sales", "NVIDIA A100", 8.0 / 40.0)]
    {
        let pod = namespace.run(&TestPod::new(centre).gpu_mem(size).label("cost-centre", centre)).await?;
        cluster.use_memory(&pod, cluster.node(node).uuid(0), 4096)?;
        let account =
            format!("namespace=\"{}\",model=\"{model}\",label_cost_centre=\"{centre}\"", namespace.name);
        let read = async || {
            let metrics = cluster.http_get(&cluster.agent_pod(node).await?, "/metrics").await?;
            let total = |name: &str| metric(&metrics, &format!("vramshare_{name}_total"), &[&account]);
            let (cost, booked, used) = (total("cost")?, total("booked_gib_hours")?, total("used_gib_hours")?);
            ensure!(used > 0.0, "nothing is used yet");
            Ok((cost, booked, used))
        };
        let (cost, booked, used) = cluster.wait_for("the pod to be billed", read).await?;
        assert!(
            (cost / booked - per_gib_hour).abs() < 1e-6 && used <= booked / 2.0,
            "{cost} {booked} {used}"
        );
    }
    Ok(())
}
