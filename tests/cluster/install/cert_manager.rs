//! The webhook under cert-manager's Secret, as a real kubelet mounts and swaps it.

use anyhow::{Result, ensure};
use kube::ResourceExt;
use vramshare_dev::{Cluster, ClusterSpec, NodeSpec, run};

use super::support::cert_manager::CertManager;
use super::support::cli::{diagnosis, recovery};
use super::support::kubectl;
use super::support::load::under_load;
use super::support::tls::Replicas;

const CA: &str = "vramshare-ca";
const SERVING: &str = "vramshare-webhook";

#[tokio::test]
async fn cert_manager_is_used_where_it_is_installed_and_its_rotations_fail_no_create() -> Result<()> {
    let cluster =
        ClusterSpec::new([NodeSpec::new("a").cards(2, "Tesla T4", 16384)]).without_install().start().await?;
    diagnosis(&cluster, "vramshare is not installed", "helm install").await?;

    let cert_manager = CertManager::install(&cluster).await?;
    run(&mut cluster.install_command()).await?;
    diagnosis(
        &cluster,
        "vramshare-webhook-tls holds no readable certificate",
        "check that cert-manager runs",
    )
    .await?;
    cert_manager.issue(CA).await?;
    cert_manager.issue(SERVING).await?;
    diagnosis(&cluster, "has no caBundle", "cainjector").await?;
    cert_manager.inject(false).await?;
    cluster.wait_until_placing().await?;
    assert!(recovery(&cluster).await?.text.contains("from cert-manager"));
    // Helm drops unknown fields with a warning; this refuses them.
    let manifest = cluster.helm(&["get", "manifest", "vramshare", "-n", "vramshare-system"]).await?;
    let strict = ["apply", "--dry-run=server", "--validate=strict", "--filename=-"];
    vramshare_dev::run_with_input(cluster.command("kubectl").args(strict), &manifest).await?;

    let replicas = Replicas::of(&cluster).await?;
    let first = replicas.wait_for_other_than(None).await?;
    let rotations = async {
        // A renewal of both, with an injector that forgets the old CA while the old pair is still mounted.
        cert_manager.issue(CA).await?;
        cert_manager.issue(SERVING).await?;
        cert_manager.inject(false).await?;
        assert_eq!(replicas.served().await?.len(), 2);
        remount(&cluster, "renewed").await?;
        let second = replicas.wait_for_other_than(Some(&first)).await?;

        // A CA with a new key, which needs an injector that merges.
        kubectl(&cluster, "delete secret vramshare-ca -n vramshare-system").await?;
        cert_manager.issue(CA).await?;
        cert_manager.issue(SERVING).await?;
        cert_manager.inject(true).await?;
        remount(&cluster, "rekeyed").await?;
        let third = replicas.wait_for_other_than(Some(&second)).await?;

        cert_manager.issue_until(SERVING, 2021).await?;
        remount(&cluster, "expired").await?;
        wait_until_refused(&cluster).await?;
        assert_eq!(replicas.served().await?, [third.clone(), third]);
        Ok(())
    };
    under_load(&cluster, async || replicas.served().await.map(drop), rotations).await?;
    diagnosis(&cluster, "expired at 2021-01-01", "kubectl describe certificate").await?;

    let wrong_ca = async {
        kubectl(&cluster, "delete secret vramshare-ca -n vramshare-system").await?;
        cert_manager.issue(CA).await?;
        cert_manager.issue_until(SERVING, 2021).await?;
        cert_manager.inject(false).await
    };
    wrong_ca.await?;
    diagnosis(&cluster, "does not trust the webhook's certificate", "tls.mode=self-issued").await?;
    cluster.install(&["tls.mode=self-issued"]).await?;
    assert!(recovery(&cluster).await?.text.contains("self-issued"));
    Ok(())
}

/// Any change to a pod makes the kubelet refresh its Secrets now, and not at its next round.
async fn remount(cluster: &Cluster, mark: &str) -> Result<()> {
    let pods = "pod -n vramshare-system -l app.kubernetes.io/component=webhook";
    kubectl(cluster, &format!("annotate {pods} example.com/secret={mark} --overwrite")).await.map(drop)
}

async fn wait_until_refused(cluster: &Cluster) -> Result<()> {
    let refused = async || {
        for pod in cluster.product_pods("webhook").await? {
            let log = kubectl(cluster, &format!("logs -n vramshare-system {}", pod.name_any())).await?;
            ensure!(log.contains("until 2021-01-01"), "its log is:\n{log}");
        }
        Ok(())
    };
    cluster.wait_for("both replicas to refuse the expired certificate", refused).await
}
