//! The outcome of a run.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

/// How many findings of one kind are spelt out.
const SHOWN: usize = 10;

pub struct Report {
    /// Pods of which a container really ran.
    pub pods_run: usize,
    /// How many of each kind.
    pub faults: BTreeMap<String, usize>,
    pub overbookings: Vec<String>,
    pub wrong_cards: Vec<String>,
    /// Harmless oddities of pods that were deleted as they started, by kind.
    pub cut_short: BTreeMap<String, usize>,
    pub failed: Vec<Failure>,
    /// How often the webhook denied a valid pod, by its message.
    pub denials: BTreeMap<String, usize>,
    pub stuck: Vec<String>,
    pub leaks: Vec<String>,
    /// The folder that holds the logs, faults, journals and pods.
    pub evidence: PathBuf,
}

/// A pod that failed before anyone asked to delete it.
pub struct Failure {
    pub cause: String,
    /// Whether it had not started or had finished, and the cause is one of those that docs/failures.md lists.
    pub is_traced: bool,
    pub detail: String,
}

pub fn count(items: impl IntoIterator<Item = String>) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::new();
    for item in items {
        *counts.entry(item).or_default() += 1;
    }
    counts
}

impl Report {
    /// A run in which no pod ran proves nothing, so it is not clean.
    pub fn is_clean(&self) -> bool {
        self.pods_run > 0
            && [&self.overbookings, &self.wrong_cards, &self.stuck, &self.leaks]
                .iter()
                .all(|found| found.is_empty())
            && self.denials.is_empty()
            && self.failed.iter().all(|failure| failure.is_traced)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tally = |counts: &BTreeMap<String, usize>| -> (usize, Vec<String>) {
            (
                counts.values().sum(),
                counts.iter().map(|(what, count)| format!("{count:>4}  {what}")).collect(),
            )
        };
        let list = |findings: &[String]| (findings.len(), findings.to_vec());
        let causes = count(self.failed.iter().map(|failure| failure.cause.clone()));
        let ours = self.failed.iter().filter(|failure| !failure.is_traced);
        let ours: Vec<_> = ours.map(|failure| failure.detail.clone()).collect();
        for (title, (total, lines)) in [
            ("pods run", (self.pods_run, Vec::new())),
            ("faults injected", tally(&self.faults)),
            ("overbookings", list(&self.overbookings)),
            ("wrong cards", list(&self.wrong_cards)),
            ("cut short", tally(&self.cut_short)),
            ("Failed pods", tally(&causes)),
            ("  of no known cause", list(&ours)),
            ("denied creates", tally(&self.denials)),
            ("stuck pods", list(&self.stuck)),
            ("leaks", list(&self.leaks)),
        ] {
            writeln!(f, "{title:<20}{total:>6}")?;
            lines.iter().take(SHOWN).try_for_each(|line| writeln!(f, "    {line}"))?;
            if lines.len() > SHOWN {
                writeln!(f, "    and {} more", lines.len() - SHOWN)?;
            }
        }
        write!(f, "Logs and journals are in {}", self.evidence.display())
    }
}
