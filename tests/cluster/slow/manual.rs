//! Every command on the pages for tenants and for operators, in order, under the role that the page names.
//! Monitoring needs the Prometheus Operator, and is left out.

use std::{fs, os::unix::fs::symlink};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use vramshare_dev::{ClusterSpec, PodExt, WORKLOAD_IMAGE, run};

use crate::{
    daily::{blocks, page},
    install::support::{cli::vramshare, deploy},
    operating::assert_says,
    sharing::sized,
};

#[tokio::test]
#[ignore = "slow tier"]
async fn both_pages_can_be_followed_and_a_tenant_sees_only_its_own_pods() -> Result<()> {
    let (cluster, folder) = (ClusterSpec::standard().start().await?, tempfile::tempdir()?);
    symlink(deploy(""), folder.path().join("deploy"))?;
    let shell = async |script: &str| {
        let script = script.replace("IMAGE", WORKLOAD_IMAGE).replace("NODE", "a");
        run(cluster.command("timeout").args(["180", "sh", "-ec", &script]).current_dir(&folder)).await
    };
    let as_tenant = async |script: &str| shell(&format!("exec 2>&1; KUBECONFIG=$PWD/tenant\n{script}")).await;
    let operating = page("operating.md")?;
    let (daily_work, _) = operating.split_once("## Monitoring").context("the page has changed")?;
    let (operators, tenants) = (blocks(daily_work, "sh"), blocks(&page("using.md")?, "sh"));
    let (onboarding, daily) = operators.split_first().context("the page has no commands")?;

    cluster.namespace().await?.run(&sized("private", 1).on_node("b")).await?;
    shell(onboarding).await?;
    let mut config: Value =
        serde_json::from_str(&shell("kubectl config view --raw --flatten -o json").await?)?;
    json_patch::merge(&mut config["users"][0]["user"], &json!({"as": "member", "as-groups": ["team-a"]}));
    config["contexts"][0]["context"]["namespace"] = "team-a".into();
    fs::write(folder.path().join("tenant"), config.to_string())?;
    json_patch::merge(&mut config["users"][0]["user"], &json!({"as": "auditor", "as-groups": null}));
    fs::write(folder.path().join("auditor"), config.to_string())?;
    let team = cluster.open_namespace("team-a", true).await?;
    cluster.wait_for("the role to count", async || as_tenant("kubectl auth can-i create pods").await).await?;
    assert!(as_tenant("kubectl get gpunodes").await.is_err());

    let mut printed = as_tenant(&tenants[0]).await?;
    let replicas = team.wait_for_running(2).await?;
    assert_ne!(replicas[0].node(), replicas[1].node());
    cluster.use_memory(&replicas[0], replicas[0].booked_uuid().context("it has no card")?, 3000)?;
    let sees_usage = async || {
        let top = as_tenant("kubectl vramshare top --by namespace").await?;
        ensure!(top.contains("3000 MiB"), "it shows {top}");
        Ok(())
    };
    cluster.wait_for("the tenant to see its usage", sees_usage).await?;
    for block in &tenants[1..] {
        printed += &as_tenant(block).await?;
    }
    assert_says(&printed, "team-a Deployment/web 2 8 GiB 3000 MiB 32 GiB");
    assert_says(&printed, &(6u64 << 30).to_string());
    assert!(
        !printed.contains("private")
            && !printed.contains("denied")
            && as_tenant("kubectl vramshare top -A").await.is_err(),
        "{printed}"
    );
    let too_large = as_tenant("sed s/4Gi/9Gi/ web.yaml | kubectl apply --dry-run=server -f - 2>&1").await?;
    assert_says(&too_large, "allows one pod 8 GiB");
    let critical = r#"--overrides='{"spec": {"priorityClassName": "system-node-critical"}}'"#;
    let refused = as_tenant(&format!("! kubectl run p --image=IMAGE {critical} 2>&1")).await?;
    assert_says(&refused, "forbidden-priorities");

    let are_gone = async || {
        ensure!(cluster.reservations().await?.len() == 3 && team.pods().await?.len() == 2, "some are left");
        Ok(())
    };
    cluster.wait_for("the old pods to go", are_gone).await?;
    printed.clear();
    for block in daily {
        printed += &shell(block).await?;
    }
    assert_says(&printed, "team-a 2 12 GiB");
    assert_says(&printed, "It replaces the 2 pods that it has now");
    assert_says(&printed, "node/a drained");
    let capacity = page("capacity.md")?;
    let (planning, _) = capacity.split_once("## Autoscaling").context("the page has changed")?;
    let audit = ["status", "top -A --by owner", "explain -n team-a -f web.yaml"]
        .map(|it| format!("kubectl vramshare {it}\n"));
    let audit =
        [audit.concat(), blocks(planning, "sh").concat(), blocks(&page("reference.md")?, "sh").concat()]
            .concat();
    let seen = shell(&format!("exec 2>&1; KUBECONFIG=$PWD/auditor\n{audit}")).await?;
    assert!(
        seen.contains("Pod/private") && seen.contains("would be booked") && !seen.contains("denied"),
        "{seen}"
    );

    cluster.kubectl(&["label", "node", "b", "vramshare.io/enabled=false", "--overwrite"]).await?;
    vramshare(&cluster, "doctor").await?.has_finding(
        "warn",
        "on nodes that have no agent",
        "or drain those nodes",
    )
}
