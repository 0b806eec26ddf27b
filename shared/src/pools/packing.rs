//! Packing the waiting pods onto nodes that do not exist yet: the largest first, each on the fullest cards that take it.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use itertools::Itertools;
use jiff::Timestamp;
use k8s_openapi::{api::core::v1::Toleration, apimachinery::pkg::api::resource::Quantity};

use super::{Placeholder, Requirements, Shunned, choose_but, pool::HOSTNAME};
use crate::{
    Mib, Pool, Settings,
    api::{Policy, feature},
    cluster::{Cluster, NodeState, PodFacts},
    ledger::Placement,
    placement::Picker,
    queue::{Waiters, largest_first},
};

/// The most nodes that one pool is asked for at once, and the most pods that are packed for it. More follow as those fill.
const MAX_NODES: usize = 64;
const MAX_PODS: usize = 1000;

#[derive(Clone, Debug, Default)]
pub struct Packing {
    pub placeholders: Vec<Placeholder>,
    /// By reservation id: the pool that is to grow for the pod, or why none will.
    pub pools: BTreeMap<String, Result<String, String>>,
}

/// A node that an autoscaler is to see in use: an imagined one, or an empty one on which a group will start.
#[derive(Clone)]
struct Bin<'a> {
    pool: &'a Pool,
    /// `None` for a node that exists.
    requirements: Option<Requirements>,
    /// Each with the positions of its cards.
    pods: Vec<(Arc<PodFacts>, Vec<usize>)>,
}

#[derive(Clone)]
struct Packer<'a> {
    trial: Cluster,
    settings: &'a Settings,
    /// By the pod's UID.
    shunned: &'a HashMap<String, Shunned>,
    now: Timestamp,
    /// By node name.
    bins: BTreeMap<String, Bin<'a>>,
    pools: BTreeMap<String, Result<String, String>>,
}

/// `waiting` are in the queue's order, and fit on no node that exists.
pub fn pack(
    cluster: &Cluster,
    waiting: &[Waiters],
    settings: &Settings,
    shunned: &HashMap<String, Shunned>,
    now: Timestamp,
) -> Packing {
    let mut packer = Packer {
        trial: cluster.clone(),
        settings,
        shunned,
        now,
        bins: BTreeMap::new(),
        pools: BTreeMap::new(),
    };
    let (mut pool_of_shape, mut counts) = (HashMap::new(), HashMap::new());
    let is_among_the_first = |waiters: &&Waiters| {
        let pod = &waiters.pods[0];
        let pool = || Some(&choose_but(cluster, pod, settings, &Shunned::new())?.ok()?.name);
        let pool = *pool_of_shape.entry(pod.unbound().map(|unbound| unbound.shape)).or_insert_with(pool);
        *counts.entry(pool).and_modify(|count| *count += 1).or_insert(1) <= MAX_PODS
    };
    let (groups, mut singles): (Vec<_>, Vec<_>) =
        waiting.iter().filter(is_among_the_first).partition(|waiters| waiters.needed > 1);
    groups.into_iter().for_each(|group| packer.add_group(group));
    let typical = settings.growing_pools().next().map_or(Mib::ZERO, |pool| pool.card_memory);
    singles.sort_by_key(|one| {
        let size = one.pods[0].sharing.as_ref().map(|it| (it.request.cards, it.request.amount.on(typical)));
        Reverse((one.pods[0].priority, size))
    });
    for pod in singles.iter().flat_map(|one| &one.pods) {
        let pool = packer.add(pod);
        packer.pools.insert(pod.id().unwrap_or_default().into(), pool);
    }

    let placeholders = packer.bins.values().enumerate().flat_map(|(number, bin)| {
        let requirements = bin.requirements.as_deref().unwrap_or_default();
        joined_by_cards(&bin.pods)
            .into_iter()
            .map(move |(pods, cards)| Placeholder::new(bin.pool, requirements, &pods, cards, number))
    });
    Packing { placeholders: Placeholder::named(placeholders), pools: packer.pools }
}

impl<'a> Packer<'a> {
    /// On the first model that will do.
    fn add_group(&mut self, group: &Waiters) {
        let models = self.settings.growing_pools().map(|pool| pool.model_in(&self.trial));
        let mut outcome = Err(String::new());
        for group in group.on_each_model(&self.trial, models) {
            outcome = outcome.or_else(|_| self.add_members(&group));
        }
        let outcome = outcome.transpose();
        self.pools.extend(group.pods.iter().filter_map(|pod| Some((pod.id()?.into(), outcome.clone()?))));
    }

    /// Part of a group may have room already. No node is bought unless all the members that it needs would then fit.
    /// Returns the name of the pool that grows, if one does.
    fn add_members(&mut self, group: &Waiters) -> Result<Option<String>, String> {
        let mut trial = self.clone();
        let results = largest_first(&group.pods)
            .into_iter()
            .map(|pod| trial.add_where_there_is_room(pod).map_or_else(|| trial.add(pod).map(Some), Ok));
        let (pools, failures): (Vec<_>, Vec<_>) = results.partition_result();
        if let Some(why) = failures.into_iter().next().filter(|_| pools.len() < group.needed) {
            return Err(why);
        }
        *self = trial;
        Ok(pools.into_iter().flatten().next())
    }

    /// An autoscaler would count an empty node that is there toward the other members' placeholders, so it gets some too.
    fn add_where_there_is_room(&mut self, pod: &Arc<PodFacts>) -> Option<Option<String>> {
        let imagined =
            self.bins.iter().filter(|(_, bin)| bin.requirements.is_some()).map(|(name, _)| name.as_str());
        let placement =
            Picker::new(&self.trial, pod, self.now)?.avoiding(imagined).pick_by(Policy::Pack, None)?;
        let node = self.trial.node(&placement.node)?;
        if let Some(pool) = self.settings.growing_pools().find(|pool| pool.has(node) && node.is_vacant()) {
            self.bins.insert(node.name.clone(), Bin { pool, requirements: None, pods: Vec::new() });
        }
        let cards = node.positions(&placement.cards).collect();
        self.hold(pod, pod, placement.node, cards);
        Some(None)
    }

    /// Returns the pool's name.
    fn add(&mut self, pod: &Arc<PodFacts>) -> Result<String, String> {
        let shunned = self.shunned.get(&pod.uid).cloned().unwrap_or_default();
        let pool =
            choose_but(&self.trial, pod, self.settings, &shunned).unwrap_or(Err("no pool grows".into()))?;
        let mut pools = self.settings.growing_pools().filter(|pool| !shunned.contains_key(&pool.name));
        let planned = pools.find_map(|pool| {
            let asked = pool.could_hold(&self.trial, pod, self.settings).ok();
            // A pod that asks for what no node has must not spoil the placeholder of others.
            let suits = |bin: &Bin| {
                bin.pool.name == pool.name
                    && asked.is_some()
                    && bin.requirements == asked
                    && bin.pods.first().is_some_and(|(other, _)| tolerations(pod) == tolerations(other))
            };
            let suitable = self.bins.iter().filter(|(_, bin)| suits(bin)).map(|(name, _)| name);
            Some((pool, self.best_fit(&for_imagined_nodes(pod, pool), suitable)?))
        });
        let (pool, (node, cards)) = match planned {
            Some(place) => place,
            None if self.bins.values().filter(|bin| bin.pool.name == pool.name).count() >= MAX_NODES => {
                return Err(format!("pool {} has been asked for {MAX_NODES} nodes already", pool.name));
            }
            None => {
                let requirements = pool.could_hold(&self.trial, pod, self.settings).ok();
                let (before, name) = (self.trial.clone(), self.imagine(pool));
                let Some(place) = self.best_fit(&for_imagined_nodes(pod, pool), [&name].into_iter()) else {
                    self.trial = before;
                    return Err(
                        "no pool could hold it (its affinity to other pods keeps it off a new node)".into()
                    );
                };
                self.bins.insert(name, Bin { pool, requirements, pods: Vec::new() });
                (pool, place)
            }
        };
        self.hold(pod, &Arc::new(for_imagined_nodes(pod, pool)), node, cards);
        Ok(pool.name.clone())
    }

    fn best_fit<'n>(
        &self,
        pod: &PodFacts,
        nodes: impl Iterator<Item = &'n String>,
    ) -> Option<(String, Vec<usize>)> {
        let nodes = nodes.filter_map(|name| self.trial.node(name));
        let (node, cards) = Picker::new(&self.trial, pod, self.now)?.best_fit(nodes, |_, _| true)?;
        Some((node.name.clone(), cards))
    }

    fn imagine(&mut self, pool: &Pool) -> String {
        let pool = Pool { model: pool.model_in(&self.trial).into(), ..pool.clone() };
        let synthetic = pool.node(format!("new node {:02}", self.bins.len()));
        let (mut node, mut ledger) = (synthetic.node(), synthetic.ledger());
        node.metadata.labels.get_or_insert_default().insert(HOSTNAME.into(), synthetic.name.clone());
        let declared =
            pool.resources.iter().map(|(name, amount)| (name.clone(), Quantity(amount.to_string())));
        node.status.get_or_insert_default().allocatable.get_or_insert_default().extend(declared);
        ledger.spec.agent.features.extend(feature::OPTIONAL.map(String::from));
        self.trial.apply_node(&node);
        self.trial.apply_ledger(ledger);
        synthetic.name
    }

    fn hold(&mut self, pod: &Arc<PodFacts>, in_trial: &Arc<PodFacts>, node: String, cards: Vec<usize>) {
        let (Some(spec), Some(sharing)) = (self.trial.node(&node).and_then(NodeState::spec), &pod.sharing)
        else {
            return;
        };
        let placement = Placement { cards: spec.shares(&cards, sharing.request.amount), node };
        self.trial.apply_pod(PodFacts::clone(in_trial));
        self.trial.hold(in_trial, &placement, self.now);
        self.bins.entry(placement.node).and_modify(|bin| bin.pods.push((pod.clone(), cards)));
    }
}

fn tolerations(pod: &PodFacts) -> Option<&[Toleration]> {
    pod.unbound().map(|unbound| &unbound.constraints.tolerations[..])
}

/// The pod without what its pool has settled, or its placeholder leaves to the autoscaler, or nobody can know of a
/// node that is not there: the pods in its zone.
fn for_imagined_nodes(pod: &PodFacts, pool: &Pool) -> PodFacts {
    let mut pod = pod.clone();
    pod.resources = pool.declared_of(&pod.resources);
    pod.anti_affinity.retain(|term| term.topology_key == HOSTNAME);
    for unbound in pod.sharing.iter_mut().flat_map(|sharing| &mut sharing.unbound) {
        let own = std::mem::take(&mut unbound.constraints);
        unbound.constraints.affinity =
            own.affinity.into_iter().filter(|term| term.topology_key == HOSTNAME).collect();
    }
    pod
}

/// The pods of each card, and how many cards that is: a pod that has several joins them.
fn joined_by_cards(pods: &[(Arc<PodFacts>, Vec<usize>)]) -> Vec<(Vec<&PodFacts>, usize)> {
    let mut sets: Vec<(Vec<&PodFacts>, Vec<usize>)> = Vec::new();
    for (pod, cards) in pods {
        let mut joined = (vec![&**pod], cards.clone());
        for (pods, cards) in sets.extract_if(.., |(_, others)| others.iter().any(|card| cards.contains(card)))
        {
            joined.0.extend(pods);
            joined.1.extend(cards);
        }
        sets.push(joined);
    }
    sets.into_iter().map(|(pods, cards)| (pods, cards.iter().unique().count())).collect()
}
