//! Whether each GPU node can take sharing pods: its driver, its cards, and what the scheduler sees of it.

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{Node, Pod, Taint, Toleration};
use kube::{ResourceExt, api::ListParams};
use vramshare_shared::{
    Mib, Timestamp,
    api::{AgentState, Card, FaultReason, GpuNode, GpuNodeSpec, feature},
    cluster::{Cluster as Index, NodeState, PodFacts},
    names::{POOL_TAINT, annotation, label, resource},
    placement::Reason,
    text::count,
};

use super::{facts::Facts, finding::Finding};
use crate::{
    connection::{Cluster, list_decoded},
    install::{is_paused, wants_agent},
    objects::{allocatable, capacity, is_node_ready, is_ready},
};

/// Set by NVIDIA's operator, node feature discovery and the clouds on nodes with an NVIDIA card.
const GPU_LABELS: [&str; 9] = [
    "nvidia.com/gpu.present",
    "feature.node.kubernetes.io/pci-10de.present",
    "feature.node.kubernetes.io/pci-0300_10de.present",
    "feature.node.kubernetes.io/pci-0302_10de.present",
    "k8s.amazonaws.com/accelerator",
    "karpenter.k8s.aws/instance-gpu-count",
    "eks.amazonaws.com/instance-gpu-count",
    "kubernetes.azure.com/accelerator",
    "cloud.google.com/gke-accelerator",
];

/// The ledgers, with `pods`, which has the sharing pods that are still Pending.
pub async fn read(cluster: &Cluster, pods: &[Pod]) -> Result<Index> {
    let ledgers = match list_decoded(&cluster.all::<GpuNode>(), ListParams::default(), |_| true).await {
        // The CRD's own check has said so.
        Err(kube::Error::Api(status)) if status.code == 404 => Vec::new(),
        other => other.context("cannot list the ledgers")?,
    };
    let mut index = Index::default();
    ledgers.into_iter().for_each(|ledger| index.apply_decoded_ledger(ledger));
    pods.iter().for_each(|pod| index.apply_pod(PodFacts::of(pod)));
    Ok(index)
}

pub fn check(facts: &Facts, index: &Index, now: Timestamp) -> Vec<Finding> {
    let label_it = format!("kubectl label node NODE {}=true", label::ENABLED);
    let (agents, mut troubles, mut serving) = (facts.agents_by_node(), Vec::new(), Vec::new());
    for node in &facts.nodes {
        let name = node.name_any();
        let mut note = |finding| troubles.push((name.clone(), finding));
        if !wants_agent(node) {
            if is_paused(node) {
                note(Finding::warn(
                    "its agent is paused",
                    format!("kubectl label node NODE {}-", label::PAUSED),
                ));
            } else if has_cards(node)
                && !node.labels().contains_key(label::ENABLED)
                && super::platform::obstacle(node).is_none()
            {
                let fix = format!("{label_it}, or =false if it should not be shared");
                note(Finding::warn("has a GPU but no agent", fix));
            }
            continue;
        }
        let state = index.node(&name);
        if let Some(finding) = state.and_then(|state| closed(facts, state, now)) {
            note(finding);
            continue;
        }
        // The agents' own check has reported the others. One that the runtime gave no driver says so, and exits.
        let lacks_driver =
            state.and_then(NodeState::spec).is_some_and(|spec| spec.agent.state == AgentState::NoDriver);
        let is_heard = |pod: &&Pod| is_ready(pod) || lacks_driver;
        if !is_node_ready(node) || !agents.get(name.as_str()).into_iter().flatten().any(is_heard) {
            continue;
        }
        match state
            .and_then(NodeState::spec)
            .map_or_else(|| Err(unheard(facts)), |spec| is_serving(facts, node, spec))
        {
            Ok(spec) => {
                serving.push(spec);
                cautions(facts, node, spec).into_iter().for_each(note);
            }
            Err(finding) => note(finding),
        }
    }
    let mut findings = Finding::by_node(troubles);
    if !serving.is_empty() {
        let cards: Vec<_> = serving.iter().flat_map(|spec| &spec.cards).collect();
        let memory: Mib = cards.iter().map(|card| card.capacity_mib).sum();
        let (cards, nodes) = (count(cards.len(), "card"), count(serving.len(), "node"));
        findings.push(Finding::Ok(format!("{cards} on {nodes}, with {memory} to share")));
        let proved = serving.iter().filter(|spec| spec.agent.features.contains(feature::MEMORY_CAP)).count();
        findings.extend(
            (proved > 0)
                .then(|| Finding::Ok(format!("the memory cap is proved on {}", count(proved, "node")))),
        );
    } else if !facts.nodes.iter().any(|node| wants_agent(node) || is_paused(node)) {
        let level = if facts.may_scale_up() { Finding::warn } else { Finding::fail };
        findings.push(level("no node is labelled for sharing, so no agent runs", label_it));
    }
    findings
}

pub fn has_cards(node: &Node) -> bool {
    let is_set = |key: &&str| node.labels().get(*key).is_some_and(|value| value != "false");
    GPU_LABELS.iter().any(is_set)
        || [resource::NVIDIA_GPU, resource::ALIYUN_MEM].iter().any(|name| capacity(node, name) > Some(0))
}

fn agent_logs(facts: &Facts) -> String {
    let namespace = &facts.namespace;
    format!(
        "kubectl logs -n {namespace} $(kubectl get pod -n {namespace} -o name \
         -l app.kubernetes.io/component=agent --field-selector spec.nodeName=NODE)"
    )
}

/// What closes a node whatever its agent last said.
fn closed(facts: &Facts, node: &NodeState, now: Timestamp) -> Option<Finding> {
    if let Some(problem) = &node.ledger_problem {
        let fix = format!("its agent repairs it; if this lasts, see why not: {}", agent_logs(facts));
        return Some(Finding::fail(format!("the GpuNode cannot be read ({problem})"), fix));
    }
    let fix =
        "a frozen agent is killed and restarted within a minute; if this lasts, look at the kubelet on NODE";
    node.is_stalled(now).then(|| Finding::fail(Reason::Stalled.to_string(), fix))
}

fn unheard(facts: &Facts) -> Finding {
    Finding::fail("the agent has not written the node's ledger", agent_logs(facts))
}

fn is_serving<'a>(facts: &Facts, node: &Node, spec: &'a GpuNodeSpec) -> Result<&'a GpuNodeSpec, Finding> {
    let said = spec.agent.message.as_deref().unwrap_or("it gives no reason");
    Err(match spec.agent.state {
        AgentState::NoDriver => Finding::fail(
            format!("the agent finds no NVIDIA driver ({said})"),
            "check `nvidia-smi` on the node; if that works and nvidia is not the default runtime, \
             set runtimeClassName=nvidia, or agent.driverRoot with agent.privileged=true",
        ),
        AgentState::NoCards => Finding::fail(
            format!("the agent has no card to share ({said})"),
            format!(
                "check `nvidia-smi -L` on the node, and its annotations {} and {}",
                annotation::INCLUDE_CARDS,
                annotation::EXCLUDE_CARDS
            ),
        ),
        AgentState::WaitingForOldPlugin => Finding::warn(
            "the agent waits for Aliyun's device plugin to leave",
            format!(
                "when you are ready to move it: kubectl label node NODE {}=true gpushare-",
                label::ENABLED
            ),
        ),
        state @ AgentState::Unknown(_) => Finding::fail(
            format!("{} ({said})", Reason::Agent(state)),
            "use the plugin of the chart's version",
        ),
        AgentState::Starting | AgentState::Stopped => {
            Finding::fail(format!("the agent is not serving the kubelet ({said})"), agent_logs(facts))
        }
        AgentState::Serving if !spec.cards.iter().any(|card| spec.in_service(card)) => {
            match spec
                .cards
                .iter()
                .find_map(|card| Some((card, card.fault.as_ref()?, fix_of_setting(facts, card)?)))
            {
                Some((card, fault, fix)) => {
                    Finding::fail(format!("no card is in service, and of card {}: {fault}", card.name()), fix)
                }
                None => Finding::fail(
                    "every card is faulty or cordoned",
                    "see why, and repair or uncordon them: kubectl get gpunode NODE -o yaml",
                ),
            }
        }
        AgentState::Serving if allocatable(node, resource::SHARE) == 0 => Finding::fail(
            format!("the kubelet advertises no {}", resource::SHARE),
            "if this lasts, check that agent.devicePluginDir is the kubelet's folder",
        ),
        AgentState::Serving
            if capacity(node, resource::GPU_MEM).is_none() || !node.labels().contains_key(label::NODE) =>
        {
            Finding::fail("the webhook has not published the node's memory", facts.webhook_logs())
        }
        AgentState::Serving => return Ok(spec),
    })
}

/// For a card that is withdrawn though nothing is wrong with it.
fn fix_of_setting(facts: &Facts, card: &Card) -> Option<String> {
    match card.fault.as_ref()?.reason? {
        FaultReason::MigMode if card.slice.is_none() => Some(format!(
            "the agent sees no slice there: create some, and let it see them: {}",
            facts.set("agent.mig=true")
        )),
        FaultReason::Excluded => {
            Some("to share it, keep other GPU drivers off it, and out of the node's exclude-cards".into())
        }
        _ => None,
    }
}

/// What is amiss on a node that does take pods.
fn cautions(facts: &Facts, node: &Node, spec: &GpuNodeSpec) -> Vec<Finding> {
    let mut found = Vec::new();
    // While it serves, the agent speaks up about a problem, with its fix, or about a slip in the card annotations.
    for (said, usual_fix) in [
        (&spec.agent.message, "correct them: kubectl edit node NODE"),
        (&spec.agent.memory_cap_problem, "restart the node's agent"),
    ] {
        let parts = said.as_ref().map(|said| said.split_once("; ").unwrap_or((said, usual_fix)));
        found.extend(parts.map(|(cause, fix)| Finding::fail(cause, fix)));
    }
    if feature::ALL.iter().any(|feature| !spec.agent.features.contains(*feature)) {
        found.push(Finding::warn(
            "the agent is older than this plugin",
            "finish the upgrade, or use the plugin of its release",
        ));
    }
    for card in &spec.cards {
        if let Some(fault) = &card.fault {
            let fix = "look at `nvidia-smi` and `dmesg` on NODE; the card returns by itself once it is well";
            let fix = fix_of_setting(facts, card).unwrap_or(fix.into());
            found.push(Finding::warn(format!("card {} is withdrawn: {fault}", card.name()), fix));
        }
    }
    let tolerations: Vec<Toleration> = facts
        .webhook_flag("tolerations")
        .and_then(|json| serde_json::from_str(json).ok())
        .unwrap_or_default();
    let taints = node.spec.iter().flat_map(|spec| spec.taints.iter().flatten());
    for taint in taints.filter(|taint| keeps_out(taint, &tolerations)) {
        found.push(Finding::warn(
            format!("the taint {} keeps out sharing pods that do not tolerate it themselves", taint.key),
            format!("add to the chart's sharingTolerations: {{key: {}, operator: Exists}}", taint.key),
        ));
    }
    found
}

fn keeps_out(taint: &Taint, tolerations: &[Toleration]) -> bool {
    let matches =
        |wanted: &Option<String>, actual: &str| wanted.as_ref().is_none_or(|w| w.is_empty() || w == actual);
    let tolerates = |toleration: &Toleration| {
        matches(&toleration.key, &taint.key)
            && matches(&toleration.effect, &taint.effect)
            && (toleration.operator.as_deref() == Some("Exists")
                || toleration.value.as_deref().unwrap_or_default()
                    == taint.value.as_deref().unwrap_or_default())
    };
    // The pools' own check sees to their taint. Kubernetes' own taints mark a passing state, such as a cordon.
    taint.effect != "PreferNoSchedule"
        && taint.key != POOL_TAINT
        && !taint.key.starts_with("node.kubernetes.io/")
        && !tolerations.iter().any(tolerates)
}
