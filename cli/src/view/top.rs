//! `top`: what each pod has booked and what it uses.

use std::{cmp::Reverse, collections::HashMap, process::ExitCode};

use anyhow::Result;
use comfy_table::Cell;
use itertools::Itertools;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde::Serialize;
use vramshare_shared::api::CardName;
use vramshare_shared::{
    Fraction,
    names::label,
    text::{count, parse_time},
};

use super::{
    model::{Holder, NodeView, State},
    shares,
    totals::{self, Total},
};
use crate::{
    connection::{self, Cluster},
    failure,
    objects::owner_of,
    output::{self, Page, age, bar, cell, percent_cell, state_cell},
};

const HEADER: [&str; 20] = [
    "NAMESPACE",
    "POD",
    "CARD",
    ">BOOKED",
    ">LIMIT",
    ">LOAN",
    ">USED",
    ">PEAK",
    ">ON HOST",
    ">WOKE IN",
    "OF SHARE",
    "STATE",
    "CAP",
    ">BUSY",
    ">CARD BUSY",
    ">COMPUTE",
    ">IDLE",
    ">AGE",
    "UUID",
    "RESERVATION",
];
/// The owner of a share whose pod is not there yet, or no longer.
const NO_POD: &str = "(no pod)";
const SHORTEST_NAME: usize = 14;

#[derive(clap::Args)]
pub struct Args {
    /// The order of the pods
    #[arg(long, value_enum, default_value_t = Order::Name, value_name = "COLUMN")]
    sort_by: Order,
    /// Add the shares up, and show the quotas; for owners, also suggest a request
    #[arg(long, value_enum, value_name = "WHAT")]
    by: Option<Grouping>,
    /// Show only the pods with these labels, as in -l app=web
    #[arg(short = 'l', long)]
    selector: Option<String>,
    /// Show only the shares that have had no work for this long, as in --idle=2h
    #[arg(long, value_name = "TIME", num_args = 0..=1, default_missing_value = "1m", value_parser = parse_time)]
    idle: Option<SignedDuration>,
    #[command(flatten)]
    display: output::Options,
}

#[derive(clap::ValueEnum, Clone, Copy)]
enum Order {
    Name,
    Card,
    Booked,
    Used,
    Busy,
    Idle,
}

#[derive(clap::ValueEnum, Clone, Copy, PartialEq)]
enum Grouping {
    Namespace,
    Owner,
}

#[derive(Default, Serialize)]
struct Top {
    pods: Vec<Row>,
    #[serde(skip_serializing_if = "Option::is_none")]
    totals: Option<Vec<Total>>,
    notes: Vec<String>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Row {
    #[serde(flatten)]
    pod: Holder,
    /// As `Kind/name`. It is read only for `--by owner` and `-l`.
    #[serde(skip_serializing_if = "Option::is_none")]
    owner: Option<String>,
    node: String,
    card: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    slice: Option<u32>,
    uuid: String,
    card_utilization_percent: Option<u32>,
    card_failure: Option<String>,
    card_overbooked: bool,
}

pub async fn run(args: Args, options: &connection::Options) -> Result<ExitCode> {
    let cluster = options.connect().await?;
    let namespace = Some(cluster.namespace.as_str()).filter(|_| !cluster.all_namespaces);
    let fetch = async || {
        let mut top = fetch(&cluster, namespace, &args).await?;
        args.idle.inspect(|time| top.keep_idle(*time));
        if let Some(by) = args.by {
            let quotas = totals::quotas(&cluster, namespace).await.unwrap_or_else(|error| {
                top.notes.push(format!("no quotas: {}", failure::describe_kube(&error)));
                Default::default()
            });
            let shares =
                top.pods.iter().map(|row| (&row.pod, row.owner.as_ref().filter(|_| by == Grouping::Owner)));
            top.totals = Some(totals::add_up(shares, &quotas));
        }
        Ok(top)
    };
    args.display.show(fetch, |top, page| render(top, namespace, args.idle, page)).await?;
    Ok(ExitCode::SUCCESS)
}

/// The owners of the pods that match, by UID and by reservation id.
async fn owners(
    cluster: &Cluster,
    namespace: Option<&str>,
    selector: &str,
) -> Result<HashMap<String, String>> {
    let pods = shares::pods(cluster, namespace, selector).await?;
    let keys = |pod: &Pod| pod.uid().into_iter().chain(pod.labels().get(label::RESERVATION).cloned());
    Ok(pods.iter().flat_map(|pod| keys(pod).map(|key| (key, owner_of(pod)))).collect())
}

async fn fetch(cluster: &Cluster, namespace: Option<&str>, args: &Args) -> Result<Top> {
    let ((ledgers, readings), now) = (shares::read(cluster, namespace).await?, Timestamp::now());
    let owners = match args.selector.as_deref().or((args.by == Some(Grouping::Owner)).then_some("")) {
        Some(selector) => Some(owners(cluster, namespace, selector).await?),
        None => None,
    };

    let mut pods = Vec::new();
    for ledger in &ledgers {
        let node = NodeView::of(ledger, None, readings.by_node.get(&ledger.name_any()));
        for card in node.cards {
            let held = |pod: &Holder| ledger.spec.reservation(&pod.reservation);
            let row = |pod: Holder| Row {
                owner: owners.as_ref().map(|owners| {
                    let key = held(&pod).and_then(|held| held.uid()).unwrap_or(&pod.reservation);
                    owners.get(key).cloned().unwrap_or(NO_POD.into())
                }),
                pod: Holder {
                    age_seconds: held(&pod)
                        .map(|held| now.duration_since(held.at.0).as_secs().max(0).unsigned_abs()),
                    ..pod
                },
                node: node.name.clone(),
                card: card.index,
                slice: card.slice,
                uuid: card.uuid.clone(),
                card_utilization_percent: card.utilization_percent,
                card_failure: card.failure.clone(),
                card_overbooked: card.overbooked,
            };
            pods.extend(card.pods.into_iter().map(row));
        }
    }
    pods.retain(|row| args.selector.is_none() || row.owner.as_deref() != Some(NO_POD));
    match args.sort_by {
        Order::Name => pods.sort_by_cached_key(|row| (row.pod.namespace.clone(), row.pod.name.clone())),
        Order::Card => {}
        Order::Booked => pods.sort_by_key(|row| Reverse(row.pod.booked_mib)),
        Order::Used => pods.sort_by_key(|row| Reverse(row.pod.used_mib)),
        Order::Busy => pods.sort_by_key(|row| Reverse(row.pod.utilization_percent)),
        Order::Idle => pods.sort_by_key(|row| Reverse(row.pod.idle_seconds)),
    }
    let failure = |row: &Row| {
        Some(format!("card {}/{} has failed: {}", row.node, row.card(), row.card_failure.as_ref()?))
    };
    let notes = pods.iter().filter_map(failure).unique().chain(readings.notes).collect();
    Ok(Top { pods, totals: None, notes })
}

impl Top {
    fn keep_idle(&mut self, time: SignedDuration) {
        let unknown =
            self.pods.iter().filter(|row| row.pod.name.is_some() && row.pod.idle_seconds.is_none()).count();
        self.notes.extend((unknown > 0).then(|| {
            format!(
                "it is not known whether {} idle",
                count(unknown, "more share") + if unknown == 1 { " is" } else { " are" }
            )
        }));
        let least = time.as_secs().unsigned_abs();
        self.pods.retain(|row| row.pod.utilization_percent == Some(0) && row.pod.idle_seconds >= Some(least));
    }
}

fn render(top: &Top, namespace: Option<&str>, idle: Option<SignedDuration>, page: &mut Page) {
    if top.pods.is_empty() {
        let what = idle.map_or("holds a card".into(), |time| format!("has left its share idle for {time:#}"));
        page.say(&match namespace {
            Some(namespace) => format!("No pod in namespace {namespace} {what}. -A looks in all namespaces."),
            None => format!("No pod {what}."),
        });
        return page.notes(&top.notes);
    }
    if let Some(totals) = &top.totals {
        totals::render(totals, page);
        return page.notes(&top.notes);
    }
    let any = |has: fn(&Holder) -> bool| top.pods.iter().any(|row| has(&row.pod));
    let is_shown = |at: &usize| match HEADER[*at] {
        "NAMESPACE" => namespace.is_none(),
        "CAP" => any(|pod| pod.refused_allocations.is_some() || pod.uncapped.is_some()),
        ">CARD BUSY" => idle.is_none() && top.pods.iter().any(|row| row.card_utilization_percent.is_some()),
        ">BUSY" => idle.is_none() && any(|pod| pod.utilization_percent.is_some()),
        ">LIMIT" | ">LOAN" => any(|pod| pod.limit_mib.is_some() || !pod.loan_mib.is_zero()),
        ">PEAK" => any(|pod| pod.peak_mib.is_some()),
        ">ON HOST" => any(|pod| !pod.suspended_mib.is_zero()),
        ">WOKE IN" => any(|pod| pod.last_wake_ms.is_some()),
        ">COMPUTE" => any(|pod| !pod.compute.is_none()),
        ">IDLE" => page.is_wide || idle.is_some(),
        ">AGE" => any(|pod| pod.age_seconds.is_some()),
        "UUID" | "RESERVATION" => page.is_wide,
        _ => true,
    };
    // On a narrow terminal the bar, the card's figure and the age give way first, and then the middle of the longest names.
    let mut columns = (0..HEADER.len()).filter(is_shown).collect_vec();
    let mut longest = top.pods.iter().map(|row| row.pod.name().chars().count()).max().unwrap_or(0);
    let is_wide = page.is_wide;
    let layout = |columns: &[usize], longest| {
        let rows = top.pods.iter().map(|row| row.cells(is_wide, longest));
        let rows = rows.map(|cells| columns.iter().map(|&at| cells[at].clone()).collect());
        (columns.iter().map(|&at| HEADER[at]).collect_vec(), rows.collect_vec())
    };
    let (header, rows) = layout(&columns, longest);
    if page.excess(&header, rows) > 0 {
        columns.retain(|&at| !["OF SHARE", ">CARD BUSY", ">AGE"].contains(&HEADER[at]));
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
    fn card(&self) -> CardName {
        CardName { index: self.card, slice: self.slice }
    }

    fn cells(&self, is_wide: bool, longest_name: usize) -> [Cell; 20] {
        let (Self { pod, node, uuid, .. }, card) = (self, self.card());
        // Clouds name nodes by their full DNS names, of which the first part tells them apart.
        let is_address = node.split('.').all(|part| part.parse::<u8>().is_ok());
        let node = if is_wide || is_address { node } else { node.split('.').next().unwrap_or(node) };
        [
            cell(&pod.namespace),
            cell(elide(pod.name(), longest_name)),
            cell(format!("{node}/{card}")),
            cell(pod.booked_mib),
            pod.limit_mib.map_or(cell("-"), cell),
            if pod.loan_mib.is_zero() { cell("-") } else { cell(pod.loan_mib) },
            pod.used_mib.map_or(cell("-"), cell),
            pod.peak_mib.map_or(cell("-"), cell),
            if pod.suspended_mib.is_zero() { cell("-") } else { cell(pod.suspended_mib) },
            pod.last_wake_ms.map_or(cell("-"), |ms| cell(format!("{:.1}s", f64::from(ms) / 1000.0))),
            cell(pod.used_mib.map_or("-".to_owned(), |used| bar(used, pod.booked_mib))),
            match pod.state {
                _ if self.card_failure.is_some() => state_cell("CardFailed", false),
                State::Started if self.card_overbooked => state_cell("CardOverbooked", false),
                state => state_cell(&format!("{state:?}"), !pod.is_outside_its_share()),
            },
            match pod.refused_allocations {
                _ if pod.uncapped.is_some() => state_cell("uncapped", false),
                None => cell("-"),
                Some(0) => state_cell("on", true),
                Some(count) => state_cell(&format!("{count} refused"), false),
            },
            percent_cell(pod.utilization_percent),
            percent_cell(self.card_utilization_percent),
            match [pod.compute.booked(), pod.compute.limit.unwrap_or(Fraction::ONE)] {
                _ if pod.compute.is_none() => cell("-"),
                [least, most] if least == most => cell(most),
                [least, most] => cell(format!("{}-{most}", least.percent())),
            },
            cell(pod.idle_seconds.map_or("-".into(), age)),
            cell(pod.age_seconds.map_or("-".into(), age)),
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

    use super::*;

    #[test]
    fn long_names_are_cut_for_a_terminal_and_whole_in_a_pipe() {
        let name = "stable-diffusion-xl-bd7f8d659-dp6cr";
        let pod = Holder {
            namespace: "research".into(),
            name: Some(name.into()),
            reservation: "r".into(),
            booked_mib: Mib::gib(50),
            used_mib: Some(Mib::new(47001)),
            state: State::Started,
            ..Default::default()
        };
        let row = Row { pod, node: "ip-192-168-100-17.ec2.internal".into(), ..Default::default() };
        let top = Top { pods: vec![row], ..Default::default() };
        let [piped, shown] = [false, true].map(|is_terminal| {
            let mut page = Page::new(80, false);
            page.is_terminal = is_terminal;
            render(&top, None, None, &mut page);
            page.text.lines().nth(1).unwrap().to_owned()
        });
        assert!(piped.contains(name));
        assert_eq!(shown, "research   stable-diffusi…dp6cr  ip-192-168-100-17/0  50 GiB  47001 MiB  Started");
    }

    #[test]
    fn a_share_of_unknown_use_is_neither_listed_as_idle_nor_passed_over_in_silence() {
        let row = |(name, utilization_percent, idle_seconds): (&str, _, _)| {
            let pod =
                Holder { name: Some(name.into()), utilization_percent, idle_seconds, ..Default::default() };
            Row { pod, node: "a".into(), ..Default::default() }
        };
        let pods = [
            ("busy", Some(9), Some(0)),
            ("resting", Some(0), Some(60)),
            ("left", Some(0), Some(200_000)),
            ("odd", None, None),
        ];
        let (mut top, mut page) =
            (Top { pods: pods.map(row).into(), ..Default::default() }, Page::new(80, false));
        let day = parse_time("1d").unwrap();
        top.keep_idle(day);
        render(&top, Some("ns"), Some(day), &mut page);
        let lines = page.text.lines().collect_vec();
        assert!(lines[1].starts_with("left") && lines[1].ends_with(" 2d"), "{lines:?}");
        assert_eq!(lines[2..], ["", "note: it is not known whether 1 more share is idle"]);
        assert!(["30", "-1h", "soon"].into_iter().all(|text| parse_time(text).is_err()));
    }
}
