//! The decisions, one at a time, on objects built by hand.

mod admission;
mod advice;
mod binding;
mod borrowing;
mod compute;
mod draining;
mod emptying;
mod evicting;
mod formats;
mod inviting;
mod lapsing;
mod limits;
mod memory_cap;
mod models;
mod no_share;
mod odd_objects;
mod peers;
mod picking;
mod planning;
mod preempting;
mod queueing;
mod reading;
mod resizing;
mod scaling;
mod siblings;
mod site;
mod slices;
mod starting;
#[path = "../support/mod.rs"]
mod support;
mod suspending;
mod training;
mod updates;
mod volumes;
mod whole_cards;
