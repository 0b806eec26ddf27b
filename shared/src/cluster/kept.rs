//! The kinds of object of which the index simply keeps a digest, by name.

use k8s_openapi::api::{
    core::v1::{LimitRange, Namespace, PersistentVolume, PersistentVolumeClaim, ResourceQuota},
    policy::v1::PodDisruptionBudget,
    scheduling::v1::PriorityClass,
    storage::v1::StorageClass,
};
use kube_core::ResourceExt;

use super::Cluster;
use crate::names::annotation;

/// `namespace/name`, or the name alone.
pub fn key(object: &impl ResourceExt) -> String {
    let name = object.name_any();
    object.namespace().map(|namespace| format!("{namespace}/{name}")).unwrap_or(name)
}

pub trait Kept {
    fn add_to(&self, cluster: &mut Cluster);
    fn remove_from(cluster: &mut Cluster, key: &str);
    fn keys_in(cluster: &Cluster) -> Vec<String>;
}

macro_rules! kept_in {
    ($kind:ty, $($map:ident).+, $digest:expr) => {
        impl Kept for $kind {
            fn add_to(&self, cluster: &mut Cluster) {
                cluster.$($map).+.insert(key(self), $digest(self));
            }
            fn remove_from(cluster: &mut Cluster, key: &str) {
                cluster.$($map).+.remove(key);
            }
            fn keys_in(cluster: &Cluster) -> Vec<String> {
                cluster.$($map).+.keys().cloned().collect()
            }
        }
    };
}

kept_in!(Namespace, namespaces, |namespace: &Namespace| {
    // A label cannot hold a list of models. Isolation is an annotation on a pod, and must not fail silently as one here.
    let annotated =
        [annotation::MODELS, annotation::ISOLATED].map(|key| namespace.annotations().get_key_value(key));
    annotated
        .into_iter()
        .flatten()
        .chain(namespace.labels())
        .map(|(key, value)| (key.clone(), value.clone()))
        .collect()
});
kept_in!(PersistentVolumeClaim, volumes.claims, From::from);
kept_in!(PersistentVolume, volumes.volumes, From::from);
kept_in!(StorageClass, volumes.classes, From::from);
kept_in!(PodDisruptionBudget, budgets.by_name, From::from);
kept_in!(ResourceQuota, quotas.by_name, From::from);
kept_in!(LimitRange, quotas.limit_ranges, From::from);
kept_in!(PriorityClass, priority_classes, From::from);

impl Cluster {
    pub fn apply(&mut self, object: &impl Kept) {
        object.add_to(self);
    }
}
