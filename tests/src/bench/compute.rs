//! What busy pods get of a simulated card's time, and what a launch costs.

use anyhow::{Context, Result};
use futures::future::try_join_all;

use super::{Figure, Row};
use crate::{Rig, run as output};

const SECONDS: u32 = 10;
const SHORT: &str = "--kernel 50";
const LONG: &str = "--kernel 40000";
const GRAPHS: &str = "--kernel 50 --graph";
const TURNS: usize = 9;

/// A pod's guarantee and limit, its kernels, and the percentage that it should get.
type Pod = ([u64; 2], &'static str, f64);

const CASES: [(&str, &[Pod]); 13] = [
    ("30/70, short kernels", &[([30, 100], SHORT, 30.0), ([70, 100], SHORT, 70.0)]),
    ("30/70, long kernels", &[([30, 100], LONG, 30.0), ([70, 100], LONG, 70.0)]),
    ("30/70, graphs", &[([30, 100], GRAPHS, 30.0), ([70, 100], GRAPHS, 70.0)]),
    ("30/70, long against short", &[([30, 100], LONG, 30.0), ([70, 100], SHORT, 70.0)]),
    ("30/70 with equal limits, as in HAMi", &[([30, 30], SHORT, 30.0), ([70, 70], GRAPHS, 70.0)]),
    ("80 beside no guarantee", &[([80, 100], SHORT, 80.0), ([0, 100], LONG, 20.0)]),
    (
        "20/30/50, short kernels",
        &[([20, 100], SHORT, 20.0), ([30, 100], SHORT, 30.0), ([50, 100], SHORT, 50.0)],
    ),
    (
        "20/30/50, of each kind",
        &[([20, 100], LONG, 20.0), ([30, 100], GRAPHS, 30.0), ([50, 100], SHORT, 50.0)],
    ),
    (
        "60, a limit of 10, and neither",
        &[([60, 100], GRAPHS, 60.0), ([0, 10], SHORT, 10.0), ([0, 100], LONG, 30.0)],
    ),
    ("alone with no limit", &[([50, 100], SHORT, 100.0)]),
    ("alone, a limit of 20, short kernels", &[([0, 20], SHORT, 20.0)]),
    ("alone, a limit of 50, long kernels", &[([0, 50], LONG, 50.0)]),
    ("alone, a limit of 80, graphs", &[([0, 80], GRAPHS, 80.0)]),
];

pub(super) async fn rig() -> Result<Rig> {
    Rig::new("570.86.15", &[], true).await
}

/// The numbers of `gpu-use`'s last line.
pub(super) async fn numbers<const N: usize>(rig: &Rig, library: &str, arguments: &str) -> Result<[f64; N]> {
    let said = output(&mut rig.gpu_use(library, arguments)).await?;
    let words = said.lines().last().unwrap_or_default().split(' ');
    words
        .filter_map(|word| word.parse().ok())
        .collect::<Vec<_>>()
        .try_into()
        .ok()
        .with_context(|| format!("gpu-use said {said:?}"))
}

async fn last_number(rig: &Rig, library: &str, arguments: &str) -> Result<f64> {
    numbers(rig, library, arguments).await.map(|[number]| number)
}

async fn shares(pods: &[Pod]) -> Result<Vec<f64>> {
    let rig = rig().await?;
    let round = last_number(&rig, "", "round").await?;
    let busy = async |(number, (terms, kernels, _)): (u64, &Pod)| {
        last_number(
            &rig,
            &rig.taking_turns(number, *terms)?,
            &format!("busy {SECONDS} {kernels} --round {round}"),
        )
        .await
    };
    try_join_all((0..).zip(pods).map(busy)).await
}

/// The nanoseconds of a launch: with no library, where nobody has asked, and while taking turns.
async fn launch_costs() -> Result<[f64; 3]> {
    let mut turns = [const { Vec::new() }; 3];
    for _ in 0..TURNS {
        let rig = rig().await?;
        // The second pod has a limit, so it takes turns, and its empty kernels never reach that.
        let libraries = [String::new(), rig.taking_turns(0, [0, 100])?, rig.taking_turns(1, [0, 99])?];
        for (library, turns) in libraries.iter().zip(&mut turns) {
            turns.push(last_number(&rig, library, "launches 300000").await?);
        }
    }
    Ok(turns.map(|mut turns| {
        turns.sort_by(f64::total_cmp);
        turns[TURNS / 2]
    }))
}

pub async fn run() -> Result<Vec<Figure>> {
    eprintln!("Keeping a simulated card busy, for {SECONDS} s in each of {} cases ...", CASES.len());
    let (mut figures, mut totals) = (Vec::new(), Vec::new());
    for (name, pods) in CASES {
        let got = shares(pods).await?;
        let error = pods.iter().zip(&got).map(|((.., wanted), got)| (got - wanted).abs()).fold(0.0, f64::max);
        let each = got.iter().enumerate().map(|(at, percent)| (format!("pod {}, %", at + 1), *percent));
        figures.push(
            Figure::new(Row::Compute, format!("Off its share: {name}"), error, "pts").at_most(3.0).with(each),
        );
        totals.extend((pods.len() > 1).then(|| (name, got.iter().sum::<f64>())));
    }
    let least = totals.iter().map(|(_, total)| *total).fold(f64::INFINITY, f64::min);
    figures.push(
        Figure::new(Row::Compute, "Busy pods together, at least", least, "%").at_least(95.0).with(totals),
    );
    let [without, alone, in_turn] = launch_costs().await?;
    for (when, with, most) in
        [("where nobody has asked", alone, 30.0), ("while taking turns", in_turn, 200.0)]
    {
        let cost = Figure::new(
            Row::Compute,
            format!("The cost on a launch that is not held, {when}"),
            with - without,
            "ns",
        );
        figures.push(cost.at_most(most).with([("with", with), ("without", without)]));
    }
    Ok(figures)
}
