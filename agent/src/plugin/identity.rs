//! Working out which pod the kubelet is asking about.
//!
//! Allocate does not name the pod. But the kubelet admits one pod at a time, and lists it in the pod-resources API
//! before it calls. So the pod is the listed one that wants the resource, has not been admitted, and has calls
//! left to answer. A pod that the kubelet has just rejected looks the same until its status is written, so where
//! there are two, the agent waits. It never guesses.
//!
//! The list has names and no UIDs, and a kubelet that is behind can list a deleted pod whose name is in use again.
//! It works through the API server's events in order, so the order of binds and deletions tells the two apart.

use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use futures::future::try_join_all;
use itertools::Itertools;
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, api::ListParams};
use tokio::time::{Instant, sleep, timeout};

use super::kubelet::{self, ListedPod};
use crate::{
    books::{Answers, Books},
    node::Node,
    pods::{LocalPod, Served},
};

const READ_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_millis(100);
/// How long to wait, at most and at least, for the kubelet to write the status of the pods that it has rejected.
const AMBIGUITY: Duration = Duration::from_secs(8);
const SETTLE: Duration = Duration::from_secs(2);

#[derive(Debug, PartialEq)]
enum Finding<'a> {
    Pod(&'a str),
    /// It is this pod, unless the kubelet has just rejected it.
    UnlessRejected(&'a str),
    /// Before 1.31, a restarting kubelet admits finished pods again.
    Finished,
    /// One of the listed pods that have been deleted.
    Deleted,
    Nobody,
    Several(usize),
}

/// Each pod that the kubelet lists, with what the API server has under its name.
type Roll = Vec<(ListedPod, Option<LocalPod>)>;

/// Whether some regular container that wants the resource has none of it. Init containers are not listed.
fn lacks_devices(listed: &ListedPod, pod: &LocalPod, served: Served) -> bool {
    pod.calls(served).filter(|call| !call.is_init).any(|call| {
        let container = listed.containers.iter().find(|container| container.name == call.container);
        !container
            .is_some_and(|container| container.holdings.iter().any(|held| held.resource == served.resource()))
    })
}

fn could_be(listed: &ListedPod, pod: &LocalPod, served: Served) -> bool {
    let only_inits = pod.calls(served).all(|call| call.is_init) && pod.calls(served).next().is_some();
    !pod.is_finished && (lacks_devices(listed, pod, served) || (only_inits && !pod.is_admitted))
}

fn has_calls_left(pod: &LocalPod, served: Served, answers: &Answers) -> bool {
    !answers.refused
        && answers.calls.get(&served).is_none_or(|answered| *answered < pod.calls(served).count())
}

fn find(roll: &Roll, served: Served, answers: impl Fn(&str) -> Answers) -> Finding<'_> {
    let known = roll.iter().filter_map(|(listed, pod)| Some((listed, pod.as_ref()?)));
    let possible: Vec<_> =
        known.filter(|(listed, pod)| could_be(listed, pod, served) && !answers(&pod.uid).refused).collect();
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
            let any_deleted = roll.iter().any(|(_, pod)| pod.as_ref().is_none_or(|pod| pod.is_deleted));
            let again = possible.iter().filter(|(listed, pod)| {
                lacks_devices(listed, pod, served) && !(any_deleted && pod.is_admitted)
            });
            let mut pods = roll.iter().flat_map(|(_, pod)| pod);
            match again.map(|(_, pod)| &*pod.uid).at_most_one() {
                Ok(Some(uid)) => Finding::UnlessRejected(uid),
                Ok(None) if any_deleted => Finding::Deleted,
                Ok(None) if pods.any(|pod| pod.is_finished && pod.calls(served).next().is_some()) => {
                    Finding::Finished
                }
                _ => Finding::Nobody,
            }
        }
    }
}

/// `None` if it is enough to know that the pod has finished or been deleted.
pub async fn identify(
    node: &Node,
    books: &Books,
    served: Served,
    deadline: Instant,
) -> anyhow::Result<Option<LocalPod>> {
    let (began, mut is_thorough) = (Instant::now(), false);
    loop {
        let roll = timeout(READ_TIMEOUT, call_roll(node, served, is_thorough)).await;
        let roll = roll
            .unwrap_or_else(|late| Err(late.into()))
            .map(|roll| with_deleted_pods(roll, node, books, served));
        let pod = |uid: &str| {
            let mut pods = roll.iter().flatten().flat_map(|(_, pod)| pod);
            pods.find(|pod| pod.uid == uid).cloned().context("the pod is gone").map(Some)
        };
        let (problem, until) = match roll.as_ref().map(|roll| find(roll, served, |uid| books.answers(uid))) {
            Ok(Finding::Pod(uid)) => return pod(uid),
            Ok(Finding::UnlessRejected(uid)) if is_thorough && began.elapsed() >= SETTLE => return pod(uid),
            Ok(Finding::Nobody) if is_thorough => {
                bail!("cannot tell which pod is being admitted; create it again")
            }
            Ok(Finding::Finished | Finding::Deleted) if is_thorough => return Ok(None),
            Ok(Finding::Nobody | Finding::Finished | Finding::Deleted) => {
                is_thorough = true;
                continue;
            }
            Ok(Finding::UnlessRejected(_)) => {
                is_thorough = began.elapsed() >= SETTLE;
                (anyhow!("cannot tell which pod is being admitted"), deadline)
            }
            Ok(Finding::Several(pods)) => (
                anyhow!("cannot tell which of {pods} pods is being admitted; create it again"),
                deadline.min(began + AMBIGUITY),
            ),
            Err(error) => (anyhow!("cannot tell which pod is being admitted: {error:#}"), deadline),
        };
        if Instant::now() >= until {
            return Err(problem);
        }
        sleep(RETRY).await;
    }
}

/// A listed name stands for the oldest pod of that name that the kubelet has yet to ask about, even a deleted one.
fn with_deleted_pods(mut roll: Roll, node: &Node, books: &Books, served: Served) -> Roll {
    for (listed, live) in &mut roll {
        let mut older: Vec<_> = node.read(|state| {
            let queued = state.pods.queued(&listed.namespace, &listed.name);
            let deleted = queued.filter(|pod| {
                live.as_ref().is_none_or(|live| live.uid != pod.uid && live.arrived.bound > pod.arrived.bound)
            });
            deleted
                .map(|pod| LocalPod { is_deleted: true, arrived: state.pods.arrived(pod), ..pod.clone() })
                .collect()
        });
        older.retain(|pod| {
            could_be(listed, pod, served) && has_calls_left(pod, served, &books.answers(&pod.uid))
        });
        if let Some(oldest) = older.into_iter().min_by_key(|pod| pod.arrived.bound) {
            *live = Some(oldest);
        }
    }
    roll
}

/// Reads live the listed pods that matter. The cache rules the others out, unless `is_thorough`: it may have an
/// older pod of the same name.
async fn call_roll(node: &Node, served: Served, is_thorough: bool) -> anyhow::Result<Roll> {
    let listed = kubelet::list_pods(&node.options.pod_resources_socket).await?;
    let take = |pod: &Pod| {
        let pod = Some(LocalPod::of(pod, node.options.aliyun_unit)).filter(|pod| pod.node == node.name())?;
        node.update(|state| state.pods.observe(pod.clone()));
        Some(LocalPod { arrived: node.read(|state| state.pods.arrived(&pod)), ..pod })
    };
    if is_thorough {
        let all = Api::<Pod>::all(node.client.clone())
            .list(&ListParams::default().fields(&node.own_pods()))
            .await?;
        let all: Vec<_> = all.iter().filter_map(take).collect();
        let live = |listed: &ListedPod| {
            all.iter().find(|pod| pod.namespace == listed.namespace && pod.name == listed.name).cloned()
        };
        return Ok(listed
            .into_iter()
            .map(|listed| (live(&listed), listed))
            .map(|(pod, listed)| (listed, pod))
            .collect());
    }
    let entries = listed.into_iter().map(async |listed| {
        let cached = node.read(|state| state.pods.named(&listed.namespace, &listed.name).cloned());
        if cached.as_ref().is_some_and(|pod| !could_be(&listed, pod, served)) {
            return Ok((listed, cached));
        }
        let live =
            Api::<Pod>::namespaced(node.client.clone(), &listed.namespace).get_opt(&listed.name).await?;
        anyhow::Ok((listed, live.as_ref().and_then(take)))
    });
    try_join_all(entries).await
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        plugin::proto::pod_resources::listed_pod::{Container, Holding},
        pods::{Arrived, Call},
    };

    /// A listed pod with one GPU container.
    fn entry(
        name: &str,
        has_devices: bool,
        change: impl FnOnce(&mut LocalPod),
    ) -> (ListedPod, Option<LocalPod>) {
        let holdings =
            has_devices.then(|| Holding { resource: Served::Share.resource().into() }).into_iter().collect();
        let containers = vec![Container { name: "c".into(), holdings }];
        let call =
            Call { served: Served::Share, container: "c".into(), is_init: false, sets_jax_fraction: false };
        let mut pod = LocalPod { uid: name.into(), calls: vec![call], ..Default::default() };
        change(&mut pod);
        (ListedPod { name: name.into(), namespace: "n".into(), containers }, Some(pod))
    }

    fn answers(uid: &str) -> Answers {
        let calls = uid.starts_with("served").then_some((Served::Share, 1)).into_iter().collect();
        Answers { calls, refused: uid == "refused" }
    }

    #[test]
    fn the_new_pod_is_told_from_running_finished_served_and_refused_ones() {
        let roll = vec![
            entry("running", true, |pod| pod.is_admitted = true),
            entry("finished", false, |pod| pod.is_finished = true),
            entry("served, then rejected for CPU", false, |_| {}),
            entry("served, only its init container", false, |pod| pod.calls[0].is_init = true),
            entry("refused", false, |_| {}),
            entry("no GPU", false, |pod| pod.calls.clear()),
            entry("new", false, |_| {}),
        ];
        assert_eq!(find(&roll, Served::Share, answers), Finding::Pod("new"));
        assert_eq!(find(&roll, Served::Aliyun, answers), Finding::Nobody);
    }

    #[test]
    fn a_call_that_fits_only_a_finished_pod_is_for_that_pod() {
        let roll = vec![
            entry("running", true, |pod| pod.is_admitted = true),
            entry("done", false, |pod| pod.is_finished = true),
        ];
        assert_eq!(find(&roll, Served::Share, answers), Finding::Finished);
    }

    #[test]
    fn a_deleted_pod_is_the_subject_until_the_kubelet_is_seen_to_have_gone_past_it() {
        let roll = |namesake_deleted| {
            vec![
                entry("deleted", false, |pod| (pod.is_deleted, pod.arrived.bound) = (true, 10)),
                entry("later", false, |pod| pod.arrived = Arrived { bound: 30, namesake_deleted }),
            ]
        };
        assert_eq!(find(&roll(Some(20)), Served::Share, answers), Finding::Pod("deleted"));
        assert_eq!(find(&roll(None), Served::Share, answers), Finding::Pod("later"));
    }

    #[test]
    fn two_new_pods_are_not_guessed_between() {
        let roll = vec![entry("a", false, |_| {}), entry("b", false, |_| {})];
        assert_eq!(find(&roll, Served::Share, answers), Finding::Several(2));
    }

    #[test]
    fn a_listed_name_is_not_the_new_pod_until_the_kubelet_has_got_to_the_old_ones_deletion() {
        let arrived = |bound, namesake_deleted| {
            move |pod: &mut LocalPod| pod.arrived = Arrived { bound, namesake_deleted }
        };
        let roll = |deleted| {
            vec![
                entry("reused", false, arrived(30, Some(deleted))),
                entry("first", false, arrived(10, Some(5))),
            ]
        };
        assert_eq!(find(&roll(20), Served::Share, answers), Finding::UnlessRejected("first"));
        assert_eq!(find(&roll(8), Served::Share, answers), Finding::Several(2));
    }

    #[test]
    fn a_pod_that_has_run_is_answered_again_only_if_no_deleted_pod_could_be_meant() {
        let deleted = || (entry("deleted", false, |_| {}).0, None);
        let ran = || entry("served", false, |pod| pod.is_admitted = true);
        assert_eq!(find(&vec![ran()], Served::Share, answers), Finding::UnlessRejected("served"));
        assert_eq!(find(&vec![ran(), deleted()], Served::Share, answers), Finding::Deleted);
        let answered_for_its_namesake = vec![entry("served", false, |_| {}), deleted()];
        assert_eq!(
            find(&answered_for_its_namesake, Served::Share, answers),
            Finding::UnlessRejected("served")
        );
    }
}
