//! The GPU memory that pods want and do not get, by namespace and model.

use std::{collections::HashMap, sync::Arc};

use jiff::{SignedDuration, Timestamp};
use vramshare_shared::{
    Mib, Settings,
    admission::smallest_matching,
    api::ConditionReason,
    cluster::{Cluster, PodFacts},
};

/// A controller waits at most 1,000 s before it tries a refused pod again.
const REMEMBERED: SignedDuration = SignedDuration::from_secs(1100);
const MOST_REMEMBERED: usize = 10_000;

/// Each by namespace and model.
#[derive(Debug, Default, PartialEq)]
pub struct Demand {
    pub waiting: HashMap<(String, String), Mib>,
    pub over_quota: HashMap<(String, String), Mib>,
}

/// A pod that a ResourceQuota refuses is never stored. This has each owner's latest, so that its retries count once.
#[derive(Default)]
pub struct Refused(HashMap<String, (Arc<PodFacts>, Timestamp)>);

impl Refused {
    pub fn note(&mut self, pod: &Arc<PodFacts>, now: Timestamp) {
        if self.0.len() >= MOST_REMEMBERED {
            self.0.retain(|_, (_, at)| now.duration_since(*at) < REMEMBERED);
        }
        if self.0.len() < MOST_REMEMBERED {
            self.0.insert(pod.owner.clone(), (pod.clone(), now));
        }
    }

    /// A pod counts for the smallest model that would do for it.
    pub fn demand(&mut self, cluster: &Cluster, settings: &Settings, now: Timestamp) -> Demand {
        self.0.retain(|_, (_, at)| now.duration_since(*at) < REMEMBERED);
        for pod in cluster.pods().iter() {
            // Creation times are cut to the second, so a pod of the same second may have come before the refusal.
            if self.0.get(&pod.owner).is_some_and(|(_, at)| pod.created > *at) {
                self.0.remove(&pod.owner);
            }
        }
        let is_over_quota =
            |pod: &PodFacts| pod.condition().is_some_and(|it| it.reason == ConditionReason::OverQuota);
        let waiting = cluster.pods().waiting().map(|(pod, count)| (pod, count, is_over_quota(pod)));
        let mut demand = Demand::default();
        for (pod, count, is_over_quota) in waiting.chain(self.0.values().map(|(pod, _)| (&**pod, 1, true))) {
            let Some(sharing) = &pod.sharing else { continue };
            let (model, size) = smallest_matching(cluster, &sharing.request, settings)
                .unwrap_or(("none".into(), sharing.charged));
            let sums = if is_over_quota { &mut demand.over_quota } else { &mut demand.waiting };
            let sum = sums.entry((pod.namespace.clone(), model)).or_default();
            *sum = *sum + size * count as u64;
        }
        demand
    }
}

#[cfg(test)]
mod tests {
    use vramshare_shared::{
        api::{Amount, Request},
        synthetic::{self, SyntheticNode},
    };

    use super::*;

    #[test]
    fn a_controllers_retries_count_once_until_one_of_its_pods_is_created() {
        let mut cluster = Cluster::default();
        let cards = vec![("T4".into(), Mib::gib(15)), ("A100".into(), Mib::gib(40))];
        SyntheticNode { name: "a".into(), cpu_milli: 1, memory: Mib::new(1), max_pods: 9, cards }
            .add_to(&mut cluster);
        let pod = synthetic::pod("p", Default::default(), Some(Request::of(Amount::Memory(Mib::gib(20)))));
        let (pod, mut refused) = (Arc::new(PodFacts { namespace: "ml".into(), ..pod }), Refused::default());
        let at = |second| Timestamp::from_second(second).unwrap();
        (1..=3).for_each(|second| refused.note(&pod, at(second)));
        let wanted = HashMap::from([(("ml".into(), "A100".into()), Mib::gib(20))]);
        let demand = refused.demand(&cluster, &Settings::default(), at(4));
        assert_eq!(demand, Demand { over_quota: wanted.clone(), ..Default::default() });

        cluster.apply_pod(PodFacts { created: at(5), ..PodFacts::clone(&pod) });
        let demand = refused.demand(&cluster, &Settings::default(), at(6));
        assert_eq!(demand, Demand { waiting: wanted, ..Default::default() });
    }
}
