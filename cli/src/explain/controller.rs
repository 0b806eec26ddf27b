//! What a waiting pod's own controller does to keep it waiting. It reads only the pod's namespace.

use anyhow::Result;
use k8s_openapi::api::{batch::v1::Job, core::v1::Pod};
use kube::{ResourceExt, api::ListParams};
use vramshare_shared::{
    api::ConditionReason,
    cluster::PodFacts,
    explain::{Advice, no_surge},
    queue::group_of,
};

use crate::{
    connection::{Cluster, get, list},
    objects::{is_finished, node_of, owner_of},
};

const HASH: &str = "pod-template-hash";

pub async fn advise(cluster: &Cluster, pod: &Pod) -> Result<Option<Advice>> {
    let (facts, owner) = (PodFacts::of(pod), owner_of(pod));
    let lacks_room = facts.condition().is_some_and(|it| it.reason == ConditionReason::NoRoom);
    Ok(match (owner.split_once('/'), group_of(&facts)) {
        (Some(("Deployment", name)), _) if lacks_room => {
            let is_old = |other: &Pod| {
                owner_of(other) == owner
                    && other.labels().get(HASH) != pod.labels().get(HASH)
                    && node_of(other).is_some()
                    && !is_finished(other)
            };
            let old =
                list(&cluster.within(&facts.namespace), ListParams::default().labels(HASH), is_old).await?;
            old.iter()
                .any(|pod| pod.metadata.deletion_timestamp.is_none())
                .then(|| no_surge(&facts.namespace, name))
        }
        (Some(("Job", name)), Some(group)) => {
            let spec = get::<Job>(&cluster.within(&facts.namespace), name).await?.and_then(|job| job.spec);
            let at_once = spec.and_then(|spec| spec.parallelism.into_iter().chain(spec.completions).min());
            at_once.filter(|pods| i64::from(*pods) < group.size.into()).map(|pods| {
                Advice::new(format!("Raise the Job's parallelism and completions: it runs {pods} at once, and the group needs {}.", group.size))
            })
        }
        _ => None,
    })
}
