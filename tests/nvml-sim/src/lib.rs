//! A simulated `libnvidia-ml.so.1`.
//!
//! The library holds no cards of its own. Every call reads a [`Driver`] from [`STATE_FILE`] in the folder
//! that the library was loaded from, so a test changes what a running program sees by saving a new one.
//!
//! Copied to `libcuda.so.1` in the same folder, it also answers the few CUDA calls that `gpu-use` makes.

#[expect(unsafe_code, reason = "NVML's interface is C")]
mod ffi;
mod state;

pub use state::{Card, Driver, Event, Fault, Link, Process, STATE_FILE};
