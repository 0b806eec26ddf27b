//! The thread that tells how idle the process is, suspends it, and wakes it. Nothing that it does waits for the agent, apart
//! from a loan.

use core::{
    ffi::{CStr, c_int, c_uint, c_void},
    ptr,
    sync::atomic::{AtomicI64, Ordering::Relaxed},
};

use vramshare_cap::{
    Grant, Lender, Sleep, Uuid,
    grant::Order,
    sleep::{Field, Obstacle, Phase, Row},
};

use super::{OBSTACLE, exports, forbid, gate, gate::Closed, host, is_on};
use crate::{
    bell::Bell,
    driver::{NOT_READY, OUT_OF_MEMORY, SUCCESS},
    loader::{Lazy, in_libcuda},
    process,
    resource_manager::Gauge,
    system::{self, BlockedSignals, Errno},
};

/// All times are in nanoseconds.
const SECOND: u64 = 1_000_000_000;
const TICK: u64 = SECOND / 10;
/// How long a process waits for the pod's others to agree.
const VOTING: u64 = 6 * SECOND;
/// How long running calls may take to end, and then running kernels. New calls are held meanwhile.
const DRAINING: u64 = 2 * SECOND;
const SECONDS_BETWEEN_LOOKS_AT_THE_HOST: u64 = 5;

/// Each takes a PID, and 64 bytes of arguments that may be zeros.
type Step = Lazy<unsafe extern "C" fn(c_int, *mut [u64; 8]) -> c_uint>;
static LOCK: Step = Lazy::new(c"cuCheckpointProcessLock");
static CHECKPOINT: Step = Lazy::new(c"cuCheckpointProcessCheckpoint");
static RESTORE: Step = Lazy::new(c"cuCheckpointProcessRestore");
static UNLOCK: Step = Lazy::new(c"cuCheckpointProcessUnlock");

type Start = extern "C" fn(*mut c_void) -> *mut c_void;
/// An old glibc has it in a library of its own, which libcuda has loaded.
static CREATE: Lazy<unsafe extern "C" fn(*mut libc::pthread_t, *const c_void, Start, *mut c_void) -> c_int> =
    Lazy::new(c"pthread_create");

unsafe extern "C" {
    fn __cxa_atexit(function: extern "C" fn(), argument: *mut c_void, library: *mut c_void) -> c_int;
}

/// The process that has tried to start the thread.
static PID: AtomicI64 = AtomicI64::new(0);

pub fn runs_here() -> bool {
    PID.load(Relaxed) == system::pid()
}

/// Looks up what [`note_memory`] needs. That runs under the driver's locks, where the loader's must not be taken.
pub fn prepare() {
    CREATE.get_or(in_libcuda);
}

/// Call it when the process has taken some of the card's memory.
pub fn note_memory() {
    if !is_on() || PID.swap(system::pid(), Relaxed) == system::pid() {
        return;
    }
    let (_errno, _signals) = (Errno::keep(), BlockedSignals::of_the_program());
    let create = CREATE.get_or(|_| None).filter(|_| exports::is_installed());
    // SAFETY: these are as the C library declares them, and this library is never unloaded.
    let has_started = create.is_some_and(|create| unsafe {
        __cxa_atexit(gate::enter_for_good, ptr::null_mut(), ptr::null_mut()) == 0
            && create(&mut 0, ptr::null(), run, ptr::null_mut()) == 0
    });
    if !has_started {
        Watcher::new().inspect(|it| it.row.set(Field::Obstacle, Obstacle::Unwatched as u64));
    }
}

extern "C" fn run(_: *mut c_void) -> *mut c_void {
    Watcher::new().inspect(Watcher::watch);
    ptr::null_mut()
}

fn take(step: &Step) -> bool {
    result_of(step, 0) == Some(SUCCESS)
}

fn result_of(step: &Step, argument: u64) -> Option<c_uint> {
    let find = |name: &CStr| in_libcuda(name).map(gate::without_stub);
    let mut arguments = [argument, 0, 0, 0, 0, 0, 0, 0];
    // SAFETY: it is as cuda.h declares it.
    step.get_or(find).map(|step| unsafe { step(system::pid() as c_int, &mut arguments) })
}

struct Watcher {
    card: Uuid,
    grant: Grant<'static>,
    sleep: Sleep<'static>,
    row: Row<'static>,
}

impl Watcher {
    fn new() -> Option<Self> {
        process::with(|process| {
            let (grant, sleep, row) = process.account.sleeping_place()?;
            Some(Self { card: process.account.only_card()?, grant, sleep, row })
        })?
    }

    fn watch(&self) {
        let (mut calls, mut since) = (None, 0);
        loop {
            let latest = gate::calls();
            if latest.is_none() || latest != calls {
                (calls, since) = (latest, system::now());
            }
            let idle = (system::now() - since) / SECOND;
            if idle != self.row.get(Field::IdleSeconds) && idle % SECONDS_BETWEEN_LOOKS_AT_THE_HOST == 1 {
                self.look_at_the_host();
            }
            self.show_obstacle();
            self.row.set(Field::IdleSeconds, idle);
            if let Some(order) = self.grant.order().filter(|order| self.sleep.decision(*order).is_none()) {
                self.obey(order, calls.filter(|_| idle >= order.idle_seconds.into()));
                self.row.set(Field::IdleSeconds, 0);
                self.row.enter(Phase::Awake);
                Bell::new().ring();
                calls = None;
            }
            system::sleep(TICK);
        }
    }

    fn show_obstacle(&self) {
        self.row.set(Field::Obstacle, OBSTACLE.load(Relaxed));
    }

    fn look_at_the_host(&self) {
        self.row.set(Field::HostRoom, host::room().saturating_add(1));
    }

    /// Returns once the process is awake again, or has not gone to sleep. `calls` is their count, if it is idle enough.
    fn obey(&self, order: Order, calls: Option<u64>) {
        let close =
            || if order.idle_seconds == 0 { Closed::once_empty(DRAINING) } else { Closed::since(calls?) };
        let prepared = self.prepare_to_sleep().and_then(|gauge| Some((gauge, close()?)));
        let Some((gauge, gate)) = prepared.filter(|_| self.lock()) else {
            self.show_obstacle();
            self.sleep.decide(order, false);
            return;
        };
        self.row.enter(Phase::Leaving);
        if !self.vote(order, &gate) {
            take(&UNLOCK);
            return;
        }
        process::with(|process| process.account.keep_charge());
        let result = result_of(&CHECKPOINT, 0);
        if !matches!(result, Some(SUCCESS | OUT_OF_MEMORY)) {
            forbid(Obstacle::DriverRefused);
            self.show_obstacle();
        }
        if result == Some(SUCCESS) || !take(&UNLOCK) {
            let absent = process::with(|process| process.account.fall_asleep()).unwrap_or(0);
            Bell::new().ring();
            gate.wait_for_a_call();
            self.wake(absent, &gauge);
        }
        process::with(|process| process.account.release_charge());
    }

    /// Returns what it will need to wake, if nothing keeps the pod from being suspended.
    fn prepare_to_sleep(&self) -> Option<Gauge> {
        let descriptor = process::with(|process| process.objects.any_descriptor())??;
        let gauge = Gauge::beside(descriptor).filter(|gauge| gauge.free_bytes(self.card).is_some());
        if gauge.is_none() {
            forbid(Obstacle::CardUnreadable);
        }
        self.show_obstacle();
        self.look_at_the_host();
        let pod = process::with(|process| process.account.summary(&mut process.locks))?;
        gauge.filter(|_| pod.obstacle.is_none())
    }

    /// It times out where kernels still run.
    fn lock(&self) -> bool {
        let result = result_of(&LOCK, DRAINING / 1_000_000);
        if !matches!(result, Some(SUCCESS | NOT_READY)) {
            forbid(Obstacle::DriverRefused);
        }
        result == Some(SUCCESS)
    }

    fn vote(&self, order: Order, gate: &Closed) -> bool {
        self.row.set(Field::Vote, order.serial.into());
        let (began, is_at_work) = (system::now(), || order.idle_seconds > 0 && gate.is_called());
        while self.sleep.decision(order).is_none() && !is_at_work() && system::now() - began < VOTING {
            if process::with(|process| process.account.all_agree(order)) == Some(true) {
                return self.sleep.decide(order, true);
            }
            system::sleep(TICK / 10);
        }
        self.sleep.decide(order, false)
    }

    /// A restore that finds too little memory loses the process, so both the grant and the card must have it first.
    fn wake(&self, absent: u64, gauge: &Gauge) {
        let began = system::now();
        self.row.enter(Phase::Called);
        Bell::new().ring();
        let is_true = |ask: fn(&mut process::Process) -> bool| process::with(ask) == Some(true);
        while !(is_true(|process| process.account.may_wake(&mut process.locks))
            && gauge.free_bytes(self.card).is_none_or(|free| free >= absent)
            && is_true(|process| process.account.begin_restore(&mut process.locks)))
        {
            system::sleep(((system::now() - began) / 64).clamp(TICK / 500, TICK / 5));
        }
        if !take(&RESTORE) || !take(&UNLOCK) {
            system::abort("vramshare: the driver could not restore this suspended process\n");
        }
        self.sleep.note_wake((system::now() - began) / 1_000_000);
    }
}
