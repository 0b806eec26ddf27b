//! What a pass can ask for.

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    api::{Awake, Condition, Resize, annotations::Annotations},
    cluster::{Edit, PodFacts},
    pools::Placeholder,
};

#[derive(Clone, Debug)]
pub enum Action {
    Edit {
        node: String,
        edit: Edit,
    },
    /// Read the pod live, and drop the reservation if [`Verification::may_drop`].
    Verify(Verification),
    /// Read the ledger live, in case the cache is behind.
    RefreshLedger {
        node: String,
    },
    /// Delete the ledger if a live read confirms that its node is gone, or has no agent any more.
    DeleteLedger {
        node: String,
    },
    /// One write, so that a node never has its capacity without the labels that guard it. `None` removes.
    PatchNode {
        node: String,
        version: u64,
        labels: BTreeMap<String, Option<String>>,
        resources: BTreeMap<&'static str, Option<String>>,
    },
    PatchPod(PodPatch),
    ShowResize {
        pod: Arc<PodFacts>,
        condition: Resize,
    },
    ShowAwake {
        pod: Arc<PodFacts>,
        condition: Awake,
    },
    /// Tell a pod that its reservation is being taken back.
    Moving {
        pod: Arc<PodFacts>,
        notice: Notice,
    },
    Evict {
        pod: Arc<PodFacts>,
        notice: Notice,
    },
    Preempt(Preempt),
    CreatePlaceholder(Placeholder),
    /// Say that it is unschedulable, as a scheduler would. Autoscalers go by that.
    MarkPlaceholder(Arc<PodFacts>),
    DeletePlaceholder(Arc<PodFacts>),
}

/// Evict the victims, if [the pod still waits](super::preemption_stands) and all of them can be evicted.
#[derive(Clone, Debug)]
pub struct Preempt {
    pub waiter: Arc<PodFacts>,
    pub victims: Vec<Arc<PodFacts>>,
    /// For each victim.
    pub notice: Notice,
}

#[derive(Clone, Debug)]
pub struct PodPatch {
    pub pod: Arc<PodFacts>,
    /// Replaces all of our annotations, and restores the reservation label.
    pub annotations: Option<Annotations>,
    pub condition: Option<Condition>,
    pub notice: Option<Notice>,
}

/// An event for a pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Notice {
    pub is_warning: bool,
    pub reason: String,
    pub message: String,
}

impl Notice {
    /// The reason of an eviction from a card that has failed.
    pub const FAILED_CARD: &str = "EvictedFromFailedCard";
    /// That of an eviction that frees a card or a node.
    pub const EMPTYING: &str = "EvictedToFreeCards";
    /// That of an eviction that takes a loan back.
    pub const BORROWING: &str = "EvictedForBorrowing";
}

#[derive(Clone, Debug)]
pub struct Verification {
    pub node: String,
    pub id: String,
    pub namespace: String,
    /// The pod, if the cache has it. Otherwise look for it by its reservation label.
    pub pod: Option<Arc<PodFacts>>,
}

impl Verification {
    /// Whether the reservation can go, given the live pod that has its id.
    pub fn may_drop(&self, live: Option<&PodFacts>) -> bool {
        live.is_none_or(|live| match &live.node {
            _ if live.end.is_some() => true,
            Some(node) => *node != self.node,
            // A pod that the cache had missed gets a fresh look before it loses anything.
            None => self.pod.is_some() || live.terminating,
        })
    }
}
