//! The time of one placement decision, in this process, with the default policy.
//!
//! Ten pods of assorted sizes are strewn over each node's cards, as after long churn. That is the hard case: no
//! node is full, so none can be passed over, and no two are alike.

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use vramshare_shared::admission::{self, Decision};
use vramshare_shared::api::{Amount, Request};
use vramshare_shared::cluster::{Cluster, PodFacts, Resources};
use vramshare_shared::ledger::Placement;
use vramshare_shared::{Mib, Settings, synthetic};

use super::load::Kind;
use super::report::{median, percentile};
use super::{Figure, Options, Row, fleet};

const PODS_A_NODE: usize = 10;
const ROUNDS: usize = 5;

pub fn run(options: &Options, baseline_create_ms: f64) -> Result<Vec<Figure>> {
    eprintln!("Timing placement decisions ...");
    let nodes = options.scaled(1000);
    let mut random = StdRng::seed_from_u64(1);
    let mut sizes =
        [(strewn(nodes, &mut random)?, Vec::new()), (strewn(5 * nodes, &mut random)?, Vec::new())];
    // By turns, so that a change in the machine's speed touches both alike.
    for _ in 0..ROUNDS {
        for (cluster, turns) in &mut sizes {
            let time = |number: usize| decide(cluster, &pod(&format!("new{number}"), &mut random));
            turns.push((0..options.scaled(200)).map(time).collect::<Result<Vec<_>>>()?);
        }
    }
    let [small, large] = sizes
        .each_ref()
        .map(|(_, turns)| turns.iter().map(|times| percentile(times, 50)).collect::<Vec<_>>());
    let against_create = [("decision_ms", median(&small)), ("baseline_create_ms", baseline_create_ms)];
    let growth = [("large_ms", &large[..]), ("small_ms", &small[..])];
    Ok(vec![
        Figure::ratio(Row::Decision, format!("One decision at {nodes} nodes, median"), against_create)
            .at_most(0.1)
            .with([("decision_p99_ms", percentile(&sizes[0].1.concat(), 99))]),
        Figure::of_turns(Row::Decision, "One decision, at five times the nodes", growth)
            .at_most(2.0)
            .with([("large_p99_ms", percentile(&sizes[1].1.concat(), 99))]),
    ])
}

fn decide(cluster: &Cluster, pod: &PodFacts) -> Result<Duration> {
    let (settings, now, began) = (Settings::default(), Timestamp::now(), Instant::now());
    match black_box(admission::decide(cluster, pod, &settings, now, None)?) {
        Decision::Reserve(_) => Ok(began.elapsed()),
        _ => bail!("a pod found no room in a cluster that has plenty"),
    }
}

/// Mostly one of 24 sizes; one in ten takes a whole card, and one in fifty a pair.
fn pod(id: &str, random: &mut StdRng) -> PodFacts {
    let request = match random.random_range(0..50) {
        0 => Request { cards: 2, ..Request::of(Amount::Whole) },
        1..=5 => Request::of(Amount::Whole),
        _ => Request::of(Amount::Memory(Mib::new(512 * random.random_range(1..=24)))),
    };
    let cores = random.random_range(1..=8);
    let resources =
        Resources { cpu_milli: 1000 * cores, memory_bytes: Mib::gib(4 * cores).bytes(), other: Vec::new() };
    // With one owner, every search would read the same nodes, from the processor's cache.
    PodFacts { owner: id.to_owned(), ..synthetic::pod(id, resources, Some(request)) }
}

fn strewn(nodes: usize, random: &mut StdRng) -> Result<Cluster> {
    let mut cluster = Cluster::default();
    for synthetic in (0..nodes).map(fleet::synthetic) {
        cluster.apply_node(&fleet::node(&synthetic, Kind::Sharing));
        cluster.apply_ledger(fleet::ledger(&synthetic));
    }
    for number in 0..nodes * PODS_A_NODE {
        let pod = pod(&number.to_string(), random);
        let node = cluster.node(&fleet::synthetic(number % nodes).name).context("a node is missing")?;
        let (Some(sharing), Some(spec)) = (&pod.sharing, node.spec()) else { bail!("a ledger is missing") };
        let Request { amount, cards, .. } = *sharing.request;
        let fitting: Vec<_> =
            (0..node.rooms.len()).filter(|&at| node.rooms[at].fits(&Request::of(amount))).collect();
        let chosen: Vec<_> = fitting.sample(random, cards.into()).copied().collect();
        if chosen.len() == usize::from(cards) {
            let placement = Placement { node: node.name.clone(), cards: spec.shares(&chosen, amount) };
            synthetic::settle(&mut cluster, pod, &placement);
        }
    }
    Ok(cluster)
}
