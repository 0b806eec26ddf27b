//! Working out which pod the kubelet is asking about.
//!
//! Allocate does not name the pod. But the kubelet admits one pod at a time, and lists it in the pod-resources API
//! before it calls. So the pod is the listed one that wants the resource, has not been admitted, and has calls
//! left to answer. A pod that the kubelet has just rejected looks the same until its status is written, so where
//! there are two, the agent waits. It never guesses.
//!
//! The list has names and no UIDs, and a kubelet that is behind can list a deleted pod whose name is in use again.
//! It works through the API server's events in order, so the order of binds and deletions tells the two apart.

use std::time::Instant;

use itertools::Itertools;

use crate::{
    proto::pod_resources::PodResources,
    state::{Answers, GpuContainer, LocalPod, Pods, Served},
};

#[derive(Debug, PartialEq)]
pub enum Finding<'a> {
    Pod(&'a str),
    /// It is this pod, unless the kubelet has just rejected it.
    UnlessRejected(&'a str),
    /// A listed pod that has been deleted, or has finished: before 1.31, a restarting kubelet admits those again.
    Ended,
    Nobody,
    Several(usize),
}

/// Each pod that the kubelet lists, with what the API server has under its name.
pub type Listing = Vec<(PodResources, Option<LocalPod>)>;

pub fn has_devices(listed: &PodResources, container: &GpuContainer) -> bool {
    let mut held = listed.containers.iter().filter(|it| it.name == container.name).flat_map(|it| &it.devices);
    held.any(|held| held.resource_name == container.served.resource())
}

/// Whether some regular container that wants the resource has none of it. Init containers are not listed.
fn lacks_devices(listed: &PodResources, pod: &LocalPod, served: Served) -> bool {
    pod.containers(served).any(|container| !container.is_init && !has_devices(listed, container))
}

pub fn could_be(listed: &PodResources, pod: &LocalPod, served: Served) -> bool {
    let only_inits =
        pod.containers(served).all(|container| container.is_init) && pod.containers(served).next().is_some();
    !pod.is_finished && (lacks_devices(listed, pod, served) || (only_inits && !pod.is_admitted))
}

fn has_calls_left(pod: &LocalPod, served: Served, answers: &Answers) -> bool {
    !answers.refused && answers.count(served) < pod.containers(served).count()
}

pub fn find(listing: &Listing, served: Served, answers: impl Fn(&str) -> Answers) -> Finding<'_> {
    let known = listing.iter().filter_map(|(listed, pod)| Some((listed, pod.as_ref()?)));
    // The first release also marked admitted pods as refused.
    let is_refused = |pod: &LocalPod| !pod.is_admitted && answers(&pod.uid).refused;
    let possible: Vec<_> =
        known.filter(|(listed, pod)| could_be(listed, pod, served) && !is_refused(pod)).collect();
    let mut new: Vec<_> = possible
        .iter()
        .map(|(_, pod)| *pod)
        .filter(|pod| !pod.is_admitted && has_calls_left(pod, served, &answers(&pod.uid)))
        .collect();
    new.sort_by_key(|pod| pod.arrived.bound);
    // While the kubelet admits `first`, it has not got to these deletions: it is listing the namesakes.
    let are_unreached = |first: &LocalPod, later: &[&LocalPod]| {
        later.iter().all(|pod| pod.arrived.namesake_deleted > Some(first.arrived.bound))
    };
    // A deleted pod that the kubelet has gone past was rejected, and no status will ever say so.
    while new.split_first().is_some_and(|(first, later)| first.is_deleted && !are_unreached(first, later)) {
        new.remove(0);
    }
    match &new[..] {
        [pod] => Finding::Pod(&pod.uid),
        [first, ..] if first.is_deleted => Finding::Pod(&first.uid),
        [first, later @ ..] if are_unreached(first, later) => Finding::UnlessRejected(&first.uid),
        [_, ..] => Finding::Several(new.len()),
        // A pod that was answered and has no devices is asked about again: the answer went to its deleted namesake,
        // or the kubelet lost it. For one that has run, a listed pod that is now deleted is the likelier subject.
        [] => {
            let any_deleted = listing.iter().any(|(_, pod)| pod.as_ref().is_none_or(|pod| pod.is_deleted));
            let again = possible.iter().filter(|(listed, pod)| {
                lacks_devices(listed, pod, served) && !(any_deleted && pod.is_admitted)
            });
            let mut pods = listing.iter().flat_map(|(_, pod)| pod);
            match again.map(|(_, pod)| &*pod.uid).at_most_one() {
                Ok(Some(uid)) => Finding::UnlessRejected(uid),
                Ok(None) if any_deleted => Finding::Ended,
                Ok(None) if pods.any(|pod| pod.is_finished && pod.containers(served).next().is_some()) => {
                    Finding::Ended
                }
                _ => Finding::Nobody,
            }
        }
    }
}

/// A listed name stands for the oldest pod of that name that the kubelet has yet to ask about, even a deleted one.
pub fn with_deleted_pods(
    mut listing: Listing,
    pods: &Pods,
    served: Served,
    answers: impl Fn(&str) -> Answers,
    now: Instant,
) -> Listing {
    for (listed, live) in &mut listing {
        let older = pods.queued(&listed.namespace, &listed.name, now).filter(|pod| {
            live.as_ref().is_none_or(|live| live.uid != pod.uid && live.arrived.bound > pod.arrived.bound)
                && could_be(listed, pod, served)
                && has_calls_left(pod, served, &answers(&pod.uid))
        });
        if let Some(oldest) = older.min_by_key(|pod| pod.arrived.bound) {
            *live = Some(LocalPod { is_deleted: true, arrived: pods.arrived(oldest), ..oldest.clone() });
        }
    }
    listing
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        decide::testing::{gib, pod},
        proto::pod_resources::{ContainerResources, container_resources::Devices},
        state::Arrived,
    };

    /// A listed pod with one GPU container.
    fn entry(
        name: &str,
        has_devices: bool,
        change: impl FnOnce(&mut LocalPod),
    ) -> (PodResources, Option<LocalPod>) {
        let devices =
            Vec::from_iter(has_devices.then(|| Devices { resource_name: Served::Share.resource().into() }));
        let containers = vec![ContainerResources { name: "main".into(), devices }];
        let mut pod = LocalPod { uid: name.into(), ..pod("p", gib(1)) };
        change(&mut pod);
        (PodResources { name: name.into(), namespace: "n".into(), containers }, Some(pod))
    }

    fn answers(uid: &str) -> Answers {
        let calls = uid.starts_with("served").then_some(("share".into(), 1)).into_iter().collect();
        Answers { calls, refused: uid == "refused", ..Default::default() }
    }

    #[test]
    fn a_running_pod_that_the_first_release_marked_as_refused_is_served_again() {
        let listing = vec![entry("refused", false, |pod| pod.is_admitted = true)];
        assert_eq!(find(&listing, Served::Share, answers), Finding::UnlessRejected("refused"));
    }

    #[test]
    fn the_new_pod_is_told_from_running_finished_served_and_refused_ones() {
        let listing = vec![
            entry("running", true, |pod| pod.is_admitted = true),
            entry("finished", false, |pod| pod.is_finished = true),
            entry("served, then rejected for CPU", false, |_| {}),
            entry("served, only its init container", false, |pod| pod.containers[0].is_init = true),
            entry("refused", false, |_| {}),
            entry("no GPU", false, |pod| pod.containers.clear()),
            entry("new", false, |_| {}),
        ];
        assert_eq!(find(&listing, Served::Share, answers), Finding::Pod("new"));
        assert_eq!(find(&listing, Served::Aliyun, answers), Finding::Nobody);
    }

    #[test]
    fn a_call_that_fits_only_a_finished_pod_is_for_that_pod() {
        let listing = vec![
            entry("running", true, |pod| pod.is_admitted = true),
            entry("done", false, |pod| pod.is_finished = true),
        ];
        assert_eq!(find(&listing, Served::Share, answers), Finding::Ended);
    }

    #[test]
    fn a_deleted_pod_is_the_subject_until_the_kubelet_is_seen_to_have_gone_past_it() {
        let listing = |namesake_deleted| {
            vec![
                entry("deleted", false, |pod| (pod.is_deleted, pod.arrived.bound) = (true, 10)),
                entry("later", false, |pod| pod.arrived = Arrived { bound: 30, namesake_deleted }),
            ]
        };
        assert_eq!(find(&listing(Some(20)), Served::Share, answers), Finding::Pod("deleted"));
        assert_eq!(find(&listing(None), Served::Share, answers), Finding::Pod("later"));
    }

    #[test]
    fn two_new_pods_are_not_guessed_between() {
        let listing = vec![entry("a", false, |_| {}), entry("b", false, |_| {})];
        assert_eq!(find(&listing, Served::Share, answers), Finding::Several(2));
    }

    #[test]
    fn a_listed_name_is_not_the_new_pod_until_the_kubelet_has_got_to_the_old_ones_deletion() {
        let arrived = |bound, namesake_deleted| {
            move |pod: &mut LocalPod| pod.arrived = Arrived { bound, namesake_deleted }
        };
        let listing = |deleted| {
            vec![
                entry("reused", false, arrived(30, Some(deleted))),
                entry("first", false, arrived(10, Some(5))),
            ]
        };
        assert_eq!(find(&listing(20), Served::Share, answers), Finding::UnlessRejected("first"));
        assert_eq!(find(&listing(8), Served::Share, answers), Finding::Several(2));
    }

    #[test]
    fn a_pod_that_has_run_is_answered_again_only_if_no_deleted_pod_could_be_meant() {
        let deleted = || (entry("deleted", false, |_| {}).0, None);
        let ran = || entry("served", false, |pod| pod.is_admitted = true);
        assert_eq!(find(&vec![ran()], Served::Share, answers), Finding::UnlessRejected("served"));
        assert_eq!(find(&vec![ran(), deleted()], Served::Share, answers), Finding::Ended);
        let answered_for_its_namesake = vec![entry("served", false, |_| {}), deleted()];
        assert_eq!(
            find(&answered_for_its_namesake, Served::Share, answers),
            Finding::UnlessRejected("served")
        );
    }
}
