//! Holding a launch back until it is this process's turn. [`vramshare_turns`] decides; this has the files and the events.
//!
//! Whatever fails here, the launch goes ahead.

mod contexts;
mod events;
mod seat;

use core::{
    ffi::c_uint,
    ptr,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use vramshare_turns::{Kernel, Verdict, file};

use self::events::RelaxedCapture;
use crate::{
    driver::{self, Handle, SUCCESS},
    files, suspension, system,
};

/// Set once it is known that the container has no compute share.
static IS_OFF: AtomicBool = AtomicBool::new(false);

/// `streams` are the launch's, and the one that is meant if that is null.
pub fn launch(kernel: Kernel, streams: [Handle; 2], send: impl FnOnce() -> c_uint) -> c_uint {
    let stream = streams[usize::from(streams[0].is_null())];
    let Some((context, mark, [start, end])) = wait_for_turn(kernel, stream) else { return send() };
    // SAFETY: the events are of this thread's context, and the driver has accepted the stream.
    let record = |event| unsafe { driver::cuEventRecord(event, stream) } == SUCCESS;
    let (reopenings, has_start) = (suspension::reopenings(), record(start));
    let result = send();
    // A sleep between the two events is no work.
    let is_timed = has_start && result == SUCCESS && record(end) && suspension::reopenings() == reopenings;
    contexts::with(context, |context| context.note_timers(mark, is_timed));
    result
}

/// Returns the context, and the number and the events of a pair of timers, if the launch is to be timed.
fn wait_for_turn(kernel: Kernel, stream: Handle) -> Option<(u64, usize, [Handle; 2])> {
    let mut id = 0;
    // SAFETY: null stands for the current context. An id, unlike an address, is never used again.
    if IS_OFF.load(Relaxed)
        || contexts::is_left_alone()
        || unsafe { driver::cuCtxGetId(ptr::null_mut(), &mut id) } != SUCCESS
    {
        return None;
    }
    let passes = contexts::with(id, |context| context.pacer.pass(kernel, system::now()));
    if passes.is_none() {
        IS_OFF.store(files::is_missing(file::TERMS), Relaxed);
    }
    if passes? || events::is_captured(stream) {
        return None;
    }
    let _relaxed = RelaxedCapture::begin();
    loop {
        let (verdict, events) = contexts::with(id, |context| context.check(kernel))??;
        match verdict {
            Verdict::Launch => return None,
            Verdict::LaunchTimed(mark) => return Some((id, mark, events)),
            Verdict::Wait(time) => system::sleep(time),
        }
    }
}
