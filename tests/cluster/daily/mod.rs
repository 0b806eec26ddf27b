//! What teams do every day: applying files, debugging and rolling out.

mod applying;

use std::fs;

use anyhow::Result;
use vramshare_dev::{Cluster, Namespace, host::checkout, run};

/// The code blocks of one language on a page of the docs.
pub fn blocks(text: &str, language: &str) -> Vec<String> {
    let blocks =
        text.split("```").skip(1).step_by(2).filter_map(|it| it.strip_prefix(language)?.strip_prefix('\n'));
    blocks.map(String::from).collect()
}

pub fn page(name: &str) -> Result<String> {
    Ok(fs::read_to_string(checkout::root().join("docs").join(name))?)
}

/// Runs a script that stops at the first failure, with `$1` as `input`, `k` as kubectl and `v` as the plugin. Returns all that it printed.
pub async fn shell(cluster: &Cluster, namespace: &Namespace, script: &str, input: &str) -> Result<String> {
    let commands = r#"k() { kubectl -n "$n" "$@"; }; v() { kubectl vramshare -n "$n" "$@"; }"#;
    let script = format!("exec 2>&1; n={}; {commands}; {script}", namespace.name);
    run(cluster.command("sh").args(["-ec", &script, "sh", input])).await
}
