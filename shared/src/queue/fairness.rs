//! Keeping pods from overtaking those that wait. There are two ways past the queue: admission, which places a pod at
//! once, and an open node, which the scheduler fills by itself.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use itertools::Itertools;
use jiff::Timestamp;

use crate::{
    api::Request,
    cluster::{Cluster, PodFacts},
    ledger::{Placement, Room},
    placement::Picker,
};

/// Whether the placement takes room that pods already waiting, of equal or higher priority, can use and cannot
/// find elsewhere.
pub fn jumps_the_queue(cluster: &Cluster, pod: &PodFacts, placement: &Placement, now: Timestamp) -> bool {
    let ahead = cluster.pods().waiting().filter(|(waiter, _)| waiter.priority >= pod.priority);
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
    let on_card = |room: &Room| {
        let by_memory = (room.free.get() / request.amount.on(room.capacity).get().max(1)).max(1);
        let by_compute = room.compute.millionths().checked_div(request.compute.booked().millionths());
        by_memory.min(by_compute.map_or(u64::MAX, u64::from)) as usize
    };
    rooms.iter().filter(|room| room.fits(request)).map(on_card).sum::<usize>() / usize::from(request.cards)
}

/// The pods for which one round through the queue has found no place.
#[derive(Default)]
pub struct LeftWaiting {
    count: usize,
    /// Those that the scheduler cannot place by itself, one of each shape.
    needing_invitation: HashMap<u64, Arc<PodFacts>>,
    /// The lowest priority among those that it can.
    lowest_open: Option<i32>,
}

impl LeftWaiting {
    pub fn add(&mut self, pod: &Arc<PodFacts>) {
        self.count += 1;
        if pod.sharing.as_ref().is_some_and(|sharing| sharing.steering.open) {
            self.lowest_open = Some(pod.priority.min(self.lowest_open.unwrap_or(i32::MAX)));
        } else if let Some(unbound) = pod.unbound() {
            self.needing_invitation.entry(unbound.shape).or_insert_with(|| pod.clone());
        }
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// On an open node the scheduler hands freed memory to a waiting pod before the reconciler hears of it. That
    /// would starve a pod of higher priority that has no open term, so the nodes that it waits for are closed.
    pub fn nodes_to_close(&self, cluster: &Cluster, now: Timestamp) -> BTreeSet<String> {
        let mut nodes = BTreeSet::new();
        let Some(lowest) = self.lowest_open else { return nodes };
        let outranking = self.needing_invitation.values().filter(|pod| pod.priority > lowest);
        for picker in outranking.filter_map(|pod| Picker::new(cluster, pod, now)) {
            let one_card = cluster.nodes().filter(|node| node.rooms.len() == 1);
            let wanted =
                one_card.filter(|node| picker.check(node).err().is_none_or(|reason| reason.is_full()));
            nodes.extend(wanted.map(|node| node.name.clone()));
        }
        nodes
    }
}
