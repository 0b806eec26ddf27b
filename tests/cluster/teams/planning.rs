//! `simulate`, from the live cluster.

use anyhow::Result;
use serde_json::json;
use vramshare_dev::TestPod;

use super::{assert_says, shell, site};

#[tokio::test]
async fn simulate_names_the_pods_that_would_wait_and_the_nodes_that_it_names_serve_them() -> Result<()> {
    let (cluster, namespace) = site().await?;
    namespace.create_object(&TestPod::new("chat").gpu_mem("30Gi").deployment(1)?).await?;
    namespace.wait_for_running(1).await?;
    let more = json!(TestPod::new("embed").gpu_mem("12Gi").deployment(9)?).to_string();
    let simulate = async |flags: &str| {
        shell(&cluster, &namespace, &format!(r#"echo "$1" | v simulate {flags}"#), &more).await
    };
    assert_says(
        &simulate("").await?,
        "2 nodes, 5 cards: 30.0 of 104.0 GiB would be booked. No pod would wait.",
    );

    let short = simulate("-f -").await?;
    assert_says(&short, &format!("5 pods would wait: {}/embed", namespace.name));
    assert_says(&short, "2 node/a 4 × Tesla T4 5 of 5 2 node/b 1 × NVIDIA A100 5 of 5");
    assert_says(&simulate("-f - --add node/a=1").await?, "1 pod would wait");
    assert_says(&simulate("-f - --add node/b=2").await?, "No pod would wait");
    assert_says(&simulate("-f - --remove deploy/chat").await?, "2 pods would wait");

    let without = simulate("--remove node/b").await?;
    assert_says(&without, &format!("1 pod would wait: {}/chat-", namespace.name));
    assert!(without.contains("node/b") && !without.contains("node/a"), "{without}");
    assert_eq!((cluster.reservations().await?.len(), namespace.pods().await?.len()), (1, 1));
    Ok(())
}
