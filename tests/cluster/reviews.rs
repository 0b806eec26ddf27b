//! Bad requests through the API server, and reviews sent straight to the webhook.

use anyhow::{Context, Result};
use base64::{Engine, engine::general_purpose::STANDARD};
use kube::{Client, client::Body};
use serde_json::{Value, json};
use vramshare_dev::{Cluster, ClusterSpec, TestPod, local::forward::Forward};

use crate::sharing::{denial, sized};

/// A direct line to one replica.
struct Replica {
    client: Client,
    _forward: Forward,
}

impl Replica {
    async fn all(cluster: &Cluster) -> Result<Vec<Self>> {
        let mut replicas = Vec::new();
        for pod in cluster.product_pods("webhook").await? {
            let address =
                pod.status.and_then(|status| status.pod_ip).context("the replica has no address")?;
            let forward = cluster.forward(format!("{address}:8443").parse()?).await?;
            let mut config = kube::Config::new(format!("https://{}", forward.address).parse()?);
            config.accept_invalid_certs = true;
            replicas.push(Self { client: config.try_into()?, _forward: forward });
        }
        Ok(replicas)
    }

    async fn post(&self, body: Vec<u8>) -> Result<(u16, String)> {
        let response = self.client.send(http::Request::post("/mutate").body(Body::from(body))?).await?;
        let status = response.status().as_u16();
        Ok((status, String::from_utf8(response.into_body().collect_bytes().await?.into())?))
    }

    async fn review(&self, namespace: &str, object: &Value, dry_run: bool) -> Result<Value> {
        let request = json!({"uid": "u", "namespace": namespace, "operation": "CREATE", "dryRun": dry_run, "object": object});
        let (status, answer) = self.post(json!({"request": request}).to_string().into()).await?;
        assert_eq!(status, 200, "{answer}");
        Ok(serde_json::from_str::<Value>(&answer)?["response"].take())
    }

    /// The object as the API server would have it after this replica's answer.
    async fn mutate(&self, namespace: &str, mut object: Value, dry_run: bool) -> Result<Value> {
        let response = self.review(namespace, &object, dry_run).await?;
        assert_eq!(response["allowed"], true, "{response}");
        if let Some(patch) = response["patch"].as_str() {
            json_patch::patch(
                &mut object,
                &serde_json::from_slice::<json_patch::Patch>(&STANDARD.decode(patch)?)?,
            )?;
        }
        Ok(object)
    }
}

#[tokio::test]
async fn bad_requests_are_denied_with_cause_and_fix_and_book_nothing() -> Result<()> {
    let cluster = ClusterSpec::standard().shared().await?;
    let namespace = cluster.namespace().await?;
    let pod = || TestPod::new("bad");
    for (pod, message) in [
        (pod().gpu_mem("-1Gi"), "is negative; write a size such as"),
        (pod().gpu_mem("1e100"), "is too large; write a size such as"),
        (pod().gpu_mem("4"), "write vramshare.io/gpu-mem: 4Gi"),
        (pod().gpu_mem("17Gi"), "the largest card has 16 GiB. Ask for less"),
        (pod().limit("aliyun.com/gpu-mem", "1.5"), "write vramshare.io/gpu-mem: 1536Mi"),
        (pod().gpu_mem("2Gi").aliyun(3), "keep one of the two"),
        (
            pod().annotation("vramshare.io/fracton", "0.5"),
            "did you mean the annotation vramshare.io/fraction?",
        ),
        (pod().gpu_mem("1Gi").annotation("vramshare.io/models", "H100"), "the cluster has \"Tesla T4\""),
    ] {
        let denial = denial(&namespace, &pod).await?;
        assert!(denial.contains(message), "{denial}");
    }
    assert_eq!(cluster.reservations().await?.len(), 0);
    Ok(())
}

#[tokio::test]
async fn broken_reviews_get_an_error_and_the_replica_goes_on_serving() -> Result<()> {
    let cluster = ClusterSpec::standard().shared().await?;
    let replica = &Replica::all(&cluster).await?[0];
    for body in ["", "not json", "{}", r#"{"request": 7}"#, &"[".repeat(100_000)] {
        let (status, answer) = replica.post(body.into()).await?;
        assert!(status == 400 && answer.contains("AdmissionReview"), "{status}: {answer}");
    }
    let (status, answer) = replica.post(vec![b' '; (4 << 20) + 1]).await?;
    assert!(status == 413 && answer.contains("limit of 4 MiB"), "{status}: {answer}");

    for object in [json!(null), json!([]), json!({"spec": 1}), json!({"spec": {"containers": [null]}})] {
        assert_eq!(replica.review("default", &object, true).await?["allowed"], false, "{object}");
    }
    assert_eq!(replica.review("default", sized("good", 1).json(), true).await?["allowed"], true);
    Ok(())
}

#[tokio::test]
async fn fields_newer_than_our_types_survive_the_patch() -> Result<()> {
    let cluster = ClusterSpec::standard().shared().await?;
    let term = json!({"matchExpressions": [{"key": "zone", "operator": "DoesNotExist"}], "future": 3});
    let affinity = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}});
    let env = json!([{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}, {"name": "A", "valueFrom": {"future": 4}}]);
    let pod = sized("new", 1)
        .spec(json!({"future": 1, "affinity": affinity}))
        .merge_container(json!({"future": 2, "env": env}));

    let pod = Replica::all(&cluster).await?[0].mutate("default", pod.json().clone(), true).await?;
    let terms = "affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms";
    let places = ["", "/containers/0", &format!("/{terms}/1"), "/containers/0/env/0/valueFrom"];
    assert_eq!(
        places.map(|place| pod.pointer(&format!("/spec{place}/future")).cloned()),
        [1, 2, 3, 4].map(|n| Some(json!(n)))
    );
    Ok(())
}

#[tokio::test]
async fn a_second_review_of_one_create_books_once_even_on_the_other_replica() -> Result<()> {
    let cluster = ClusterSpec::standard().shared().await?;
    let namespace = cluster.namespace().await?;
    let replicas = Replica::all(&cluster).await?;
    let first = replicas[0].mutate(&namespace.name, sized("twice", 3).json().clone(), false).await?;
    let mut second = replicas[1].mutate(&namespace.name, first.clone(), false).await?;
    assert_eq!(second["spec"], first["spec"]);
    assert_eq!(cluster.reservations().await?.len(), 1);

    // Another webhook changes what the pod needs, and the API server asks a third time.
    second["spec"]["containers"][0]["resources"]["requests"]["cpu"] = "100m".into();
    namespace.apply(&second.to_string()).await?;
    namespace.wait_for_running(1).await?;
    assert_eq!(cluster.reservations().await?.len(), 1);
    Ok(())
}
