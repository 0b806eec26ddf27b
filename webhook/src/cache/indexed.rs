//! How each kind of object enters the index.

use std::fmt::Debug;

use k8s_openapi::api::{
    core::v1::{
        Event, LimitRange, Namespace, Node, PersistentVolume, PersistentVolumeClaim, Pod, ResourceQuota,
    },
    policy::v1::PodDisruptionBudget,
    scheduling::v1::PriorityClass,
    storage::v1::StorageClass,
};
use kube::{Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tracing::warn;
use vramshare_shared::{
    api::{Decoded, GpuNode},
    cluster::{Cluster, Kept, PodFacts, key, version},
};

/// A kind of object that the index keeps.
pub trait Indexed:
    Resource<DynamicType = ()> + Clone + Debug + Default + DeserializeOwned + Send + 'static
{
    fn key(&self) -> String {
        key(self)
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

macro_rules! kept {
    ($($kind:ty),*) => {$(
        impl Indexed for $kind {
            fn store(read: Decoded<Self>, cluster: &mut Cluster) {
                cluster.apply(&read.object);
            }
            fn forget(cluster: &mut Cluster, key: &str) {
                Self::remove_from(cluster, key);
            }
            fn keys(cluster: &Cluster) -> Vec<String> {
                Self::keys_in(cluster)
            }
        }
    )*};
}

kept!(Namespace, PersistentVolumeClaim, PersistentVolume, StorageClass, Event);
kept!(PodDisruptionBudget, ResourceQuota, LimitRange, PriorityClass);
