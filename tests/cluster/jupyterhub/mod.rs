//! The pods that JupyterHub's chart and KubeSpawner make from `deploy/examples/jupyterhub`. `make_pods.py` writes them.

use anyhow::Result;
use serde_json::{Value, json};
use vramshare_dev::{GPU_WORKLOAD_IMAGE, IDLE, PodExt};

use crate::cap::pods::{hold, spec};

/// The local cluster has no registry, storage or second scheduler, so only those parts are replaced.
fn runnable(mut pod: Value, name: &str) -> String {
    let spec = &mut pod["spec"];
    for (list, script) in [("initContainers", "true"), ("containers", IDLE)] {
        let stand_in = json!({"image": GPU_WORKLOAD_IMAGE, "command": ["sh", "-c", script], "args": null});
        json_patch::merge(&mut spec[list][0], &stand_in);
    }
    json_patch::merge(&mut spec["volumes"][0], &json!({"persistentVolumeClaim": null, "emptyDir": {}}));
    json_patch::merge(spec, &json!({"schedulerName": null, "terminationGracePeriodSeconds": 2}));
    pod["metadata"]["name"] = name.into();
    pod.to_string()
}

#[tokio::test]
async fn four_notebooks_book_half_a_card_and_each_in_turn_can_have_the_rest() -> Result<()> {
    let (cluster, made): (_, Value) =
        (spec().shared().await?, serde_json::from_str(include_str!("pods.json"))?);
    let (namespace, users) = (cluster.namespace().await?, ["ada", "bo", "cy", "di"]);
    namespace
        .apply(&json!({"apiVersion": "v1", "kind": "List", "items": made["budgets"]}).to_string())
        .await?;
    for user in users {
        namespace.apply(&runnable(made["gpu"].clone(), user)).await?;
    }
    namespace.apply(&runnable(made["no-gpu"].clone(), "plain")).await?;
    let pods = namespace.wait_for_running(5).await?;
    assert_eq!(pods.iter().filter(|pod| pod.booked_uuid().is_some()).count(), 4);

    for user in users {
        let said = namespace.exec(user, "notebook", "gpu-use info; gpu-use memory 9840").await?;
        assert!(said.starts_with("total 12288 MiB") && said.contains("pid"), "{said}");
    }
    hold(&namespace, "ada", "notebook", 9840).await?;
    hold(&namespace, "bo", "notebook", 1648).await?;
    assert!(namespace.exec("plain", "notebook", "gpu-use info").await.is_err());
    Ok(())
}
