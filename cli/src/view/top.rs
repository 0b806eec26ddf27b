//! `top`: what each pod has booked and what it uses.

use std::{cmp::Reverse, process::ExitCode};

use anyhow::Result;
use comfy_table::Cell;
use itertools::Itertools;
use kube::ResourceExt;
use serde::Serialize;

use super::{
    model::{Holder, NodeView},
    usage,
};
use crate::{
    connection::{self, Cluster},
    output::{self, Page, bar, cell, state_cell},
};

const HEADER: [&str; 10] =
    ["NAMESPACE", "POD", "CARD", ">BOOKED", ">USED", "OF SHARE", "STATE", "CAP", "UUID", "RESERVATION"];
const SHORTEST_NAME: usize = 14;

#[derive(clap::Args)]
pub struct Args {
    /// The order of the pods
    #[arg(long, value_enum, default_value_t = Order::Name, value_name = "COLUMN")]
    sort_by: Order,
    #[command(flatten)]
    display: output::Options,
}

#[derive(clap::ValueEnum, Clone, Copy)]
enum Order {
    Name,
    Card,
    Booked,
    Used,
}

#[derive(Serialize)]
struct Top {
    pods: Vec<Row>,
    notes: Vec<String>,
}

#[derive(Serialize)]
struct Row {
    #[serde(flatten)]
    pod: Holder,
    node: String,
    card: u32,
    uuid: String,
}

pub async fn run(args: Args, options: &connection::Options) -> Result<ExitCode> {
    let cluster = options.connect().await?;
    let namespace = Some(cluster.namespace.as_str()).filter(|_| !cluster.all_namespaces);
    let fetch = async || fetch(&cluster, namespace, args.sort_by).await;
    args.display.show(fetch, |top, page| render(top, namespace, page)).await?;
    Ok(ExitCode::SUCCESS)
}

async fn fetch(cluster: &Cluster, namespace: Option<&str>, order: Order) -> Result<Top> {
    let mut ledgers = super::ledgers(cluster).await?.into_iter().map(|read| read.object).collect_vec();
    for ledger in &mut ledgers {
        ledger.spec.reservations.retain(|held| namespace.is_none_or(|wanted| held.namespace == wanted));
    }
    ledgers.retain(|ledger| !ledger.spec.reservations.is_empty());
    let readings = usage::read(cluster, &ledgers.iter().map(ResourceExt::name_any).collect_vec()).await;

    let mut pods = Vec::new();
    for ledger in &ledgers {
        let node = NodeView::of(ledger, None, readings.by_node.get(&ledger.name_any()));
        for card in node.cards {
            let row = |pod| Row { pod, node: node.name.clone(), card: card.index, uuid: card.uuid.clone() };
            pods.extend(card.pods.into_iter().map(row));
        }
    }
    match order {
        Order::Name => pods.sort_by_cached_key(|row| (row.pod.namespace.clone(), row.pod.name.clone())),
        Order::Card => {}
        Order::Booked => pods.sort_by_key(|row| Reverse(row.pod.booked_mib)),
        Order::Used => pods.sort_by_key(|row| Reverse(row.pod.used_mib)),
    }
    Ok(Top { pods, notes: readings.notes })
}

fn render(top: &Top, namespace: Option<&str>, page: &mut Page) {
    if top.pods.is_empty() {
        return page.say(&match namespace {
            Some(namespace) => {
                format!("No pod in namespace {namespace} holds a card. -A looks in all namespaces.")
            }
            None => "No pod holds a card.".to_owned(),
        });
    }
    // On a narrow terminal the bar gives way first, and then the middle of the longest names.
    let mut columns = (usize::from(namespace.is_some())..if page.is_wide { 10 } else { 8 }).collect_vec();
    columns.retain(|&at| {
        HEADER[at] != "CAP" || top.pods.iter().any(|row| row.pod.refused_allocations.is_some())
    });
    let mut longest = top.pods.iter().map(|row| row.pod.name().chars().count()).max().unwrap_or(0);
    let is_wide = page.is_wide;
    let layout = |columns: &[usize], longest| {
        let rows = top.pods.iter().map(|row| row.cells(is_wide, longest));
        let rows = rows.map(|cells| columns.iter().map(|&at| cells[at].clone()).collect());
        (columns.iter().map(|&at| HEADER[at]).collect_vec(), rows.collect_vec())
    };
    let (header, rows) = layout(&columns, longest);
    if page.excess(&header, rows) > 0 {
        columns.retain(|&at| HEADER[at] != "OF SHARE");
        let (header, rows) = layout(&columns, longest);
        longest = longest.saturating_sub(page.excess(&header, rows)).max(SHORTEST_NAME);
    }
    let (header, rows) = layout(&columns, longest);
    for line in page.table(&header, rows) {
        page.row(&line);
    }
    page.notes(&top.notes);
}

impl Row {
    fn cells(&self, is_wide: bool, longest_name: usize) -> [Cell; 10] {
        let Self { pod, node, card, uuid } = self;
        // Clouds name nodes by their full DNS names, of which the first part tells them apart.
        let is_address = node.split('.').all(|part| part.parse::<u8>().is_ok());
        let node = if is_wide || is_address { node } else { node.split('.').next().unwrap_or(node) };
        [
            cell(&pod.namespace),
            cell(elide(pod.name(), longest_name)),
            cell(format!("{node}/{card}")),
            cell(pod.booked_mib),
            pod.used_mib.map_or(cell("-"), cell),
            cell(pod.used_mib.map_or("-".to_owned(), |used| bar(used, pod.booked_mib))),
            state_cell(&format!("{:?}", pod.state), !pod.is_outside_its_share()),
            match pod.refused_allocations {
                None => cell("-"),
                Some(0) => state_cell("on", true),
                Some(count) => state_cell(&format!("{count} refused"), false),
            },
            cell(uuid),
            cell(&pod.reservation),
        ]
    }
}

/// Keeps the last five letters, which tell one replica from another.
fn elide(name: &str, longest: usize) -> String {
    let letters = name.chars().collect_vec();
    if letters.len() <= longest {
        return name.to_owned();
    }
    letters[..longest - 6].iter().chain(&['…']).chain(&letters[letters.len() - 5..]).collect()
}

#[cfg(test)]
mod tests {
    use vramshare_shared::Mib;

    use super::{super::model::State, *};

    #[test]
    fn long_names_are_cut_for_a_terminal_and_whole_in_a_pipe() {
        let name = "stable-diffusion-xl-bd7f8d659-dp6cr";
        let pod = Holder {
            namespace: "research".into(),
            name: Some(name.into()),
            reservation: "r".into(),
            booked_mib: Mib::gib(50),
            used_mib: Some(Mib::new(47001)),
            refused_allocations: None,
            state: State::Started,
        };
        let row = Row { pod, node: "ip-192-168-100-17.ec2.internal".into(), card: 0, uuid: "GPU-a".into() };
        let top = Top { pods: vec![row], notes: Vec::new() };
        let [piped, shown] = [false, true].map(|is_terminal| {
            let mut page = Page::new(80, false);
            page.is_terminal = is_terminal;
            render(&top, None, &mut page);
            page.text.lines().nth(1).unwrap().to_owned()
        });
        assert!(piped.contains(name));
        assert_eq!(shown, "research   stable-diffusi…dp6cr  ip-192-168-100-17/0  50 GiB  47001 MiB  Started");
    }
}
