//! The model's API server: versioned objects, and a log of changes for each kind.

use std::collections::BTreeMap;

use kube_core::Resource;
use vramshare_shared::cluster::version;

pub struct Store<K> {
    pub objects: BTreeMap<String, K>,
    /// Each name with its new state, or `None` where it was deleted.
    pub log: Vec<(String, Option<K>)>,
}

impl<K> Default for Store<K> {
    fn default() -> Self {
        Self { objects: BTreeMap::new(), log: Vec::new() }
    }
}

impl<K: Resource + Clone + PartialEq> Store<K> {
    pub fn put(&mut self, mut object: K) -> K {
        let name = object.meta().name.clone().unwrap();
        object.meta_mut().resource_version = Some((self.log.len() + 1).to_string());
        self.log.push((name.clone(), Some(object.clone())));
        self.objects.insert(name, object.clone());
        object
    }

    /// Changes the live object, if there is one, in one step.
    pub fn change<T>(&mut self, name: &str, change: impl FnOnce(&mut K) -> T) -> Option<T> {
        let mut object = self.objects.get(name)?.clone();
        let result = change(&mut object);
        if self.objects[name] != object {
            self.put(object);
        }
        Some(result)
    }

    pub fn version(&self, name: &str) -> Option<u64> {
        self.objects.get(name).map(|object| version(object.meta()))
    }

    pub fn delete(&mut self, name: &str) {
        if self.objects.remove(name).is_some() {
            self.log.push((name.to_owned(), None));
        }
    }
}
