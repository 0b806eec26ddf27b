//! CUDA's calls that move a process's memory to the host and back. They work only on the calling process, and copy nothing.
//!
//! As on a real card, a restore that finds too little memory loses the process, and a call in between blocks or crashes.

use std::ffi::c_int;
use std::sync::Condvar;

use super::cuda::{self, INVALID_VALUE, OUT_OF_MEMORY};
use super::*;

const OPERATING_SYSTEM: c_uint = 304;
const ILLEGAL_STATE: c_uint = 401;
const NOT_READY: c_uint = 600;
const NOT_SUPPORTED: c_uint = 801;
/// An H100 with driver 580 moved 9,040 MiB out in 4.3 s, and in again in 1.9 s.
const OUT_MIB_A_SECOND: f64 = 2100.0;
const IN_MIB_A_SECOND: f64 = 4750.0;

#[derive(Clone, Copy, PartialEq)]
enum State {
    Running,
    Locked,
    Checkpointed,
    Failed,
}

static STATE: Mutex<State> = Mutex::new(State::Running);
static CHANGED: Condvar = Condvar::new();

/// For the calls that take a lock of the driver's, as all of NVML's do.
pub(super) fn wait_until_running() {
    drop(CHANGED.wait_while(lock(&STATE), |state| *state != State::Running));
}

/// For those that touch the card with none.
pub(super) fn crash_unless_on_card() {
    if matches!(*lock(&STATE), State::Checkpointed | State::Failed) {
        std::process::abort();
    }
}

fn set(state: State) {
    *lock(&STATE) = state;
    CHANGED.notify_all();
}

fn step(function: &str, pid: c_int, from: State, work: impl FnOnce() -> Outcome) -> c_uint {
    let state = *lock(&STATE);
    status(|| match enter(function, None)?.release() {
        ..570 => Err(NOT_SUPPORTED),
        _ if pid.cast_unsigned() != std::process::id() => Err(INVALID_VALUE),
        _ if state == State::Failed => Err(OPERATING_SYSTEM),
        _ if state != from => Err(ILLEGAL_STATE),
        _ => work(),
    })
}

fn copy(mib_a_second: f64) {
    thread::sleep(Duration::from_secs_f64((cuda::bytes_held() >> 20) as f64 / mib_a_second));
}

#[unsafe(no_mangle)]
extern "C" fn cuCheckpointProcessLock(pid: c_int, milliseconds: Option<&c_uint>) -> c_uint {
    step("cuCheckpointProcessLock", pid, State::Running, || {
        let (began, most) = (std::time::Instant::now(), milliseconds.filter(|it| **it != 0));
        while launches::has_work() {
            if most.is_some_and(|most| began.elapsed().as_millis() > (*most).into()) {
                return Err(NOT_READY);
            }
            thread::sleep(POLL);
        }
        set(State::Locked);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCheckpointProcessCheckpoint(pid: c_int, _arguments: usize) -> c_uint {
    step("cuCheckpointProcessCheckpoint", pid, State::Locked, || {
        cuda::use_scratch()?;
        set(State::Checkpointed);
        copy(OUT_MIB_A_SECOND);
        cuda::leave_cards();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCheckpointProcessRestore(pid: c_int, _arguments: usize) -> c_uint {
    step("cuCheckpointProcessRestore", pid, State::Checkpointed, || {
        if cuda::return_to_cards().and_then(|()| cuda::use_scratch()).is_err() {
            set(State::Failed);
            return Err(OUT_OF_MEMORY);
        }
        copy(IN_MIB_A_SECOND);
        set(State::Locked);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCheckpointProcessUnlock(pid: c_int, _arguments: usize) -> c_uint {
    step("cuCheckpointProcessUnlock", pid, State::Locked, || {
        set(State::Running);
        Ok(())
    })
}
