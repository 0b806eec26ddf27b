//! The memory cap's accounting. It makes no system call, and knows nothing of the driver's structs.
//!
//! A container's [`Limits`] and its pod's [`Usage`] table are files that the agent provides. Each process has an
//! [`Account`] in that table. Taking memory yields a [`Memory`], which stays charged until its last clone is dropped,
//! and [`Objects`] keeps those clones wherever the driver keeps a reference.
//!
//! The pod's [`Grant`] is how its share changes while it runs, by a loan or by a new size. A pod that may be suspended
//! also has a [`Sleep`] table.

#![no_std]

extern crate alloc;

mod account;
mod borrowing;
pub mod grant;
pub mod lending;
mod limits;
mod objects;
pub mod sleep;
pub mod usage;

pub use self::{
    account::{Account, Memory, Refused, View},
    borrowing::{Lender, Need},
    grant::Grant,
    limits::{CardLimit, Limits, Uuid},
    objects::{Freed, Handle, Objects},
    sleep::Sleep,
    usage::{SlotLocks, Usage},
};

/// The files of one folder. The library looks for the others beside itself.
pub mod file {
    pub const LIBRARY: &str = "libvramshare_preload.so";
    pub const LIMITS: &str = "limits";
    pub const USAGE: &str = "usage";
    pub const GRANT: &str = "grant";
    pub const SLEEP: &str = "sleep";
    /// A named pipe. A byte in it wakes the agent.
    pub const BELL: &str = "bell";
}
