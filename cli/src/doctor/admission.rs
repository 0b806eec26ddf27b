//! Whether the API server reaches the webhook: a dry run takes the real path and books nothing.

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use kube::api::PostParams;
use vramshare_shared::{cluster::Cluster as Index, names::resource};

use super::{certificate, facts::Facts, finding::Finding, test_pod};
use crate::{connection::Cluster, objects::asks_for};

pub async fn check(cluster: &Cluster, facts: &Facts, index: &Index, namespace: &str) -> Result<Vec<Finding>> {
    if facts.configuration.is_none() {
        let cause = "the MutatingWebhookConfiguration is missing, so sharing pods get no card";
        return Ok(vec![Finding::fail(cause, facts.reapply())]);
    }
    let pod = test_pod::manifest(facts, index, None, None)?;
    let dry_run = PostParams { dry_run: true, ..PostParams::default() };
    let finding = match cluster.within::<Pod>(namespace).create(&dry_run, &pod).await {
        Ok(pod) if asks_for(&pod, resource::SHARE) => {
            Finding::Ok(format!("the webhook answers through the API server (a dry run in {namespace})"))
        }
        Ok(_) if facts.has_opted_in(namespace) => Finding::fail(
            format!("a sharing pod in {namespace} does not reach the webhook"),
            format!("its selector or match conditions were changed; {}", facts.reapply()),
        ),
        Ok(_) => Finding::warn(
            format!("not tried, because {namespace} has not opted in"),
            super::namespaces::opt_in(namespace),
        ),
        Err(error) => {
            let finding = match &error {
                kube::Error::Api(status) => diagnose(facts, namespace, &status.message),
                _ => None,
            };
            finding
                .ok_or(error)
                .with_context(|| format!("cannot try a pod in {namespace} (choose with -n)"))?
        }
    };
    Ok(vec![finding])
}

/// `None` where the refusal says nothing about our webhook.
fn diagnose(facts: &Facts, namespace: &str, message: &str) -> Option<Finding> {
    if let Some((_, denial)) = message.split_once(".vramshare.io\" denied the request: ") {
        return Some(if facts.has_opted_in(namespace) {
            Finding::fail(format!("the webhook refuses even a small pod: {denial}"), facts.webhook_logs())
        } else {
            Finding::Ok(format!(
                "the webhook answers through the API server (it refuses {namespace}, as it should)"
            ))
        });
    }
    if message.contains("RuntimeClass") && facts.webhook_flag("runtime-class").is_some() {
        let fix = "create that RuntimeClass, or correct the chart's runtimeClassName";
        return Some(Finding::fail(format!("sharing pods are refused: {message}"), fix));
    }
    let (_, failure) = message.split_once("failed calling webhook")?.1.split_once(".vramshare.io\": ")?;
    let failure = failure.rsplit_once("\": ").map_or(failure, |(_url, reason)| reason);
    let (cause, fix) = if failure.contains("x509") || failure.contains("certificate") {
        ("does not trust the webhook's certificate", certificate::fix_for_distrust(facts))
    } else if failure.contains("not found") {
        ("cannot find the webhook's Service", facts.reapply())
    } else if failure.contains("no endpoints") || !facts.pods_of("webhook").any(crate::objects::is_ready) {
        (
            "finds no ready webhook replica",
            format!("fix the webhook as above; if it is ready, {}", facts.reapply()),
        )
    } else {
        let fix = "let the control plane reach the webhook's port: open it in firewalls and NetworkPolicies, \
                   or set webhook.hostNetwork=true (EKS with an overlay CNI) or webhook.port=10250 (private GKE)";
        ("cannot connect to the webhook", fix.to_owned())
    };
    Some(Finding::fail(format!("the API server {cause} ({failure})"), fix))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_timeout_to_ready_replicas_is_blamed_on_the_network_and_another_webhook_is_not_ours() {
        let ready = json!({
            "metadata": {"labels": {"app.kubernetes.io/component": "webhook"}},
            "status": {"conditions": [{"type": "Ready", "status": "True"}]},
        });
        let facts = Facts { own_pods: vec![serde_json::from_value(ready).unwrap()], ..Facts::default() };
        let message = "Internal error occurred: failed calling webhook \"pods.vramshare.io\": failed to call \
                       webhook: Post \"https://w.n.svc:443/mutate?timeout=10s\": context deadline exceeded";
        let Some(Finding::Fail { cause, fix }) = diagnose(&facts, "n", message) else { panic!("no failure") };
        assert_eq!(cause, "the API server cannot connect to the webhook (context deadline exceeded)");
        assert!(fix.contains("webhook.hostNetwork=true"));
        assert_eq!(diagnose(&facts, "n", &message.replace("pods.vramshare.io", "other.example")), None);
    }
}
