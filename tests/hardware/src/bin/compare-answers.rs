//! Compares the agent's answers with nvidia-smi's, as `run.sh` saved them. It needs no card, so it also replays the
//! answers of another machine.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use serde::Deserialize;

/// The two round differently.
const ROUNDING_MIB: u64 = 2;

/// Compare the answers that run.sh saved in a folder
#[derive(Parser)]
struct Args {
    results: PathBuf,
}

/// What one of the two says of a card at one moment.
#[derive(Debug, Default)]
struct Card {
    index: u64,
    model: String,
    total: u64,
    capacity: u64,
    used: u64,
    is_faulty: bool,
    /// MiB by PID, where known.
    processes: BTreeMap<u32, Option<u64>>,
}

/// By UUID.
type Cards = BTreeMap<String, Card>;

#[derive(Deserialize)]
struct Process {
    pid: u32,
    uuid: String,
    mib: u64,
}

fn read(file: &Path) -> Result<String> {
    fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))
}

fn by_agent(results: &Path, moment: &str) -> Result<Cards> {
    let survey: serde_json::Value =
        serde_json::from_str(&read(&results.join(format!("{moment}.agent.json")))?)?;
    ensure!(survey["driverError"].is_null(), "the agent says: {}", survey["driverError"]);
    let card = |seen: &serde_json::Value| {
        let (card, reading) = (&seen["card"], &seen["reading"]);
        let processes = reading["processes"].as_object().into_iter().flatten();
        let processes =
            processes.filter_map(|(pid, bytes)| Some((pid.parse().ok()?, bytes.as_u64().map(|n| n >> 20))));
        let read = Card {
            index: card["index"].as_u64()?,
            model: card["model"].as_str()?.into(),
            total: card["totalMib"].as_u64()?,
            capacity: card["capacityMib"].as_u64()?,
            used: reading["usedMib"].as_u64()?,
            is_faulty: !card["fault"].is_null(),
            processes: processes.collect(),
        };
        Some((card["uuid"].as_str()?.to_owned(), read))
    };
    let cards = survey["cards"].as_array().into_iter().flatten();
    cards
        .map(|seen| card(seen).with_context(|| format!("the agent has no whole reading of {seen}")))
        .collect()
}

fn by_nvidia_smi(results: &Path, moment: &str) -> Result<Cards> {
    let mut cards = Cards::new();
    for line in read(&results.join(format!("{moment}.cards.csv")))?.lines() {
        let [index, uuid, total, reserved, used, mig, ecc, model] =
            line.splitn(8, ", ").collect::<Vec<_>>()[..]
        else {
            bail!("cannot read nvidia-smi's line {line:?}");
        };
        let number = |text: &str| {
            text.parse::<u64>().with_context(|| format!("nvidia-smi gives no number in {line:?}"))
        };
        let card = Card {
            index: number(index)?,
            model: model.into(),
            total: number(total)?,
            capacity: number(total)?.saturating_sub(number(reserved)?),
            used: number(used)?,
            is_faulty: mig == "Enabled" || number(ecc).is_ok_and(|errors| errors > 0),
            ..Card::default()
        };
        cards.insert(uuid.into(), card);
    }
    for line in read(&results.join(format!("{moment}.processes.csv")))?.lines() {
        if let [uuid, pid, mib] = line.split(", ").collect::<Vec<_>>()[..]
            && let (Some(card), Ok(pid)) = (cards.get_mut(uuid), pid.parse())
        {
            card.processes.insert(pid, mib.parse().ok());
        }
    }
    Ok(cards)
}

/// `Ok` with what was seen, or with why it cannot be seen here.
enum Outcome {
    Passed(String),
    Skipped(String),
}

struct Answers<'a>(&'a Path);

impl Answers<'_> {
    /// The agent's, then nvidia-smi's.
    fn at(&self, moment: &str) -> Result<[Cards; 2]> {
        Ok([by_agent(self.0, moment)?, by_nvidia_smi(self.0, moment)?])
    }

    /// The CUDA process, and its card before it, during it and after it.
    fn process(&self) -> Result<(Process, [[Card; 2]; 3])> {
        let failure = || {
            format!(
                "the CUDA process failed: {}",
                read(&self.0.join("process.log")).unwrap_or_default().trim()
            )
        };
        let process: Process =
            serde_json::from_str(&read(&self.0.join("process.json"))?).ok().with_context(failure)?;
        let card = |moment| {
            let [ours, theirs] = self.at(moment)?.map(|mut cards| cards.remove(&process.uuid));
            ours.zip(theirs)
                .map(<[Card; 2]>::from)
                .with_context(|| format!("CUDA's card {} is not listed", process.uuid))
        };
        let cards = [card("before")?, card("during")?, card("after")?];
        Ok((process, cards))
    }

    fn inventory(&self) -> Result<Outcome> {
        let [ours, theirs] = self.at("before")?;
        ensure!(
            !ours.is_empty() && ours.keys().eq(theirs.keys()),
            "the agent has {:?}, nvidia-smi {:?}",
            ours.keys(),
            theirs.keys()
        );
        for (ours, theirs) in ours.values().zip(theirs.values()) {
            let sizes_agree = ours.total.abs_diff(theirs.total).max(ours.capacity.abs_diff(theirs.capacity))
                <= ROUNDING_MIB;
            ensure!(
                sizes_agree && (ours.index, &ours.model) == (theirs.index, &theirs.model),
                "the agent has {ours:?}, nvidia-smi {theirs:?}"
            );
        }
        let cards: Vec<_> =
            ours.values().map(|card| format!("{} with {} MiB", card.model, card.capacity)).collect();
        Ok(Outcome::Passed(cards.join(", ")))
    }

    fn health(&self) -> Result<Outcome> {
        let faulty = |cards: Cards| {
            cards.into_iter().filter(|(_, card)| card.is_faulty).map(|(uuid, _)| uuid).collect::<Vec<_>>()
        };
        let [ours, theirs] = self.at("after")?.map(faulty);
        ensure!(ours == theirs, "the agent withdraws {ours:?}, and nvidia-smi shows a cause for {theirs:?}");
        Ok(Outcome::Passed(format!("{} withdrawn", ours.len())))
    }

    fn card_usage(&self) -> Result<Outcome> {
        let (process, [[before, _], [during, theirs], [after, _]]) = self.process()?;
        let seen =
            format!("{}, {} and {} MiB before, during and after", before.used, during.used, after.used);
        let hint = "another program on the card can cause this";
        ensure!(
            during.used.abs_diff(theirs.used) <= ROUNDING_MIB,
            "{seen}, but nvidia-smi had {}; {hint}",
            theirs.used
        );
        ensure!(
            during.used >= before.used.max(after.used) + process.mib,
            "{seen} a process of {} MiB; {hint}",
            process.mib
        );
        Ok(Outcome::Passed(seen))
    }

    fn process_usage(&self) -> Result<Outcome> {
        let (process, [[_, before], [ours, theirs], [after, _]]) = self.process()?;
        // In a container the driver may give the host's PID, or none.
        let new = theirs.processes.iter().filter(|(pid, _)| !before.processes.contains_key(pid));
        let Some((pid, Some(mib))) = new.max_by_key(|(pid, _)| **pid == process.pid) else {
            return Ok(Outcome::Skipped(
                "nvidia-smi shows no size for the process; run this in the host's PID namespace".into(),
            ));
        };
        let seen = ours.processes.get(pid).copied().flatten();
        let agrees = seen.is_some_and(|seen| seen.abs_diff(*mib) <= ROUNDING_MIB && seen >= process.mib);
        ensure!(agrees, "PID {pid} took {} MiB; nvidia-smi has {mib}, and the agent {seen:?}", process.mib);
        ensure!(!after.processes.contains_key(pid), "the agent still has PID {pid} after its end");
        let whose = if *pid == process.pid { "its own PID" } else { "another PID than it has here" };
        Ok(Outcome::Passed(format!("{mib} MiB for {} MiB and a context, under {whose}", process.mib)))
    }
}

fn main() -> ExitCode {
    let Args { results } = Args::parse();
    let answers = Answers(&results);
    let outcomes = [
        ("inventory", answers.inventory()),
        ("health", answers.health()),
        ("card usage", answers.card_usage()),
        ("process usage", answers.process_usage()),
    ];
    for (check, outcome) in &outcomes {
        match outcome {
            Ok(Outcome::Passed(seen)) => println!("PASS {check}: {seen}"),
            Ok(Outcome::Skipped(why)) => println!("SKIP {check}: {why}"),
            Err(error) => println!("FAIL {check}: {error:#}"),
        }
    }
    ExitCode::from(u8::from(outcomes.iter().any(|(_, outcome)| outcome.is_err())))
}
