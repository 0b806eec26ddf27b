//! Whose turn it is: the order of waiting pods, fairness between them and newcomers, and groups.
//!
//! Pods are served by priority and then age ([`PodFacts::queue_key`](crate::cluster::PodFacts::queue_key)). One that
//! does not fit holds up nobody behind it.

mod fairness;
mod groups;
mod what_if;

pub use self::{
    fairness::{LeftWaiting, jumps_the_queue},
    groups::{GroupPlaces, forming_group, group_of, place_group},
    what_if::WhatIf,
};
