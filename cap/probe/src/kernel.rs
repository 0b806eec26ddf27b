//! A kernel whose answer can be checked.

use std::ffi::CStr;

use anyhow::{Context, Result, ensure};
use vramshare_probe::{Argument, Cuda, Launch};

/// Each thread makes its number three times as large, and adds its own index.
const SOURCE: &CStr = c".version 6.0
.target sm_52
.address_size 64
.visible .entry triple_and_add(.param .u64 numbers) {
    .reg .u32 %index, %number;
    .reg .u64 %place, %offset;
    mov.u32 %index, %tid.x;
    ld.param.u64 %place, [numbers];
    cvta.to.global.u64 %place, %place;
    mul.wide.u32 %offset, %index, 4;
    add.u64 %place, %place, %offset;
    ld.global.u32 %number, [%place];
    mad.lo.u32 %number, %number, 3, %index;
    st.global.u32 [%place], %number;
    ret;
}";
const THREADS: usize = 256;
const START: u32 = 7;

pub struct Kernel<'a> {
    cuda: &'a Cuda,
    function: u64,
    pub stream: u64,
    /// On the card.
    numbers: u64,
}

impl<'a> Kernel<'a> {
    pub fn load(cuda: &'a Cuda) -> Result<Self> {
        let (function, stream) = (cuda.load(SOURCE, c"triple_and_add")?, cuda.new_stream()?);
        let mut start = [START; THREADS];
        let bytes = size_of_val(&start) as u64;
        let numbers = cuda.allocate(bytes)?.context("an allocation within the cap was refused")?;
        // SAFETY: these are as cuda.h declares them, and both buffers have that size.
        unsafe {
            cuda.call("cuMemcpyHtoD_v2", &[numbers, (&mut start).word(), bytes])?;
            // The copy may return before the card has it, and our stream would not wait.
            cuda.call("cuStreamSynchronize", &[0])?;
        }
        Ok(Self { cuda, function, stream, numbers })
    }

    pub fn launch(&self) -> Result<()> {
        let (params, width) = ([&raw const self.numbers], THREADS as u32);
        // SAFETY: it is as cuda.h declares it, and the kernel takes that one address.
        let result = unsafe {
            let launch: Launch = self.cuda.function("cuLaunchKernel")?;
            launch(self.function, 1, 1, 1, width, 1, 1, 0, self.stream, params.as_ptr(), 0)
        };
        ensure!(result == 0, "cuLaunchKernel failed with CUDA error {result}");
        Ok(())
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: it is as cuda.h declares it.
        unsafe { self.cuda.call("cuStreamSynchronize", &[self.stream]) }
    }

    /// Checks that it has run this often.
    pub fn check(&self, runs: usize) -> Result<()> {
        let mut found = [0u32; THREADS];
        let bytes = size_of_val(&found) as u64;
        // SAFETY: it is as cuda.h declares it, and both buffers have that size.
        unsafe { self.cuda.call("cuMemcpyDtoH_v2", &[(&mut found).word(), self.numbers, bytes]) }?;
        let right = (0..THREADS as u32).map(|index| (0..runs).fold(START, |number, _| 3 * number + index));
        ensure!(right.eq(found), "the kernel's answer is wrong");
        Ok(())
    }
}
