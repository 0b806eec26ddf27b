//! Whose turn it is: the order of waiting pods, fairness between them and newcomers, groups, and making room.
//!
//! Pods are served by priority and then age ([`PodFacts::queue_key`](crate::cluster::PodFacts::queue_key)). One that
//! does not fit holds up nobody behind it, until it claims cards: to preempt there, or because it has waited long.

mod fairness;
mod groups;
mod preemption;
pub mod starvation;
mod victims;
mod waiters;
mod what_if;

pub use self::{
    fairness::jumps_the_queue,
    groups::{GroupPlaces, forming_group, group_of, name_and_size, place_group},
    preemption::{Preemption, Preemptor, half_evicted_groups},
    victims::{Obstacle, Victims},
    waiters::{Claims, Waiters, claimed_cards},
    what_if::{Unplaced, WhatIf, would_evict},
};
pub(crate) use self::{groups::largest_first, waiters::new_claim};
