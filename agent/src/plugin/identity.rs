//! Working out which pod the kubelet is asking about.
//!
//! Allocate does not name the pod. But the kubelet admits one pod at a time, and lists it in the pod-resources API
//! before it calls. So the pod is the listed one that wants the resource, has not been admitted, and has calls
//! left to answer. A pod that the kubelet has just rejected looks the same until its status is written, so where
//! there are two, the agent waits. It never guesses.

use std::time::Duration;

use anyhow::{anyhow, bail};
use futures::future::try_join_all;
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
/// How long to wait for the kubelet to write the status of the pods that it has rejected.
const AMBIGUITY: Duration = Duration::from_secs(8);
const BEFORE_REPEAT: Duration = Duration::from_secs(1);

#[derive(Debug, PartialEq)]
enum Finding<'a> {
    Pod(&'a str),
    /// No new pod fits, but this one, which was answered before, has no devices: the kubelet has lost the answer.
    Repeat(&'a str),
    Nobody,
    Several(Vec<&'a str>),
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

fn find(roll: &Roll, served: Served, answers: impl Fn(&str) -> Answers) -> Finding<'_> {
    let known = roll.iter().filter_map(|(listed, pod)| Some((listed, pod.as_ref()?)));
    let possible: Vec<_> =
        known.filter(|(listed, pod)| could_be(listed, pod, served) && !answers(&pod.uid).refused).collect();
    let has_calls_left =
        |pod: &LocalPod| answers(&pod.uid).calls.get(&served).is_none_or(|n| *n < pod.calls(served).count());
    let new: Vec<_> = possible
        .iter()
        .filter(|(_, pod)| !pod.is_admitted && has_calls_left(pod))
        .map(|(_, pod)| &*pod.uid)
        .collect();
    // A listed pod that the API server no longer has could be the one that the kubelet means.
    let all_known = roll.iter().all(|(_, pod)| pod.is_some());
    match (&new[..], &possible[..]) {
        ([uid], _) => Finding::Pod(uid),
        ([], [(listed, pod)]) if all_known && lacks_devices(listed, pod, served) => Finding::Repeat(&pod.uid),
        ([], _) => Finding::Nobody,
        _ => Finding::Several(new),
    }
}

pub async fn identify(
    node: &Node,
    books: &Books,
    served: Served,
    deadline: Instant,
) -> anyhow::Result<LocalPod> {
    let (began, mut is_thorough) = (Instant::now(), false);
    loop {
        let roll = timeout(READ_TIMEOUT, call_roll(node, served, is_thorough))
            .await
            .unwrap_or_else(|late| Err(late.into()));
        let (problem, until) = match &roll {
            Err(error) => (anyhow!("cannot tell which pod is being admitted: {error:#}"), deadline),
            Ok(roll) => {
                let pod =
                    |uid: &str| roll.iter().flat_map(|(_, pod)| pod).find(|pod| pod.uid == uid).cloned();
                match find(roll, served, |uid| books.answers(uid)) {
                    Finding::Pod(uid) => return pod(uid).ok_or_else(|| anyhow!("the pod is gone")),
                    Finding::Repeat(uid) if is_thorough && began.elapsed() >= BEFORE_REPEAT => {
                        return pod(uid).ok_or_else(|| anyhow!("the pod is gone"));
                    }
                    Finding::Nobody if is_thorough => {
                        bail!("the pod that is being admitted has been deleted")
                    }
                    Finding::Repeat(_) | Finding::Nobody => {
                        is_thorough = true;
                        (anyhow!("cannot tell which pod is being admitted"), deadline)
                    }
                    Finding::Several(uids) => {
                        let problem = anyhow!(
                            "cannot tell which of {} pods is being admitted; create it again",
                            uids.len()
                        );
                        (problem, deadline.min(began + AMBIGUITY))
                    }
                }
            }
        };
        if Instant::now() >= until {
            return Err(problem);
        }
        sleep(RETRY).await;
    }
}

/// Reads live the listed pods that matter. The cache rules the others out, unless `is_thorough`: it may have an
/// older pod of the same name.
async fn call_roll(node: &Node, served: Served, is_thorough: bool) -> anyhow::Result<Roll> {
    let listed = kubelet::list_pods(&node.options.pod_resources_socket).await?;
    let take = |pod: &Pod| {
        let pod = Some(LocalPod::of(pod, node.options.aliyun_unit)).filter(|pod| pod.node == node.name())?;
        node.update(|state| state.pods.observe(pod.clone()));
        Some(pod)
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
        pods::Call,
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
    fn two_new_pods_are_not_guessed_between() {
        let roll = vec![entry("a", false, |_| {}), entry("b", false, |_| {})];
        assert_eq!(find(&roll, Served::Share, answers), Finding::Several(vec!["a", "b"]));
    }

    #[test]
    fn an_answer_is_repeated_only_if_no_deleted_pod_could_be_meant() {
        let mut roll = vec![entry("served", false, |_| {})];
        assert_eq!(find(&roll, Served::Share, answers), Finding::Repeat("served"));
        roll.push((entry("deleted", false, |_| {}).0, None));
        assert_eq!(find(&roll, Served::Share, answers), Finding::Nobody);
    }
}
