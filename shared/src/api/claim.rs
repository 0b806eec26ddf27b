//! A claim on cards: by a pod that waits for them, for the replacement of a pod that is being moved, or to empty them.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    compute::Compute,
    reservation::{Shares, is_default},
    unknown::{UnknownFields, UnknownValue},
};

/// Memory that goes to one waiting pod as it comes free, and to no other pod of its priority or lower.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-preserve-unknown-fields" = true))]
pub struct CardClaim {
    /// The id that the pod's reservation will have.
    pub id: String,
    pub namespace: String,
    pub name: String,
    /// MiB by card UUID.
    #[schemars(with = "std::collections::BTreeMap<String, crate::Mib>")]
    pub cards: Shares,
    /// Whether the pod will hold its cards alone.
    #[serde(default, skip_serializing_if = "is_default")]
    pub exclusive: bool,
    /// Its share of each card's time, in millionths.
    #[serde(default, skip_serializing_if = "is_default")]
    pub compute: Compute,
    /// The pod's priority, or the lowest in its group.
    #[serde(default, skip_serializing_if = "is_default")]
    pub priority: i32,
    /// When it was made.
    pub at: MicroTime,
    #[serde(flatten)]
    #[schemars(with = "StoredKind")]
    pub kind: ClaimKind,
    /// The UIDs of the only pods that may be evicted for it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub victims: Vec<String>,
    #[serde(flatten)]
    #[schemars(skip)]
    pub unknown: UnknownFields,
}

impl CardClaim {
    /// Whether a waiting pod has made it.
    pub fn is_a_waiters(&self) -> bool {
        matches!(self.kind, ClaimKind::LongWait | ClaimKind::Preemption)
    }

    pub fn preempts(&self) -> bool {
        self.kind == ClaimKind::Preemption
    }

    /// The controller whose next pod gets the room, if the claim is for a replacement.
    pub fn owner(&self) -> Option<&String> {
        if let ClaimKind::Replacement { owner } = &self.kind { Some(owner) } else { None }
    }

    pub fn empties(&self) -> Option<Emptied> {
        if let ClaimKind::Emptying(what) = self.kind { Some(what) } else { None }
    }

    /// Of two claims on one card: by priority, then by age.
    pub fn is_ahead_of(&self, other: &Self) -> bool {
        (other.priority, self.at.0, &self.id) < (self.priority, other.at.0, &other.id)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "StoredKind", into = "StoredKind")]
pub enum ClaimKind {
    /// The pod has waited long, and the cards drain by themselves.
    LongWait,
    /// The victims are evicted for the pod.
    Preemption,
    /// The only victim is being moved, and the room is for the next pod of its controller.
    Replacement { owner: String },
    /// The cards take no pods while theirs are moved away.
    Emptying(Emptied),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Emptied {
    #[serde(rename = "Consolidation")]
    Node,
    #[serde(rename = "Rebalance")]
    Card,
    #[serde(untagged)]
    Unknown(UnknownValue),
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
struct StoredKind {
    /// Whether the room is made by preemption. Otherwise the pod has waited long, and the cards drain by themselves.
    #[serde(default, skip_serializing_if = "is_default")]
    preempts: bool,
    /// Where the room is held for the victim's replacement: the digest of their controller.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    owner: String,
    /// Where the cards are to be emptied, by moving their pods: Consolidation or Rebalance.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    empties: Option<Emptied>,
}

impl From<StoredKind> for ClaimKind {
    fn from(StoredKind { preempts, owner, empties }: StoredKind) -> Self {
        match empties {
            Some(what) => Self::Emptying(what),
            None if !owner.is_empty() => Self::Replacement { owner },
            None if preempts => Self::Preemption,
            None => Self::LongWait,
        }
    }
}

impl From<ClaimKind> for StoredKind {
    fn from(kind: ClaimKind) -> Self {
        match kind {
            ClaimKind::LongWait => Self::default(),
            ClaimKind::Preemption => Self { preempts: true, ..Self::default() },
            ClaimKind::Replacement { owner } => Self { owner, ..Self::default() },
            ClaimKind::Emptying(what) => Self { empties: Some(what), ..Self::default() },
        }
    }
}

/// A time in which no pod may claim a card for having waited long.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ClaimPause {
    pub until: MicroTime,
    /// The id and the namespace of the claim that came to nothing. Other pods get their turn first.
    pub id: String,
    pub namespace: String,
}
