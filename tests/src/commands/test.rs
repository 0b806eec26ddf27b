//! `test`: every unit and cluster test.

use std::os::unix::process::CommandExt;

use anyhow::{Context, Result};
use vramshare_dev::DEFAULT_KUBERNETES;
use vramshare_dev::host::{cache, checkout, prerequisites};

#[derive(clap::Args)]
pub struct Test {
    /// Run only the tests whose names hold this
    filter: Option<String>,
    /// The Kubernetes version for tests that name none
    #[arg(long, value_name = "VERSION", env = "VRAMSHARE_DEV_KUBERNETES", default_value = DEFAULT_KUBERNETES)]
    kubernetes: String,
    /// Arguments for the test programs, such as --nocapture
    #[arg(last = true)]
    args: Vec<String>,
}

pub async fn run(test: Test) -> Result<()> {
    // Done here, these show their progress, and fail once and not in every test.
    prerequisites::check().await?;
    cache::cluster_programs(&test.kubernetes).await?;
    checkout::build(false).await?;

    let mut cargo = checkout::cargo();
    cargo.args(["test", "--workspace", "--no-fail-fast"]).args(test.filter).arg("--").args(test.args);
    cargo.env("VRAMSHARE_DEV_KUBERNETES", cache::full_version(&test.kubernetes)?);
    Err(cargo.as_std_mut().exec()).context("cannot start cargo")
}
