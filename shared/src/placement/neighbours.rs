//! The rules that depend on where other pods are: pod affinity, anti-affinity and topology spread.
//!
//! They are counted once for each placement, by topology domain, and then looked up for each node.

use std::collections::{BTreeMap, BTreeSet};

use super::Reason;
use crate::cluster::{Cluster, Constraints, Labels, NodeState, PodFacts, PodTerm, Spread};

/// The pods on a node or on their way there, by a reservation or an earlier claim, `pod` aside. A reservation whose pod
/// has not appeared yet stands for a twin of `pod` if the two have the same owner, which is how replicas created together
/// see each other.
pub(super) fn company<'a>(
    cluster: &'a Cluster,
    node: &'a NodeState,
    pod: &'a PodFacts,
) -> impl Iterator<Item = &'a PodFacts> {
    let twins =
        node.unseen.iter().filter(|held| held.owner == pod.owner && Some(held.id.as_str()) != pod.id());
    node.occupants()
        .filter(|other| other.id().is_none() || other.id() != pod.id())
        .chain(twins.map(move |_| pod))
        .chain(cluster.claimants_ahead(node, pod))
}

/// How many of some pods are in each domain of one topology key.
struct Tally<'a> {
    key: &'a str,
    domains: BTreeMap<&'a str, i64>,
}

impl<'a> Tally<'a> {
    fn new(
        cluster: &'a Cluster,
        nodes: impl Iterator<Item = &'a NodeState>,
        pod: &'a PodFacts,
        term: &'a PodTerm,
        counts: impl Fn(&PodFacts) -> bool,
    ) -> Self {
        let mut domains = BTreeMap::new();
        for node in nodes {
            if let Some(domain) = node.facts.as_ref().and_then(|facts| facts.labels.get(&term.topology_key)) {
                *domains.entry(domain.as_str()).or_default() +=
                    company(cluster, node, pod).filter(|p| counts(p)).count() as i64;
            }
        }
        Self { key: &term.topology_key, domains }
    }

    /// `None` on a node that lacks the key.
    fn at(&self, node: &Labels) -> Option<i64> {
        node.get(self.key).map(|domain| self.domains.get(domain.as_str()).copied().unwrap_or(0))
    }
}

pub(super) struct Neighbours<'a> {
    /// Each with the fewest matching pods that a node's domain must have.
    affinity: Vec<(Tally<'a>, i64)>,
    anti_affinity: Vec<Tally<'a>>,
    /// Keys and domains where another pod's anti-affinity selects this one.
    repelled: BTreeSet<(&'a str, &'a str)>,
    /// Each with the most matching pods that a node's domain may have.
    spread: Vec<(Tally<'a>, i64)>,
    preferred: Vec<(Tally<'a>, i64)>,
}

impl<'a> Neighbours<'a> {
    pub(super) fn new(cluster: &'a Cluster, pod: &'a PodFacts, constraints: &'a Constraints) -> Self {
        let selects = |term: &PodTerm, other: &PodFacts| term.selects(other, cluster);
        let tally =
            |term: &'a PodTerm| Tally::new(cluster, cluster.nodes(), pod, term, |other| selects(term, other));

        // As in the scheduler, one pod must match all the terms, and the first of a self-affine set may go anywhere.
        let matches_all = |other: &PodFacts| constraints.affinity.iter().all(|term| selects(term, other));
        let affinity: Vec<_> = constraints
            .affinity
            .iter()
            .map(|t| Tally::new(cluster, cluster.nodes(), pod, t, matches_all))
            .collect();
        let is_first =
            matches_all(pod) && affinity.iter().all(|tally| tally.domains.values().all(|n| *n == 0));

        let mut repelled = BTreeSet::new();
        let will_repel =
            |node: &&NodeState| cluster.claimants_ahead(node, pod).any(|it| !it.anti_affinity.is_empty());
        for node in cluster.repelling_nodes().chain(cluster.claimed_nodes().filter(will_repel)) {
            for term in company(cluster, node, pod)
                .flat_map(|other| &other.anti_affinity)
                .filter(|term| selects(term, pod))
            {
                let domain = node.facts.as_ref().and_then(|facts| facts.labels.get(&term.topology_key));
                repelled.extend(domain.map(|domain| (term.topology_key.as_str(), domain.as_str())));
            }
        }

        let mut preferred: Vec<_> =
            constraints.preferred_pods.iter().map(|(weight, t)| (tally(t), *weight)).collect();
        let mut spread = Vec::new();
        for rule in &constraints.spread {
            let nodes = cluster.nodes().filter(|node| is_in_spread(node, rule, constraints));
            let tally = Tally::new(cluster, nodes, pod, &rule.term, |other| {
                !other.terminating && selects(&rule.term, other)
            });
            if rule.required {
                let fewest = tally.domains.values().min().filter(|_| tally.domains.len() >= rule.min_domains);
                let most = fewest.copied().unwrap_or(0) + rule.max_skew - i64::from(selects(&rule.term, pod));
                spread.push((tally, most));
            } else {
                preferred.push((tally, -100));
            }
        }
        Self {
            affinity: affinity.into_iter().map(|tally| (tally, i64::from(!is_first))).collect(),
            anti_affinity: pod.anti_affinity.iter().map(tally).collect(),
            repelled,
            spread,
            preferred,
        }
    }

    pub(super) fn allow(&self, node: &Labels) -> Result<(), Reason> {
        if !self.affinity.iter().all(|(tally, fewest)| tally.at(node).is_some_and(|pods| pods >= *fewest)) {
            return Err(Reason::PodAffinity);
        }
        let is_repelled =
            self.repelled.iter().any(|(key, domain)| node.get(*key).is_some_and(|own| own == domain));
        if is_repelled || self.anti_affinity.iter().any(|tally| tally.at(node).is_some_and(|pods| pods > 0)) {
            return Err(Reason::PodAntiAffinity);
        }
        match self.spread.iter().find(|(tally, most)| tally.at(node).is_none_or(|pods| pods > *most)) {
            Some((tally, _)) => Err(Reason::Spread(tally.key.to_owned())),
            None => Ok(()),
        }
    }

    pub(super) fn has_preferences(&self) -> bool {
        !self.preferred.is_empty()
    }

    pub(super) fn preference(&self, node: &Labels) -> i64 {
        self.preferred.iter().map(|(tally, weight)| weight * tally.at(node).unwrap_or(0)).sum()
    }
}

/// Whether a node's domain takes part in a spread rule.
fn is_in_spread(node: &NodeState, rule: &Spread, constraints: &Constraints) -> bool {
    node.facts.as_ref().is_some_and(|facts| {
        let mut alike = constraints.spread.iter().filter(|other| other.required == rule.required);
        alike.all(|other| facts.labels.contains_key(&other.term.topology_key))
            && (!rule.honours_affinity || constraints.selects(&node.name, &facts.labels))
            && (!rule.honours_taints || constraints.barred_by(&facts.taints).is_none())
    })
}
