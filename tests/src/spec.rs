//! What a cluster should consist of.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};
use nvml_sim::{Card, Driver};

use crate::host::cache::{DEFAULT_KUBERNETES, full_version};

/// The label that gives a node an agent, and opts a namespace in.
pub const ENABLED_LABEL: &str = "vramshare.io/enabled";

/// The label whose value names a node's pool.
pub const POOL_LABEL: &str = "gpu-pool";

/// A cluster's configuration. Tests with equal specs can share a cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClusterSpec {
    pub(crate) nodes: Vec<NodeSpec>,
    pub(crate) values: Vec<String>,
    pub(crate) kubernetes: String,
    pub(crate) install: bool,
    pub(crate) release: bool,
    pub(crate) commit: Option<String>,
    pub(crate) flags: Vec<(String, String)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeSpec {
    pub name: String,
    pub driver: Driver,
    pub labels: BTreeMap<String, String>,
    pub kubelet_flags: Vec<String>,
    /// Further folders of the host that it sees, read-only.
    pub host_folders: Vec<PathBuf>,
}

impl ClusterSpec {
    /// These nodes, with vramshare installed. `VRAMSHARE_DEV_KUBERNETES` overrides the default version, and
    /// `VRAMSHARE_DEV_AT` names a commit for [`Self::at`].
    pub fn new(nodes: impl IntoIterator<Item = NodeSpec>) -> Self {
        Self {
            nodes: nodes.into_iter().collect(),
            values: Vec::new(),
            kubernetes: std::env::var("VRAMSHARE_DEV_KUBERNETES").unwrap_or(DEFAULT_KUBERNETES.into()),
            install: true,
            release: false,
            commit: std::env::var("VRAMSHARE_DEV_AT").ok(),
            flags: Vec::new(),
        }
    }

    /// Nodes `a` and `b`, each with two cards of 16 GiB. Prefer it: every other spec costs another cluster.
    pub fn standard() -> Self {
        Self::new(["a", "b"].map(|name| NodeSpec::new(name).cards(2, "Tesla T4", 16384)))
    }

    /// A chart value, as `KEY=VALUE` for helm's `--set`.
    pub fn set(mut self, value: impl Into<String>) -> Self {
        self.values.push(value.into());
        self
    }

    /// Declares the only pool, whose nodes are like this one. See [`NodeSpec::in_pool`].
    pub fn pool(self, node: &NodeSpec) -> Self {
        let (name, cards) = (&node.labels[POOL_LABEL], &node.driver.cards);
        let fields = [
            format!("name={name}"),
            format!("nodeSelector.{POOL_LABEL}={name}"),
            format!("model={}", cards[0].model),
            format!("cardMemory={}Mi", cards[0].mib),
            format!("cards={}", cards.len()),
            "cpu=2".into(),
            "memory=8Gi".into(),
        ];
        fields.iter().fold(self, |spec, field| spec.set(format!("autoscaling.pools[0].{field}")))
    }

    pub fn kubernetes(mut self, version: &str) -> Self {
        self.kubernetes = full_version(version).unwrap_or(version).into();
        self
    }

    /// Leaves the chart out. The nodes still hold its image, for [`crate::Cluster::install`].
    pub fn without_install(mut self) -> Self {
        self.install = false;
        self
    }

    /// Runs that commit's programs and chart in place of this checkout's.
    pub fn at(mut self, commit: &str) -> Self {
        self.commit = Some(commit.into());
        self
    }

    /// Whether to build the product with optimisations.
    pub fn release(mut self, release: bool) -> Self {
        self.release = release;
        self
    }

    /// One more flag for a program of the control plane, such as `kube-apiserver`.
    pub fn flag(mut self, program: &str, flag: &str) -> Self {
        self.flags.push((program.into(), flag.into()));
        self
    }

    pub(crate) fn check(&self) -> Result<()> {
        let mut names = BTreeSet::new();
        for node in &self.nodes {
            ensure!(names.insert(&node.name), "two nodes are named `{}`; give each its own name", node.name);
        }
        full_version(&self.kubernetes).map(drop)
    }
}

impl NodeSpec {
    /// A node with no cards and no agent.
    pub fn new(name: &str) -> Self {
        Self {
            name: name.into(),
            driver: Driver::new(Vec::new()),
            labels: BTreeMap::new(),
            kubelet_flags: Vec::new(),
            host_folders: Vec::new(),
        }
    }

    /// Adds cards, and labels the node for an agent.
    pub fn cards(mut self, count: usize, model: &str, mib: u64) -> Self {
        for _ in 0..count {
            let slot = self.driver.cards.len() as u8;
            self.driver.cards.push(Card::new(&self.name, slot, model, mib));
        }
        self.label(ENABLED_LABEL, "true")
    }

    /// Adds one card with these MIG slices. See [`Driver::split`].
    pub fn split_card(self, model: &str, mib: u64, profiles: &str) -> Result<Self> {
        let (position, mut node) = (self.driver.cards.len(), self.cards(1, model, mib));
        node.driver.split(position, profiles).map_err(Error::msg)?;
        Ok(node)
    }

    /// Changes the driver that the node starts with.
    pub fn driver(mut self, edit: impl FnOnce(&mut Driver)) -> Self {
        edit(&mut self.driver);
        self
    }

    pub fn label(mut self, key: &str, value: &str) -> Self {
        self.labels.insert(key.into(), value.into());
        self
    }

    /// Takes away the label that [`Self::cards`] gave.
    pub fn without_agent(mut self) -> Self {
        self.labels.remove(ENABLED_LABEL);
        self
    }

    /// Gives it the label and the taint of a pool's node.
    pub fn in_pool(self, pool: &str) -> Self {
        self.label(POOL_LABEL, pool).kubelet_flag("--register-with-taints=vramshare.io/pool=true:NoSchedule")
    }

    pub fn kubelet_flag(mut self, flag: &str) -> Self {
        self.kubelet_flags.push(flag.into());
        self
    }

    /// Whether an install should end with this node ready for sharing pods.
    pub(crate) fn offers_cards(&self) -> bool {
        let usable = self.driver.cards.iter().any(|card| !card.lost && !card.mig);
        self.labels.contains_key(ENABLED_LABEL) && self.driver.loaded && usable
    }
}

/// `NAME=MODEL:MIB[/PROFILE+PROFILE…][,MODEL:MIB…]`, or `NAME` alone for a node without cards.
impl FromStr for NodeSpec {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, cards) = text.split_once('=').map_or((text, None), |(name, cards)| (name, Some(cards)));
        let plain = |letter: char| letter.is_ascii_lowercase() || letter.is_ascii_digit();
        ensure!(
            name.len() <= 63
                && name.starts_with(plain)
                && name.ends_with(plain)
                && name.chars().all(|letter| plain(letter) || "-.".contains(letter)),
            "`{name}` is not a node name; use lower-case letters, digits and dashes, as in a=Tesla-T4:15360"
        );
        let mut node = Self::new(name);
        for card in cards.into_iter().flat_map(|cards| cards.split(',')) {
            let (card, profiles) = card.split_once('/').unwrap_or((card, ""));
            let (model, mib) = card
                .rsplit_once(':')
                .and_then(|(model, mib)| Some((model, mib.parse::<u32>().ok()?)))
                .filter(|(model, mib)| !model.is_empty() && *mib > 0)
                .with_context(|| format!("`{card}` is not a card; write MODEL:MIB, as in Tesla-T4:15360"))?;
            node = node.split_card(model, mib.into(), profiles)?;
        }
        ensure!(node.driver.cards.len() <= 64, "node {name} has more than the 64 cards that a node can hold");
        Ok(node)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_argument_gives_cards_in_order() {
        let node: NodeSpec = "a=Tesla-T4:15360,NVIDIA A10:23028".parse().unwrap();
        assert_eq!(node, NodeSpec::new("a").cards(1, "Tesla-T4", 15360).cards(1, "NVIDIA A10", 23028));
        assert!(node.offers_cards());
        assert!(!"plain".parse::<NodeSpec>().unwrap().offers_cards());
    }

    #[test]
    fn a_malformed_node_argument_is_refused_with_an_example() {
        for text in ["", "A=T4:1", "a=", "a=T4", "a=T4:0", "a=T4:-1", "a=:5", "a=T4:16Gi", "a=T4:1,"] {
            let error = text.parse::<NodeSpec>().unwrap_err().to_string();
            assert!(error.contains("Tesla-T4:15360"), "{text}: {error}");
        }
    }

    #[test]
    fn two_nodes_of_one_name_are_refused() {
        let error = ClusterSpec::new([NodeSpec::new("a"), NodeSpec::new("a")]).check().unwrap_err();
        assert!(error.to_string().contains("two nodes are named `a`"));
    }
}
