//! Working out which of a pod's containers the kubelet is asking about.
//!
//! Allocate does not name it, but says how many devices it asks for, and the webhook gives containers with different
//! shares different numbers. The first release gave each of them one, so for its pods the agent goes by which
//! containers the kubelet lists with devices, and which are running.

use vramshare_shared::{Mib, api::Amount};

use super::identify::has_devices;
use crate::{
    proto::pod_resources::PodResources,
    state::{GpuContainer, LocalPod, Served},
};

/// Only for ranking fractions against sizes.
const ANY_CARD: Mib = Mib::gib(80);

pub fn share_of(pod: &LocalPod, container: &GpuContainer) -> Option<Amount> {
    pod.wants.as_ref().map(|wants| wants.shares.get(&container.name).copied().unwrap_or(wants.request.amount))
}

/// `answered` is how many of this pod's calls for the resource have been answered before.
pub fn find<'a>(
    pod: &'a LocalPod,
    listed: &PodResources,
    served: Served,
    devices: u64,
    answered: usize,
) -> Option<&'a GpuContainer> {
    let any_asks_so = pod.containers(served).any(|container| container.devices == devices);
    let alike = pod
        .containers(served)
        .enumerate()
        .filter(|(_, container)| container.devices == devices || !any_asks_so);
    let (_, likeliest) = alike.min_by_key(|(at, container)| {
        // The kubelet admits containers in order, and does not list init containers.
        let has_had_its_turn = !pod.is_admitted && container.is_init && *at < answered;
        // Later it asks in any order. Where nothing tells them apart, the smallest share harms no neighbour.
        let size = share_of(pod, container).filter(|_| pod.is_admitted).map(|share| share.on(ANY_CARD));
        (has_devices(listed, container) || has_had_its_turn, container.state, size)
    })?;
    Some(likeliest)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        decide::testing::{gib, pod},
        proto::pod_resources::{ContainerResources, container_resources::Devices},
        state::ContainerState::{self, *},
    };

    /// A pod of the containers `init` (2 GiB), `large` (8) and `small` (1), of which the kubelet lists `holding`.
    fn asked(
        numbers: [u64; 3],
        states: Option<[ContainerState; 3]>,
        holding: &[&str],
        devices: u64,
        answered: usize,
    ) -> String {
        let mut pod = LocalPod { is_admitted: states.is_some(), ..pod("p", gib(9)) };
        let model = pod.containers.remove(0);
        for (at, (name, size)) in [("init", 2), ("large", 8), ("small", 1)].into_iter().enumerate() {
            let state = states.map_or(ToStart, |states| states[at]);
            pod.containers.push(GpuContainer {
                name: name.into(),
                devices: numbers[at],
                is_init: at == 0,
                state,
                ..model.clone()
            });
            pod.wants.as_mut().unwrap().shares.insert(name.into(), gib(size).amount);
        }
        let devices_of = |name: &&str| ContainerResources {
            name: name.to_string(),
            devices: vec![Devices { resource_name: Served::Share.resource().into() }],
        };
        let listed =
            PodResources { containers: holding.iter().map(devices_of).collect(), ..Default::default() };
        find(&pod, &listed, Served::Share, devices, answered).unwrap().name.clone()
    }

    #[test]
    fn the_number_of_devices_names_the_container_whatever_came_before() {
        for (states, answered) in [(None, 0), (None, 2), (None, 7), (Some([Done, Running, Running]), 3)] {
            assert_eq!(
                [3, 1, 2].map(|n| asked([3, 1, 2], states, &[], n, answered)),
                ["init", "large", "small"]
            );
        }
    }

    #[test]
    fn a_pod_of_the_first_release_is_admitted_in_order() {
        let next = |holding, answered| asked([1; 3], None, holding, 1, answered);
        assert_eq!([next(&[], 0), next(&[], 1), next(&["large"], 2)], ["init", "large", "small"]);
        assert_eq!(next(&[], 2), "large", "the kubelet lost the answer");
    }

    #[test]
    fn after_a_lost_checkpoint_it_is_the_container_that_is_not_running() {
        let restarted = |states| asked([1; 3], Some(states), &[], 1, 3);
        assert_eq!(restarted([Done, Running, ToStart]), "small");
        assert_eq!(restarted([Done, ToStart, Running]), "large");
        assert_eq!(restarted([Done, ToStart, ToStart]), "small", "it could be either");
        assert_eq!(
            asked([2, 1, 1], Some([Done, Running, Running]), &[], 1, 3),
            "small",
            "the status is behind"
        );
    }
}
