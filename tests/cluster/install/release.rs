//! The workflows, as far as they can be checked away from GitHub.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;
use tokio::process::Command;
use vramshare_dev::host::{cache, checkout};
use vramshare_dev::{DEFAULT_KUBERNETES, run};

const VERSION: &str = env!("CARGO_PKG_VERSION");

#[tokio::test]
async fn actionlint_finds_nothing() -> Result<()> {
    let workflows = [".github/workflows/ci.yaml", ".github/workflows/release.yaml"];
    let mut actionlint = Command::new(cache::actionlint().await?);
    assert_eq!(run(actionlint.args(workflows).current_dir(checkout::root())).await?, "");
    Ok(())
}

/// Runs the release workflow's step with this id, in a copy of the repository.
async fn step(copy: &Path, id: &str, tag: &str) -> Result<String> {
    let workflow: Value = serde_saphyr::from_str(&fs::read_to_string(
        checkout::root().join(".github/workflows/release.yaml"),
    )?)?;
    let jobs = workflow["jobs"].as_object().into_iter().flat_map(|jobs| jobs.values());
    let mut steps = jobs.filter_map(|job| job["steps"].as_array()).flatten();
    let script =
        steps.find(|step| step["id"] == id).and_then(|step| step["run"].as_str()).context("no such step")?;
    let programs = cache::cluster_programs(DEFAULT_KUBERNETES).await?;
    let outputs = fs::read_to_string(copy.join("outputs")).unwrap_or_default();
    let mut bash = Command::new("bash");
    bash.args(["-eo", "pipefail", "-c", script]).current_dir(copy);
    bash.envs(
        outputs
            .lines()
            .filter_map(|line| line.split_once('='))
            .map(|(name, value)| (name.to_uppercase(), value)),
    );
    bash.env("PATH", format!("{}:{}:/usr/bin:/bin", programs.helm.display(), programs.kubernetes.display()));
    bash.envs([
        ("GITHUB_REF_NAME", tag),
        ("GITHUB_OUTPUT", "outputs"),
        ("GITHUB_REPOSITORY", "Team/vramshare"),
    ]);
    run(bash.env("GITHUB_SERVER_URL", "https://example.com")).await
}

#[tokio::test]
async fn one_tag_names_the_image_and_the_docs_in_the_chart_and_the_manifests() -> Result<()> {
    let (copy, tag) = (tempfile::tempdir()?, format!("v{VERSION}"));
    let copy = copy.path();
    run(Command::new("cp").args(["-r", "Cargo.toml", "deploy"]).arg(copy).current_dir(checkout::root()))
        .await?;
    assert!(
        step(copy, "names", "v99.0.0")
            .await
            .unwrap_err()
            .to_string()
            .contains("Cargo.toml lacks version = \"99.0.0\"")
    );
    step(copy, "names", &tag).await?;
    step(copy, "package", &tag).await?;

    let mut helm = Command::new(cache::helm().await?);
    helm.args(["template", "--kube-version=1.34.0", "--set=monitoring.rules.enabled=true"]);
    let chart = run(helm.arg(copy.join(format!("dist/vramshare-{VERSION}.tgz")))).await?;
    assert!(chart.contains(&format!(
        "runbook_url: https://example.com/Team/vramshare/blob/{tag}/docs/operating.md#vramsharenoleader"
    )));
    for rendered in [chart, fs::read_to_string(copy.join("dist/vramshare.yaml"))?] {
        assert!(
            rendered.contains(&format!("ghcr.io/team/vramshare:{VERSION}"))
                && !rendered.contains("localhost/")
        );
    }
    Ok(())
}
