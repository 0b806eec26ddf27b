//! Asking the kubelet and the API server until [`identify::find`] can tell which pod is meant.

use std::time::Duration;

use anyhow::{anyhow, bail};
use futures::future::try_join_all;
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, api::ListParams};
use tokio::time::{Instant, sleep, timeout_at};
use vramshare_runtime::Backoff;
use vramshare_shared::api::Decoded;

use super::Allocator;
use crate::{
    decide::identify::{self, Finding, Listing},
    host::kubelet,
    proto::pod_resources::PodResources,
    state::{LocalPod, Served},
};

const READ_TIMEOUT: Duration = Duration::from_secs(5);
/// How long to wait, at most and at least, for the kubelet to write the status of the pods that it has rejected.
const AMBIGUITY: Duration = Duration::from_secs(8);
const SETTLE: Duration = Duration::from_secs(2);

impl Allocator {
    /// `None` if it is enough to know that the pod has finished or been deleted.
    pub(super) async fn identify(
        &self,
        served: Served,
        deadline: Instant,
    ) -> anyhow::Result<Option<(PodResources, LocalPod)>> {
        let (began, mut is_thorough) = (Instant::now(), false);
        let first_pause = Duration::from_millis(50);
        let (mut doubts, mut errors) = (
            Backoff::new(first_pause, Duration::from_millis(400)),
            Backoff::new(first_pause, Duration::from_secs(3)),
        );
        let answers = |uid: &str| self.record.read(|record| record.answers_to(uid));
        loop {
            let listing =
                timeout_at(deadline.min(Instant::now() + READ_TIMEOUT), self.list(served, is_thorough)).await;
            let listing = listing.unwrap_or_else(|late| Err(late.into())).map(|listing| {
                let now = Instant::now().into_std();
                self.state
                    .read(|state| identify::with_deleted_pods(listing, &state.pods, served, answers, now))
            });
            let entry = |uid: &str| {
                let mut entries =
                    listing.iter().flatten().filter_map(|(listed, pod)| Some((listed, pod.as_ref()?)));
                Ok(entries.find(|(_, pod)| pod.uid == uid).map(|(listed, pod)| (listed.clone(), pod.clone())))
            };
            let (problem, until, pause) = match listing
                .as_ref()
                .map(|listing| identify::find(listing, served, answers))
            {
                Ok(Finding::Pod(uid)) => return entry(uid),
                Ok(Finding::UnlessRejected(uid)) if is_thorough && began.elapsed() >= SETTLE => {
                    return entry(uid);
                }
                Ok(Finding::Nobody) if is_thorough => {
                    bail!("cannot tell which pod is being admitted; create it again")
                }
                Ok(Finding::Ended) if is_thorough => return Ok(None),
                Ok(Finding::Nobody | Finding::Ended) => {
                    is_thorough = true;
                    continue;
                }
                Ok(Finding::UnlessRejected(_)) => {
                    is_thorough = began.elapsed() >= SETTLE;
                    (anyhow!("cannot tell which pod is being admitted"), deadline, doubts.fail())
                }
                Ok(Finding::Several(pods)) => (
                    anyhow!("cannot tell which of {pods} pods is being admitted; create it again"),
                    deadline.min(began + AMBIGUITY),
                    doubts.fail(),
                ),
                Err(error) => {
                    (anyhow!("cannot tell which pod is being admitted: {error:#}"), deadline, errors.fail())
                }
            };
            if Instant::now() + pause >= until {
                return Err(problem);
            }
            sleep(pause).await;
        }
    }

    /// Reads live the listed pods that matter. The cache rules the others out, unless `is_thorough`: it may have an
    /// older pod of the same name.
    async fn list(&self, served: Served, is_thorough: bool) -> anyhow::Result<Listing> {
        let listed = kubelet::list_pods(&self.options.pod_resources_socket).await?;
        if is_thorough {
            let own = ListParams::default().fields(&self.options.own_pods());
            let all = Api::<Decoded<Pod>>::all(self.client.clone()).list(&own).await?;
            let all: Vec<_> = all.iter().filter_map(|pod| self.observe(pod)).collect();
            let with_pod = |listed: PodResources| {
                let pod = all
                    .iter()
                    .find(|pod| pod.namespace == listed.namespace && pod.name == listed.name)
                    .cloned();
                (listed, pod)
            };
            return Ok(listed.into_iter().map(with_pod).collect());
        }
        let entries = listed.into_iter().map(async |listed| {
            let cached = self.state.read(|state| state.pods.named(&listed.namespace, &listed.name).cloned());
            if cached.as_ref().is_some_and(|pod| !identify::could_be(&listed, pod, served)) {
                return Ok((listed, cached));
            }
            let live = Api::namespaced(self.client.clone(), &listed.namespace).get_opt(&listed.name).await?;
            anyhow::Ok((listed, live.and_then(|pod| self.observe(&pod))))
        });
        try_join_all(entries).await
    }

    /// Takes a pod that was read live into the state, unless it is on another node.
    fn observe(&self, pod: &Decoded<Pod>) -> Option<LocalPod> {
        let pod = Some(LocalPod::read(&pod.object, &self.options))
            .filter(|pod| pod.node == self.options.node_name)?;
        self.state.update(|state| state.pods.observe(pod.clone()));
        Some(LocalPod { arrived: self.state.read(|state| state.pods.arrived(&pod)), ..pod })
    }
}
