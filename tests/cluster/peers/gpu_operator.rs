//! The GPU Operator's real chart and DaemonSets, with our documented values. The Operator itself does not run.

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::apps::v1::DaemonSet;
use serde_json::{Value, json};
use vramshare_dev::{Cluster, ClusterSpec, Namespace, NodeSpec, TestPod};

use super::built_by_hand;
use crate::install::support::cli::{diagnosis, recovery};
use crate::install::support::deploy;

/// Those that the Operator runs on a node for containers, unless its device plugin is on.
const OPERANDS: [&str; 8] = [
    "state-driver",
    "state-container-toolkit",
    "state-operator-validation",
    "state-dcgm",
    "state-dcgm-exporter",
    "state-mig-manager",
    "state-node-status-exporter",
    "gpu-feature-discovery",
];

/// Each with only its name and what decides where its pods can go.
async fn daemon_sets(cluster: &Cluster, source: &Path, values: &[&str]) -> Result<Vec<DaemonSet>> {
    let chart = source.join("deployments/gpu-operator").display().to_string();
    let rendered = cluster.helm(&[&["template", "gpu-operator", &chart], values].concat()).await?;
    let mut objects: Vec<Value> = serde_saphyr::from_multiple(&rendered)?;
    let policy = objects.iter().find(|it| it["kind"] == "ClusterPolicy").context("no ClusterPolicy")?.clone();
    for operand in OPERANDS {
        let files = fs::read_dir(source.join("assets").join(operand))?.flatten();
        let file = files
            .flat_map(|file| fs::read_to_string(file.path()))
            .find(|text| text.contains("\nkind: DaemonSet"));
        let mut set: Value = serde_saphyr::from_str(&file.context(operand)?)?;
        // As the Operator's applyCommonDaemonsetConfig does.
        set["spec"]["template"]["spec"]["tolerations"] = policy["spec"]["daemonsets"]["tolerations"].clone();
        objects.push(set);
    }
    let stand_in = |set: &Value| {
        let pod = &set["spec"]["template"]["spec"];
        let spec = json!({"nodeSelector": pod["nodeSelector"], "tolerations": pod["tolerations"], "affinity": pod["affinity"]});
        TestPod::new(set["metadata"]["name"].as_str().unwrap_or_default()).spec(spec).daemon_set()
    };
    objects.iter().filter(|it| it["kind"] == "DaemonSet").map(stand_in).collect()
}

/// Waits until Kubernetes has judged them all, and returns how many have a pod on the pool's node.
async fn landed(cluster: &Cluster, namespace: &Namespace, sets: &[DaemonSet]) -> Result<usize> {
    for set in sets {
        let labels = set.spec.as_ref().and_then(|spec| spec.template.spec.as_ref()?.node_selector.clone());
        cluster.patch_node("a", json!({"metadata": {"labels": labels.unwrap_or_default()}})).await?;
        namespace.create_object(set).await?;
    }
    let count = async || {
        let statuses = namespace
            .api::<DaemonSet>()
            .list(&Default::default())
            .await?
            .into_iter()
            .flat_map(|it| it.status);
        let judged: Vec<_> = statuses.filter(|it| it.observed_generation.is_some()).collect();
        let pods = namespace.pods().await?;
        ensure!(
            judged.len() == sets.len()
                && judged.iter().map(|it| it.number_ready).sum::<i32>()
                    == judged.iter().map(|it| it.desired_number_scheduled).sum::<i32>()
        );
        Ok(pods.iter().filter(|pod| vramshare_dev::PodExt::node(*pod) == Some("a")).count())
    };
    cluster.wait_for("the DaemonSets to settle", count).await
}

#[tokio::test]
#[ignore = "peers tier"]
async fn with_our_values_each_of_the_operators_daemon_sets_lands_on_a_pools_node() -> Result<()> {
    let Some(source) = built_by_hand("gpu-operator", &["deployments", "assets"]).await? else {
        return Ok(());
    };
    let machine = NodeSpec::new("a").cards(1, "Tesla T4", 16384).in_pool("t4");
    let cluster = ClusterSpec::new([machine.clone(), NodeSpec::new("cpu")]).pool(&machine).start().await?;
    let (before, after) = (cluster.plain_namespace().await?, cluster.plain_namespace().await?);

    assert_eq!(landed(&cluster, &before, &daemon_sets(&cluster, source.path(), &[]).await?).await?, 0);
    diagnosis(&cluster, "so a pool's nodes would get no driver", "gpu-operator/values.yaml").await?;
    before.kubectl(&["delete", "daemonsets", "--all"]).await?;

    let values = deploy("examples/gpu-operator/values.yaml").display().to_string();
    let sets = daemon_sets(&cluster, source.path(), &["--values", &values]).await?;
    assert_eq!(landed(&cluster, &after, &sets).await?, OPERANDS.len() + 1);
    recovery(&cluster).await.map(drop)
}
