//! The index of the cluster, and the watches that feed it.

use std::{
    collections::HashSet,
    fmt::Debug,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use jiff::Timestamp;
use k8s_openapi::api::{
    core::v1::{LimitRange, Namespace, Node, PersistentVolume, PersistentVolumeClaim, Pod, ResourceQuota},
    policy::v1::PodDisruptionBudget,
    storage::v1::StorageClass,
};
use kube::{Api, Client, Resource, ResourceExt, runtime::watcher::Event};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::sync::{Notify, watch};
use tracing::{info, warn};
use vramshare_runtime::{Interrupted, Selector};
use vramshare_shared::{
    api::{Decoded, GpuNode},
    cluster::{Cluster, PodFacts, version},
    outage::Outage,
};

const KINDS: usize = 10;

#[derive(Default)]
pub struct Cache {
    cluster: Mutex<Cluster>,
    changed: Notify,
    kinds_synced: watch::Sender<usize>,
    was_interrupted: AtomicBool,
    outage: Mutex<Outage>,
    nodes_are_stale: AtomicBool,
}

impl Cache {
    pub fn read<T>(&self, read: impl FnOnce(&Cluster) -> T) -> T {
        read(&self.cluster.lock())
    }

    /// Changes the index and wakes the reconciler.
    pub fn update<T>(&self, update: impl FnOnce(&mut Cluster) -> T) -> T {
        let result = self.update_quietly(update);
        self.changed.notify_one();
        result
    }

    pub fn update_quietly<T>(&self, update: impl FnOnce(&mut Cluster) -> T) -> T {
        update(&mut self.cluster.lock())
    }

    pub async fn changed(&self) {
        self.changed.notified().await;
    }

    /// Returns once every kind has been listed.
    pub async fn synced(&self) {
        self.kinds_synced.subscribe().wait_for(|kinds| *kinds == KINDS).await.ok();
    }

    /// Takes in the answer to a write, so that the next decision need not wait for the watch. An object that the
    /// watch has deleted meanwhile stays deleted.
    pub fn remember<K: Indexed>(&self, object: Decoded<K>) {
        self.update(|cluster| {
            if K::cached_version(cluster, &object.object.key()).is_some() {
                K::store(object, cluster);
            }
        });
    }

    /// Reads a node or a ledger live, into the index.
    pub async fn refresh<K: Indexed>(&self, client: &Client, name: &str) -> kube::Result<()> {
        let before = self.read(|cluster| K::cached_version(cluster, name));
        let live = Api::<Decoded<K>>::all(client.clone()).get_opt(name).await?;
        self.update(|cluster| match live {
            // The watch has deleted it since the read.
            Some(_) if before.is_some() && K::cached_version(cluster, name).is_none() => {}
            Some(object) => K::store(object, cluster),
            // Another version is an object that was created after the read, and that the watch has brought.
            None if K::cached_version(cluster, name) == before => K::forget(cluster, name),
            None => {}
        });
        Ok(())
    }

    /// Whether a watch has failed since this was last asked.
    pub fn take_interruption(&self) -> bool {
        self.was_interrupted.swap(false, Ordering::Relaxed)
    }

    pub fn outage(&self) -> Outage {
        *self.outage.lock()
    }

    /// See [`Outage::inherit`].
    pub fn inherit_outage(&self, kubelets_back: Timestamp) {
        self.outage.lock().inherit(kubelets_back, Timestamp::now());
    }

    /// Whether the watch of Nodes has failed, and has brought nothing since.
    pub fn nodes_are_stale(&self) -> bool {
        self.nodes_are_stale.load(Ordering::Relaxed)
    }

    pub async fn follow(self: Arc<Self>, client: Client) {
        let forget = async {
            loop {
                tokio::time::sleep(Duration::from_secs(60)).await;
                self.update_quietly(Cluster::forget_departed);
            }
        };
        tokio::join!(
            self.watch::<GpuNode>(&client),
            self.watch::<Node>(&client),
            self.watch::<Pod>(&client),
            self.watch::<Namespace>(&client),
            self.watch::<PersistentVolumeClaim>(&client),
            self.watch::<PersistentVolume>(&client),
            self.watch::<StorageClass>(&client),
            self.watch::<PodDisruptionBudget>(&client),
            self.watch::<ResourceQuota>(&client),
            self.watch::<LimitRange>(&client),
            forget,
        );
    }

    async fn watch<K: Indexed>(&self, client: &Client) {
        let (mut listed, mut is_synced) = (HashSet::new(), false);
        let mut receive = |event: Result<Event<Decoded<K>>, Interrupted>| match event {
            Err(Interrupted) => self.was_interrupted.store(true, Ordering::Relaxed),
            Ok(Event::Apply(object)) => self.update(|cluster| K::store(object, cluster)),
            Ok(Event::Delete(gone)) => self.update(|cluster| K::forget(cluster, &gone.object.key())),
            Ok(Event::Init) => listed.clear(),
            Ok(Event::InitApply(object)) => self.update_quietly(|cluster| {
                let key = object.object.key();
                // A list is believed even where it goes back in time, as after etcd is restored.
                if K::cached_version(cluster, &key) > Some(version(object.meta())) {
                    K::forget(cluster, &key);
                }
                K::store(object, cluster);
                listed.insert(key);
            }),
            Ok(Event::InitDone) => {
                let listed = std::mem::take(&mut listed);
                self.update(|cluster| {
                    let gone = K::keys(cluster).into_iter().filter(|key| !listed.contains(key));
                    gone.for_each(|key| K::forget(cluster, &key));
                });
                info!(kind = %K::kind(&()), objects = listed.len(), "listed");
                if !std::mem::replace(&mut is_synced, true) {
                    self.kinds_synced.send_modify(|kinds| *kinds += 1);
                }
            }
        };
        // Another kind can fail by itself, which says nothing of the kubelets' watches.
        let is_node = K::kind(&()) == Node::kind(&());
        vramshare_runtime::watch(client, Selector::All, 50, |event| {
            let is_current = matches!(event, Ok(Event::Apply(_) | Event::Delete(_) | Event::InitDone));
            if is_node && event.is_err() {
                self.note_failure_of_nodes();
            }
            receive(event);
            if is_node && is_current {
                self.nodes_are_stale.store(false, Ordering::Relaxed);
            }
        })
        .await;
    }

    pub fn note_failure_of_nodes(&self) {
        self.outage.lock().note_failure(Timestamp::now());
        self.nodes_are_stale.store(true, Ordering::Relaxed);
    }
}

/// A kind of object that the index keeps.
pub trait Indexed:
    Resource<DynamicType = ()> + Clone + Debug + Default + DeserializeOwned + Send + 'static
{
    fn key(&self) -> String {
        self.namespace()
            .map_or_else(|| self.name_any(), |namespace| format!("{namespace}/{}", self.name_any()))
    }
    fn store(read: Decoded<Self>, cluster: &mut Cluster);
    fn forget(cluster: &mut Cluster, key: &str);
    fn keys(cluster: &Cluster) -> Vec<String>;
    /// Kept only for the kinds that we write.
    fn cached_version(_: &Cluster, _key: &str) -> Option<u64> {
        None
    }
}

impl Indexed for GpuNode {
    fn store(read: Decoded<Self>, cluster: &mut Cluster) {
        cluster.apply_decoded_ledger(read);
    }
    fn forget(cluster: &mut Cluster, key: &str) {
        cluster.remove_ledger(key);
    }
    fn keys(cluster: &Cluster) -> Vec<String> {
        cluster.nodes().filter(|node| node.ledger.is_some()).map(|node| node.name.clone()).collect()
    }
    fn cached_version(cluster: &Cluster, key: &str) -> Option<u64> {
        Some(version(&cluster.node(key)?.ledger.as_ref()?.metadata))
    }
}

impl Indexed for Node {
    fn store(read: Decoded<Self>, cluster: &mut Cluster) {
        cluster.apply_node(&read.object);
    }
    fn forget(cluster: &mut Cluster, key: &str) {
        cluster.remove_node(key);
    }
    fn keys(cluster: &Cluster) -> Vec<String> {
        cluster.nodes().filter(|node| node.facts.is_some()).map(|node| node.name.clone()).collect()
    }
    fn cached_version(cluster: &Cluster, key: &str) -> Option<u64> {
        Some(cluster.node(key)?.facts.as_ref()?.version)
    }
}

impl Indexed for Pod {
    /// Names are reused; UIDs are not.
    fn key(&self) -> String {
        self.uid().unwrap_or_default()
    }
    fn store(read: Decoded<Self>, cluster: &mut Cluster) {
        let pod = PodFacts::of(&read.object);
        if pod.has_unreadable_ticket && pod.end.is_none() && cluster.pods().get(&pod.uid).is_none() {
            let (reservation, namespace) = (pod.id(), &pod.namespace);
            warn!(
                reservation,
                namespace,
                pod = pod.name,
                "cannot read a pod's ticket; if it runs, it keeps its share"
            );
        }
        cluster.apply_pod(pod);
    }
    fn forget(cluster: &mut Cluster, key: &str) {
        cluster.remove_pod(key);
    }
    fn keys(cluster: &Cluster) -> Vec<String> {
        cluster.pods().iter().map(|pod| pod.uid.clone()).collect()
    }
    fn cached_version(cluster: &Cluster, key: &str) -> Option<u64> {
        Some(cluster.pods().get(key)?.version)
    }
}

/// A kind that is kept in a plain map of the index.
macro_rules! kept_in_map {
    ($kind:ty, $($map:ident).+, $digest:expr) => {
        impl Indexed for $kind {
            fn store(read: Decoded<Self>, cluster: &mut Cluster) {
                cluster.$($map).+.insert(read.object.key(), $digest(&read.object));
            }
            fn forget(cluster: &mut Cluster, key: &str) {
                cluster.$($map).+.remove(key);
            }
            fn keys(cluster: &Cluster) -> Vec<String> {
                cluster.$($map).+.keys().cloned().collect()
            }
        }
    };
}

kept_in_map!(Namespace, namespaces, |namespace: &Namespace| namespace.labels().clone());
kept_in_map!(PersistentVolumeClaim, volumes.claims, From::from);
kept_in_map!(PersistentVolume, volumes.volumes, From::from);
kept_in_map!(StorageClass, volumes.classes, From::from);
kept_in_map!(PodDisruptionBudget, budgets.by_name, From::from);
kept_in_map!(ResourceQuota, quotas.by_name, From::from);
kept_in_map!(LimitRange, quotas.limit_ranges, From::from);

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{client, reply};

    fn ledger(version: &str) -> GpuNode {
        let mut ledger = GpuNode::new("a", Default::default());
        ledger.metadata.resource_version = Some(version.into());
        ledger
    }

    #[tokio::test]
    async fn a_read_does_not_bring_back_what_the_watch_has_deleted_meanwhile() {
        let cache = Arc::new(Cache::default());
        cache.update(|cluster| cluster.apply_ledger(ledger("5")));
        let watched = cache.clone();
        let client = client(move |_, _| {
            watched.update(|cluster| cluster.remove_ledger("a"));
            std::future::ready((200, serde_json::json!(ledger("6"))))
        });
        cache.refresh::<GpuNode>(&client, "a").await.unwrap();
        assert!(cache.read(|cluster| cluster.node("a").is_none()));
    }

    #[tokio::test]
    async fn a_not_found_removes_only_the_ledger_that_was_cached_before_the_read() {
        for (arrives_meanwhile, is_kept) in [(None, false), (Some("9"), true)] {
            let cache = Arc::new(Cache::default());
            cache.update(|cluster| cluster.apply_ledger(ledger("5")));
            let watched = cache.clone();
            let client = client(move |_, _| {
                arrives_meanwhile
                    .inspect(|version| watched.update(|cluster| cluster.apply_ledger(ledger(version))));
                std::future::ready(reply(404, "NotFound"))
            });
            cache.refresh::<GpuNode>(&client, "a").await.unwrap();
            assert_eq!(cache.read(|cluster| cluster.node("a").is_some()), is_kept);
        }
    }
}
