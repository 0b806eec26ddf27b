//! The index of the cluster, and the watches that feed it.

use std::{collections::HashSet, fmt::Debug, pin::pin, sync::Arc, time::Duration};

use futures::StreamExt;
use k8s_openapi::api::{
    core::v1::{Namespace, Node, PersistentVolume, PersistentVolumeClaim, Pod},
    storage::v1::StorageClass,
};
use kube::{
    Api, Client, Resource, ResourceExt,
    runtime::watcher::{self, Event},
};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::sync::{Notify, watch};
use tracing::{info, warn};
use vramshare_shared::{
    cluster::{Cluster, PodFacts, version},
    ledger::GpuNode,
};

const KINDS: usize = 7;

#[derive(Default)]
pub struct Cache {
    cluster: Mutex<Cluster>,
    changed: Notify,
    kinds_synced: watch::Sender<usize>,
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
    pub fn remember<K: Indexed>(&self, object: K) {
        self.update(|cluster| {
            if K::cached_version(cluster, &object.key()).is_some() {
                object.store(cluster);
            }
        });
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
            forget,
        );
    }

    async fn watch<K: Indexed>(&self, client: &Client) {
        // Small pages bound the memory of a list. A short timeout bounds how long a dead connection goes unnoticed.
        let config = watcher::Config::default().page_size(50).timeout(60);
        let mut events = pin!(watcher::watcher(Api::<K>::all(client.clone()), config));
        let (mut listed, mut is_synced, mut failures) = (HashSet::new(), false, 0u32);
        while let Some(event) = events.next().await {
            let event = match event {
                Ok(event) => event,
                Err(error) => {
                    if failures.is_multiple_of(30) {
                        warn!(kind = %K::kind(&()), %error, "cannot watch; retrying");
                    }
                    failures += 1;
                    tokio::time::sleep(Duration::from_millis(rand::random_range(500..1500))).await;
                    continue;
                }
            };
            if !matches!(event, Event::Init) {
                failures = 0;
            }
            match event {
                Event::Apply(object) => self.update(|cluster| object.store(cluster)),
                Event::Delete(object) => self.update(|cluster| K::forget(cluster, &object.key())),
                Event::Init => listed.clear(),
                Event::InitApply(object) => self.update_quietly(|cluster| {
                    let key = object.key();
                    // A list is believed even where it goes back in time, as after etcd is restored.
                    if K::cached_version(cluster, &key) > Some(version(object.meta())) {
                        K::forget(cluster, &key);
                    }
                    object.store(cluster);
                    listed.insert(key);
                }),
                Event::InitDone => {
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
            }
        }
    }
}

/// A kind of object that the index keeps.
pub trait Indexed: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static {
    fn key(&self) -> String {
        self.namespace()
            .map_or_else(|| self.name_any(), |namespace| format!("{namespace}/{}", self.name_any()))
    }
    fn store(self, cluster: &mut Cluster);
    fn forget(cluster: &mut Cluster, key: &str);
    fn keys(cluster: &Cluster) -> Vec<String>;
    /// Kept only for the kinds that we write.
    fn cached_version(_: &Cluster, _key: &str) -> Option<u64> {
        None
    }
}

impl Indexed for GpuNode {
    fn store(self, cluster: &mut Cluster) {
        cluster.apply_ledger(self);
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
    fn store(self, cluster: &mut Cluster) {
        cluster.apply_node(&self);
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
    fn store(self, cluster: &mut Cluster) {
        cluster.apply_pod(PodFacts::of(&self));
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
            fn store(self, cluster: &mut Cluster) {
                cluster.$($map).+.insert(self.key(), $digest(&self));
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
