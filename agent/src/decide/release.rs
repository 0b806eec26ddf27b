//! Which pods have ended, and how far along each is. [`EndedPod::ending`] has the rule.

use std::{
    collections::{HashMap, HashSet},
    time::Instant,
};

use vramshare_shared::{
    api::Reservation,
    ledger::{EndedPod, Ending},
};

use crate::{
    proto::pod_resources::PodResources,
    state::{Pods, Standing},
};

/// The pods that hold memory, and that the API server has as finished or deleted. By UID.
#[derive(Default)]
pub struct EndedPods(HashMap<String, Ended>);

struct Ended {
    namespace: String,
    name: String,
    since: Instant,
    has_vanished: bool,
    /// The kubelet lists pods by name.
    is_name_reused: bool,
}

impl EndedPods {
    pub fn update<'a>(
        &mut self,
        pods: &Pods,
        reservations: impl Iterator<Item = &'a Reservation>,
        now: Instant,
    ) {
        let ended = reservations.filter_map(|held| {
            let pod = held.pod.as_ref()?;
            let has_vanished = match pods.standing(&pod.uid) {
                Standing::Live | Standing::Terminating => return None,
                standing => standing == Standing::Vanished,
            };
            let (namespace, name) = (held.namespace.clone(), pod.name.clone());
            let since = self.0.get(&pod.uid).map_or(now, |known| known.since);
            let is_name_reused = pods.named(&namespace, &name).is_some();
            Some((pod.uid.clone(), Ended { namespace, name, since, has_vanished, is_name_reused }))
        });
        self.0 = ended.collect();
    }

    pub fn uids(&self) -> impl Iterator<Item = &String> {
        self.0.keys()
    }

    /// Whether the kubelet's list bears on any of them.
    pub fn any_has_vanished(&self) -> bool {
        self.0.values().any(|pod| pod.has_vanished)
    }

    /// `running` has the UIDs of the pods that have processes. Either is `None` where it is unknown.
    pub fn endings(
        &self,
        listed: Option<&[PodResources]>,
        running: Option<&HashSet<String>>,
        now: Instant,
    ) -> HashMap<String, Ending> {
        let ending = |(uid, pod): (&String, &Ended)| {
            let is_it = |other: &PodResources| other.namespace == pod.namespace && other.name == pod.name;
            let facts = EndedPod {
                age: now.saturating_duration_since(pod.since),
                has_vanished: pod.has_vanished,
                has_processes: running.map(|running| running.contains(uid)),
                is_listed: listed.map(|listed| !pod.is_name_reused && listed.iter().any(is_it)),
            };
            (uid.clone(), facts.ending())
        };
        self.0.iter().map(ending).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::{
        decide::testing::{gib, pod, started, state},
        state::LocalPod,
    };

    /// Two seconds after the pod `old` was found to be deleted.
    fn endings(
        live: Vec<LocalPod>,
        listed: Option<&[PodResources]>,
        running: Option<&HashSet<String>>,
    ) -> Vec<Ending> {
        let (mut ended, pods, now) = (EndedPods::default(), state(live).pods, Instant::now());
        let later = now + Duration::from_secs(2);
        [now, later].into_iter().for_each(|at| ended.update(&pods, [started("old", 0, 1)].iter(), at));
        ended.endings(listed, running, later).into_values().collect()
    }

    #[test]
    fn only_a_pod_that_is_known_to_have_no_process_and_to_be_unlisted_is_gone() {
        let none = HashSet::new();
        assert_eq!(endings(vec![], Some(&[]), Some(&none)), [Ending::Gone]);
        assert_eq!(endings(vec![], None, Some(&none)), [Ending::Stopping]);
        assert_eq!(endings(vec![], Some(&[]), None), [Ending::Stopping]);
        assert_eq!(endings(vec![pod("old", gib(1))], Some(&[]), Some(&none)), []);
    }

    #[test]
    fn a_listed_name_holds_the_memory_unless_a_new_pod_has_it() {
        let (listed, none) = (
            [PodResources { namespace: "ns".into(), name: "old".into(), containers: vec![] }],
            HashSet::new(),
        );
        let namesake = LocalPod { name: "old".into(), ..pod("new", gib(1)) };
        assert_eq!(endings(vec![], Some(&listed), Some(&none)), [Ending::Stopping]);
        assert_eq!(endings(vec![namesake], Some(&listed), Some(&none)), [Ending::Gone]);
    }
}
