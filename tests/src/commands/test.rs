//! `test`: one tier of tests.

use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use tokio::io::{AsyncBufReadExt, BufReader};
use vramshare_dev::DEFAULT_KUBERNETES;
use vramshare_dev::host::build::Build;
use vramshare_dev::host::{cache, checkout, prerequisites};

const ONE_THREAD: &str = "--test-threads=1";
/// Two threads of one process would mostly wait for the same shared cluster, so each half of the tests has a process.
const FIRST_HALF: [&str; 12] = [
    "asking::",
    "booking::",
    "borrowing::",
    "jupyterhub::",
    "moving::",
    "odd_objects::",
    "pools::",
    "preempting::",
    "repairs::",
    "resizing::",
    "restarts::",
    "stuck_nodes::",
];
/// Its five nodes take both cores. Beside another test, so many pods are still starting that one fault fails more than it may.
const ALONE: &str = "chaos::a_minute_of_churn";

#[derive(clap::Args)]
pub struct Test {
    /// Run only the tests whose names hold this
    filter: Option<String>,
    /// Run the slow tier instead: upgrades, long churn and other long stories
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

    let kubernetes = cache::full_version(&test.kubernetes)?;
    let run = async |targets: &[&str], choice: &[&str]| {
        let mut cargo = checkout::cargo();
        cargo
            .args(["test", "--workspace", "--no-fail-fast"])
            .args(targets)
            .arg("--")
            .args(choice)
            .args(&test.args);
        cargo
            .envs(test.at.iter().map(|commit| ("VRAMSHARE_DEV_AT", commit)))
            .env("VRAMSHARE_DEV_KUBERNETES", kubernetes);
        // Whole lines, or one half's verdict would follow the name of the other's test.
        let mut child = cargo.stdout(Stdio::piped()).spawn().context("cannot start cargo")?;
        let mut lines = BufReader::new(child.stdout.take().context("cargo has no output")?).split(b'\n');
        while let Some(line) = lines.next_segment().await? {
            println!("{}", String::from_utf8_lossy(&line));
        }
        ensure!(child.wait().await?.success(), "some tests failed");
        Ok(())
    };
    let filter = Vec::from_iter(test.filter.as_deref());
    if test.slow || test.peers {
        // Each is a module of ignored tests. Those of the slow tier need the machine to themselves.
        let unwanted =
            [("slow::", test.slow), ("peers::", test.peers)].into_iter().filter(|(_, is_wanted)| !is_wanted);
        let skips: Vec<_> = unwanted.flat_map(|(tier, _)| ["--skip", tier]).collect();
        return run(&["--test", "cluster"], &[&filter[..], &["--ignored", ONE_THREAD], &skips].concat())
            .await;
    }
    if !filter.is_empty() || !test.args.is_empty() {
        return run(&[], &filter).await;
    }
    let skips = FIRST_HALF.map(|module| ["--skip", module]).concat();
    let halves = [&FIRST_HALF[..], &skips].map(|choice| [choice, &["--skip", ALONE, ONE_THREAD]].concat());
    let alone = run(&["--test", "cluster"], &[ALONE]).await;
    let (first, second) = tokio::join!(run(&[], &halves[0]), run(&[], &halves[1]));
    alone.and(first).and(second)
}
