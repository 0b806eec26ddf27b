//! CUDA's driver interface, by name.

use std::{
    ffi::{CStr, OsStr},
    mem::ManuallyDrop,
};

use anyhow::{Context, Result, ensure};
use libloading::Library;

pub const OUT_OF_MEMORY: u32 = 2;

#[derive(Debug, thiserror::Error)]
#[error("{function} failed with CUDA error {result}")]
struct Failure {
    function: String,
    result: u32,
}

pub struct Cuda {
    /// Unloading the driver under its own threads can crash, so it stays.
    library: ManuallyDrop<Library>,
    context: u64,
}

/// Whether CUDA's answer was "out of memory".
pub fn is_out_of_memory(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(|it: &Failure| it.result == OUT_OF_MEMORY)
}

/// `cuLaunchKernel`: the function, the grid, the block, shared memory, the stream and the arguments.
pub type Launch =
    unsafe extern "C" fn(u64, u32, u32, u32, u32, u32, u32, u32, u64, *const *const u64, u64) -> u32;

/// An integer, or a pointer to something that CUDA reads or fills in.
pub trait Argument {
    fn word(self) -> u64;
}

impl Argument for u64 {
    fn word(self) -> u64 {
        self
    }
}

impl Argument for &CStr {
    fn word(self) -> u64 {
        self.as_ptr().expose_provenance() as u64
    }
}

impl<T> Argument for &mut T {
    fn word(self) -> u64 {
        std::ptr::from_mut(self).expose_provenance() as u64
    }
}

impl Cuda {
    /// Makes a context on the first card current.
    pub fn start(library: &OsStr) -> Result<Self> {
        // SAFETY: it is the driver's library, whose initialisers are sound.
        let library = unsafe { Library::new(library) }.context("cannot load libcuda.so.1")?;
        let (mut cuda, mut context) = (Self { library: ManuallyDrop::new(library), context: 0 }, 0u64);
        // SAFETY: these are as cuda.h declares them.
        unsafe {
            cuda.call("cuInit", &[0])?;
            cuda.call("cuDevicePrimaryCtxRetain", &[(&mut context).word(), 0])?;
        }
        cuda.context = context;
        cuda.enter().map(|()| cuda)
    }

    /// Makes that context current on this thread.
    pub fn enter(&self) -> Result<()> {
        // SAFETY: it is as cuda.h declares it.
        unsafe { self.call("cuCtxSetCurrent", &[self.context]) }
    }

    /// Whether the card has this `CUdevice_attribute`.
    pub fn supports(&self, attribute: u64) -> Result<bool> {
        let mut value = 0i32;
        // SAFETY: it is as cuda.h declares it.
        unsafe { self.call("cuDeviceGetAttribute", &[(&mut value).word(), attribute, 0]) }?;
        Ok(value != 0)
    }

    /// A stream that does not wait for the default one.
    pub fn new_stream(&self) -> Result<u64> {
        const NON_BLOCKING: u64 = 1;
        let mut stream = 0u64;
        // SAFETY: it is as cuda.h declares it.
        unsafe { self.call("cuStreamCreate", &[(&mut stream).word(), NON_BLOCKING]) }.map(|()| stream)
    }

    /// Has the driver compile a kernel from PTX.
    pub fn load(&self, source: &CStr, name: &CStr) -> Result<u64> {
        let [mut module, mut function] = [0u64; 2];
        // SAFETY: these are as cuda.h declares them.
        unsafe {
            self.call("cuModuleLoadData", &[(&mut module).word(), source.word()])?;
            self.call("cuModuleGetFunction", &[(&mut function).word(), module, name.word()])?;
        }
        Ok(function)
    }

    /// A graph of what `launch` puts into the stream.
    pub fn capture(&self, stream: u64, launch: impl FnOnce() -> Result<()>) -> Result<u64> {
        let [mut graph, mut executable] = [0u64; 2];
        // SAFETY: these are as cuda.h declares them.
        unsafe {
            self.call("cuStreamBeginCapture_v2", &[stream, 0])?;
            launch()?;
            self.call("cuStreamEndCapture", &[stream, (&mut graph).word()])?;
            self.call("cuGraphInstantiateWithFlags", &[(&mut executable).word(), graph, 0])?;
        }
        Ok(executable)
    }

    /// Returns the function's `CUresult`.
    ///
    /// # Safety
    /// It takes these arguments, at most six. On x86-64 and arm64 each is a register, and spare ones are ignored.
    pub unsafe fn result(&self, name: &str, arguments: &[u64]) -> Result<u32> {
        let [a, b, c, d, e, f] = std::array::from_fn(|at| arguments.get(at).copied().unwrap_or(0));
        unsafe {
            let function =
                self.function::<unsafe extern "C" fn(u64, u64, u64, u64, u64, u64) -> u32>(name)?;
            Ok(function(a, b, c, d, e, f))
        }
    }

    /// # Safety
    /// As for [`Self::result`].
    pub unsafe fn call(&self, name: &str, arguments: &[u64]) -> Result<()> {
        let result = unsafe { self.result(name, arguments) }?;
        ensure!(result == 0, Failure { function: name.into(), result });
        Ok(())
    }

    /// # Safety
    /// `F` is its type.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        Ok(*unsafe { self.library.get::<F>(name.as_bytes()) }
            .with_context(|| format!("libcuda.so.1 has no {name}"))?)
    }

    /// The address, or `None` when out of memory.
    pub fn allocate(&self, bytes: u64) -> Result<Option<u64>> {
        let mut address = 0u64;
        // SAFETY: it is as cuda.h declares it.
        let result = unsafe { self.result("cuMemAlloc_v2", &[(&mut address).word(), bytes]) }?;
        ensure!([0, OUT_OF_MEMORY].contains(&result), "cuMemAlloc_v2 failed with CUDA error {result}");
        Ok((result == 0).then_some(address))
    }

    pub fn free(&self, address: u64) -> Result<()> {
        // SAFETY: it is as cuda.h declares it.
        unsafe { self.call("cuMemFree_v2", &[address]) }
    }

    /// The free and total bytes of `cuMemGetInfo`, and the total of `cuDeviceTotalMem`.
    pub fn sizes(&self) -> Result<[u64; 3]> {
        let [mut free, mut total, mut device] = [0u64; 3];
        // SAFETY: these are as cuda.h declares them.
        unsafe {
            self.call("cuMemGetInfo_v2", &[(&mut free).word(), (&mut total).word()])?;
            self.call("cuDeviceTotalMem_v2", &[(&mut device).word(), 0])?;
        }
        Ok([free, total, device])
    }
}
