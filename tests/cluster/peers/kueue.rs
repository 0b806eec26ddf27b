//! Team queues with the real Kueue and the shipped example.

use std::fs;

use anyhow::{Result, ensure};
use k8s_openapi::{ByteString, api::batch::v1::Job};
use kube::ResourceExt;
use serde_json::{Value, json};
use vramshare_dev::{
    Cluster, ClusterSpec, Namespace, NodeSpec, PodExt, TestPod,
    host::{cache, checkout},
    run_with_input,
};
use vramshare_shared::quantity;

use crate::sharing::{check_cards, sized};

const QUEUE: &str = "kueue.x-k8s.io/queue-name";

fn example(name: &str) -> Result<String> {
    Ok(fs::read_to_string(checkout::root().join("deploy/examples/kueue").join(name))?)
}

async fn apply(cluster: &Cluster, manifest: &str) -> Result<String> {
    run_with_input(cluster.command("kubectl").args(["apply", "--filename=-"]), manifest).await
}

/// `go install` brings no CRDs. These have no schema but the one default that the program relies on.
fn definition(kind: &str, plural: &str) -> Value {
    let any = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    let mut schema = any.clone();
    if kind == "Workload" {
        schema["properties"]["spec"] = any;
        schema["properties"]["spec"]["properties"] = json!({"active": {"type": "boolean", "default": true}});
    }
    let version = json!({
        "name": "v1beta2", "served": true, "storage": true, "subresources": {"status": {}}, "schema": {"openAPIV3Schema": schema},
    });
    let scope = if ["Workload", "LocalQueue"].contains(&kind) { "Namespaced" } else { "Cluster" };
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.kueue.x-k8s.io")},
        "spec": {"group": "kueue.x-k8s.io", "scope": scope, "names": {"kind": kind, "plural": plural}, "versions": [version]},
    })
}

/// Kueue runs beside the API server, and borrows its certificate.
async fn start_kueue(cluster: &Cluster, changes: Value) -> Result<()> {
    let program = cache::go_program("kueue", "sigs.k8s.io/kueue/cmd/kueue", "v0.17.0").await?;
    for (kind, plural) in [
        ("AdmissionCheck", "admissionchecks"),
        ("ClusterQueue", "clusterqueues"),
        ("Cohort", "cohorts"),
        ("LocalQueue", "localqueues"),
        ("ResourceFlavor", "resourceflavors"),
        ("Topology", "topologies"),
        ("Workload", "workloads"),
        ("WorkloadPriorityClass", "workloadpriorityclasses"),
    ] {
        apply(cluster, &definition(kind, plural).to_string()).await?;
    }
    cluster.kubectl(&["wait", "crd", "--all", "--for=condition=Established"]).await?;

    let (plane, certificates) = (cluster.control_plane(), "/etc/kueue/metrics/certs");
    for ending in ["crt", "key"] {
        plane.write(
            format!("{certificates}/tls.{ending}"),
            fs::read(plane.path(format!("/etc/kubernetes/server.{ending}")))?,
        )?;
    }
    let mut configuration: Value = serde_saphyr::from_str(&example("configuration.yaml")?)?;
    let here = json!({
        "internalCertManagement": {"enable": false},
        "webhook": {"certDir": certificates},
        "leaderElection": {"leaderElect": false},
        "integrations": {"frameworks": ["batch/job", "pod"]},
        // Without a schema, a server-side apply would replace whole lists of conditions.
        "featureGates": {"WorkloadRequestUseMergePatch": true, "MultiKueue": false, "VisibilityOnDemand": false},
    });
    json_patch::merge(&mut configuration, &here);
    json_patch::merge(&mut configuration, &changes);
    plane.write("/etc/kueue/configuration.yaml", configuration.to_string())?;
    plane
        .spawn(
            "kueue",
            program,
            &["--config=/etc/kueue/configuration.yaml", "--kubeconfig=/etc/kubernetes/admin.conf"],
        )
        .await?;
    let is_serving = async || {
        let log = plane.service_log("kueue");
        ensure!(log.contains("Serving webhook server"), "its log is {log}");
        Ok(())
    };
    cluster.wait_for("Kueue to serve", is_serving).await?;

    let authority = ByteString(fs::read(plane.path("/etc/kubernetes/ca.crt"))?);
    let hook = |(group, kind): (&str, &str)| {
        json!({
            "name": format!("{kind}.kueue.x-k8s.io"), "admissionReviewVersions": ["v1"], "sideEffects": "None",
            "clientConfig": {"url": format!("https://127.0.0.1:9443/mutate-{group}-v1-{kind}"), "caBundle": authority},
            "objectSelector": {"matchExpressions": [{"key": QUEUE, "operator": "Exists"}]},
            "rules": [{"operations": ["CREATE"], "apiGroups": [group], "apiVersions": ["v1"], "resources": [format!("{kind}s")]}],
        })
    };
    let hooks = json!({
        "apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration",
        "metadata": {"name": "kueue"}, "webhooks": ([("batch", "job"), ("", "pod")].map(hook)),
    });
    apply(cluster, &hooks.to_string()).await.map(drop)
}

async fn submit(team: &Namespace, name: &str) -> Result<()> {
    let mut job = sized(name, 8).job(1)?;
    job.labels_mut().insert(QUEUE.into(), "gpus".into());
    job.spec.get_or_insert_default().backoff_limit = Some(6);
    team.create_object(&job).await.map(drop)
}

/// Waits until this many of the team's Jobs run, and Kueue has said of the others that they lack quota.
async fn expect(cluster: &Cluster, team: &Namespace, running: usize, held: usize) -> Result<()> {
    let check = async || {
        let jobs = team.api::<Job>().list(&Default::default()).await?;
        let suspended = jobs
            .iter()
            .filter(|job| job.spec.as_ref().is_some_and(|spec| spec.suspend == Some(true)))
            .count();
        let workloads = team
            .kubectl(&["get", "workloads", "-o", "jsonpath={.items[*].status.conditions[*].message}"])
            .await?;
        let lacking = workloads.matches("insufficient unused quota for vramshare.io/gpu-mem").count();
        ensure!(
            suspended == held && (held == 0 || lacking > 0),
            "{suspended} are suspended, and Kueue says: {workloads}"
        );
        Ok(())
    };
    cluster.wait_for(&format!("Kueue to hold {held} Jobs of {}", team.name), check).await?;
    check_cards(cluster, team, &team.wait_for_running(running).await?).await.map(drop)
}

#[tokio::test]
#[ignore = "peers tier"]
async fn kueue_keeps_quotas_in_gpu_memory_lends_them_and_takes_them_back() -> Result<()> {
    // There is room for a fifth Job, so only Kueue can hold it.
    let cluster = ClusterSpec::new([NodeSpec::new("a").cards(3, "Tesla T4", 16384)]).start().await?;
    start_kueue(&cluster, json!({})).await?;
    let (a, b) =
        (cluster.open_namespace("team-a", true).await?, cluster.open_namespace("team-b", true).await?);
    apply(&cluster, &example("queues.yaml")?).await?;

    for name in ["a1", "a2", "a3", "a4", "a5"] {
        submit(&a, name).await?;
    }
    expect(&cluster, &a, 4, 1).await?;
    for name in ["b1", "b2", "b3"] {
        submit(&b, name).await?;
    }
    expect(&cluster, &b, 2, 1).await?;
    expect(&cluster, &a, 2, 3).await?;

    // A pod that is queued by itself is counted by what the webhook has charged it, however it asks.
    for team in [&a, &b] {
        team.kubectl(&["delete", "jobs", "--all", "--cascade=foreground"]).await?;
    }
    let pair = TestPod::new("pair")
        .annotation("vramshare.io/fraction", "0.75")
        .annotation("vramshare.io/cards", "2");
    check_cards(&cluster, &a, &[a.run(&pair.label(QUEUE, "gpus")).await?]).await?;
    wait_until_counted(&cluster, 24 << 10).await?;
    assert!(a.pod("pair").await?.is_running());
    Ok(())
}

async fn wait_until_counted(cluster: &Cluster, mib: u64) -> Result<()> {
    let usage = "jsonpath={.status.flavorsUsage[0].resources[?(@.name=='vramshare.io/gpu-mem')].total}";
    let is_counted = async || {
        let used = cluster.kubectl(&["get", "clusterqueue", "team-a", "-o", usage]).await?;
        ensure!(quantity::units(&used) == Ok(mib << 20), "it counts {used}");
        Ok(())
    };
    cluster.wait_for(&format!("Kueue to count {mib} MiB"), is_counted).await
}

/// Each is run as a Job, which is queued whole or, if its pod has the label, by its pods. It comes with the MiB that Kueue is to count.
async fn each_is_counted(changes: Value, pods: Vec<(TestPod, u64)>) -> Result<()> {
    let node = NodeSpec::new("a").cards(2, "Tesla T4", 16384).split_card("A100", 40960, "1g.5gb")?;
    let cluster = ClusterSpec::new([node])
        .set("spellings.nvidia=true,spellings.hami=true,spellings.kai=true")
        .start()
        .await?;
    start_kueue(&cluster, changes).await?;
    let team = cluster.open_namespace("team-a", true).await?;
    cluster.open_namespace("team-b", true).await?;
    apply(&cluster, &example("queues.yaml")?).await?;
    for (pod, mib) in pods {
        let mut job = pod.job(1)?;
        // A Job with no labels would be given those of its template.
        job.metadata.labels = Some([("team".into(), "a".into())].into());
        if pod.json()["metadata"]["labels"][QUEUE].is_null() {
            job.labels_mut().insert(QUEUE.into(), "gpus".into());
        }
        team.create_object(&job).await?;
        if mib == NEVER {
            let says = async || {
                let said = team
                    .kubectl(&["get", "workloads", "-o", "jsonpath={.items[*].status.conditions[*].message}"])
                    .await?;
                ensure!(said.contains("unavailable in ClusterQueue"), "it says {said}");
                Ok(())
            };
            cluster.wait_for("Kueue to refuse the Job", says).await?;
            continue;
        }
        team.wait_for_running(1).await?;
        wait_until_counted(&cluster, mib).await?;
        team.kubectl(&["delete", "jobs", "--all", "--cascade=foreground"]).await?;
        wait_until_counted(&cluster, 0).await?;
    }
    Ok(())
}

/// For a Job that Kueue does not admit.
const NEVER: u64 = 0;

#[tokio::test]
#[ignore = "peers tier"]
async fn kueue_admits_and_counts_every_spelling_only_with_the_examples_transformations() -> Result<()> {
    let (pod, by_pods) = (TestPod::new, |name| TestPod::new(name).label(QUEUE, "gpus"));
    each_is_counted(json!({"resources": {"transformations": null}}), vec![(pod("aliyun").aliyun(4), NEVER)])
        .await?;
    let spellings = vec![
        (pod("aliyun").aliyun(4), 4096),
        (pod("whole").limit("nvidia.com/gpu", "1"), 16384),
        (pod("slice").limit("nvidia.com/mig-1g.5gb", "1"), 5120),
        (by_pods("aliyun-pods").aliyun(3), 3072),
        (by_pods("kai").annotation("gpu-memory", "2048"), 2048),
        (
            by_pods("kubeshare").label("sharedgpu/gpu_request", "0.25").label("sharedgpu/gpu_limit", "1.0"),
            4096,
        ),
        (by_pods("isolated").gpu_mem("1Gi").annotation("vramshare.io/isolated", "true"), 16384),
    ];
    each_is_counted(json!({}), spellings).await?;
    let hami = vec![
        (
            pod("size")
                .limit("nvidia.com/gpu", "2")
                .limit("nvidia.com/gpumem", "3000")
                .limit("nvidia.com/gpucores", "30"),
            6000,
        ),
        (pod("part").limit("nvidia.com/gpu", "1").limit("nvidia.com/gpumem-percentage", "50"), 8200),
        (by_pods("whole").limit("nvidia.com/gpu", "1"), 16384),
    ];
    each_is_counted(serde_saphyr::from_str(&example("hami.yaml")?)?, hami).await
}
