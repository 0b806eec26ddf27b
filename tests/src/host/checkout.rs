//! This checkout, and the programs built from it.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tokio::process::Command;
use tokio::sync::OnceCell;

/// The root of the repository.
pub fn root() -> &'static Path {
    let tests = Path::new(env!("CARGO_MANIFEST_DIR"));
    tests.parent().unwrap_or(tests)
}

/// Cargo's target folder, wherever it is configured to be.
pub fn target() -> Result<PathBuf> {
    let program = env::current_exe()?;
    let profile = program.ancestors().find(|folder| folder.join("deps").is_dir());
    let target = profile.and_then(Path::parent).context("this program is not in cargo's target folder")?;
    Ok(target.to_owned())
}

/// Where `cargo dev` keeps this checkout's images and its note of a running cluster.
pub fn state() -> Result<PathBuf> {
    let folder = target()?.join("dev");
    std::fs::create_dir_all(&folder).with_context(|| format!("cannot create {}", folder.display()))?;
    Ok(folder)
}

/// Cargo, as if started from a shell in the repository's root.
pub fn cargo() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    // Cargo gave these to us. Build scripts watch them, so passing them on would rebuild dependencies.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") || text == "OUT_DIR" {
            cargo.env_remove(&name);
        }
    }
    cargo.current_dir(root());
    cargo
}

/// Builds the workspace, once in this process, and returns the folder that holds its programs.
pub async fn build(release: bool) -> Result<PathBuf> {
    static BUILT: [OnceCell<PathBuf>; 2] = [const { OnceCell::const_new() }; 2];
    let built = BUILT[usize::from(release)].get_or_try_init(|| async {
        let mut build = cargo();
        build.args(["build", "--workspace"]).args(release.then_some("--release"));
        let status = build.status().await.context("cannot start cargo")?;
        ensure!(status.success(), "the workspace does not build; see cargo's errors above");
        let status = cargo().args(["--quiet", "preload"]).status().await.context("cannot start cargo")?;
        ensure!(status.success(), "the memory cap's library does not build; see cargo's errors above");
        Ok(target()?.join(if release { "release" } else { "debug" }))
    });
    built.await.cloned()
}

/// The memory cap's library, once [`build`] has run. It has a profile of its own.
pub fn preload() -> Result<PathBuf> {
    Ok(target()?.join("preload").join(vramshare_cap::file::LIBRARY))
}
