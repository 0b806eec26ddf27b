//! What a Node should show: the labels that steer pods to it or away, and its capacity.
//!
//! A restarting kubelet checks its pods' affinity and resources again, and kills those that fail. So a bound pod
//! always keeps a term that matches, and capacity never drops below what is bound.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};

use super::{Action, Pass, action::label_changes, repair_ledger::EXPIRY};
use crate::{
    Mib, Settings,
    cluster::{Cluster, Labels, NodeFacts, NodeState, PUBLISHED, Presence, Sharing},
    ledger::{AgentState, GpuNodeSpec, Reservation},
    names::{label, node_label_value, resource},
};

/// Pods that were created between an uninstall and this install would run with no card. Only the check of their binds
/// stops them, and the API server needs a moment to reach a new webhook.
pub(super) fn first_publication(cluster: &Cluster, now: Timestamp) -> Timestamp {
    let has_strays = cluster.pods().iter().any(|pod| pod.lacks_ticket && pod.node.is_none());
    now + SignedDuration::from_secs(if has_strays { 15 } else { 0 })
}

fn residents(node: &NodeState) -> impl Iterator<Item = &Sharing> {
    node.bound.values().filter_map(|pod| pod.sharing.as_deref())
}

/// The kubelet checks its pods against the capacity whenever it restarts, so the capacity does not fall below their
/// charges. Nor does it rise for them: the cache can hear of a bind before the end of the pod that made room for it.
fn least_capacity(node: &NodeState) -> Mib {
    let charged: Mib = residents(node).map(|pod| pod.charged).sum();
    charged.min(node.facts.as_ref().map_or(Mib::ZERO, NodeFacts::gpu_mem))
}

/// The `nvidia.com/gpu` of a pool's node. Autoscalers take a GPU node without it for one that is still starting, so it
/// stays while the agent is down. The taint keeps away the pods that would take it for a plugin's.
///
/// Where a pool grows, cards that are out of service do not count, or an autoscaler would wait for them to be used.
fn shown_cards(node: &NodeState, facts: &NodeFacts, settings: &Settings) -> Option<u64> {
    let (spec, may_grow) = (node.spec(), settings.growing_pools().any(|pool| pool.has(node)));
    let shown =
        facts.labels.contains_key(label::SHOWS_CARDS).then(|| facts.allocatable.get(resource::NVIDIA_GPU));
    let cards = spec
        .filter(|spec| spec.agent.state == AgentState::Serving)
        .map(|spec| spec.cards.iter().filter(|card| !may_grow || spec.in_service(card)).count() as u64)
        .or(shown);
    cards.filter(|cards| {
        *cards > 0 && facts.has_pool_taint() && spec.is_none_or(|spec| !spec.agent.nvidia_plugin)
    })
}

/// Whether it is for a running pod that the webhook never saw, and so never charged.
fn is_adopted(node: &NodeState, held: &Reservation) -> bool {
    held.uid().and_then(|uid| node.bound.get(uid)).is_some_and(|pod| pod.sharing.is_none())
}

impl Pass<'_> {
    /// Returns whether the passing of time alone may call for more.
    pub(super) fn repair_node(&mut self, name: &str) -> bool {
        let Some(node) = self.cluster.node(name) else { return false };
        let Some(facts) = &node.facts else { return false };
        let is_ours = node.ledger.is_some()
            || (facts.labels.contains_key(label::NODE)
                && (facts.has_plugin || residents(node).next().is_some()));

        if !facts.is_published && Some(self.now) < self.planner.publishes_at {
            return true;
        }

        let mut desired = if is_ours { self.labels(node, facts) } else { Labels::new() };
        let cards = shown_cards(node, facts, self.settings).filter(|_| is_ours);
        desired.extend(cards.map(|_| (label::SHOWS_CARDS.to_owned(), "true".to_owned())));
        let labels = label_changes(&facts.labels, &desired, label::is_steering);
        let amounts = match node.spec() {
            Some(_) if node.ledger_problem.is_some() => Vec::new(),
            Some(spec) => self.capacity(node, spec),
            // A lost ledger is the agent's to restore; a node that the agent has left is wiped.
            None if is_ours => Vec::new(),
            None => vec![(resource::GPU_MEM, None)],
        };
        let mut resources = BTreeMap::new();
        for (resource, amount) in amounts {
            if PUBLISHED
                .iter()
                .zip(facts.published)
                .any(|(name, now)| *name == resource && now != [amount; 2])
            {
                let text = |n| {
                    if resource == resource::GPU_MEM {
                        Mib::from_bytes_up(n).quantity()
                    } else {
                        n.to_string()
                    }
                };
                resources.insert(resource, amount.map(text));
            }
        }
        // Once a plugin serves the resource, the kubelet writes it.
        let has_plugin = node.spec().is_some_and(|spec| spec.agent.nvidia_plugin);
        let may_write = !has_plugin && (cards.is_some() || facts.labels.contains_key(label::SHOWS_CARDS));
        if may_write && facts.allocatable.get(resource::NVIDIA_GPU) != cards.unwrap_or(0) {
            resources.insert(resource::NVIDIA_GPU, cards.map(|cards| cards.to_string()));
        }
        if !labels.is_empty() || !resources.is_empty() {
            self.actions.push(Action::PatchNode {
                node: name.to_owned(),
                version: facts.version,
                labels,
                resources,
            });
        }
        node.is_cooling(self.now)
            || node.unanswered_since.is_some()
            || self.kept_closed.contains(name)
            || (!node.expected.is_empty() && self.planner.outage.holds_invitations(self.now))
            || desired.keys().any(|key| key.starts_with(label::REVOKED_PREFIX))
    }

    fn labels(&self, node: &NodeState, facts: &NodeFacts) -> Labels {
        // Only on a sound one-card node is the scheduler's own sum of GPU memory the whole truth, and only while
        // each pod is charged what it holds, and no force-deleted one lingers: either makes more seem free than is.
        // So does a capacity that is kept up for the bound pods. Nor may an open pod take the place of one that is
        // invited and cannot go elsewhere by itself, or of one that has claimed it.
        let mut expected = node.expected.iter().filter_map(|pod| pod.sharing.as_deref());
        let is_open = !self.settings.strict
            && !self.kept_closed.contains(&node.name)
            && node.claims().is_empty()
            && expected.all(|pod| pod.steering.open || pod.steering.pin.as_ref() == Some(&node.name))
            && !node.is_cooling(self.now)
            && !node.is_stalled(self.now)
            && node.ledger_problem.is_none()
            && node.spec().is_some_and(|spec| {
                spec.agent.state == AgentState::Serving
                    && matches!(&spec.cards[..], [card] if spec.in_service(card))
                    && least_capacity(node) <= self.true_capacity(node, spec)
                    && spec.reservations.iter().all(|held| {
                        is_adopted(node, held)
                            || (!held.uncounted
                                && (!held.claimed || held.is_started())
                                && self.charge_of(held) == held.total())
                    })
            });
        let mut labels = Labels::from([(label::NODE.to_owned(), node_label_value(&node.name))]);
        let mut set = |key: String| labels.insert(key, "true".into());
        if !is_open {
            set(label::INVITE_ONLY.into());
        }

        let needs_invitation =
            |pod: &Sharing| pod.steering.invited && pod.steering.pin.as_ref() != Some(&node.name);
        // Even on an open node: it may close just as the kubelet checks the pod.
        for pod in residents(node).filter(|pod| needs_invitation(pod)) {
            set(label::invited(&pod.id));
        }
        for id in self.revoked.get(&node.name).into_iter().flatten() {
            set(label::revoked(id));
        }
        let is_hidden = self.planner.outage.holds_invitations(self.now);
        for held in node.written().iter().filter(|held| !held.is_withdrawn()) {
            let invitation = label::invited(&held.id);
            // The pod may have followed it already. Only a withdrawal makes the agent wait for the label's return.
            if (is_hidden || self.held_back.contains(&held.id)) && !facts.labels.contains_key(&invitation) {
                continue;
            }
            let is_invited = match self.cluster.pods().presence(&held.id) {
                Presence::Present(pod) => {
                    pod.node.is_none() && pod.sharing.as_deref().is_some_and(needs_invitation)
                }
                // Another leader has seen a pod that this one has not.
                Presence::Unseen => facts.labels.contains_key(&invitation),
                Presence::Departed => false,
            };
            if is_invited {
                set(invitation);
            }
        }

        // Node writes are ordered by their version, so once the agent sees this, no older write can shut the pod out.
        for held in node.written().iter().filter(|held| held.unplanned) {
            let pod = held.uid().and_then(|uid| node.bound.get(uid)?.sharing.as_ref());
            if let Some(pod) = pod.filter(|pod| pod.steering.invited) {
                labels.insert(label::invited(&pod.id), label::CONFIRMED.into());
            }
        }

        // A pod that lost its place before it appeared stays revoked for as long as it could still appear. The
        // label's value is the time of its admission.
        let is_unseen = |id: &str| matches!(self.cluster.pods().presence(id), Presence::Unseen);
        let withdrawn =
            node.written().iter().filter(|held| held.is_withdrawn()).map(|held| (&*held.id, held.at.0));
        let earlier = facts.labels.iter().filter_map(|(key, value)| {
            Some((
                key.strip_prefix(label::REVOKED_PREFIX)?,
                Timestamp::from_second(value.parse().ok()?).ok()?,
            ))
        });
        for (id, admitted) in withdrawn.chain(earlier) {
            if is_unseen(id) && self.now.duration_since(admitted).abs() < EXPIRY {
                labels.insert(label::revoked(id), admitted.as_second().to_string());
            }
        }
        labels
    }

    /// A pod counts for as long as its reservation does, since the kubelet counts it until it has stopped it.
    fn charge_of(&self, held: &Reservation) -> Mib {
        self.cluster.pods().charge(&held.id).unwrap_or(held.total())
    }

    /// The scheduler subtracts what pods are charged, which is not always what they hold: a fraction may be on
    /// a smaller card than it was charged for, and an adopted pod is not charged at all. So the capacity is what
    /// is free plus what is charged, which normally is just the sum of the cards.
    fn true_capacity(&self, node: &NodeState, spec: &GpuNodeSpec) -> Mib {
        let free: Mib = spec.cards.iter().map(|card| spec.unbooked(card)).sum();
        let charged =
            spec.reservations.iter().filter(|held| !is_adopted(node, held)).map(|held| self.charge_of(held));
        free + charged.sum()
    }

    fn capacity(&self, node: &NodeState, spec: &GpuNodeSpec) -> Vec<(&'static str, Option<u64>)> {
        let memory = self.true_capacity(node, spec).max(least_capacity(node));
        let mut amounts = vec![(resource::GPU_MEM, Some(memory.bytes()))];
        if spec.agent.state == AgentState::Serving {
            amounts.push((resource::ALIYUN_COUNT, Some(spec.cards.len() as u64)));
            if !spec.serves_aliyun_devices() {
                let bound = node.bound.values().map(|pod| pod.resources.get(resource::ALIYUN_MEM));
                let bound = bound.fold(0, u64::saturating_add);
                amounts.push((resource::ALIYUN_MEM, Some(spec.aliyun_units().max(bound))));
            }
        }
        amounts
    }
}
