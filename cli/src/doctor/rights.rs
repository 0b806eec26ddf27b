//! Whether the two service accounts may do their work. One right stands for each binding.

use anyhow::{Context, Result};
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec};
use kube::api::PostParams;

use super::{facts::Facts, finding::Finding};
use crate::{
    connection::Cluster,
    install::{AGENT, NAME, WEBHOOK},
};

/// The account, the verb, the API group and the resource.
const NEEDED: [(&str, &str, &str, &str); 10] = [
    (WEBHOOK, "watch", "", "limitranges"),
    (WEBHOOK, "watch", "", "resourcequotas"),
    (WEBHOOK, "watch", "scheduling.k8s.io", "priorityclasses"),
    (WEBHOOK, "watch", "policy", "poddisruptionbudgets"),
    (WEBHOOK, "update", "vramshare.io", "gpunodes"),
    (WEBHOOK, "watch", "", "pods"),
    (WEBHOOK, "patch", "", "nodes/status"),
    (WEBHOOK, "update", "coordination.k8s.io", "leases"),
    (AGENT, "update", "vramshare.io", "gpunodes"),
    (AGENT, "watch", "", "pods"),
];

pub async fn check(cluster: &Cluster, facts: &Facts) -> Result<Vec<Finding>> {
    let mut findings = Vec::new();
    for account in [WEBHOOK, AGENT] {
        let mut lacking = Vec::new();
        for (_, verb, group, what) in NEEDED.into_iter().filter(|(who, ..)| *who == account) {
            if !may(cluster, &facts.namespace, account, verb, group, what).await? {
                lacking.push(format!("{verb} {what}"));
            }
        }
        if !lacking.is_empty() {
            let cause = format!("the service account {account} may not {}", lacking.join(", "));
            findings.push(Finding::fail(cause, facts.reapply()));
        }
    }
    if findings.is_empty() {
        findings.push(Finding::Ok("both service accounts have their roles".to_owned()));
    }
    Ok(findings)
}

async fn may(
    cluster: &Cluster,
    namespace: &str,
    account: &str,
    verb: &str,
    group: &str,
    what: &str,
) -> Result<bool> {
    let (resource, subresource) = what.split_once('/').unwrap_or((what, ""));
    let is_lease = resource == "leases";
    let spec = SubjectAccessReviewSpec {
        user: Some(format!("system:serviceaccount:{namespace}:{account}")),
        resource_attributes: Some(ResourceAttributes {
            verb: Some(verb.to_owned()),
            group: Some(group.to_owned()),
            resource: Some(resource.to_owned()),
            subresource: Some(subresource.to_owned()),
            namespace: is_lease.then(|| namespace.to_owned()),
            name: is_lease.then(|| NAME.to_owned()),
            ..ResourceAttributes::default()
        }),
        ..SubjectAccessReviewSpec::default()
    };
    let review = SubjectAccessReview { spec, ..SubjectAccessReview::default() };
    let answer = cluster.all().create(&PostParams::default(), &review).await;
    Ok(answer
        .context("cannot review the service accounts' rights")?
        .status
        .is_some_and(|status| status.allowed))
}
