//! What the containers were given, by the kubelet's checkpoint. No API tells that.
//!
//! The file is the kubelet's own affair, so one that cannot be read only leaves the agent with weaker evidence.

use std::{
    collections::{BTreeMap, HashMap},
    fs,
    path::Path,
};

use k8s_openapi::ByteString;
use prost::Message;
use serde::Deserialize;
use vramshare_shared::names::{PREFIX, env, resource};

use crate::proto::device_plugin::ContainerAllocateResponse;

const FILE: &str = "kubelet_internal_checkpoint";

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Checkpoint {
    data: Data,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Data {
    pod_device_entries: Option<Vec<Entry>>,
}

#[derive(Deserialize)]
struct Entry {
    #[serde(rename = "PodUID")]
    uid: String,
    #[serde(rename = "ContainerName", default)]
    container: String,
    #[serde(rename = "ResourceName", default)]
    resource: String,
    /// By NUMA node.
    #[serde(rename = "DeviceIDs")]
    devices: Option<HashMap<String, Vec<String>>>,
    #[serde(rename = "AllocResp")]
    answer: Option<ByteString>,
}

impl Entry {
    fn answer(&self) -> anyhow::Result<ContainerAllocateResponse> {
        Ok(ContainerAllocateResponse::decode(self.answer.as_ref().map_or(&[][..], |bytes| &bytes.0))?)
    }

    /// The UUIDs or NVML indexes that the runtime was told.
    fn cards(&self) -> anyhow::Result<Vec<String>> {
        let variables = self.answer()?.envs;
        let list = variables.get(env::UUIDS).or(variables.get(env::VISIBLE_DEVICES));
        Ok(list.iter().flat_map(|list| list.split(',')).map(String::from).collect())
    }
}

fn entries(device_plugin_dir: &Path) -> anyhow::Result<Vec<Entry>> {
    let checkpoint: Checkpoint = serde_json::from_slice(&fs::read(device_plugin_dir.join(FILE))?)?;
    Ok(checkpoint.data.pod_device_entries.unwrap_or_default())
}

/// By device ID, the UID of the pod that holds it. A pod that has ended is listed until the next one gets a device.
pub fn holders(device_plugin_dir: &Path, resource: &str) -> anyhow::Result<BTreeMap<String, String>> {
    let mut holders = BTreeMap::new();
    for entry in entries(device_plugin_dir)?.into_iter().filter(|entry| entry.resource == resource) {
        let devices = entry.devices.unwrap_or_default().into_values().flatten();
        holders.extend(devices.map(|id| (id, entry.uid.clone())));
    }
    Ok(holders)
}

/// By pod UID, the UUIDs or NVML indexes that the runtime was told.
pub fn given_cards(device_plugin_dir: &Path) -> anyhow::Result<HashMap<String, Vec<String>>> {
    let mut given: HashMap<_, Vec<_>> = HashMap::new();
    for entry in entries(device_plugin_dir)? {
        given.entry(entry.uid.clone()).or_default().extend(entry.cards()?);
    }
    Ok(given)
}

/// The same for other plugins' resources, and with their device IDs.
pub fn given_by_others(device_plugin_dir: &Path) -> anyhow::Result<HashMap<String, Vec<String>>> {
    let is_ours =
        |entry: &Entry| entry.resource.starts_with(PREFIX) || entry.resource == resource::ALIYUN_MEM;
    let mut given: HashMap<_, Vec<_>> = HashMap::new();
    for entry in entries(device_plugin_dir)?.into_iter().filter(|entry| !is_ours(entry)) {
        let cards = entry.cards()?;
        let devices = entry.devices.unwrap_or_default().into_values().flatten();
        given.entry(entry.uid).or_default().extend(devices.chain(cards));
    }
    Ok(given)
}

/// The name of the container that mounts this folder of the node.
pub fn container_with(device_plugin_dir: &Path, folder: &Path) -> Option<String> {
    let mounts_it = |entry: &Entry| {
        entry
            .answer()
            .is_ok_and(|answer| answer.mounts.iter().any(|mount| folder == Path::new(&mount.host_path)))
    };
    entries(device_plugin_dir).ok()?.into_iter().find(mounts_it).map(|entry| entry.container)
}
