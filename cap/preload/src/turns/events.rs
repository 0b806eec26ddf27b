//! CUDA's events, as a pacer's timers. They end with their context.

use core::{ffi::c_int, ptr};

use vramshare_turns::{MARKS, Nanos, Timers};

use crate::driver::{self, Handle, NOT_READY, SUCCESS};

const RELAXED: c_int = 2;

#[derive(Default)]
pub struct Events {
    /// Null until they are needed.
    pairs: [[Handle; 2]; MARKS],
    is_timed: [bool; MARKS],
}

// SAFETY, for all that follow: the driver gets live buffers, and events that it made for this thread's context.

impl Events {
    pub fn pair(&mut self, mark: usize) -> [Handle; 2] {
        for event in self.pairs[mark].iter_mut().filter(|event| event.is_null()) {
            if unsafe { driver::cuEventCreate(event, 0) } != SUCCESS {
                *event = ptr::null_mut();
            }
        }
        self.pairs[mark]
    }

    pub fn note(&mut self, mark: usize, is_timed: bool) {
        self.is_timed[mark] = is_timed;
    }
}

fn elapsed(start: Handle, end: Handle) -> Option<i64> {
    let mut milliseconds = 0.0;
    (unsafe { driver::cuEventElapsedTime(&mut milliseconds, start, end) } == SUCCESS)
        .then_some((milliseconds * 1e6) as i64)
}

impl Timers for Events {
    fn is_running(&self, mark: usize) -> bool {
        self.is_timed[mark] && unsafe { driver::cuEventQuery(self.pairs[mark][1]) } == NOT_READY
    }

    fn length(&self, mark: usize) -> Option<Nanos> {
        let [start, end] = self.is_timed[mark].then_some(self.pairs[mark])?;
        elapsed(start, end)?.try_into().ok()
    }

    fn between(&self, from: usize, to: usize) -> Option<i64> {
        elapsed(self.pairs[from][1], self.pairs[to][1])
    }
}

/// Whether a launch on the stream would only be added to a graph, or would fail.
pub fn is_captured(stream: Handle) -> bool {
    let mut status = 0;
    let result = unsafe { driver::cuStreamIsCapturing(stream, &mut status) };
    result != SUCCESS || status != 0
}

/// Until it is dropped, this thread can ask about events without spoiling a capture of another stream.
pub struct RelaxedCapture(c_int);

impl RelaxedCapture {
    pub fn begin() -> Option<Self> {
        let mut mode = RELAXED;
        (unsafe { driver::cuThreadExchangeStreamCaptureMode(&mut mode) } == SUCCESS).then(|| Self(mode))
    }
}

impl Drop for RelaxedCapture {
    fn drop(&mut self) {
        unsafe { driver::cuThreadExchangeStreamCaptureMode(&mut self.0) };
    }
}
