//! Why pods do not fit, in short, and without a look at every node for each of them.

use std::{cmp::Reverse, collections::HashMap, fmt};

use itertools::Itertools;

use super::{Picker, Reason, Refusal};
use crate::{
    api::{ConditionReason, Request},
    cluster::NodeState,
    ledger::Shortfall,
    text::{count, digest},
};

/// A [`Refusal`] that keeps, of the nodes with like reasons, only their number and the one closest to fitting.
#[derive(Clone, Debug)]
pub struct Summary {
    request: Request,
    groups: Vec<(usize, String, Reason)>,
}

impl Summary {
    pub(super) fn new(request: &Request) -> Self {
        Self { request: request.clone(), groups: Vec::new() }
    }

    pub(super) fn add(&mut self, node: &str, reason: Reason) {
        match self.groups.iter_mut().find(|(.., known)| known.is_like(&reason)) {
            Some((nodes, _, known)) if known.closeness() >= reason.closeness() => *nodes += 1,
            Some(group) => *group = (group.0 + 1, node.to_owned(), reason),
            None => self.groups.push((1, node.to_owned(), reason)),
        }
    }

    /// The reason for a pod's condition and events.
    pub fn code(&self) -> ConditionReason {
        let any = |is_meant: fn(&Reason) -> bool| self.groups.iter().any(|(.., reason)| is_meant(reason));
        match () {
            () if self.groups.is_empty() => ConditionReason::NoGpuNodes,
            () if any(|it| *it == Reason::UnreadableTicket) => ConditionReason::UnreadableTicket,
            () if any(|it| *it == Reason::SchedulerRefused) => ConditionReason::SchedulerRefused,
            () if any(Reason::is_full) => ConditionReason::NoRoom,
            () if any(|it| matches!(it, Reason::ModelQuota { .. })) => ConditionReason::OverQuota,
            () => ConditionReason::NoSuitableNode,
        }
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 5;
        write!(f, "needs {}", self.request)?;
        if self.groups.is_empty() {
            return f.write_str(Refusal::NO_NODES);
        }
        let groups =
            self.groups.iter().sorted_by_key(|(nodes, _, reason)| (!reason.is_full(), Reverse(*nodes)));
        for (nodes, node, reason) in groups.take(SHOWN) {
            match reason {
                Reason::Cards(Shortfall::Full { fitting: 0, free, index }) => {
                    write!(f, "; the largest free share is {free}, on {node}/{index}")?;
                }
                _ if *nodes == 1 => write!(f, "; node {node}: {reason}")?,
                _ => write!(f, "; node {node} and {}: {reason}", count(nodes - 1, "other"))?,
            }
        }
        if self.groups.len() > SHOWN {
            write!(f, "; and {}", count(self.groups.len() - SHOWN, "more reason"))?;
        }
        Ok(())
    }
}

/// For the requests that have found no place: which nodes are closed to them, whoever asks. It holds while room only shrinks.
///
/// A backlog has many workloads and few sizes, and in a full cluster nearly every node is closed.
#[derive(Default)]
pub struct ClosedNodes(HashMap<u64, Sifted>);

struct Sifted {
    closed: Summary,
    open: Vec<String>,
}

/// Why a pod does not fit, for its own namespace.
pub struct Refused {
    pub summary: Summary,
    /// The nodes on which a claim is in its way.
    pub claimed: Vec<String>,
}

impl ClosedNodes {
    /// `None` if the pod may fit.
    pub fn known(&self, picker: &Picker<'_>) -> Option<Refused> {
        if self.0.is_empty() {
            return None;
        }
        let sifted = self.0.get(&key(picker)?)?;
        Some(sifted.refuse(picker, sifted.reasons(picker).collect::<Option<Vec<_>>>()?))
    }

    /// For a pod that has found no place.
    pub fn learn(&mut self, picker: &Picker<'_>) -> Refused {
        let mut sifted = Sifted { closed: Summary::new(picker.request), open: Vec::new() };
        for node in picker.candidates() {
            match picker.has_cards(node) {
                Ok(_) => sifted.open.push(node.name.clone()),
                Err(reason) => sifted.closed.add(&node.name, reason),
            }
        }
        let refused = sifted.refuse(picker, sifted.reasons(picker).flatten());
        self.0.extend(key(picker).map(|key| (key, sifted)));
        refused
    }
}

impl Sifted {
    /// For each open node, why the pod does not fit there, or `None` if it does.
    fn reasons<'a>(
        &'a self,
        picker: &'a Picker<'_>,
    ) -> impl Iterator<Item = Option<(&'a NodeState, Reason)>> {
        let nodes = self.open.iter().filter_map(|name| picker.cluster.node(name));
        nodes.map(|node| Some((node, picker.check(node).err()?)))
    }

    fn refuse<'a>(
        &self,
        picker: &Picker<'_>,
        reasons: impl IntoIterator<Item = (&'a NodeState, Reason)>,
    ) -> Refused {
        let mut refused = Refused { summary: self.closed.clone(), claimed: Vec::new() };
        for (node, mut reason) in reasons {
            refused.claimed.extend(reason.is_claimed().then(|| node.name.clone()));
            reason.hide_others(&picker.pod.namespace);
            refused.summary.add(&node.name, reason);
        }
        refused
    }
}

/// A digest of all that [`Picker::has_cards`] reads of a pod. `None` for the few pods of which it reads more.
fn key(picker: &Picker<'_>) -> Option<u64> {
    let (pod, rules) = (picker.pod, &picker.unbound.constraints);
    let is_plain = pod.node.is_none()
        && !pod.has_unreadable_ticket
        && picker.volumes.is_empty()
        && picker.avoid.is_empty()
        && !picker.has_bars();
    let asks = (picker.request, &rules.node_selector, &rules.required_nodes, &rules.tolerations);
    is_plain.then(|| digest([format!("{asks:?}").as_str()]))
}
