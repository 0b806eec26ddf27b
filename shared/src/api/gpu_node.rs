//! The `GpuNode`: one for each node, listing its cards and what is reserved on them.
//!
//! A write costs more the larger the object is, so entries are kept small, and usage and heartbeats stay out.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube_derive::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    card::Card,
    claim::{CardClaim, ClaimPause},
    reservation::{Reservation, Stray},
    unknown::{UnknownFields, UnknownValue},
};
use crate::Unit;

/// A node's cards, and the memory reserved on them.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "vramshare.io",
    version = "v1alpha1",
    kind = "GpuNode",
    doc = "The ledger of one node: its GPU cards, and the memory reserved on them.",
    status = "Summary",
    derive = "Default",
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
#[schemars(extend("x-kubernetes-preserve-unknown-fields" = true))]
pub struct GpuNodeSpec {
    pub agent: Agent,
    /// The cards that the agent shares.
    #[serde(default)]
    pub cards: Vec<Card>,
    /// The UUIDs of cards that an operator has closed to new pods.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    #[schemars(with = "Vec<String>")]
    pub cordoned: BTreeSet<String>,
    /// Why they were closed, by UUID, where the operator said.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub cordon_reasons: BTreeMap<String, String>,
    #[serde(default)]
    pub reservations: Vec<Reservation>,
    /// The waiting pods for which cards are being emptied.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub claims: Vec<CardClaim>,
    /// By UUID: the cards that have lately idled in vain for a pod that had waited long.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub claim_pauses: BTreeMap<String, ClaimPause>,
    /// The pods that use a card and have no share, named as a reservation's violation is.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub strays: Vec<Stray>,
    #[serde(flatten)]
    #[schemars(skip)]
    pub unknown: UnknownFields,
}

/// What the node's agent last said of itself.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-preserve-unknown-fields" = true))]
pub struct Agent {
    /// Starting, Serving, NoDriver, NoCards, WaitingForOldPlugin or Stopped. Only Serving takes pods.
    #[schemars(with = "String")]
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
    /// What this agent can do. A pod that requires a feature goes only where it is listed.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    #[schemars(with = "Vec<String>")]
    pub features: BTreeSet<String>,
    /// Why pods that should be capped run uncapped here.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory_cap_problem: Option<String>,
    /// Whether another plugin serves nvidia.com/gpu on the node.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub nvidia_plugin: bool,
    #[serde(flatten)]
    #[schemars(skip)]
    pub unknown: UnknownFields,
}

/// The first release fails on a state that it does not know, so no other may be written while it can still run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum AgentState {
    #[default]
    Starting,
    Serving,
    NoDriver,
    NoCards,
    WaitingForOldPlugin,
    Stopped,
    #[serde(untagged)]
    Unknown(UnknownValue),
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
