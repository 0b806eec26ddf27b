//! Noticing other device plugins that serve the same cards. [`crate::dra`] does the same for NVIDIA's DRA driver.

use std::{path::Path, sync::Arc, time::Duration};

use itertools::Itertools;
use tokio::net::UnixStream;
use vramshare_shared::{
    api::Card,
    names::{PREFIX, annotation, resource},
    text::quote,
};

use crate::{
    decide::overuse::names_card,
    host::kubelet,
    options::Options,
    proto::pod_resources::ContainerDevices,
    state::{SharedState, State},
};

const ALIYUN_SOCKET: &str = "aliyungpushare.sock";
const PERIOD: Duration = Duration::from_secs(5);

/// The kubelet keeps one plugin for each resource, so the agent must not register while Aliyun's is alive.
pub async fn aliyun_is_alive(folder: &Path) -> bool {
    UnixStream::connect(folder.join(ALIYUN_SOCKET)).await.is_ok()
}

/// Two plugins would each hand out the same memory. Which is to give way is the operator's choice.
pub async fn watch(options: Arc<Options>, state: SharedState) {
    loop {
        if let Some(offers) = others_offers(&options).await {
            let clash = state.read(|state| clash(&options, state, &offers));
            state.set(|state| &mut state.clash, clash);
            let ids = offers
                .iter()
                .filter(|offer| offer.resource_name.starts_with("nvidia.com/"))
                .flat_map(|it| &it.device_ids);
            // GKE's plugin names a slice as in nvidia0/gi1.
            let slices =
                ids.filter(|id| id.starts_with("MIG-") || id.contains("/gi")).cloned().sorted().collect();
            state.set(|state| &mut state.slices_of_others, slices);
            let serves_cards = offers.iter().any(|offer| offer.resource_name == resource::NVIDIA_GPU);
            state.set(|state| &mut state.nvidia_plugin, serves_cards);
        }
        tokio::time::sleep(PERIOD).await;
    }
}

/// `None` if the kubelet does not answer.
async fn others_offers(options: &Options) -> Option<Vec<ContainerDevices>> {
    // The list of devices can be megabytes long, so it is not asked for on a node with no other plugin.
    let mut names = std::fs::read_dir(&options.device_plugin_dir)
        .ok()?
        .flatten()
        .flat_map(|file| file.file_name().into_string());
    if !names.any(|name| {
        name.ends_with(".sock") && name != kubelet::SOCKET && !name.starts_with(kubelet::OUR_SOCKETS)
    }) {
        return Some(Vec::new());
    }
    let mut offers = kubelet::list_devices(&options.pod_resources_socket).await.ok()?;
    offers.retain(|offer| {
        !offer.resource_name.starts_with(PREFIX) && offer.resource_name != resource::ALIYUN_MEM
    });
    Some(offers)
}

fn clash(options: &Options, state: &State, offers: &[ContainerDevices]) -> Option<String> {
    let rival = |card: &Card| {
        let serving = offers.iter().filter(|offer| offer.device_ids.iter().any(|id| names_card(id, card)));
        serving.map(|offer| &offer.resource_name).min()
    };
    let shared = state
        .shared_cards()
        .filter(|card| card.slice.is_none())
        .filter_map(|card| Some((card.index, rival(card)?)))
        .collect_vec();
    let (_, resource) = shared.first()?;
    let indexes = shared.iter().map(|(index, _)| index).join(",");
    Some(format!(
        "another device plugin serves card {indexes} as {}; turn it off on this node, or leave those cards to \
         it with: kubectl annotate node {} {}={indexes}",
        quote(resource),
        options.node_name,
        annotation::EXCLUDE_CARDS
    ))
}
