//! Upgrades, long churn and other long stories: `cargo dev test --slow`.

mod doctor;
mod hardware;
mod lifecycle;
mod manual;
mod oldest_kubernetes;
mod paused_kubelet;
mod reused_names;
mod second_apply;
mod takeover;
mod upgrade;

use std::time::Duration;

use anyhow::Result;
use vramshare_dev::chaos;

#[tokio::test]
#[ignore = "slow tier"]
async fn five_minutes_of_churn_without_faults_fail_no_pod() -> Result<()> {
    let spec = chaos::cluster();
    let report = chaos::run_without_faults(spec, 1, Duration::from_secs(300)).await?;
    println!("{report}");
    assert!(report.is_clean() && report.failed.is_empty() && report.pods_run >= 100);
    Ok(())
}
