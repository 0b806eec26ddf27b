//! The kinds of node that could be added to a cluster, for trying what they would change.

use itertools::Itertools;

use super::pool::HOSTNAME;
use crate::{
    Pool, Settings,
    api::{Card, GpuNode, feature},
    cluster::{Cluster, NodeFacts, NodeState, is_lasting},
    names::label,
    synthetic::SyntheticNode,
};

#[derive(Clone, Debug)]
pub struct NodeKind {
    /// As in `pool/t4` or `node/gpu-1`.
    pub name: String,
    facts: NodeFacts,
    cards: Vec<Card>,
}

impl NodeKind {
    /// Each pool, and for each model the largest of these nodes that is in no pool.
    pub fn all<'a>(
        cluster: &Cluster,
        settings: &Settings,
        nodes: impl Iterator<Item = &'a NodeState>,
    ) -> Vec<Self> {
        let nodes = nodes.filter(|node| !settings.pools.iter().any(|pool| pool.has(node)));
        let nodes = nodes.filter_map(|node| Some((node.spec()?.cards.first()?, node)));
        let largest = nodes
            .sorted_by_key(|(card, node)| (card.total_mib, &card.model, std::cmp::Reverse(node.rooms.len())))
            .dedup_by(|(a, _), (b, _)| a.model == b.model);
        let pools = settings.pools.iter().map(|pool| Self::of_pool(cluster, pool));
        pools.chain(largest.filter_map(|(_, node)| Self::like(node))).collect()
    }

    /// The node as it was when it was new, with its DaemonSets' pods.
    pub fn like(node: &NodeState) -> Option<Self> {
        let mut facts = node.facts.clone()?;
        facts.labels.retain(|key, _| !label::is_steering(key));
        facts.taints.retain(|taint| is_lasting(&taint.key));
        for daemon in node.bound.values().filter(|pod| pod.is_daemon) {
            facts.allocatable.remove(&daemon.resources);
            facts.max_pods = facts.max_pods.saturating_sub(1);
        }
        Some(Self { name: format!("node/{}", node.name), facts, cards: node.spec()?.cards.clone() })
    }

    /// It has the labels of a node that the pool has already, if there is one.
    pub fn of_pool(cluster: &Cluster, pool: &Pool) -> Self {
        let pool = Pool { model: pool.model_in(cluster).into(), ..pool.clone() };
        let mut facts = NodeFacts::of(&pool.node(String::new()).node());
        match cluster.nodes().filter(|node| pool.has(node)).find_map(Self::like) {
            Some(sample) => (facts.labels, facts.taints) = (sample.facts.labels, sample.facts.taints),
            None => {
                facts.labels = [("kubernetes.io/os".into(), "linux".into())].into();
                facts.taints = vec![Pool::taint()];
            }
        }
        pool.resources.iter().for_each(|(name, amount)| facts.allocatable.set(name, *amount));
        facts.labels.extend(pool.labels.clone().into_iter().chain(pool.node_selector.clone()));
        Self { name: format!("pool/{}", pool.name), facts, cards: pool.cards() }
    }

    /// As in "4 × Tesla T4".
    pub fn cards(&self) -> String {
        let models = self.cards.iter().map(|card| &card.model).dedup_with_count();
        models.map(|(count, model)| format!("{count} × {model}")).join(", ")
    }

    pub fn add_to(&self, cluster: &mut Cluster, nodes: usize) {
        let first = cluster.offers(None).len() + 1;
        for number in first..first + nodes {
            let name = format!("new-{number:04}");
            let cards = self.cards.iter().map(|card| (card.model.clone(), card.capacity_mib)).collect();
            let node = SyntheticNode { name, cpu_milli: 0, memory: Default::default(), max_pods: 0, cards };
            let mut spec = node.ledger().spec;
            spec.agent.features.extend(feature::OPTIONAL.map(String::from));
            spec.cards
                .iter_mut()
                .zip(&self.cards)
                .for_each(|(new, old)| (new.links, new.slice) = (old.links.clone(), old.slice.clone()));
            let mut facts = NodeFacts {
                cordoned: false,
                ready: true,
                has_plugin: true,
                is_published: true,
                ..self.facts.clone()
            };
            facts.labels.insert(HOSTNAME.into(), node.name.clone());
            cluster.change_reservations(&node.name, |state| {
                (state.facts, state.ledger) = (Some(facts), Some(GpuNode::new(&node.name, spec)));
            });
        }
    }
}

/// The least number up to `most` that `is_enough`, if any is.
pub fn fewest(most: usize, mut is_enough: impl FnMut(usize) -> bool) -> Option<usize> {
    let (mut too_few, mut enough) = (0, most.min(1));
    while !is_enough(enough) {
        (too_few, enough) = (Some(enough).filter(|tried| *tried < most)?, most.min(2 * enough));
    }
    while too_few + 1 < enough {
        let middle = too_few.midpoint(enough);
        *(if is_enough(middle) { &mut enough } else { &mut too_few }) = middle;
    }
    Some(enough)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_least_number_is_found_within_the_bound() {
        for least in 1..=20 {
            assert_eq!(super::fewest(13, |n| n >= least), Some(least).filter(|least| *least <= 13));
        }
    }
}
