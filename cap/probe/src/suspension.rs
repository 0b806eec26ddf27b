//! Whether a process can be suspended: it must then hold nothing by NVML, wake at an ordinary call, and still have its data.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use vramshare_probe::{
    Cuda, MIB, Meter, Orders, TOLERANCE,
    report::{Report, step},
};

use crate::{
    capped::{Capped, SAMPLE},
    kernel::Kernel,
};

pub const TASK: &str = "sleep";

/// NVML is read from here, since inside the process it would wake it.
pub fn from_outside(folder: &Path, meter: &Meter) -> Result<Report> {
    let orders = Orders::prepare(folder, meter.card.pod).context("cannot write the grant")?;
    let mut copy = Capped::start(folder, TASK)?;
    let Report::Idle { pid } = copy.answer()? else { return Ok(Report::NoRoom) };
    step("suspending a process");
    orders.suspend()?;
    let left = meter.reported(pid)?.unwrap_or(0);
    ensure!(left == 0, "NVML shows {} MiB for a suspended process", left.div_ceil(MIB));
    copy.go_on();
    copy.answer()
}

/// It is idle until its input ends.
pub fn within(cuda: &Cuda, meter: &Meter) -> Result<Report> {
    step("running a kernel");
    let kernel = Kernel::load(cuda)?;
    cuda.allocate(SAMPLE)?.context("an allocation within the cap was refused")?;
    kernel.launch().and_then(|()| kernel.wait())?;
    let (pid, before) = (meter.own_pid()?, meter.read()?);
    Report::Idle { pid }.tell();
    std::io::copy(&mut std::io::stdin(), &mut std::io::sink())?;

    step("waking it");
    kernel.launch().and_then(|()| kernel.wait())?;
    let [counted, reported] = [meter.counted()?, meter.reported(pid)?.unwrap_or(0)];
    ensure!(
        counted.abs_diff(before.counted) <= TOLERANCE && reported.abs_diff(before.reported) <= TOLERANCE,
        "it had {} MiB, and woke with {} by NVML and {} by our count",
        before.reported / MIB,
        reported / MIB,
        counted / MIB
    );
    step("checking the kernel's answer");
    kernel.check(2).map(|()| Report::Suspends)
}
