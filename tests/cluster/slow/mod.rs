//! Upgrades and long churn: `cargo dev test --slow`.

mod upgrade;

use std::time::Duration;

use anyhow::Result;
use vramshare_dev::{ClusterSpec, chaos};

use crate::booking::reuse_names;

#[tokio::test]
#[ignore = "slow tier"]
async fn ten_names_reused_at_once_each_get_their_own_card() -> Result<()> {
    reuse_names(ClusterSpec::standard().start().await?, 10, Duration::from_secs(600)).await
}

#[tokio::test]
#[ignore = "slow tier"]
async fn five_minutes_of_churn_without_faults_fail_no_pod() -> Result<()> {
    let report = chaos::run_without_faults(chaos::cluster(), 1, Duration::from_secs(300)).await?;
    println!("{report}");
    assert!(report.is_clean() && report.failed.is_empty() && report.pods_run >= 100);
    Ok(())
}
