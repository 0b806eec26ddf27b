//! Which findings lie in Kubernetes, and not in vramshare.
//!
//! An excuse needs a cause: one injected fault, on the pod's node and just before the finding. It also has a budget
//! for each fault, so that a cause cannot cover a flood. `docs/troubleshooting.md` describes each.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;

use super::check::Evidence;
use super::faults::{Fault, Injected};
use super::journal::ContainerRun;
use super::observer::{Failed, order_of};
use super::relists::{KINDS, Relist};
use super::report::Finding;
use crate::PodExt;

/// What the kubelet says when it rejects a pod because no device plugin answers.
const NO_PLUGIN: [&str; 7] = [
    "no healthy devices",
    "unhealthy devices",
    "unregistered device",
    "code = Unavailable",
    "code = Canceled",
    "has been stopped",
    "resource: vramshare.io/share",
];

/// How long after a kill its node may lack a plugin.
const RECOVERY: SignedDuration = SignedDuration::from_secs(60);
/// Watches back off for up to a minute after an outage, and again before they list.
const RELIST: SignedDuration = SignedDuration::from_secs(120);
/// Times in a pod's status are cut to the second.
const PRECISION: SignedDuration = SignedDuration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Excuse {
    NoPlugin,
    KilledWhileStarting,
    AlreadyFinished,
    InitContainer,
    StaleCache,
    DeletedBeforeStart,
}

impl Excuse {
    /// With how many findings it may cover for one fault.
    fn describe(self) -> (&'static str, usize) {
        match self {
            Self::NoPlugin => ("the pod was on its way, and the kubelet had no plugin", 5),
            Self::KilledWhileStarting => ("it was starting the container", 3),
            Self::AlreadyFinished => ("it rejected a pod that had already finished", 5),
            Self::InitContainer => ("it had no plugin yet for a running pod's init container", 3),
            Self::StaleCache => ("the scheduler or the kubelet had not yet listed again", 5),
            Self::DeletedBeforeStart => {
                ("its container started after that, with nothing from the agent or no annotation", 2)
            }
        }
    }
}

pub struct Excuses<'a> {
    evidence: &'a Evidence<'a>,
    faults: &'a [Injected],
    relists: Vec<Relist>,
    /// By the fault's position.
    spent: BTreeMap<(usize, Excuse), usize>,
}

impl<'a> Excuses<'a> {
    pub fn new(evidence: &'a Evidence<'a>, faults: &'a [Injected], relists: Vec<Relist>) -> Self {
        Self { evidence, faults, relists, spent: BTreeMap::new() }
    }

    /// The kubelet forgets a deleted pod's devices even while it starts the pod, and a deleted pod takes no annotation.
    pub fn wrong_card(&mut self, run: &ContainerRun, detail: String) -> Finding {
        // With nothing from the agent, the variable is the image's own.
        let has_no_other_cause =
            run.devices == ["all"] || run.devices == ["void"] || self.evidence.misfit(run).is_none();
        let deleted = self.faults.iter().position(|fault| {
            fault.kind == Fault::EarlyDelete
                && fault.target.as_ref() == Some(&run.pod)
                && fault.at <= run.started
        });
        self.judge(
            deleted.filter(|_| has_no_other_cause).map(|fault| (fault, Excuse::DeletedBeforeStart)),
            detail,
        )
    }

    pub fn failed_pod(&mut self, failed: &Failed) -> Finding {
        let Failed { seen, pod, .. } = failed;
        let status = pod.status.clone().unwrap_or_default();
        let states = status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
        let ends = states.flat_map(|container| &container.state).flat_map(|state| &state.terminated);
        let ending = ends.filter(|end| end.exit_code != 0).find_map(|end| end.reason.clone());
        let (reason, message) =
            (status.reason.or(ending).unwrap_or_default(), status.message.unwrap_or_default());
        let detail = format!(
            "{} on {} at {seen}: {reason}: {message}",
            pod.name_any(),
            pod.node().unwrap_or("no node")
        );
        self.judge(self.cause(failed, &reason, &message), detail)
    }

    fn cause(
        &self,
        Failed { seen, pod, had_started, bound }: &Failed,
        reason: &str,
        message: &str,
    ) -> Option<(usize, Excuse)> {
        let killed = |kinds: &[Fault]| {
            self.faults.iter().rposition(|fault| {
                kinds.contains(&fault.kind)
                    && fault.target.as_deref() == pod.node()
                    && (fault.at..fault.at + RECOVERY).contains(seen)
            })
        };
        let runs = self.evidence.runs.iter().filter(|run| Some(&run.pod_uid) == pod.metadata.uid.as_ref());
        let runs: Vec<_> = runs.filter(|run| run.container != "init").collect();
        let has_init = order_of(pod).is_some_and(|order| self.evidence.orders[order].need.init.is_some());
        let has_no_plugin = NO_PLUGIN.iter().any(|words| message.contains(words));
        let is_turned_away = ["NodeAffinity", "OutOfvramshare.io/gpu-mem"].contains(&reason)
            || message.contains("vramshare: the pod needs");

        let (fault, excuse) = if !runs.is_empty() && runs.iter().all(|run| run.finished) {
            (killed(&[Fault::Kubelet]).filter(|_| !message.contains("vramshare: ")), Excuse::AlreadyFinished)
        } else if *had_started && !runs.is_empty() {
            (killed(&[Fault::Kubelet]).filter(|_| has_init && has_no_plugin), Excuse::InitContainer)
        } else if reason == "StartError" {
            (killed(&[Fault::Kubelet]), Excuse::KilledWhileStarting)
        } else if has_no_plugin {
            (killed(&[Fault::Agent, Fault::Kubelet]), Excuse::NoPlugin)
        } else {
            let scheduler = bound.and_then(|bound| self.outage_unnoticed(None, bound));
            let outage = scheduler.or_else(|| self.outage_unnoticed(pod.node(), *seen));
            (outage.filter(|_| is_turned_away), Excuse::StaleCache)
        };
        Some((fault?, excuse))
    }

    /// The outage after which a kubelet, or else the scheduler, had not yet listed nodes and pods again at `time`.
    fn outage_unnoticed(&self, node: Option<&str>, time: Timestamp) -> Option<usize> {
        self.faults.iter().rposition(|fault| {
            let has_listed = |kind| {
                let mut own = self.relists.iter().filter(|it| it.node.as_deref() == node && it.kind == kind);
                own.any(|it| fault.at < it.at && it.at + PRECISION < time)
            };
            fault.kind == Fault::ApiServer
                && (fault.at - PRECISION..fault.at + RELIST).contains(&time)
                && !KINDS.into_iter().all(has_listed)
        })
    }

    fn judge(&mut self, cause: Option<(usize, Excuse)>, detail: String) -> Finding {
        let Some((fault, excuse)) = cause else { return Finding { excuse: None, detail } };
        let (spent, (words, budget)) = (self.spent.entry((fault, excuse)).or_default(), excuse.describe());
        *spent += 1;
        let words = format!("{}; {words}", self.faults[fault].kind);
        match *spent <= budget {
            true => Finding { excuse: Some(words), detail },
            false => Finding {
                excuse: None,
                detail: format!("{detail} (past the budget of {budget} for: {words})"),
            },
        }
    }
}

#[cfg(test)]
#[path = "excuses_tests.rs"]
mod tests;
