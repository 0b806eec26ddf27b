//! The result of a simulation. These types are also its JSON and YAML.

use std::sync::Arc;

use itertools::Itertools;
use serde::Serialize;
use vramshare_shared::{
    Mib,
    cluster::{NodeState, PodFacts},
    pools::{NodeKind, fewest},
    queue::{Unplaced, WhatIf},
    text::{count, some_of},
};

use super::scene::Scene;
use crate::output::{Page, cell, gib};

/// Each reason costs a look at every node.
const MOST_REASONS: usize = 100;
/// Nodes are worked out for the first so many pods in the queue.
const MOST_TO_SERVE: usize = 2000;
const FEW: usize = 10;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    nodes: usize,
    cards: usize,
    capacity_mib: Mib,
    booked_mib: Mib,
    waiting_pods: usize,
    waiting: Vec<Waiting>,
    /// Any one of them.
    purchases: Vec<Purchase>,
    notes: Vec<String>,
}

/// Pods that are alike, or of one group.
#[derive(Serialize)]
struct Waiting {
    pods: Vec<String>,
    why: Option<String>,
}

#[derive(Serialize)]
struct Purchase {
    /// As `--add` takes it.
    kind: String,
    cards: String,
    nodes: usize,
    /// How many of the waiting pods would then have a place.
    serves: usize,
}

impl Report {
    pub fn of(mut scene: Scene) -> Self {
        let queue = scene.queue();
        let Scene { world, kinds, mut notes, now, .. } = scene;
        let mut after = WhatIf::new(&{ world.index }, world.settings.policy, now);
        let left = after.serve(queue);
        let waiting = left.iter().flat_map(|it| &it.pods).cloned().collect_vec();
        let first = &waiting[..waiting.len().min(MOST_TO_SERVE)];
        notes.extend(
            (first.len() < waiting.len())
                .then(|| format!("the nodes are for the first {MOST_TO_SERVE} waiting pods")),
        );
        let purchases = kinds.iter().filter_map(|kind| Purchase::of(kind, &after, first));
        let purchases = purchases.sorted_by_key(|it| std::cmp::Reverse(it.serves)).collect();

        let specs = || after.cluster().nodes().filter_map(NodeState::spec);
        Self {
            nodes: specs().count(),
            cards: specs().map(|spec| spec.cards.len()).sum(),
            capacity_mib: specs().flat_map(|spec| &spec.cards).map(|card| card.capacity_mib).sum(),
            booked_mib: after
                .cluster()
                .nodes()
                .flat_map(NodeState::reservations)
                .map(|held| held.total())
                .sum(),
            waiting_pods: waiting.len(),
            waiting: Waiting::all(&left, &after),
            purchases,
            notes,
        }
    }

    pub fn render(&self, page: &mut Page) {
        let (nodes, cards) = (count(self.nodes, "node"), count(self.cards, "card"));
        page.say(&format!(
            "{nodes}, {cards}: {} of {} GiB would be booked.",
            gib(self.booked_mib),
            gib(self.capacity_mib)
        ));
        page.say(&match self.waiting_pods {
            0 => "No pod would wait.".into(),
            pods => format!("{} would wait:", count(pods, "pod")),
        });
        let shown = if page.is_wide { usize::MAX } else { FEW };
        for Waiting { pods, why } in self.waiting.iter().take(shown) {
            let names = pods.iter().dedup_with_count();
            let names = names
                .map(|(n, name)| if n > 1 { format!("{name} ({n} pods)") } else { name.clone() })
                .collect_vec();
            page.wrap("  ", "    ", &if page.is_wide { names.join(", ") } else { some_of(&names) });
            why.iter().flat_map(|why| why.split("; ")).for_each(|clause| page.wrap("    ", "      ", clause));
        }
        if self.waiting.len() > shown {
            page.wrap("  ", "  ", "and more; -o wide lists them");
        }
        if self.waiting_pods > 0 {
            page.gap();
            page.say(match self.purchases.is_empty() {
                true => "More nodes of the present pools and models would serve none of them.",
                false => "The fewest nodes to add, of any one kind:",
            });
        }
        let rows = self.purchases.iter().map(|it| {
            let serves = format!("{} of {}", it.serves, self.waiting_pods.min(MOST_TO_SERVE));
            vec![cell(it.nodes), cell(&it.kind), cell(&it.cards), cell(serves)]
        });
        for line in page
            .table(&[">NODES", "LIKE", "CARDS", "PODS SERVED"], rows)
            .into_iter()
            .filter(|_| !self.purchases.is_empty())
        {
            page.row(&line);
        }
        page.notes(&self.notes);
    }
}

impl Waiting {
    fn all(left: &[Unplaced], after: &WhatIf) -> Vec<Self> {
        let shape = |(at, it): &(usize, &Unplaced)| {
            (it.pods[0].unbound().map(|it| it.shape), it.shortfall.as_ref().map(|_| *at))
        };
        let alike =
            left.iter().enumerate().into_group_map_by(shape).into_values().sorted_by_key(|all| all[0].0);
        let name = |pod: &Arc<PodFacts>| {
            [&pod.namespace, &pod.name].into_iter().filter(|it| !it.is_empty()).join("/")
        };
        let waiting = alike.enumerate().map(|(at, all)| {
            let first = all[0].1;
            let why = || {
                first
                    .shortfall
                    .iter()
                    .cloned()
                    .chain(after.refusal(first).map(|it| it.to_string()))
                    .join("; the next ")
            };
            Self {
                pods: all.iter().flat_map(|(_, it)| &it.pods).map(name).collect(),
                why: (at < MOST_REASONS).then(why),
            }
        });
        waiting.collect()
    }
}

impl Purchase {
    /// `None` if no number of such nodes would serve any of the pods.
    fn of(kind: &NodeKind, cluster: &WhatIf, pods: &[Arc<PodFacts>]) -> Option<Self> {
        let served_by = |nodes: usize| {
            let mut bought = cluster.clone();
            kind.add_to(bought.as_mut(), nodes);
            pods.len() - bought.serve(pods.iter().cloned()).iter().map(|it| it.pods.len()).sum::<usize>()
        };
        let serves = Some(served_by(pods.len())).filter(|serves| *serves > 0)?;
        let nodes = fewest(pods.len(), |nodes| served_by(nodes) >= serves)?;
        Some(Self { kind: kind.name.clone(), cards: kind.cards(), nodes, serves })
    }
}
