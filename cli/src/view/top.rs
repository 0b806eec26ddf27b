//! `top`: what each pod has booked and what it uses.

use std::{cmp::Reverse, process::ExitCode};

use anyhow::Result;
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
    let mut ledgers = super::ledgers(cluster).await?;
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
    let header = ["NAMESPACE", "POD", "CARD", ">BOOKED", ">USED", "OF SHARE", "STATE", "UUID", "RESERVATION"];
    let columns = usize::from(namespace.is_some())..if page.is_wide { 9 } else { 7 };
    let rows = top.pods.iter().map(|Row { pod, node, card, uuid }| {
        // Clouds name nodes by their full DNS names, of which the first part tells them apart.
        let is_address = node.split('.').all(|part| part.parse::<u8>().is_ok());
        let node = if page.is_wide || is_address { node } else { node.split('.').next().unwrap_or(node) };
        let cells = [
            cell(&pod.namespace),
            cell(pod.name()),
            cell(format!("{node}/{card}")),
            cell(pod.booked_mib),
            pod.used_mib.map_or(cell("-"), cell),
            cell(pod.used_mib.map_or("-".to_owned(), |used| bar(used, pod.booked_mib))),
            state_cell(&format!("{:?}", pod.state), !pod.is_outside_its_share()),
            cell(uuid),
            cell(&pod.reservation),
        ];
        cells[columns.clone()].to_vec()
    });
    for line in page.table(&header[columns.clone()], rows.collect_vec()) {
        page.row(&line);
    }
    page.notes(&top.notes);
}
