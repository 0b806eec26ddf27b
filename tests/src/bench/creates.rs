//! What one create costs at 1,000 nodes.

use anyhow::Result;

use super::load::{self, Kind};
use super::side::{Side, compare};
use super::{Figure, Options, Row, decision, fleet};
use crate::TestPod;
use crate::host::process::step;

/// Of single creates, after one that opens connections and fills caches.
const TURNS: usize = 9;

pub async fn run(options: &Options) -> Result<Vec<Figure>> {
    let (nodes, mut figures) = (options.scaled(1000), Vec::new());
    let start = async |kind| fleet::start(options, kind, nodes).await;
    let mut sides = [start(Kind::Plain).await?, start(Kind::Sharing).await?];

    let bystander = |_, number| TestPod::new(format!("pod-{number}")).limit("cpu", "100m");
    step("Creating pods that ask for no GPU", single_creates(&mut sides, options.scaled(100), bystander))
        .await?;
    let what = "Create latency of a pod that asks for no GPU, median".into();
    figures.push(compare(Row::Bystander, what, sides.each_ref(), "ms").at_most(1.05));

    step("Creating pods one at a time", single_creates(&mut sides, options.scaled(50), load::nth_pod))
        .await?;
    let what = |name| format!("Create latency, one at a time, {name}");
    figures.push(compare(Row::Latency, what("median"), sides.each_ref(), "ms").at_most(2.5));
    let tails = [("vramshare_ms", sides[1].percentile(99)), ("baseline_ms", sides[0].percentile(99))];
    figures.push(Figure::ratio(Row::Latency, what("p99"), tails));

    if options.wants(Row::Decision) {
        figures.extend(decision::run(options, sides[0].percentile(50))?);
    }
    figures.retain(|figure| options.wants(figure.row));
    Ok(figures)
}

async fn single_creates(
    sides: &mut [Side],
    count: usize,
    pod: impl Fn(Kind, usize) -> TestPod,
) -> Result<()> {
    for turn in 0..=TURNS {
        for side in sides.iter_mut() {
            let pods: Vec<_> = (0..=count).map(|number| pod(side.kind, number)).collect();
            side.one_at_a_time(&pods).await?;
            if turn == 0 {
                side.forget();
            }
        }
    }
    Ok(())
}
