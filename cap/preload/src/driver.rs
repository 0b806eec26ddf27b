//! The driver's own functions.

#![expect(non_snake_case, reason = "these are CUDA's names")]

use core::ffi::{CStr, c_char, c_int, c_uint, c_void};

use vramshare_cap::Uuid;

use crate::loader::{Lazy, in_libcuda};

pub const SUCCESS: c_uint = 0;
pub const INVALID_VALUE: c_uint = 1;
pub const OUT_OF_MEMORY: c_uint = 2;
const NOT_INITIALIZED: c_uint = 3;
pub const NOT_READY: c_uint = 600;

/// A function, graph, stream, pool or event.
pub type Handle = *mut c_void;
pub type Pointers = *mut *mut c_void;

/// The start of `CUlaunchConfig`.
#[repr(C)]
pub struct LaunchConfig {
    pub grid: [c_uint; 3],
    _block_and_shared_memory: [c_uint; 4],
    pub stream: Handle,
}

/// Declares functions of the driver, under their own names. Some come with a twin of the same type.
macro_rules! driver {
    ($($($name:ident)|+: $arguments:tt;)*) => { $($(driver!(@one $name $arguments);)+)* };
    (@one $name:ident($($argument:ident: $type:ty),*)) => {
        pub mod $name {
            use super::*;
            pub const NAME: &CStr = match CStr::from_bytes_with_nul(concat!(stringify!($name), "\0").as_bytes()) {
                Ok(name) => name,
                Err(_) => unreachable!(),
            };
            static FUNCTION: Lazy<unsafe extern "C" fn($($type),*) -> c_uint> = Lazy::new(NAME);

            pub fn find() -> Option<unsafe extern "C" fn($($type),*) -> c_uint> {
                FUNCTION.get_or(in_libcuda)
            }
        }

        #[allow(clippy::too_many_arguments, reason = "they are CUDA's")]
        pub unsafe fn $name($($argument: $type),*) -> c_uint {
            $name::find().map_or(NOT_INITIALIZED, |function| unsafe { function($($argument),*) })
        }
    };
}

driver! {
    cuGetProcAddress: (name: *const c_char, function: Pointers, version: c_int, flags: u64);
    cuGetProcAddress_v2: (name: *const c_char, function: Pointers, version: c_int, flags: u64, status: *mut c_void);
    cuCtxGetDevice: (device: *mut c_int);
    cuCtxGetId: (context: Handle, id: *mut u64);
    cuDeviceGetUuid: (uuid: *mut [u8; 16], device: c_int);

    cuMemAllocManaged: (address: *mut u64, bytes: usize, flags: c_uint);
    cuMemAllocFromPoolAsync | cuMemAllocFromPoolAsync_ptsz: (address: *mut u64, bytes: usize, pool: Handle, stream: Handle);
    cuMemFree_v2: (address: u64);
    cuMemFreeAsync | cuMemFreeAsync_ptsz: (address: u64, stream: Handle);
    cuDevicePrimaryCtxReset | cuDevicePrimaryCtxReset_v2: (device: c_int);
    cuDevicePrimaryCtxRelease | cuDevicePrimaryCtxRelease_v2: (device: c_int);
    cuCtxDestroy_v2: (context: Handle);
    cuPointerGetAttribute: (value: *mut u64, attribute: c_int, address: u64);

    cuLaunchKernel | cuLaunchKernel_ptsz: (
        function: Handle, x: c_uint, y: c_uint, z: c_uint, width: c_uint, height: c_uint, depth: c_uint, shared: c_uint,
        stream: Handle, params: Pointers, extra: Pointers
    );
    cuLaunchCooperativeKernel | cuLaunchCooperativeKernel_ptsz: (
        function: Handle, x: c_uint, y: c_uint, z: c_uint, width: c_uint, height: c_uint, depth: c_uint, shared: c_uint,
        stream: Handle, params: Pointers
    );
    cuLaunchKernelEx | cuLaunchKernelEx_ptsz: (config: *const LaunchConfig, function: Handle, params: Pointers, extra: Pointers);
    cuGraphLaunch | cuGraphLaunch_ptsz: (graph: Handle, stream: Handle);
    cuStreamIsCapturing: (stream: Handle, status: *mut c_int);
    cuThreadExchangeStreamCaptureMode: (mode: *mut c_int);
    cuEventCreate: (event: *mut Handle, flags: c_uint);
    cuEventRecord: (event: Handle, stream: Handle);
    cuEventQuery: (event: Handle);
    cuEventElapsedTime: (milliseconds: *mut f32, start: Handle, end: Handle);
}

/// The card of this thread's context.
pub fn current_card() -> Option<Uuid> {
    let (mut device, mut uuid) = (0, [0; 16]);
    // SAFETY: both are live buffers of the right size.
    unsafe { cuCtxGetDevice(&mut device) == SUCCESS && cuDeviceGetUuid(&mut uuid, device) == SUCCESS }
        .then(|| Uuid(u128::from_be_bytes(uuid)))
}
