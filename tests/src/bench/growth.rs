//! How the longest decisions grow with the cluster. They are timed in this process.

use std::hint::black_box;
use std::time::Instant;

use anyhow::{Result, ensure};
use jiff::{SignedDuration, Timestamp};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::json;
use vramshare_shared::admission::{Admission, Proposal};
use vramshare_shared::api::{Amount, Group, PodRef, Request, Reservation, annotations};
use vramshare_shared::cluster::{Attempt, Cluster, PodFacts, Resources};
use vramshare_shared::plan::Planner;
use vramshare_shared::text::digest;
use vramshare_shared::{Mib, Settings, Unit, synthetic};

use super::fleet::{self, CARD_GIB, CARDS};
use super::load::{self, Kind};
use super::report::median;
use super::{Figure, Options, Row};

const TURNS: usize = 5;
/// Of one workload, in the backlog.
const REPLICAS: usize = 10;
const GROUP: u32 = 256;
const NOW: Timestamp = Timestamp::constant(200_000, 0);

type Make = fn(usize, &mut StdRng) -> Result<Cluster>;
type Work = fn(&mut Cluster, &Settings) -> Result<()>;

pub fn run(options: &Options) -> Result<Vec<Figure>> {
    let settings =
        Settings { preemption: true, claim_after: Some(SignedDuration::from_mins(5)), ..Settings::default() };
    let (sizes, mut random) = ([20, 1000, 5000].map(|nodes| options.scaled(nodes)), StdRng::seed_from_u64(1));
    let mut figures = Vec::new();
    let cases: [(&str, Make, Work); 3] = [
        ("A pass with a waiting pod for each full node", with_backlog, pass),
        ("Admitting an urgent pod to a full cluster", |nodes, random| filled(nodes, CARD_GIB, random), admit),
        ("A pass with a group of 256", with_group, pass),
    ];
    for (what, make, work) in cases {
        eprintln!("Timing: {what} ...");
        let mut clusters = Vec::new();
        for nodes in sizes {
            clusters.push((make(nodes, &mut random)?, Vec::new()));
        }
        for _ in 0..TURNS {
            for (cluster, turns) in &mut clusters {
                let began = Instant::now();
                work(cluster, &settings)?;
                turns.push(began.elapsed().as_secs_f64() * 1e3);
            }
        }
        let turns = [("largest_ms", &clusters[2].1[..]), ("middle_ms", &clusters[1].1[..])];
        let figure =
            Figure::of_turns(Row::Growth, format!("{what}, {} nodes over {}", sizes[2], sizes[1]), turns);
        figures.push(figure.at_most(5.0).with([("smallest_ms", median(&clusters[0].1))]));
    }
    Ok(figures)
}

/// A new leader's first, which looks at everything.
fn pass(cluster: &mut Cluster, settings: &Settings) -> Result<()> {
    let actions = Planner::default().pass(&mut cluster.snapshot(), settings, NOW);
    ensure!(!black_box(actions).is_empty(), "the pass did nothing for the pods that wait");
    Ok(())
}

/// It has no controller, so the answer names the pods that it will evict.
fn admit(cluster: &mut Cluster, settings: &Settings) -> Result<()> {
    let pod = load::pod(Kind::Sharing, "urgent", CARD_GIB).spec(json!({"priority": 1000}));
    let mut admission =
        Admission::new(Proposal::read(pod.json().clone(), "default", settings)?, "urgent", true);
    admission.step(cluster, settings, NOW, None);
    let warnings = admission.answer(settings)?.warnings;
    ensure!(warnings.iter().any(|warning| warning.contains("will evict")), "the pod was told {warnings:?}");
    Ok(())
}

fn with_backlog(nodes: usize, random: &mut StdRng) -> Result<Cluster> {
    let mut cluster = filled(nodes, CARD_GIB, random)?;
    for workload in 0..nodes.div_ceil(REPLICAS) {
        let request = Request::of(Amount::Memory(Mib::gib(random.random_range(1..=CARD_GIB))));
        let pod = waiting(&format!("waiter{workload}"), request, 100 * random.random_range(0..5));
        (0..REPLICAS).for_each(|replica| cluster.apply_pod(pod.copy(format!("waiter{workload}x{replica}"))));
    }
    Ok(cluster)
}

fn with_group(nodes: usize, random: &mut StdRng) -> Result<Cluster> {
    let mut cluster = filled(nodes, CARD_GIB / 2, random)?;
    let request =
        Request { group: Some(Group::new("ranks", GROUP)), ..Request::of(Amount::Memory(Mib::gib(4))) };
    let pod = waiting("ranks", request, 0);
    (0..GROUP).for_each(|rank| cluster.apply_pod(pod.copy(format!("rank{rank}"))));
    Ok(cluster)
}

fn waiting(owner: &str, request: Request, priority: i32) -> PodFacts {
    let pod = synthetic::pod(owner, Resources::default(), Some(request));
    let mut pod = PodFacts { owner: owner.into(), priority, version: 1, created: NOW, ..pod };
    if let Some(unbound) = pod.unbound_mut() {
        (unbound.shape, unbound.attempt) = (digest([owner]), Attempt::Unschedulable(NOW));
    }
    pod
}

/// So many GiB of each card are held by running pods of assorted sizes, priorities and ages. All could be victims.
pub fn filled(nodes: usize, gib: u64, random: &mut StdRng) -> Result<Cluster> {
    let (mut cluster, mut pods) = (Cluster::default(), 0);
    for node in (0..nodes).map(fleet::synthetic) {
        let mut ledger = fleet::ledger(&node);
        cluster.apply_node(&fleet::node(&node, Kind::Sharing));
        for card in 0..CARDS {
            let mut left = gib;
            while left > 0 {
                let size = random.random_range(2..=CARD_GIB).min(left);
                (left, pods) = (left - size, pods + 1);
                let (id, amount) = (pods.to_string(), Amount::Memory(Mib::gib(size)));
                let held = Reservation {
                    pod: Some(PodRef { name: id.clone(), uid: id.clone() }),
                    ..Reservation::new(&id, "", ledger.spec.shares(&[card], amount), NOW)
                };
                let shown = annotations::of(&node.name, &ledger.spec.cards, &held, Unit::GiB, false);
                let mut pod = PodFacts {
                    node: Some(node.name.clone()),
                    priority: 100 * random.random_range(0..4),
                    created: Timestamp::from_second(random.random_range(0..100_000))?,
                    fingerprint: annotations::fingerprint(|key| shown.get(key), Some(&id)),
                    ..synthetic::pod(&id, Resources::default(), Some(Request::of(amount)))
                };
                pod.sharing.iter_mut().for_each(|it| (it.unbound, it.charged) = (None, Mib::gib(size)));
                cluster.apply_pod(pod);
                ledger.spec.reservations.push(held);
            }
        }
        cluster.apply_ledger(ledger);
    }
    Ok(cluster)
}
