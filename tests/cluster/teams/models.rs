//! Namespaces that are kept to some models.

use anyhow::Result;
use vramshare_dev::{PodExt, TestPod};

use super::{assert_says, site, until_says};
use crate::install::support::cli::diagnosis;

#[tokio::test]
async fn notebooks_leave_the_a100_alone_and_a_quota_of_it_holds_for_a_burst() -> Result<()> {
    let site @ (cluster, namespace) = &site().await?;
    namespace.run(&TestPod::new("server").gpu_mem("17Gi")).await?;
    assert_eq!(namespace.run(&TestPod::new("notebook").gpu_mem("4Gi")).await?.node(), Some("a"));

    let allow = format!(r#"k annotate --overwrite namespace {} "vramshare.io/models=$1""#, namespace.name);
    until_says(site, &allow, "A100: 25Gi", "annotated").await?;
    diagnosis(cluster, "is no model", "").await?;
    until_says(site, &allow, "A100=25Gi", "annotated").await?;
    let (dry_run, on_t4) = (
        r#"! echo "$1" | k create --dry-run=server -f -"#,
        TestPod::new("p").gpu_mem("1Gi").annotation("vramshare.io/models", "T4"),
    );
    let denial =
        until_says(site, dry_run, &on_t4.json().to_string(), "no card is of a model that both allow").await?;
    assert_says(&denial, "A100");

    namespace.create_all((0..6).map(|n| TestPod::new(format!("p{n}")).gpu_mem("4Gi"))).await?;
    namespace.wait_for_running(4).await?;
    let refused =
        format!("vramshare_quota_refused_gib{{namespace=\"{}\",model=\"NVIDIA A100\"}} 16", namespace.name);
    let is_counted = async || {
        let metrics = cluster.http_get(&cluster.product_pods("webhook").await?[0], "/metrics").await?;
        anyhow::ensure!(metrics.contains(&refused), "{metrics}");
        Ok(())
    };
    cluster.wait_for("four pods to wait for the quota", is_counted).await?;
    namespace.delete("server").await?;
    namespace.wait_for_running(7).await.map(drop)
}

#[tokio::test]
async fn a_sharing_pod_in_kube_system_is_denied_as_in_any_namespace_that_has_not_opted_in() -> Result<()> {
    let create = r#"! echo "$1" | kubectl create -n kube-system --dry-run=server -f -"#;
    let pod = TestPod::new("p").label("sharedgpu/gpu_request", "0.5").json().to_string();
    until_says(&site().await?, create, &pod, "namespace kube-system has not opted in").await.map(drop)
}
