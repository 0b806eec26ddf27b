//! The memory cap: its library by itself, under NVIDIA's own libraries, and on the local cluster.

mod borrowing;
mod driver;
mod eviction;
mod files;
mod no_share;
mod nodes;
#[cfg(target_arch = "x86_64")]
pub mod nvidia;
pub mod pods;
mod programs;
mod resizing;
#[cfg(target_arch = "x86_64")]
mod sleeping;
#[cfg(target_arch = "x86_64")]
mod suspending;
