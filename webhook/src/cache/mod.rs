//! The index of the cluster, and the watches that feed it.

mod indexed;

use std::{
    collections::HashSet,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use jiff::Timestamp;
use k8s_openapi::api::{
    core,
    core::v1::{LimitRange, Namespace, Node, PersistentVolume, PersistentVolumeClaim, Pod, ResourceQuota},
    policy::v1::PodDisruptionBudget,
    scheduling::v1::PriorityClass,
    storage::v1::StorageClass,
};
use kube::{Api, Client, Resource, api::ListParams, runtime::watcher::Event};
use parking_lot::Mutex;
use tokio::sync::watch;
use tracing::info;
use vramshare_runtime::{Interrupted, Selector};
use vramshare_shared::{
    api::{Decoded, GpuNode},
    cluster::{Cluster, version},
    names::PLACEHOLDERS,
    steering::Outage,
};

use self::indexed::Indexed;

const KINDS: usize = 11;

#[derive(Default)]
pub struct Cache {
    cluster: Mutex<Cluster>,
    changes: watch::Sender<()>,
    kinds_synced: watch::Sender<usize>,
    outage: Mutex<Outage>,
    nodes_are_stale: AtomicBool,
}

impl Cache {
    pub fn read<T>(&self, read: impl FnOnce(&Cluster) -> T) -> T {
        read(&self.cluster.lock())
    }

    /// Changes the index and wakes those that wait for a change.
    pub fn update<T>(&self, update: impl FnOnce(&mut Cluster) -> T) -> T {
        let result = self.update_quietly(update);
        self.changes.send_replace(());
        result
    }

    pub fn update_quietly<T>(&self, update: impl FnOnce(&mut Cluster) -> T) -> T {
        update(&mut self.cluster.lock())
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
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

    pub fn outage(&self) -> Outage {
        *self.outage.lock()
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
            self.watch::<GpuNode>(Api::all(client.clone())),
            self.watch::<Node>(Api::all(client.clone())),
            self.watch::<Pod>(Api::all(client.clone())),
            self.watch::<Namespace>(Api::all(client.clone())),
            self.watch::<PersistentVolumeClaim>(Api::all(client.clone())),
            self.watch::<PersistentVolume>(Api::all(client.clone())),
            self.watch::<StorageClass>(Api::all(client.clone())),
            self.watch::<PodDisruptionBudget>(Api::all(client.clone())),
            self.watch::<ResourceQuota>(Api::all(client.clone())),
            self.watch::<LimitRange>(Api::all(client.clone())),
            self.watch::<PriorityClass>(Api::all(client.clone())),
            forget,
        );
    }

    /// Nothing waits for these to be listed, since a pool that fails to deliver is also noticed without them.
    pub async fn follow_autoscalers(self: Arc<Self>, client: Client) {
        self.watch::<core::v1::Event>(Api::namespaced(client, PLACEHOLDERS)).await;
    }

    async fn watch<K: Indexed>(&self, api: Api<Decoded<K>>) {
        let (mut listed, mut is_synced) = (HashSet::new(), K::kind(&()) == core::v1::Event::kind(&()));
        let mut receive = |event: Result<Event<Decoded<K>>, Interrupted>| match event {
            Err(Interrupted) => {}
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
        let page_size = page_size(&api).await;
        vramshare_runtime::watch(api, Selector::All, page_size, |event| {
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

/// Small pages bound the memory of a list, but each costs the API server a pass over the rest of it. So a long list gets longer pages.
async fn page_size<K: Indexed>(api: &Api<Decoded<K>>) -> u32 {
    const PAGES: i64 = 200;
    let first = api.list_metadata(&ListParams::default().limit(1)).await;
    let objects = first.ok().and_then(|list| list.metadata.remaining_item_count).unwrap_or(0);
    (objects / PAGES).clamp(50, 1000) as u32
}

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
