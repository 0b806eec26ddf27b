//! `vramshare-probe FOLDER LIBCUDA LIBNVML`: checks that the library in FOLDER holds a program to the limits beside it.
//!
//! It runs itself under the library: a few times to [measure] what a process costs the card, and then, with that cost in
//! the limits, to [prove] the cap, and last to try a compute [limit]. It takes at most its memory and a little more, even
//! where the cap does nothing. With one more argument it tries a [suspension] instead.

#![expect(unsafe_code, reason = "CUDA's interface is C")]

mod capped;
mod kernel;
mod limit;
mod measure;
mod prove;
mod suspension;

use std::{ffi::OsString, fs, path::Path, process::ExitCode};

use anyhow::{Context, Result, bail};
use vramshare_cap::{Limits, file};
use vramshare_probe::{
    MIB, Meter,
    report::{Report, SUSPENSION, step},
};

use self::capped::Capped;

fn main() -> ExitCode {
    // A crash is an answer here, and must not fill the node's disk.
    // SAFETY: it gets a live struct.
    unsafe { libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 }) };
    let arguments: Vec<OsString> = std::env::args_os().skip(1).collect();
    let outcome = run(&arguments).inspect(Report::tell).inspect_err(|error| eprintln!("{error:#}"));
    if matches!(outcome, Ok(Report::LimitHolds | Report::Suspends)) {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

fn run(arguments: &[OsString]) -> Result<Report> {
    let [folder, libcuda, libnvml, task @ ..] = arguments else {
        bail!("usage: vramshare-probe FOLDER LIBCUDA LIBNVML")
    };
    step("starting NVML");
    let (folder, meter) = (Path::new(folder), Meter::open(Path::new(folder), libnvml)?);
    // A copy gets its parent's arguments before its own.
    match task.last().and_then(|task| task.to_str()) {
        None => supervise(folder, &meter),
        Some(measure::TASK) => capped::work(&meter, libcuda, measure::within),
        Some(prove::TASK) => capped::work(&meter, libcuda, prove::run),
        Some(limit::TASK) => capped::work(&meter, libcuda, limit::within),
        Some(SUSPENSION) => suspension::from_outside(folder, &meter),
        Some(suspension::TASK) => capped::work(&meter, libcuda, suspension::within),
        _ => bail!("usage: vramshare-probe FOLDER LIBCUDA LIBNVML"),
    }
}

fn supervise(folder: &Path, meter: &Meter) -> Result<Report> {
    let Some(costs) = measure::from_outside(folder, meter)? else { return Ok(Report::NoRoom) };
    Report::Measured(costs).tell();
    let overhead = costs.total().next_multiple_of(MIB);
    let limits = Limits { overhead, cards: vec![meter.card], ..Default::default() };
    let path = folder.join(file::LIMITS);
    fs::remove_file(&path)
        .and_then(|()| fs::write(&path, limits.to_string()))
        .context("cannot write the limits")?;
    let answer = Capped::start(folder, prove::TASK)?.answer()?;
    if answer != Report::Proved {
        return Ok(answer);
    }
    answer.tell();
    limit::from_outside(folder, meter)
}
