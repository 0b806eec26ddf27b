//! The index's pods: by UID, by reservation id, and in the order in which they are served.

use std::{
    borrow::Borrow,
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    hash::{Hash, Hasher},
    sync::Arc,
};

use super::{End, Labels, Mix, PodFacts, Presence, QueueKey, interned::Interned};
use crate::{Mib, api::Request, names::PLACEHOLDERS};

type Queue = BTreeMap<QueueKey, Arc<PodFacts>>;

/// A pod that is its own key, by UID or else by reservation id. A snapshot of a set of these copies no text.
#[derive(Clone, Debug)]
struct Keyed<const BY_UID: bool>(Arc<PodFacts>);

impl<const BY_UID: bool> Keyed<BY_UID> {
    fn key(&self) -> &str {
        if BY_UID { &self.0.uid } else { self.0.id().unwrap_or_default() }
    }
}

impl<const BY_UID: bool> Borrow<str> for Keyed<BY_UID> {
    fn borrow(&self) -> &str {
        self.key()
    }
}

impl<const BY_UID: bool> Hash for Keyed<BY_UID> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.key().hash(state);
    }
}

impl<const BY_UID: bool> PartialEq for Keyed<BY_UID> {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl<const BY_UID: bool> Eq for Keyed<BY_UID> {}

#[derive(Clone, Debug, Default)]
pub struct Pods {
    /// The unfinished pods, and the few finished ones that a group counts.
    by_uid: HashSet<Keyed<true>>,
    by_id: HashSet<Keyed<false>>,
    /// Two generations of ids whose pods are gone, with their charges. A ledger event can arrive after its pod's
    /// deletion.
    departed: [HashMap<String, Mib>; 2],
    unbound: Queue,
    /// The unbound pods that hold nothing and could, by shape.
    waiting: HashMap<u64, Queue>,
    /// By namespace and group: the members that run, or ran to success.
    groups: HashMap<(String, String), BTreeMap<String, Arc<PodFacts>>>,
    /// By namespace and group: the ids of the members that are neither finished nor terminating.
    members: HashMap<(String, String), BTreeSet<String>>,
    /// By namespace and PodGroup: the UIDs of its pods that have no share, and have not failed.
    without_share: HashMap<(String, String), BTreeSet<String>>,
    /// By owner: the ids of the replicas and ranks that are not terminating.
    replicas: HashMap<String, BTreeSet<String>>,
    /// By name.
    placeholders: BTreeMap<String, Arc<PodFacts>>,
    mix: Mix,
    /// How many unfinished sharing pods there are of each priority.
    priorities: BTreeMap<i32, u32>,
    labels: Interned<Labels>,
    requests: Interned<Request>,
}

impl Pods {
    pub fn get(&self, uid: &str) -> Option<&Arc<PodFacts>> {
        self.by_uid.get(uid).map(|pod| &pod.0)
    }

    fn with_id(&self, id: &str) -> Option<&Arc<PodFacts>> {
        self.by_id.get(id).map(|pod| &pod.0)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<PodFacts>> {
        self.by_uid.iter().map(|pod| &pod.0)
    }

    pub fn presence(&self, id: &str) -> Presence<'_> {
        match self.with_id(id) {
            Some(pod) => Presence::Present(pod),
            None if self.departed.iter().any(|ids| ids.contains_key(id)) => Presence::Departed,
            None => Presence::Unseen,
        }
    }

    pub fn is_unbound(&self, id: &str) -> bool {
        self.with_id(id).is_some_and(|pod| pod.node.is_none())
    }

    /// The `vramshare.io/gpu-mem` of a pod that is there, or lately was.
    pub fn charge(&self, id: &str) -> Option<Mib> {
        let present = self.with_id(id).and_then(|pod| pod.sharing.as_ref()).map(|sharing| sharing.charged);
        present.or_else(|| self.departed.iter().find_map(|ids| ids.get(id).copied()))
    }

    /// The sharing pods that have no node yet, by priority and then age.
    pub fn unbound(&self) -> impl ExactSizeIterator<Item = &Arc<PodFacts>> {
        self.unbound.values()
    }

    /// One waiting pod of each shape, and how many there are like it.
    pub fn waiting(&self) -> impl Iterator<Item = (&PodFacts, usize)> + Clone {
        self.waiting.values().filter_map(|queue| Some((queue.values().next()?.as_ref(), queue.len())))
    }

    /// The ids of the pod's fellow replicas, the oldest first.
    pub fn siblings<'a>(&'a self, pod: &'a PodFacts) -> impl Iterator<Item = &'a String> {
        self.replicas.get(&pod.owner).into_iter().flatten().filter(|id| Some(id.as_str()) != pod.id())
    }

    /// How many members of the pod's group must have room before any starts.
    pub fn group_size(&self, pod: &PodFacts) -> usize {
        let Some(group) = pod.sharing.as_ref().and_then(|sharing| sharing.request.group.as_ref()) else {
            return 1;
        };
        let others =
            group_of(pod).filter(|_| group.counts_all_pods).and_then(|key| self.without_share.get(&key));
        (group.size as usize).saturating_sub(others.map_or(0, BTreeSet::len)).max(1)
    }

    /// The ids of the other members of the pod's group, placed or not.
    pub fn other_members<'a>(&'a self, pod: &'a PodFacts) -> impl Iterator<Item = &'a String> {
        let members = group_of(pod).and_then(|key| self.members.get(&key)).into_iter().flatten();
        members.filter(|id| Some(id.as_str()) != pod.id())
    }

    pub fn placeholders(&self) -> &BTreeMap<String, Arc<PodFacts>> {
        &self.placeholders
    }

    pub fn mix(&self) -> &Mix {
        &self.mix
    }

    /// Among the unfinished sharing pods.
    pub fn lowest_priority(&self) -> Option<i32> {
        self.priorities.keys().next().copied()
    }

    /// Whether a member's group is already under way, so that it need not wait for the others. Members left over
    /// from an earlier run under the same name do not count.
    pub fn group_has_started(&self, pod: &PodFacts) -> bool {
        let mut members =
            group_of(pod).and_then(|key| self.groups.get(&key)).into_iter().flat_map(BTreeMap::values);
        members.any(|member| match member.end {
            Some(End::Succeeded(at)) => at > pod.created || (pod.has_controller && member.owner == pod.owner),
            _ => true,
        })
    }

    /// The members of the pod's group that are bound, and neither terminating nor finished.
    pub fn running_members(&self, pod: &PodFacts) -> impl Iterator<Item = &Arc<PodFacts>> + use<'_> {
        let members =
            group_of(pod).and_then(|key| self.groups.get(&key)).into_iter().flat_map(BTreeMap::values);
        members.filter(|member| member.end.is_none())
    }

    pub(super) fn forget_departed(&mut self) {
        self.departed = [HashMap::new(), std::mem::take(&mut self.departed[0])];
        self.labels.forget_unused();
        self.requests.forget_unused();
    }

    /// Returns what was known of the pod before, and what is now.
    pub(super) fn replace(
        &mut self,
        uid: &str,
        pod: Option<PodFacts>,
    ) -> (Option<Arc<PodFacts>>, Option<Arc<PodFacts>>) {
        let old = self.by_uid.take(uid).map(|old| old.0).inspect(|old| self.unlink(old));
        let new = pod.map(|mut pod| {
            // A ticket copied past the webhook must not take over the first pod's reservation.
            pod.sharing.take_if(|sharing| self.by_id.contains(sharing.id.as_str()));
            let sibling =
                self.siblings(&pod).next().and_then(|id| self.with_id(id)?.sharing.as_ref()?.movable.clone());
            // Replicas mostly have the same constraints, and then keep one copy.
            if let Some(sharing) = pod.sharing.as_mut().filter(|sharing| sharing.movable == sibling) {
                sharing.movable = sibling;
            }
            self.labels.share(&mut pod.labels);
            pod.sharing.iter_mut().for_each(|sharing| self.requests.share(&mut sharing.request));
            Arc::new(pod)
        });
        if let Some(pod) = &new {
            self.link(pod);
        }
        if let Some(sharing) = new.as_ref().or(old.as_ref()).and_then(|pod| pod.sharing.as_ref())
            && !self.by_id.contains(sharing.id.as_str())
        {
            self.departed[0].insert(sharing.id.clone(), sharing.charged);
        }
        (old, new)
    }

    fn link(&mut self, pod: &Arc<PodFacts>) {
        let will_never_run = pod.terminating && pod.node.is_none();
        let mut keep = pod.end.is_none() && !will_never_run;
        if let Some(sharing) = &pod.sharing {
            if keep {
                self.by_id.insert(Keyed(pod.clone()));
                self.mix.add(pod);
                *self.priorities.entry(pod.priority).or_default() += 1;
                if (pod.is_replica || pod.is_rank) && !pod.terminating {
                    self.replicas.entry(pod.owner.clone()).or_default().insert(sharing.id.clone());
                }
                if let Some(key) = group_of(pod).filter(|_| !pod.terminating) {
                    self.members.entry(key).or_default().insert(sharing.id.clone());
                }
                if pod.node.is_none() {
                    self.unbound.insert(pod.queue_key(), pod.clone());
                }
            }
            let counts =
                pod.node.is_some() && !pod.terminating && matches!(pod.end, None | Some(End::Succeeded(_)));
            if let Some(key) = group_of(pod).filter(|_| counts) {
                self.groups.entry(key).or_default().insert(pod.uid.clone(), pod.clone());
                keep = true;
            }
        }
        if let Some(name) = &pod.pod_group
            && !pod.terminating
            && matches!(pod.end, None | Some(End::Succeeded(_)))
        {
            self.without_share
                .entry((pod.namespace.clone(), name.to_string()))
                .or_default()
                .insert(pod.uid.clone());
            keep = true;
        }
        if keep && pod.namespace == PLACEHOLDERS {
            self.placeholders.insert(pod.name.clone(), pod.clone());
        }
        if keep {
            self.by_uid.insert(Keyed(pod.clone()));
        }
    }

    fn unlink(&mut self, pod: &PodFacts) {
        if self.placeholders.get(&pod.name).is_some_and(|known| known.uid == pod.uid) {
            self.placeholders.remove(&pod.name);
        }
        if let Some(name) = &pod.pod_group {
            take_out(&mut self.without_share, &(pod.namespace.clone(), name.to_string()), &pod.uid);
        }
        let Some(id) = pod.id() else { return };
        if self.with_id(id).is_some_and(|known| known.uid == pod.uid) {
            self.set_held(id, true);
            self.by_id.remove(id);
            self.mix.remove(pod);
            match self.priorities.get_mut(&pod.priority) {
                Some(count) if *count > 1 => *count -= 1,
                _ => _ = self.priorities.remove(&pod.priority),
            }
            take_out(&mut self.replicas, &pod.owner, id);
            group_of(pod).inspect(|key| take_out(&mut self.members, key, id));
            self.unbound.remove(&pod.queue_key());
        }
        if let Some(key) = group_of(pod)
            && let Some(members) = self.groups.get_mut(&key)
        {
            members.remove(&pod.uid);
            if members.is_empty() {
                self.groups.remove(&key);
            }
        }
    }

    /// Keeps who waits apart from who holds.
    pub(super) fn set_held(&mut self, id: &str, is_held: bool) {
        let Some(Keyed(pod)) = self.by_id.get(id) else { return };
        let Some(unbound) = pod.unbound().filter(|unbound| !unbound.gated) else { return };
        let queue = self.waiting.entry(unbound.shape).or_default();
        if is_held {
            queue.remove(&pod.queue_key());
        } else {
            queue.insert(pod.queue_key(), pod.clone());
        }
        if queue.is_empty() {
            self.waiting.remove(&unbound.shape);
        }
    }
}

fn take_out<K: Hash + Eq>(sets: &mut HashMap<K, BTreeSet<String>>, key: &K, item: &str) {
    if sets.get_mut(key).is_some_and(|set| set.remove(item) && set.is_empty()) {
        sets.remove(key);
    }
}

fn group_of(pod: &PodFacts) -> Option<(String, String)> {
    Some((pod.namespace.clone(), pod.sharing.as_ref()?.request.group.as_ref()?.name.clone()))
}
