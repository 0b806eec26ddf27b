//! A pod's containers and their resources, as Kubernetes counts them.

use k8s_openapi::api::core::v1::{Container, PodSpec};

use crate::{Mib, names::resource::GPU_MEM, quantity};

/// Init containers and then the others: the order in which the kubelet allocates devices.
pub fn all_containers(spec: &PodSpec) -> impl Iterator<Item = &Container> {
    spec.init_containers.iter().flatten().chain(&spec.containers)
}

/// Whether an init container keeps running beside the others.
pub fn is_sidecar(init: &Container) -> bool {
    init.restart_policy.as_deref() == Some("Always")
}

pub fn is_privileged(container: &Container) -> bool {
    container.security_context.as_ref().is_some_and(|context| context.privileged == Some(true))
}

/// Whether a container asks for some of an extended resource, which a device plugin may serve. No name tells a GPU's from
/// another device's, since operators can rename them.
pub fn asks_for_devices(spec: &PodSpec) -> bool {
    let limits = all_containers(spec).flat_map(|it| &it.resources).flat_map(|it| &it.limits).flatten();
    let mut extended = limits.filter(|(name, _)| name.contains('/') && !name.contains("kubernetes.io/"));
    extended.any(|(_, amount)| quantity::units(&amount.0) != Ok(0))
}

/// A container's limit for a resource, or else its request.
pub fn resource_of<'a>(container: &'a Container, resource: &str) -> Option<&'a str> {
    let resources = container.resources.as_ref()?;
    let mut lists = [&resources.limits, &resources.requests].into_iter().flatten();
    lists.find_map(|list| list.get(resource)).map(|quantity| quantity.0.as_str())
}

/// A pod's `vramshare.io/gpu-mem`, as the scheduler and the kubelet count it.
pub fn charged(spec: &PodSpec) -> Mib {
    let bytes =
        |container: &Container| resource_of(container, GPU_MEM).and_then(|text| quantity::units(text).ok());
    Mib::from_bytes_up(effective(spec, |container| bytes(container).unwrap_or(0)))
}

/// Kubernetes' rule for a pod's effective request: the most that is needed at any one time. Init containers run
/// one by one, each beside the sidecars that started before it; then all sidecars and containers run together.
pub fn effective(spec: &PodSpec, need: impl Fn(&Container) -> u64) -> u64 {
    let (mut sidecars, mut peak) = (0u64, 0u64);
    for init in spec.init_containers.iter().flatten() {
        let with_this = sidecars.saturating_add(need(init));
        peak = peak.max(with_this);
        if is_sidecar(init) {
            sidecars = with_this;
        }
    }
    spec.containers.iter().map(need).fold(sidecars, u64::saturating_add).max(peak)
}
