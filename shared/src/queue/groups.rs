//! Groups: pods that are placed together or not at all.
//!
//! No group keeps memory while it waits for more, which is why two groups cannot deadlock.

use std::{cmp::Reverse, sync::Arc};

use itertools::Itertools;

use crate::{
    Mib,
    api::{Group, Policy},
    cluster::{Cluster, Edit, PodFacts, Unbound},
    placement::Grades,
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

/// The name of the members' group, and the largest size that any of them gives it.
pub fn name_and_size<'p>(cluster: &Cluster, members: &'p [Arc<PodFacts>]) -> Option<(&'p str, usize)> {
    let pod = members.iter().max_by_key(|pod| group_of(pod).map(|group| group.size))?;
    Some((&group_of(pod)?.name, cluster.pods().group_size(pod)))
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
    (name, size): (&str, usize),
    held: usize,
    waiting: &[Arc<PodFacts>],
    mut reserve: impl FnMut(&mut C, &Arc<PodFacts>, Option<Policy>) -> Result<(String, Edit), Why>,
) -> GroupPlaces<Why> {
    let members = held + waiting.len();
    let short = |unplaced, rest: String| {
        let shortfall = Some(format!("group {} starts when {size} members fit, and {rest}", quote(name)));
        GroupPlaces { placed: Vec::new(), unplaced, shortfall }
    };
    if members < size {
        return short(Vec::new(), format!("{members} are ready to be placed"));
    }

    let mut best = GroupPlaces { placed: Vec::new(), unplaced: Vec::new(), shortfall: None };
    let nodes = |it: &GroupPlaces<Why>| it.placed.iter().map(|(node, _)| node).unique().count();
    let worth = |it: &GroupPlaces<Why>| {
        (it.placed.len() + it.unplaced.len() > 0, it.placed.len(), Reverse(nodes(it)))
    };
    for waiting in on_each_model(cluster.as_mut(), waiting, []) {
        // The members' own policy first; best fit if that leaves the group short.
        for policy in [None, Some(Policy::Pack)] {
            let mut tried = GroupPlaces { placed: Vec::new(), unplaced: Vec::new(), shortfall: None };
            for pod in largest_first(&waiting) {
                match reserve(cluster, pod, policy) {
                    Ok(place) => tried.placed.push(place),
                    Err(why) => tried.unplaced.push((pod.clone(), why)),
                }
                if members - tried.unplaced.len() < size {
                    break;
                }
            }
            tried.placed.iter().for_each(|(node, edit)| cluster.as_mut().let_go(node, [edit]));
            let starts = held + tried.placed.len() >= size;
            if worth(&tried) > worth(&best) {
                best = tried;
            }
            if starts {
                break;
            }
        }
        if best.placed.len() == waiting.len() && nodes(&best) <= 1 {
            break;
        }
    }
    let fitting = held + best.placed.len();
    if fitting < size {
        return short(best.unplaced, format!("{fitting} do"));
    }
    for (node, edit) in &best.placed {
        if let Edit::Reserve { reservation, .. } = edit {
            cluster.as_mut().hold_reservation(node, reservation);
        }
    }
    best
}

/// The pods once for each model that their group might have, the lowest grade first. Those of `more` come last. Pods that
/// need not agree on a model, or have no choice, come once and unchanged.
pub(crate) fn on_each_model<'a>(
    cluster: &'a Cluster,
    pods: &[Arc<PodFacts>],
    more: impl IntoIterator<Item = &'a str>,
) -> Vec<Vec<Arc<PodFacts>>> {
    let keeps_to_one = |pod: &&Arc<PodFacts>| group_of(pod).is_some_and(|group| group.one_model);
    let Some(sharing) = pods.iter().find(keeps_to_one).and_then(|pod| pod.sharing.as_ref()) else {
        return vec![pods.to_vec()];
    };
    let grades = Grades::new(cluster, &sharing.request);
    let models = grades.models().chain(more).unique().collect_vec();
    let on = |model: &str| {
        let pinned = |pod: &Arc<PodFacts>| {
            let mut pod = PodFacts::clone(pod);
            pod.unbound_mut().into_iter().for_each(|unbound| unbound.model = Some(model.to_owned()));
            Arc::new(pod)
        };
        pods.iter().map(|pod| if keeps_to_one(&pod) { pinned(pod) } else { pod.clone() }).collect()
    };
    if models.len() > 1 { models.into_iter().map(on).collect() } else { vec![pods.to_vec()] }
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
