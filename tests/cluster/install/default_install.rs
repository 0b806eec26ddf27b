//! What can be asked of an install without changing it.

use anyhow::{Context, Result};
use kube::ResourceExt;
use serde_json::json;
use vramshare_dev::{ClusterSpec, SYSTEM_NAMESPACE, TestPod, run, run_with_input};

use super::support::cli::vramshare;
use super::support::{deploy, kubectl, platforms};

#[tokio::test]
async fn a_namespace_that_has_not_opted_in_is_told_the_command_that_does_it() -> Result<()> {
    let cluster = ClusterSpec::standard().shared().await?;
    let namespace = cluster.plain_namespace().await?;
    let command = format!("label namespace {} vramshare.io/enabled=true", namespace.name);
    let pod = TestPod::new("p");
    for asks in
        [pod.clone().gpu_mem("1Gi"), pod.clone().aliyun(1), pod.clone().label("sharedgpu/gpu_request", "0.5")]
    {
        let refusal = namespace.create(&asks).await.unwrap_err().to_string();
        assert!(refusal.contains(&format!("kubectl {command}")), "{refusal}");
    }
    assert!(cluster.reservations().await?.is_empty());

    kubectl(&cluster, &command).await?;
    cluster.wait_for("the label to count", async || namespace.create(&pod.clone().aliyun(1)).await).await?;
    namespace.wait_for_phase("p", "Running").await.map(drop)
}

#[tokio::test]
async fn every_platforms_values_and_the_kustomization_pass_a_server_side_dry_run() -> Result<()> {
    let cluster = ClusterSpec::standard().shared().await?;
    // Another namespace, so that what is checked is the rendered object and not its merge with the installed one.
    let elsewhere = cluster.plain_namespace().await?;
    let dry_run = ["apply", "--server-side", "--force-conflicts", "--dry-run=server", "--validate=strict"];
    let files = platforms()?;
    assert_eq!(files.len(), 8);
    for values in files {
        let mut helm = cluster.command("helm");
        helm.args(["template", "vramshare", "--kube-version=1.34.0", "--namespace", &elsewhere.name]);
        helm.arg("--set=networkPolicy.enabled=true");
        let rendered = run(helm.arg(deploy("chart")).arg("--values").arg(&values)).await?;
        let applied =
            run_with_input(cluster.command("kubectl").args(dry_run).arg("--filename=-"), &rendered).await;
        assert!(
            applied.with_context(|| values.display().to_string())?.contains("daemonset.apps/vramshare-agent")
        );
    }
    if has_admission_policies(&cluster).await? {
        let applied =
            run(cluster.command("kubectl").args(dry_run).arg("--kustomize").arg(deploy(""))).await?;
        assert!(applied.contains("gpunodes.vramshare.io") && applied.contains("validatingadmissionpolicy"));
    }
    Ok(())
}

async fn has_admission_policies(cluster: &vramshare_dev::Cluster) -> Result<bool> {
    Ok(cluster.client().apiserver_version().await?.minor.parse::<u32>()? >= 30)
}

#[tokio::test]
async fn an_agents_token_writes_its_own_nodes_ledger_and_little_else() -> Result<()> {
    let cluster = ClusterSpec::standard().shared().await?;
    let agent = cluster.agent_pod("a").await?.name_any();
    let bound = format!("--bound-object-kind=Pod --bound-object-name={agent}");
    let token =
        kubectl(&cluster, &format!("create token vramshare-agent -n {SYSTEM_NAMESPACE} {bound}")).await?;
    let mut config = cluster.config().await?;
    config.auth_info = kube::config::AuthInfo { token: Some(token.trim().into()), ..Default::default() };
    let client = kube::Client::try_from(config)?;
    let as_agent = kube::Api::<vramshare_shared::api::GpuNode>::all(client);
    let dry_run = kube::api::PostParams { dry_run: true, ..Default::default() };

    as_agent.replace("a", &dry_run, &as_agent.get("a").await?).await?;
    if has_admission_policies(&cluster).await? {
        let refusal = as_agent.replace("b", &dry_run, &as_agent.get("b").await?).await.unwrap_err();
        assert!(refusal.to_string().contains("only the GpuNode of the node that it runs on"), "{refusal}");
    }
    for (account, action) in [
        ("agent", "patch nodes"),
        ("agent", "patch pods"),
        ("agent", "patch pods --subresource=status"),
        ("agent", "get secrets"),
        ("webhook", "delete pods"),
        ("webhook", "patch nodes"),
        ("webhook", "get secrets/another"),
    ] {
        let user = format!("system:serviceaccount:{SYSTEM_NAMESPACE}:vramshare-{account}");
        let answer =
            kubectl(&cluster, &format!("auth can-i {action} -n {SYSTEM_NAMESPACE} --as={user}")).await;
        assert!(answer.unwrap_err().to_string().contains("\nno\n"), "the {account} may {action}");
    }
    Ok(())
}

#[tokio::test]
async fn the_cli_logs_in_through_an_exec_plugin_and_words_each_refusal() -> Result<()> {
    let cluster = ClusterSpec::standard().shared().await?;
    let namespace = cluster.plain_namespace().await?;
    let token = namespace.kubectl(&["create", "token", "default"]).await?;
    let credential = |token: &str| {
        let status = json!({"token": token.trim()});
        json!({"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": status})
    };
    let mut kubeconfig: serde_json::Value =
        serde_json::from_str(&kubectl(&cluster, "config view --raw --flatten -o json").await?)?;
    let file = tempfile::NamedTempFile::new()?;

    for (command, argument, said) in [
        (
            "echo",
            credential(&token).to_string(),
            format!("access denied: User \"system:serviceaccount:{}:", namespace.name),
        ),
        ("echo", credential("stale").to_string(), "log in again".to_owned()),
        ("false", String::new(), "the login program failed".to_owned()),
        ("no-such-cloud-cli", String::new(), "cannot log in with `no-such-cloud-cli`".to_owned()),
    ] {
        let exec =
            json!({"apiVersion": "client.authentication.k8s.io/v1", "command": command, "args": [argument]});
        kubeconfig["users"][0]["user"] = json!({"exec": exec});
        std::fs::write(&file, kubeconfig.to_string())?;
        let outcome = vramshare(&cluster, &format!("doctor --kubeconfig {}", file.path().display())).await?;
        assert!(!outcome.success && outcome.text.contains(&said), "{}", outcome.text);
    }
    let outcome = vramshare(&cluster, "doctor --context elsewhere").await?;
    assert!(!outcome.success && outcome.text.contains("no context `elsewhere`"), "{}", outcome.text);
    Ok(())
}
