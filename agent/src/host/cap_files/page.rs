//! A running pod's grant, as the lender holds it.

use std::{fs::File, io, os::unix::fs::MetadataExt};

use memmap2::MmapRaw;
use tokio::net::unix::pipe;
use vramshare_cap::{
    Grant, file, grant,
    usage::{Ask, Snapshot},
};

use super::{
    CapFiles,
    inspect::{header, is_owned, slots},
};

pub struct Page {
    map: MmapRaw,
    /// It is read and never mapped: a pod could cut it short, and that would kill the agent.
    table: File,
    bell: pipe::Receiver,
    allowance: u64,
}

impl CapFiles {
    /// `None` unless each of the pod's containers has the grant.
    pub fn page(&self, uid: &str) -> io::Result<Option<Page>> {
        let (pod, containers) = (self.pod(uid), self.containers(uid));
        if containers.is_empty()
            || containers.iter().any(|number| !pod.join(number.to_string()).join(file::GRANT).exists())
        {
            return Ok(None);
        }
        let map = MmapRaw::map_raw(&File::options().read(true).write(true).open(pod.join(file::GRANT))?)?;
        let bell = pipe::OpenOptions::new().read_write(true).open_receiver(pod.join(file::BELL))?;
        let allowance =
            containers.iter().filter_map(|number| self.limits(uid, *number)).map(|it| it.allowance).max();
        let page =
            Page { map, table: File::open(pod.join(file::USAGE))?, bell, allowance: allowance.unwrap_or(0) };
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

    /// The bytes that the pod's live processes hold of a card. What cannot be read counts as all.
    pub fn held(&self, card: usize) -> u64 {
        let Some(bytes) = slots(&self.table) else { return u64::MAX };
        let live = Snapshot(&bytes).holders(card).filter(|(slot, _)| is_owned(&self.table, *slot));
        live.map(|(_, bytes)| bytes).fold(0, u64::saturating_add).saturating_sub(self.allowance)
    }

    pub async fn rung(&self) {
        while self.bell.readable().await.is_ok() && self.bell.try_read(&mut [0; 512]).is_err() {}
    }
}
