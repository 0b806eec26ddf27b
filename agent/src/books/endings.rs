//! Knowing when a pod's memory is really free.
//!
//! The API server is not enough to go by. A force-deleted pod outlives its object, and a pod can be marked Failed
//! while it still runs. So a reservation is released only once the node has no process of that pod's.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, Instant},
};

use tokio::task::spawn_blocking;
use vramshare_shared::ledger::Reservation;

use crate::{node::Node, plugin::kubelet, pods::Standing, usage::pods_with_processes};

/// A pod that is deleted while it starts may get its first process a moment later.
const STARTUP: Duration = Duration::from_secs(1);
/// A finished pod's last processes go within moments. After this long, it is taken to be still running.
const LINGERING: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Stopping,
    /// The scheduler counts its memory as free, and must be told otherwise.
    Lingering,
    Gone,
}

#[derive(Default)]
pub struct Endings {
    /// By UID: since when the API server has had the pod as ended.
    since: HashMap<String, Instant>,
}

impl Endings {
    /// How far along each of these reservations' pods is, for those that have ended, by UID.
    pub async fn check(&mut self, node: &Node, started: &[Reservation]) -> HashMap<String, Ending> {
        let (ended, known) = node.read(|state| {
            let pods = started.iter().filter_map(|held| Some((held, held.pod.as_ref()?)));
            let ended = pods.filter_map(|(held, pod)| match state.pods.standing(&pod.uid) {
                Standing::Live | Standing::Terminating => None,
                standing => {
                    Some((held, pod, standing, state.pods.named(&held.namespace, &pod.name).is_some()))
                }
            });
            let ended: Vec<_> = ended.collect();
            let others = state.pods.iter().map(|pod| &pod.uid).filter(|_| !ended.is_empty());
            let known: HashSet<_> =
                others.chain(ended.iter().map(|(_, pod, ..)| &pod.uid)).cloned().collect();
            (ended, known)
        });
        self.since.retain(|uid, _| ended.iter().any(|(_, pod, ..)| pod.uid == *uid));
        if ended.is_empty() {
            return HashMap::new();
        }

        // A kubelet that has not yet heard of a deletion may still start the pod. One that is down cannot.
        let listed = match ended.iter().any(|(.., standing, _)| *standing == Standing::Vanished) {
            true => kubelet::list_pods(&node.options.pod_resources_socket).await.unwrap_or_default(),
            false => Vec::new(),
        };
        let Ok(running) = spawn_blocking(move || pods_with_processes(&known)).await else {
            return HashMap::new();
        };
        let endings = ended.into_iter().map(|(held, pod, standing, is_name_reused)| {
            let age = self.since.entry(pod.uid.clone()).or_insert_with(Instant::now).elapsed();
            let is_listed = !is_name_reused
                && listed.iter().any(|it| it.namespace == held.namespace && it.name == pod.name);
            let may_yet_start = standing == Standing::Vanished && (age < STARTUP || is_listed);
            let ending = match running.contains(&pod.uid) || may_yet_start {
                false => Ending::Gone,
                true if age >= LINGERING => Ending::Lingering,
                true if standing == Standing::Vanished && running.contains(&pod.uid) => Ending::Lingering,
                true => Ending::Stopping,
            };
            (pod.uid.clone(), ending)
        });
        endings.collect()
    }
}
