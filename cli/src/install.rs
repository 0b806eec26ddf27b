//! The names that the chart gives its objects, and how to find an install by them.

use k8s_openapi::api::{
    admissionregistration::v1::MutatingWebhookConfiguration,
    core::v1::{Node, PodTemplateSpec},
};
use vramshare_shared::cluster::NodeFacts;

use crate::connection::{Cluster, get};

pub const DEFAULT_NAMESPACE: &str = "vramshare-system";
/// The MutatingWebhookConfiguration and the Lease.
pub const NAME: &str = "vramshare";
pub const WEBHOOK: &str = "vramshare-webhook";
pub const AGENT: &str = "vramshare-agent";
pub const CRD: &str = "gpunodes.vramshare.io";
pub const OUR_PODS: &str = "app.kubernetes.io/name=vramshare,app.kubernetes.io/component in (webhook,agent)";

/// The namespace that the API server sends reviews to.
pub fn namespace_of(configuration: &MutatingWebhookConfiguration) -> Option<&str> {
    let mut webhooks = configuration.webhooks.iter().flatten();
    webhooks.find_map(|webhook| Some(webhook.client_config.service.as_ref()?.namespace.as_str()))
}

/// Where vramshare runs. For a user who may not read the webhook configuration, the usual place.
pub async fn find_namespace(cluster: &Cluster) -> String {
    let configuration = get(&cluster.all(), NAME).await.ok().flatten();
    configuration.as_ref().and_then(namespace_of).unwrap_or(DEFAULT_NAMESPACE).to_owned()
}

/// Whether the DaemonSet's affinity selects this node.
pub fn wants_agent(node: &Node) -> bool {
    NodeFacts::of(node).wants_agent()
}

pub fn is_paused(node: &Node) -> bool {
    NodeFacts::of(node).is_paused()
}

/// The value of `--NAME=VALUE` among a template's arguments; empty for a switch.
pub fn flag<'a>(template: &'a PodTemplateSpec, name: &str) -> Option<&'a str> {
    flags(template, name).next()
}

/// The same for a flag that may be repeated.
pub fn flags<'a>(template: &'a PodTemplateSpec, name: &str) -> impl Iterator<Item = &'a str> {
    let containers = template.spec.iter().flat_map(|spec| &spec.containers);
    containers.flat_map(|container| container.args.iter().flatten()).filter_map(move |argument| {
        let (key, value) = argument.split_once('=').unwrap_or((argument, ""));
        (key.strip_prefix("--") == Some(name)).then_some(value)
    })
}
