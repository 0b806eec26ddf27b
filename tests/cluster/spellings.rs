//! The examples, groups, quota and early warnings.

use std::{collections::BTreeSet, fs, path::PathBuf};

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::ResourceQuota;
use kube::ResourceExt;
use serde_json::{Value, json};
use vramshare_dev::{Namespace, PodExt, TestPod};

use crate::sharing::{
    CONDITION, check_cards, denial, ledger, mixed, received, sized, wait_for_clean_ledgers, wait_for_waiting,
};

fn examples() -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../deploy/examples")
}

async fn apply_example(namespace: &Namespace, name: &str) -> Result<String> {
    namespace.apply(&fs::read_to_string(examples().join(format!("{name}.yaml")))?).await
}

#[tokio::test]
async fn every_example_gets_what_it_says() -> Result<()> {
    /// The example, its node if that follows from it, and its MiB on each card.
    type Expected = (&'static str, Option<&'static str>, &'static [u64]);
    let rounds: [&[Expected]; 2] = [
        &[("several-cards", Some("t4"), &[2048, 2048]), ("spread", Some("a100"), &[1024])],
        &[
            ("whole-cards", Some("a100"), &[40960, 40960]),
            ("memory", None, &[4096]),
            ("fraction", Some("t4"), &[3840]),
            ("uuids", None, &[1024]),
            ("aliyun", None, &[3072]),
            ("kubeshare", Some("t4"), &[7680]),
            ("hami", Some("t4"), &[3000, 3000]),
            ("compute", None, &[2048]),
            ("kai", None, &[2000]),
            ("group", None, &[1024]),
        ],
    ];
    let files =
        fs::read_dir(examples())?.map(|file| Ok(file?.file_name().to_string_lossy().replace(".yaml", "")));
    let tested = rounds
        .iter()
        .copied()
        .flatten()
        .map(|(name, ..)| *name)
        .chain(["gpu-operator", "jupyterhub", "kueue", "quota", "scaling"])
        .map(String::from);
    assert_eq!(files.collect::<Result<BTreeSet<_>>>()?, tested.collect());

    let cluster = mixed().shared().await?;
    for round in rounds {
        let namespace = cluster.namespace().await?;
        for (name, ..) in round {
            apply_example(&namespace, name).await?;
        }
        let pods = namespace
            .wait_for_running(round.len() + round.iter().filter(|(name, ..)| *name == "group").count())
            .await?;
        check_cards(&cluster, &namespace, &pods).await?;
        for (name, node, sizes) in round {
            for pod in pods.iter().filter(|pod| pod.name_any().starts_with(name)) {
                assert!(node.is_none() || pod.node() == *node, "{name} is on {:?}", pod.node());
                assert!(*name == "group" || pod.condition(CONDITION).is_none(), "{name} had to wait");
                let stored = ledger(&cluster, pod.node().unwrap_or_default()).await?.spec;
                let held = stored.reservations.iter().filter(|held| held.uid() == pod.uid().as_deref());
                assert_eq!(
                    held.flat_map(|held| held.cards.values().map(|size| size.get())).collect::<Vec<_>>(),
                    *sizes,
                    "{name}"
                );
                if sizes.len() == 2 && *node == Some("t4") {
                    assert_eq!(
                        pod.annotation("vramshare.io/gpu-index"),
                        Some("1,3"),
                        "{name} has the NVLink pair"
                    );
                }
            }
        }
        if round.len() == 2 {
            namespace.kubectl(&["delete", "pods", "--all", "--grace-period=1"]).await?;
            cluster.wait_for_empty_ledger().await?;
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_pod_that_asks_for_no_share_is_still_rescued_from_a_legacy_scheduler() -> Result<()> {
    let cluster = mixed().shared().await?;
    let namespace = cluster.namespace().await?;
    let pod =
        namespace.run(&TestPod::new("plain").spec(json!({"schedulerName": "kubeshare-scheduler"}))).await?;
    assert_eq!((pod.labels().len(), cluster.reservations().await?.len()), (0, 0));
    Ok(())
}

#[tokio::test]
async fn a_card_can_be_chosen_or_avoided_by_uuid() -> Result<()> {
    let cluster = mixed().shared().await?;
    let namespace = cluster.namespace().await?;
    let node = cluster.node("a100");
    let chosen =
        sized("chosen", 1).annotation("vramshare.io/uuids", &format!(" {},", node.uuid(1).to_uppercase()));
    let avoiding = sized("avoiding", 1).on_node("a100").annotation("vramshare.io/avoid-uuids", node.uuid(1));
    assert_eq!(received(&cluster, &namespace.run(&chosen).await?).await?, node.uuid(1));
    assert_eq!(received(&cluster, &namespace.run(&avoiding).await?).await?, node.uuid(0));
    Ok(())
}

#[tokio::test]
async fn of_two_groups_of_four_with_room_for_six_one_runs_whole_and_the_other_follows() -> Result<()> {
    let cluster = mixed().shared().await?;
    let namespace = cluster.namespace().await?;
    let member = |group: &str, n: u32| {
        let labels = [
            ("gpu_request", "1.0"),
            ("gpu_limit", "1.0"),
            ("group_name", group),
            ("group_headcount", "4"),
            ("group_threshold", "1.0"),
        ];
        labels.iter().fold(TestPod::new(format!("{group}-{n}")), |pod, (key, value)| {
            pod.label(&format!("sharedgpu/{key}"), value)
        })
    };
    let both = |n| [member("x", n), member("y", n)];
    namespace.create_all((0..3).flat_map(both)).await?;
    wait_for_waiting(&cluster, &namespace, 6, "starts when 4 members fit, and 3 are ready").await?;
    assert_eq!(cluster.reservations().await?.len(), 0);

    namespace.create_all(both(3)).await?;
    let first = namespace.wait_for_running(4).await?;
    wait_for_waiting(&cluster, &namespace, 4, "starts when 4 members fit, and 2 do").await?;
    let groups = |pods: &[k8s_openapi::api::core::v1::Pod]| {
        pods.iter().map(|pod| pod.labels()["sharedgpu/group_name"].clone()).collect::<Vec<_>>()
    };
    let winner = groups(&first)[0].clone();
    assert_eq!((groups(&first), cluster.reservations().await?.len()), (vec![winner.clone(); 4], 4));

    namespace.kubectl(&["delete", "pods", "--selector", &format!("sharedgpu/group_name={winner}")]).await?;
    let second = namespace.wait_for_running(4).await?;
    assert!(!groups(&second).contains(&winner));
    assert_eq!(check_cards(&cluster, &namespace, &second).await?.len(), 4);
    namespace.delete_pods().await?;
    wait_for_clean_ledgers(&cluster).await
}

#[tokio::test]
async fn quota_counts_every_spelling_and_every_card() -> Result<()> {
    let cluster = mixed().shared().await?;
    let namespace = cluster.namespace().await?;
    let used = async |mib: u64| {
        let check = async || {
            let status = json!(namespace.api::<ResourceQuota>().get("gpu-memory").await?.status);
            let used = status["used"]["requests.vramshare.io/gpu-mem"]
                .as_str()
                .map(vramshare_shared::quantity::units);
            ensure!(used == Some(Ok(mib << 20)), "its status is {status}");
            Ok(())
        };
        cluster.wait_for("the quota to count", check).await
    };
    apply_example(&namespace, "quota").await?;
    used(0).await?;
    for example in ["aliyun", "kubeshare", "hami", "kai"] {
        apply_example(&namespace, example).await?;
    }
    used(3072 + 7680 + 2 * 3000 + 2000).await?;
    let two_cards = sized("over", 1).annotation("vramshare.io/cards", "2");
    assert!(denial(&namespace, &two_cards).await?.contains("exceeded quota"));
    namespace.create(&sized("within", 1)).await?;
    Ok(())
}

#[tokio::test]
async fn a_workload_whose_pods_would_be_denied_is_applied_with_a_warning() -> Result<()> {
    let cluster = mixed().shared().await?;
    let namespace = cluster.namespace().await?;
    let apply = async |kind: &str, version: &str, spec: Value| {
        let object = json!({"apiVersion": version, "kind": kind, "metadata": {"name": "w"}, "spec": spec});
        let script = r#"printf %s "$1" | kubectl apply --namespace "$2" --dry-run=server --filename=- 2>&1"#;
        vramshare_dev::run(cluster.command("sh").args([
            "-c",
            script,
            "sh",
            &object.to_string(),
            &namespace.name,
        ]))
        .await
    };
    let pod = TestPod::new("w").aliyun(512);
    let (lasting, job) = (json!(pod.daemon_set()?.spec), json!(pod.job(1)?.spec));
    for (kind, version, spec) in [
        ("Deployment", "apps/v1", lasting.clone()),
        ("StatefulSet", "apps/v1", lasting.clone()),
        ("DaemonSet", "apps/v1", lasting),
        ("Job", "batch/v1", job.clone()),
        ("CronJob", "batch/v1", json!({"schedule": "@daily", "jobTemplate": {"spec": job}})),
    ] {
        let output = apply(kind, version, spec).await?;
        assert!(
            output.contains("pods will be denied: the pod asks for 512 GiB") && output.contains("created"),
            "{output}"
        );
    }
    let cores = TestPod::new("w").limit("nvidia.com/gpumem", "1000").limit("nvidia.com/priority", "0");
    assert!(
        apply("Job", "batch/v1", json!(cores.job(1)?.spec))
            .await?
            .contains("nvidia.com/priority is not enforced")
    );
    assert!(!apply("Job", "batch/v1", json!(sized("w", 1).job(1)?.spec)).await?.contains("Warning"));
    Ok(())
}
