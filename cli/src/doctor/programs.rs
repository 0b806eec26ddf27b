//! Whether the webhook's and the agents' pods run, and what stops those that do not.

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{Event, Pod, Service};
use kube::{ResourceExt, api::ListParams};
use vramshare_shared::{
    SignedDuration, Timestamp,
    text::{count, shorten},
};

use super::{facts::Facts, finding::Finding};
use crate::{
    connection::{Cluster, get, list},
    install::{AGENT, WEBHOOK, wants_agent},
    objects::{is_node_ready, is_ready},
};

pub async fn check_webhook(cluster: &Cluster, facts: &Facts) -> Result<Vec<Finding>> {
    let Some(deployment) = &facts.webhook else {
        return Ok(vec![Finding::fail(format!("the Deployment {WEBHOOK} is missing"), facts.reapply())]);
    };
    // The dry run can miss this, since the API server keeps the connections that it has.
    let service = get(&cluster.within::<Service>(&facts.namespace), WEBHOOK).await;
    if service.context("cannot read the webhook's Service")?.is_none() {
        return Ok(vec![Finding::fail(format!("the Service {WEBHOOK} is missing"), facts.reapply())]);
    }
    let wanted = deployment.spec.as_ref().and_then(|spec| spec.replicas).unwrap_or(1) as usize;
    if wanted == 0 {
        return Ok(vec![Finding::fail(
            "the webhook is scaled to 0 replicas, so every sharing pod is refused",
            format!("kubectl scale -n {} deployment/{WEBHOOK} --replicas=2", facts.namespace),
        )]);
    }
    let ready = facts.pods_of("webhook").filter(|pod| is_ready(pod)).count();
    let unready = facts.pods_of("webhook").find(|pod| !is_ready(pod));
    let summary = format!("{ready} of {} ready", count(wanted, "replica"));
    if ready >= wanted && unready.is_none() {
        return Ok(vec![Finding::Ok(summary)]);
    }
    let events = warnings(cluster, &facts.namespace).await?;
    let (cause, fix) = match unready {
        Some(pod) => why_not_running(pod, &events),
        None => why_not_created(facts, WEBHOOK, &events),
    };
    let level = if ready == 0 { Finding::fail } else { Finding::warn };
    Ok(vec![level(format!("{summary}: {cause}"), fix)])
}

pub async fn check_agents(cluster: &Cluster, facts: &Facts) -> Result<Vec<Finding>> {
    if facts.agents.is_none() {
        return Ok(vec![Finding::fail(format!("the DaemonSet {AGENT} is missing"), facts.reapply())]);
    }
    let events = warnings(cluster, &facts.namespace).await?;
    let labelled: Vec<_> = facts.nodes.iter().filter(|node| wants_agent(node)).collect();
    let agents = facts.agents_by_node();
    let troubles = labelled.iter().filter_map(|node| {
        let name = node.name_any();
        if !is_node_ready(node) {
            return Some((name, Finding::warn("the node is not Ready", "kubectl describe node NODE")));
        }
        let (cause, fix) = match agents.get(name.as_str()).and_then(|pods| pods.first()) {
            Some(pod) if is_ready(pod) => {
                return lately_killed(pod, Timestamp::now()).map(|finding| (name, finding));
            }
            Some(pod) => why_not_running(pod, &events),
            None => why_not_created(facts, AGENT, &events),
        };
        Some((name, Finding::fail(format!("no agent is ready: {cause}"), fix)))
    });
    let mut findings = Finding::by_node(troubles);
    if findings.is_empty() && !labelled.is_empty() {
        findings.push(Finding::Ok(format!("ready on {}", count(labelled.len(), "node"))));
    }
    Ok(findings)
}

/// An agent that freezes is ended by SIGKILL, and has no chance to say so.
fn lately_killed(pod: &Pod, now: Timestamp) -> Option<Finding> {
    let container = pod.status.as_ref()?.container_statuses.as_ref()?.first()?;
    let end = container.last_state.as_ref()?.terminated.as_ref()?;
    let is_recent = now.duration_since(end.finished_at.as_ref()?.0) < SignedDuration::from_hours(1);
    let why = if end.reason.as_deref() == Some("OOMKilled") {
        "it ran out of memory"
    } else {
        "it may have frozen"
    };
    (end.exit_code == 137 && is_recent).then(|| {
        let fix =
            format!("kubectl logs -n {} {} --previous", pod.namespace().unwrap_or_default(), pod.name_any());
        Finding::warn(format!("the agent was killed within the last hour and has restarted; {why}"), fix)
    })
}

/// The namespace's warning events, oldest first.
pub async fn warnings(cluster: &Cluster, namespace: &str) -> Result<Vec<Event>> {
    let events =
        list(&cluster.within(namespace), ListParams::default().fields("type=Warning"), |_| true).await;
    let mut events: Vec<Event> = events.context("cannot list events")?;
    events.sort_by_key(|event| event.last_timestamp.clone().or_else(|| event.creation_timestamp()));
    Ok(events)
}

/// The cause and the fix. They leave out the pod's name where they can, so that equal troubles group.
pub fn why_not_running(pod: &Pod, events: &[Event]) -> (String, String) {
    let (namespace, name) = (pod.namespace().unwrap_or_default(), pod.name_any());
    let status = pod.status.clone().unwrap_or_default();
    let container = status.container_statuses.unwrap_or_default().into_iter().next().unwrap_or_default();
    let waiting = container.state.and_then(|state| state.waiting).unwrap_or_default();
    if waiting.reason.is_some_and(|reason| reason.contains("Image")) {
        let fix = "name an image that the nodes can pull: the chart's image.repository, image.tag and image.pullSecrets";
        return (format!("the image {} cannot be pulled", container.image), fix.to_owned());
    }
    if let Some(end) = container.last_state.and_then(|state| state.terminated) {
        let last_words =
            end.message.as_deref().and_then(|log| log.lines().rfind(|line| !line.trim().is_empty()));
        let why = shorten(last_words.or(end.reason.as_deref()).unwrap_or_default(), 300);
        let fix = format!("kubectl logs -n {namespace} {name} --previous");
        return (format!("it keeps exiting with status {}: {why}", end.exit_code), fix);
    }
    let about_it = |event: &&Event| {
        event.involved_object.uid == pod.metadata.uid && event.reason.as_deref() != Some("Unhealthy")
    };
    let Some(event) = events.iter().rfind(about_it).filter(|_| container.started != Some(true)) else {
        return (format!("{name} has not become ready"), format!("kubectl logs -n {namespace} {name}"));
    };
    let message = event.message.clone().unwrap_or_default();
    let fix = if message.contains("vramshare-webhook-tls") {
        "see why cert-manager has not issued it, or set tls.mode=self-issued".to_owned()
    } else if message.contains("hostPath type check failed") {
        "set agent.devicePluginDir and agent.podResourcesDir to this kubelet's folders".to_owned()
    } else if message.contains("runtime") {
        "install the NVIDIA container toolkit on the node, or correct the chart's runtimeClassName".to_owned()
    } else {
        format!("kubectl describe pod -n {namespace} {name}")
    };
    (message, fix)
}

fn why_not_created(facts: &Facts, workload: &str, events: &[Event]) -> (String, String) {
    let refusal = events.iter().rfind(|event| {
        event.reason.as_deref() == Some("FailedCreate")
            && event.involved_object.name.as_ref().is_some_and(|name| name.starts_with(workload))
    });
    let namespace = &facts.namespace;
    let Some(message) = refusal.and_then(|event| event.message.as_deref()) else {
        let fix =
            "check the chart's nodeSelector and tolerations, and that the node has room for one more pod";
        return ("its pod is missing or not yet scheduled".to_owned(), fix.to_owned());
    };
    let message = message.split_once("is forbidden: ").map_or(message, |(_, reason)| reason);
    let fix = if message.contains("PodSecurity") {
        format!(
            "kubectl label namespace {namespace} pod-security.kubernetes.io/enforce=privileged --overwrite"
        )
    } else if message.contains("RuntimeClass") {
        "create that RuntimeClass, or correct the chart's runtimeClassName".to_owned()
    } else if message.contains("insufficient quota to match these scopes") {
        facts.set("criticalPodQuota=true")
    } else {
        format!("kubectl get events -n {namespace} --field-selector reason=FailedCreate")
    };
    (format!("its pod is refused: {}", shorten(message, 200)), fix)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn pod(container: Value) -> Pod {
        let metadata = json!({"namespace": "ns", "name": "p", "uid": "u"});
        serde_json::from_value(json!({"metadata": metadata, "status": {"containerStatuses": [container]}}))
            .unwrap()
    }

    fn event(reason: &str, message: &str) -> Event {
        let about = json!({"uid": "u", "name": AGENT});
        serde_json::from_value(json!({"involvedObject": about, "reason": reason, "message": message}))
            .unwrap()
    }

    #[test]
    fn a_crashing_program_is_quoted() {
        let ended = json!({"terminated": {"exitCode": 2, "message": "starting\nerror: bad flag\n\n"}});
        let (cause, fix) = why_not_running(&pod(json!({"lastState": ended})), &[]);
        assert_eq!(cause, "it keeps exiting with status 2: error: bad flag");
        assert_eq!(fix, "kubectl logs -n ns p --previous");
    }

    #[test]
    fn a_kubelet_that_lives_elsewhere_points_to_the_path_settings() {
        let events = [event("FailedMount", "hostPath type check failed: /var/lib/kubelet/pod-resources")];
        assert!(why_not_running(&pod(json!({})), &events).1.contains("agent.podResourcesDir"));
    }

    #[test]
    fn gkes_refusal_of_critical_pods_points_to_the_quota_setting() {
        let events =
            [event("FailedCreate", "Error creating: insufficient quota to match these scopes: [..]")];
        assert!(
            why_not_created(&Facts::default(), AGENT, &events).1.ends_with("--set criticalPodQuota=true")
        );
    }
}
