//! What `explain` says of one pod or workload. These types are also its JSON and YAML.

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::{step::Step, turn::Turn};
use crate::{Mib, api::Shares, cluster::Cluster as Index, placement::Refusal};

#[derive(Default, Serialize, Deserialize)]
pub struct Answer {
    pub kind: String,
    pub namespace: String,
    pub name: String,
    pub request: Option<String>,
    pub verdict: Verdict,
    pub summary: String,
    /// How many pods it has already, whose room it is taken to get.
    pub replaces: usize,
    /// One for each pod that has a place.
    pub places: Vec<Place>,
    /// Whether some of those places have been lent to other pods.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub recalls_loans: bool,
    /// The nodes that refuse it, grouped by cause. In each group the node closest to fitting is first.
    pub refusals: Vec<Vec<NodeRefusal>>,
    /// For a pod that does not fit now.
    pub turn: Option<Turn>,
    pub advice: Vec<Advice>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Verdict {
    #[default]
    NotSharing,
    Fits,
    Waits,
    Denied,
    Reserved,
    Started,
    Finished,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Place {
    pub node: String,
    pub cards: Vec<Share>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Share {
    pub index: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slice: Option<u32>,
    pub uuid: String,
    pub model: String,
    pub mib: Mib,
}

#[derive(Serialize, Deserialize)]
pub struct NodeRefusal {
    pub node: String,
    pub reason: String,
}

#[derive(PartialEq, Eq, Hash, Clone, Serialize, Deserialize)]
pub struct Advice {
    pub text: String,
    pub command: Option<String>,
    /// Together they give the pod its place. Empty where the advice is only the next thing to do.
    pub steps: Vec<Step>,
}

impl Advice {
    pub fn new(text: impl Into<String>) -> Self {
        Self { text: text.into(), command: None, steps: Vec::new() }
    }

    pub fn run(text: impl Into<String>, command: impl Into<String>) -> Self {
        Self { text: text.into(), command: Some(command.into()), steps: Vec::new() }
    }

    pub(super) fn of_steps(steps: Vec<Step>, is_for_operator: bool) -> Self {
        let command = steps.iter().find_map(Step::command).filter(|_| is_for_operator);
        let mut text =
            format!("{}{}", steps.iter().format(", and "), if command.is_some() { ':' } else { '.' });
        text.get_mut(..1).into_iter().for_each(str::make_ascii_uppercase);
        Self { text, command, steps }
    }
}

impl Place {
    pub fn of(index: &Index, node: &str, shares: &Shares) -> Self {
        let cards = index.node(node).and_then(|node| node.spec()).into_iter().flat_map(|spec| &spec.cards);
        let cards = cards.filter_map(|card| {
            let mib = *shares.get(&card.uuid)?;
            Some(Share {
                index: card.index,
                slice: card.name().slice,
                uuid: card.uuid.clone(),
                model: card.model.clone(),
                mib,
            })
        });
        Self { node: node.to_owned(), cards: cards.collect() }
    }
}

impl Answer {
    pub fn conclude(&mut self, verdict: Verdict, summary: impl Into<String>) {
        (self.verdict, self.summary) = (verdict, summary.into());
    }

    pub(super) fn refused(&mut self, refusal: &Refusal, tenant: Option<&str>) {
        let refusal = tenant.into_iter().fold(refusal.clone(), Refusal::for_tenant);
        let of = |(node, reason): &(String, _)| NodeRefusal {
            node: node.clone(),
            reason: ToString::to_string(reason),
        };
        self.refusals =
            refusal.groups().into_iter().map(|group| group.into_iter().map(of).collect()).collect();
    }
}
