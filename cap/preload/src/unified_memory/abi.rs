//! The structs of the requests on `/dev/nvidia-uvm`, each with its name in `uvm_ioctl.h`.

use core::ops::Range;

use crate::{call::answers, params::assert_layout};

answers!(RangeRequest, ShortFree, CardRequest, MapEnd);

/// How most of them begin.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Addresses {
    pub base: u64,
    length: u64,
}

impl Addresses {
    pub fn range(self) -> Range<u64> {
        self.base..self.base.saturating_add(self.length)
    }
}

/// `UVM_CREATE_EXTERNAL_RANGE_PARAMS`, and `UVM_FREE_PARAMS` below release 590.
#[repr(C)]
pub struct RangeRequest {
    pub addresses: Addresses,
    pub status: u32,
}
assert_layout!(RangeRequest, 24, status @ 16);

/// `UVM_FREE_PARAMS` from release 590.
#[repr(C)]
pub struct ShortFree {
    pub base: u64,
    pub status: u32,
}
assert_layout!(ShortFree, 16, status @ 8);

/// `UVM_UNMAP_EXTERNAL_PARAMS` and `UVM_MAP_EXTERNAL_SPARSE_PARAMS`.
#[repr(C)]
pub struct CardRequest {
    pub addresses: Addresses,
    pub card: [u8; 16],
    pub status: u32,
}
assert_layout!(CardRequest, 40, card @ 16, status @ 32);

/// The start of `UVM_MAP_EXTERNAL_ALLOCATION_PARAMS`. An array of [`MapEntry`] follows, whose length differs by release,
/// and then a [`MapEnd`].
#[repr(C)]
pub struct MapStart {
    pub addresses: Addresses,
    _offset: u64,
}
assert_layout!(MapStart, 24);

/// `UvmGpuMappingAttributes`
#[repr(C)]
pub struct MapEntry {
    pub card: [u8; 16],
    _attributes: [u32; 5],
}
assert_layout!(MapEntry, 36);

#[repr(C)]
pub struct MapEnd {
    /// How many entries are in use.
    pub count: u64,
    _descriptor: i32,
    pub client: u32,
    pub memory: u32,
    pub status: u32,
}
assert_layout!(MapEnd, 24, client @ 12, memory @ 16, status @ 20);
