//! A simulated NVIDIA kernel driver, at its `ioctl` interface. It shares no code with the memory cap.
//!
//! It runs inside the process that calls it. A [`Driver`] file describes the machine's cards, and the processes tell each
//! other what they hold through a table beside it.

#![expect(unsafe_code, reason = "the driver's interface is C")]

pub mod abi;
pub mod client;
mod holdings;
pub mod kernel;
pub mod queue;
mod state;
pub mod trap;

pub use self::{
    holdings::{INJECTED, exhaustions},
    state::{Card, Driver, Event, Fault, Link, Process, STATE_FILE, Slice, folder_of},
};
