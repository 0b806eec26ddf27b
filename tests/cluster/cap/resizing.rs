//! Resizing running pods, on the local cluster.

use anyhow::{Result, ensure};
use serde_json::json;
use vramshare_dev::{Namespace, Signal};

use super::{
    borrowing::{borrower, can_take},
    pods::{hold, label, pod, spec, total_seen},
};

/// As a tenant. Returns what it printed, or why it failed.
async fn resize(namespace: &Namespace, arguments: &str) -> Result<String, String> {
    let arguments: Vec<_> =
        ["vramshare", "resize", "--as=tenant"].into_iter().chain(arguments.split(' ')).collect();
    namespace.kubectl(&arguments).await.map_err(|error| format!("{error:#}"))
}

async fn let_tenant_edit(cluster: &vramshare_dev::Cluster, namespace: &Namespace) -> Result<()> {
    namespace.kubectl(&["create", "rolebinding", "edit", "--clusterrole=edit", "--user=tenant"]).await?;
    let may = async || namespace.kubectl(&["auth", "can-i", "patch", "pods", "--as=tenant"]).await;
    cluster.wait_for("the role to count", may).await.map(drop)
}

#[tokio::test]
async fn a_tenant_resizes_a_running_pod_within_its_quota_and_the_size_outlives_every_restart() -> Result<()> {
    let cluster = spec().shared().await?;
    let namespace = cluster.namespace().await?;
    let_tenant_edit(&cluster, &namespace).await?;
    namespace.kubectl(&["create", "quota", "gpu", "--hard=requests.vramshare.io/gpu-mem=8Gi"]).await?;
    namespace.kubectl(&["wait", "quota/gpu", "--for=jsonpath={.status.used}"]).await?;
    let before = namespace.run(&pod("p").gpu_mem("2Gi").spec(json!({"restartPolicy": "Always"}))).await?;
    hold(&namespace, "p", "main", 1000).await?;

    assert_eq!(resize(&namespace, "p 7Gi").await, Ok("pod/p has 7 GiB\n".into()));
    hold(&namespace, "p", "main", 4000).await?;
    let denial = namespace.create(&pod("other").gpu_mem("2Gi")).await.unwrap_err().to_string();
    assert!(denial.contains("have grown by 5 GiB"), "{denial}");
    assert!(resize(&namespace, "p 9Gi --timeout=3s").await.unwrap_err().contains("has 1 GiB of requests"));
    assert!(resize(&namespace, "p 17Gi").await.unwrap_err().contains("card a/0 has 16 GiB"));

    assert!(
        resize(&namespace, "p 3Gi --timeout=3s")
            .await
            .unwrap_err()
            .contains("until the pod uses 3 GiB or less")
    );
    assert!(can_take(&namespace, "p", 900).await?);
    namespace.exec("p", "main", "killall -9 gpu-use").await?;
    namespace.kubectl(&["wait", "pod/p", "--for=condition=vramshare.io/Resized"]).await?;
    assert!(can_take(&namespace, "p", 2672).await? && !can_take(&namespace, "p", 2674).await?);
    assert_eq!(
        cluster.container_pid(&namespace.pod("p").await?, "main")?,
        cluster.container_pid(&before, "main")?
    );

    cluster.signal_agent("a", Signal::SIGKILL).await?;
    cluster.signal_webhooks(Signal::SIGKILL).await?;
    cluster.signal_pod(&before, Signal::SIGKILL).await?;
    cluster.kubectl(&["delete", "gpunode", "a"]).await?;
    let is_kept = async || {
        let booked = cluster.kubectl(&["get", "gpunode", "a", "-o", "jsonpath={.status.booked}"]).await?;
        ensure!(booked == "3 GiB" && total_seen(&namespace, "p").await? == "3072", "it has booked {booked}");
        Ok(())
    };
    cluster.wait_for("all to be back", is_kept).await?;
    assert_eq!(
        resize(&namespace, "p 3Gi --limit 6Gi --timeout=60s").await,
        Ok("pod/p has 3 GiB with a limit of 6 GiB\n".into())
    );
    assert!(can_take(&namespace, "p", 5744).await?);
    Ok(())
}

#[tokio::test]
async fn growth_takes_a_loan_back_and_an_uncapped_pod_is_told_that_it_cannot_be_resized() -> Result<()> {
    let cluster = spec().shared().await?;
    let (namespace, free) = (cluster.namespace().await?, cluster.namespace().await?);
    label(&cluster, &free, "false").await?;
    tokio::try_join!(let_tenant_edit(&cluster, &namespace), let_tenant_edit(&cluster, &free))?;
    namespace.create_all([borrower("notebook"), pod("p").gpu_mem("2Gi")]).await?;
    namespace.wait_for_running(2).await?;
    hold(&namespace, "notebook", "main", 9000).await?;

    let exhaustions = cluster.node("a").exhaustions()?;
    let said = resize(&namespace, "p 12Gi --timeout=60s").await;
    assert_eq!(
        said,
        Ok("Pods that have borrowed this memory are evicted for it.\npod/p has 12 GiB\n".into())
    );
    hold(&namespace, "p", "main", 11888).await?;
    namespace.wait_for_event("notebook", "EvictedForBorrowing").await?;
    assert_eq!(cluster.node("a").exhaustions()?, exhaustions);

    free.run(&pod("p").gpu_mem("1Gi")).await?;
    assert!(resize(&free, "p 2Gi").await.unwrap_err().contains("started without the memory cap"));
    Ok(())
}
