//! The cluster's version, and the CRD.

use anyhow::{Context, Result};
use k8s_openapi::{
    apiextensions_apiserver::pkg::apis::apiextensions::v1::{
        CustomResourceDefinition, JSONSchemaProps, JSONSchemaPropsOrArray,
    },
    apimachinery::pkg::version::Info,
};
use kube::Resource;
use vramshare_shared::api::GpuNode;

use super::finding::Finding;
use crate::{
    connection::{Cluster, get},
    install::CRD,
    terminal::some_of,
};

const OLDEST_MINOR: u32 = 29;
const APPLY: &str = "helm show crds CHART | kubectl apply --server-side --force-conflicts -f -";

pub fn check_version(version: &Info) -> Finding {
    // Managed clusters write "31+".
    match version.minor.trim_end_matches('+').parse::<u32>() {
        Ok(minor) if minor < OLDEST_MINOR => Finding::fail(
            format!("Kubernetes {} is older than vramshare supports", version.git_version),
            format!("upgrade the cluster to 1.{OLDEST_MINOR} or later"),
        ),
        _ => Finding::Ok(format!("Kubernetes {}", version.git_version)),
    }
}

pub async fn check(cluster: &Cluster) -> Result<Vec<Finding>> {
    let installed = get(&cluster.all(), CRD).await.context("cannot read the CRD")?;
    Ok(vec![judge(installed.as_ref())])
}

fn judge(installed: Option<&CustomResourceDefinition>) -> Finding {
    let Some(installed) = installed else {
        return Finding::fail(format!("{CRD} is missing, so nothing can be booked"), APPLY);
    };
    let present = fields(installed);
    let mut missing = fields(&GpuNode::definition());
    missing.retain(|field| !present.contains(field));
    if missing.is_empty() {
        return Finding::Ok(format!("{CRD} is installed"));
    }
    // Helm never upgrades a CRD, and the API server silently drops fields that it does not know.
    Finding::fail(format!("{CRD} is older than this program: it lacks {}", some_of(&missing)), APPLY)
}

fn fields(definition: &CustomResourceDefinition) -> Vec<String> {
    fn collect(schema: &JSONSchemaProps, path: &str, found: &mut Vec<String>) {
        if let Some(JSONSchemaPropsOrArray::Schema(item)) = &schema.items {
            collect(item, path, found);
        }
        for (name, inner) in schema.properties.iter().flatten() {
            let path = format!("{path}.{name}");
            found.push(path.clone());
            collect(inner, &path, found);
        }
    }
    let mut found = Vec::new();
    let ours = definition.spec.versions.iter().find(|version| version.name == GpuNode::version(&()));
    if let Some(schema) = ours.and_then(|version| version.schema.as_ref()?.open_api_v3_schema.as_ref()) {
        collect(schema, "", &mut found);
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crd_that_would_drop_a_field_fails_by_that_fields_name() {
        assert!(!judge(Some(&GpuNode::definition())).is_failure());
        let old = serde_json::to_string(&GpuNode::definition()).unwrap().replace("\"minor\"", "\"other\"");
        let cause = format!("{CRD} is older than this program: it lacks .spec.cards.minor");
        assert_eq!(judge(Some(&serde_json::from_str(&old).unwrap())), Finding::fail(cause, APPLY));
    }

    #[test]
    fn a_managed_clusters_version_is_read() {
        let version = |minor: &str| Info { minor: minor.to_owned(), ..Info::default() };
        assert!(check_version(&version("28+")).is_failure());
        assert!(!check_version(&version("29+")).is_failure());
    }
}
