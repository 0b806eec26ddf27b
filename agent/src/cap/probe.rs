//! Running the probe, from the same folder and with the same library as a container would have.

use std::{process::Stdio, sync::Arc, time::Duration};

use anyhow::{Context, bail};
use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, BufReader, Lines},
    process::{Child, ChildStdout, Command},
    time::{sleep, timeout},
};
use tracing::info;
use vramshare_cap::{CardLimit, Limits, Uuid};
use vramshare_probe::report::{Costs, Report, SUSPENSION};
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
struct Running {
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
    step: String,
}

impl Running {
    /// Its next report that is no step. The error says why there is none.
    async fn next(&mut self) -> anyhow::Result<Report> {
        let hangs = |step: &str| format!("the probe hung for {} s while {step}", PATIENCE.as_secs());
        while let Some(line) =
            timeout(PATIENCE, self.lines.next_line()).await.ok().with_context(|| hangs(&self.step))??
        {
            match serde_json::from_str(&line) {
                Ok(Report::Step(next)) => self.step = next,
                Ok(report) => return Ok(report),
                // The driver's libraries may print too.
                Err(_) => {}
            }
        }
        // The loader too speaks here, as when the folder is mounted noexec.
        let (mut errors, mut said) = (self.child.stderr.take().context("no output")?, Vec::new());
        let ended = async { tokio::try_join!(errors.read_to_end(&mut said), self.child.wait()) };
        let (_, status) = timeout(PATIENCE, ended).await.ok().with_context(|| hangs(&self.step))??;
        let said = String::from_utf8_lossy(&said).split_whitespace().collect::<Vec<_>>().join(" ");
        let cause = if said.is_empty() { format!("the probe ended with {status}") } else { said };
        bail!("{cause} (while {})", self.step)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(group) = self.child.id() {
            killpg(Pid::from_raw(group.cast_signed()), Signal::SIGKILL).ok();
        }
    }
}

fn describe(error: anyhow::Error) -> String {
    shorten(&format!("{error:#}"), 300)
}

/// What a probe has found, where the memory cap holds.
struct Proved {
    costs: Costs,
    /// Whether a compute limit holds. `None` where that is not asked.
    limit: Option<anyhow::Result<()>>,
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
                    outcome = self.probe(&trial), if !trial.of_suspension => self.conclude(&trial, outcome),
                    () = self.prove_suspension(&trial), if trial.of_suspension => {}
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
            self.state.until(|state| state.cap.has_failed() && !state.cap.may_retry).await;
            sleep(backoff.fail()).await;
            self.state.update(|state| state.cap.may_retry = state.cap.has_failed());
        }
    }

    /// The node takes no pods meanwhile, but one may have been on its way.
    pub async fn wait_for_first_proof(&self) {
        self.state.until(|state| !state.spec().is_some_and(|spec| proof::is_awaited(state, spec))).await;
    }

    fn conclude(&self, trial: &Trial, outcome: anyhow::Result<Option<Proved>>) {
        let driver = trial.driver.clone();
        let mut limit_failure = None;
        let (proof, failure) = match outcome {
            Ok(Some(Proved { costs, limit })) => {
                let limit_holds = matches!(limit, Some(Ok(())));
                limit_failure = limit.and_then(Result::err).map(describe);
                info!(driver, costs.overhead, costs.uncharged, limit_holds, "the memory cap holds");
                (
                    Some(Proof { driver, library: self.files.digest, limit_holds, suspends: false, costs }),
                    None,
                )
            }
            Ok(None) if trial.limit < LARGEST_LIMIT => {
                info!(limit = %trial.limit, "the probe needs more room");
                return self.state.set(|state| &mut state.cap.too_small, trial.limit);
            }
            Ok(None) => {
                (None, Some((driver, format!("no CUDA context fits under a cap of {LARGEST_LIMIT}"))))
            }
            Err(error) => (None, Some((driver, describe(error)))),
        };
        self.record.change(|record| record.cap_proof.clone_from(&proof));
        self.state.update(|state| {
            (state.cap.proof, state.cap.failure, state.cap.may_retry) = (proof, failure, false);
            state.compute.failure = limit_failure;
        });
    }

    /// `None` if the limit is too small for it.
    async fn probe(&self, trial: &Trial) -> anyhow::Result<Option<Proved>> {
        info!(driver = trial.driver, card = trial.card, "proving the memory cap");
        let mut running = self.start_probe(trial)?;
        let Report::Measured(costs) = running.next().await? else { return Ok(None) };
        if running.next().await? != Report::Proved {
            return Ok(None);
        }
        let limit = match self.options.compute_shares {
            true => match running.next().await {
                Ok(Report::NoRoom) => return Ok(None),
                answer => Some(answer.map(drop)),
            },
            false => None,
        };
        Ok(Some(Proved { costs, limit }))
    }

    /// Whatever it finds, the memory cap's proof stands.
    async fn prove_suspension(&self, trial: &Trial) {
        info!(driver = trial.driver, card = trial.card, "proving that a process can be suspended");
        let failure = match async { self.start_probe(trial)?.next().await }.await {
            Ok(Report::Suspends) => None,
            Ok(_) if trial.limit < LARGEST_LIMIT => {
                return self.state.set(|state| &mut state.cap.too_small, trial.limit);
            }
            Ok(_) => Some(format!("no CUDA context fits under a cap of {LARGEST_LIMIT}")),
            Err(error) => Some(describe(error)),
        };
        info!(failure, "the proof of suspending has ended");
        let proof = self
            .state
            .read(|state| state.cap.proof.clone())
            .map(|it| Proof { suspends: failure.is_none(), ..it });
        self.record.change(|record| record.cap_proof.clone_from(&proof));
        let failure = failure.map(|why| (trial.driver.clone(), why));
        self.state.update(|state| {
            (state.cap.proof, state.cap.suspension_failure, state.cap.may_retry) = (proof, failure, false)
        });
    }

    fn start_probe(&self, trial: &Trial) -> anyhow::Result<Running> {
        let (uuid, limit) = (Uuid::parse(&trial.card).context(ODD_UUID)?, trial.limit.bytes());
        let costs = self
            .state
            .read(|state| proof::standing(state).filter(|_| trial.of_suspension).map(|it| it.costs));
        let cards = vec![CardLimit { uuid, container: limit, pod: limit }];
        let limits = Limits { cards, overhead: costs.unwrap_or_default().total(), ..Default::default() };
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
            .args(trial.of_suspension.then_some(SUSPENSION))
            .env("CUDA_VISIBLE_DEVICES", &trial.card)
            .env("CUDA_CACHE_DISABLE", "1");
        probe.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
        let mut child = probe.spawn().context("cannot start the probe")?;
        self.state.set(|state| &mut state.cap.probe_group, child.id());
        let lines = BufReader::new(child.stdout.take().context("no output")?).lines();
        Ok(Running { child, lines, step: "starting".into() })
    }
}
