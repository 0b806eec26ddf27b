//! `vramshare-probe FOLDER LIBCUDA LIBNVML`, run with the library in FOLDER preloaded: checks that the cap holds.
//!
//! It prints the bytes that the driver takes for a process beyond our count, or else says what is wrong and fails. It takes
//! at most its limit and a little more, even where the cap does nothing.

use std::{ffi::OsString, path::Path, process::ExitCode};

use anyhow::{Context, Result, bail, ensure};
use vramshare_probe::{Cuda, MIB, Meter, Reading, TOLERANCE};

const SAMPLE: u64 = 256 * MIB;
const BEYOND: u64 = 64 * MIB;

fn main() -> ExitCode {
    match prove() {
        Ok(overhead) => println!("{overhead}"),
        Err(error) => {
            eprintln!("{error:#}");
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}

fn prove() -> Result<u64> {
    let arguments: Vec<OsString> = std::env::args_os().skip(1).collect();
    let [folder, libcuda, libnvml] = &arguments[..] else {
        bail!("usage: vramshare-probe FOLDER LIBCUDA LIBNVML")
    };
    let meter = Meter::open(Path::new(folder), libnvml)?;
    let (cuda, limit) = (Cuda::start(libcuda)?, meter.card.container);

    let [_, total, device] = cuda.sizes()?;
    for (name, shown) in [("cuMemGetInfo", total), ("cuDeviceTotalMem", device), ("NVML", meter.total()?)] {
        let [shown_mib, limit_mib] = [shown, limit].map(|bytes| bytes / MIB);
        ensure!(
            shown.abs_diff(limit) <= TOLERANCE,
            "{name} shows {shown_mib} MiB under a cap of {limit_mib} MiB"
        );
    }

    let idle = meter.read()?;
    let sample = cuda.allocate(SAMPLE)?.context("an allocation within the cap was refused")?;
    let busy = meter.read()?;
    let too_much = limit.saturating_sub(busy.counted) + BEYOND;
    ensure!(cuda.allocate(too_much)?.is_none(), "an allocation beyond the cap was not refused");
    cuda.free(sample)?;
    let freed = meter.read()?;
    cuda.allocate(SAMPLE)?.context("nothing can be allocated after a refusal")?;
    overhead([idle, busy, freed])
}

/// A gap that is the same whatever is allocated belongs to the context, and can be charged with it.
fn overhead(readings: [Reading; 3]) -> Result<u64> {
    let [idle, busy, _] = readings;
    ensure!(busy.reported >= idle.reported + SAMPLE / 2, "NVML does not see this process's allocations");
    let mut gaps = readings.map(Reading::gap);
    gaps.sort_unstable();
    let [least, _, most] = gaps;
    let figures = readings.map(|it| format!("{} against {}", it.counted / MIB, it.reported / MIB)).join(", ");
    ensure!(
        most.abs_diff(least) <= TOLERANCE && least >= -(TOLERANCE as i64),
        "our count differs from NVML's (in MiB, before, with and after an allocation: {figures})"
    );
    Ok((most.max(0) as u64).next_multiple_of(MIB))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_steady_shortfall_of_our_count_is_put_down_to_the_context() {
        let judge = |pairs: [(u64, u64); 3]| {
            overhead(pairs.map(|(ours, theirs)| Reading { counted: ours * MIB, reported: theirs * MIB })).ok()
        };
        assert_eq!(judge([(300, 300), (556, 556), (300, 300)]), Some(0));
        assert_eq!(judge([(300, 420), (556, 680), (300, 420)]), Some(124 * MIB));
        for wrong in [
            [(300, 300), (300, 556), (300, 300)],
            [(300, 300), (556, 556), (556, 300)],
            [(400, 300), (656, 556), (400, 300)],
            [(0, 0), (0, 0), (0, 0)],
        ] {
            assert_eq!(judge(wrong), None, "{wrong:?}");
        }
    }
}
