//! A short chaos run.

use std::time::Duration;

use anyhow::Result;
use vramshare_dev::chaos;

#[tokio::test]
async fn a_minute_of_churn_and_faults_breaks_no_promise() -> Result<()> {
    let spec = chaos::cluster();
    let report = chaos::run(spec, 1, Duration::from_secs(60), Duration::from_secs(3)).await?;
    assert!(report.is_clean(), "{report}");
    assert!(
        report.pods_run >= 20 && report.runs_on_slices > 0 && report.wakes > 0 && report.faults.len() >= 3,
        "too little happened:\n{report}"
    );
    Ok(())
}
