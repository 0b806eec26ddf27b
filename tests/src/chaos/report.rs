//! The outcome of a run.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use super::faults::Fault;
use super::hoarding::{Hoard, Unfinished};
use super::queueing::MOST_OVERTAKERS;

/// What one kill may cost, so that a short run is not decided by a single unlucky one.
const SPARE_FAILURES: usize = 5;
/// How many findings of one kind are spelt out.
const SHOWN: usize = 10;

pub struct Report {
    /// Pods of which a container really ran.
    pub pods_run: usize,
    pub nodes_replaced: usize,
    /// How many of each kind.
    pub faults: BTreeMap<String, usize>,
    pub overbookings: Vec<String>,
    /// Containers that were refused more than their share, and then took all of it.
    pub shares_filled: usize,
    pub runs_on_slices: usize,
    /// Allocations beyond a request, resizes that came into force, and the pods that were evicted for their loans.
    pub loans: usize,
    pub resizes: usize,
    pub borrowers_evicted: usize,
    /// How often a suspended process woke with its data, and those that did not.
    pub wakes: usize,
    pub lost_sleepers: Vec<String>,
    /// Containers that got more than their share, and allocations that found their card full with no hoarder on it.
    pub overuses: Vec<String>,
    pub(super) hoards: Vec<Hoard>,
    /// Allocations that found their card full before its hoarder had gone.
    pub met_a_hoarder: usize,
    pub wrong_shares: Vec<String>,
    pub misplaced_members: Vec<String>,
    pub wrong_cards: Vec<Finding>,
    /// The pods that failed before anyone asked to delete them.
    pub failed: Vec<Finding>,
    pub evictions: usize,
    pub wrong_evictions: Vec<String>,
    /// The holds on unused memory that lasted long enough to need a reason, and those that had none or no deadline.
    pub late_holds: usize,
    pub wrong_holds: Vec<String>,
    /// How many younger pods were bound before one that had waited long, and its name.
    pub most_overtaken: (usize, String),
    /// How often the webhook denied a valid pod, by its message.
    pub denials: BTreeMap<String, usize>,
    pub stuck: Vec<String>,
    pub leaks: Vec<String>,
    /// The folder that holds the logs, faults, journals and pods.
    pub evidence: PathBuf,
}

pub struct Finding {
    /// The fault that caused it, and how, if that is in Kubernetes and within its budget.
    pub excuse: Option<String>,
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
    /// A run in which no pod ran, none filled its share, or a kind of hoarder was never evicted, proves too
    /// little. So it is not clean.
    pub fn is_clean(&self) -> bool {
        self.pods_run > 0
            && self.shares_filled > 0
            && self.hoarders_evicted().len() == 2
            && [
                &self.hoarders_kept(),
                &self.overbookings,
                &self.overuses,
                &self.lost_sleepers,
                &self.wrong_shares,
                &self.misplaced_members,
                &self.wrong_evictions,
                &self.wrong_holds,
                &self.stuck,
                &self.leaks,
            ]
            .iter()
            .all(|found| found.is_empty())
            && self.most_overtaken.0 <= MOST_OVERTAKERS
            && self.denials.is_empty()
            && self.failed.iter().chain(&self.wrong_cards).all(|finding| finding.excuse.is_some())
            && self.failed.len() <= self.failure_budget()
    }

    /// A line for each kind: how many, and how long they lasted.
    fn hoarders_evicted(&self) -> Vec<String> {
        let line = |(has_share, kind)| {
            let of_kind = self.hoards.iter().filter(|hoard| hoard.has_share == has_share);
            let mut times: Vec<_> = of_kind.filter_map(|hoard| hoard.outcome.clone().ok()).collect();
            times.sort();
            let [median, longest] =
                [times.get(times.len() / 2)?, times.last()?].map(|time| time.as_secs_f64());
            Some(format!(
                "{:>4}  {kind}, after {median:.1} s (median) and {longest:.1} s at most",
                times.len()
            ))
        };
        [(true, "past the cap"), (false, "with no share")].into_iter().filter_map(line).collect()
    }

    fn hoarders_kept(&self) -> Vec<String> {
        let finding = |hoard: &Hoard| match &hoard.outcome {
            Err(Unfinished::Finding(finding)) => Some(finding.clone()),
            _ => None,
        };
        self.hoards.iter().filter_map(finding).collect()
    }

    /// Over a whole run, about one pod may fail for each kill of an agent, a kubelet or the API server.
    fn failure_budget(&self) -> usize {
        let kinds = [Fault::Agent, Fault::Kubelet, Fault::ApiServer];
        let kills: usize = kinds.iter().filter_map(|kind| self.faults.get(&kind.to_string())).sum();
        if kills == 0 { 0 } else { kills + SPARE_FAILURES }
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
        let excused =
            |findings: &[Finding]| tally(&count(findings.iter().filter_map(|it| it.excuse.clone())));
        let ours = |findings: &[Finding]| {
            list(
                &findings
                    .iter()
                    .filter(|it| it.excuse.is_none())
                    .map(|it| it.detail.clone())
                    .collect::<Vec<_>>(),
            )
        };
        for (title, (total, lines)) in [
            ("pods run", (self.pods_run, Vec::new())),
            ("shares filled", (self.shares_filled, Vec::new())),
            ("containers on slices", (self.runs_on_slices, Vec::new())),
            ("loans used", (self.loans, Vec::new())),
            ("resizes", (self.resizes, Vec::new())),
            ("borrowers evicted", (self.borrowers_evicted, Vec::new())),
            ("sleepers woken", (self.wakes, Vec::new())),
            ("sleepers lost", list(&self.lost_sleepers)),
            ("nodes replaced", (self.nodes_replaced, Vec::new())),
            ("faults injected", tally(&self.faults)),
            ("overbookings", list(&self.overbookings)),
            ("overuses", list(&self.overuses)),
            (
                "hoarders evicted",
                (self.hoards.iter().filter(|it| it.outcome.is_ok()).count(), self.hoarders_evicted()),
            ),
            ("  and met by", (self.met_a_hoarder, Vec::new())),
            ("hoarders kept", list(&self.hoarders_kept())),
            ("wrong shares", list(&self.wrong_shares)),
            ("members misplaced", list(&self.misplaced_members)),
            ("wrong cards", ours(&self.wrong_cards)),
            ("  and excused", excused(&self.wrong_cards)),
            ("Failed pods", ours(&self.failed)),
            ("  and excused", excused(&self.failed)),
            ("  of a budget of", (self.failure_budget(), Vec::new())),
            ("pods preempted", (self.evictions, Vec::new())),
            ("wrong evictions", list(&self.wrong_evictions)),
            ("holds past 10 s", (self.late_holds, Vec::new())),
            ("wrong holds", list(&self.wrong_holds)),
            ("most overtakers", (self.most_overtaken.0, vec![self.most_overtaken.1.clone()])),
            ("  of a limit of", (MOST_OVERTAKERS, Vec::new())),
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
