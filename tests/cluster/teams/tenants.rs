//! What a user with the role `edit` alone can ask.

use anyhow::Result;
use vramshare_dev::TestPod;

use super::{assert_says, shell, site, until_says};

#[tokio::test]
async fn a_tenant_is_told_its_room_and_why_it_waits_and_nothing_of_other_teams_pods() -> Result<()> {
    let site @ (cluster, namespace) = &site().await?;
    let other = cluster.namespace().await?;
    other.run(&TestPod::new("secret-project").gpu_mem("30Gi")).await?;
    namespace.kubectl(&["create", "rolebinding", "team", "--clusterrole=edit", "--user=member"]).await?;
    let mut said = until_says(site, "v status --as=member", "", "NVIDIA A100 1 40 GiB 10 GiB 10 GiB").await?;
    assert_says(&said, "Tesla T4 4 16 GiB 16 GiB 64 GiB");

    let (small, large) = (TestPod::new("small").gpu_mem("4Gi"), TestPod::new("large").gpu_mem("20Gi"));
    let explain = r#"echo "$1" | v explain --as=member -f -"#;
    said += &until_says(site, explain, &small.json().to_string(), "It fits: 4 GiB on a/").await?;
    namespace.create(&large).await?;
    let advice = "Wait for the end of 1 pod of other namespaces on b, which frees 30 GiB.";
    for question in ["v explain large --as=member", &format!("! {explain}")] {
        said += &until_says(site, question, &large.json().to_string(), advice).await?;
    }
    said += &shell(cluster, namespace, "v explain large --as=member -o json", "").await?;
    for secret in ["secret-project", &other.name, "denied"] {
        assert!(!said.contains(secret), "{said}");
    }

    let of_other = format!("! kubectl vramshare status --as=member -n {}", other.name);
    assert_says(&shell(cluster, namespace, &of_other, "").await?, "access denied");
    let proxy = "/api/v1/namespaces/vramshare-system/services/https:vramshare-webhook:https/proxy";
    let guess = format!("! kubectl get --as=member --raw {proxy}/namespaces/{}/a-guess/room", other.name);
    assert!(!shell(cluster, namespace, &guess, "").await?.contains("A100"));
    Ok(())
}
