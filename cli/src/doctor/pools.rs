//! Whether autoscalers can work with the GPU nodes, and each pool's nodes are as it was declared.

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use vramshare_shared::{
    Mib, Pool,
    api::{AgentState, GpuNodeSpec},
    cluster::{Cluster as Index, NodeFacts, NodeState, Resources},
    names::{POOL_TAINT, label, resource},
    text::{count, quote},
};

use super::{facts::Facts, finding::Finding};
use crate::install::{is_paused, wants_agent};

/// cluster-autoscaler's GPU labels on EKS, AKS and GKE.
const ACCELERATOR_LABELS: [&str; 3] =
    ["k8s.amazonaws.com/accelerator", "kubernetes.azure.com/accelerator", "cloud.google.com/gke-accelerator"];

pub fn check(facts: &Facts, index: &Index, pools: &[Pool]) -> Vec<Finding> {
    let troubles = facts.nodes.iter().filter_map(|node| {
        let spec = index
            .node(&node.name_any())
            .and_then(NodeState::spec)
            .filter(|spec| spec.agent.state == AgentState::Serving);
        let trouble = match pools.iter().find(|pool| pool.selects(node.labels())) {
            Some(pool) => of_pool(facts, pool, node, spec),
            None => outside_pools(node).filter(|_| spec.is_some()),
        };
        Some((node.name_any(), trouble?))
    });
    let mut findings = Finding::by_node(troubles);
    if pools.iter().all(|pool| pool.fixed) && facts.webhook_flag("largest-card").is_some() {
        findings.push(Finding::warn(
            "largestCard is set and no pool grows, but an autoscaler adds nodes for sharing pods only through a pool",
            "declare your autoscaled nodes in autoscaling.pools; if you add nodes by hand, nothing is amiss",
        ));
    }
    findings.extend(facts.webhook_flag("placement").map(|_| {
        Finding::warn(
            "this install has the chart value placement, which later releases refuse",
            "before you upgrade, take it out of your values, and declare autoscaled nodes in autoscaling.pools",
        )
    }));
    if findings.is_empty() {
        let size = |pool: &Pool| {
            count(facts.nodes.iter().filter(|node| pool.selects(node.labels())).count(), "node")
        };
        findings.extend(pools.iter().map(|pool| Finding::Ok(format!("{} has {}", pool.name, size(pool)))));
    }
    findings
}

fn outside_pools(node: &Node) -> Option<Finding> {
    if NodeFacts::of(node).has_pool_taint() {
        return Some(Finding::warn(
            format!("has the taint {POOL_TAINT}, but is in no pool"),
            "declare its pool in autoscaling.pools",
        ));
    }
    if node.labels().contains_key("karpenter.sh/nodepool") {
        return Some(Finding::warn(
            "is Karpenter's and in no pool, so no node like it is added for a waiting pod",
            "declare its pool in autoscaling.pools",
        ));
    }
    let key = ACCELERATOR_LABELS.iter().find(|key| node.labels().contains_key(**key))?;
    (NodeFacts::of(node).allocatable.get(resource::NVIDIA_GPU) == 0).then(|| {
        Finding::warn(
            format!("has the label {key} and no {}, which can halt cluster-autoscaler for the whole cluster", resource::NVIDIA_GPU),
            format!("declare its pool in autoscaling.pools, with fixed: true if it has one size, and taint it {POOL_TAINT}:NoSchedule"),
        )
    })
}

/// `spec` is its ledger, if its agent serves.
fn of_pool(facts: &Facts, pool: &Pool, node: &Node, spec: Option<&GpuNodeSpec>) -> Option<Finding> {
    let (name, own) = (&pool.name, NodeFacts::of(node));
    let fail =
        |cause: String, fix: String| Some(Finding::fail(format!("is in pool {name}, but {cause}"), fix));
    if !wants_agent(node) && !is_paused(node) {
        return fail(
            "has no agent".into(),
            format!("give the pool's nodes the label {}=true", label::ENABLED),
        );
    }
    if !own.has_pool_taint() {
        return fail(
            format!("lacks its taint, and so shows no {}", resource::NVIDIA_GPU),
            format!("give the pool's nodes the taint {POOL_TAINT}=true:NoSchedule"),
        );
    }
    let spec = spec?;
    if spec.agent.nvidia_plugin {
        return fail("NVIDIA's device plugin runs there".into(), "keep that plugin off the pool".into());
    }
    if own.allocatable.get(resource::NVIDIA_GPU) == 0 {
        return fail(format!("shows no {}", resource::NVIDIA_GPU), facts.webhook_logs());
    }
    let correct = |value: String| format!("in the pool's entry of autoscaling.pools, write {value}");
    if let Some((key, value)) = pool.labels.iter().find(|(key, value)| own.labels.get(*key) != Some(value)) {
        return fail(
            format!("lacks the label {key}={value}"),
            correct("only the labels that all its nodes have".into()),
        );
    }
    let whole = || spec.cards.iter().filter(|card| card.slice.is_none());
    if let Some((resource, amount)) =
        pool.resources.iter().find(|(name, amount)| own.allocatable.get(name) < **amount)
    {
        let [has, declared] = [own.allocatable.get(resource), *amount]
            .map(|it| Resources::show(resource, it, Mib::from_bytes_down));
        let cause = format!("is in pool {name}, but has {has} of {resource}, not {declared}");
        return Some(Finding::warn(
            cause,
            correct("under resources no more than its largest node has".into()),
        ));
    }
    let smallest = whole().min_by_key(|card| card.capacity_mib)?;
    if smallest.capacity_mib < pool.card_memory {
        let cause = format!("its cards hand out {}, not {}", smallest.capacity_mib, pool.card_memory);
        return fail(cause, correct(format!("cardMemory: {}", smallest.capacity_mib.quantity())));
    }
    let differs =
        |what: String, value| Finding::warn(format!("is in pool {name}, but has {what}"), correct(value));
    let model = whole().map(|card| &card.model).find(|model| **model != pool.model);
    let model =
        model.map(|model| differs(format!("the model {}", quote(model)), format!("model: {}", quote(model))));
    let cards = whole().count();
    model.or_else(|| {
        (cards > pool.cards.into()).then(|| differs(count(cards, "card"), format!("cards: {cards}")))
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};
    use vramshare_shared::{Mib, synthetic::SyntheticNode};

    use super::*;

    fn cause(pools: &[Pool], labels: Value, is_tainted: bool, shown: &str) -> String {
        let taints = Vec::from_iter(is_tainted.then(|| json!({"key": POOL_TAINT, "effect": "NoSchedule"})));
        let node = json!({"metadata": {"name": "n", "labels": labels}, "spec": {"taints": taints}, "status": {"allocatable": {resource::NVIDIA_GPU: shown}}});
        let (mut index, cards) = (Index::default(), vec![("Tesla T4".into(), Mib::gib(14))]);
        SyntheticNode { name: "n".into(), cpu_milli: 0, memory: Mib::ZERO, max_pods: 1, cards }
            .add_to(&mut index);
        match check(&Facts { nodes: vec![from_value(node).unwrap()], ..Facts::default() }, &index, pools)
            .pop()
        {
            Some(Finding::Fail { cause, .. } | Finding::Warn { cause, .. } | Finding::Ok(cause)) => cause,
            None => String::new(),
        }
    }

    #[test]
    fn a_pools_label_taint_and_cards_are_checked_and_a_node_that_would_halt_the_autoscaler_is_named() {
        let node_selector = [("pool".to_owned(), "t4".to_owned())].into();
        let pool = Pool {
            name: "t4".into(),
            node_selector,
            model: "Tesla T4".into(),
            card_memory: Mib::gib(14),
            cards: 1,
            ..Default::default()
        };
        let (pools, labels) = (
            [pool.clone()],
            json!({"pool": "t4", label::ENABLED: "true", "kubernetes.azure.com/accelerator": "nvidia"}),
        );
        assert_eq!(cause(&pools, labels.clone(), true, "1"), "t4 has 1 node");
        assert!(cause(&pools, json!({"pool": "t4"}), true, "1").ends_with("but has no agent"));
        assert!(cause(&pools, labels.clone(), false, "0").contains("lacks its taint"));
        assert!(cause(&pools, labels.clone(), true, "0").ends_with("shows no nvidia.com/gpu"));
        assert!(
            cause(&[Pool { card_memory: Mib::gib(16), ..pool }], labels.clone(), true, "1")
                .ends_with("hand out 14 GiB, not 16 GiB")
        );
        assert!(cause(&[], labels.clone(), false, "0").contains("can halt cluster-autoscaler"));
        assert_eq!(cause(&[], labels, false, "1"), "");
    }
}
