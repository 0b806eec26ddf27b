//! `--run-pod`: a real sharing pod reports what it was given and what it can see.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use itertools::Itertools;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{
    ResourceExt,
    api::{DeleteParams, PostParams},
    runtime::wait::await_condition,
};
use serde_json::json;
use vramshare_shared::{
    api::{AgentState, Card, GpuNode},
    cluster::{Cluster as Index, NodeState},
    names::{CONDITION, annotation, env, resource},
    text::shorten,
};

use super::{facts::Facts, finding::Finding, namespaces::opt_in, programs};
use crate::{
    connection::{Cluster, get, parse_name, parse_timeout},
    install::wants_agent,
    objects::{full_name, is_finished, node_of},
};

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// Also start a small sharing pod, check the card inside it, and delete it
    #[arg(long)]
    pub run_pod: bool,

    /// The test pod's image, which needs `sh` [default: vramshare's own]
    #[arg(long, requires = "run_pod")]
    image: Option<String>,

    /// Run the test pod on this node
    #[arg(long, requires = "run_pod", value_parser = parse_name)]
    node: Option<String>,

    /// How long the test pod may take
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = parse_timeout)]
    timeout: Duration,
}

/// Shell built-ins only, apart from nvidia-smi, which the runtime brings. The report leaves as the
/// termination message, which needs neither the right to read logs nor a route to the kubelet.
const SCRIPT: &str = r#"{
  echo "given $VRAMSHARE_GPU_UUIDS"
  for file in /dev/nvidia[0-9]*; do [ -e "$file" ] && echo "device $file"; done
  export LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH="$PATH:/usr/local/nvidia/bin"
  if command -v nvidia-smi >/dev/null; then
    said=$(nvidia-smi -L 2>&1)
    printf 'nvidia-smi %s\n%s\n' "$?" "$said"
  fi
} > /dev/termination-log"#;

/// A pod that the `restricted` Pod Security level and a CPU or memory quota both admit.
pub fn manifest(facts: &Facts, index: &Index, image: Option<&str>, node: Option<&str>) -> Result<Pod> {
    let agent = facts.agents.as_ref().and_then(|agents| agents.spec.as_ref()?.template.spec.as_ref());
    let own_image = agent.and_then(|spec| spec.containers.first()?.image.as_deref());
    let on_node = node.map(|node| {
        let term = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
        json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}})
    });
    let nodes = index.nodes().filter(|it| node.is_none_or(|name| name == it.name));
    let mut cards = nodes.filter_map(NodeState::spec).flat_map(|spec| &spec.cards).peekable();
    let needs_a_slice = cards.peek().is_some() && cards.all(|card| card.slice.is_some());
    let annotations = needs_a_slice.then(|| json!({annotation::ISOLATED: "true"}));
    let pod = json!({
        "metadata": {"generateName": "vramshare-doctor-", "annotations": annotations},
        "spec": {
            "restartPolicy": "Never",
            "automountServiceAccountToken": false,
            "affinity": on_node,
            "securityContext": {"runAsNonRoot": true, "runAsUser": 65532, "seccompProfile": {"type": "RuntimeDefault"}},
            "containers": [{
                "name": "check",
                "image": image.or(own_image).unwrap_or("busybox"),
                "imagePullPolicy": "IfNotPresent",
                "command": ["sh", "-c", SCRIPT],
                "env": [{"name": "NVIDIA_DRIVER_CAPABILITIES", "value": "utility"}],
                "resources": {"limits": {"cpu": "100m", "memory": "64Mi", resource::GPU_MEM: "16Mi"}},
                "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
            }],
        },
    });
    Ok(serde_json::from_value(pod)?)
}

pub async fn check(
    cluster: &Cluster,
    facts: &Facts,
    index: &Index,
    namespace: &str,
    args: &Options,
) -> Result<Finding> {
    if !facts.has_opted_in(namespace) {
        return Ok(Finding::fail(format!("{namespace} has not opted in"), opt_in(namespace)));
    }
    if let Some(node) = args.node.as_ref().filter(|name| !facts.nodes.iter().any(|n| n.name_any() == **name))
    {
        bail!("there is no node {node}");
    }
    if !may_get_a_card(facts, index, args.node.as_deref()) {
        return Ok(Finding::fail(
            "it was not started, as no node could give it a card",
            "fix the nodes' failures above",
        ));
    }
    let pods = cluster.within::<Pod>(namespace);
    let manifest = manifest(facts, index, args.image.as_deref(), args.node.as_deref())?;
    let created = pods.create(&PostParams::default(), &manifest).await;
    let name = created.with_context(|| format!("cannot create a pod in {namespace}"))?.name_any();
    let finding = tokio::select! {
        finding = observe(cluster, facts, namespace, &name, args) => finding,
        _ = tokio::signal::ctrl_c() => Err(anyhow!("interrupted")),
    };
    match pods.delete(&name, &DeleteParams::default()).await {
        Err(kube::Error::Api(status)) if status.code == 404 => finding,
        deleted => deleted.with_context(|| format!("cannot delete the pod {namespace}/{name}")).and(finding),
    }
}

/// An agent that is starting is worth waiting for, and so is a node that an autoscaler may add.
fn may_get_a_card(facts: &Facts, index: &Index, chosen: Option<&str>) -> bool {
    let may_serve = |node: &Node| {
        let state = index.node(&node.name_any()).and_then(NodeState::spec).map(|spec| spec.agent.state);
        wants_agent(node)
            && !matches!(
                state,
                Some(AgentState::NoDriver | AgentState::NoCards | AgentState::WaitingForOldPlugin)
            )
    };
    facts.nodes.iter().filter(|node| chosen.is_none_or(|name| node.name_any() == name)).any(may_serve)
        || (chosen.is_none() && facts.may_scale_up())
}

async fn observe(
    cluster: &Cluster,
    facts: &Facts,
    namespace: &str,
    name: &str,
    args: &Options,
) -> Result<Finding> {
    let pods = cluster.within::<Pod>(namespace);
    let is_over = |pod: Option<&Pod>| pod.is_none_or(|pod| is_finished(pod) || cannot_pull(pod));
    if let Ok(watched) =
        tokio::time::timeout(args.timeout, await_condition(pods.clone(), name, is_over)).await
    {
        watched.context("cannot watch the test pod")?;
    }
    let pod = pods.get(name).await.context("cannot read the test pod")?;
    let status = pod.status.clone().unwrap_or_default();
    let container = status.container_statuses.iter().flatten().next();
    let end = container.and_then(|container| container.state.clone()?.terminated);
    let (Some(node), Some(end)) = (node_of(&pod), end) else {
        let waiting = status.conditions.iter().flatten().find(|c| c.type_ == CONDITION && c.status != "True");
        let events = programs::warnings(cluster, namespace).await?;
        let why = (status.message.clone())
            .or_else(|| waiting?.message.clone())
            .unwrap_or_else(|| programs::why_not_running(&pod, &events).0);
        let fix = if cannot_pull(&pod) {
            "pass --image with any image that has `sh` and that this namespace can pull".to_owned()
        } else {
            format!(
                "fix any failure above, or allow more with --timeout; see: kubectl get events -n {namespace}"
            )
        };
        return Ok(Finding::fail(format!("{} did not run: {why}", full_name(&pod)), fix));
    };
    let report = end.message.unwrap_or_default();
    if end.exit_code != 0 {
        let fix =
            "if the image lacks `sh`, pass --image; otherwise check that `handover` suits the node's runtime";
        return Ok(Finding::fail(
            format!("the container failed on {node} ({}): {report}", end.exit_code),
            fix,
        ));
    }
    let ledger = get(&cluster.all::<GpuNode>(), node).await.context("cannot read the node's ledger")?;
    let ledger = ledger.with_context(|| format!("node {node} has no ledger"))?;
    let booked = pod.annotations().get(annotation::GPU_UUID).map(String::as_str);
    let handover = facts.agent_flag("handover").unwrap_or("env");
    Ok(judge(&report, booked, &ledger.spec.cards, node, handover))
}

fn cannot_pull(pod: &Pod) -> bool {
    let containers = pod.status.iter().flat_map(|status| status.container_statuses.iter().flatten());
    let mut reasons =
        containers.filter_map(|container| container.state.as_ref()?.waiting.as_ref()?.reason.as_ref());
    reasons.any(|reason| reason.contains("Image"))
}

fn judge(report: &str, booked: Option<&str>, cards: &[Card], node: &str, handover: &str) -> Finding {
    let given = report.lines().find_map(|line| line.strip_prefix("given ")).unwrap_or_default();
    let Some(card) = cards.iter().find(|card| card.uuid == given && booked.is_none_or(|uuid| uuid == given))
    else {
        let cause =
            format!("on {node}, {} is \"{given}\", but {} was booked", env::UUIDS, booked.unwrap_or("none"));
        return Finding::fail(cause, "read the agent's log on that node");
    };
    let smi = report.split_once("\nnvidia-smi ").and_then(|(_, rest)| rest.split_once('\n'));
    if let Some((status, said)) = smi.filter(|(status, _)| *status != "0") {
        return Finding::fail(
            format!(
                "on {node}, nvidia-smi fails in the pod ({status}): {}",
                shorten(&said.split_whitespace().join(" "), 300)
            ),
            "if it works on the node, the runtime does not let the pod open its card: try passDeviceSpecs=true",
        );
    }
    let devices: BTreeSet<_> = report.lines().filter_map(|line| line.strip_prefix("device ")).collect();
    let listed = report.lines().filter_map(|line| line.split_once("(UUID: ")?.1.strip_suffix(')'));
    // A slice is listed under its parent.
    let listed: BTreeSet<_> =
        listed.filter(|uuid| card.slice.as_ref().is_none_or(|it| it.parent != *uuid)).collect();
    // nvidia-smi shows what can be opened, and so outranks a device file that merely exists.
    let (seen, own, witness) = if smi.is_none() {
        (devices, format!("/dev/nvidia{}", card.minor), "its device file")
    } else {
        (listed, card.uuid.clone(), "nvidia-smi")
    };
    if seen.is_empty() {
        Finding::fail(
            format!("on {node}, the pod was given {given}, but the runtime put no card into the container"),
            format!(
                "the runtime does not act on handover={handover}: set runtimeClassName=nvidia, \
                 or use the values file for your platform"
            ),
        )
    } else if seen.iter().any(|seen| *seen != own) {
        Finding::fail(
            format!("on {node}, the pod should see {own} alone, but sees {}", seen.iter().join(", ")),
            "check that no other webhook or runtime setting gives pods every card",
        )
    } else {
        Finding::Ok(format!("ran on {node} and saw only its own card, {} {given}, by {witness}", card.model))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(report: &str) -> Finding {
        let cards = [("GPU-a", 3), ("GPU-b", 1)].map(|(uuid, minor)| Card {
            uuid: uuid.to_owned(),
            minor,
            ..Card::default()
        });
        judge(report, Some("GPU-a"), &cards, "n", "env")
    }

    #[test]
    fn an_nvidia_smi_that_fails_is_quoted_whatever_device_files_there_are() {
        let found = verdict(
            "given GPU-a\ndevice /dev/nvidia3\nnvidia-smi 255\nFailed to initialize NVML:\nUnknown Error\n",
        );
        assert!(
            matches!(found, Finding::Fail { cause, .. } if cause.ends_with("(255): Failed to initialize NVML: Unknown Error"))
        );
    }

    #[test]
    fn a_pod_passes_only_if_it_sees_its_own_card_and_no_other() {
        assert!(!verdict("given GPU-a\ndevice /dev/nvidia3\n").is_failure());
        assert!(
            !verdict("given GPU-a\ndevice /dev/nvidia1\nnvidia-smi 0\nGPU 0: Tesla T4 (UUID: GPU-a)\n")
                .is_failure()
        );
        for report in [
            "",
            "given GPU-a\n",
            "given GPU-a\ndevice /dev/nvidia3\nnvidia-smi 0\n\n",
            "given GPU-b\ndevice /dev/nvidia1\n",
            "given GPU-a\ndevice /dev/nvidia1\ndevice /dev/nvidia3\n",
            "given GPU-a\ndevice /dev/nvidia3\nnvidia-smi 0\nGPU 0: Tesla T4 (UUID: GPU-b)\n",
        ] {
            assert!(verdict(report).is_failure(), "{report}");
        }
    }
}
