//! What `explain` says of one pod or workload. These types are also its JSON and YAML.

use itertools::Itertools;
use serde::Serialize;
use vramshare_shared::{Mib, api::Shares, cluster::Cluster as Index, placement::Refusal, text::count};

use super::turn::Turn;
use crate::output::Page;

/// Longer lists are summed up, except with `-o wide`.
const FEW: usize = 4;

#[derive(Default, Serialize)]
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
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub recalls_loans: bool,
    /// The nodes that refuse it, grouped by cause. In each group the node closest to fitting is first.
    pub refusals: Vec<Vec<NodeRefusal>>,
    /// For a pod that does not fit now.
    pub turn: Option<Turn>,
    pub advice: Vec<Advice>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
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

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Place {
    pub node: String,
    pub cards: Vec<Share>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Share {
    pub index: u32,
    pub uuid: String,
    pub model: String,
    pub mib: Mib,
}

#[derive(Serialize)]
pub struct NodeRefusal {
    pub node: String,
    pub reason: String,
}

#[derive(PartialEq, Eq, Hash, Clone, Serialize)]
pub struct Advice {
    pub text: String,
    pub command: Option<String>,
}

impl Advice {
    pub fn new(text: impl Into<String>) -> Self {
        Self { text: text.into(), command: None }
    }

    pub fn run(text: impl Into<String>, command: impl Into<String>) -> Self {
        Self { text: text.into(), command: Some(command.into()) }
    }
}

impl Place {
    pub fn of(index: &Index, node: &str, shares: &Shares) -> Self {
        let cards = index.node(node).and_then(|node| node.spec()).into_iter().flat_map(|spec| &spec.cards);
        let cards = cards.filter_map(|card| {
            let mib = *shares.get(&card.uuid)?;
            Some(Share { index: card.index, uuid: card.uuid.clone(), model: card.model.clone(), mib })
        });
        Self { node: node.to_owned(), cards: cards.collect() }
    }
}

impl Answer {
    pub fn conclude(&mut self, verdict: Verdict, summary: impl Into<String>) {
        (self.verdict, self.summary) = (verdict, summary.into());
    }

    pub fn refused(&mut self, refusal: &Refusal) {
        let of = |(node, reason): &(String, _)| NodeRefusal {
            node: node.clone(),
            reason: ToString::to_string(reason),
        };
        self.refusals =
            refusal.groups().into_iter().map(|group| group.into_iter().map(of).collect()).collect();
    }

    pub fn render(&self, page: &mut Page) {
        let few = if page.is_wide { usize::MAX } else { FEW };
        let asks = self.request.as_deref().unwrap_or(if self.verdict == Verdict::NotSharing {
            "no GPU share"
        } else {
            "a GPU share"
        });
        page.say(&format!("{} {}/{} asks for {asks}.", self.kind, self.namespace, self.name));
        if self.replaces > 0 {
            page.say(&format!("It replaces the {} that it has now.", count(self.replaces, "pod")));
        }
        page.say(&self.summary);

        let places = self.places.iter().sorted().dedup_with_count().collect_vec();
        for (pods, Place { node, cards }) in places.iter().take(few) {
            let cards =
                cards.iter().map(|card| format!("{} on {node}/{} ({})", card.mib, card.index, card.model));
            let pods =
                if self.places.len() > 1 { format!("{}: ", count(*pods, "pod")) } else { String::new() };
            page.wrap("  ", "    ", &format!("{pods}{}", cards.format(", ")));
        }
        if places.len() > few {
            let more = places[few..].iter().map(|(pods, _)| pods).sum();
            page.wrap("  ", "  ", &format!("and {}; -o wide lists them", count(more, "more pod")));
        }
        self.warnings.iter().for_each(|warning| page.wrap("warning: ", "  ", warning));

        if !self.refusals.is_empty() {
            page.gap();
            page.say("Why each node refuses:");
        }
        for group in &self.refusals {
            let shown = if group.len() > few { 1 } else { few };
            for NodeRefusal { node, reason } in group.iter().take(shown) {
                page.wrap("  ", "    ", &format!("{node}: {reason}"));
            }
            if group.len() > shown {
                let others = count(group.len() - shown, "other node");
                page.wrap("    ", "    ", &format!("and {others} likewise, none closer; -o wide lists them"));
            }
        }
        self.turn.iter().for_each(|turn| turn.render(page));
        if !self.advice.is_empty() {
            page.gap();
            page.say("What would make it fit:");
        }
        for advice in &self.advice {
            page.wrap("  - ", "    ", &advice.text);
            advice.command.iter().for_each(|command| page.command("      ", command));
        }
    }
}
