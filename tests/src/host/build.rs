//! One version of vramshare, ready to install: this checkout, or an earlier commit.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tokio::process::Command;
use vramshare_cap::file::LIBRARY;

use super::image::{self, PRODUCT_TAG};
use super::process::{run, step};
use super::{cache, checkout};

/// The last commit of each release, oldest first. Every one of them must upgrade to this checkout.
pub const RELEASES: [&str; 2] = ["e1b1850", "789b355"];

/// It names an archive of the image `localhost/vramshare:dev`, to run in place of the one that is made here.
const IMAGE_VARIABLE: &str = "VRAMSHARE_DEV_IMAGE";
const PROGRAMS: [&str; 3] = ["vramshare-webhook", "vramshare-agent", "kubectl-vramshare"];
pub(crate) const PROBE: &str = "vramshare-probe";

#[derive(Clone, Debug)]
pub struct Build {
    /// The folder of its programs.
    pub programs: PathBuf,
    pub chart: PathBuf,
    /// The archive of its image, and the image's tag.
    pub image: PathBuf,
    pub tag: String,
}

impl Build {
    /// `runtime` is the folder that holds busybox.
    pub async fn of(commit: Option<&str>, release: bool, runtime: &Path) -> Result<Self> {
        let built = checkout::build(release).await?;
        let (programs, source, tag) = match commit {
            None => (built.clone(), checkout::root().to_owned(), PRODUCT_TAG.to_owned()),
            Some(commit) => {
                let hash = resolve(commit).await?;
                let source = checkout::state()?.join("commits").join(&hash);
                (build_commit(&hash, &source, release).await?, source, hash[..12].to_owned())
            }
        };
        let library = if commit.is_some() { programs.join(LIBRARY) } else { checkout::preload()? };
        let cap =
            [library, programs.join(PROBE)].into_iter().filter(|file| file.exists()).collect::<Vec<_>>();
        let image = match std::env::var_os(IMAGE_VARIABLE).filter(|_| commit.is_none()) {
            Some(archive) => {
                // Nodes see no other folder of the host.
                let copy = checkout::state()?.join("given-image.tar");
                let draft = copy.with_extension(format!("{:x}", rand::random::<u64>()));
                let unreadable = || {
                    format!(
                        "cannot read {}; set {IMAGE_VARIABLE} to an image archive's full path",
                        archive.display()
                    )
                };
                fs::copy(&archive, &draft).with_context(unreadable)?;
                fs::rename(draft, &copy).map(|()| copy)?
            }
            None => image::product(&programs, &cap, &tag, &built.join("libnvml_sim.so"), runtime).await?,
        };
        Ok(Self { programs, chart: source.join("deploy/chart"), image, tag })
    }
}

fn git() -> Command {
    let mut git = Command::new("git");
    git.current_dir(checkout::root());
    git
}

async fn resolve(commit: &str) -> Result<String> {
    let hash = run(git().args([
        "rev-parse",
        "--verify",
        "--quiet",
        "--end-of-options",
        &format!("{commit}^{{commit}}"),
    ]))
    .await;
    let unknown = || {
        format!("this repository has no commit {commit:?}; in a shallow clone, run `git fetch --unshallow`")
    };
    Ok(hash.ok().with_context(unknown)?.trim().to_owned())
}

/// Returns the folder of its programs. All commits share one target folder, so their dependencies are built once.
async fn build_commit(hash: &str, source: &Path, release: bool) -> Result<PathBuf> {
    let profile = if release { "release" } else { "debug" };
    let (programs, target) = (source.join(profile), source.with_file_name("target"));
    fs::create_dir_all(source)?;
    let _lock = cache::lock(target.with_extension("lock")).await?;
    if programs.exists() {
        return Ok(programs);
    }
    step(format!("Building commit {}", &hash[..12]), async {
        let archive = source.with_extension("tar");
        run(git().args(["archive", hash, "--output"]).arg(&archive)).await?;
        // With the commit's own times, cargo would take another commit's build for current.
        run(Command::new("tar").args(["--extract", "--touch", "--file"]).arg(&archive).current_dir(source))
            .await?;
        fs::remove_file(archive)?;

        let mut cargo = checkout::cargo();
        cargo.args(["build", "--locked", "--workspace"]).args(release.then_some("--release"));
        let status = cargo.current_dir(source).env("CARGO_TARGET_DIR", &target).status().await?;
        ensure!(status.success(), "commit {hash} does not build; see cargo's errors above");
        let draft = programs.with_extension("draft");
        fs::create_dir_all(&draft)?;
        for name in PROGRAMS {
            let copied = fs::copy(target.join(profile).join(name), draft.join(name));
            copied.with_context(|| format!("commit {hash} builds no {name}; name a later one"))?;
        }
        if source.join("cap").exists() {
            run(checkout::cargo().arg("preload").current_dir(source).env("CARGO_TARGET_DIR", &target))
                .await?;
            fs::copy(target.join("preload").join(LIBRARY), draft.join(LIBRARY))?;
            fs::copy(target.join(profile).join(PROBE), draft.join(PROBE))?;
        }
        Ok(fs::rename(draft, &programs)?)
    })
    .await?;
    Ok(programs)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn text_that_is_no_commit_is_refused_by_name() {
        for text in ["no-such-commit", "--help", ""] {
            assert!(resolve(text).await.unwrap_err().to_string().contains(&format!("no commit {text:?}")));
        }
    }
}
