//! What kubectl and Kubernetes' own admission make of the pods that we rewrite.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use vramshare_dev::{PodExt, TestPod, WORKLOAD_IMAGE};

use super::shell;
use crate::{
    install::support::cli::{diagnosis, vramshare},
    operating::assert_says,
    sharing::{denial, mixed, sized},
};

const DRY_RUN: &str = r#"printf %s "$1" | k create --dry-run=server -f - || true"#;

#[tokio::test]
async fn a_debugging_container_gets_no_card_and_a_copy_keeps_its_share() -> Result<()> {
    let cluster = mixed().shared().await?;
    let namespace = cluster.namespace().await?;
    namespace.run(&TestPod::new("kai").annotation("gpu-memory", "2000")).await?;
    let debug = "k debug kai --profile=general --image=$1 -c probe --env=NVIDIA_VISIBLE_DEVICES=all -- env
                 k debug kai --profile=general --image=$1 -c probe --copy-to=copy";
    assert_says(
        &shell(&cluster, &namespace, debug, WORKLOAD_IMAGE).await?,
        "keeps the share of the pod that it copies",
    );

    assert_says(
        &shell(&cluster, &namespace, "k annotate pod kai --overwrite gpu-memory=$1", "3000").await?,
        "the pod keeps 2000 MiB",
    );

    let has_run = async || {
        let log = namespace.logs("kai", "probe").await?;
        ensure!(log.contains("NVIDIA_VISIBLE_DEVICES=void"), "it printed {log}");
        Ok(())
    };
    cluster.wait_for("the debugging container to run", has_run).await?;
    let copy = namespace.wait_for_phase("copy", "Running").await?;
    let env = cluster.container_env(&copy, "main").await?;
    assert_eq!(Some(env["NVIDIA_VISIBLE_DEVICES"].as_str()), copy.booked_uuid());
    assert_eq!(env["VRAMSHARE_GPU_MEM_BYTES"], (2000u64 << 20).to_string());
    Ok(())
}

#[tokio::test]
async fn limit_ranges_and_quotas_on_hamis_resources_are_kept_or_named() -> Result<()> {
    let cluster = mixed().shared().await?;
    let namespace = cluster.namespace().await?;
    let hami =
        |name, cards| TestPod::new(name).limit("nvidia.com/gpu", cards).limit("nvidia.com/gpumem", "2000");
    let is_told = async |pod: TestPod, why: &str| {
        let check = async || {
            let said = shell(&cluster, &namespace, DRY_RUN, &pod.json().to_string()).await?;
            ensure!(said.contains(why), "kubectl says {said}");
            Ok(())
        };
        cluster.wait_for(&format!("kubectl to say `{why}`"), check).await
    };
    is_told(TestPod::new("whole").limit("nvidia.com/gpu", "1"), "set the chart's spellings.nvidia=true")
        .await?;

    let limits = json!([{"type": "Container", "max": {"nvidia.com/gpu": "2"}}]);
    let range = json!({"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "r"}, "spec": {"limits": limits}});
    namespace.apply(&range.to_string()).await?;
    is_told(hami("greedy", "3"), "allows 2 of nvidia.com/gpu, not 3").await?;
    cluster
        .wait_for("each replica to know of the LimitRange", async || {
            namespace.create(&hami("valid", "1")).await
        })
        .await?;
    namespace.wait_for_phase("valid", "Running").await?;

    namespace
        .kubectl(&[
            "create",
            "quota",
            "q",
            "--hard=requests.nvidia.com/gpumem=4096,limits.vramshare.io/gpu-mem=8Gi",
        ])
        .await?;
    is_told(hami("uncounted", "1"), "--hard=requests.vramshare.io/gpu-mem=").await?;
    cluster.kubectl(&["label", "namespace", &namespace.name, "vramshare.io/enforcement=kill"]).await?;
    let doctor =
        diagnosis(&cluster, "vramshare.io/enforcement=\"kill\", which means nothing", "protect|evict|warn")
            .await?;
    doctor.has_finding("warn", "on requests.nvidia.com/gpumem does not count", "kubectl create quota")?;
    doctor.has_finding("warn", "on limits.vramshare.io/gpu-mem does not count", "kubectl create quota")?;
    doctor.has_finding("warn", "gives nvidia.com/gpu to every container", "vramshare.io/max-gpu-mem=8Gi")?;
    let report: Value = serde_json::from_str(&vramshare(&cluster, "doctor -o json").await?.text)?;
    assert!(
        report["passed"] == false && report["findings"].to_string().contains("means nothing"),
        "{report}"
    );
    Ok(())
}

#[tokio::test]
async fn the_guard_names_the_opt_in_and_ledger_writes_have_their_own_priority() -> Result<()> {
    let cluster = mixed().shared().await?;
    assert_says(
        &denial(&cluster.plain_namespace().await?, &sized("p", 1)).await?,
        "vramshare.io/enabled=true",
    );

    cluster.namespace().await?.create(&sized("p", 1)).await?;
    let series =
        r#"dispatched_requests_total{flow_schema="vramshare-webhook",priority_level="workload-high"}"#;
    assert!(cluster.kubectl(&["get", "--raw=/metrics"]).await?.contains(series));
    assert_says(&vramshare(&cluster, "migration").await?.text, "there is nothing to move");
    Ok(())
}
