//! What the memory cap's library costs, each beside the same call without it.

use anyhow::{Context, Result};

use super::{Figure, Row};
use crate::{Rig, run as output};

const TURNS: usize = 9;
const STARTS: u32 = 300;

/// The nanoseconds of another ioctl, an allocation and a free, the microseconds of a start, and a process's KiB.
async fn measure(rig: &Rig, is_capped: bool) -> Result<[f64; 5]> {
    let calls =
        output(rig.command(&rig.preloads(is_capped), rig.path("built/driver-user")).arg("cost")).await?;
    let [other, allocation, free]: [f64; 3] = serde_json::from_str(&calls)?;

    // The shell is never capped, so only the children's starts differ.
    let script = format!(
        r#"export LD_PRELOAD="$1"; began=$EPOCHREALTIME
        for ((n = 0; n < {STARTS}; n++)); do /bin/true; done
        echo "$began $EPOCHREALTIME"; grep '^Rss:' /proc/self/smaps_rollup"#
    );
    let library = if is_capped { rig.path(vramshare_cap::file::LIBRARY) } else { "".into() };
    let said = output(rig.command("", "bash").args(["-c", &script, "bash"]).arg(library)).await?;
    let numbers: Vec<f64> = said.split_whitespace().filter_map(|word| word.parse().ok()).collect();
    let [began, ended, kib] = numbers.try_into().ok().with_context(|| format!("the shell said {said:?}"))?;
    Ok([other, allocation, free, (ended - began) * 1e6 / f64::from(STARTS), kib])
}

pub async fn run() -> Result<Vec<Figure>> {
    eprintln!("Timing calls with and without the memory cap ...");
    let (rig, mut turns) = (Rig::new("570.86.15", &[4096], true).await?, [Vec::new(), Vec::new()]);
    for _ in 0..TURNS {
        for (is_capped, turns) in [true, false].into_iter().zip(&mut turns) {
            turns.push(measure(&rig, is_capped).await?);
        }
    }
    let figure = |at: usize, what: &str, unit| {
        let [with, without] = turns.each_ref().map(|turns| {
            let mut values: Vec<_> = turns.iter().map(|turn| turn[at]).collect();
            values.sort_by(f64::total_cmp);
            values[TURNS / 2]
        });
        Figure::new(Row::Cap, format!("The cap's cost {what}"), with - without, unit)
            .with([("with", with), ("without", without)])
    };
    Ok(vec![
        figure(0, "on an ioctl that is not the driver's", "ns").at_most(100.0),
        figure(1, "on an allocation", "ns").at_most(5000.0),
        figure(2, "on a free", "ns"),
        figure(3, "on a process's start", "µs").at_most(1000.0),
        figure(4, "in a process's resident memory", "KiB").at_most(1024.0),
    ])
}
