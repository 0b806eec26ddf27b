//! `test`: one tier of tests.

use std::os::unix::process::CommandExt;

use anyhow::{Context, Result};
use vramshare_dev::DEFAULT_KUBERNETES;
use vramshare_dev::host::build::Build;
use vramshare_dev::host::{cache, checkout, prerequisites};

#[derive(clap::Args)]
pub struct Test {
    /// Run only the tests whose names hold this
    filter: Option<String>,
    /// Run the slow tier instead: upgrades and long churn
    #[arg(long)]
    slow: bool,
    /// Run the peers tier instead: other projects' real programs, which may need Go
    #[arg(long)]
    peers: bool,
    /// Run the cluster tests against this commit's programs and chart, to see whether it has a fault
    #[arg(long, value_name = "COMMIT")]
    at: Option<String>,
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
    let programs = cache::cluster_programs(&test.kubernetes).await?;
    Build::of(test.at.as_deref(), false, &programs.runtime).await?;

    let mut cargo = checkout::cargo();
    cargo.args(["test", "--workspace", "--no-fail-fast"]);
    if test.slow || test.peers {
        // Each is a module of ignored tests. Those of the slow tier need the machine to themselves.
        cargo.args(["--test", "cluster"]).args(test.filter).args(["--", "--ignored", "--test-threads=1"]);
        for (tier, _) in
            [("slow::", test.slow), ("peers::", test.peers)].iter().filter(|(_, is_wanted)| !is_wanted)
        {
            cargo.args(["--skip", tier]);
        }
    } else {
        cargo.args(test.filter).arg("--");
    }
    cargo.args(test.args).envs(test.at.map(|commit| ("VRAMSHARE_DEV_AT", commit)));
    cargo.env("VRAMSHARE_DEV_KUBERNETES", cache::full_version(&test.kubernetes)?);
    Err(cargo.as_std_mut().exec()).context("cannot start cargo")
}
