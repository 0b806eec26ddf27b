//! The cluster after the changes that the user asks for, with the pods that then need a place.

use std::{path::Path, sync::Arc};

use anyhow::{Context, Result, anyhow, ensure};
use itertools::Itertools;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use vramshare_shared::{
    Timestamp,
    admission::charge_of,
    cluster::{PodFacts, QuotaUse},
    explain::{Answer, Question, World, admit},
    ledger::Placement,
    placement::host_for,
    pools::NodeKind,
    queue::WhatIf,
    synthetic,
    text::{count, quote, some_of},
};

use super::{
    files::{self, MAX_NODES},
    sheet::{MAX_ROWS, Sheet},
};
use crate::{
    connection::{Cluster, parse_name},
    explain::{Target, parse_target, world},
    objects::{node_of, owner_of},
};

#[derive(Clone, Debug, PartialEq)]
pub enum Removal {
    Node(String),
    Namespace(String),
    /// As `Kind/name`, in the chosen namespace.
    Owner(String),
}

impl Removal {
    pub fn parse(text: &str) -> Result<Self, String> {
        let (kind, name) = text.split_once('/').unwrap_or_default();
        match (kind.to_lowercase().as_str(), parse_target(text)) {
            ("node" | "nodes" | "no", _) => parse_name(name).map(Self::Node),
            ("namespace" | "namespaces" | "ns", _) => parse_name(name).map(Self::Namespace),
            ("pod" | "pods" | "po", _) => Ok(Self::Owner(format!("Pod/{}", parse_name(name)?))),
            (_, Ok(Target::Workload { kind, name })) => Ok(Self::Owner(format!("{}/{name}", kind.kind))),
            _ => Err("name the kind too, as in node/gpu-1, namespace/team-a or deploy/web".into()),
        }
    }

    fn takes(&self, pod: &Pod, namespace: &str) -> bool {
        let own = pod.metadata.namespace.as_deref();
        match self {
            Self::Node(node) => node_of(pod) == Some(node),
            Self::Namespace(name) => own == Some(name),
            Self::Owner(owner) => {
                own == Some(namespace) && [owner_of(pod), format!("Pod/{}", pod.name_any())].contains(owner)
            }
        }
    }
}

pub struct Scene {
    pub world: World,
    /// For the objects that name none.
    pub namespace: String,
    /// Beside those that wait in the cluster.
    pub pods: Vec<PodFacts>,
    /// As they were before any node was taken away.
    pub kinds: Vec<NodeKind>,
    pub notes: Vec<String>,
    pub now: Timestamp,
    /// The nodes that have been taken away, which can still be copied.
    removed: Vec<NodeKind>,
    /// Whether the cards' sizes are known.
    has_sizes: bool,
}

impl Scene {
    fn new(world: World, namespace: &str, has_sizes: bool) -> Self {
        let kinds = NodeKind::all(&world.index, &world.settings, world.index.nodes());
        let (pods, notes, removed) = Default::default();
        Self {
            world,
            namespace: namespace.into(),
            pods,
            kinds,
            notes,
            now: Timestamp::now(),
            removed,
            has_sizes,
        }
    }

    pub fn of_file(path: &Path, namespace: &str) -> Result<Self> {
        let (sheet, mut world) = (Sheet::open(path, &files::NODE_COLUMNS)?, World::default());
        files::nodes(&sheet)?.iter().for_each(|node| node.add_to(&mut world.index));
        let mut scene = Self::new(world, namespace, sheet.has("gpu_memory_mib"));
        scene.notes.extend(files::unread_columns(&sheet, &files::KNOWN_NODE_COLUMNS));
        Ok(scene)
    }

    pub async fn of_cluster(cluster: &Cluster, removals: &[Removal]) -> Result<Self> {
        let (mut gone, mut displaced, mut unused) = (Vec::new(), Vec::new(), removals.to_vec());
        let facts = |pod: &Pod| {
            let facts = PodFacts::of(pod);
            let taking =
                removals.iter().filter(|removal| removal.takes(pod, &cluster.namespace)).collect_vec();
            unused.retain(|removal| !taking.contains(&removal));
            if !taking.is_empty() {
                gone.push(facts.clone());
                let goes_on =
                    facts.sharing.is_some() && !facts.is_daemon && !facts.terminating && facts.end.is_none();
                if goes_on && taking.iter().all(|removal| matches!(removal, Removal::Node(_))) {
                    let mut again = Pod { status: None, ..pod.clone() };
                    again.spec.iter_mut().for_each(|spec| spec.node_name = None);
                    displaced.push(PodFacts::of(&again));
                }
            }
            facts
        };
        let (world, note) = world::read(cluster, facts).await?;
        let mut scene = Self::new(world, &cluster.namespace, true);
        (scene.pods, scene.notes) = (displaced, Vec::from_iter(note));
        let index = &scene.world.index;
        for removal in removals {
            match removal {
                Removal::Node(name) => {
                    let kind = index.node(name).and_then(NodeKind::like);
                    scene
                        .removed
                        .push(kind.with_context(|| format!("{name} is not a node with a vramshare agent"))?);
                }
                Removal::Namespace(name) => {
                    ensure!(index.namespace(name).is_some(), "there is no namespace {name}")
                }
                Removal::Owner(owner) => {
                    ensure!(
                        !unused.contains(removal),
                        "no pod in namespace {} belongs to {owner}",
                        scene.namespace
                    )
                }
            }
        }
        scene.remove_pods(&gone);
        for name in scene.removed.iter().filter_map(|kind| kind.name.strip_prefix("node/")) {
            scene.world.index.remove_ledger(name);
            scene.world.index.remove_node(name);
        }
        Ok(scene)
    }

    fn remove_pods(&mut self, pods: &[PodFacts]) {
        let mut what_if = WhatIf::new(&std::mem::take(&mut self.world.index), Default::default(), self.now);
        for pod in pods {
            what_if.remove(pod);
            let used = pod
                .sharing
                .as_ref()
                .filter(|_| pod.end.is_none())
                .map(|it| QuotaUse::of_pod(it.charged, &pod.resources));
            what_if.as_mut().change_quota_use(&pod.namespace, |all| all.minus(used.unwrap_or_default()));
        }
        self.world.index = std::mem::take(what_if.as_mut());
    }

    /// A workload's new pods replace those that it has.
    pub fn apply(&mut self, mut question: Question) -> Result<()> {
        self.world.assume(&mut question);
        for (position, workload) in question.workloads.iter().enumerate() {
            let name = format!("{} {}", workload.kind, workload.name);
            let own = self.world.index.pods().iter().filter(|pod| pod.end.is_none() && workload.owns(pod));
            let (own, displaced) = (own.map(|pod| PodFacts::clone(pod)).collect_vec(), self.pods.len());
            self.pods.retain(|pod| pod.is_proposed() || !workload.owns(pod));
            let replicas = workload.replicas_after(own.len() + displaced - self.pods.len());
            self.remove_pods(&own);
            let World { index, settings, .. } = &mut self.world;
            let admitted = admit(workload, index, settings, self.now, &mut Answer::default());
            let Some(pod) = admitted.map_err(|denial| anyhow!("{name} would be denied: {denial}"))? else {
                continue;
            };
            let Some(replicas) = replicas else {
                self.notes
                    .push(format!("{name} is left out; `kubectl vramshare explain -f` says where it fits"));
                continue;
            };
            ensure!(
                replicas <= MAX_ROWS - self.pods.len().min(MAX_ROWS),
                "a simulation adds at most {MAX_ROWS} pods"
            );
            let need = QuotaUse::of_pod(charge_of(index, &pod, None, settings), &pod.resources)
                .times(replicas as u64);
            let refusal = index.quotas().refusal(&pod.namespace, need);
            self.notes.extend(refusal.map(|why| format!("{name} also needs more quota: {why}")));
            index.change_quota_use(&pod.namespace, |used| used.plus(need));
            self.pods.extend((0..replicas).map(|number| pod.copy(format!("new{position}x{number}"))));
        }
        Ok(())
    }

    /// Those that ask for no GPU take their CPU and memory at once.
    pub fn add_pods(&mut self, path: &Path) -> Result<()> {
        let sheet = Sheet::open(path, &files::POD_COLUMNS)?;
        self.notes.extend(files::unread_columns(&sheet, &files::KNOWN_POD_COLUMNS));
        let (World { index, settings, .. }, mut unplaced) = (&mut self.world, 0);
        for pod in files::pods(&sheet, self.has_sizes)? {
            if pod.sharing.is_some() {
                self.pods.push(PodFacts { created: self.now, ..pod });
            } else if let Some(node) =
                host_for(index, &pod.resources, settings.policy).map(|node| node.name.clone())
            {
                synthetic::settle(index, pod, &Placement { node, cards: Default::default() });
            } else {
                unplaced += 1;
            }
        }
        self.notes.extend(
            (unplaced > 0).then(|| format!("there is no room for {} with no GPU", count(unplaced, "pod"))),
        );
        // A misspelt model would otherwise look like a lack of cards.
        let wanted = self.pods.iter().flat_map(|pod| &pod.sharing).flat_map(|it| &it.request.selector.models);
        let unknown =
            wanted.unique().filter(|it| !index.models().iter().any(|model| it.matches(&model.card.model)));
        let unknown = unknown.map(ToString::to_string).collect_vec();
        self.notes.extend(
            (!unknown.is_empty())
                .then(|| format!("pods name {}, which no node's model matches", some_of(&unknown))),
        );
        Ok(())
    }

    pub fn add_nodes(&mut self, name: &str, nodes: usize) -> Result<()> {
        let index = &mut self.world.index;
        let present = name.strip_prefix("node/").and_then(|name| NodeKind::like(index.node(name)?));
        let kind = self.kinds.iter().chain(&self.removed).find(|kind| kind.name == name).cloned().or(present);
        let known = self.kinds.iter().map(|kind| &kind.name).join(", ");
        let kind = kind.with_context(|| {
            format!("{} is no pool and no GPU node; there are, for example, {known}", quote(name))
        })?;
        ensure!(index.offers(None).len() + nodes <= MAX_NODES, "a cluster has at most {MAX_NODES} nodes");
        kind.add_to(index, nodes);
        Ok(())
    }

    /// All that need a place, in the queue's order.
    pub fn queue(&mut self) -> Vec<Arc<PodFacts>> {
        let index = &self.world.index;
        let waits = |pod: &&Arc<PodFacts>| {
            pod.id().is_some_and(|id| index.holders(id).is_empty())
                && pod.unbound().is_some_and(|it| !it.gated)
        };
        let pods = index.pods().unbound().filter(waits).cloned().chain(self.pods.drain(..).map(Arc::new));
        pods.sorted_by_key(|pod| (std::cmp::Reverse(pod.priority), pod.created)).collect()
    }
}
