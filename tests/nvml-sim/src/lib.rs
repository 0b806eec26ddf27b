//! A simulated `libnvidia-ml.so.1`.
//!
//! The library holds no cards of its own. Every call reads a [`Driver`] from [`STATE_FILE`] in the folder
//! that the library was loaded from, so a test changes what a running program sees by saving a new one.
//!
//! Linked to `libcuda.so.1` in the same folder, it also answers a few of CUDA's calls. Those that take memory, and NVML's
//! figures of it, then go through `ioctl` to the simulated kernel driver. Launches go to the card's queue.

#[expect(unsafe_code, reason = "NVML's interface is C")]
mod ffi;

pub use driver_sim::{Card, Driver, Event, Fault, INJECTED, Link, Process, STATE_FILE, Slice, exhaustions};
