//! Groups: pods that are placed together or not at all.
//!
//! No group keeps memory while it waits for more, which is why two groups cannot deadlock.

use std::{cmp::Reverse, sync::Arc};

use crate::{
    Mib,
    api::{Group, Policy},
    cluster::{Cluster, Edit, PodFacts, Unbound},
    text::quote,
};

/// Only for ranking fractions against sizes.
const TYPICAL_CARD: Mib = Mib::gib(80);

pub fn group_of(pod: &PodFacts) -> Option<&Group> {
    pod.sharing.as_ref()?.request.group.as_ref()
}

/// The pod's namespace and group, while it must wait for the other members.
pub fn forming_group<'p>(cluster: &Cluster, pod: &'p PodFacts) -> Option<(&'p str, &'p str)> {
    let group = group_of(pod).filter(|_| pod.unbound().is_some_and(Unbound::is_schedulable))?;
    (!cluster.pods().group_has_started(pod)).then_some((&pod.namespace, &group.name))
}

pub struct GroupPlaces<Why> {
    /// Each node with the reservation that is now held there. Empty unless the group starts.
    pub placed: Vec<(String, Edit)>,
    pub unplaced: Vec<(Arc<PodFacts>, Why)>,
    /// Why the group does not start, as in "group "g" starts when 3 members fit, and 2 do".
    pub shortfall: Option<String>,
}

/// Holds a place for each of the `waiting` members that fits, or for none if that leaves the group short. `held`
/// members have a place already. `reserve` holds one pod's place, by the policy given or else by the usual one.
pub fn place_group<C: AsMut<Cluster>, Why>(
    cluster: &mut C,
    group: &Group,
    held: usize,
    waiting: &[Arc<PodFacts>],
    mut reserve: impl FnMut(&mut C, &Arc<PodFacts>, Option<Policy>) -> Result<(String, Edit), Why>,
) -> GroupPlaces<Why> {
    let (size, members) = (group.size as usize, held + waiting.len());
    let short = |unplaced, rest: String| {
        let shortfall =
            Some(format!("group {} starts when {size} members fit, and {rest}", quote(&group.name)));
        GroupPlaces { placed: Vec::new(), unplaced, shortfall }
    };
    if members < size {
        return short(Vec::new(), format!("{members} are ready to be placed"));
    }

    let waiting = largest_first(waiting);
    let (mut fitting, mut unplaced) = (held, Vec::new());
    // The members' own policy first; best fit if that leaves the group short.
    for policy in [None, Some(Policy::Pack)] {
        let mut placed = Vec::new();
        unplaced.clear();
        for &pod in &waiting {
            match reserve(cluster, pod, policy) {
                Ok(place) => placed.push(place),
                Err(why) => unplaced.push((pod.clone(), why)),
            }
            if members - unplaced.len() < size {
                break;
            }
        }
        fitting = held + placed.len();
        if fitting >= size {
            return GroupPlaces { placed, unplaced, shortfall: None };
        }
        placed.iter().for_each(|(node, edit)| cluster.as_mut().let_go(node, [edit]));
    }
    short(unplaced, format!("{fitting} do"))
}

/// Small members must not take the only places that the large ones have.
pub(crate) fn largest_first(members: &[Arc<PodFacts>]) -> Vec<&Arc<PodFacts>> {
    let mut members: Vec<_> = members.iter().collect();
    members.sort_by_key(|pod| {
        let request = pod.sharing.as_ref().map(|sharing| &sharing.request);
        Reverse(request.map(|request| (request.cards, request.amount.on(TYPICAL_CARD))))
    });
    members
}
