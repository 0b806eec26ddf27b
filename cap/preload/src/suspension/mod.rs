//! Moving an idle process's memory to the host when the agent asks for that, and back at its next CUDA call.
//!
//! A suspended driver does not hold every call back. Some get a wrong answer, and some crash. So each function of libcuda and of NVML
//! is reached through a [gate], which counts the calls and can hold them. A [thread](watcher) of ours closes the gate, and
//! makes the driver's checkpoint calls. None of this exists in a pod that has no sleep table.

mod exports;
mod gate;
mod host;
mod watcher;

use core::sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed};

use vramshare_cap::{file, sleep::Obstacle};

pub use self::{
    exports::{install, stub_for_import},
    gate::{reopenings, stub},
    watcher::note_memory,
};
use crate::files;

/// The first [`Obstacle`] that this process has met. It stays, since the driver does not tell us when one ends.
static OBSTACLE: AtomicU64 = AtomicU64::new(0);

pub fn forbid(obstacle: Obstacle) {
    OBSTACLE.compare_exchange(0, obstacle as u64, Relaxed, Relaxed).ok();
}

fn is_on() -> bool {
    const UNKNOWN: u8 = u8::MAX;
    static IS_ON: AtomicU8 = AtomicU8::new(UNKNOWN);
    if IS_ON.load(Relaxed) == UNKNOWN {
        IS_ON.store((!files::is_missing(file::SLEEP)).into(), Relaxed);
    }
    IS_ON.load(Relaxed) == 1
}
