//! The chart by itself, with no cluster.

use std::fs;

use anyhow::Result;
use tokio::process::Command;
use vramshare_dev::host::cache;
use vramshare_dev::run;

use super::support::deploy;

async fn render(values: &str) -> Result<String> {
    let mut helm = Command::new(cache::helm().await?);
    helm.args(["template", "vramshare", "--kube-version=1.34.0", "--set", values]).arg(deploy("chart"));
    run(&mut helm).await
}

#[tokio::test]
async fn the_rendered_manifests_are_the_charts() -> Result<()> {
    let fresh = tempfile::tempdir()?;
    let path = format!("{}:/usr/bin:/bin", cache::helm().await?.parent().unwrap().display());
    run(Command::new("sh").arg(deploy("render.sh")).arg(fresh.path()).env("PATH", path)).await?;
    for file in ["vramshare.yaml", "agent-policy.yaml"] {
        let committed = fs::read_to_string(deploy("manifests").join(file))?;
        assert!(
            committed == fs::read_to_string(fresh.path().join(file))?,
            "{file} is stale: run deploy/render.sh"
        );
    }
    Ok(())
}

#[tokio::test]
async fn a_template_has_the_agents_policy_wherever_kubernetes_serves_it() -> Result<()> {
    for (version, is_served) in [("1.29.4", false), ("1.30.0", true), ("v1.31.2-eks-7f9249a", true)] {
        let mut helm = Command::new(cache::helm().await?);
        let rendered = run(helm.args(["template", "--kube-version", version]).arg(deploy("chart"))).await?;
        assert_eq!(rendered.contains("kind: ValidatingAdmissionPolicy"), is_served, "{version}");
    }
    Ok(())
}

#[test]
fn the_chart_has_the_programs_version() -> Result<()> {
    let chart: serde_json::Value = serde_saphyr::from_str(&fs::read_to_string(deploy("chart/Chart.yaml"))?)?;
    assert_eq!([&chart["version"], &chart["appVersion"]], [env!("CARGO_PKG_VERSION"); 2]);
    Ok(())
}

#[tokio::test]
async fn a_wrong_value_is_refused_by_name() {
    for (values, named) in [
        ("polcy=pack", "polcy"),
        ("webhook.replcas=3", "replcas"),
        ("sharingTolerations[0].efect=NoSchedule", "efect"),
        ("handover=mounts", "volume-mounts"),
        ("headroom=256", "headroom is 256: add a unit"),
        ("headroom=100Gi", "write at most 32Gi"),
        ("headroom=0.5T", "write at most 32Gi"),
        ("queue.claimAfter=5", "queue.claimAfter is 5: add a unit"),
        ("queue.claimAfter=1001h", "write at most 1000h"),
        ("enforcement.gracePeriod=90", "enforcement.gracePeriod is 90: add a unit"),
        ("agent.recoveryPeriod=5", "agent.recoveryPeriod is 5: add a unit"),
        ("agent.stateDir=/", "a folder of its own"),
        ("agent.stateDir=/var/lib/", "a folder of its own"),
        ("agent.stateDir=/var/lib/kubelet", "a folder of its own"),
        ("agent.maxUnavailable=200%", "maxUnavailable"),
        ("log.level=verbose", "write error, warn, info, debug or trace"),
        ("evictFromFailedCards=always", "replaceable"),
        ("placement=strict", "placement has been removed"),
        ("largestCard=80", "largestCard is 80: add a unit"),
        ("largestCard=80GB", "largestCard"),
        ("agent.driverRoot=run/nvidia", "driverRoot"),
        ("handover=device-nodes", "deviceNodes.driverDir"),
        ("agent.ignoredXids={all}", "ignoredXids"),
        ("networkPolicy.scrapers[0].namespace=monitoring", "namespace"),
        ("monitoring.rules.docsUrl=wiki", "docsUrl"),
        ("autoscaling.consolidate=true", "declare a pool"),
        ("tls.lifetime=5s", "tls.lifetime"),
        ("tls.mode=cert-manager,tls.lifetime=30m", "tls.lifetime"),
        ("webhook.hostNetwork=true,agent.hostNetwork=true", "agent.httpPort"),
        ("monitoring.podMonitor.enabled=true,monitoring.serviceMonitor.enabled=true", "count twice"),
    ] {
        let error = render(values).await.unwrap_err().to_string();
        // The first line repeats the command, and with it the value.
        assert!(error.lines().skip(1).any(|line| line.contains(named)), "{values}: {error}");
    }
}

#[tokio::test]
async fn values_reach_the_objects_that_they_are_for() -> Result<()> {
    for (values, present, absent) in [
        ("migration.enabled=true", "--adopt", "/guard"),
        ("agent.ignoredXids={94,63}", "--ignored-xids=94,63\n", "--pass-device-specs"),
        ("passDeviceSpecs=true", "--dev-dir=/host-dev", "NetworkPolicy"),
        (
            "passDeviceSpecs=true,agent.driverRoot=/d,deviceNodes.devDir=/d/dev",
            "--dev-dir=/driver-root/dev",
            "--dev-dir=/host-dev",
        ),
        ("openShift=true", "resourceNames: [privileged]", "runAsUser: 65532"),
        (
            "networkPolicy.enabled=true,networkPolicy.apiServer[0].ipBlock.cidr=10.0.0.0/28",
            "10.0.0.0/28",
            "[privileged]",
        ),
        ("headroom=32Gi", "- --memory-cap\n", "--driver-limit"),
        ("enforcement.memoryCap=false", "--enforcement=protect", "--memory-cap"),
        ("enforcement.driverLimit=true", "--driver-limit", "--evict-from-failed-cards=true"),
        ("evictFromFailedCards=false", "--evict-from-failed-cards=false", "=replaceable"),
        ("queue.claimAfter=0,log.level=warning", "--claim-after=0s", "--no-preemption"),
        ("agent.stateDir=/mnt/gpu/", "--host-state-dir=/mnt/gpu\"", "path: \"/var/lib/vramshare"),
        ("requireOptIn=false", "/mutate", "/guard"),
        ("tenantUsage=false", "kind: FlowSchema", "system:authenticated"),
        ("enforcement.gracePeriod=5m", "--grace-seconds=300", "--adopt"),
        ("spellings.hami=true", "nvidia.com/gpumem", "gpu-fraction"),
        ("spellings.kai=true", "gpu-fraction", "nvidia.com/gpumem"),
        ("tls.mode=cert-manager", "inject-ca-from", "resources: [secrets]"),
        ("tls.mode=cert-manager,tls.issuerRef.name=company", "name: company", "selfSigned"),
        ("monitoring.podMonitor.enabled=true", "kind: PodMonitor", "vramshare-metrics"),
        ("monitoring.serviceMonitor.enabled=true", "kind: ServiceMonitor", "PodMonitor"),
    ] {
        let rendered = render(values).await?;
        assert!(rendered.contains(present) && !rendered.contains(absent), "{values}");
    }
    Ok(())
}
