//! The structs of the requests on `/dev/nvidiactl`, each with its name in NVIDIA's open kernel modules.
//!
//! Padding is spelt out in those that we write back, so that no byte of the caller's changes.

use core::ffi::{c_int, c_void};

use crate::{call::answers, params::assert_layout};

answers!(Free, AllocMemory, Alloc, AllocWithRights, Heap, Control, Duplicate);

/// `nv_ioctl_xfer_t`
#[repr(C)]
pub struct Transfer {
    pub number: u32,
    pub size: u32,
    pub params: *mut c_void,
}
assert_layout!(Transfer, 16, params @ 8);

/// `nv_ioctl_rm_api_version_t`
#[repr(C)]
pub struct CheckVersion {
    pub command: u32,
    pub reply: u32,
    pub text: [u8; 64],
}
assert_layout!(CheckVersion, 72, text @ 8);

/// `NVOS00_PARAMETERS`
#[repr(C)]
pub struct Free {
    pub client: u32,
    pub parent: u32,
    pub object: u32,
    pub status: u32,
}
assert_layout!(Free, 16, object @ 8, status @ 12);

/// How the requests that make an object begin.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct NewObject {
    pub client: u32,
    pub parent: u32,
    pub object: u32,
    pub class: u32,
}
assert_layout!(NewObject, 16, object @ 8, class @ 12);

/// `nv_ioctl_nvos02_parameters_with_fd`
#[repr(C)]
pub struct AllocMemory {
    pub new: NewObject,
    _flags_and_address: [u32; 4],
    /// The last byte's offset.
    pub limit: u64,
    pub status: u32,
    _descriptor: [u32; 3],
}
assert_layout!(AllocMemory, 56, limit @ 32, status @ 40);

/// `NVOS21_PARAMETERS`
#[repr(C)]
pub struct Alloc {
    pub new: NewObject,
    /// Its class says which struct this is.
    pub params: *mut c_void,
    _params_size: u32,
    pub status: u32,
}
assert_layout!(Alloc, 32, params @ 16, status @ 28);

/// `NVOS64_PARAMETERS`
#[repr(C)]
pub struct AllocWithRights {
    pub new: NewObject,
    pub params: *mut c_void,
    _rights_size_and_flags: [u32; 4],
    pub status: u32,
    _padding: u32,
}
assert_layout!(AllocWithRights, 48, params @ 16, status @ 40);

impl AllocWithRights {
    pub fn new(new: NewObject, params: *mut c_void) -> Self {
        Self { new, params, _rights_size_and_flags: [0; _], status: 0, _padding: 0 }
    }
}

/// The start of `NV_MEMORY_ALLOCATION_PARAMS`, whose end differs by release.
#[repr(C)]
pub struct MemoryParams {
    _before: [u64; 8],
    pub size: u64,
}
assert_layout!(MemoryParams, 72, size @ 64);

/// The start of `NV0080_ALLOC_PARAMETERS`.
#[repr(C)]
pub struct DeviceParams {
    pub instance: u32,
}

/// `NVOS32_PARAMETERS`, as far as the functions that allocate and free have it in common. The rest of the union follows.
#[repr(C)]
pub struct Heap {
    pub client: u32,
    pub parent: u32,
    pub function: u32,
    _address_space_and_heap: [u32; 2],
    pub status: u32,
    pub total: u64,
    pub free: u64,
    _owner: u32,
    pub object: u32,
    _kind: u32,
    pub flags: u32,
}
assert_layout!(Heap, 56, function @ 8, status @ 20, total @ 24, free @ 32, object @ 44, flags @ 52);
/// With the largest member of its union.
pub const HEAP_SIZE: usize = 184;

/// The rest of an allocation from a [`Heap`]. Its forms differ in how many words lie around the attributes.
#[repr(C)]
pub struct HeapRest<const BEFORE: usize, const BETWEEN: usize> {
    _before: [u32; BEFORE],
    pub attributes: u32,
    _between: [u32; BETWEEN],
    pub size: u64,
}
pub type AllocSize = HeapRest<0, 7>;
pub type AllocTiledPitchHeight = HeapRest<2, 5>;
pub type AllocSizeRange = HeapRest<0, 5>;
assert_layout!(AllocSize, 96 - 56, attributes @ 0, size @ 88 - 56);
assert_layout!(AllocTiledPitchHeight, 96 - 56, attributes @ 64 - 56, size @ 88 - 56);
assert_layout!(AllocSizeRange, 88 - 56, attributes @ 0, size @ 80 - 56);

/// `NVOS55_PARAMETERS`
#[repr(C)]
pub struct Duplicate {
    pub client: u32,
    pub parent: u32,
    pub object: u32,
    pub source_client: u32,
    pub source_object: u32,
    _flags: u32,
    pub status: u32,
}
assert_layout!(Duplicate, 28, source_client @ 12, status @ 24);

/// `NVOS54_PARAMETERS`
#[repr(C)]
pub struct Control {
    pub client: u32,
    pub object: u32,
    pub command: u32,
    pub flags: u32,
    /// The command says which struct this is.
    pub params: *mut c_void,
    pub size: u32,
    pub status: u32,
}
assert_layout!(Control, 32, command @ 8, params @ 16, size @ 24, status @ 28);

/// `NV2080_CTRL_FB_INFO`
#[repr(C)]
pub struct FbInfo {
    pub index: u32,
    pub kib: u32,
}
assert_layout!(FbInfo, 8, kib @ 4);

/// `NV2080_CTRL_FB_GET_INFO_PARAMS`
#[repr(C)]
pub struct FbInfoList {
    pub count: u32,
    pub list: *mut FbInfo,
}
assert_layout!(FbInfoList, 16, list @ 8);

/// The start of `NV2080_CTRL_FB_GET_INFO_V2_PARAMS`. The list follows, and its length differs by release.
#[repr(C)]
pub struct FbInfoCount {
    pub count: u32,
}

/// `NV0000_CTRL_OS_UNIX_EXPORT_OBJECT`
#[repr(C)]
pub struct Exported {
    _kind_and_device: [u32; 2],
    pub parent: u32,
    pub object: u32,
}
assert_layout!(Exported, 16, parent @ 8, object @ 12);

/// `NV0000_CTRL_OS_UNIX_EXPORT_OBJECT_TO_FD_PARAMS`
#[repr(C)]
pub struct ExportObject {
    pub exported: Exported,
    pub descriptor: c_int,
    _flags: u32,
}
assert_layout!(ExportObject, 24, descriptor @ 16);

/// `NV0000_CTRL_OS_UNIX_IMPORT_OBJECT_FROM_FD_PARAMS`
#[repr(C)]
pub struct ImportObject {
    pub descriptor: c_int,
    pub exported: Exported,
}
assert_layout!(ImportObject, 20, exported @ 4);

/// `NV0000_CTRL_OS_UNIX_EXPORT_OBJECTS_TO_FD_PARAMS`
#[repr(C)]
pub struct ExportObjects {
    pub descriptor: c_int,
    _device_and_metadata: [u32; 18],
    pub objects: [u32; 512],
    pub count: u16,
    pub first_position: u16,
}
assert_layout!(ExportObjects, 2128, objects @ 76, count @ 2124, first_position @ 2126);

/// `NV0000_CTRL_OS_UNIX_IMPORT_OBJECTS_FROM_FD_PARAMS`
#[repr(C)]
pub struct ImportObjects {
    pub descriptor: c_int,
    pub parent: u32,
    pub objects: [u32; 128],
    _kinds: [u8; 128],
    pub count: u16,
    pub first_position: u16,
}
assert_layout!(ImportObjects, 652, objects @ 8, count @ 648, first_position @ 650);

/// `NV0000_CTRL_GPU_GET_ATTACHED_IDS_PARAMS`
#[repr(C)]
pub struct AttachedIds {
    pub ids: [u32; 32],
}
assert_layout!(AttachedIds, 128);

/// `NV0000_CTRL_GPU_GET_ID_INFO_V2_PARAMS`
#[repr(C)]
#[derive(Default)]
pub struct IdInfo {
    pub id: u32,
    pub flags: u32,
    pub device_instance: u32,
    pub rest: [u32; 5],
}
assert_layout!(IdInfo, 32, device_instance @ 8);

/// `NV0000_CTRL_GPU_GET_UUID_FROM_GPU_ID_PARAMS`
#[repr(C)]
pub struct UuidOfId {
    pub id: u32,
    pub flags: u32,
    pub text: [u8; 256],
    pub length: u32,
}
assert_layout!(UuidOfId, 268, text @ 8);

/// The low byte of a request, which says what is asked.
pub mod number {
    pub const ALLOC_MEMORY: u32 = 0x27;
    pub const FREE: u32 = 0x29;
    pub const CONTROL: u32 = 0x2a;
    pub const ALLOC: u32 = 0x2b;
    pub const DUP_OBJECT: u32 = 0x34;
    pub const HEAP: u32 = 0x4a;
    pub const CHECK_VERSION: u32 = 0xd2;
    /// Wraps any other request.
    pub const TRANSFER: u32 = 0xd3;
}

/// The next byte, which says that the request is for this driver.
pub const MAGIC: u32 = b'F' as u32;
