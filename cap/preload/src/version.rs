//! The version of the driver, on which the layout of some structs depends.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// By its three numbers.
pub type Version = [u16; 3];

static PACKED: AtomicU64 = AtomicU64::new(0);

/// `None` until this process has made a client of a driver that is known. Before that no struct is read ahead of the
/// kernel, which would have found a bad pointer.
pub fn get() -> Option<Version> {
    let packed = PACKED.load(Relaxed);
    (packed != 0).then(|| [32, 16, 0].map(|shift| (packed >> shift) as u16))
}

pub fn set(version: Version) {
    PACKED.store(version.into_iter().fold(0, |packed, part| packed << 16 | u64::from(part)), Relaxed);
}
