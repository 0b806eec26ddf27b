//! Waking the agent, and waiting for its answer.

use vramshare_cap::{Lender, file};

use crate::{files::Path, system};

/// In nanoseconds, as are the next. An agent on a busy node is slow, and a refusal can end the program.
const PATIENCE: u64 = 1_000_000_000;
/// Once the agent has said that it is making room.
const LONG_PATIENCE: u64 = 5 * PATIENCE;
const SHORTEST_PAUSE: u64 = 20_000;

/// For one allocation.
pub struct Bell {
    began: u64,
    patience: u64,
}

impl Bell {
    pub fn new() -> Self {
        Self { began: system::now(), patience: PATIENCE }
    }
}

impl Lender for Bell {
    /// A pipe that is also open for reading raises no SIGPIPE.
    fn ring(&mut self) {
        Path::beside(file::BELL)
            .and_then(|path| path.open(libc::O_RDWR | libc::O_NONBLOCK))
            .inspect(|bell| bell.send(&[1]));
    }

    fn pause(&mut self) -> bool {
        let waited = system::now().saturating_sub(self.began);
        system::sleep((waited.min(PATIENCE) / 16).max(SHORTEST_PAUSE));
        waited < self.patience
    }

    fn be_patient(&mut self) {
        self.patience = system::now().saturating_sub(self.began) + LONG_PATIENCE;
    }
}
