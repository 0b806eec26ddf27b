//! Ending an agent that has frozen.
//!
//! The kubelet waits for Allocate without a limit, and does nothing else meanwhile, so it cannot act on the liveness
//! probe either. A kernel timer sends SIGKILL unless the agent keeps putting it off. That also ends a stopped process,
//! provided that it is not the first of a PID namespace, and the agent runs in the node's.

use std::time::Duration;

use anyhow::Context;
use nix::{
    sys::{
        signal::{SigEvent, SigevNotify, Signal},
        timer::{Expiration, Timer, TimerSetTimeFlags},
    },
    time::ClockId,
};

const LIMIT: Duration = Duration::from_secs(30);

/// Run it on the thread that answers the kubelet. It returns only if the timer fails.
pub async fn kill_if_frozen() -> anyhow::Result<()> {
    let kill = SigEvent::new(SigevNotify::SigevSignal { signal: Signal::SIGKILL, si_value: 0 });
    let mut timer =
        Timer::new(ClockId::CLOCK_MONOTONIC, kill).context("cannot create the watchdog's timer")?;
    loop {
        let later = Expiration::OneShot(LIMIT.into());
        timer.set(later, TimerSetTimeFlags::empty()).context("cannot set the watchdog's timer")?;
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
