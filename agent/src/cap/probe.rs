//! Running the probe, from the same folder and with the same library as a container would have.

use std::{process::Stdio, sync::Arc, time::Duration};

use anyhow::{Context, bail};
use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, BufReader},
    process::{Child, Command},
    time::{sleep, timeout},
};
use tracing::info;
use vramshare_cap::{CardLimit, Limits, Uuid};
use vramshare_probe::report::{Costs, Report};
use vramshare_runtime::Backoff;
use vramshare_shared::text::shorten;

use super::{MemoryCap, ODD_UUID};
use crate::{
    decide::proof::{self, LARGEST_LIMIT, Trial},
    host::nvml::driver_library,
    state::{Proof, State},
};

const PROGRAM: &str = "vramshare-probe";
/// For each step of the probe. The kubelet may be waiting for it, and the rest of an Allocate call needs time too.
const PATIENCE: Duration = Duration::from_secs(20);
const FIRST_RETRY: Duration = Duration::from_secs(5);
const LONGEST_RETRY: Duration = Duration::from_secs(3600);

/// Dropping it kills the probe and the copies that it has started.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(group) = self.0.id() {
            killpg(Pid::from_raw(group.cast_signed()), Signal::SIGKILL).ok();
        }
    }
}

impl MemoryCap {
    /// Proves the cap whenever that is due. A failure can pass, as while a node boots, so it is tried again.
    pub async fn keep_proved(self: Arc<Self>) {
        let due = |state: &State| proof::due(state, state.spec()?);
        let prove = async {
            loop {
                self.state.until(|state| due(state).is_some()).await;
                let Some(trial) = self.state.read(due) else { continue };
                let is_in_the_way =
                    |state: &State| state.spec().is_some_and(|spec| trial.is_in_the_way(spec));
                tokio::select! {
                    outcome = self.probe(&trial) => self.conclude(&trial, outcome),
                    () = self.state.until(is_in_the_way) => info!("the probe has given way to a pod"),
                }
                self.state.set(|state| &mut state.cap.probe_group, None);
            }
        };
        let allow_retries = async {
            loop {
                let driver = self.state.read(|state| proof::driver(state).map(String::from));
                tokio::select! {
                    () = self.allow_retries() => {}
                    () = self.state.until(|state| proof::driver(state) != driver.as_deref()) => {}
                }
            }
        };
        tokio::join!(prove, allow_retries);
    }

    async fn allow_retries(&self) {
        let mut backoff = Backoff::new(FIRST_RETRY, LONGEST_RETRY);
        loop {
            self.state.until(|state| state.cap.failure.is_some() && !state.cap.may_retry).await;
            sleep(backoff.fail()).await;
            self.state.update(|state| state.cap.may_retry = state.cap.failure.is_some());
        }
    }

    /// The node takes no pods meanwhile, but one may have been on its way.
    pub async fn wait_for_first_proof(&self) {
        self.state.until(|state| !state.spec().is_some_and(|spec| proof::is_awaited(state, spec))).await;
    }

    fn conclude(&self, trial: &Trial, outcome: anyhow::Result<Option<Costs>>) {
        let driver = trial.driver.clone();
        let (proof, failure) = match outcome {
            Ok(Some(costs)) => {
                info!(driver, costs.overhead, costs.uncharged, "the memory cap holds");
                (Some(Proof { driver, library: self.files.digest, costs }), None)
            }
            Ok(None) if trial.limit < LARGEST_LIMIT => {
                info!(limit = %trial.limit, "the probe needs more room");
                return self.state.set(|state| &mut state.cap.too_small, trial.limit);
            }
            Ok(None) => {
                (None, Some((driver, format!("no CUDA context fits under a cap of {LARGEST_LIMIT}"))))
            }
            Err(error) => (None, Some((driver, shorten(&format!("{error:#}"), 300)))),
        };
        self.record.change(|record| record.cap_proof.clone_from(&proof));
        self.state.update(|state| {
            (state.cap.proof, state.cap.failure, state.cap.may_retry) = (proof, failure, false)
        });
    }

    /// `None` if the limit is too small for it.
    async fn probe(&self, trial: &Trial) -> anyhow::Result<Option<Costs>> {
        info!(driver = trial.driver, card = trial.card, "proving the memory cap");
        let mut running = self.start_probe(trial)?;
        self.state.set(|state| &mut state.cap.probe_group, running.0.id());
        let (output, mut errors) =
            running.0.stdout.take().zip(running.0.stderr.take()).context("no output")?;

        let (mut lines, mut step, mut costs) = (BufReader::new(output).lines(), "starting".to_owned(), None);
        let hangs = |step: &str| format!("the probe hung for {} s while {step}", PATIENCE.as_secs());
        let verdict = loop {
            let line = timeout(PATIENCE, lines.next_line()).await.ok().with_context(|| hangs(&step))??;
            match line.map(|line| serde_json::from_str(&line)) {
                Some(Ok(Report::Step(next))) => step = next,
                Some(Ok(Report::Measured(measured))) => costs = Some(measured),
                Some(Ok(Report::NoRoom)) => break Some(None),
                Some(Ok(Report::Proved)) => break Some(costs),
                // The driver's libraries may print too.
                Some(Err(_)) => {}
                None => break None,
            }
        };
        if let Some(verdict) = verdict {
            return Ok(verdict);
        }
        // The loader too speaks here, as when the folder is mounted noexec.
        let mut said = Vec::new();
        let ended = async { tokio::try_join!(errors.read_to_end(&mut said), running.0.wait()) };
        let (_, status) = timeout(PATIENCE, ended).await.ok().with_context(|| hangs(&step))??;
        let said = String::from_utf8_lossy(&said).split_whitespace().collect::<Vec<_>>().join(" ");
        bail!(
            "{} (while {step})",
            if said.is_empty() { format!("the probe ended with {status}") } else { said }
        )
    }

    fn start_probe(&self, trial: &Trial) -> anyhow::Result<Running> {
        let (uuid, limit) = (Uuid::parse(&trial.card).context(ODD_UUID)?, trial.limit.bytes());
        let limits =
            Limits { cards: vec![CardLimit { uuid, container: limit, pod: limit }], ..Default::default() };
        let root = self.options.driver_root.as_deref();
        let libraries = ["libcuda.so.1", "libnvidia-ml.so.1"].map(|name| driver_library(root, name));
        let folder = self.files.prepare_probe(&limits, &libraries[0]);
        let folder = folder.context("cannot copy the library to the node's folder agent.stateDir")?;
        let mut probe = Command::new(self.options.cap_dir.join(PROGRAM));
        if root.is_some() {
            probe.env("LD_LIBRARY_PATH", &folder);
        }
        probe
            .arg(&folder)
            .args(libraries)
            .env("CUDA_VISIBLE_DEVICES", &trial.card)
            .env("CUDA_CACHE_DISABLE", "1");
        probe.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
        probe.spawn().map(Running).context("cannot start the probe")
    }
}
