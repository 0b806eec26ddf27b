//! CUDA's functions that put kernels on the card. Each has a twin for which no stream means the thread's own.

use core::{ffi::c_uint, ptr};

use vramshare_turns::Kernel;

use crate::driver::{self, Handle, LaunchConfig, Pointers};
use crate::turns::launch;

const LEGACY_STREAM: Handle = ptr::without_provenance_mut(1);
const THREADS_STREAM: Handle = ptr::without_provenance_mut(2);

fn kernel(function: Handle, grid: [c_uint; 3]) -> Kernel {
    Kernel::new(function.addr() as u64, grid.into_iter().map(u64::from).fold(1, u64::wrapping_mul))
}

// SAFETY, for all that follow: the driver gets the caller's own arguments.
macro_rules! launches {
    ($default:ident: $plain:ident, $cooperative:ident, $extended:ident, $graph:ident) => {
        launches!(@grid $default: $plain(params, extra));
        launches!(@grid $default: $cooperative(params));

        pub unsafe extern "C" fn $extended(config: *const LaunchConfig, function: Handle, params: Pointers, extra: Pointers) -> c_uint {
            let send = || unsafe { driver::$extended(config, function, params, extra) };
            match unsafe { config.as_ref() } {
                Some(config) => launch(kernel(function, config.grid), [config.stream, $default], send),
                None => send(),
            }
        }

        pub unsafe extern "C" fn $graph(graph: Handle, stream: Handle) -> c_uint {
            launch(kernel(graph, [0; 3]), [stream, $default], || unsafe { driver::$graph(graph, stream) })
        }
    };
    (@grid $default:ident: $name:ident($($rest:ident),*)) => {
        pub unsafe extern "C" fn $name(
            function: Handle, x: c_uint, y: c_uint, z: c_uint, width: c_uint, height: c_uint, depth: c_uint, shared: c_uint,
            stream: Handle, $($rest: Pointers),*
        ) -> c_uint {
            let send = || unsafe { driver::$name(function, x, y, z, width, height, depth, shared, stream, $($rest),*) };
            launch(kernel(function, [x, y, z]), [stream, $default], send)
        }
    };
}

launches!(LEGACY_STREAM: cuLaunchKernel, cuLaunchCooperativeKernel, cuLaunchKernelEx, cuGraphLaunch);
launches!(THREADS_STREAM: cuLaunchKernel_ptsz, cuLaunchCooperativeKernel_ptsz, cuLaunchKernelEx_ptsz, cuGraphLaunch_ptsz);
