//! The devices that the kubelet is offered. They are only counted, and stand for no card.

use std::collections::BTreeMap;

use vramshare_shared::{
    Mib, Unit,
    api::{Card, GpuNodeSpec},
};

use crate::state::{Pods, Standing};

/// A GPU container takes one, or a few, so this is more than a node can run.
const SHARES: usize = 1000;

pub fn share_ids() -> Vec<String> {
    (0..SHARES).map(|n| format!("share-{n}")).collect()
}

/// One for each unit of these cards, or `None` if the kubelet could not take so many.
///
/// The IDs are those of Aliyun's plugin, and any that a pod still holds stays on offer. But a restarted kubelet takes the
/// IDs of ended pods to be in use, and would fail the pod that was given their memory. So spare IDs stand in for those.
pub fn aliyun_ids(
    sizes: &BTreeMap<String, Mib>,
    unit: Unit,
    holders: &BTreeMap<String, String>,
    pods: &Pods,
) -> Option<Vec<String>> {
    let cards = sizes.values().map(|size| Card { total_mib: *size, ..Default::default() }).collect();
    let mut spec = GpuNodeSpec { cards, ..Default::default() };
    spec.agent.aliyun_unit = unit;
    let is_active = |uid: &str| matches!(pods.standing(uid), Standing::Live | Standing::Terminating);
    let held = holders.iter().filter(|(_, uid)| is_active(uid)).map(|(id, _)| id.clone());
    let usual =
        sizes.iter().flat_map(|(uuid, size)| (0..unit.count(*size)).map(move |n| format!("{uuid}-_-{n}")));
    let free = usual.chain((0_u64..).map(|n| format!("spare-{n}"))).filter(|id| !holders.contains_key(id));
    spec.serves_aliyun_devices().then(|| held.chain(free).take(spec.aliyun_units() as usize).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::state::LocalPod;

    fn offered(holders: &[(&str, &str)]) -> Vec<String> {
        let mut pods = Pods::default();
        pods.observe(LocalPod { uid: "live".into(), ..Default::default() });
        pods.observe(LocalPod { uid: "terminating".into(), is_terminating: true, ..Default::default() });
        pods.observe(LocalPod { uid: "finished".into(), is_finished: true, ..Default::default() });
        let holders = holders.iter().map(|(id, uid)| (id.to_string(), uid.to_string())).collect();
        aliyun_ids(&[("A".into(), Mib::new(4096))].into(), Unit::GiB, &holders, &pods).unwrap()
    }

    #[test]
    fn the_ids_are_aliyuns_while_no_holder_has_ended() {
        assert_eq!(offered(&[]), ["A-_-0", "A-_-1", "A-_-2", "A-_-3"]);
        assert_eq!(offered(&[("A-_-2", "live")]), ["A-_-2", "A-_-0", "A-_-1", "A-_-3"]);
    }

    #[test]
    fn spare_ids_stand_in_for_those_of_ended_pods() {
        let holders = [("A-_-0", "finished"), ("A-_-1", "terminating"), ("A-_-3", "deleted")];
        assert_eq!(offered(&holders), ["A-_-1", "A-_-2", "spare-0", "spare-1"]);
    }

    #[test]
    fn a_spare_id_is_offered_only_while_it_is_held_or_needed() {
        let holders = [("spare-0", "deleted"), ("spare-1", "live")];
        assert_eq!(offered(&holders), ["spare-1", "A-_-0", "A-_-1", "A-_-2"]);
    }
}
