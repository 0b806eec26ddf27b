//! Whether the running pods' shares hold.

use itertools::Itertools;
use vramshare_shared::{
    api::{Reservation, Uncapped},
    cluster::{Cluster as Index, NodeState},
    names::resource,
};

use super::finding::Finding;
use crate::terminal::some_of;

pub fn check(index: &Index) -> Vec<Finding> {
    let ledgers = || index.nodes().filter_map(NodeState::spec);
    let describe = |held: &Reservation| {
        Some((held.uncapped.map(Uncapped::words)?, format!("{}/{}", held.namespace, held.pod.as_ref()?.name)))
    };
    let uncapped = ledgers().flat_map(|spec| &spec.reservations).filter_map(describe).into_group_map();
    let uncapped = uncapped.into_iter().sorted().map(|((cause, fix), names)| {
        Finding::warn(
            format!("each of these pods {cause}, so it can pass its share: {}", some_of(&names)),
            fix,
        )
    });

    let offenders = ledgers().flat_map(|spec| spec.offenders());
    let names = offenders.map(|it| format!("{}/{}", it.namespace, it.pod.name)).collect_vec();
    let offenders = (!names.is_empty()).then(|| {
        Finding::warn(
            format!("these pods use a card beyond a booking: {}", some_of(&names)),
            format!("give each a {} that holds what `kubectl vramshare status` shows", resource::GPU_MEM),
        )
    });
    uncapped.chain(offenders).collect()
}
