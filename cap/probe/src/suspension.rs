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

pub fn from_outside(folder: &Path, meter: &Meter) -> Result<Report> {
    Orders::prepare(folder, meter.card.pod).context("cannot write the grant")?;
    Capped::start(folder, TASK)?.answer()
}

/// It gives itself the order, since NVML's calls wake nobody.
pub fn within(cuda: &Cuda, meter: &Meter) -> Result<Report> {
    step("running a kernel");
    let kernel = Kernel::load(cuda)?;
    cuda.allocate(SAMPLE)?.context("an allocation within the cap was refused")?;
    kernel.launch().and_then(|()| kernel.wait())?;
    let (pid, before) = (meter.own_pid()?, meter.read()?);

    step("suspending a process");
    Orders(meter.folder.clone()).suspend()?;
    let left = meter.reported(pid)?.unwrap_or(0);
    ensure!(left == 0, "NVML shows {} MiB for a suspended process", left.div_ceil(MIB));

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
