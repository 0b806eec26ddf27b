//! Building pods and their controllers, and reading pods back.

use anyhow::{Context, Result};
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{Pod, PodCondition};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::host::image::{IDLE, WORKLOAD_IMAGE};

/// A busybox pod whose containers print their environment and then idle.
///
/// It starts with one container, `main`. Calls that describe a container apply to the one added last.
#[derive(Clone, Debug)]
pub struct TestPod {
    name: String,
    pod: Value,
    /// The list that holds the container added last, and its position there.
    current: (&'static str, usize),
}

impl TestPod {
    pub fn new(name: impl Into<String>) -> Self {
        let name = name.into();
        let spec = json!({
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 2,
            // Saves the kubelet a volume for each pod.
            "automountServiceAccountToken": false,
        });
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec});
        Self { name, pod, current: ("containers", 0) }.container("main")
    }

    pub fn container(self, name: &str) -> Self {
        self.add("containers", name).script(&format!("env; {IDLE}"))
    }

    /// An init container that prints its environment and ends.
    pub fn init_container(self, name: &str) -> Self {
        self.add("initContainers", name).script("env")
    }

    pub fn sidecar(self, name: &str) -> Self {
        let sidecar = self.add("initContainers", name).script(&format!("env; {IDLE}"));
        sidecar.merge_container(json!({"restartPolicy": "Always"}))
    }

    fn add(mut self, list: &'static str, name: &str) -> Self {
        let position = push(&mut self.pod["spec"][list], json!({"name": name, "image": WORKLOAD_IMAGE}));
        self.current = (list, position);
        self
    }

    /// What the container runs, in `sh`. End it with [`IDLE`] to stay up.
    pub fn script(self, script: &str) -> Self {
        // Kubernetes reads `$$` in a command as an escaped `$`, and `$(NAME)` as a variable.
        self.merge_container(json!({"command": ["sh", "-c", script.replace('$', "$$")]}))
    }

    pub fn image(self, image: &str) -> Self {
        self.merge_container(json!({"image": image}))
    }

    /// Asks for `vramshare.io/gpu-mem`, such as `4Gi`.
    pub fn gpu_mem(self, quantity: &str) -> Self {
        self.limit("vramshare.io/gpu-mem", quantity)
    }

    /// Asks for `aliyun.com/gpu-mem`.
    pub fn aliyun(self, units: u64) -> Self {
        self.limit("aliyun.com/gpu-mem", &units.to_string())
    }

    pub fn limit(self, resource: &str, quantity: &str) -> Self {
        self.merge_container(json!({"resources": {"limits": {resource: quantity}}}))
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        push(&mut self.current()["env"], json!({"name": name, "value": value}));
        self
    }

    /// Mounts a folder of the node, which is created if it is missing.
    pub fn host_path(mut self, on_node: &str, in_container: &str) -> Self {
        let name = format!("host-{}", self.pod["spec"]["volumes"].as_array().map_or(0, Vec::len));
        let volume = json!({"name": name, "hostPath": {"path": on_node, "type": "DirectoryOrCreate"}});
        push(&mut self.pod["spec"]["volumes"], volume);
        push(&mut self.current()["volumeMounts"], json!({"name": name, "mountPath": in_container}));
        self
    }

    /// Applies a JSON merge patch to the container.
    pub fn merge_container(mut self, patch: Value) -> Self {
        json_patch::merge(self.current(), &patch);
        self
    }

    fn current(&mut self) -> &mut Value {
        &mut self.pod["spec"][self.current.0][self.current.1]
    }

    pub fn label(self, key: &str, value: &str) -> Self {
        self.merge(json!({"metadata": {"labels": {key: value}}}))
    }

    pub fn annotation(self, key: &str, value: &str) -> Self {
        self.merge(json!({"metadata": {"annotations": {key: value}}}))
    }

    /// Lets the API server add a random suffix to the name.
    pub fn generate_name(self) -> Self {
        let prefix = format!("{}-", self.name);
        self.merge(json!({"metadata": {"name": null, "generateName": prefix}}))
    }

    /// Keeps the pod to one node by a node selector, so that it still goes through the scheduler.
    pub fn on_node(self, node: &str) -> Self {
        self.spec(json!({"nodeSelector": {"kubernetes.io/hostname": node}}))
    }

    /// Applies a JSON merge patch to the pod's spec.
    pub fn spec(self, patch: Value) -> Self {
        self.merge(json!({"spec": patch}))
    }

    /// Applies a JSON merge patch to the whole pod.
    pub fn merge(mut self, patch: Value) -> Self {
        json_patch::merge(&mut self.pod, &patch);
        self
    }

    pub fn json(&self) -> &Value {
        &self.pod
    }

    pub fn build(&self) -> Result<Pod> {
        self.typed(self.pod.clone())
    }

    /// A Deployment of such pods, which get the label `app=<name>`. So do those of the controllers below.
    pub fn deployment(&self, replicas: u32) -> Result<Deployment> {
        self.controller(
            "Always",
            json!({"replicas": replicas, "selector": {"matchLabels": {"app": self.name}}}),
        )
    }

    pub fn daemon_set(&self) -> Result<DaemonSet> {
        self.controller("Always", json!({"selector": {"matchLabels": {"app": self.name}}}))
    }

    /// A Job that runs `pods` of them at once, and fails with the first that fails.
    pub fn job(&self, pods: u32) -> Result<Job> {
        self.controller("Never", json!({"completions": pods, "parallelism": pods, "backoffLimit": 0}))
    }

    fn controller<K: DeserializeOwned>(&self, restart_policy: &str, mut spec: Value) -> Result<K> {
        let template = self.clone().label("app", &self.name).merge(json!({
            "apiVersion": null,
            "kind": null,
            "metadata": {"name": null},
            "spec": {"restartPolicy": restart_policy},
        }));
        spec["template"] = template.pod;
        self.typed(json!({"metadata": {"name": self.name}, "spec": spec}))
    }

    fn typed<K: DeserializeOwned>(&self, object: Value) -> Result<K> {
        serde_json::from_value(object).with_context(|| format!("the test pod {} is malformed", self.name))
    }
}

/// Appends to a list that may not exist yet, and returns the item's position.
fn push(list: &mut Value, item: Value) -> usize {
    let mut items = list.as_array().cloned().unwrap_or_default();
    let position = items.len();
    items.push(item);
    *list = items.into();
    position
}

/// The fields of a pod that tests ask about most.
pub trait PodExt {
    fn phase(&self) -> &str;
    /// The node that the pod is bound to.
    fn node(&self) -> Option<&str>;
    fn annotation(&self, key: &str) -> Option<&str>;
    fn condition(&self, kind: &str) -> Option<&PodCondition>;

    fn is_running(&self) -> bool {
        self.phase() == "Running"
    }

    fn is_ready(&self) -> bool {
        self.condition("Ready").is_some_and(|ready| ready.status == "True")
    }

    /// The UUIDs, joined by commas, that the pod's annotation says are booked for it.
    fn booked_uuid(&self) -> Option<&str> {
        self.annotation("vramshare.io/gpu-uuid")
    }
}

impl PodExt for Pod {
    fn phase(&self) -> &str {
        self.status.as_ref().and_then(|status| status.phase.as_deref()).unwrap_or("Pending")
    }

    fn node(&self) -> Option<&str> {
        self.spec.as_ref()?.node_name.as_deref()
    }

    fn annotation(&self, key: &str) -> Option<&str> {
        self.metadata.annotations.as_ref()?.get(key).map(String::as_str)
    }

    fn condition(&self, kind: &str) -> Option<&PodCondition> {
        self.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == kind)
    }
}
