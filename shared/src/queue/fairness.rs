//! Keeping admission, which places a pod at once, from overtaking the pods that wait.

use itertools::Itertools;
use jiff::Timestamp;

use crate::{
    api::{ConditionReason, Request},
    cluster::{Cluster, PodFacts},
    ledger::{Placement, Room},
    placement::Picker,
};

/// Whether the placement takes room that pods already waiting, of equal or higher priority, can use and cannot
/// find elsewhere.
pub fn jumps_the_queue(cluster: &Cluster, pod: &PodFacts, placement: &Placement, now: Timestamp) -> bool {
    let is_served =
        |waiter: &PodFacts| waiter.condition().is_none_or(|it| it.reason != ConditionReason::NotTried);
    let ahead =
        cluster.pods().waiting().filter(|(waiter, _)| waiter.priority >= pod.priority && is_served(waiter));
    let total: usize = ahead.clone().map(|(_, count)| count).sum();
    let Some(node) = cluster.node(&placement.node).filter(|_| total > 0) else { return false };
    let taken =
        node.spec().into_iter().flat_map(|spec| &spec.cards).map(|card| placement.cards.get(&card.uuid));
    let Some(sharing) = &pod.sharing else { return false };
    let after = node
        .rooms
        .iter()
        .zip(taken)
        .map(|(room, taken)| taken.map_or(*room, |_| room.less(&sharing.request)));
    let after = after.collect_vec();

    ahead.filter_map(|(waiter, _)| Some((waiter, &waiter.sharing.as_ref()?.request))).any(
        |(waiter, request)| {
            if copies(&after, request) == copies(&node.rooms, request) {
                return false;
            }
            let Some(picker) = Picker::new(cluster, waiter, now).filter(|picker| picker.check(node).is_ok())
            else {
                return false;
            };
            let elsewhere =
                cluster.nodes().filter(|other| other.name != node.name && picker.check(other).is_ok());
            let mut room = copies(&after, request);
            room < total
                && !elsewhere.map(|other| copies(&other.rooms, request)).any(|more| {
                    room += more;
                    room >= total
                })
        },
    )
}

/// About how many pods with this request fit on these cards.
fn copies(rooms: &[Room], request: &Request) -> usize {
    rooms.iter().map(|room| room.copies(request)).sum::<usize>() / usize::from(request.cards)
}
