//! What the memory cap and compute shares mean for a pod's admission. The agent is what applies them.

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
    let labels = pod.metadata.namespace.as_ref().and_then(|name| cluster.namespace(name));
    let chosen = labels.and_then(|labels| labels.get(label::MEMORY_CAP));
    let cap = MemoryCap::of(chosen.map(String::as_str), settings.memory_cap)?;
    asked.is_capped = cap != MemoryCap::Off;
    // The card itself holds a slice to its memory and its time, and the library is not loaded there.
    let may_get_a_slice = asked.request.selector.slices.is_some();
    asked
        .request
        .requires
        .extend((cap == MemoryCap::Required && !may_get_a_slice).then(|| feature::MEMORY_CAP.to_owned()));
    if may_get_a_slice && let Some(field) = asked.compute_field.take() {
        asked.request.compute = Default::default();
        asked.warnings.push(format!("{field} is ignored: the pod has all the time of its slice or card"));
    }
    let is_shared = asked.request.amount != Amount::Whole;
    if let Some(project) = asked.capped_by.filter(|_| is_shared && !asked.is_capped) {
        asked.warnings.push(format!(
            "{project} would hold this pod to its share, but the memory cap is off here: its program sees the whole card, and \
             must limit itself to {}",
            env::BYTES
        ));
    }

    if let Some(field) = asked.compute_field.filter(|_| !settings.compute_shares) {
        let compute = std::mem::take(&mut asked.request.compute);
        asked.warnings.push(format!(
            "{field} is not enforced: the pod gets {compute} only where the chart has enforcement.computeShares=true"
        ));
    }
    let compute = asked.request.compute;
    asked.request.requires.extend((!compute.is_none()).then(|| feature::COMPUTE_SHARES.to_owned()));
    let takes_turns = settings.compute_shares && (is_shared || compute.limit.is_some());
    if asked.is_capped || takes_turns { check_mounts(pod, asked) } else { Ok(()) }
}

fn check_mounts(pod: &Pod, asked: &Asked) -> Result<(), Denial> {
    let containers =
        pod.spec.iter().flat_map(all_containers).filter(|it| asked.shares.contains_key(&it.name));
    for container in containers {
        let mut paths = container.volume_mounts.iter().flatten().map(|mount| &mount.mount_path);
        if let Some(path) = paths.find(|path| hides_the_cap(path)) {
            return Err(Denial(format!(
                "container {} mounts a volume at {}, where the files that hold it to its share go; mount it elsewhere, and use \
                 LD_PRELOAD for libraries of your own",
                quote(&container.name),
                quote(path)
            )));
        }
    }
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
