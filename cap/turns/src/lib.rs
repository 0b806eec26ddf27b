//! How the processes on a card take turns. It makes no system call, allocates nothing and knows nothing of CUDA.
//!
//! Nobody is in charge. Each process has a [`Pacer`], which shows one [`Row`] in the card's file and reads the others'.
//! It holds a launch back while its pod is at its limit, or while another process is further behind its share. A critical
//! process goes before all others, for as long as it keeps within its guarantee. What a row says expires by itself, so a process that is killed or stopped holds up nobody.

#![no_std]

mod budget;
mod credit;
mod lengths;
mod pacer;
mod queue;
mod row;
mod share;
mod terms;

pub use self::{
    budget::Budget,
    lengths::Kernel,
    pacer::{Pacer, Verdict},
    queue::{MARKS, Timers},
    row::{ROWS, Row},
    terms::{Terms, WHOLE},
};

/// A time on the node's monotonic clock, or a length of time.
pub type Nanos = u64;

const MICROSECOND: Nanos = 1_000;
const MILLISECOND: Nanos = 1_000_000;
const SECOND: Nanos = 1_000_000_000;

/// The files that lie beside the library.
pub mod file {
    /// The pod's [`Terms`](crate::Terms) and its cards.
    pub const TERMS: &str = "compute";
    /// The pod's [`Budget`](crate::Budget) on each card.
    pub const BUDGETS: &str = "budgets";
    pub const BUDGETS_BYTES: usize = 8 * vramshare_cap::usage::CARDS;
    /// Followed by a card's position in the terms: the [`Row`](crate::Row)s of all processes on that card.
    pub const ROWS: &str = "turns.";
}
