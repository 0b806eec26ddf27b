//! Dividing a card's time among those who want it.
//!
//! Each pod gets the same part, or its guarantee if that is more, or its limit or its demand if that is less. The
//! processes of a pod divide its part in the same way.

use crate::{ROWS, Row, WHOLE};

/// What the pods with no guarantee keep between them. The ledger leaves it free, but an earlier release's did not.
const LEAST: u64 = WHOLE / 10;

/// The share of a process that wants all that it can get. `others` are the processes that have lately used the card.
pub(crate) fn share<'a>(own: &Row, others: impl Iterator<Item = &'a Row> + Clone) -> u64 {
    let siblings = others.clone().filter(|row| row.pod == own.pod).map(|row| (0, row.demand.min(WHOLE)));
    let (mut pods, mut count) = ([(0, 0); ROWS], 0);
    for (at, row) in others.clone().enumerate().take(ROWS).filter(|(_, row)| row.pod != own.pod) {
        let mut rows = others.clone().enumerate().filter(|(_, other)| other.pod == row.pod).peekable();
        if rows.peek().is_some_and(|(first, _)| *first == at) {
            let demand: u64 = rows.map(|(_, row)| row.demand.min(WHOLE)).sum();
            let most = demand.min(row.limit).min(WHOLE);
            pods[count] = (row.guarantee.min(most) as u32, most as u32);
            count += 1;
        }
    }
    let plain =
        pods[..count].iter().filter(|(least, _)| *least == 0).count() as u64 + u64::from(own.guarantee == 0);
    let claim = |(least, most): (u64, u64)| (if least == 0 { most.min(LEAST / plain) } else { least }, most);
    let pods = pods[..count].iter().map(|(least, most)| claim((u64::from(*least), u64::from(*most))));
    let of_pod = part(WHOLE, claim((own.guarantee, own.limit)), pods);
    part(of_pod, (0, of_pod), siblings).max(1)
}

/// Each claim has its least and its most.
fn part(total: u64, own: (u64, u64), others: impl Iterator<Item = (u64, u64)> + Clone) -> u64 {
    let (mut low, mut high) = own;
    while low < high {
        let level = (low + high).div_ceil(2);
        let taken: u64 = others.clone().map(|(least, most)| level.clamp(least, most)).sum();
        if taken + level <= total { low = level } else { high = level - 1 }
    }
    low
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each process is its pod, guarantee, limit and demand, in percent. The answer is in tenths of a percent.
    fn shares<const N: usize>(processes: [[u64; 4]; N]) -> [u64; N] {
        let rows = processes.map(|[pod, rest @ ..]| {
            let [guarantee, limit, demand] = rest.map(|percent| percent * WHOLE / 100);
            Row { pod, guarantee, limit, demand, ..Default::default() }
        });
        core::array::from_fn(|at| share(&rows[at], rows[..at].iter().chain(&rows[at + 1..])) / 1000)
    }

    #[test]
    fn guarantees_come_first_and_the_rest_goes_to_those_who_have_least() {
        assert_eq!(shares([[1, 30, 100, 100], [2, 70, 100, 100]]), [300, 700]);
        assert_eq!(shares([[1, 20, 100, 100], [2, 40, 100, 100]]), [500, 500]);
        assert_eq!(shares([[1, 60, 100, 100], [2, 0, 10, 100], [3, 0, 100, 100]]), [600, 100, 300]);
    }

    #[test]
    fn what_a_pod_does_not_use_is_divided_as_if_it_had_not_booked_it() {
        assert_eq!(shares([[1, 30, 100, 100], [2, 0, 100, 100], [3, 70, 100, 10]]), [450, 450, 700]);
    }

    #[test]
    fn a_pod_with_no_guarantee_keeps_a_tenth_of_a_card_that_is_fully_booked() {
        assert_eq!(shares([[1, 100, 100, 100], [2, 0, 100, 100]]), [1000, 100]);
    }

    #[test]
    fn more_processes_get_a_pod_no_more() {
        assert_eq!(shares([[1, 0, 100, 100], [2, 0, 100, 100], [2, 0, 100, 100]]), [500, 250, 250]);
        assert_eq!(shares([[1, 0, 100, 100], [2, 0, 100, 100], [2, 0, 100, 5]])[..2], [500, 450]);
    }
}
