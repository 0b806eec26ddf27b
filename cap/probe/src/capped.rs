//! The probe's own copy under the library: starting it, and what each of its tasks begins with.

use std::{
    env,
    ffi::OsStr,
    io::{BufRead, BufReader},
    path::Path,
    process::{Child, Stdio},
};

use anyhow::{Context, Result, bail, ensure};
use vramshare_cap::file;
use vramshare_probe::{
    Cuda, MIB, Meter, TOLERANCE, is_out_of_memory, own_command,
    report::{Report, step},
};

/// The size of most allocations of the probe.
pub const SAMPLE: u64 = 64 * MIB;

/// Dropping it closes the copy's input, and waits for its end.
pub struct Capped(Child);

impl Capped {
    pub fn start(folder: &Path, task: &str) -> Result<Self> {
        let mut preloads = folder.join(file::LIBRARY).into_os_string();
        preloads.extend([" ".into(), env::var_os("LD_PRELOAD").unwrap_or_default()]);
        let mut command = own_command()?;
        command.arg(task).env("LD_PRELOAD", preloads).stdin(Stdio::piped()).stdout(Stdio::piped());
        Ok(Self(command.spawn().context("the probe cannot start itself")?))
    }

    /// Closes the copy's input.
    pub fn go_on(&mut self) {
        drop(self.0.stdin.take());
    }

    /// Passes the copy's steps on, until it has something else to say.
    pub fn answer(&mut self) -> Result<Report> {
        let lines = self.0.stdout.iter_mut().flat_map(|output| BufReader::new(output).lines());
        for report in lines.map_while(Result::ok).filter_map(|line| serde_json::from_str(&line).ok()) {
            match report {
                Report::Step(_) => report.tell(),
                answer => return Ok(answer),
            }
        }
        match self.0.wait()? {
            // It has said why.
            status if status.code() == Some(1) => std::process::exit(1),
            status => bail!("the probe ended with {status}"),
        }
    }
}

impl Drop for Capped {
    fn drop(&mut self) {
        // Its last words must find a reader.
        self.go_on();
        self.0.wait().ok();
    }
}

/// Makes a context, checks that the card looks as large as the limit, and goes on with the task.
pub fn work(meter: &Meter, libcuda: &OsStr, task: fn(&Cuda, &Meter) -> Result<Report>) -> Result<Report> {
    let shows_the_limit = |name: &str, shown: u64| {
        let (shown_mib, limit_mib) = (shown / MIB, meter.card.container / MIB);
        let is_right = shown.abs_diff(meter.card.container) <= TOLERANCE;
        ensure!(is_right, "{name} shows {shown_mib} MiB under a cap of {limit_mib} MiB");
        Ok(())
    };
    step("reading the card's size");
    // Before anything is taken, in case the cap does nothing.
    shows_the_limit("NVML", meter.total()?)?;
    step("making a context");
    let cuda = match Cuda::start(libcuda) {
        Err(error) if is_out_of_memory(&error) => return Ok(Report::NoRoom),
        started => started?,
    };
    let [free, total, device] = cuda.sizes()?;
    shows_the_limit("cuMemGetInfo", total)?;
    shows_the_limit("cuDeviceTotalMem", device)?;
    if free < 2 * SAMPLE { Ok(Report::NoRoom) } else { task(&cuda, meter) }
}
