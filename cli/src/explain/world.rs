//! The webhook's view of the cluster, built again from the API: its index and its settings.

use std::cell::RefCell;

use anyhow::{Context, Result};
use k8s_openapi::api::{
    coordination::v1::Lease,
    core::v1::{LimitRange, Namespace, Node, PersistentVolume, PersistentVolumeClaim, Pod, ResourceQuota},
    policy::v1::PodDisruptionBudget,
    storage::v1::StorageClass,
};
use kube::{ResourceExt, api::ListParams};
use vramshare_shared::{
    Settings, SignedDuration,
    api::Decoded,
    cluster::{Cluster as Index, Kept, PodFacts},
    names::annotation,
};

use crate::{
    connection::{Cluster, Listed, list},
    failure::describe,
    install, view,
};

#[derive(Default)]
pub struct World {
    pub index: Index,
    pub settings: Settings,
    pub knows_volumes: bool,
    /// What could not be read, and how that bears on the answer.
    pub notes: Vec<String>,
}

impl World {
    /// Only the ledgers and the nodes are indispensable.
    pub async fn read(cluster: &Cluster, with_volumes: bool) -> Result<Self> {
        let settings = Settings {
            preemption: true,
            claim_after: Some(SignedDuration::from_mins(5)),
            ..Settings::default()
        };
        let mut world = Self { settings, ..Self::default() };
        let index = &mut world.index;
        view::ledgers(cluster).await?.into_iter().for_each(|ledger| index.apply_decoded_ledger(ledger));
        each(cluster, |node: &Node| index.apply_node(node)).await?;
        let mut note = |read: Result<()>, effect: &str| {
            world.notes.extend(read.err().map(|error| format!("{effect}: {}", describe(&error))));
        };

        let pods = each(cluster, |pod: &Pod| index.apply_pod(PodFacts::of(pod))).await;
        note(pods, "other pods' CPU, ports and affinity are not counted");
        note(read_into::<Namespace>(cluster, index).await, "the namespace is taken to have opted in");
        note(read_into::<PodDisruptionBudget>(cluster, index).await, "disruption budgets are not considered");
        note(read_quotas(cluster, index).await, "quotas and LimitRanges are not considered");
        if with_volumes {
            let read = read_volumes(cluster, index).await;
            world.knows_volumes = read.is_ok();
            note(read, "volumes are not considered");
        }
        let installed = read_settings(cluster).await.map(|found| world.settings = found);
        note(installed, "the chart's default settings are assumed");
        Ok(world)
    }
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

async fn read_volumes(cluster: &Cluster, index: &mut Index) -> Result<()> {
    read_into::<PersistentVolumeClaim>(cluster, index).await?;
    read_into::<PersistentVolume>(cluster, index).await?;
    read_into::<StorageClass>(cluster, index).await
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
