//! A test's namespace, and the pods in it.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::{self as core, Event, Pod, ServiceAccount};
use kube::api::{DeleteParams, ListParams, LogParams, Patch, PatchParams, PostParams};
use kube::{Api, Resource};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::host::process::run_with_input;
use crate::spec::ENABLED_LABEL;
use crate::{Cluster, PodExt, TestPod};

#[derive(Clone)]
pub struct Namespace {
    pub name: String,
    pub(crate) cluster: Cluster,
}

impl Cluster {
    /// A fresh namespace that has opted in.
    pub async fn namespace(&self) -> Result<Namespace> {
        self.open_namespace(&fresh_name(), true).await
    }

    /// A fresh namespace that has not opted in.
    pub async fn plain_namespace(&self) -> Result<Namespace> {
        self.open_namespace(&fresh_name(), false).await
    }

    /// The namespace of this name, created if it is missing, once it can take pods.
    pub async fn open_namespace(&self, name: &str, opt_in: bool) -> Result<Namespace> {
        let labels = if opt_in { json!({ENABLED_LABEL: "true"}) } else { json!({}) };
        let object =
            json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}});
        self.api::<core::Namespace>().patch(name, &PatchParams::apply("dev"), &Patch::Apply(object)).await?;
        let namespace = Namespace { name: name.into(), cluster: self.clone() };
        let accounts = namespace.api::<ServiceAccount>();
        self.wait_for("the default service account", async || Ok(accounts.get("default").await?)).await?;
        Ok(namespace)
    }
}

fn fresh_name() -> String {
    static NEXT: AtomicUsize = AtomicUsize::new(1);
    format!("test-{}", NEXT.fetch_add(1, Ordering::SeqCst))
}

impl Namespace {
    pub fn api<K: Resource<DynamicType = (), Scope = NamespaceResourceScope>>(&self) -> Api<K> {
        Api::namespaced(self.cluster.client(), &self.name)
    }

    /// Creates a pod and returns it as admitted. A denial's message is in the error's text.
    pub async fn create(&self, pod: &TestPod) -> Result<Pod> {
        self.create_object(&pod.build()?).await
    }

    /// Creates all the pods at once.
    pub async fn create_all(&self, pods: impl IntoIterator<Item = TestPod>) -> Result<Vec<Pod>> {
        try_join_all(pods.into_iter().map(async |pod| self.create(&pod).await)).await
    }

    pub async fn create_object<K>(&self, object: &K) -> Result<K>
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope>
            + Clone
            + Debug
            + Serialize
            + DeserializeOwned,
    {
        Ok(self.api().create(&PostParams::default(), object).await?)
    }

    /// Creates a pod and returns it once it runs.
    pub async fn run(&self, pod: &TestPod) -> Result<Pod> {
        let name = self.create(pod).await?.metadata.name.unwrap_or_default();
        self.wait_for_phase(&name, "Running").await
    }

    /// `kubectl apply` of YAML or JSON.
    pub async fn apply(&self, manifest: &str) -> Result<String> {
        let apply = ["apply", "--namespace", &self.name, "--filename=-"];
        run_with_input(self.cluster.command("kubectl").args(apply), manifest).await
    }

    pub async fn kubectl(&self, args: &[&str]) -> Result<String> {
        // The namespace follows the verb, since kubectl takes no flags before a plugin's name.
        let (verb, rest) = args.split_at(args.len().min(1));
        self.cluster.kubectl(&[verb, &["--namespace", &self.name], rest].concat()).await
    }

    pub async fn pod(&self, name: &str) -> Result<Pod> {
        Ok(self.api().get(name).await?)
    }

    pub async fn pods(&self) -> Result<Vec<Pod>> {
        Ok(self.api().list(&ListParams::default()).await?.items)
    }

    /// Asks for a graceful delete, and does not wait for it.
    pub async fn delete(&self, name: &str) -> Result<()> {
        Ok(self.api::<Pod>().delete(name, &DeleteParams::default()).await.map(drop)?)
    }

    pub async fn force_delete(&self, name: &str) -> Result<()> {
        Ok(self.api::<Pod>().delete(name, &DeleteParams::default().grace_period(0)).await.map(drop)?)
    }

    /// Deletes every pod, and waits until all are gone.
    pub async fn delete_pods(&self) -> Result<()> {
        self.api::<Pod>().delete_collection(&DeleteParams::default(), &ListParams::default()).await?;
        let gone = async || {
            let pods = self.pods().await?;
            ensure!(pods.is_empty(), "these remain: {:?}", phases(&pods));
            Ok(())
        };
        self.cluster.wait_for("the pods to go", gone).await
    }

    /// Waits until `holds` is true of the pod. `what` continues "waited for pod NAME to".
    pub async fn wait_for_pod(&self, name: &str, what: &str, holds: impl Fn(&Pod) -> bool) -> Result<Pod> {
        let check = async || {
            let pod = self.pod(name).await?;
            ensure!(holds(&pod), "its status is {}", json!(pod.status));
            Ok(pod)
        };
        self.cluster.wait_for(&format!("pod {name} to {what}"), check).await
    }

    pub async fn wait_for_phase(&self, name: &str, phase: &str) -> Result<Pod> {
        self.wait_for_pod(name, &format!("be {phase}"), |pod| pod.phase() == phase).await
    }

    /// Waits until exactly `count` pods run, and returns them.
    pub async fn wait_for_running(&self, count: usize) -> Result<Vec<Pod>> {
        let check = async || {
            let pods = self.pods().await?;
            let running: Vec<_> = pods.iter().filter(|pod| pod.is_running()).cloned().collect();
            ensure!(running.len() == count, "the pods are {:?}", phases(&pods));
            Ok(running)
        };
        self.cluster.wait_for(&format!("{count} pods to run"), check).await
    }

    pub async fn logs(&self, pod: &str, container: &str) -> Result<String> {
        let params = LogParams { container: Some(container.into()), ..Default::default() };
        Ok(self.api::<Pod>().logs(pod, &params).await?)
    }

    /// Runs a shell script in a container, and returns what it printed.
    pub async fn exec(&self, pod: &str, container: &str, script: &str) -> Result<String> {
        self.kubectl(&["exec", pod, "--container", container, "--", "sh", "-c", script]).await
    }

    /// The events about the object of this name.
    pub async fn events(&self, name: &str) -> Result<Vec<Event>> {
        Ok(self
            .api()
            .list(&ListParams::default().fields(&format!("involvedObject.name={name}")))
            .await?
            .items)
    }

    /// Waits for an event about the object whose reason or message holds `text`.
    pub async fn wait_for_event(&self, name: &str, text: &str) -> Result<Event> {
        let check = async || {
            let events = self.events(name).await?;
            let words = |event: &Event| {
                [&event.reason, &event.message].map(|it| it.clone().unwrap_or_default()).join(": ")
            };
            let found = events.iter().find(|event| words(event).contains(text)).cloned();
            found.ok_or_else(|| {
                anyhow::anyhow!("its events are {:?}", events.iter().map(words).collect::<Vec<_>>())
            })
        };
        self.cluster.wait_for(&format!("an event about {name} that says `{text}`"), check).await
    }
}

fn phases(pods: &[Pod]) -> BTreeMap<&str, usize> {
    let mut counts = BTreeMap::new();
    for pod in pods {
        *counts.entry(pod.phase()).or_default() += 1;
    }
    counts
}
