//! A machine: Linux namespaces with their own processes, network and root file system.
//!
//! All of a machine's files are in memory and all of its processes descend from one, so ending that process
//! leaves nothing behind.

use std::ffi::OsStr;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::process::Command;

use crate::host::prerequisites::SYSTEM_PATH;
use crate::host::process::run;
use crate::host::{cache, checkout};
use crate::wait::until;

/// A way into a running machine. It does not keep the machine alive.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Machine {
    /// The first process, as the host sees it.
    pid: i32,
    /// When it started, which tells it from a later process with the same PID.
    started: u64,
}

/// Ends a machine when dropped, or when this process dies.
pub(crate) struct Owner {
    machine: Machine,
    child: Mutex<Option<Child>>,
}

impl Machine {
    /// Starts a machine. One with a `parent` also ends when the parent does.
    pub(crate) async fn start(
        name: &str,
        parent: Option<Machine>,
        host_folders: &[PathBuf],
    ) -> Result<(Self, Owner)> {
        let mount_point = cache::folder()?.join("mount-point");
        fs::create_dir_all(&mount_point)?;
        // A session of its own keeps the terminal's signals from a cluster that is meant to stay.
        let mut command = std::process::Command::new("setsid");
        if let Some(parent) = parent {
            command.args(["nsenter", "--pid", "--target", &parent.pid.to_string()]);
        }
        command.args(["unshare", "--net", "--mount", "--pid", "--uts", "--ipc", "--fork", "--kill-child"]);
        command.args(["sh", "-c", include_str!("machine.sh"), "machine", name]).arg(mount_point);
        // The checks for a real card run where there is no checkout.
        let checkout = checkout::target().map(|target| vec![checkout::root().to_owned(), target]);
        command.args(checkout.unwrap_or_default()).arg(cache::folder()?).args(host_folders);
        command.env_clear().env("PATH", SYSTEM_PATH).current_dir("/");
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().context("cannot start setsid")?;
        let stdout = child.stdout.take().context("the machine has no standard output")?;
        let line = tokio::task::spawn_blocking(|| BufReader::new(stdout).lines().next()).await?;
        let Some(pid) = line.transpose()?.and_then(|line| line.parse().ok()) else {
            let stderr = child.wait_with_output()?.stderr;
            bail!("cannot set up the namespaces of {name}: {}", String::from_utf8_lossy(&stderr));
        };
        let machine = Self { pid, started: start_time(pid).context("the machine ended at once")? };
        Ok((machine, Owner { machine, child: Mutex::new(Some(child)) }))
    }

    pub fn is_running(&self) -> bool {
        start_time(self.pid) == Some(self.started)
    }

    /// Kills every process of the machine.
    pub fn kill(&self) {
        if self.is_running() {
            // It can only fail for a machine that has just ended.
            let _ = kill(Pid::from_raw(self.pid), Signal::SIGKILL);
        }
    }

    pub(crate) fn pid(&self) -> i32 {
        self.pid
    }

    /// Where the host finds the machine's file `inside`. Absolute symbolic links lead to the host's files.
    pub fn path(&self, inside: impl AsRef<Path>) -> PathBuf {
        let inside = inside.as_ref();
        Path::new(&format!("/proc/{}/root", self.pid)).join(inside.strip_prefix("/").unwrap_or(inside))
    }

    /// Writes a file of the machine, and the folders above it.
    pub fn write(&self, inside: impl AsRef<Path>, content: impl AsRef<[u8]>) -> Result<()> {
        let file = self.path(inside);
        fs::create_dir_all(file.parent().unwrap_or(&file))
            .and_then(|()| fs::write(&file, content))
            .with_context(|| format!("cannot write {}", file.display()))
    }

    pub(crate) fn write_script(&self, inside: &str, body: &str) -> Result<()> {
        // A shell may be reading the old one.
        let draft = format!("{inside}.draft");
        self.write(&draft, format!("#!/bin/sh\n{body}\n"))?;
        fs::set_permissions(self.path(&draft), fs::Permissions::from_mode(0o755))?;
        Ok(fs::rename(self.path(draft), self.path(inside))?)
    }

    /// `program`, wholly inside the machine. It sees the host's `/usr`, the checkout and the cache, read-only.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.enter(&["--mount", "--uts", "--ipc", "--net", "--pid"], program);
        command.env_clear().env("PATH", format!("/opt/bin:{SYSTEM_PATH}")).env("HOME", "/root");
        // Kubernetes' programs then spend memory, which is plentiful, to save CPU, which is not.
        command.env("GOGC", "200");
        command
    }

    /// `program` with the host's files and the machine's network.
    pub fn command_on_network(&self, program: impl AsRef<OsStr>) -> Command {
        self.enter(&["--net"], program)
    }

    fn enter(&self, namespaces: &[&str], program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["--target", &self.pid.to_string()]).args(namespaces).arg("--").arg(program);
        command
    }

    /// Runs a shell script inside the machine, and returns what it printed.
    pub async fn shell(&self, script: &str) -> Result<String> {
        run(self.command("sh").args(["-ec", script])).await
    }

    /// Signals a process, by the PID that the machine knows it by.
    pub async fn signal(&self, pid: u32, signal: Signal) -> Result<()> {
        self.shell(&format!("kill -{} {pid}", signal as i32)).await.map(drop)
    }

    /// Starts a long-lived program inside the machine. `name` then stands for it in the calls below.
    pub async fn spawn(&self, name: &str, program: impl AsRef<Path>, args: &[impl AsRef<str>]) -> Result<()> {
        let program = program.as_ref().to_string_lossy();
        let words = [program.as_ref()].into_iter().chain(args.iter().map(AsRef::as_ref));
        let quoted: Vec<_> = words.map(|word| format!("'{}'", word.replace('\'', r"'\''"))).collect();
        let script =
            format!("echo $$ >/run/{name}.pid\nexec {} >>/var/log/{name}.log 2>&1", quoted.join(" "));
        self.write_script(&format!("/etc/services.d/{name}"), &script)?;
        self.start_service(name).await
    }

    /// Starts a spawned program again, unless it runs.
    pub async fn start_service(&self, name: &str) -> Result<()> {
        if self.service_pid(name).is_some() {
            return Ok(());
        }
        self.shell(&format!(
            "rm -f /run/{name}.pid; setsid --fork /etc/services.d/{name} >/dev/null 2>&1 </dev/null
             timeout 30 sh -c 'until [ -s /run/{name}.pid ]; do sleep 0.01; done'"
        ))
        .await
        .map(drop)
    }

    /// Sends a spawned program `signal`, and waits for it to end.
    pub async fn stop_service(&self, name: &str, signal: Signal) -> Result<()> {
        let Some(pid) = self.service_pid(name) else { return Ok(()) };
        self.signal(pid, signal).await?;
        until(&format!("{name} to end"), Duration::from_secs(90), async || {
            self.service_pid(name).map_or(Ok(()), |pid| bail!("it still runs as PID {pid}"))
        })
        .await
    }

    /// The PID, inside the machine, of a spawned program that still runs.
    pub fn service_pid(&self, name: &str) -> Option<u32> {
        let pid = fs::read_to_string(self.path(format!("/run/{name}.pid"))).ok()?.trim().parse().ok()?;
        self.path(format!("/proc/{pid}")).exists().then_some(pid)
    }

    /// All that a spawned program has printed.
    pub fn service_log(&self, name: &str) -> String {
        let log = fs::read(self.path(format!("/var/log/{name}.log"))).unwrap_or_default();
        String::from_utf8_lossy(&log).into_owned()
    }
}

impl Owner {
    /// Lets the machine outlive this process.
    pub(crate) fn release(&self) -> Result<()> {
        let lifeline = self.child.lock().take().and_then(|child| child.stdin);
        Ok(lifeline.context("the machine was released before")?.write_all(b"stay\n")?)
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        if let Some(mut child) = self.child.get_mut().take() {
            self.machine.kill();
            let _ = child.wait();
        }
    }
}

/// `None` for a process that has ended, reaped or not.
fn start_time(pid: i32) -> Option<u64> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let fields: Vec<_> = stat.rsplit_once(')')?.1.split_whitespace().collect();
    (*fields.first()? != "Z").then_some(fields.get(19)?.parse().ok()?)
}
