//! Other projects' real programs: `cargo dev test --peers`.

mod cert_manager;
mod cluster_autoscaler;
mod gpu_operator;
mod karpenter;
mod kueue;
mod nvidia_toolkit;

use std::io::{Write, stderr};
use std::path::Path;

use anyhow::Result;
use tempfile::TempDir;
use tokio::process::Command;
use vramshare_dev::host::{cache, checkout};
use vramshare_dev::{Cluster, ClusterSpec, NodeSpec, SYSTEM_NAMESPACE, run, run_with_input};

use crate::sharing::{check_cards, sized};

/// A project's folder in `VRAMSHARE_DEV_PEERS`, copied to where machines see it. `go install` refuses these programs,
/// so without the folder the test is skipped, and says so past the test runner's capture.
async fn built_by_hand(project: &str, files: &[&str]) -> Result<Option<TempDir>> {
    let folder = std::env::var_os("VRAMSHARE_DEV_PEERS").map(|peers| Path::new(&peers).join(project));
    let Some(folder) = folder.filter(|folder| folder.exists()) else {
        let files = files.join(", ");
        writeln!(
            stderr(),
            "SKIPPED: {project} was not run. It needs $VRAMSHARE_DEV_PEERS/{project} with {files}; see tests/README.md"
        )?;
        return Ok(None);
    };
    let copy = tempfile::tempdir_in(checkout::state()?)?;
    run(Command::new("cp").arg("-rL").args(files).arg(copy.path()).current_dir(folder)).await?;
    Ok(Some(copy))
}

/// Starts a controller beside the control plane, as the cluster's administrator. Not all of them heed `--kubeconfig`.
async fn start_controller(cluster: &Cluster, name: &str, program: &Path, flags: &[&str]) -> Result<()> {
    let plane = cluster.control_plane();
    plane.shell("mkdir -p /root/.kube; cp /etc/kubernetes/admin.conf /root/.kube/config").await?;
    plane.spawn(name, program, flags).await
}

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

#[cfg(target_arch = "x86_64")]
#[tokio::test]
#[ignore = "peers tier"]
async fn the_memory_cap_holds_under_the_libcuda_of_older_drivers_and_in_the_real_nvidia_smi() -> Result<()> {
    use vramshare_dev::host::libraries::{self, LIBCUDA};

    use crate::cap::nvidia::{CASES, SHARES, python, rig};

    let debian = libraries::debian_driver().await?;
    let packaged = debian.join("usr/lib/x86_64-linux-gnu/nvidia/current");
    let version =
        std::fs::read_link(packaged.join("libcuda.so.1"))?.to_string_lossy().replace("libcuda.so.", "");
    let mut drivers = vec![(version.as_str(), packaged.clone())];
    for version in &LIBCUDA[1..] {
        drivers.push((version, libraries::libcuda(version).await?));
    }
    for (version, folder) in drivers {
        let rig = rig(version, &folder, &SHARES).await?;
        for case in CASES {
            assert_eq!(python(&rig, true, case).await?, "passed\n");
        }
    }

    let mut rig = rig(&version, &packaged, &SHARES).await?;
    rig.use_library(&packaged, "libnvidia-ml.so.1")?;
    let program = rig.mount(&debian, "debian").join("usr/lib/nvidia/current/nvidia-smi");
    let shown = async |is_capped| {
        let query = ["--query-gpu=memory.total,memory.reserved,memory.free", "--format=csv,noheader,nounits"];
        run(rig.command(&rig.preloads(is_capped), &program).args(query)).await
    };
    assert_eq!(shown(false).await?, "16384, 400, 15984\n16384, 400, 15984\n");
    assert_eq!(shown(true).await?, "1024, 0, 1024\n2048, 0, 2048\n");
    Ok(())
}
