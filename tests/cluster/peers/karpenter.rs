//! The real Karpenter, with its own simulated cloud provider and the shipped NodePool. That provider makes bare Node
//! objects, so the test starts a kubelet under each name.

use std::convert::Infallible;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};
use vramshare_dev::host::cache;
use vramshare_dev::{Cluster, ClusterSpec, NodeSpec, run, run_with_input};

use super::{built_by_hand, start_controller};
use crate::install::support::{deploy, kubectl};
use crate::pools::cloud::{self, Cloud, machine};
use crate::sharing::{sized, wait_for_waiting};

#[tokio::test]
#[ignore = "peers tier"]
async fn karpenter_buys_one_node_for_eight_halves_and_returns_the_pool_to_zero() -> Result<()> {
    let Some(folder) = built_by_hand("karpenter", &["crds"]).await? else { return Ok(()) };
    let cloud = Cloud::new(cloud::cluster().start().await?);
    start(&cloud.cluster, &folder.path().join("crds")).await?;
    let done = tokio::select! {
        failed = run_kubelets(&cloud) => failed.map(drop),
        done = cloud.grows_from_zero_and_past_a_full_node_and_returns_to_zero() => done,
    };
    done.with_context(|| {
        format!("Karpenter said:\n{}", cloud.cluster.control_plane().service_log("karpenter"))
    })
}

async fn start(cluster: &Cluster, definitions: &Path) -> Result<()> {
    let program = cache::go_program("kwok", "sigs.k8s.io/karpenter/kwok", "v1.14.1").await?;
    run(cluster.command("kubectl").args(["apply", "--server-side", "-f"]).arg(definitions)).await?;
    kubectl(cluster, "wait crd --all --for=condition=Established").await?;

    let is = |key: &str, value: &str| json!({"key": key, "operator": "In", "values": [value]});
    let instance_type = |(name, cards, price): (&str, u8, f64)| {
        let requirements =
            [is("karpenter.sh/capacity-type", "on-demand"), is("topology.kubernetes.io/zone", "a")];
        json!({
            "name": name, "architecture": "amd64", "operatingSystems": ["linux"],
            "offerings": [{"Price": price, "Requirements": requirements}],
            "resources": {"cpu": "4", "memory": "8Gi", "nvidia.com/gpu": cards},
        })
    };
    let types = [("g4dn.xlarge", 1, 0.5), ("g4dn.12xlarge", 4, 3.9)].map(instance_type);
    cluster.control_plane().write("/etc/instance-types.json", json!(types).to_string())?;
    let flags = ["--disable-leader-election", "--instance-types-file-path=/etc/instance-types.json"];
    start_controller(cluster, "karpenter", &program, &flags).await?;

    let class = json!({"apiVersion": "karpenter.kwok.sh/v1alpha1", "kind": "KWOKNodeClass", "metadata": {"name": "gpu"}, "spec": {}});
    let mut pool: Value =
        serde_saphyr::from_str(&std::fs::read_to_string(deploy("autoscaling/karpenter.yaml"))?)?;
    let class_name = json!({"group": "karpenter.kwok.sh", "kind": "KWOKNodeClass"});
    let here = json!({"template": {"spec": {"nodeClassRef": class_name}}, "disruption": {"consolidateAfter": "20s"}});
    json_patch::merge(&mut pool["spec"], &here);
    for object in [class, pool] {
        run_with_input(cluster.command("kubectl").args(["apply", "-f", "-"]), &object.to_string()).await?;
    }
    Ok(())
}

async fn run_kubelets(cloud: &Cloud) -> Result<Infallible> {
    let mut looks = tokio::time::interval(Duration::from_millis(200));
    loop {
        looks.tick().await;
        let (nodes, machines) = (cloud.nodes().await?, cloud.machines());
        for node in nodes.iter().filter(|node| !machines.contains(&node.name_any())) {
            // The provider fills these in, and no machine has them before its plugins do.
            let none = json!({"nvidia.com/gpu": null});
            let patch = Patch::Merge(json!({"status": {"capacity": none, "allocatable": none}}));
            cloud
                .cluster
                .api::<Node>()
                .patch_status(&node.name_any(), &PatchParams::default(), &patch)
                .await?;
            let mut spec = machine(&node.name_any());
            spec.driver.cards.truncate(
                if node.labels()["node.kubernetes.io/instance-type"] == "g4dn.xlarge" { 1 } else { 4 },
            );
            cloud.buy(spec).await?;
        }
        for name in machines.iter().filter(|name| nodes.iter().all(|node| node.name_any() != **name)) {
            cloud.cluster.remove_node(name).await?;
        }
    }
}

/// Both pools are the same NodePool, whose nodes have less disk than the first declares.
#[tokio::test]
#[ignore = "peers tier"]
async fn pods_that_karpenter_refuses_for_their_disk_go_on_to_a_pool_that_declares_none() -> Result<()> {
    let Some(folder) = built_by_hand("karpenter", &["crds"]).await? else { return Ok(()) };
    let pool = |at, name| {
        let fields = [
            name,
            "nodeSelector.gpu-pool=t4",
            "model=T4",
            "cardMemory=16Gi",
            "cards=4",
            "cpu=2",
            "memory=8Gi",
        ];
        fields.map(|field| format!("autoscaling.pools[{at}].{field}")).join(",")
    };
    let spec = ClusterSpec::new([NodeSpec::new("cpu")]).set(pool(0, "name=roomy")).set(pool(1, "name=plain"));
    let cloud = Cloud::new(spec.set("autoscaling.pools[0].resources.ephemeral-storage=100Gi").start().await?);
    let (cluster, namespace) = (&cloud.cluster, cloud.cluster.namespace().await?);
    namespace.create_object(&sized("disk", 4).limit("ephemeral-storage", "8Gi").deployment(3)?).await?;
    wait_for_waiting(cluster, &namespace, 3, "pool roomy has been asked").await?;
    start(cluster, &folder.path().join("crds")).await?;
    let is_bought = async || {
        ensure!(
            cloud.nodes().await?.len() == 1,
            "Karpenter said:\n{}",
            cluster.control_plane().service_log("karpenter")
        );
        Ok(())
    };
    cluster.wait_within("a node", Duration::from_secs(180), is_bought).await?;
    wait_for_waiting(cluster, &namespace, 3, "pool plain").await?;
    let events =
        kubectl(cluster, "get events -n vramshare-placeholders --field-selector reason=FailedScheduling")
            .await?;
    assert!(events.contains("pod/roomy-") && events.contains("ephemeral-storage"), "{events}");
    Ok(())
}
