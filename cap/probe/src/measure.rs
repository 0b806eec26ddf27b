//! What a process costs a card beyond the sizes in its requests.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use vramshare_probe::{
    Cuda, MIB, Meter, Reading, TOLERANCE,
    report::{Costs, Report, step},
};

use crate::capped::{Capped, SAMPLE};

pub const TASK: &str = "measure";

/// The card's other processes can spoil one measure, so the middle one of three counts. `None` if there is no room.
pub fn from_outside(folder: &Path, meter: &Meter) -> Result<Option<Costs>> {
    let mut measures = Vec::new();
    for _ in 0..3 {
        let before = meter.unowned()?;
        let mut copy = Capped::start(folder, TASK)?;
        let Report::Measured(costs) = copy.answer()? else { return Ok(None) };
        measures.push(Costs { uncharged: uncharged(before, meter.unowned()?), ..costs });
    }
    measures.sort_by_key(|costs| costs.total());
    Ok(Some(measures[1]))
}

/// Under the library. It keeps its context until its input ends, so that the card can be read from outside.
pub fn within(cuda: &Cuda, meter: &Meter) -> Result<Report> {
    step("comparing our count with NVML's");
    let idle = meter.read()?;
    let sample = cuda.allocate(SAMPLE)?.context("an allocation within the cap was refused")?;
    let busy = meter.read()?;
    cuda.free(sample)?;
    let overhead = overhead([idle, busy, meter.read()?])?;
    Report::Measured(Costs { overhead, uncharged: 0, foreign_pids: !meter.knows_own_pid()? }).tell();
    std::io::copy(&mut std::io::stdin(), &mut std::io::sink())?;
    Ok(Report::Proved)
}

/// From the card's unowned bytes and its number of processes, before a process and with it. If a neighbour has ended
/// meanwhile, only the mean of all is known.
fn uncharged((before, earlier): (i64, usize), (after, now): (i64, usize)) -> u64 {
    let (bytes, processes) =
        if now > earlier { (after - before, now - earlier) } else { (after, now.max(1)) };
    (bytes.max(0) as u64).div_ceil(processes as u64).next_multiple_of(MIB)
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

    #[test]
    fn neighbours_that_start_or_end_meanwhile_do_not_change_what_one_process_costs() {
        let with = |processes: usize| (processes as i64 * 9 * MIB as i64, processes);
        let measures = [(0, 1), (5, 6), (5, 8), (5, 5), (5, 2)].map(|(a, b)| uncharged(with(a), with(b)));
        assert_eq!(measures, [9 * MIB; 5]);
        assert_eq!(uncharged((500, 1), (0, 2)), 0);
    }
}
