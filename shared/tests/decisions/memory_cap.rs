//! What a namespace's choice of the memory cap does to a pod's admission.

use k8s_openapi::api::core::v1::Namespace;
use serde_json::{Value, json};
use vramshare_shared::{
    Settings,
    admission::{Admission, Admitted, Proposal, Step},
    cluster::Cluster,
    request::{Denial, Spellings},
};

use crate::support::{at, ledger, merge, node, object, pod};

/// As a dry run, on two nodes of which only the larger has proved the cap.
fn admit(is_on: bool, label: Option<&str>, patch: Value) -> Result<Admitted, Denial> {
    let mut cluster = Cluster::default();
    for (name, size) in [("unproved", 8), ("proved", 16)] {
        let mut stored = ledger(name, &[size]);
        stored.spec.agent.features.extend((name == "proved").then(|| "memory-cap".into()));
        cluster.apply_node(&node(name, json!({})));
        cluster.apply_ledger(stored);
    }
    let labels = label.map(|value| json!({"vramshare.io/memory-cap": value}));
    cluster.apply(&object::<Namespace>(json!({"metadata": {"name": "ns", "labels": labels}})));
    let spellings = Spellings { hami: true, ..Default::default() };
    let settings = Settings { memory_cap: is_on, spellings, ..Default::default() };
    let mut admission = Admission::new(Proposal::read(json!(pod("p", patch)), "ns", &settings)?, "id", true);
    assert!(matches!(admission.step(&mut cluster, &settings, at(0), None), Step::Answer));
    admission.answer(&settings)
}

fn container(patch: Value) -> Value {
    let mut container = json!({"name": "main", "resources": {"limits": {"vramshare.io/gpu-mem": "1Gi"}}});
    merge(&mut container, patch);
    json!({"spec": {"containers": [container]}})
}

#[test]
fn only_a_namespace_that_requires_the_cap_keeps_its_pods_to_proved_nodes() {
    let place = |label| admit(true, label, container(json!({}))).map(|it| it.booking.and_then(|it| it.node));
    for (label, node) in [(None, "unproved"), (Some("true"), "unproved"), (Some("Required"), "proved")] {
        assert_eq!(place(label), Ok(Some(node.into())));
    }
    assert!(place(Some("yes")).unwrap_err().0.contains("make it true, false or required"));
}

#[test]
fn a_pod_that_expects_a_cap_is_warned_exactly_where_there_is_none() {
    let hami = json!({"limits": {"nvidia.com/gpu": "1", "nvidia.com/gpumem": "1024"}});
    let hami = json!({"spec": {"containers": [{"name": "main", "resources": hami}]}});
    let kubeshare =
        json!({"metadata": {"labels": {"sharedgpu/gpu_request": "0.5", "sharedgpu/gpu_limit": "1.0"}}});
    let is_warned = |is_on, label, patch: &Value| {
        admit(is_on, label, patch.clone()).unwrap().warnings.iter().any(|it| it.contains("must limit itself"))
    };
    for patch in [&hami, &kubeshare] {
        assert!(is_warned(false, None, patch) && is_warned(true, Some("false"), patch));
        assert!(!is_warned(true, None, patch) && !is_warned(false, Some("true"), patch));
    }
    assert!(!is_warned(false, None, &container(json!({}))));
}

#[test]
fn a_capped_pod_can_neither_hide_the_caps_files_nor_raise_the_drivers_limit() {
    let is_denied = |is_on, path: &str| {
        admit(is_on, None, container(json!({"volumeMounts": [{"name": "v", "mountPath": path}]}))).is_err()
    };
    for path in ["/etc/ld.so.preload", "etc//ld.so.preload/", "/.vramshare", "/tmp/../.vramshare/limits"] {
        assert!(is_denied(true, path) && !is_denied(false, path), "{path}");
    }
    assert!(!is_denied(true, "/etc") && !is_denied(true, "/.vramshare-data"));

    let raised = container(json!({"env": [{"name": "NVIDIA_GPU_MEMORY_LIMIT", "value": "99999"}]}));
    let is_kept = |is_on| admit(is_on, None, raised.clone()).unwrap().object.to_string().contains("99999");
    assert_eq!([true, false].map(is_kept), [false, true]);
}

#[test]
fn a_setting_that_would_undo_or_hide_the_share_is_named_and_a_harmless_one_is_not() {
    let warnings = |is_on, patch| admit(is_on, None, patch).unwrap().warnings.join("; ");
    let variable = |name: &str, value: &str| container(json!({"env": [{"name": name, "value": value}]}));
    let mounting = |host: &str, at: &str| {
        let mut pod = container(json!({"volumeMounts": [{"name": "v", "mountPath": at}]}));
        merge(&mut pod, json!({"spec": {"volumes": [{"name": "v", "hostPath": {"path": host}}]}}));
        pod
    };
    let mut by_cdi = container(json!({}));
    merge(&mut by_cdi, json!({"metadata": {"annotations": {"cdi.k8s.io/gpu": "nvidia.com/gpu=all"}}}));
    for (is_on, patch, says) in [
        (true, variable("CUDA_VISIBLE_DEVICES", ""), "its 1 card will be numbered from 0"),
        (true, variable("CUDA_VISIBLE_DEVICES", "3"), "its 1 card will be numbered from 0"),
        (true, variable("CUDA_VISIBLE_DEVICES", "1,0"), "its 1 card will be numbered from 0"),
        (true, variable("NVIDIA_DRIVER_CAPABILITIES", "utility"), "leaves CUDA out"),
        (true, variable("CUDA_MPS_PIPE_DIRECTORY", "/mps"), "an MPS server"),
        (false, variable("XLA_PYTHON_CLIENT_MEM_FRACTION", ".9"), "a part of the whole card"),
        (false, variable("TF_FORCE_GPU_ALLOW_GROWTH", "false"), "takes the whole card"),
        (true, mounting("/dev/", "/dev"), "cards that are not its own"),
        (true, mounting("/dev/null", "/var/run/nvidia-container-devices/all"), "cards that are not its own"),
        (true, container(json!({"securityContext": {"privileged": true}})), "is privileged"),
        (true, by_cdi, "asks for cards beside"),
    ] {
        assert!(warnings(is_on, patch.clone()).contains(says), "{patch}");
    }
    for harmless in [
        variable("CUDA_VISIBLE_DEVICES", "0,1"),
        variable("NVIDIA_DRIVER_CAPABILITIES", "compute,utility"),
        variable("XLA_PYTHON_CLIENT_MEM_FRACTION", ".9"),
        mounting("/dev/shm", "/dev/shm"),
    ] {
        assert_eq!(warnings(true, harmless), "");
    }
}
