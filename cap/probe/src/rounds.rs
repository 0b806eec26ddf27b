//! A kernel that does a fixed amount of work, so that its progress shows how much of the card's time it has had.

use std::ffi::CStr;

use anyhow::{Result, ensure};

use crate::{Argument, Cuda, Launch};

/// Each round needs the result of the one before.
const SOURCE: &CStr = c".version 6.0
.target sm_52
.address_size 64
.visible .entry rounds(.param .u64 count) {
    .reg .pred %more;
    .reg .u64 %left, %value;
    ld.param.u64 %left, [count];
    mov.u64 %value, %left;
again:
    setp.ne.u64 %more, %left, 0;
    @%more mad.lo.u64 %value, %value, %value, %left;
    @%more sub.u64 %left, %left, 1;
    @%more bra again;
    setp.eq.u64 %more, %value, 0x7fedcba987654321;
    @%more trap;
    ret;
}";

#[derive(Clone, Copy)]
pub enum Call {
    /// cuLaunchKernel
    Plain,
    /// cuLaunchKernel_ptsz
    PerThread,
    /// cuLaunchKernelEx
    Extended,
    /// cuLaunchCooperativeKernel
    Cooperative,
}

type LaunchEx = unsafe extern "C" fn(&Config, u64, *const *const u64, u64) -> u32;

#[repr(C)]
struct Config {
    sizes: [u32; 7],
    stream: u64,
    attributes: [u64; 2],
}

/// With a stream of its own.
pub struct Kernel<'a> {
    cuda: &'a Cuda,
    function: u64,
    stream: u64,
    calls: ([Launch; 3], LaunchEx),
}

// SAFETY, for all that follow: the calls are as cuda.h declares them, with the handles that the driver gave.

impl<'a> Kernel<'a> {
    pub fn load(cuda: &'a Cuda) -> Result<Self> {
        let (function, stream) = (cuda.load(SOURCE, c"rounds")?, cuda.new_stream()?);
        unsafe {
            let [plain, per_thread, cooperative] =
                ["cuLaunchKernel", "cuLaunchKernel_ptsz", "cuLaunchCooperativeKernel"]
                    .map(|name| cuda.function(name));
            let calls = ([plain?, per_thread?, cooperative?], cuda.function("cuLaunchKernelEx")?);
            Ok(Self { cuda, function, stream, calls })
        }
    }

    pub fn launch(&self, call: Call, rounds: u64) -> Result<()> {
        let Self { function, stream, calls: ([plain, per_thread, cooperative], extended), .. } = *self;
        let params = [&raw const rounds];
        let simple =
            |call: Launch| unsafe { call(function, 1, 1, 1, 1, 1, 1, 0, stream, params.as_ptr(), 0) };
        let result = match call {
            Call::Plain => simple(plain),
            Call::PerThread => simple(per_thread),
            Call::Cooperative => simple(cooperative),
            Call::Extended => {
                let config = Config { sizes: [1, 1, 1, 1, 1, 1, 0], stream, attributes: [0; 2] };
                unsafe { extended(&config, function, params.as_ptr(), 0) }
            }
        };
        ensure!(result == 0, "a launch failed with CUDA error {result}");
        Ok(())
    }

    /// A graph of the launches that `launch` makes.
    pub fn capture(&self, launch: impl FnOnce() -> Result<()>) -> Result<u64> {
        self.cuda.capture(self.stream, launch)
    }

    /// Until all that it has launched has run.
    pub fn wait(&self) -> Result<()> {
        unsafe { self.cuda.call("cuStreamSynchronize", &[self.stream]) }
    }

    pub fn launch_graph(&self, graph: u64) -> Result<()> {
        unsafe { self.cuda.call("cuGraphLaunch", &[graph, self.stream]) }
    }

    pub fn new_event(&self) -> Result<u64> {
        const BLOCKING: u64 = 1;
        let mut event = 0u64;
        unsafe { self.cuda.call("cuEventCreate", &[(&mut event).word(), BLOCKING]) }.map(|()| event)
    }

    pub fn record(&self, event: u64) -> Result<()> {
        unsafe { self.cuda.call("cuEventRecord", &[event, self.stream]) }
    }

    pub fn wait_for(&self, event: u64) -> Result<()> {
        unsafe { self.cuda.call("cuEventSynchronize", &[event]) }
    }

    /// The seconds of one round. The quickest of many short kernels has had the card to itself, and the difference between
    /// two lengths leaves out the launch.
    pub fn time_round(&self) -> Result<f64> {
        const ROUNDS: [u64; 2] = [50_000, 250_000];
        const TRIES: usize = 16;
        let mut quickest = [f32::MAX; 2];
        let events = (0..=2 * TRIES).map(|_| self.new_event()).collect::<Result<Vec<_>>>()?;
        for (at, event) in events.iter().enumerate() {
            self.launch(Call::Plain, ROUNDS[at % 2])?;
            self.record(*event)?;
        }
        self.wait_for(events[2 * TRIES])?;
        for (at, pair) in events.windows(2).enumerate() {
            let mut milliseconds = 0f32;
            unsafe { self.cuda.call("cuEventElapsedTime", &[(&mut milliseconds).word(), pair[0], pair[1]]) }?;
            quickest[(at + 1) % 2] = quickest[(at + 1) % 2].min(milliseconds);
        }
        ensure!(
            quickest[1] > quickest[0],
            "a longer kernel took no longer, so the card's time cannot be measured"
        );
        Ok(f64::from(quickest[1] - quickest[0]) / 1e3 / (ROUNDS[1] - ROUNDS[0]) as f64)
    }
}
