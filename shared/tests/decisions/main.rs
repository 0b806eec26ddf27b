//! The decisions, one at a time, on objects built by hand.

mod admission;
mod picking;
mod planning;
mod reading;
mod starting;
#[path = "../support/mod.rs"]
mod support;
