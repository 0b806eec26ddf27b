//! Bringing each pod's size and limit in the ledger in line with its annotations, and telling it how far that has got.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use jiff::{SignedDuration, Timestamp};

use super::{Action, sleeping};
use crate::{
    Mib, Settings,
    admission::misses_shares,
    api::{GpuNodeSpec, Reservation, Resize, ResizeReason, Stretch},
    cluster::{Cluster, Edit, NodeState, PodFacts, Presence},
    request::Wish,
};

/// A quota, a budget or a namespace's label can change with no change to any node.
const SWEEP: SignedDuration = SignedDuration::from_secs(1);
const KUEUE: &str = "kueue.x-k8s.io/";

type Obstacle = (ResizeReason, String);

#[derive(Clone, Debug, Default)]
pub(super) struct Stretcher {
    swept_at: Option<Timestamp>,
    /// By namespace: the node and the id of the pod whose growth is being written. One grows at a time, so that two cannot
    /// both take the last of a quota.
    growing: HashMap<String, (String, String)>,
}

impl Stretcher {
    pub fn plan(
        &mut self,
        cluster: &Cluster,
        settings: &Settings,
        touched: &BTreeSet<String>,
        now: Timestamp,
    ) -> Vec<Action> {
        let (earlier, mut actions) = (std::mem::take(&mut self.growing), Vec::new());
        let nodes: Vec<_> = if self.swept_at.is_none_or(|at| now.duration_since(at).abs() >= SWEEP) {
            self.swept_at = Some(now);
            cluster.nodes().collect()
        } else {
            let names: BTreeSet<_> = touched.iter().chain(earlier.values().map(|(node, _)| node)).collect();
            names.into_iter().filter_map(|name| cluster.node(name)).collect()
        };
        let shares = nodes.into_iter().flat_map(|node| Share::all_on(cluster, settings, node));
        for share @ Share { node, held, pod, .. } in shares {
            actions.extend(sleeping::news(node, held, pod));
            let (stretch, obstacle) = share.allowed();
            if stretch != held.stretch {
                let own = (node.name.clone(), held.id.clone());
                if stretch.resize_mib.is_some_and(|size| held.grows_to(size)) {
                    let is_next = earlier.get(&pod.namespace).is_none_or(|first| *first == own);
                    if !is_next || *self.growing.entry(pod.namespace.clone()).or_insert(own.clone()) != own {
                        continue;
                    }
                }
                actions.push(Action::Edit { node: own.0, edit: Edit::Stretch { pod: pod.clone(), stretch } });
            } else if let Some(condition) = share.news(obstacle) {
                actions.push(Action::ShowResize { pod: pod.clone(), condition });
            }
        }
        actions
    }
}

#[derive(Clone, Copy)]
struct Share<'a> {
    cluster: &'a Cluster,
    settings: &'a Settings,
    node: &'a NodeState,
    spec: &'a GpuNodeSpec,
    held: &'a Reservation,
    pod: &'a Arc<PodFacts>,
}

impl<'a> Share<'a> {
    fn all_on(
        cluster: &'a Cluster,
        settings: &'a Settings,
        node: &'a NodeState,
    ) -> impl Iterator<Item = Self> {
        node.written().iter().filter_map(move |held| {
            let pod = match held.uid() {
                Some(uid) => node.bound.get(uid)?,
                None => match cluster.pods().presence(&held.id) {
                    Presence::Present(pod) => pod,
                    Presence::Unseen | Presence::Departed => return None,
                },
            };
            let is_plain = pod.stretching().is_none()
                && held.stretch == Stretch::default()
                && held.loans.is_empty()
                && !held.suspension.is_asleep();
            let spec = node.spec().filter(|_| node.ledger_problem.is_none())?;
            (!is_plain && !pod.terminating && pod.id() == Some(&held.id)).then_some(Self {
                cluster,
                settings,
                node,
                spec,
                held,
                pod,
            })
        })
    }

    /// What the ledger should say, and why that is not all that the pod asks for.
    fn allowed(self) -> (Stretch, Option<Obstacle>) {
        let Self { cluster, spec, held, pod, .. } = self;
        let infeasible = |why: &str| Some((ResizeReason::Infeasible, why.to_owned()));
        let may_have_loans = pod.wish().limit.is_some() || !held.loans.is_empty();
        let protected = may_have_loans && cluster.protects(pod) && spec.could_book_loans(held);
        // A resize that is no longer asked for stops where it is.
        let settled = held.stretch.resize_mib.and(held.cards.values().copied().min());
        let suspend_after_seconds = cluster.suspend_after_for(pod).ok().flatten();
        let unchanged = Stretch { resize_mib: settled, limit_mib: None, protected, suspend_after_seconds };
        let wish = match pod.stretching().map_or(Ok(Wish::default()), |it| it.wish.clone()) {
            _ if !spec.lends() => {
                return (held.stretch, infeasible("the node's agent is too old; upgrade it"));
            }
            Err(denial) => return (Stretch { protected, ..held.stretch }, infeasible(&denial.0)),
            Ok(_) if held.fixed => {
                let why = "the pod started without the memory cap, with an earlier release's, or with the driver's own limit; \
                           create it again";
                return (unchanged, infeasible(why));
            }
            Ok(wish) => wish,
        };
        let (limit_mib, of_limit) = cluster.limit_for(pod);
        let of_card = wish.size.and(limit_mib).and_then(|limit| self.node.smaller_card(held, limit));
        let of_limit =
            of_limit.or(of_card).filter(|_| wish.limit > wish.size).and_then(|why| match wish.size {
                Some(_) => {
                    Some((ResizeReason::Resized, format!("the size is in force and not the limit, as {why}")))
                }
                None => infeasible(&why),
            });
        let new_size =
            wish.size.filter(|size| held.is_started() && held.cards.values().any(|own| own != size));
        match new_size.map(|size| (size, self.obstacle(size))) {
            None => (Stretch { limit_mib, ..unchanged }, of_limit),
            Some((size, None)) => (Stretch { resize_mib: Some(size), limit_mib, ..unchanged }, of_limit),
            Some((_, obstacle)) => (Stretch { limit_mib, ..unchanged }, obstacle),
        }
    }

    fn obstacle(self, size: Mib) -> Option<Obstacle> {
        let Self { cluster, node, held, pod, .. } = self;
        if held.exclusive {
            return Some((ResizeReason::Infeasible, "the pod has whole cards or a slice".into()));
        }
        // What has been booked already is not checked again.
        if held.stretch.resize_mib == Some(size) || held.cards.values().all(|own| *own >= size) {
            return None;
        }
        let sharing = pod.sharing.as_ref()?;
        let grown =
            node.growth().find(|(other, _)| other.id == held.id).map_or(Mib::ZERO, |(_, grown)| grown);
        let more = size * sharing.request.cards.into() - sharing.charged - grown;
        let never = match cluster.largest_share(&pod.namespace, sharing.request.cards) {
            Err(denial) => Some(denial.0),
            Ok(Some((most, rule))) if most < size => Some(rule),
            Ok(_) => node.smaller_card(held, size),
        };
        let of_quota = |refusal: Option<String>| refusal.filter(|_| !more.is_zero());
        let not_now = || {
            of_quota(cluster.quota_refusal(&pod.namespace, more))
                .or(cluster.lack_of_room(node, pod, held, size))
        };
        let never = never.or_else(|| of_quota(self.blind_quota()));
        never
            .map(|why| (ResizeReason::Infeasible, why))
            .or_else(|| Some((ResizeReason::Deferred, not_now()?)))
    }

    /// A quota that counts the pod, and that we cannot count its growth against.
    fn blind_quota(self) -> Option<String> {
        if self.pod.labels.keys().any(|key| key.starts_with(KUEUE)) {
            return Some("Kueue has admitted the pod, and would not count its growth; create it again with the new size".into());
        }
        let quotas = self.cluster.quotas().of(&self.pod.namespace);
        let mut keys = quotas.clone().flat_map(|(name, quota)| quota.keys.iter().map(move |key| (name, key)));
        let (name, key) = keys.find(|(_, key)| misses_shares(key, self.settings))?;
        (quotas.clone().all(|(_, quota)| quota.gpu_mem().is_none()))
            .then(|| format!("the quota {name} on {key} would not count its growth; add one on requests.vramshare.io/gpu-mem"))
    }

    /// A pod that only has the limit that it was created with gets no condition: that would be a write for every such pod.
    fn news(self, obstacle: Option<Obstacle>) -> Option<Resize> {
        let Self { spec, held, pod, .. } = self;
        let (stretching, wish) = (pod.stretching().filter(|_| held.is_started())?, pod.wish());
        let current = stretching.condition.as_ref();
        let (reason, words) = match (obstacle, held.resizing()) {
            (_, Some(size)) if held.cards.values().all(|own| *own <= size) => {
                let is_in_the_way =
                    |other: &Reservation| other.loans.keys().any(|uuid| held.cards.contains_key(uuid));
                let evicts = spec.started().any(|other| other.recalled && is_in_the_way(other));
                (
                    ResizeReason::InProgress,
                    if evicts { Resize::EVICTING } else { "it waits for the agent" }.into(),
                )
            }
            (_, Some(size)) => {
                (ResizeReason::InProgress, format!("it waits until the pod uses {size} or less"))
            }
            (Some(obstacle), None) => obstacle,
            (None, None) if wish.size.is_none() && current.is_none() => return None,
            // The first loan needs the agent's note on the card.
            (None, None) if spec.cards.iter().any(|card| card.lendable_mib < spec.worth_lending(card)) => {
                return None;
            }
            (None, None) => (ResizeReason::Resized, Resize::IN_FORCE.into()),
        };
        let message = if stretching.wish.is_ok() { format!("{wish}: {words}") } else { words };
        Some(Resize { reason, message }).filter(|new| Some(new) != current)
    }
}
