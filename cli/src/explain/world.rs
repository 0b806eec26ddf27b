//! The webhook's view of the cluster, built again from the API: its index and its settings.

use std::cell::RefCell;

use anyhow::{Context, Result};
use k8s_openapi::api::{
    coordination::v1::Lease,
    core::v1::{LimitRange, Namespace, Node, PersistentVolume, PersistentVolumeClaim, Pod, ResourceQuota},
    policy::v1::PodDisruptionBudget,
    scheduling::v1::PriorityClass,
    storage::v1::StorageClass,
};
use kube::{ResourceExt, api::ListParams};
use vramshare_shared::{
    Settings, SignedDuration,
    api::Decoded,
    cluster::{Cluster as Index, Kept, PodFacts},
    explain::World,
    names::annotation,
};

use crate::{
    connection::{Cluster, Listed, list},
    failure::describe,
    install, view,
};

/// With a note if the settings could not be read. `facts` makes what the index keeps of a pod.
pub async fn read(
    cluster: &Cluster,
    mut facts: impl FnMut(&Pod) -> PodFacts,
) -> Result<(World, Option<String>)> {
    let mut index = Index::default();
    view::ledgers(cluster).await?.into_iter().for_each(|ledger| index.apply_decoded_ledger(ledger));
    each(cluster, |node: &Node| index.apply_node(node)).await?;
    each(cluster, |pod: &Pod| index.apply_pod(facts(pod))).await?;
    read_into::<Namespace>(cluster, &mut index).await?;
    read_into::<PodDisruptionBudget>(cluster, &mut index).await?;
    read_quotas(cluster, &mut index).await?;
    read_into::<PriorityClass>(cluster, &mut index).await?;
    read_into::<PersistentVolumeClaim>(cluster, &mut index).await?;
    read_into::<PersistentVolume>(cluster, &mut index).await?;
    read_into::<StorageClass>(cluster, &mut index).await?;
    let (settings, note) = match read_settings(cluster).await {
        Ok(settings) => (settings, None),
        Err(error) => (
            Settings {
                preemption: true,
                claim_after: Some(SignedDuration::from_mins(5)),
                ..Settings::default()
            },
            Some(format!("the chart's default settings are assumed: {}", describe(&error))),
        ),
    };
    Ok((World { index, settings, tenant: None }, note))
}

/// Visits every object of a kind, and keeps none.
async fn each<K: Listed>(cluster: &Cluster, visit: impl FnMut(&K)) -> Result<()> {
    let visit = RefCell::new(visit);
    let keep = |object: &K| {
        visit.borrow_mut()(object);
        false
    };
    let listed = list(&cluster.all(), ListParams::default(), keep).await;
    listed.map(drop).with_context(|| format!("cannot list {}", K::plural(&())))
}

pub async fn read_into<K: Listed + Kept>(cluster: &Cluster, index: &mut Index) -> Result<()> {
    each(cluster, |object: &K| index.apply(object)).await
}

pub async fn read_quotas(cluster: &Cluster, index: &mut Index) -> Result<()> {
    read_into::<ResourceQuota>(cluster, index).await?;
    read_into::<LimitRange>(cluster, index).await
}

pub async fn read_settings(cluster: &Cluster) -> Result<Settings> {
    let namespace = install::find_namespace(cluster).await;
    let lease = cluster.within::<Decoded<Lease>>(&namespace).get(install::NAME).await?;
    let published = lease.annotations().get(annotation::SETTINGS);
    let published =
        published.context("the webhook has not published its own; it may be older than this plugin")?;
    serde_json::from_str(published)
        .context("cannot read the webhook's settings; use the plugin of the chart's version")
}
