//! Pods that ask for no GPU, in an image that asks the runtime for every card.

use anyhow::Result;
use serde_json::json;
use vramshare_dev::{Namespace, TestPod};

use super::pods::{pod, spec};

async fn sees_a_card(namespace: &Namespace, pod: TestPod) -> Result<bool> {
    let name = namespace.run(&pod).await?.metadata.name.unwrap_or_default();
    Ok(namespace.exec(&name, "main", "ls /dev").await?.contains("nvidia0"))
}

#[tokio::test]
async fn they_see_no_card_whatever_they_inherit_and_an_outage_stops_none_of_them() -> Result<()> {
    let cluster = spec().shared().await?;
    let (namespace, elsewhere) = (cluster.namespace().await?, cluster.plain_namespace().await?);
    namespace.kubectl(&["create", "configmap", "env", "--from-literal=NVIDIA_VISIBLE_DEVICES=all"]).await?;
    let zeros = |name| pod(name).limit("nvidia.com/gpu", "0").limit("nvidia.com/gpumem", "0").gpu_mem("0");
    let inherits =
        |name| pod(name).annotation("vramshare.io/models", "t4").annotation("vramshare.io/fraction", "0");
    let from_a_map = pod("map").merge_container(json!({"envFrom": [{"configMapRef": {"name": "env"}}]}));
    let seen = tokio::try_join!(
        sees_a_card(&namespace, pod("plain")),
        sees_a_card(&namespace, from_a_map),
        sees_a_card(&namespace, zeros("zeros")),
        sees_a_card(&namespace, inherits("inherits")),
        sees_a_card(
            &namespace,
            pod("no-cards").limit("nvidia.com/gpu", "0").limit("nvidia.com/gpumem", "4096")
        ),
        sees_a_card(&elsewhere, inherits("elsewhere")),
    )?;
    assert_eq!(seen, (false, false, false, false, false, true));

    let file = pod("asks").env("NVIDIA_VISIBLE_DEVICES", "all").json().to_string();
    for _ in 0..2 {
        namespace.apply(&file).await?;
    }
    let asks = namespace.wait_for_phase("asks", "Running").await?;
    assert_eq!(cluster.container_env(&asks, "main").await?["NVIDIA_VISIBLE_DEVICES"], "void");

    cluster.scale_webhook(0).await?;
    for namespace in [&namespace, &elsewhere] {
        namespace.create_all([zeros("zeros-later"), inherits("inherits-later")]).await?;
    }
    assert!(namespace.create(&pod("sharing").gpu_mem("1Gi")).await.is_err());
    Ok(())
}
