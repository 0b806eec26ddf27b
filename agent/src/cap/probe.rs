//! Running the probe under the cap, from the same folder and with the same library as a container would have.

use std::{process::Stdio, time::Duration};

use anyhow::{Context, ensure};
use tokio::{process::Command, time::timeout};
use tracing::info;
use vramshare_cap::{CardLimit, Limits, Uuid, file};
use vramshare_shared::{api::Card, text::shorten};

use super::MemoryCap;
use crate::{decide::cap::PROBE_LIMIT, host::nvml::driver_library, state::Proof};

const PROGRAM: &str = "vramshare-probe";
/// The kubelet may be waiting for it, and the rest of an Allocate call needs time too.
const PATIENCE: Duration = Duration::from_secs(20);

impl MemoryCap {
    pub(super) async fn prove(&self, card: &Card, driver: String) {
        info!(driver, card = card.uuid, "proving the memory cap");
        let (proof, failure) = match self.probe(card).await {
            Ok(overhead) => {
                info!(driver, overhead, "the memory cap holds");
                (Some(Proof { driver, library: self.files.digest, overhead }), None)
            }
            Err(error) => (None, Some((driver, shorten(&format!("{error:#}"), 300)))),
        };
        self.record.change(|record| record.cap_proof.clone_from(&proof));
        self.state.update(|state| {
            (state.cap.proof, state.cap.failure) = (proof, failure);
            (state.cap.may_retry, state.cap.probe_pid) = (false, None);
        });
    }

    async fn probe(&self, card: &Card) -> anyhow::Result<u64> {
        let uuid = Uuid::parse(&card.uuid).context("the card's UUID has an unknown form")?;
        let cards = vec![CardLimit { uuid, container: PROBE_LIMIT.bytes(), pod: PROBE_LIMIT.bytes() }];
        let folder = self.files.prepare_probe(&Limits { container: 0, overhead: 0, cards });
        let folder = folder.context("cannot copy the library to the node's folder agent.stateDir")?;
        let root = self.options.driver_root.as_deref();
        let child = Command::new(self.options.cap_dir.join(PROGRAM))
            .arg(&folder)
            .args(["libcuda.so.1", "libnvidia-ml.so.1"].map(|name| driver_library(root, name)))
            .env("LD_PRELOAD", folder.join(file::LIBRARY))
            .env("CUDA_VISIBLE_DEVICES", &card.uuid)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .context("cannot start the probe")?;
        self.state.set(|state| &mut state.cap.probe_pid, child.id());

        let output = timeout(PATIENCE, child.wait_with_output()).await;
        let output =
            output.ok().with_context(|| format!("the probe took more than {} s", PATIENCE.as_secs()))??;
        // The loader too speaks here, as when the folder is mounted noexec.
        let said = String::from_utf8_lossy(&output.stderr).split_whitespace().collect::<Vec<_>>().join(" ");
        ensure!(
            output.status.success(),
            if said.is_empty() { format!("the probe ended with {}", output.status) } else { said }
        );
        String::from_utf8_lossy(&output.stdout).trim().parse().context("cannot read the probe's answer")
    }
}
