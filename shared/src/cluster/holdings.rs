//! Who is on each card of a node, in one list. Preemption reads it for every node, so it needs no look at the pods.

use std::{borrow::Cow, cmp::Reverse, collections::BTreeMap, sync::Arc};

use super::{PodFacts, Presence};
use crate::{
    api::{GpuNodeSpec, Reservation},
    ledger::{Portion, Room},
};

/// One reservation on one card.
#[derive(Clone, Debug)]
pub struct Holding {
    /// The card's position in the ledger.
    card: u32,
    pub portion: Portion,
    pub stay: Stay,
    /// The pod, while it is bound here. The next three fields are its own.
    pub pod: Option<Arc<PodFacts>>,
    pub priority: i32,
    /// How many pods would go with it: its group's size, or 1.
    pub members: u32,
    pub created_second: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stay {
    Evictable,
    /// A daemon, whose replacement could go nowhere else, or a pod that is not bound yet.
    Fixed,
    /// It is terminating, and its grace period ends in this second.
    Until(i64),
    /// It has ended or been deleted, and its memory has yet to be released.
    Ended,
}

#[derive(Clone, Debug, Default)]
pub struct Holdings {
    /// What each card would have with no reservation.
    pub empty_rooms: Vec<Room>,
    /// The lowest priority among the node's pods, sharing or not, but for daemons.
    pub lowest_priority: Option<i32>,
    all: Vec<Holding>,
}

impl Holdings {
    pub(super) fn of<'a>(
        spec: &GpuNodeSpec,
        reservations: &[&Reservation],
        bound: &BTreeMap<String, Arc<PodFacts>>,
        pod_of: impl Fn(&str) -> Presence<'a>,
    ) -> Self {
        let (mut all, mut emptied) = (Vec::with_capacity(reservations.len()), Cow::Borrowed(spec));
        for held in reservations {
            let pod = match (held.uid(), pod_of(&held.id)) {
                (Some(uid), _) => bound.get(uid),
                (None, Presence::Present(pod)) => bound.get(&pod.uid),
                (None, _) => None,
            };
            let stay = match pod {
                Some(pod) if pod.terminating => Stay::Until(pod.grace_ends.unwrap_or_default().as_second()),
                Some(pod) if !pod.is_daemon => Stay::Evictable,
                None if held.is_started() || matches!(pod_of(&held.id), Presence::Departed) => Stay::Ended,
                _ => Stay::Fixed,
            };
            let group = pod.and_then(|pod| pod.sharing.as_ref()?.request.group.as_ref());
            all.extend((0..).zip(&spec.cards).filter_map(|(card, about)| {
                let mut portion = held.portion(&about.uuid)?;
                // What it uses beyond its booking counts as outside memory, and would go with it.
                if let Some(violation) = held.violation.as_ref().filter(|it| it.card == about.uuid) {
                    let outside = &mut emptied.to_mut().cards[card as usize].outside_mib;
                    let excess = (violation.used_mib - portion.size).min(*outside);
                    (portion.size, *outside) = (portion.size + excess, *outside - excess);
                }
                Some(Holding {
                    card,
                    portion,
                    stay,
                    pod: pod.cloned(),
                    priority: pod.map_or(held.priority, |pod| pod.priority),
                    members: group.map_or(1, |group| group.size),
                    created_second: pod.map_or(0, |pod| pod.created.as_second()),
                })
            }));
        }
        all.sort_by_key(|it| (it.card, Reverse((it.priority, it.members)), it.created_second));
        let lowest_priority = bound.values().filter(|pod| !pod.is_daemon).map(|pod| pod.priority).min();
        Self { empty_rooms: emptied.rooms_beside([]), lowest_priority, all }
    }

    /// Those on the card at this position, the most important first.
    pub fn on(&self, card: usize) -> &[Holding] {
        let before = |card: usize| self.all.partition_point(|holding| (holding.card as usize) < card);
        &self.all[before(card)..before(card + 1)]
    }
}
