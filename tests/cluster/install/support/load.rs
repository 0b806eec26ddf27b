//! A steady stream of creates, none of which may fail.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kube::ResourceExt;
use serde_json::json;
use tokio::time::{MissedTickBehavior, interval};
use vramshare_dev::{Cluster, TestPod};

/// The stream's rate, not a wait for anything.
const PACE: Duration = Duration::from_millis(200);

/// Does `work` while sharing pods are created, and runs `also` after each create. Fails if either ever does.
pub async fn under_load<T>(
    cluster: &Cluster,
    also: impl AsyncFn() -> Result<()>,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let namespace = cluster.namespace().await?;
    // Admitted and booked like any other, but never bound: containers would take the CPU from the test.
    let pod = TestPod::new("load").generate_name().gpu_mem("1Mi").spec(json!({"schedulerName": "absent"}));
    let mut created = 0;
    let stream = async {
        let mut pace = interval(PACE);
        pace.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            pace.tick().await;
            let admitted =
                namespace.create(&pod).await.with_context(|| format!("create {created} failed"))?;
            ensure!(admitted.labels().contains_key("vramshare.io/reservation"), "a pod was left unchanged");
            namespace.delete(&admitted.name_any()).await?;
            also().await?;
            created += 1;
        }
    };
    let result = tokio::select! {
        failure = stream => failure,
        result = work => result,
    }?;
    eprintln!("{created} creates, none failed");
    ensure!(created >= 3, "only {created} creates overlapped the work");
    Ok(result)
}
