//! `status`: every card, and who waits.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashSet},
    process::ExitCode,
};

use anyhow::{Result, bail};
use comfy_table::Cell;
use itertools::Itertools;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{ResourceExt, api::ListParams};
use serde::Serialize;
use serde_json::json;
use vramshare_shared::{
    Mib,
    api::CardName,
    cluster::PodFacts,
    explain::NamespaceRoom,
    names::label,
    placement::Reason,
    text::{count, shorten},
};

use super::{
    model::{CardView, Claimant, Holder, NodeView, State},
    usage,
};
use crate::{
    connection::{self, Cluster, list, parse_name},
    failure::{describe_kube, lacks_right},
    output::{self, Page, bar, cell, gib, percent_cell, state_cell},
    tenant::Webhook,
};

/// With more nodes than this, cards are summed by model.
const MANY_NODES: usize = 16;
/// Of a long list, this many are shown.
const FEW: usize = 5;

#[derive(clap::Args)]
#[command(
    after_help = "Sizes are in GiB. -n limits the waiting pods. A tenant is shown the room that its namespace could get, in place of the cards."
)]
pub struct Args {
    /// Show only these nodes, with their pods
    #[arg(value_name = "NODE", value_parser = parse_name)]
    nodes: Vec<String>,
    /// List every node and waiting pod, however many there are
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    display: output::Options,
}

#[derive(Default, Serialize)]
struct Status {
    nodes: Vec<NodeView>,
    /// In place of the nodes, for a user who may not see those.
    #[serde(skip_serializing_if = "Option::is_none")]
    room: Option<NamespaceRoom>,
    waiting: Vec<Waiter>,
    notes: Vec<String>,
}

#[derive(Serialize)]
struct Waiter {
    namespace: String,
    name: String,
    request: String,
    since: jiff::Timestamp,
    why: Option<String>,
}

pub async fn run(args: Args, options: &connection::Options) -> Result<ExitCode> {
    let cluster = options.connect().await?;
    let namespace = options.namespace.as_deref().filter(|_| !options.all_namespaces);
    let is_chosen = !args.nodes.is_empty();
    let render = |status: &Status, page: &mut Page| render(status, args.all || is_chosen, is_chosen, page);
    args.display.show(async || fetch(&cluster, &args.nodes, namespace).await, render).await?;
    Ok(ExitCode::SUCCESS)
}

async fn fetch(cluster: &Cluster, chosen: &[String], namespace: Option<&str>) -> Result<Status> {
    let mut status = Status::default();
    let (mut ledgers, namespace) = match super::ledgers(cluster).await {
        Err(error) if lacks_right(&error) && chosen.is_empty() && !cluster.all_namespaces => {
            status.room = Some(Webhook::find(cluster).await.room(&cluster.namespace).await?);
            (Vec::new(), Some(cluster.namespace.as_str()))
        }
        read => (read?, namespace),
    };
    let pending =
        ListParams::default().labels(label::RESERVATION).fields("spec.nodeName=,status.phase=Pending");
    let unbound = async |namespace: Option<&str>| {
        let api = namespace.map_or_else(|| cluster.all::<Pod>(), |namespace| cluster.within(namespace));
        list(&api, pending.clone(), |pod| pod.metadata.deletion_timestamp.is_none()).await
    };
    let pods = match unbound(namespace).await {
        Err(kube::Error::Api(denial)) if denial.code == 403 && namespace.is_none() => {
            let own = &cluster.namespace;
            let pods = unbound(Some(own)).await;
            status
                .notes
                .extend(pods.is_ok().then(|| format!("you may see waiting pods only in namespace {own}")));
            pods
        }
        pods => pods,
    };
    match pods {
        Ok(pods) => {
            let held = ledgers.iter().flat_map(|ledger| &ledger.object.spec.reservations);
            let held: HashSet<_> = held.map(|held| held.id.as_str()).collect();
            let pods =
                pods.iter().map(PodFacts::of).filter(|pod| pod.id().is_some_and(|id| !held.contains(id)));
            status.waiting = pods.sorted_by_key(PodFacts::queue_key).filter_map(Waiter::of).collect();
        }
        Err(error) => status.notes.push(format!("waiting pods are not shown: {}", describe_kube(&error))),
    }

    if status.room.is_some() {
        return Ok(status);
    }
    if let Some(name) = chosen.iter().find(|name| ledgers.iter().all(|ledger| ledger.name_any() != **name)) {
        bail!("{name} is not a node with a vramshare agent; `kubectl get gpunodes` lists those");
    }
    ledgers.retain(|ledger| chosen.is_empty() || chosen.contains(&ledger.name_any()));
    let names = ledgers.iter().map(ResourceExt::name_any).collect_vec();
    let (all_nodes, wanted) = (cluster.all::<Node>(), names.iter().collect::<HashSet<_>>());
    let nodes = list(&all_nodes, ListParams::default(), |node| wanted.contains(&node.name_any()));
    let (nodes, readings) = tokio::join!(nodes, usage::read(cluster, &names));
    let nodes = nodes.unwrap_or_else(|error| {
        status.notes.push(format!("cordoned and dead nodes are not marked: {}", describe_kube(&error)));
        Vec::new()
    });
    let nodes: BTreeMap<_, _> = nodes.iter().map(|node| (node.name_any(), node)).collect();
    for (ledger, name) in ledgers.iter().zip(&names) {
        let mut view = NodeView::of(&ledger.object, nodes.get(name).copied(), readings.by_node.get(name));
        if let Some(problem) = &ledger.problem {
            view.problem = Some(format!("takes no pods: {} ({problem})", Reason::UnreadableLedger));
        }
        status.nodes.push(view);
    }
    status.notes.extend(readings.notes);
    Ok(status)
}

impl Waiter {
    fn of(pod: PodFacts) -> Option<Self> {
        let is_gated = pod.unbound()?.gated;
        let sharing = pod.sharing?;
        let why =
            sharing.condition.filter(|condition| !condition.is_reserved()).map(|condition| condition.message);
        let why = if is_gated { Some("has a scheduling gate".to_owned()) } else { why };
        Some(Self {
            namespace: pod.namespace,
            name: pod.name,
            request: sharing.request.to_string(),
            since: pod.created,
            why,
        })
    }
}

fn render(status: &Status, is_full: bool, with_pods: bool, page: &mut Page) {
    let (is_full, with_pods) = (is_full || page.is_wide, with_pods || page.is_wide);
    let nodes = status.nodes.iter().collect_vec();
    let cards = nodes.iter().flat_map(|node| &node.cards).collect_vec();
    if let Some(room) = &status.room {
        super::room::render(room, page);
        page.say(&format!("It has {} waiting.", count(status.waiting.len(), "pod")));
    } else if nodes.is_empty() {
        page.say("No node has a vramshare agent. To give one an agent:");
        page.command("  ", &format!("kubectl label node NAME {}=true", label::ENABLED));
    } else {
        if is_full || nodes.len() <= MANY_NODES {
            render_nodes(&nodes, with_pods, page);
        } else {
            render_summary(&nodes, &cards, page);
        }
        page.gap();
        let (nodes, cards, (booked, percent)) =
            (count(nodes.len(), "node"), count(cards.len(), "card"), booked(&cards));
        page.say(&format!(
            "{nodes}, {cards}: {booked} ({percent}%), {} waiting",
            count(status.waiting.len(), "pod")
        ));
    }

    let shown = if is_full { usize::MAX } else { FEW };
    for Waiter { namespace, name, request, why, .. } in status.waiting.iter().take(shown) {
        let why = why.clone().unwrap_or_else(|| format!("needs {request}"));
        for (at, clause) in format!("{namespace}/{name} {why}").split("; ").enumerate() {
            page.wrap(if at == 0 { "  " } else { "    " }, "      ", clause);
        }
    }
    if status.waiting.len() > shown {
        page.wrap("  ", "  ", &format!("and {} more; --all lists them", status.waiting.len() - shown));
    }
    page.notes(&status.notes);
}

fn total(cards: &[&CardView], size: impl Fn(&CardView) -> Mib) -> Mib {
    cards.iter().map(|card| size(card)).sum()
}

/// In words, and as a percentage.
fn booked(cards: &[&CardView]) -> (String, u64) {
    let (booked, capacity) = (total(cards, |card| card.booked_mib), total(cards, |card| card.capacity_mib));
    let percent = booked.get().saturating_mul(100) / capacity.get().max(1);
    (format!("{} of {} GiB booked", gib(booked), gib(capacity)), percent)
}

/// The bars for booked and used memory. Cards with no reading count toward neither side of the second.
fn bars(cards: &[&CardView], figure: impl Fn(Mib, Mib) -> String) -> [Cell; 2] {
    let read = cards.iter().copied().filter(|card| card.used_mib.is_some()).collect_vec();
    let gauge = |part, cards: &[&CardView]| {
        let whole = total(cards, |card| card.capacity_mib);
        cell(format!("{} {}", bar(part, whole), figure(part, whole)))
    };
    let used = total(&read, |card| card.used_mib.unwrap_or_default());
    [
        gauge(total(cards, |card| card.booked_mib), cards),
        if read.is_empty() { cell("-") } else { gauge(used, &read) },
    ]
}

fn model(name: &str, page: &Page) -> Cell {
    let short = name.find("MIG ").map_or(name.trim_start_matches("NVIDIA "), |at| &name[at..]);
    cell(if page.is_wide { name.to_owned() } else { shorten(short, 15) })
}

fn render_summary(nodes: &[&NodeView], cards: &[&CardView], page: &mut Page) {
    let by_model = cards.iter().copied().into_group_map_by(|card| &card.model);
    let rows =
        by_model.iter().sorted_by_key(|(name, cards)| (Reverse(cards.len()), **name)).map(|(name, cards)| {
            let [booked, used] =
                bars(cards, |part, whole| format!("{:>3}%", part.get() * 100 / whole.get().max(1)));
            let largest = cards.iter().map(|card| card.free_mib).max().unwrap_or_default();
            vec![model(name, page), cell(cards.len()), booked, used, cell(format!("{} GiB", gib(largest)))]
        });
    for line in page.table(&["MODEL", ">CARDS", "BOOKED", "USED", ">LARGEST FREE"], rows.collect_vec()) {
        page.row(&line);
    }
    let troubled = nodes.iter().copied().filter(|node| node.needs_attention()).collect_vec();
    if !troubled.is_empty() {
        page.gap();
        page.say(&format!("Needing attention: {}", count(troubled.len(), "node")));
        render_nodes(&troubled[..troubled.len().min(FEW)], false, page);
    }
    page.gap();
    page.say("Name a node to see its cards and pods, or pass --all.");
}

fn render_nodes(nodes: &[&NodeView], with_pods: bool, page: &mut Page) {
    let cards = nodes.iter().flat_map(|node| &node.cards);
    let digits = cards.clone().map(|card| gib(card.capacity_mib).len()).max().unwrap_or(0);
    let rows = cards.map(|card| {
        let [booked, used] = bars(&[card], |part, _| format!("{:>digits$}", gib(part)));
        let health = match (&card.fault, card.cordoned) {
            (Some(_), _) => state_cell("faulty", false),
            (None, _) if card.overbooked => state_cell("overbooked", false),
            (None, true) => state_cell("cordoned", false),
            (None, false) => state_cell("ok", true),
        };
        let (size, pods) = (cell(gib(card.capacity_mib)), cell(card.pods.len()));
        let mut row = vec![
            cell(CardName { index: card.index, slice: card.slice }),
            model(&card.model, page),
            size,
            booked,
            used,
            pods,
            health,
        ];
        row.extend(
            [percent_cell(card.utilization_percent), cell(&card.uuid)].into_iter().filter(|_| page.is_wide),
        );
        row
    });
    let header = [">CARD", "MODEL", ">GiB", "BOOKED", "USED", ">PODS", "HEALTH", ">BUSY", "UUID"];
    let mut lines = page.table(&header[..if page.is_wide { 9 } else { 7 }], rows.collect_vec()).into_iter();
    page.row(&lines.next().unwrap_or_default());

    for node in nodes {
        let address = node.address.as_ref().map(|address| format!(" ({address})")).unwrap_or_default();
        let (booked, _) = booked(&node.cards.iter().collect_vec());
        // A cloud's long node names leave no room for the address, and mostly spell it out.
        let has_room = node.name.len() + address.len() + booked.len() <= 78;
        let address = if has_room || with_pods { address.as_str() } else { "" };
        page.wrap("", "  ", &format!("{}{address}: {booked}", node.name));
        node.problem
            .iter()
            .chain(&node.memory_cap_problem)
            .for_each(|problem| page.wrap("   ! ", "     ", problem));
        for (card, line) in node.cards.iter().zip(&mut lines) {
            page.row(&line);
            let outside = (!card.outside_mib.is_zero())
                .then(|| format!("{} in use outside any share", card.outside_mib));
            let short = (!card.short_mib.is_zero())
                .then(|| format!("{} of what its pods have booked is held by others", card.short_mib));
            let strays = card
                .strays
                .iter()
                .map(|it| format!("{}/{}: {} used: has no share", it.namespace, it.name, it.used_mib));
            let compute = (card.booked_compute_percent > 0.0)
                .then(|| format!("{}% of its compute booked", card.booked_compute_percent));
            let pods = card.pods.iter().filter(|pod| with_pods || pod.is_outside_its_share()).map(describe);
            let closed = card
                .fault
                .iter()
                .cloned()
                .chain(card.cordon_reason.iter().map(|it| format!("cordoned: {it}")));
            let claims = card
                .emptied_by
                .iter()
                .map(|cause| format!("being emptied: {}", json!(cause).as_str().unwrap_or_default()))
                .chain(card.claims.iter().map(describe_claim));
            for remark in
                closed.chain(outside).chain(short).chain(compute).chain(pods).chain(strays).chain(claims)
            {
                page.wrap("      ", "        ", &remark);
            }
        }
    }
}

fn describe_claim(claim: &Claimant) -> String {
    let cause = match claim {
        Claimant { is_moving: true, .. } => "is moving here",
        Claimant { preempts: true, .. } => "is preempting",
        _ => "has waited long",
    };
    format!("{} claimed by {}/{}, which {cause}", claim.claimed_mib, claim.namespace, claim.name)
}

fn describe(pod: &Holder) -> String {
    let used = pod.used_mib.map(|used| format!(", {used} used")).unwrap_or_default();
    let remark = match pod.state {
        State::OverShare => ": over its share",
        State::WrongCard => ": not its card",
        State::Borrowing => ": borrowing",
        State::Suspended => &format!(": suspended, with {} on the host", pod.suspended_mib),
        State::Waking => &format!(": waits to wake, with {} on the host", pod.suspended_mib),
        State::Reserved | State::Started => "",
    };
    let compute = if pod.compute.is_none() { String::new() } else { format!(" with {}", pod.compute) };
    format!("{}/{}: {} booked{compute}{used}{remark}", pod.namespace, pod.name(), pod.booked_mib)
}

#[cfg(test)]
#[path = "status_tests.rs"]
mod tests;
