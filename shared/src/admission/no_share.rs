//! Pods that ask for no share. CUDA images ask NVIDIA's runtime for every card, so these pods are told to see none.

use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use super::{
    rewrite::replace_legacy_scheduler,
    strip::{containers, read, remove_variables, set_resource, show_cards_again},
};
use crate::{
    Settings,
    api::affinity::append,
    containers::{all_containers, asks_for_devices, is_privileged, is_sidecar, resource_of},
    names::env,
    request::{HAMI_RESOURCES, may_have_another_sharer},
    text::quote,
};

/// Returns warnings. A pod that asks for a share, or that cannot be read, only gets its scheduler.
///
/// It begins by undoing its own work, since a later webhook or the editor of a copy may have given the pod a device.
pub fn admit_without_share(object: &mut Value, settings: &Settings) -> Vec<String> {
    replace_legacy_scheduler(object, settings);
    containers(object).for_each(|container| _ = show_cards_again(container));
    let Some(pod) = read(object).ok().filter(|pod| settings.read(pod) == Ok(None)) else { return Vec::new() };
    let has_changed = zero_hami_resources(object, &pod, settings);
    let pod = if has_changed { read(object).unwrap_or(pod) } else { pod };
    let Some(spec) = &pod.spec else { return Vec::new() };
    // A privileged init container often only sets up the network, as JupyterHub's and Istio's do.
    let lasting = spec.init_containers.iter().flatten().filter(|init| is_sidecar(init));
    if lasting.chain(&spec.containers).any(is_privileged)
        || asks_for_devices(spec)
        || may_have_another_sharer(&pod)
    {
        return Vec::new();
    }

    let mut warnings = Vec::new();
    for (container, typed) in
        containers(object).zip(all_containers(spec)).filter(|(_, it)| !is_privileged(it))
    {
        let own = typed.env.iter().flatten().rfind(|variable| variable.name == env::VISIBLE_DEVICES);
        // `none` asks for the driver's libraries and no card.
        match own.map(|variable| variable.value.as_deref()) {
            Some(Some("void" | "none")) => continue,
            Some(_) => warnings.push(format!(
                "container {}: its {} is dropped, as the pod asks for no GPU",
                quote(&typed.name),
                env::VISIBLE_DEVICES
            )),
            None => {}
        }
        remove_variables(container, &[env::VISIBLE_DEVICES]);
        let variables = [(env::VISIBLE_DEVICES, "void"), (env::NO_GPU, "true")];
        append(&mut container["env"], variables.map(|(name, value)| json!({"name": name, "value": value})));
    }
    warnings.truncate(8);
    warnings
}

/// Beside `nvidia.com/gpu: 0` HAMi's other resources ask for nothing, and no node of ours has them.
pub(super) fn zero_hami_resources(object: &mut Value, pod: &Pod, settings: &Settings) -> bool {
    let [_, others @ ..] = HAMI_RESOURCES;
    let typed = pod.spec.iter().flat_map(all_containers).filter(|_| settings.spellings.hami);
    let mut has_changed = false;
    for (container, typed) in containers(object).zip(typed) {
        for name in others.into_iter().filter(|name| resource_of(typed, name).is_some_and(|it| it != "0")) {
            has_changed = true;
            set_resource(container, name, Some("0"));
        }
    }
    has_changed
}
