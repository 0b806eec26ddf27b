//! The part of CUDA's driver interface that runs work. A kernel takes as many nanoseconds as its first argument says.
//! The one exception is the probe's, which takes no time and computes its answer.
//!
//! All of a process's streams feed its one queue. A process can capture one of them at a time, by the rules of the global mode.

use std::cell::Cell;
use std::collections::VecDeque;
use std::ffi::{c_int, c_void};

use driver_sim::queue::{self, Point};

use super::cuda::{INVALID_CONTEXT, INVALID_VALUE, current};
use super::{memory, *};

const INVALID_HANDLE: c_uint = 400;
const NOT_READY: c_uint = 600;
const CAPTURE_UNSUPPORTED: c_uint = 900;
const CAPTURE_INVALIDATED: c_uint = 901;
/// The handle of the probe's kernel.
const TRIPLE_AND_ADD: usize = 0x10;
const RELAXED: c_int = 2;
/// A launch blocks while this many of the process's have yet to end.
const MOST_QUEUED: usize = 1024;

type Event = Option<&'static queue::Event>;
type Params = *const *const u64;

#[repr(C)]
struct Config {
    _sizes: [c_uint; 7],
    stream: usize,
}

struct Capture {
    stream: usize,
    work: Work,
    is_spoilt: bool,
}

/// A launch, or a graph.
#[derive(Clone, Default)]
struct Work {
    nanoseconds: u64,
    /// The address that each run of the probe's kernel works on.
    computes: Vec<u64>,
}

static CAPTURE: Mutex<Option<Capture>> = Mutex::new(None);
/// Where each launch ends.
static QUEUED: Mutex<VecDeque<Point>> = Mutex::new(VecDeque::new());
static NEXT_HANDLE: AtomicUsize = AtomicUsize::new(0x100);

thread_local! {
    static CAPTURE_MODE: Cell<c_int> = const { Cell::new(0) };
}

fn new_handle(handle: Out<usize>) -> c_uint {
    status(|| put(handle, NEXT_HANDLE.fetch_add(0x10, Ordering::SeqCst)))
}

fn queue() -> Outcome<(&'static Queues, u32)> {
    Ok((QUEUES.as_ref().ok_or(INVALID_CONTEXT)?, current()?.1))
}

fn launch(stream: usize, work: Option<Work>) -> c_uint {
    status(|| {
        let ((queues, minor), Work { nanoseconds, computes }) = (queue()?, work.ok_or(INVALID_VALUE)?);
        if let Some(capture) = lock(&CAPTURE).as_mut().filter(|capture| capture.stream == stream) {
            capture.work.nanoseconds += nanoseconds;
            capture.work.computes.extend(computes);
            return Ok(());
        }
        computes.into_iter().for_each(memory::triple_and_add);
        let mut queued = lock(&QUEUED);
        if queued.len() == MOST_QUEUED {
            queues.wait_for(queued.pop_front().unwrap_or_default());
        }
        queued.push_back(queues.push(minor, nanoseconds));
        Ok(())
    })
}

pub(super) fn has_work() -> bool {
    let end = lock(&QUEUED).back().copied();
    QUEUES.as_ref().zip(end).is_some_and(|(queues, end)| queues.time_left(end) > 0)
}

/// Spoils the capture, and fails, if `forbids` says so of its stream.
fn check_capture(forbids: impl FnOnce(usize) -> bool) -> Outcome {
    let mut capture = lock(&CAPTURE);
    let Some(capture) = capture.as_mut().filter(|capture| forbids(capture.stream)) else { return Ok(()) };
    capture.is_spoilt = true;
    Err(CAPTURE_UNSUPPORTED)
}

/// `None` for an event that has not been recorded.
fn read(event: Event) -> Outcome<Option<(Point, Option<u64>)>> {
    check_capture(|_| CAPTURE_MODE.get() != RELAXED)?;
    Ok(QUEUES.as_ref().ok_or(INVALID_CONTEXT)?.read(event.ok_or(INVALID_HANDLE)?))
}

/// # Safety
/// It is null, or the kernel's arguments.
unsafe fn work(function: usize, params: Params) -> Option<Work> {
    let first = unsafe { *params.as_ref()?.as_ref()? };
    Some(match function {
        TRIPLE_AND_ADD => Work { nanoseconds: 0, computes: vec![first] },
        _ => Work { nanoseconds: first, computes: Vec::new() },
    })
}

// SAFETY, for all three: the caller passes the kernel's arguments.
macro_rules! launches {
    ($plain:ident, $cooperative:ident, $extended:ident, $graph:ident) => {
        launches!(@grid $plain);
        launches!(@grid $cooperative);

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $extended(config: Option<&Config>, function: usize, params: Params) -> c_uint {
            config.map_or(INVALID_VALUE, |config| launch(config.stream, unsafe { work(function, params) }))
        }

        #[unsafe(no_mangle)]
        extern "C" fn $graph(graph: Option<&Work>, stream: usize) -> c_uint {
            launch(stream, graph.cloned())
        }
    };
    (@grid $name:ident) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            function: usize, _: c_uint, _: c_uint, _: c_uint, _: c_uint, _: c_uint, _: c_uint, _: c_uint, stream: usize,
            params: Params,
        ) -> c_uint {
            launch(stream, unsafe { work(function, params) })
        }
    };
}

launches!(cuLaunchKernel, cuLaunchCooperativeKernel, cuLaunchKernelEx, cuGraphLaunch);
launches!(cuLaunchKernel_ptsz, cuLaunchCooperativeKernel_ptsz, cuLaunchKernelEx_ptsz, cuGraphLaunch_ptsz);

#[unsafe(no_mangle)]
extern "C" fn cuModuleLoadData(module: Out<usize>, _image: *const c_void) -> c_uint {
    new_handle(module)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetFunction(
    function: Out<usize>,
    _module: usize,
    name: *const c_char,
) -> c_uint {
    // SAFETY: the caller passes a C string.
    let is_the_probes = unsafe { CStr::from_ptr(name) } == c"triple_and_add";
    if is_the_probes { status(|| put(function, TRIPLE_AND_ADD)) } else { new_handle(function) }
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(stream: Out<usize>, _flags: c_uint) -> c_uint {
    new_handle(stream)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(_stream: usize) -> c_uint {
    checkpoint::crash_unless_on_card();
    let end = lock(&QUEUED).back().copied();
    QUEUES.as_ref().zip(end).inspect(|(queues, end)| queues.wait_for(*end));
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuEventCreate(event: Out<&'static queue::Event>, _flags: c_uint) -> c_uint {
    status(|| put(event, Box::leak(Box::default())))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecord(event: Event, stream: usize) -> c_uint {
    status(|| {
        // CUDA would add it to the graph, where it times nothing.
        check_capture(|captured| captured == stream)?;
        let (queues, minor) = queue()?;
        queues.record(minor, event.ok_or(INVALID_HANDLE)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventQuery(event: Event) -> c_uint {
    status(|| if let Some((_, None)) = read(event)? { Err(NOT_READY) } else { Ok(()) })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventSynchronize(event: Event) -> c_uint {
    status(|| {
        read(event)
            .map(|read| _ = QUEUES.as_ref().zip(read).inspect(|(queues, (point, _))| queues.wait_for(*point)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventElapsedTime(milliseconds: Out<f32>, start: Event, end: Event) -> c_uint {
    status(|| match [read(start)?, read(end)?] {
        [None, _] | [_, None] => Err(INVALID_HANDLE),
        [Some((_, Some(start))), Some((_, Some(end)))] => {
            put(milliseconds, (end as i64 - start as i64) as f32 / 1e6)
        }
        _ => Err(NOT_READY),
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(stream: usize, _mode: c_int) -> c_uint {
    *lock(&CAPTURE) = Some(Capture { stream, work: Work::default(), is_spoilt: false });
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(_stream: usize, graph: Out<&'static Work>) -> c_uint {
    let capture = lock(&CAPTURE).take().filter(|capture| !capture.is_spoilt);
    status(|| put(graph, Box::leak(capture.ok_or(CAPTURE_INVALIDATED)?.work.into())))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphInstantiateWithFlags(executable: Out<usize>, graph: usize, _flags: u64) -> c_uint {
    status(|| enter("cuGraphInstantiate", None).and_then(|_| put(executable, graph)))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamIsCapturing(stream: usize, is_active: Out<c_int>) -> c_uint {
    status(|| put(is_active, lock(&CAPTURE).as_ref().is_some_and(|capture| capture.stream == stream).into()))
}

#[unsafe(no_mangle)]
extern "C" fn cuThreadExchangeStreamCaptureMode(mode: Option<&mut c_int>) -> c_uint {
    mode.map_or(INVALID_VALUE, |mode| {
        *mode = CAPTURE_MODE.replace(*mode);
        SUCCESS
    })
}
