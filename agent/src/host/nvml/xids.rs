//! Following each card's Xid errors.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, mpsc},
    thread::JoinHandle,
};

use jiff::{SignedDuration, Timestamp};
use nvml_wrapper::error::NvmlError;
use tracing::{info, warn};

use super::driver::Driver;
use crate::state::FatalXid;

/// These are a program's faults, such as a bad address, and say nothing about the card.
const PROGRAM_XIDS: [u64; 6] = [13, 31, 43, 45, 68, 109];

struct Follower {
    /// The thread stops once this is dropped.
    _wanted: Arc<()>,
    thread: JoinHandle<()>,
}

pub struct Xids {
    recovery: SignedDuration,
    followers: HashMap<String, Option<Follower>>,
    reports: (mpsc::Sender<Report>, mpsc::Receiver<Report>),
    /// By UUID, the latest fatal Xid.
    pub fatal: BTreeMap<String, FatalXid>,
}

enum Report {
    Xid(String, u64),
    Unsupported(String),
}

impl Xids {
    pub fn new(recovery: SignedDuration, fatal: BTreeMap<String, FatalXid>) -> Self {
        Self { recovery, followers: HashMap::new(), reports: mpsc::channel(), fatal }
    }

    /// Follows a card, unless that is being done or cannot be.
    pub fn follow(&mut self, driver: &Arc<Driver>, uuid: &str) {
        if self
            .followers
            .get(uuid)
            .is_some_and(|known| known.as_ref().is_none_or(|known| !known.thread.is_finished()))
        {
            return;
        }
        let wanted = Arc::new(());
        let (is_wanted, driver, reports, card) =
            (Arc::downgrade(&wanted), driver.clone(), self.reports.0.clone(), uuid.to_owned());
        let thread = std::thread::Builder::new().name("xids".into()).spawn(move || {
            let ended = driver.follow_xids(&card, |xid| {
                xid.is_none_or(|xid| reports.send(Report::Xid(card.clone(), xid)).is_ok())
                    && is_wanted.strong_count() > 0
            });
            if matches!(ended, Err(NvmlError::NotSupported | NvmlError::FailedToLoadSymbol(_))) {
                reports.send(Report::Unsupported(card)).ok();
            }
        });
        if let Ok(thread) = thread {
            self.followers.insert(uuid.to_owned(), Some(Follower { _wanted: wanted, thread }));
        }
    }

    /// True until the driver has said otherwise.
    pub fn is_supported(&self, uuid: &str) -> bool {
        !matches!(self.followers.get(uuid), Some(None))
    }

    pub fn stop(&mut self) {
        self.followers.clear();
    }

    pub fn collect(&mut self, now: Timestamp) {
        for report in self.reports.1.try_iter() {
            match report {
                Report::Xid(card, xid) if PROGRAM_XIDS.contains(&xid) => {
                    info!(card, xid, "a program caused an Xid")
                }
                Report::Xid(card, xid) => _ = self.fatal.insert(card, FatalXid { xid, at: now }),
                Report::Unsupported(card) => {
                    warn!(
                        card,
                        "this card reports no Xids, so only lost cards and ECC counts can withdraw it"
                    );
                    self.followers.insert(card, None);
                }
            }
        }
        // NVML never says that a card has recovered. One that answers and has kept quiet is given another try.
        self.fatal.retain(|_, fatal| now.duration_since(fatal.at).abs() < self.recovery);
    }

    pub fn fault(&self, uuid: &str) -> Option<String> {
        self.fatal.get(uuid).map(|fatal| format!("Xid {}", fatal.xid))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_xid_from_before_a_restart_withdraws_its_card_for_the_rest_of_the_period() {
        let (at, seconds) = (Timestamp::UNIX_EPOCH, SignedDuration::from_secs);
        let mut xids = Xids::new(seconds(300), [("GPU-a".into(), FatalXid { xid: 79, at })].into());
        xids.collect(at + seconds(299));
        assert_eq!(xids.fault("GPU-a").as_deref(), Some("Xid 79"));
        xids.collect(at + seconds(300));
        assert_eq!(xids.fault("GPU-a"), None);
    }
}
