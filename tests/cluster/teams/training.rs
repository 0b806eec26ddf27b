//! Training jobs. Each file in `made` has an object with a gang's size, and then the pods that a real controller made for it:
//! Kubeflow Trainer 2.3, JobSet 0.12 or KubeRay 1.7. The pods' volumes, and all of their containers but the names, images and
//! resources, are left out.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use vramshare_dev::{IDLE, PodExt, TestPod, WORKLOAD_IMAGE};

use super::{assert_says, shell, site, until_says};

/// It has no schema, as no controller reads it here.
fn definition(object: &Value) -> Result<Value> {
    let (group, version) =
        object["apiVersion"].as_str().and_then(|it| it.split_once('/')).context("it has no group")?;
    let plural = format!("{}s", object["kind"].as_str().unwrap_or_default().to_lowercase());
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let versions = json!([{"name": version, "served": true, "storage": true, "schema": schema}]);
    Ok(json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{group}")},
        "spec": {"group": group, "scope": "Namespaced", "names": {"plural": plural, "kind": object["kind"]}, "versions": versions},
    }))
}

/// The local cluster has neither its owner, nor its images, nor its scheduler.
fn runnable(mut pod: Value) -> String {
    let spec = json!({"schedulerName": null, "initContainers": null, "terminationGracePeriodSeconds": 1});
    json_patch::merge(&mut pod, &json!({"metadata": {"ownerReferences": null}, "spec": spec}));
    json_patch::merge(
        &mut pod["spec"]["containers"][0],
        &json!({"image": WORKLOAD_IMAGE, "command": ["sh", "-c", IDLE]}),
    );
    pod.to_string()
}

#[tokio::test]
async fn the_ranks_that_real_controllers_make_start_together_on_distinct_cards() -> Result<()> {
    let site @ (cluster, namespace) = &site().await?;
    for (made, ranks) in [
        (include_str!("made/jobset.jsonl"), 4),
        (include_str!("made/trainer-coscheduling.jsonl"), 3),
        (include_str!("made/kuberay-volcano.jsonl"), 3),
        // Two gangs, which may share cards with each other.
        (include_str!("made/kuberay-multihost.jsonl"), 2),
    ] {
        let mut pods: Vec<Value> = made.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
        let gang = pods.remove(0);
        let define = r#"echo "$1" | k apply -f -; echo "$1" | k wait --for=condition=Established -f -"#;
        until_says(site, define, &definition(&gang)?.to_string(), "condition met").await?;
        until_says(site, r#"echo "$1" | k apply -f -"#, &gang.to_string(), "created").await?;

        let (all, last) = (pods.len(), pods.pop().context("it has no pods")?);
        // A pod with no GPU that the gang counts can be the last one too.
        let last = if gang["kind"] == "RayCluster" { std::mem::replace(&mut pods[0], last) } else { last };
        for pod in pods {
            namespace.apply(&runnable(pod)).await?;
        }
        until_says(site, "k get pods -o jsonpath={..reason}", "", "GroupIncomplete").await?;
        namespace.apply(&runnable(last)).await?;
        let running = namespace.wait_for_running(all).await?;
        let cards: BTreeSet<_> = running.iter().filter_map(PodExt::booked_uuid).collect();
        assert_eq!(cards.len(), ranks, "{gang}");
        assert!(cards.iter().all(|card| (0..4).any(|index| cluster.node("a").uuid(index) == *card)));
        namespace.delete_pods().await?;
    }
    Ok(())
}

#[tokio::test]
async fn drain_evicts_a_group_whole_or_not_at_all_and_its_owner_sees_the_reason() -> Result<()> {
    let site @ (cluster, namespace) = &site().await?;
    let member = |name| {
        let pod = TestPod::new(name).gpu_mem("1Gi").label("rank", name);
        pod.annotation("vramshare.io/group", "g").annotation("vramshare.io/group-size", "2")
    };
    namespace.create_all(["m0", "m1"].map(member)).await?;
    namespace.wait_for_running(2).await?;
    let card = namespace.pod("m0").await?.booked_uuid().context("it has no card")?.to_owned();
    namespace.kubectl(&["create", "pdb", "m1", "--selector=rank=m1", "--min-available=1"]).await?;
    let blocked = r#"! v drain "a/$1" --force --timeout=2s"#;
    until_says(site, blocked, &card, &format!("waiting to evict pod {}/m0", namespace.name)).await?;
    assert!(namespace.pods().await?.iter().all(|pod| pod.metadata.deletion_timestamp.is_none()));

    let drain = r#"k delete pdb m1; v drain "a/$1" --force --reason "the fan rattles"; v uncordon "a/$1""#;
    assert_says(
        &shell(cluster, namespace, drain, &card).await?,
        &format!("evicting pod {}/m1", namespace.name),
    );
    for name in ["m0", "m1"] {
        namespace.wait_for_event(name, "is being drained: the fan rattles").await?;
    }
    Ok(())
}
