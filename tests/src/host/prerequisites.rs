//! Finding out early, with a clear message, that this machine cannot run a cluster.

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use tokio::process::Command;

use super::process::run;

/// Where system programs are. Machines see these folders too.
pub const SYSTEM_PATH: &str = "/usr/sbin:/usr/bin:/sbin:/bin";

/// Programs, and the Debian package of each.
const PROGRAMS: [(&str, &str); 8] = [
    ("unshare", "util-linux"),
    ("nsenter", "util-linux"),
    ("setsid", "util-linux"),
    ("pivot_root", "util-linux"),
    ("mount", "mount"),
    ("ip", "iproute2"),
    ("strip", "binutils"),
    ("ldd", "libc-bin"),
];

/// Looks for `program` on `PATH` and among the system's programs.
pub fn find(program: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = env::split_paths(&path).chain(env::split_paths(SYSTEM_PATH));
    folders.map(|folder| folder.join(program)).find(|file| file.is_file())
}

pub async fn check() -> Result<()> {
    for (program, package) in PROGRAMS {
        ensure!(
            find(program).is_some(),
            "the local cluster needs `{program}`; install it with `apt-get install {package}`"
        );
    }
    ensure!(
        nix::unistd::geteuid().is_root(),
        "the local cluster runs real kubelets, which need root; \
         run this again with `sudo -E env \"PATH=$PATH\" cargo dev ...`"
    );
    run(Command::new("unshare").args(["--net", "--mount", "--pid", "--fork", "--mount-proc", "true"]))
        .await
        .context("cannot create Linux namespaces; if this is a container, start it with --privileged")?;
    Ok(())
}
