//! The ledger: one `GpuNode` for each node, listing its cards and what is reserved on them.
//!
//! Every write is a compare-and-swap on `resourceVersion`, so etcd arbitrates between the writers and there is no
//! lock to leak. The webhook adds reservations and may drop those that have not started; the agent owns the cards
//! and every started reservation. A write costs more the larger the object is, so entries are kept small, and
//! usage and heartbeats stay out.

mod fit;
mod links;
mod reservation;
mod start;

use std::collections::BTreeSet;

use itertools::Itertools;
use k8s_openapi::{
    apiextensions_apiserver::pkg::apis::apiextensions::v1::{
        CustomResourceDefinition, JSONSchemaProps, JSONSchemaPropsOrArray, JSONSchemaPropsOrBool,
    },
    apimachinery::pkg::apis::meta::v1::{ManagedFieldsEntry, MicroTime},
};
use kube_core::CustomResourceExt;
use kube_derive::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::{
    fit::{Shortfall, choose_cards, fits},
    reservation::{PodRef, Reservation, Shares, Violation, ViolationKind},
    start::{Arrival, Started},
};
use crate::{Mib, Unit};

/// A node's cards, and the memory reserved on them.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "vramshare.io",
    version = "v1alpha1",
    kind = "GpuNode",
    doc = "The ledger of one node: its GPU cards, and the memory reserved on them.",
    status = "Summary",
    derive = "PartialEq",
    crates(kube_core = "::kube_core"),
    printcolumn = r#"{"name":"Agent","type":"string","jsonPath":".spec.agent.state"}"#,
    printcolumn = r#"{"name":"Cards","type":"string","jsonPath":".status.cards"}"#,
    printcolumn = r#"{"name":"Model","type":"string","jsonPath":".status.models"}"#,
    printcolumn = r#"{"name":"Capacity","type":"string","jsonPath":".status.capacity"}"#,
    printcolumn = r#"{"name":"Booked","type":"string","jsonPath":".status.booked"}"#,
    printcolumn = r#"{"name":"Largest-Free","type":"string","jsonPath":".status.largestFree"}"#,
    printcolumn = r#"{"name":"Pods","type":"integer","jsonPath":".status.pods"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name":"Message","type":"string","jsonPath":".spec.agent.message","priority":1}"#
)]
#[serde(rename_all = "camelCase")]
pub struct GpuNodeSpec {
    pub agent: Agent,
    /// The cards that the agent shares.
    #[serde(default)]
    pub cards: Vec<Card>,
    /// The UUIDs of cards that an operator has closed to new pods.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    #[schemars(with = "Vec<String>")]
    pub cordoned: BTreeSet<String>,
    #[serde(default)]
    pub reservations: Vec<Reservation>,
}

/// What the node's agent last said of itself.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Agent {
    pub state: AgentState,
    /// Why the node takes no pods, or a warning.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// When the agent last registered with the kubelet.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub registered_at: Option<MicroTime>,
    /// What one of aliyun.com/gpu-mem means on this node.
    #[serde(default)]
    pub aliyun_unit: Unit,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum AgentState {
    #[default]
    Starting,
    Serving,
    NoDriver,
    NoCards,
    WaitingForOldPlugin,
    Stopped,
}

/// A physical GPU.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Card {
    pub uuid: String,
    /// The index that nvidia-smi shows. It can shift, so nothing is booked by it.
    pub index: u32,
    /// The N of /dev/nvidiaN.
    pub minor: u32,
    pub model: String,
    pub total_mib: Mib,
    /// The total, less the driver's reserved memory and the headroom.
    pub capacity_mib: Mib,
    /// Held by processes outside any sharing pod, and therefore not handed out.
    #[serde(default, skip_serializing_if = "Mib::is_zero")]
    pub outside_mib: Mib,
    /// Why the card is withdrawn, if it is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fault: Option<String>,
    /// How well it is connected to each card of this list, in order and with spaces between: 1 to 6 over PCIe,
    /// above 10 over NVLink.
    #[serde(default, skip_serializing_if = "Vec::is_empty", with = "links")]
    #[schemars(with = "String")]
    pub links: Vec<u8>,
}

/// Totals for `kubectl get`, derived from the spec on every write.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Summary {
    /// Cards in service, over all cards.
    pub cards: String,
    pub models: String,
    pub capacity: String,
    pub booked: String,
    pub largest_free: String,
    pub pods: u32,
}

/// The kubelet takes a plugin's device list in one message of at most 4 MiB, and each takes 61 bytes.
const MAX_ALIYUN_DEVICES: u64 = 68_750;

impl GpuNodeSpec {
    pub fn card(&self, uuid: &str) -> Option<&Card> {
        self.cards.iter().find(|card| card.uuid == uuid)
    }

    pub fn reservation(&self, id: &str) -> Option<&Reservation> {
        self.reservations.iter().find(|reservation| reservation.id == id)
    }

    pub fn in_service(&self, card: &Card) -> bool {
        card.fault.is_none() && !self.cordoned.contains(&card.uuid)
    }

    pub fn booked(&self, card: &Card) -> Mib {
        self.reservations.iter().map(|reservation| reservation.on(&card.uuid)).sum()
    }

    /// The room on each card, in order.
    pub fn rooms(&self) -> Vec<Room> {
        self.rooms_beside(&self.reservations)
    }

    /// The room on each card if these were the only reservations.
    pub fn rooms_beside<'a>(
        &self,
        reservations: impl IntoIterator<Item = &'a Reservation> + Clone,
    ) -> Vec<Room> {
        let room = |card: &Card| {
            let booked: Mib = reservations.clone().into_iter().map(|held| held.on(&card.uuid)).sum();
            let in_service = self.in_service(card);
            Room {
                capacity: card.capacity_mib,
                free: if in_service { card.capacity_mib - card.outside_mib - booked } else { Mib::ZERO },
                // A display server's few MiB should not keep a card from being handed out whole.
                idle: in_service && booked.is_zero() && card.outside_mib * 20 <= card.capacity_mib,
            }
        };
        self.cards.iter().map(room).collect()
    }

    /// The node's `aliyun.com/gpu-mem`, as Aliyun's plugin would show it.
    pub fn aliyun_units(&self) -> u64 {
        self.cards.iter().map(|card| self.agent.aliyun_unit.count(card.total_mib)).sum()
    }

    /// Whether the agent serves `aliyun.com/gpu-mem` as devices. Otherwise the reconciler publishes it.
    pub fn serves_aliyun_devices(&self) -> bool {
        self.aliyun_units() <= MAX_ALIYUN_DEVICES
    }
}

/// What one card can still give.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Room {
    pub capacity: Mib,
    pub free: Mib,
    /// Whether it can be held alone.
    pub idle: bool,
}

impl GpuNode {
    /// The CRD. Its status is no subresource, so that one write covers the spec and the totals.
    pub fn definition() -> CustomResourceDefinition {
        let mut definition = Self::crd();
        for version in &mut definition.spec.versions {
            version.subresources = None;
            version
                .schema
                .iter_mut()
                .flat_map(|schema| &mut schema.open_api_v3_schema)
                .for_each(use_signed_formats);
        }
        definition
    }

    /// Readies a changed ledger for writing.
    pub fn sealed(mut self) -> Self {
        let spec = &self.spec;
        let in_service = spec.cards.iter().filter(|card| spec.in_service(card)).count();
        self.status = Some(Summary {
            cards: format!("{in_service}/{}", spec.cards.len()),
            models: spec.cards.iter().map(|card| &card.model).unique().join(", "),
            capacity: spec.cards.iter().map(|card| card.capacity_mib).sum::<Mib>().to_string(),
            booked: spec.reservations.iter().map(Reservation::total).sum::<Mib>().to_string(),
            largest_free: spec.rooms().iter().map(|room| room.free).max().unwrap_or_default().to_string(),
            pods: spec.reservations.len() as u32,
        });
        // One empty entry turns field tracking off. Nobody applies a ledger, and tracking slows every write.
        self.metadata.managed_fields = Some(vec![ManagedFieldsEntry::default()]);
        self
    }
}

/// The API server knows no unsigned formats, and warns of each at install.
fn use_signed_formats(schema: &mut JSONSchemaProps) {
    if schema.type_.as_deref() == Some("integer") {
        schema.format = Some("int64".into());
    }
    schema.properties.iter_mut().flat_map(|fields| fields.values_mut()).for_each(use_signed_formats);
    if let Some(JSONSchemaPropsOrArray::Schema(item)) = &mut schema.items {
        use_signed_formats(item);
    }
    if let Some(JSONSchemaPropsOrBool::Schema(value)) = &mut schema.additional_properties {
        use_signed_formats(value);
    }
}
