//! Metrics in a real Prometheus, the alert rules, the dashboard and the logs.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, ResourceExt, api::LogParams};
use serde_json::{Value, json};
use tokio::process::Command;
use vramshare_dev::{
    SYSTEM_NAMESPACE, Signal, TestPod,
    host::{cache, checkout},
    run,
};

use super::Site;
use crate::daily::{blocks, page};

fn file(name: &str) -> PathBuf {
    checkout::root().join("deploy/monitoring").join(name)
}

fn read(name: &str) -> Result<Value> {
    Ok(serde_saphyr::from_str(&fs::read_to_string(file(name))?)?)
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn texts<'a>(list: &'a Value, inner: &'a str, field: &'a str) -> impl Iterator<Item = &'a str> {
    items(list).flat_map(move |item| items(&item[inner])).filter_map(move |item| item[field].as_str())
}

#[tokio::test]
async fn promtool_shows_each_alert_quiet_and_then_firing() -> Result<()> {
    run(Command::new(cache::promtool().await?).args(["test", "rules"]).arg(file("alerts-test.yaml"))).await?;
    let (rules, tests) = (read("alerts.yaml")?, read("alerts-test.yaml")?);
    for alert in texts(&rules["groups"], "rules", "alert") {
        assert!(
            texts(&tests["tests"], "alert_rule_test", "alertname").any(|name| name == alert),
            "{alert} has no test"
        );
    }
    Ok(())
}

#[test]
fn each_alert_links_to_its_own_remedy() -> Result<()> {
    let (rules, page) = (read("alerts.yaml")?, page("operating.md")?);
    for rule in items(&rules["groups"]).flat_map(|group| items(&group["rules"])) {
        let name = rule["alert"].as_str().context("a rule is no alert")?;
        assert_eq!(rule["annotations"]["runbook_url"], format!("docs/operating.md#{}", name.to_lowercase()));
        assert!(page.contains(&format!("\n### {name}\n")), "{name} has no section");
    }
    Ok(())
}

#[tokio::test]
async fn the_chart_carries_the_rules_and_the_dashboard_unchanged() -> Result<()> {
    let mut helm = Command::new(cache::helm().await?);
    helm.args(["template", "vramshare", "--kube-version=1.34.0"]).arg(checkout::root().join("deploy/chart"));
    helm.arg(
        "--set=monitoring.rules.enabled=true,monitoring.dashboard.enabled=true,monitoring.labels.release=p",
    );
    let objects: Vec<Value> = serde_saphyr::from_multiple(&run(&mut helm).await?)?;
    let find =
        |kind: &str| objects.iter().find(|object| object["kind"] == kind).context("it is not rendered");
    let (rules, dashboard) = (find("PrometheusRule")?, find("ConfigMap")?);
    assert_eq!(
        (&rules["spec"], &rules["metadata"]["labels"]["release"]),
        (&read("alerts.yaml")?, &json!("p"))
    );
    assert_eq!(dashboard["data"]["vramshare.json"], fs::read_to_string(file("dashboard.json"))?);
    assert_eq!(dashboard["metadata"]["labels"]["grafana_dashboard"], "1");
    Ok(())
}

#[tokio::test]
async fn prometheus_has_data_for_every_dashboard_query_and_every_metric_that_an_alert_reads() -> Result<()> {
    let (prometheus, promtool) = (cache::prometheus().await?, cache::promtool().await?);
    let site = Site::shared().await?;
    let mut config = read("scrape.yaml")?;
    config["global"] = json!({"scrape_interval": "1s", "evaluation_interval": "1s"});
    config["rule_files"] = json!([file("alerts.yaml")]);
    let job = &mut config["scrape_configs"][0];
    job["kubernetes_sd_configs"][0]["kubeconfig_file"] = "/etc/kubernetes/admin.conf".into();
    // The Operator gives every target these two labels, which collide with ours.
    let relabellings = job["relabel_configs"].as_array_mut().context("the job relabels nothing")?;
    for (source, target) in
        [("__meta_kubernetes_namespace", "namespace"), ("__meta_kubernetes_pod_name", "pod")]
    {
        relabellings.push(json!({"source_labels": [source], "target_label": target}));
    }
    let plane = site.cluster.control_plane();
    plane.write("/etc/prometheus.yaml", config.to_string())?;
    plane
        .spawn(
            "prometheus",
            prometheus,
            &["--config.file=/etc/prometheus.yaml", "--storage.tsdb.path=/tmp/tsdb"],
        )
        .await?;

    let greedy = site
        .namespace
        .run(&site.pod("greedy", "2Gi", 0).annotation("vramshare.io/compute-limit", "0.5"))
        .await?;
    site.use_memory(&greedy, 0, 10240)?;
    site.namespace.create(&site.pod("waiter", "15Gi", 0)).await?;
    let has_data = async |query: &str| {
        let check = async || {
            let mut ask = plane.command_on_network(&promtool);
            let answer =
                run(ask.env_clear().args(["query", "instant", "http://127.0.0.1:9090", query])).await;
            let answer = answer.with_context(|| plane.service_log("prometheus"))?;
            ensure!(answer.contains("=>") && !answer.contains("=> NaN"), "the answer is `{answer}`");
            Ok(())
        };
        site.cluster.wait_for(&format!("data for {query}"), check).await
    };
    let of_greedy = format!("namespace='{}',pod='greedy'", site.namespace.name);
    has_data(&format!("ALERTS{{alertname='VramsharePodOutsideShare',{of_greedy}}}")).await?;
    has_data("vramshare_waiting_pods == 1").await?;
    has_data("count(up == 1) == 2").await?;
    has_data("vramshare_agent_grants_total{node='a'} > 0").await?;
    // A node reports on the memory cap only while some namespace asks for it.
    let label =
        async |change| site.cluster.kubectl(&["label", "namespace", &site.namespace.name, change]).await;
    label("vramshare.io/memory-cap=true").await?;
    has_data("vramshare_memory_cap_proved{node='a'} == 1").await?;
    let borrower = site.pod("borrower", "1Gi", 1).annotation("vramshare.io/gpu-mem-limit", "4Gi");
    site.namespace.run(&borrower.image(vramshare_dev::GPU_WORKLOAD_IMAGE)).await?;
    crate::cap::pods::hold(&site.namespace, "borrower", "main", 2048).await?;
    // Latency has a value only where an admission falls between two scrapes.
    site.namespace.create(&TestPod::new("later").gpu_mem("1Gi")).await?;
    // It leaves enough for the waiter, which would otherwise count as refused and no longer as waiting.
    let models = "vramshare.io/models=T4=20Gi";
    site.cluster.kubectl(&["annotate", "namespace", &site.namespace.name, models]).await?;
    // A T4 of 16 GiB costs 0.5 for an hour.
    let of_month =
        |name| format!("sum(increase(vramshare_{name}_total{{namespace='{}'}}[30d]))", site.namespace.name);
    let [cost, booked, borrowed] = ["cost", "booked_gib_hours", "borrowed_gib_hours"].map(of_month);
    has_data(&format!("abs(32 * {cost} / ({booked} + {borrowed}) - 1) < 0.01")).await?;
    let over_quota = TestPod::new("over-quota").gpu_mem("10Gi").annotation("vramshare.io/cards", "2");
    site.namespace.create(&over_quota).await?;

    let dashboard = read("dashboard.json")?;
    let queries: Vec<_> = texts(&dashboard["panels"], "targets", "expr").collect();
    assert!(queries.len() >= items(&dashboard["panels"]).count());
    for query in queries {
        let query = query.replace("$namespace", &site.namespace.name).replace("$node", "a");
        has_data(&query.replace("$__rate_interval", "5m").replace("$__range", "30d")).await?;
    }
    for query in blocks(&(page("operating.md")? + &page("capacity.md")?), "promql").concat().lines() {
        has_data(&format!("{query} > 0")).await?;
    }
    for variable in items(&dashboard["templating"]["list"]).filter_map(|variable| variable["query"].as_str())
    {
        let arguments =
            variable.strip_prefix("label_values(").and_then(|rest| rest.strip_suffix(')')?.split_once(", "));
        if let Some((metric, label)) = arguments {
            has_data(&format!("{metric}{{{label}!=''}}")).await?;
        }
    }
    let rules = read("alerts.yaml")?;
    let words = texts(&rules["groups"], "rules", "expr")
        .flat_map(|rule| rule.split(|c: char| c != '_' && !c.is_alphanumeric()));
    for metric in words.filter(|word| word.starts_with("vramshare_")) {
        has_data(metric).await?;
    }
    label("vramshare.io/memory-cap-").await?;
    plane.stop_service("prometheus", Signal::SIGKILL).await
}

#[tokio::test]
async fn one_reservation_id_runs_through_the_logs_from_admission_to_allocate() -> Result<()> {
    let site = Site::shared().await?;
    let pod = site.run("traced", "1Gi", 0).await?;
    let id = pod.labels()["vramshare.io/reservation"].as_str();
    let system = Api::<Pod>::namespaced(site.cluster.client(), SYSTEM_NAMESPACE);
    for (component, message) in [("webhook", "admitted a pod"), ("agent", "gave a container its cards")] {
        let name = site.cluster.product_pods(component).await?[0].name_any();
        let log = system.logs(&name, &LogParams::default()).await?;
        let lines: Vec<Value> = log.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
        assert!(lines.iter().any(|line| line["reservation"] == id && line["message"] == message), "{log}");
    }
    Ok(())
}
