//! One agent for each node.
//!
//! If the kubelet is killed while it starts the agent, that container can run on unknown to it. Each later one would find
//! its port taken, while nobody reads the stray one's logs or can upgrade it. So an agent that starts ends the one before.

use std::{fs::File, os::fd::IntoRawFd, path::Path, time::Duration};

use anyhow::{Context, bail, ensure};
use nix::{
    errno::Errno,
    fcntl::{FcntlArg, fcntl},
    libc,
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::processes;

const FILE: &str = "agent.lock";
/// Each signal, and how long to wait after it. The first lets the other agent drain.
const STEPS: [(Signal, Duration); 2] =
    [(Signal::SIGTERM, Duration::from_secs(15)), (Signal::SIGKILL, Duration::from_secs(2))];
const POLL: Duration = Duration::from_millis(100);

/// Ends the agent that has the lock, if one does, and keeps the lock until this process ends.
pub async fn take(state_dir: &Path) -> anyhow::Result<()> {
    let path = state_dir.join(FILE);
    let file = File::options()
        .create(true)
        .append(true)
        .open(&path)
        .with_context(|| format!("cannot open {}", path.display()))?;
    while let Some(other) = lock_or_holder(&file)? {
        end(other).await?;
    }
    let _never_closed = file.into_raw_fd();
    Ok(())
}

/// Waits for the process to be gone, since its lock comes free before its port does.
async fn end(other: Pid) -> anyhow::Result<()> {
    for (signal, patience) in STEPS {
        warn!(pid = other.as_raw(), %signal, "ending another agent on this node");
        match kill(other, signal) {
            Ok(()) | Err(Errno::ESRCH) => {}
            Err(error) => bail!("cannot end the agent with PID {other} ({error}); kill it on the node"),
        }
        let is_gone = async {
            while processes::exists(other.as_raw().unsigned_abs()) {
                sleep(POLL).await;
            }
        };
        if timeout(patience, is_gone).await.is_ok() {
            return Ok(());
        }
    }
    bail!("the agent with PID {other} does not end")
}

/// `None` once this process has the lock. Unlike `flock`, a record lock tells who holds it.
fn lock_or_holder(file: &File) -> anyhow::Result<Option<Pid>> {
    loop {
        let mut lock =
            libc::flock { l_type: libc::F_WRLCK as _, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
        match fcntl(file, FcntlArg::F_SETLK(&lock)) {
            Ok(_) => return Ok(None),
            Err(Errno::EAGAIN | Errno::EACCES) => fcntl(file, FcntlArg::F_GETLK(&mut lock))?,
            Err(error) => bail!("cannot lock {FILE}: {error}"),
        };
        if i32::from(lock.l_type) != libc::F_UNLCK {
            ensure!(lock.l_pid > 0, "a process outside this PID namespace has locked {FILE}");
            return Ok(Some(Pid::from_raw(lock.l_pid)));
        }
    }
}
