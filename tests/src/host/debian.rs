//! Unpacking Debian's packages without installing them, and without the host's package lists.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use tokio::process::Command;

use super::prerequisites::find;
use super::process::run;

/// Unpacks containerd, runc, the CNI plugins and busybox into the empty folder `into`.
pub async fn unpack_runtime(into: &Path) -> Result<()> {
    ensure!(
        find("apt-get").is_some() && find("dpkg").is_some(),
        "fetching containerd needs `apt-get` and `dpkg`; run this on Debian or in a Debian container"
    );
    unpack(into, "", &["runc", "containernetworking-plugins", "busybox-static"]).await?;
    unpack(into, &sources_of_containerd(into).await?, &["containerd"]).await
}

/// Unpacks promtool into the empty folder `into`. From Debian 13 on, it has a package of its own.
pub async fn unpack_promtool(into: &Path) -> Result<()> {
    unpack(into, "", &["prometheus"]).await?;
    if into.join("usr/bin/promtool").exists() { Ok(()) } else { unpack(into, "", &["promtool"]).await }
}

/// Debian 12's containerd is 1.6, which has no CDI. That of Debian 13 runs there, and is on the same mirror.
async fn sources_of_containerd(folder: &Path) -> Result<String> {
    if !fs::read_to_string("/etc/os-release")?.contains("VERSION_CODENAME=bookworm") {
        return Ok(String::new());
    }
    sources(folder, "trixie main").await
}

/// The settings for another release or component, from the mirror that the host has for Debian 12.
pub(super) async fn sources(folder: &Path, what: &str) -> Result<String> {
    let list = [
        "indextargets",
        "--no-release-info",
        "--format",
        "$(REPO_URI)",
        "Release: bookworm",
        "Component: main",
    ];
    let mirrors = run(Command::new("apt-get").args(list)).await?;
    let mirror = mirrors.lines().next().context("apt has no source for Debian's bookworm/main; add one")?;
    let file = folder.join("other.list");
    fs::write(
        &file,
        format!("deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] {mirror} {what}\n"),
    )?;
    Ok(format!("Dir::Etc::SourceList \"{}\";\nDir::Etc::SourceParts \"-\";\n", file.display()))
}

pub(super) async fn unpack(folder: &Path, settings: &str, packages: &[&str]) -> Result<()> {
    fs::create_dir_all(folder.join("lists/partial"))?;
    // The host's hooks are cleared because they would write outside the folder.
    let private = format!(
        "Dir::State::Lists \"{0}/lists\";\nDir::Cache \"{0}\";\nAPT::Sandbox::User \"root\";\n\
         #clear APT::Update::Pre-Invoke;\n#clear APT::Update::Post-Invoke;\n\
         #clear APT::Update::Post-Invoke-Success;\n",
        folder.display()
    );
    fs::write(folder.join("apt.conf"), private + settings)?;
    let apt = || {
        let mut apt = Command::new("apt-get");
        apt.current_dir(folder).arg("--config-file=apt.conf");
        apt
    };
    // A broken source that we do not need must not stop us, so a failed update only explains a failed download.
    let update = run(apt().arg("update")).await;
    if let Err(error) = run(apt().arg("download").args(packages)).await {
        return Err(update.err().unwrap_or(error));
    }
    for entry in fs::read_dir(folder)? {
        let file = entry?.path();
        if file.extension().is_some_and(|extension| extension == "deb") {
            run(Command::new("dpkg").arg("-x").arg(&file).arg(folder)).await?;
            fs::remove_file(file)?;
        }
    }
    Ok(())
}
