//! Following which of this node's cards NVIDIA's DRA driver offers, by its ResourceSlices.

use std::{collections::BTreeSet, pin::pin, time::Duration};

use futures::StreamExt;
use kube::{
    Api, Client,
    api::DynamicObject,
    discovery,
    runtime::{WatchStreamExt, reflector::store::Writer, watcher},
};
use serde_json::Value;
use tracing::{debug, warn};

use crate::state::SharedState;

const DRIVER: &str = "gpu.nvidia.com";
/// The API's versions come and go with the cluster's, so it is looked for again this often while it is missing.
const REDISCOVERY: Duration = Duration::from_secs(60);
/// Its place in [`crate::state::State::listed`].
const SLOT: usize = 4;

/// The agent serves only after the first answer, or the first failure.
pub async fn follow(node: String, client: Client, state: SharedState) {
    loop {
        if let Err(error) = watch(&node, &client, &state).await {
            debug!(%error, "the cluster serves no ResourceSlices");
        }
        state.set(|state| &mut state.listed[SLOT], true);
        tokio::time::sleep(REDISCOVERY).await;
    }
}

/// It returns once the API is gone.
async fn watch(node: &str, client: &Client, state: &SharedState) -> kube::Result<()> {
    let group = discovery::group(client, "resource.k8s.io").await?;
    let Some((resource, _)) = group.recommended_kind("ResourceSlice") else { return Ok(()) };
    let config = watcher::Config::default().fields(&format!("spec.nodeName={node},spec.driver={DRIVER}"));
    let api = Api::<DynamicObject>::all_with(client.clone(), &resource);
    let writer = Writer::new(resource);
    let slices = writer.as_reader();
    let mut events = pin!(watcher(api, config).default_backoff().reflect(writer));
    while let Some(event) = events.next().await {
        match event {
            Ok(watcher::Event::Init | watcher::Event::InitApply(_)) => continue,
            Ok(_) => state.set(
                |state| &mut state.offered_by_dra,
                slices.state().iter().flat_map(|it| uuids(&it.data)).collect(),
            ),
            Err(
                watcher::Error::InitialListFailed(kube::Error::Api(status))
                | watcher::Error::WatchStartFailed(kube::Error::Api(status)),
            ) if status.code == 404 => break,
            Err(error) => warn!(%error, "cannot watch ResourceSlices; retrying"),
        }
        state.set(|state| &mut state.listed[SLOT], true);
    }
    Ok(())
}

/// A slice that the driver would make on demand has no UUID yet, and takes its whole card with it.
fn uuids(slice: &Value) -> BTreeSet<String> {
    let uuid = |device: &Value| {
        // The version v1beta1 has one more level.
        let attributes = &device.get("basic").unwrap_or(device)["attributes"];
        ["uuid", "parentUUID"].iter().find_map(|name| attributes[name]["string"].as_str()).map(String::from)
    };
    slice["spec"]["devices"].as_array().into_iter().flatten().filter_map(uuid).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn cards_and_slices_are_read_in_every_version_of_the_api() {
        let devices = json!([
            {"attributes": {"uuid": {"string": "GPU-a"}}},
            {"basic": {"attributes": {"uuid": {"string": "MIG-b"}, "parentUUID": {"string": "GPU-b"}}}},
            {"attributes": {"parentUUID": {"string": "GPU-c"}}},
            {"name": "no-attributes"},
        ]);
        assert!(uuids(&json!({"spec": {"devices": devices}})).iter().eq(["GPU-a", "GPU-c", "MIG-b"]));
    }
}
