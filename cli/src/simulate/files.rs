//! The node and pod lists. Their columns are those of Alibaba's openb traces, and a few optional ones.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use vramshare_shared::{
    Fraction, Mib,
    api::{Amount, Compute, ModelPattern, Request},
    cluster::{PodFacts, Resources},
    synthetic::{self, SyntheticNode},
    text::quote,
};

use super::sheet::{Row, Sheet};
use crate::terminal::some_of;

pub const NODE_COLUMNS: [&str; 3] = ["cpu_milli", "memory_mib", "gpu"];
pub const POD_COLUMNS: [&str; 3] = ["cpu_milli", "memory_mib", "num_gpu"];
pub const KNOWN_NODE_COLUMNS: [&str; 8] =
    ["cpu_milli", "memory_mib", "gpu", "sn", "name", "model", "gpu_memory_mib", "max_pods"];
/// The last five are the traces' own, and mean nothing here.
pub const KNOWN_POD_COLUMNS: [&str; 14] = [
    "cpu_milli",
    "memory_mib",
    "num_gpu",
    "sn",
    "name",
    "gpu_milli",
    "gpu_memory_mib",
    "gpu_spec",
    "compute_milli",
    "qos",
    "pod_phase",
    "creation_time",
    "deletion_time",
    "scheduled_time",
];

/// For node lists that give no sizes. Thousandths of it are whole MiB, so nothing is rounded.
const UNIT_CARD: Mib = Mib::new(16_000);
/// The kubelet's default.
const PODS_PER_NODE: u64 = 110;
const LARGEST: u64 = 1_000_000_000;
const LARGEST_CARD: u64 = 10_000_000;

/// Kubernetes' own limit.
pub const MAX_NODES: usize = 5_000;

/// A misspelt optional column would otherwise change the result in silence.
pub fn unread_columns(sheet: &Sheet, known: &[&str]) -> Option<String> {
    let unread = Some(sheet.other_columns(known)).filter(|names| !names.is_empty())?;
    Some(format!("these columns of {} are not read: {}", sheet.file(), some_of(&unread)))
}

pub fn nodes(sheet: &Sheet) -> Result<Vec<SyntheticNode>> {
    ensure!(
        sheet.rows().count() <= MAX_NODES,
        "{} has more than the limit of {MAX_NODES} nodes; pass a part of it",
        sheet.file()
    );
    let mut lines = HashMap::new();
    let mut nodes = Vec::new();
    for row in sheet.rows() {
        let (column, name) = name(sheet, row)?;
        if let Some(first) = lines.insert(name, row.line).filter(|_| !name.is_empty()) {
            let problem = format!("{} is on line {first} too; give each node its own name", quote(name));
            return Err(row.error(column, problem));
        }
        let (cpu_milli, memory) =
            (row.number("cpu_milli", 1..=LARGEST)?, row.number("memory_mib", 1..=LARGEST)?);
        let cards = row.number("gpu", 0..=64)? as usize;
        let size = if cards > 0 && sheet.has("gpu_memory_mib") {
            Mib::new(row.number("gpu_memory_mib", 1..=LARGEST_CARD)?)
        } else {
            UNIT_CARD
        };
        nodes.push(SyntheticNode {
            name: name_or_line(row, name),
            cpu_milli,
            memory: Mib::new(memory),
            max_pods: row.optional("max_pods", 1..=1000)?.unwrap_or(PODS_PER_NODE),
            cards: vec![(row.text("model").to_owned(), size); cards],
        });
    }
    let has_cards = nodes.iter().any(|node| !node.cards.is_empty());
    ensure!(has_cards, "{} has no node with a card; put their numbers in the column gpu", sheet.file());
    Ok(nodes)
}

/// `cards_have_sizes` says whether the node list gave any.
pub fn pods(sheet: &Sheet, cards_have_sizes: bool) -> Result<Vec<PodFacts>> {
    let pod = |row: Row<'_>| {
        let name = name_or_line(row, name(sheet, row)?.1);
        let resources = Resources {
            cpu_milli: row.number("cpu_milli", 0..=LARGEST)?,
            memory_bytes: Mib::new(row.number("memory_mib", 0..=LARGEST)?).bytes(),
            other: Vec::new(),
        };
        Ok(PodFacts {
            name,
            ..synthetic::pod(&format!("row{}", row.line), resources, request(row, cards_have_sizes)?)
        })
    };
    let pods = sheet.rows().map(pod).collect::<Result<Vec<_>>>()?;
    let wants_cards = pods.iter().any(|pod| pod.sharing.is_some());
    ensure!(wants_cards, "{} has no pod that asks for a card; put their numbers in num_gpu", sheet.file());
    Ok(pods)
}

fn name_or_line(row: Row<'_>, name: &str) -> String {
    if name.is_empty() { format!("line {}", row.line) } else { name.to_owned() }
}

/// The row's name and its column. Names are optional.
fn name<'a>(sheet: &Sheet, row: Row<'a>) -> Result<(&'static str, &'a str)> {
    let column = if sheet.has("sn") { "sn" } else { "name" };
    let name = row.text(column);
    if ["total", "totals", "grand total", "sum"].contains(&name.trim_end_matches(':').to_lowercase().as_str())
    {
        return Err(row.error(column, format!("{} looks like a row of sums; remove it", quote(name))));
    }
    Ok((column, name))
}

fn request(row: Row<'_>, cards_have_sizes: bool) -> Result<Option<Request>> {
    let cards = row.number("num_gpu", 0..=Request::MAX_CARDS.into())? as u8;
    let part = row.optional("gpu_milli", 0..=1000)?;
    let part = part.and_then(|milli| Fraction::from_millionths(u128::from(milli) * 1000));
    let size = row.optional("gpu_memory_mib", 0..=LARGEST_CARD)?.filter(|size| *size > 0);
    let refuse = |column, problem| Err(row.error(column, problem));
    let guarantee = row.optional("compute_milli", 0..=1000)?;
    let guarantee = guarantee.and_then(|milli| Fraction::from_millionths(u128::from(milli) * 1000));
    let amount = match (cards, part, size) {
        (0, None, None) if guarantee.is_none() => return Ok(None),
        (0, ..) => return refuse("num_gpu", "the pod asks for a share of 0 cards; write 1, or no share"),
        (_, None, None) => {
            return refuse("gpu_milli", "the pod asks for none of its cards; write 1 to 1000 thousandths");
        }
        (_, Some(_), Some(_)) => {
            return refuse("gpu_memory_mib", "gpu_milli is set too; keep one of the two");
        }
        (_, None, Some(_)) if !cards_have_sizes => {
            return refuse("gpu_memory_mib", "the cards have no sizes; add this column to the nodes too");
        }
        (_, None, Some(size)) => Amount::Memory(Mib::new(size)),
        (_, Some(part), None) => part.into(),
    };

    let mut request = Request { cards, compute: Compute::new(guarantee, None), ..Request::of(amount) };
    let spec = row.text("gpu_spec");
    if !["", "nan", "na", "n/a", "null", "none", "-"].contains(&spec.to_lowercase().as_str()) {
        let no_model = || row.error("gpu_spec", format!("cannot read {}; write as in T4|A10", quote(spec)));
        let models = spec.split(['|', ',', ';']).map(|model| ModelPattern::words(model).ok_or_else(no_model));
        request.selector.models = models.collect::<Result<_>>()?;
        request.selector.models.sort();
        request.selector.models.dedup();
    }
    Ok(Some(request))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod(cells: &str) -> Result<Option<String>> {
        let text =
            format!("name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec,gpu_memory_mib\na,1,1,{cells}");
        let sheet = Sheet::parse("pods.csv", text.as_bytes(), &POD_COLUMNS)?;
        Ok(request(sheet.rows().next().unwrap(), true)?.map(|request| request.to_string()))
    }

    #[test]
    fn a_row_asks_for_a_fraction_a_size_whole_cards_or_nothing() {
        assert_eq!(pod("1,460,T4|A10|T4").unwrap().unwrap(), "46% of one card (model A10 or T4)");
        assert_eq!(pod("2,,,4096").unwrap().unwrap(), "4 GiB on each of 2 cards");
        assert_eq!(pod("8,1000").unwrap().unwrap(), "8 whole cards");
        assert_eq!(pod("0,0").unwrap(), None);
    }

    #[test]
    fn a_column_that_is_not_read_is_named() {
        let sheet = |name, header: &str| {
            Sheet::parse(name, format!("cpu_milli,{header}\n1").as_bytes(), &["cpu_milli"]).unwrap()
        };
        assert_eq!(unread_columns(&sheet("n", "GPU,Model,"), &KNOWN_NODE_COLUMNS), None);
        let note = unread_columns(&sheet("p", "qos,gpu_specs"), &KNOWN_POD_COLUMNS);
        assert_eq!(note.unwrap(), "these columns of p are not read: \"gpu_specs\"");
    }

    #[test]
    fn a_row_that_contradicts_itself_is_refused_at_its_column() {
        for (cells, column) in [("0,500", 4), ("1,0", 5), ("1,1001", 5), ("1,500,|", 6), ("1,500,,4096", 7)] {
            let error = pod(cells).unwrap_err().to_string();
            assert!(error.starts_with(&format!("pods.csv, line 2, column {column} (")), "{error}");
        }
    }

    #[test]
    fn a_node_list_with_a_twin_a_total_or_no_card_is_refused() {
        for (rows, cause) in [
            ("a,1,1,1\na,1,1,1", "line 3, column 1 (sn): \"a\" is on line 2 too"),
            ("a,1,1,1\nTotal,1,1,1", "a row of sums"),
            ("a,1,1,0", "no node with a card"),
            (&",1,1,1\n".repeat(MAX_NODES + 1), "more than the limit of 5000 nodes"),
        ] {
            let text = format!("sn,cpu_milli,memory_mib,gpu\n{rows}");
            let error = nodes(&Sheet::parse("n", text.as_bytes(), &NODE_COLUMNS).unwrap()).unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        }
    }
}
