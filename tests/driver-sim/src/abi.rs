//! The driver's numbers and structs, field by field after the headers of NVIDIA's open kernel modules. Each names the
//! struct that it stands for. The sizes at the end are what gcc makes of those headers.

use std::ffi::c_ulong;

pub mod escape {
    pub const ALLOC_MEMORY: u32 = 0x27;
    pub const FREE: u32 = 0x29;
    pub const CONTROL: u32 = 0x2a;
    pub const ALLOC: u32 = 0x2b;
    pub const DUP_OBJECT: u32 = 0x34;
    pub const HEAP: u32 = 0x4a;
    pub const CARD_INFO: u32 = 200;
    pub const CHECK_VERSION: u32 = 210;
    pub const TRANSFER: u32 = 211;
}

pub mod class {
    pub const ROOTS: [u32; 3] = [0x41, 0x00, 0x01];
    pub const HOST_MEMORY: u32 = 0x3e;
    pub const CARD_MEMORY: u32 = 0x40;
    pub const DEVICE: u32 = 0x80;
    pub const SUBDEVICE: u32 = 0x2080;
}

pub mod command {
    pub const ATTACHED_IDS: u32 = 0x201;
    pub const ID_INFO_V2: u32 = 0x205;
    pub const UUID_FROM_ID: u32 = 0x275;
    pub const EXPORT_OBJECT: u32 = 0x3d05;
    pub const IMPORT_OBJECT: u32 = 0x3d06;
    pub const EXPORT_OBJECTS: u32 = 0x3d0b;
    pub const IMPORT_OBJECTS: u32 = 0x3d0c;
    pub const FB_INFO: u32 = 0x2080_1301;
    pub const FB_INFO_V2: u32 = 0x2080_1303;
}

pub mod fb {
    pub const RAM: u32 = 7;
    pub const TOTAL_RAM: u32 = 8;
    pub const HEAP: u32 = 9;
    pub const FREE: u32 = 0x16;
    pub const USABLE_RAM: u32 = 0x20;
}

pub mod heap {
    pub const ALLOC_SIZE: u32 = 2;
    pub const FREE: u32 = 3;
    pub const INFO: u32 = 5;
    pub const ALLOC_TILED: u32 = 6;
    pub const ALLOC_RANGE: u32 = 14;
    pub const VIRTUAL: u32 = 0x0008_0000;
    pub const LOCATION_SHIFT: u32 = 25;
}

pub mod uvm {
    pub const INITIALIZE: u32 = 0x3000_0001;
    pub const MAP: u32 = 33;
    pub const FREE: u32 = 34;
    pub const UNMAP: u32 = 66;
    pub const CREATE_RANGE: u32 = 73;
    pub const ALL: [u32; 5] = [INITIALIZE, MAP, FREE, UNMAP, CREATE_RANGE];
}

pub mod status {
    pub const INVALID_ARGUMENT: u32 = 0x1f;
    pub const NO_MEMORY: u32 = 0x51;
    pub const NOT_SUPPORTED: u32 = 0x56;
    pub const NOT_FOUND: u32 = 0x57;
}

/// `_IOWR('F', escape, T)`
pub const fn request<T>(escape: u32) -> c_ulong {
    (3 << 30 | (size_of::<T>() as u32) << 16 | (b'F' as u32) << 8 | escape) as c_ulong
}

macro_rules! structs {
    ($($(#[$doc:meta])* $name:ident $(<$n:ident>)? { $($field:ident: $type:ty),* $(,)? })*) => {$(
        $(#[$doc])*
        #[repr(C)]
        #[derive(Clone, Copy)]
        pub struct $name $(<const $n: usize>)? { $(pub $field: $type),* }

        impl $(<const $n: usize>)? Default for $name $(<$n>)? {
            fn default() -> Self {
                // SAFETY: it is integers all through.
                unsafe { std::mem::zeroed() }
            }
        }
    )*};
}

structs! {
    /// `NVOS00_PARAMETERS`
    Free { client: u32, parent: u32, object: u32, status: u32 }
    /// `nv_ioctl_nvos02_parameters_with_fd`
    AllocMemory {
        client: u32, parent: u32, object: u32, class: u32, flags: u32, memory: u64, limit: u64, status: u32,
        padding: u32, descriptor: i32,
    }
    /// `NVOS21_PARAMETERS`
    Alloc { client: u32, parent: u32, object: u32, class: u32, params: usize, params_size: u32, status: u32 }
    /// `NVOS64_PARAMETERS`
    AllocWithRights {
        client: u32, parent: u32, object: u32, class: u32, params: usize, rights: usize, params_size: u32, flags: u32,
        status: u32,
    }
    /// `NVOS54_PARAMETERS`
    Control { client: u32, object: u32, command: u32, flags: u32, params: usize, params_size: u32, status: u32 }
    /// `NVOS55_PARAMETERS`
    Duplicate {
        client: u32, parent: u32, object: u32, source_client: u32, source_object: u32, flags: u32, status: u32,
    }
    /// `NVOS32_PARAMETERS`. `data` is a union of the next three, and others.
    Heap {
        client: u32, parent: u32, function: u32, address_space: u32, heap_number: i16, status: u32, total: u64,
        free: u64, data: [u64; 18],
    }
    HeapSize {
        owner: u32, object: u32, kind: u32, flags: u32, attributes: u32, format: u32, compression: u32, zcull: u32,
        stride: u32, width: u32, height: u32, size: u64,
    }
    HeapTiled {
        owner: u32, object: u32, kind: u32, flags: u32, height: u32, pitch: i32, attributes: u32, width: u32,
        format: u32, compression: u32, zcull: u32, stride: u32, size: u64,
    }
    HeapRange {
        owner: u32, object: u32, kind: u32, flags: u32, attributes: u32, format: u32, compression: u32, zcull: u32,
        stride: u32, size: u64,
    }
    /// The start of `NV_MEMORY_ALLOCATION_PARAMS`
    MemoryParams {
        owner: u32, kind: u32, flags: u32, width: u32, height: u32, pitch: i32, attributes: u32, attributes2: u32,
        format: u32, compression: u32, zcull: u32, range_low: u64, range_high: u64, size: u64,
    }
    /// `nv_ioctl_xfer_t`
    Transfer { escape: u32, size: u32, params: usize }
    /// `nv_ioctl_rm_api_version_t`
    Version { command: u32, reply: u32, text: [u8; 64] }
    /// `NV0000_CTRL_GPU_GET_ID_INFO_V2_PARAMS`
    IdInfo {
        id: u32, flags: u32, device_instance: u32, subdevice_instance: u32, sli: u32, board: u32, gpu_instance: u32,
        numa_node: i32,
    }
    /// `NV0000_CTRL_GPU_GET_UUID_FROM_GPU_ID_PARAMS`
    UuidFromId { id: u32, flags: u32, uuid: [u8; 256], length: u32 }
    /// `NV2080_CTRL_FB_INFO`
    FbInfo { index: u32, kib: u32 }
    /// `NV2080_CTRL_FB_GET_INFO_PARAMS`
    FbInfoList { count: u32, list: usize }
    /// `NV2080_CTRL_FB_GET_INFO_V2_PARAMS`, whose list grows with each release.
    FbInfoListV2<N> { count: u32, list: [FbInfo; N] }
    /// `NV0000_CTRL_OS_UNIX_EXPORT_OBJECT_TO_FD_PARAMS`
    ExportObject { kind: u32, device: u32, parent: u32, object: u32, descriptor: i32, flags: u32 }
    /// `NV0000_CTRL_OS_UNIX_IMPORT_OBJECT_FROM_FD_PARAMS`
    ImportObject { descriptor: i32, kind: u32, device: u32, parent: u32, object: u32 }
    /// `NV0000_CTRL_OS_UNIX_EXPORT_OBJECTS_TO_FD_PARAMS`
    ExportObjects {
        descriptor: i32, device: u32, most: u16, metadata: [u8; 64], objects: [u32; 512], count: u16, first: u16,
    }
    /// `NV0000_CTRL_OS_UNIX_IMPORT_OBJECTS_FROM_FD_PARAMS`
    ImportObjects { descriptor: i32, parent: u32, objects: [u32; 128], kinds: [u8; 128], count: u16, first: u16 }
    /// `UVM_CREATE_EXTERNAL_RANGE_PARAMS`, and `UVM_FREE_PARAMS` before release 590
    UvmRange { base: u64, length: u64, status: u32 }
    /// `UVM_FREE_PARAMS`
    UvmFree { base: u64, status: u32 }
    /// `UVM_UNMAP_EXTERNAL_PARAMS`
    UvmUnmap { base: u64, length: u64, card: [u8; 16], status: u32 }
    /// `UvmGpuMappingAttributes`
    UvmCard { uuid: [u8; 16], mapping: u32, caching: u32, format: u32, element_bits: u32, compression: u32 }
    /// `UVM_MAP_EXTERNAL_ALLOCATION_PARAMS`, for 32 cards before release 550 and then for 256.
    UvmMap<N> {
        base: u64, length: u64, offset: u64, cards: [UvmCard; N], count: u64, descriptor: i32, client: u32,
        object: u32, status: u32,
    }
}

const _: () = {
    assert!(size_of::<AllocMemory>() == 56 && size_of::<Alloc>() == 32 && size_of::<AllocWithRights>() == 48);
    assert!(size_of::<Heap>() == 184 && size_of::<Control>() == 32 && size_of::<Duplicate>() == 28);
    assert!(size_of::<ExportObjects>() == 2128 && size_of::<ImportObjects>() == 652);
    assert!(size_of::<UvmMap<32>>() == 1200 && size_of::<UvmMap<256>>() == 9264);
};
