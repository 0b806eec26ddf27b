//! Whether a compute limit holds: a known amount of work must take as long as the limit says.

use std::{fs, path::Path, time::Instant};

use anyhow::{Context, Result, ensure};
use vramshare_probe::{
    Cuda, Meter,
    report::{Report, step},
    rounds::{Call, Kernel},
};
use vramshare_turns::{Terms, WHOLE, file};

use crate::capped::Capped;

pub const TASK: &str = "limit";
const PERCENT: u64 = 20;
const KERNEL_SECONDS: f64 = 0.001;
const KERNELS: u32 = 100;
/// A pod may make up for a little of its idle past, so a short run gets more than its limit.
const MOST_PERCENT: f64 = 40.0;

/// Gives the folder a limit, for as long as a copy of the probe runs there.
pub fn from_outside(folder: &Path, meter: &Meter) -> Result<Report> {
    let terms = Terms { pod: 0, guarantee: 0, limit: WHOLE * PERCENT / 100, is_critical: false };
    let path = folder.join(file::TERMS);
    fs::write(folder.join(file::BUDGETS), [0; file::BUDGETS_BYTES])
        .and_then(|()| fs::write(folder.join(format!("{}0", file::ROWS)), ""))
        .and_then(|()| fs::write(&path, terms.with_cards(&[meter.card.uuid]).to_string()))
        .context("cannot write the compute limit")?;
    let answer = Capped::start(folder, TASK)?.answer()?;
    fs::remove_file(path).context("cannot remove the compute limit")?;
    Ok(answer)
}

/// Busy neighbours can only slow it, so they never make it fail.
pub fn within(cuda: &Cuda, _: &Meter) -> Result<Report> {
    step("keeping to a compute limit");
    let kernel = Kernel::load(cuda)?;
    let rounds = (KERNEL_SECONDS / kernel.time_round()?) as u64;
    let began = Instant::now();
    // Work that is all queued at once is paid for only afterwards.
    (0..KERNELS).try_for_each(|_| kernel.launch(Call::Plain, rounds).and_then(|()| kernel.wait()))?;
    let got = 100.0 * f64::from(KERNELS) * KERNEL_SECONDS / began.elapsed().as_secs_f64();
    ensure!(got <= MOST_PERCENT, "a program with a limit of {PERCENT}% got {got:.0}% of the card's time");
    Ok(Report::LimitHolds)
}
