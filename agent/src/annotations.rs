//! Correcting the annotations of pods that started elsewhere than they say. The reconciler does so too, but a running
//! pod must not wait for a leader.

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::ensure;
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tokio::time::{Instant, timeout};
use tracing::warn;
use vramshare_runtime::Backoff;
use vramshare_shared::api::{
    Decoded,
    annotations::{self, Annotations},
};

use crate::{
    decide::start::corrected_annotations,
    options::Options,
    state::{LocalPod, SharedState},
};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

/// Every survey changes the state, so a pod whose rest is over is soon looked at again.
pub async fn keep(options: Arc<Options>, client: Client, state: SharedState) {
    let mut changes = state.changes();
    // By UID, with the end of the pod's rest.
    let mut failing: HashMap<String, (Backoff, Instant)> = HashMap::new();
    while changes.changed().await.is_ok() {
        let wrong: Vec<_> = state.read(|state| {
            let corrected = |pod| corrected_annotations(state, &options.node_name, options.aliyun_unit, pod);
            state.pods.iter().filter_map(|pod| Some((corrected(pod)?, pod.clone()))).collect()
        });
        failing.retain(|uid, _| wrong.iter().any(|(_, pod)| pod.uid == *uid));
        for (wanted, pod) in wrong {
            if failing.get(&pod.uid).is_some_and(|(_, until)| Instant::now() < *until) {
                continue;
            }
            if let Err(error) = correct(&options, &client, &state, &pod, &wanted).await {
                let fresh =
                    || (Backoff::new(Duration::from_millis(100), Duration::from_secs(60)), Instant::now());
                let (backoff, until) = failing.entry(pod.uid.clone()).or_insert_with(fresh);
                if backoff.is_worth_logging() {
                    warn!(reservation = pod.id(), namespace = pod.namespace, pod = pod.name, %error, "cannot annotate a pod");
                }
                *until = Instant::now() + backoff.fail();
            }
        }
    }
}

/// Through the status subresource, which needs no right to change a spec.
async fn correct(
    options: &Options,
    client: &Client,
    state: &SharedState,
    pod: &LocalPod,
    wanted: &Annotations,
) -> anyhow::Result<()> {
    let patch =
        Patch::Merge(json!({"metadata": {"uid": pod.uid, "annotations": annotations::patch(wanted)}}));
    let pods = Api::<Decoded<Pod>>::namespaced(client.clone(), &pod.namespace);
    let written =
        timeout(REQUEST_TIMEOUT, pods.patch_status(&pod.name, &PatchParams::default(), &patch)).await??;
    let written = LocalPod::of(&written.object, options.aliyun_unit);
    ensure!(written.version > pod.version, "the API server left the pod as it was");
    state.update(|state| state.pods.observe(written));
    Ok(())
}
