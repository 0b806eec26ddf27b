//! `rebalance`: free whole cards by moving pods together. It marks one card at a time, and the leading replica moves
//! that card's pods.

use std::{process::ExitCode, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use k8s_openapi::api::core::v1::Pod;
use kube::api::ListParams;
use tokio::time::{Instant, sleep};
use vramshare_shared::{
    Timestamp,
    api::Shares,
    cluster::{Cluster as Index, PodFacts},
    pools::{Emptying, Move, refusal_of_replacement},
    text::count,
};

use crate::{
    connection::{self, Cluster, list, parse_timeout},
    cordon::{change_ledger, read_ledger},
    explain::world,
    objects::is_ready,
    terminal::{say, some_of},
};

const POLL: Duration = Duration::from_secs(1);
/// How long a replacement gets to become ready, where no timeout is given.
const READY: Duration = Duration::from_secs(600);

#[derive(clap::Args)]
#[group(skip)]
#[command(
    after_help = "Only pods of Deployments, ReplicaSets and StatefulSets move, one by one and within their disruption budgets."
)]
pub struct Args {
    /// Only say which pods would move where
    #[arg(long)]
    dry_run: bool,
    /// How long to wait, such as 10m; 0 waits for as long as the moves get on
    #[arg(long, value_name = "DURATION", value_parser = parse_timeout, default_value = "0")]
    timeout: Duration,
}

pub async fn run(args: Args, options: &connection::Options) -> Result<ExitCode> {
    let (cluster, began, mut freed) = (options.connect().await?, Instant::now(), 0);
    let mut index = read(&cluster).await?;
    if args.dry_run {
        for (card, moves, _) in Emptying::rebalance(&index, Timestamp::now()) {
            describe(&index, &card, &moves, " (dry run)");
            freed += 1;
        }
    }
    while let Some((card, moves)) = Emptying::of_a_card(&index, Timestamp::now()).filter(|_| !args.dry_run) {
        let name = describe(&index, &card, &moves, "");
        change_ledger(&cluster, &card.node, |spec| spec.claims.push(card.claim.clone())).await?;
        let left = loop {
            let spec = read_ledger(&cluster, &card.node).await?.spec;
            if spec.claims.iter().all(|claim| claim.id != card.claim.id) {
                break spec
                    .reservations
                    .iter()
                    .filter(|held| moves.iter().any(|it| held.uid() == Some(&it.pod.uid)))
                    .count();
            }
            ensure!(
                args.timeout.is_zero() || began.elapsed() < args.timeout,
                "card {name} is still being emptied; that goes on without this command"
            );
            sleep(POLL).await;
        };
        if left > 0 {
            bail!(
                "card {name} keeps {}: the room went to other pods, a replacement would be refused, or for 10 minutes a \
                 disruption budget or an unready replica held up the move; run this again",
                count(left, "pod")
            );
        }
        let deadline = if args.timeout.is_zero() { Instant::now() + READY } else { began + args.timeout };
        for moved in moves.iter().map(|it| &it.pod).unique_by(|pod| &pod.owner) {
            wait_for_replacements(&cluster, &index, moved, deadline).await?;
        }
        (freed, index) = (freed + 1, read(&cluster).await?);
    }
    say_why_pods_stay(&index);
    say(match freed {
        0 => "No card can be freed: its pods must all be movable, and fit on other cards that are in use."
            .to_owned(),
        _ => format!("{} freed{}", count(freed, "card"), if args.dry_run { " (dry run)" } else { "" }),
    });
    Ok(ExitCode::SUCCESS)
}

/// Until as many of the controller's pods are ready as were `before`.
async fn wait_for_replacements(
    cluster: &Cluster,
    before: &Index,
    moved: &PodFacts,
    deadline: Instant,
) -> Result<()> {
    let is_sibling = |pod: &PodFacts| pod.owner == moved.owner && !pod.terminating && pod.end.is_none();
    let wanted = before.pods().iter().filter(|pod| is_sibling(pod) && pod.is_ready).count();
    let PodFacts { namespace, name, .. } = moved;
    let api = cluster.within(namespace);
    loop {
        let pods = list(&api, ListParams::default(), |pod: &Pod| is_sibling(&PodFacts::of(pod)));
        let pods = pods.await.context("cannot list the replacements")?;
        if pods.iter().filter(|pod| is_ready(pod)).count() >= wanted {
            return Ok(());
        }
        ensure!(
            pods.len() >= wanted,
            "pod {namespace}/{name} was evicted and has not been replaced; see why with `kubectl get events -n {namespace}`"
        );
        ensure!(
            Instant::now() < deadline,
            "the replacement of pod {namespace}/{name} is not ready; see why with `kubectl get pods -n {namespace}`"
        );
        sleep(POLL).await;
    }
}

fn say_why_pods_stay(index: &Index) {
    let refused = index.pods().iter().filter_map(|pod| {
        let sharing = pod.sharing.as_ref().filter(|sharing| sharing.movable.is_some())?;
        Some(((&pod.namespace, refusal_of_replacement(index, pod, sharing.charged)?), pod.name.clone()))
    });
    for ((namespace, why), names) in refused.sorted().into_group_map().into_iter().sorted() {
        say(format!(
            "not moving {} in namespace {namespace}, as a replacement would be refused: {why}",
            some_of(&names)
        ));
    }
}

async fn read(cluster: &Cluster) -> Result<Index> {
    let index = world::read(cluster, PodFacts::of).await?.0.index;
    if let Some(other) = Emptying::current(&index) {
        bail!(
            "cards of node {} are being emptied already; run this again when `kubectl vramshare status` no longer says so",
            other.node
        );
    }
    Ok(index)
}

/// Returns the card's name.
fn describe(index: &Index, card: &Emptying, moves: &[Move], suffix: &str) -> String {
    let name = |node: &str, cards: &Shares| {
        let all = index.node(node).and_then(|node| node.spec()).into_iter().flat_map(|spec| &spec.cards);
        all.filter(|card| cards.contains_key(&card.uuid))
            .map(|card| format!("{node}/{}", card.name()))
            .join(", ")
    };
    let from = name(&card.node, &card.claim.cards);
    for Move { pod, to, claim } in moves {
        say(format!(
            "moving pod {}/{} from {from} to {}{suffix}",
            pod.namespace,
            pod.name,
            name(to, &claim.cards)
        ));
    }
    from
}
