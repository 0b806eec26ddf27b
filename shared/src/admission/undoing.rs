//! Settings of a sharing pod that would undo its share, or hide its cards from it. Each gets a warning.

use k8s_openapi::api::core::v1::{Container, Pod, PodSpec};

use crate::{
    Settings,
    containers::{all_containers, is_privileged},
    names::env,
    request::Asked,
    text::{count, quote},
};

/// NVIDIA's runtime can be set to read the names in this folder as cards to add.
const CARD_MOUNTS: &str = "/var/run/nvidia-container-devices";

pub(super) fn warn(pod: &Pod, asked: &Asked, settings: &Settings) -> Vec<String> {
    let Some(spec) = &pod.spec else { return Vec::new() };
    let of_containers = all_containers(spec).flat_map(|container| {
        let has_share = asked.shares.contains_key(&container.name);
        let variables = container.env.iter().flatten().filter(move |_| has_share);
        let variables = variables.filter_map(|it| of_variable(&it.name, it.value.as_deref()?.trim(), asked));
        let faults = of_access(spec, container).into_iter().chain(variables);
        faults.map(|fault| format!("container {} {fault}", quote(&container.name)))
    });
    let all = of_runtime_class(spec, settings).into_iter().chain(of_annotations(pod)).chain(of_containers);
    all.take(8).collect()
}

fn of_runtime_class(spec: &PodSpec, settings: &Settings) -> Option<String> {
    let (own, ours) = spec.runtime_class_name.as_ref().zip(settings.runtime_class.as_ref())?;
    (own != ours).then(|| {
        format!(
            "the runtime class {} may give the pod no card; remove runtimeClassName, and the pod gets {ours}",
            quote(own)
        )
    })
}

fn of_annotations(pod: &Pod) -> Option<String> {
    let mut annotations = pod.metadata.annotations.iter().flatten();
    let (key, _) =
        annotations.find(|(key, value)| key.contains("cdi.k8s.io/") && value.contains("nvidia"))?;
    Some(format!("the annotation {} asks for cards beside the pod's share; remove it", quote(key)))
}

fn of_access(spec: &PodSpec, container: &Container) -> Option<String> {
    if is_privileged(container) {
        return Some("is privileged, so it can use every card of its node".into());
    }
    let mount = container.volume_mounts.iter().flatten().find(|mount| {
        let volume = spec.volumes.iter().flatten().find(|volume| volume.name == mount.name);
        let on_host = volume.and_then(|it| it.host_path.as_ref()).map(|it| it.path.trim_end_matches('/'));
        mount.mount_path.starts_with(CARD_MOUNTS)
            || on_host.is_some_and(|path| path == "/dev" || path.starts_with("/dev/nvidia"))
    })?;
    Some(format!("may reach cards that are not its own through its mount at {}", quote(&mount.mount_path)))
}

fn of_variable(name: &str, value: &str, asked: &Asked) -> Option<String> {
    let (items, cards) = (|| value.split(',').map(str::trim), usize::from(asked.request.cards));
    let effect = match name {
        "CUDA_VISIBLE_DEVICES"
            if !(0..cards).all(|at| items().take(cards).any(|it| it.parse() == Ok(at))) =>
        {
            format!(
                "but its {} will be numbered from 0, so this can leave it with none; remove it",
                count(cards, "card")
            )
        }
        "NVIDIA_DRIVER_CAPABILITIES" if !items().any(|it| ["", "all", "compute"].contains(&it)) => {
            "which leaves CUDA out; add compute if it uses CUDA".into()
        }
        "CUDA_MPS_PIPE_DIRECTORY" => {
            "and the memory cap does not reach what an MPS server does for it".into()
        }
        "XLA_PYTHON_CLIENT_MEM_FRACTION" | "XLA_CLIENT_MEM_FRACTION"
            if !asked.is_capped && !value.is_empty() =>
        {
            format!("a part of the whole card and not of its share; use {}", env::FRACTION)
        }
        "TF_FORCE_GPU_ALLOW_GROWTH" if !asked.is_capped && value != "true" => {
            "so TensorFlow takes the whole card; remove it".into()
        }
        _ => return None,
    };
    Some(format!("sets {name} to {}, {effect}", quote(value)))
}
