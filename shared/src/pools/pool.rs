//! Whether a node of a pool could hold a pod.

use std::collections::BTreeMap;

use itertools::Itertools;
use k8s_openapi::api::core::v1::{NodeSelectorRequirement, NodeSelectorTerm, Taint};

use crate::{
    Mib, Pool, Settings, Timestamp,
    api::{Card, GpuNodeSpec},
    cluster::{Cluster, Labels, NodeState, PodFacts, Reach, Resources, term_matches},
    ledger::choose_cards,
    names::{POOL_TAINT, label},
    placement::{Picker, Reason},
    synthetic::SyntheticNode,
    text::shorten,
};

pub(super) const HOSTNAME: &str = "kubernetes.io/hostname";
/// An autoscaler knows the labels under these domains, such as zones and instance types, and we need not.
const WELL_KNOWN: [&str; 9] = [
    "kubernetes.io",
    "k8s.io",
    "karpenter.sh",
    "k8s.aws",
    "amazonaws.com",
    "csi.aws.com",
    "azure.com",
    "gke.io",
    "cloud.google.com",
];
/// The kubelet's default.
const MAX_PODS: u64 = 110;

/// What a pod asks of the labels that are left to the autoscaler.
pub type Requirements = Vec<NodeSelectorRequirement>;

/// By name, the pools that could not deliver a node for one pod, and when that showed.
pub type Shunned = BTreeMap<String, Timestamp>;

/// A node of a pool, whose `labels` meet the `requirements`.
#[derive(Clone)]
struct Template {
    labels: Labels,
    requirements: Requirements,
}

/// The first pool that could hold the pod, or why none could. `None` where no pool grows.
pub fn choose<'a>(
    cluster: &Cluster,
    pod: &PodFacts,
    settings: &'a Settings,
) -> Option<Result<&'a Pool, String>> {
    choose_but(cluster, pod, settings, &Shunned::new())
}

/// As [`choose`], past the pools that have failed the pod.
pub fn choose_but<'a>(
    cluster: &Cluster,
    pod: &PodFacts,
    settings: &'a Settings,
    shunned: &Shunned,
) -> Option<Result<&'a Pool, String>> {
    let (mut refusals, picker) = (Vec::new(), Picker::new(cluster, pod, Timestamp::UNIX_EPOCH));
    for pool in settings.growing_pools().filter(|pool| !shunned.contains_key(&pool.name)) {
        let bar = picker.as_ref().and_then(|picker| picker.bar("", 0, &pool.card(cluster)));
        match pool.could_hold(cluster, pod, settings).and_then(|_| bar.map_or(Ok(()), Err)) {
            Ok(()) => return Some(Ok(pool)),
            Err(reason) => refusals.push(format!("{}: {reason}", pool.name)),
        }
    }
    (!refusals.is_empty())
        .then(|| Err(shorten(&format!("no pool could hold it ({})", refusals.join(", ")), 300)))
}

impl Pool {
    pub fn has(&self, node: &NodeState) -> bool {
        node.facts.as_ref().is_some_and(|facts| self.selects(&facts.labels))
    }

    pub fn selects(&self, labels: &Labels) -> bool {
        self.node_selector.iter().all(|(key, value)| labels.get(key) == Some(value))
    }

    /// As its nodes' agents name it, if it has any. The chart's values may abbreviate it.
    pub fn model_in<'a>(&'a self, cluster: &'a Cluster) -> &'a str {
        let mut cards =
            cluster.nodes().filter(|node| self.has(node)).filter_map(|node| node.spec()?.cards.first());
        cards.next().map_or(&self.model, |card| &card.model)
    }

    pub fn card(&self, cluster: &Cluster) -> Card {
        Card { model: self.model_in(cluster).into(), capacity_mib: self.card_memory, ..Default::default() }
    }

    /// A card's total is not declared. It is a whole number of GiB on most, of which the driver keeps less than one.
    pub fn cards(&self) -> Vec<Card> {
        let (capacity_mib, total_mib) =
            (self.card_memory, Mib::new(self.card_memory.get().next_multiple_of(1024)));
        (0..self.cards.into())
            .map(|index| Card {
                index,
                model: self.model.clone(),
                capacity_mib,
                total_mib,
                ..Default::default()
            })
            .collect()
    }

    pub(super) fn node(&self, name: String) -> SyntheticNode {
        SyntheticNode {
            name,
            cpu_milli: self.cpu_milli.unwrap_or(1 << 40),
            memory: self.memory.unwrap_or(Mib::new(1 << 40)),
            max_pods: MAX_PODS,
            cards: vec![(self.model.clone(), self.card_memory); self.cards.into()],
        }
    }

    pub fn taint() -> Taint {
        Taint {
            key: POOL_TAINT.into(),
            value: Some("true".into()),
            effect: "NoSchedule".into(),
            time_added: None,
        }
    }

    /// Without those that it does not declare. Nothing says how much of them a new node has, and an autoscaler buys no
    /// node for a resource that it does not expect there.
    pub(super) fn declared_of(&self, resources: &Resources) -> Resources {
        let other =
            resources.other.iter().filter(|(name, _)| self.resources.contains_key(name)).cloned().collect();
        Resources { other, ..*resources }
    }

    fn declares(&self, key: &str) -> bool {
        self.labels.contains_key(key) || self.node_selector.contains_key(key)
    }

    /// Whether an empty node would take the pod, by all that does not depend on other pods.
    pub fn could_hold(
        &self,
        cluster: &Cluster,
        pod: &PodFacts,
        settings: &Settings,
    ) -> Result<Requirements, Reason> {
        let request = &pod.sharing.as_ref().ok_or(Reason::NoNode)?.request;
        let spec = GpuNodeSpec { cards: self.cards(), ..Default::default() };
        let rooms = spec.rooms();
        choose_cards(&spec.cards, &rooms, request, |_| 0)
            .ok_or_else(|| Reason::Cards(spec.shortfall(&rooms, request)))?;
        let node = self.node(String::new());
        let size = Resources {
            cpu_milli: node.cpu_milli,
            memory_bytes: node.memory.bytes(),
            other: self.resources.clone().into_iter().collect(),
        };
        if let Some((name, need, free)) =
            self.declared_of(&pod.resources).lacking(&size, &Resources::default())
        {
            return Err(Reason::Resource { name: name.to_owned(), need, free });
        }
        self.admits(cluster, pod, settings)
    }

    /// By its labels and its taint alone. A node is given the labels that the pod and its volumes need, where it is free to
    /// have them.
    pub fn admits(
        &self,
        cluster: &Cluster,
        pod: &PodFacts,
        settings: &Settings,
    ) -> Result<Requirements, Reason> {
        let constraints = &pod.unbound().ok_or(Reason::NoNode)?.constraints;
        if !constraints.tolerates(&Self::taint()) {
            return Err(Reason::Taint(POOL_TAINT.into()));
        }
        let declared =
            self.labels.iter().chain(&self.node_selector).map(|(key, value)| (key.clone(), value.clone()));
        let node = Template {
            labels: declared.chain([(label::ENABLED.into(), "true".into())]).collect(),
            requirements: Vec::new(),
        };
        let selector = constraints.node_selector.iter().map(|(key, value)| is_in(key, value)).collect_vec();
        let selector = (!selector.is_empty())
            .then(|| vec![NodeSelectorTerm { match_expressions: Some(selector), match_fields: None }]);
        let meet = |node: Template, terms: &[NodeSelectorTerm]| {
            terms.iter().find_map(|term| node.clone().meet(term, settings))
        };
        let mut own = selector.iter().chain(&constraints.required_nodes);
        let mut node = own.try_fold(node, |node, terms| meet(node, terms)).ok_or(Reason::Selector)?;
        for (claim, reach) in cluster.volumes().reaches(&pod.namespace, constraints) {
            let Reach(terms) = reach.ok_or_else(|| Reason::ClaimNotReady(claim.into()))?;
            if !terms.is_empty() {
                node = meet(node, &terms).ok_or_else(|| Reason::VolumeElsewhere(claim.into()))?;
            }
        }
        Ok(node.requirements)
    }
}

impl Template {
    /// A label that any pool declares tells the pools apart, and so is not left to the autoscaler.
    fn meet(mut self, term: &NodeSelectorTerm, settings: &Settings) -> Option<Self> {
        let is_free = |rule: &&NodeSelectorRequirement| {
            let domain = rule.key.split_once('/').map_or("", |(domain, _)| domain);
            WELL_KNOWN.iter().any(|known| domain.ends_with(known))
                && rule.key != HOSTNAME
                && !settings.pools.iter().any(|pool| pool.declares(&rule.key))
        };
        for rule in term.match_expressions.iter().flatten().filter(is_free) {
            let first = rule.values.iter().flatten().next().cloned();
            let beside =
                |step: i64| Some(first.as_ref()?.parse::<i64>().ok()?.checked_add(step)?.to_string());
            let value = match rule.operator.as_str() {
                "In" => first.clone(),
                "Exists" => Some(String::new()),
                "Gt" => beside(1),
                "Lt" => beside(-1),
                _ => None,
            };
            if let Some(value) = value {
                self.labels.entry(rule.key.clone()).or_insert(value);
            }
            if !self.requirements.contains(rule) {
                self.requirements.push(rule.clone());
            }
        }
        let earlier =
            NodeSelectorTerm { match_expressions: Some(self.requirements.clone()), match_fields: None };
        let meets = |term| term_matches(term, "", &self.labels);
        (meets(term) && (self.requirements.is_empty() || meets(&earlier))).then_some(self)
    }
}

fn is_in(key: &str, value: &str) -> NodeSelectorRequirement {
    NodeSelectorRequirement { key: key.into(), operator: "In".into(), values: Some(vec![value.into()]) }
}
