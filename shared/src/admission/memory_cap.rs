//! What the memory cap means for a pod's admission. The agent is what applies it.

use k8s_openapi::api::core::v1::Pod;

use crate::{
    Settings,
    api::{Amount, feature},
    cluster::Cluster,
    containers::all_containers,
    memory_cap::{FOLDER, MemoryCap, PRELOAD_FILE},
    names::{env, label},
    request::{Asked, Denial},
    text::quote,
};

pub(super) fn vet(
    cluster: &Cluster,
    pod: &Pod,
    asked: &mut Asked,
    settings: &Settings,
) -> Result<(), Denial> {
    let labels = pod.metadata.namespace.as_ref().and_then(|name| cluster.namespaces.get(name));
    let chosen = labels.and_then(|labels| labels.get(label::MEMORY_CAP));
    let cap = MemoryCap::of(chosen.map(String::as_str), settings.memory_cap)?;
    if cap == MemoryCap::Off {
        let is_shared = asked.request.amount != Amount::Whole;
        asked.warnings.extend(asked.capped_by.filter(|_| is_shared).map(|project| {
            format!(
                "{project} would hold this pod to its share, but the memory cap is off here: its program sees the whole \
                 card, and must limit itself to {}",
                env::BYTES
            )
        }));
        return Ok(());
    }

    let containers =
        pod.spec.iter().flat_map(all_containers).filter(|it| asked.shares.contains_key(&it.name));
    for container in containers {
        let mut paths = container.volume_mounts.iter().flatten().map(|mount| &mount.mount_path);
        if let Some(path) = paths.find(|path| hides_the_cap(path)) {
            return Err(Denial(format!(
                "container {} mounts a volume at {}, where the memory cap's files go; mount it elsewhere, and use \
                 LD_PRELOAD for libraries of your own",
                quote(&container.name),
                quote(path)
            )));
        }
    }
    asked.is_capped = true;
    asked.request.requires.extend((cap == MemoryCap::Required).then(|| feature::MEMORY_CAP.to_owned()));
    Ok(())
}

fn hides_the_cap(path: &str) -> bool {
    fn parts(path: &str) -> Vec<&str> {
        path.split('/').fold(Vec::new(), |mut parts, part| {
            match part {
                "" | "." => {}
                ".." => _ = parts.pop(),
                part => parts.push(part),
            }
            parts
        })
    }
    [FOLDER, PRELOAD_FILE].into_iter().any(|ours| parts(path).starts_with(&parts(ours)))
}
