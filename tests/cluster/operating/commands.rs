//! `status`, `top`, `explain` and `cordon`, run through kubectl.

use std::{process::Stdio, time::Duration};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    time::timeout,
};
use vramshare_dev::{PodExt, TestPod, run_with_input};

use super::{Site, assert_says};

/// Idle times grow between two calls.
fn with_clocks_stopped(value: Value) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(with_clocks_stopped).collect(),
        Value::Object(fields) => fields
            .into_iter()
            .map(|(key, value)| match key == "idleSeconds" && value.is_u64() {
                true => (key, json!(0)),
                false => (key, with_clocks_stopped(value)),
            })
            .collect(),
        other => other,
    }
}

impl Site {
    /// Whether `explain -f -` succeeds, and all that it printed.
    pub(super) async fn explain(&self, manifest: &str, flags: &[&str]) -> Result<(bool, String)> {
        let mut kubectl = self.cluster.command("kubectl");
        kubectl.args(["vramshare", "explain", "-n", &self.namespace.name, "-f", "-"]).args(flags);
        Ok(match run_with_input(&mut kubectl, manifest).await {
            Ok(text) => (true, text),
            Err(error) => (false, error.to_string()),
        })
    }
}

#[tokio::test]
async fn status_top_and_explain_show_who_holds_what_to_each_user_as_far_as_their_rights_go() -> Result<()> {
    let site = Site::shared().await?;
    let namespace = &site.namespace.name;
    let (llm, ..) =
        tokio::try_join!(site.run("llm", "10Gi", 0), site.run("b", "12Gi", 1), site.run("c", "12Gi", 2))?;
    site.use_memory(&llm, 0, 8192)?;
    site.namespace.create(&TestPod::new("late").gpu_mem("10Gi")).await?;
    site.wait_until_refused("late", "largest free share").await?;
    site.wait_for_used(0, 8192).await?;

    let status = site.cli("status").await?;
    assert!(status.lines().all(|line| line.chars().count() <= 80 && !line.contains('\x1b')), "{status}");
    assert_says(
        &status,
        "a (10.0.0.101): 34.0 of 48.0 GiB booked 0 Tesla T4 16.0 ██████░░░░ 10.0 █████░░░░░ 8.0 1 ok",
    );
    assert_says(&status, &format!("1 pod waiting {namespace}/late needs 10 GiB on one card"));
    assert_says(&site.cli("status a").await?, &format!("{namespace}/llm: 10 GiB booked, 8 GiB used"));
    let as_yaml: Value = serde_saphyr::from_str(&site.cli("status -o yaml").await?)?;
    assert_eq!(with_clocks_stopped(as_yaml), with_clocks_stopped(site.cli_json("status").await?));
    assert_says(&site.cli("top").await?, "llm a/0 10 GiB 8 GiB 8 GiB ████████░░ Started");
    assert_says(&site.cluster.kubectl(&["vramshare", "top"]).await?, "No pod in namespace default");
    assert_says(&site.cluster.kubectl(&["vramshare", "top", "-A"]).await?, &format!("{namespace} llm a/0"));
    assert_says(
        &site.cluster.kubectl(&["get", "gpunodes"]).await?,
        "a Serving 3/3 Tesla T4 48 GiB 34 GiB 6 GiB 3",
    );
    assert_says(&site.cli("explain pod/llm").await?, "It is Running, and holds: 10 GiB on a/0");
    let why = site.cli("explain late").await?;
    assert_says(&why, "a: the largest free share is 6 GiB, on card 0");
    assert_says(&why, &format!("Ask for 6 GiB or less. - End {namespace}/c on a, which frees 12 GiB."));

    assert_says(
        &site.cli("status --as=nobody --as-group=strangers").await.unwrap_err().to_string(),
        "access denied: User \"nobody\"",
    );
    site.namespace.kubectl(&["create", "role", "pods", "--verb=get,list", "--resource=pods"]).await?;
    site.namespace.kubectl(&["create", "rolebinding", "pods", "--role=pods", "--user=ann"]).await?;
    assert_says(&site.cli("explain late --as=ann").await?, "The webhook last said: needs 10 GiB");
    site.cluster
        .kubectl(&["create", "clusterrolebinding", "ann", "--clusterrole=vramshare-viewer", "--user=ann"])
        .await?;
    let top = site.cluster.wait_for("the role to count", async || site.cli("top --as=ann").await).await?;
    site.cluster.kubectl(&["delete", "clusterrolebinding", "ann"]).await?;
    assert_says(&top, "llm a/0 10 GiB - - Started");
    assert_says(&top, "note: no usage: access denied");
    Ok(())
}

#[tokio::test]
async fn explain_foretells_what_the_webhook_then_does() -> Result<()> {
    let site = Site::shared().await?;
    site.run("first", "9Gi", 1).await?;
    let pod = "\u{feff}apiVersion: v1\r\nkind: Pod\r\nmetadata: {name: legacy}\r\nspec:\r\n  containers:\r\n  - name: c\r\n    \
               image: x\r\n    resources: {limits: {aliyun.com/gpu-mem: 3}}\r\n";
    let foretold: Value = serde_json::from_str(&site.explain(pod, &["-o", "json"]).await?.1)?;
    let share = &foretold["items"][0]["places"][0]["cards"][0];
    assert_eq!((site.ledger().await?.reservations.len(), &share["mib"]), (1, &json!(3072)));
    site.namespace.apply(pod).await?;
    assert_eq!(site.namespace.pod("legacy").await?.booked_uuid(), share["uuid"].as_str());

    let huge = TestPod::new("huge").aliyun(512);
    let denial = "the pod asks for 512 GiB on one card, but the largest card has 16 GiB";
    assert_says(&site.explain(&huge.json().to_string(), &[]).await?.1, denial);
    assert_says(&format!("{:#}", site.namespace.create(&huge).await.unwrap_err()), denial);
    let outsider = TestPod::new("p").gpu_mem("1Gi").merge(json!({"metadata": {"namespace": "kube-public"}}));
    assert_says(
        &site.explain(&outsider.json().to_string(), &[]).await?.1,
        "kubectl label namespace kube-public",
    );

    let deployment = TestPod::new("many").gpu_mem("14Gi").deployment(3)?;
    let (fits, text) = site.explain(&json!({"kind": "List", "items": [deployment]}).to_string(), &[]).await?;
    assert!(!fits);
    assert_says(&text, "Of 3 pods, 1 would wait.");
    site.namespace.create_object(&deployment).await?;
    site.namespace.wait_for_running(3).await?;
    assert_eq!(site.cli_json("status").await?["waiting"].as_array().map(Vec::len), Some(1));
    Ok(())
}

#[tokio::test]
async fn a_cordoned_card_keeps_its_pod_and_takes_no_other_until_it_is_uncordoned() -> Result<()> {
    let site = Site::shared().await?;
    site.run("old", "1Gi", 1).await?;
    let mut watch = site.cluster.command("kubectl");
    let mut watch =
        watch.args(["vramshare", "status", "--watch"]).stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
    let mut lines = BufReader::new(watch.stdout.take().context("it has no output")?).lines();
    lines.next_line().await?;

    assert_eq!(site.cli("cordon a/1").await?, "card a/1 cordoned; it keeps its 1 pod\n");
    let is_shown = async {
        while !lines.next_line().await?.context("the watch ended")?.ends_with("cordoned") {}
        anyhow::Ok(())
    };
    timeout(Duration::from_secs(60), is_shown).await??;
    site.namespace.create(&site.pod("new", "1Gi", 1)).await?;
    site.wait_until_refused("new", "cards faulty or cordoned").await?;
    assert_says(&site.cli("cordon a/7").await.unwrap_err().to_string(), "it has no card `7`, only 0, 1, 2");

    site.cli(&format!("uncordon a/{}", site.uuids[1])).await?;
    site.namespace.wait_for_running(2).await.map(drop)
}
