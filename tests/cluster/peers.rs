//! Other projects' real programs: `cargo dev test --peers`.

use anyhow::Result;
use tokio::process::Command;
use vramshare_dev::host::{cache, checkout};
use vramshare_dev::{ClusterSpec, NodeSpec, SYSTEM_NAMESPACE, run, run_with_input};

use crate::sharing::{check_cards, sized};

/// As Argo CD and Flux do, with a kustomize that is not kubectl's own.
#[tokio::test]
#[ignore = "peers tier"]
async fn an_install_that_kustomize_builds_runs_a_pod() -> Result<()> {
    let kustomize = cache::go_program("kustomize", "sigs.k8s.io/kustomize/kustomize/v5", "v5.7.1").await?;
    let overlay = tempfile::tempdir_in(checkout::state()?)?;
    run(Command::new("cp").arg("-r").arg(checkout::root().join("deploy")).arg(overlay.path())).await?;
    let driver = serde_json::json!([
        {"op": "add", "path": "/spec/template/spec/containers/0/args/-", "value": "--driver-root=/driver"},
        {"op": "add", "path": "/spec/template/spec/containers/0/volumeMounts/-", "value": {"name": "driver", "mountPath": "/driver"}},
        {"op": "add", "path": "/spec/template/spec/volumes/-", "value": {"name": "driver", "hostPath": {"path": vramshare_dev::DRIVER_ROOT}}},
    ]);
    let kustomization = serde_json::json!({
        "resources": ["deploy"],
        "images": [{"name": "localhost/vramshare", "newTag": "dev"}],
        "patches": [{"target": {"kind": "DaemonSet"}, "patch": driver.to_string()}],
    });
    std::fs::write(overlay.path().join("kustomization.yaml"), kustomization.to_string())?;
    let manifests = run(Command::new(kustomize).arg("build").arg(overlay.path())).await?;
    assert!(manifests.contains(&format!("namespace: {SYSTEM_NAMESPACE}")));

    let cluster =
        ClusterSpec::new([NodeSpec::new("a").cards(2, "Tesla T4", 16384)]).without_install().start().await?;
    run_with_input(cluster.command("kubectl").args(["apply", "--server-side", "-f", "-"]), &manifests)
        .await?;
    cluster.wait_until_placing().await?;
    let namespace = cluster.namespace().await?;
    check_cards(&cluster, &namespace, &[namespace.run(&sized("p", 4)).await?]).await.map(drop)
}
