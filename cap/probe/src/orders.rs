//! Standing in for the agent, for a pod that is to be suspended.

use std::{
    fs::{self, File, Permissions},
    os::unix::fs::{FileExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::atomic::{AtomicU64, Ordering::SeqCst},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, bail, ensure};
use vramshare_cap::{
    Grant, Sleep, file, grant,
    sleep::{self, Summary},
    usage::Snapshot,
};

const PATIENCE: Duration = Duration::from_secs(15);

/// The folder of the library that the pod's processes load.
pub struct Orders(pub PathBuf);

impl Orders {
    /// Gives the folder a sleep table, and a grant of this many bytes.
    pub fn prepare(folder: &Path, bytes: u64) -> Result<Self> {
        fs::write(folder.join(file::GRANT), Grant::first([[bytes; 2]]).map(u64::to_ne_bytes).as_flattened())?;
        fs::write(folder.join(file::SLEEP), vec![0; sleep::BYTES])?;
        fs::set_permissions(folder.join(file::SLEEP), Permissions::from_mode(0o666))?;
        Ok(Self(folder.into()))
    }

    /// A copy of one of the files.
    pub fn words(&self, name: &str) -> Result<Vec<AtomicU64>> {
        Ok(fs::read(self.0.join(name))?
            .as_chunks()
            .0
            .iter()
            .map(|word| u64::from_ne_bytes(*word).into())
            .collect())
    }

    pub fn summary(&self) -> Result<Summary> {
        let (rows, usage) = (self.words(file::SLEEP)?, fs::read(self.0.join(file::USAGE))?);
        Ok(Sleep(&rows).summary(Snapshot(&usage).holders(0)))
    }

    pub fn change_grant<T>(&self, change: impl FnOnce(Grant<'_>) -> T) -> Result<T> {
        let words: Result<[_; grant::WORDS], _> = self.words(file::GRANT)?.try_into();
        let Ok(words) = words else { bail!("the grant is damaged") };
        let result = change(Grant(&words));
        let bytes = words.each_ref().map(|word| word.load(SeqCst).to_ne_bytes());
        File::options().write(true).open(self.0.join(file::GRANT))?.write_all_at(bytes.as_flattened(), 0)?;
        Ok(result)
    }

    pub fn wait_for<T>(&self, what: &str, mut look: impl FnMut(Summary) -> Result<Option<T>>) -> Result<T> {
        let began = Instant::now();
        loop {
            if let Some(found) = look(self.summary()?)? {
                return Ok(found);
            }
            ensure!(began.elapsed() < PATIENCE, "the process did not {what} within {} s", PATIENCE.as_secs());
            thread::sleep(Duration::from_millis(10));
        }
    }

    /// Waits until the pod is idle, and gives it an order. Returns whether it has carried that out.
    pub fn order(&self) -> Result<bool> {
        self.wait_for("become idle", |pod| {
            Ok((pod.idle_seconds > 0 || pod.obstacle.is_some()).then_some(()))
        })?;
        self.order_after(1)
    }

    pub fn order_after(&self, idle_seconds: u32) -> Result<bool> {
        let order = self.change_grant(|grant| {
            grant.give_order(idle_seconds);
            grant.order()
        })?;
        self.wait_for("answer its order", |_| {
            let rows = self.words(file::SLEEP)?;
            let decision = order.and_then(|order| Sleep(&rows).decision(order));
            Ok(decision.filter(|_| self.summary().is_ok_and(|pod| !pod.is_leaving)))
        })
    }

    pub fn suspend(&self) -> Result<()> {
        let (has_gone, pod) = (self.order()?, self.summary()?);
        match pod.obstacle {
            _ if has_gone && pod.asleep > 0 => Ok(()),
            Some(obstacle) => bail!("the process was not suspended, for the reason {obstacle:?}"),
            None => bail!("the process was not suspended"),
        }
    }
}
