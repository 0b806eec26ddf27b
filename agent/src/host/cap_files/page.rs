//! A running pod's grant, as the lender holds it.

use std::{fs::File, io, os::unix::fs::MetadataExt, sync::atomic::AtomicU64};

use memmap2::MmapRaw;
use tokio::net::unix::pipe;
use vramshare_cap::{
    Grant, Sleep, file, grant,
    sleep::Summary,
    usage::{Ask, Snapshot},
};

use super::{
    CapFiles,
    inspect::{first_bytes, header, is_owned, slots},
};

pub struct Page {
    map: MmapRaw,
    /// It is read and never mapped: a pod could cut it short, and that would kill the agent.
    table: File,
    /// Likewise, for a pod that may be suspended.
    sleep: Option<File>,
    bell: pipe::Receiver,
    pub allowance: u64,
}

impl CapFiles {
    /// `None` unless each of the pod's containers has the grant.
    pub fn page(&self, uid: &str) -> io::Result<Option<Page>> {
        let (pod, containers) = (self.pod(uid), self.containers(uid));
        let all_have =
            |name| containers.iter().all(|number| pod.join(number.to_string()).join(name).exists());
        if containers.is_empty() || !all_have(file::GRANT) {
            return Ok(None);
        }
        let map = MmapRaw::map_raw(&File::options().read(true).write(true).open(pod.join(file::GRANT))?)?;
        let bell = pipe::OpenOptions::new().read_write(true).open_receiver(pod.join(file::BELL))?;
        let allowance =
            containers.iter().filter_map(|number| self.limits(uid, *number)).map(|it| it.allowance).max();
        let sleep = all_have(file::SLEEP).then(|| File::open(pod.join(file::SLEEP))).transpose()?;
        let page = Page {
            map,
            table: File::open(pod.join(file::USAGE))?,
            sleep,
            bell,
            allowance: allowance.unwrap_or(0),
        };
        Ok((page.map.len() >= grant::BYTES).then_some(page))
    }
}

impl Page {
    #[expect(unsafe_code, reason = "the pod's processes read the page while it is written")]
    pub fn grant(&self) -> Grant<'_> {
        // SAFETY: the mapping is aligned, long enough and lives as long as `self`, and any bytes are valid atomics.
        Grant(unsafe { &*self.map.as_ptr().cast() })
    }

    /// Whether the pod's files have been removed, and perhaps written anew.
    pub fn is_stale(&self) -> bool {
        self.table.metadata().is_ok_and(|table| table.nlink() == 0)
    }

    pub fn open_ask(&self) -> Option<Ask> {
        Some(Snapshot(&header(&self.table)?).ask()).filter(|ask| *ask != self.grant().answered())
    }

    pub fn may_sleep(&self) -> bool {
        self.sleep.is_some()
    }

    /// The pod's live processes on a card, and a copy of its sleep table. That is read first, since a new process clears its
    /// row before it takes memory.
    pub fn look(&self, card: usize) -> Option<(Summary, Vec<AtomicU64>)> {
        let rows = match &self.sleep {
            Some(file) => first_bytes(file, Sleep::bytes_for(Snapshot(&header(&self.table)?).slots_used()))?,
            None => Vec::new(),
        };
        let words: Vec<_> = rows.as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word).into()).collect();
        let bytes = slots(&self.table)?;
        let live = Snapshot(&bytes).holders(card).filter(|(slot, _)| is_owned(&self.table, *slot));
        Some((Sleep(&words).summary(live), words))
    }

    /// The bytes that they have on the card. What cannot be read counts as all.
    pub fn held(&self, card: usize) -> u64 {
        self.look(card).map_or(u64::MAX, |(pod, _)| pod.on_card.saturating_sub(self.allowance))
    }

    pub async fn rung(&self) {
        while self.bell.readable().await.is_ok() && self.bell.try_read(&mut [0; 512]).is_err() {}
    }
}
