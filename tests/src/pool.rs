//! Clusters that tests take turns on, one for each spec.
//!
//! A cluster is reset when the next test asks for it. If that fails, the test gets a new cluster, so no
//! test can fail another.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Result, ensure};
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment, ReplicaSet, StatefulSet};
use k8s_openapi::api::batch::v1::{CronJob, Job};
use k8s_openapi::api::core::v1::{Namespace, Node, Pod};
use kube::api::{DeleteParams, ListParams, PostParams};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::{Mutex, OwnedMutexGuard};

use crate::cluster::Running;
use crate::product::SYSTEM_NAMESPACE;
use crate::wait::until;
use crate::{Cluster, ClusterSpec};

/// Even an idle cluster costs CPU, so only the most recently used ones stay up.
const KEPT: usize = 3;

/// Past this, starting a new cluster is quicker.
const RESET_LIMIT: Duration = Duration::from_secs(30);

type Slot = Arc<Mutex<Option<Kept>>>;

/// The most recently used comes last.
static POOL: parking_lot::Mutex<Vec<(ClusterSpec, Slot)>> = parking_lot::Mutex::new(Vec::new());

/// A cluster, and how it looked when it was new.
struct Kept {
    running: Arc<Running>,
    nodes: Vec<Node>,
    ledgers: BTreeMap<String, Value>,
}

/// A test's hold on a shared cluster.
pub(crate) struct Turn(OwnedMutexGuard<Option<Kept>>);

impl Drop for Turn {
    fn drop(&mut self) {
        self.0.take_if(|kept| kept.running.spoiled.load(Ordering::SeqCst));
    }
}

impl ClusterSpec {
    /// Waits for a turn on the cluster that all tests with this spec share. The turn ends with the last clone.
    ///
    /// The cluster comes with no workloads, an empty ledger, and its nodes and cards as they started. Other
    /// cluster-wide objects stay, so a test that makes some removes them or calls [`Cluster::spoil`].
    pub async fn shared(self) -> Result<Cluster> {
        let mut slot = slot_for(&self).lock_owned().await;
        let mut reused = None;
        if let Some(kept) = slot.take() {
            let cluster = Cluster::attach(kept.running.clone()).await?;
            match until("the cluster to reset", RESET_LIMIT, async || kept.reset(&cluster).await).await {
                Ok(()) => (*slot, reused) = (Some(kept), Some(cluster)),
                Err(error) => eprintln!("Replacing the shared cluster: {error:#}"),
            }
        }
        let mut cluster = match reused {
            Some(cluster) => cluster,
            None => {
                let cluster = self.start().await?;
                let nodes = cluster.api().list(&ListParams::default()).await?.items;
                *slot =
                    Some(Kept { running: cluster.running.clone(), nodes, ledgers: ledgers(&cluster).await? });
                cluster
            }
        };
        cluster.turn = Some(Arc::new(Turn(slot)));
        Ok(cluster)
    }
}

fn slot_for(spec: &ClusterSpec) -> Slot {
    let mut pool = POOL.lock();
    let known = pool.iter().position(|(other, _)| other == spec);
    let slot = known.map(|position| pool.remove(position).1).unwrap_or_default();
    pool.push((spec.clone(), slot.clone()));
    for (_, old) in pool.iter().rev().skip(KEPT) {
        if let Ok(mut idle) = old.try_lock() {
            *idle = None;
        }
    }
    slot
}

impl Kept {
    /// Undoes what it finds, and fails until there is nothing left to undo.
    async fn reset(&self, cluster: &Cluster) -> Result<()> {
        for node in cluster.nodes() {
            node.edit_driver(|driver| driver.clone_from(&node.spec.driver))?;
        }
        self.reset_nodes(cluster).await?;
        let left = delete_all::<CronJob>(cluster).await?
            + delete_all::<Job>(cluster).await?
            + delete_all::<Deployment>(cluster).await?
            + delete_all::<ReplicaSet>(cluster).await?
            + delete_all::<StatefulSet>(cluster).await?
            + delete_all::<DaemonSet>(cluster).await?
            + delete_all::<Pod>(cluster).await?;
        ensure!(left == 0, "{left} workloads remain");
        for namespace in cluster.api::<Namespace>().list(&ListParams::default()).await? {
            if namespace.name_any().starts_with("test-") && namespace.metadata.deletion_timestamp.is_none() {
                cluster.api::<Namespace>().delete(&namespace.name_any(), &DeleteParams::default()).await?;
            }
        }
        let now = ledgers(cluster).await?;
        ensure!(now == self.ledgers, "the ledgers are {now:?}, and were {:?}", self.ledgers);
        if self.running.spec.install {
            cluster.check_placing().await?;
        }
        Ok(())
    }

    async fn reset_nodes(&self, cluster: &Cluster) -> Result<()> {
        let api = cluster.api::<Node>();
        for node in api.list(&ListParams::default()).await? {
            let Some(new) = self.nodes.iter().find(|new| new.metadata.name == node.metadata.name) else {
                api.delete(&node.name_any(), &DeleteParams::default()).await?;
                continue;
            };
            let mut restored = node.clone();
            restored.spec.clone_from(&new.spec);
            restored.metadata.labels.clone_from(&new.metadata.labels);
            restored.metadata.annotations.clone_from(&new.metadata.annotations);
            if restored != node {
                api.replace(&node.name_any(), &PostParams::default(), &restored).await?;
            }
        }
        Ok(())
    }
}

/// Deletes the tests' objects of one kind, and returns how many there were.
async fn delete_all<K>(cluster: &Cluster) -> Result<usize>
where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + Debug + DeserializeOwned,
{
    let of_tests = ListParams::default().fields(&format!("metadata.namespace!={SYSTEM_NAMESPACE}"));
    let objects = cluster.api::<K>().list_metadata(&of_tests).await?.items;
    for object in objects
        .iter()
        .filter(|object| object.metadata.deletion_grace_period_seconds.is_none_or(|grace| grace > 1))
    {
        let api = Api::<K>::namespaced(cluster.client(), &object.namespace().unwrap_or_default());
        match api.delete(&object.name_any(), &DeleteParams::background().grace_period(1)).await {
            Err(kube::Error::Api(status)) if status.code == 404 => {}
            other => drop(other?),
        }
    }
    Ok(objects.len())
}

async fn ledgers(cluster: &Cluster) -> Result<BTreeMap<String, Value>> {
    if !cluster.running.spec.install {
        return Ok(BTreeMap::new());
    }
    let ledgers = cluster.ledgers().list(&ListParams::default()).await?;
    let comparable = |mut ledger: kube::api::DynamicObject| {
        // The agent registers again whenever its cards change.
        ledger.data["spec"]["agent"]["registeredAt"].take();
        (ledger.name_any(), ledger.data["spec"].take())
    };
    Ok(ledgers.into_iter().map(comparable).collect())
}
