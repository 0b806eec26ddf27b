//! The stubs through which programs call the driver, and the gate behind them.
//!
//! A call counts itself and then looks at the gate. The watcher closes the gate, pauses, and then looks at the count. So no call is
//! inside the driver while the gate stays closed.

use core::{
    ffi::{CStr, c_void},
    ptr,
    sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering::SeqCst},
};

use vramshare_cap::sleep::Obstacle;

use super::{exports, forbid, watcher};
use crate::system;

/// The two libraries have about 1,500 functions, with all their versions.
const STUBS: usize = 4096;
const STUB_BYTES: usize = 16;
/// The starts of the names of the functions after which the driver cannot suspend a process.
const SHARING: [&[u8]; 13] = [
    b"cuIpc",
    b"cuMemExport",
    b"cuMemImport",
    b"cuMemPoolExport",
    b"cuMemPoolImport",
    b"cuMemGetHandleForAddressRange",
    b"cuMulticastCreate",
    b"cuMulticastAdd",
    b"cuImportExternal",
    b"cuGraphics",
    b"cuEGL",
    b"cuGL",
    b"cuVDPAU",
];
const MANAGED: &[u8] = b"cuLibraryGetManaged";
/// A target's highest byte has the obstacle that a call of it raises.
const OBSTACLE_SHIFT: u32 = 56;
const ADDRESS: usize = (1 << OBSTACLE_SHIFT) - 1;

/// The driver's function for each stub, in a table that is hashed by address.
static TARGETS: [AtomicUsize; STUBS] = [const { AtomicUsize::new(0) }; _];

/// One thread's calls. A locked addition would double the gate's cost, so each thread counts by itself.
#[repr(C, align(64))]
struct Counter {
    /// The pointer of the thread that has it for good, or 0.
    owner: AtomicUsize,
    /// The low 16 bits count the calls that are under way, and the others all that have begun.
    calls: AtomicU64,
}

/// By a hash of the thread's pointer. The last has no owner, and is for the threads whose own is taken.
static COUNTERS: [Counter; SHARED + 1] =
    [const { Counter { owner: AtomicUsize::new(0), calls: AtomicU64::new(0) } }; _];
const SHARED: usize = 256;
const ONE_CALL: u64 = 1 << 16 | 1;
/// In nanoseconds. By then each thread's count can be seen, and it has left the driver's private functions, which NVIDIA's
/// libraries call directly.
const SETTLING: u64 = 50_000_000;

/// How many of the calls under way wait at the gate.
static HELD: AtomicU64 = AtomicU64::new(0);

static REOPENINGS: AtomicU64 = AtomicU64::new(0);
static GATE: AtomicU32 = AtomicU32::new(OPEN);
const OPEN: u32 = 0;
const CLOSED: u32 = 1;
/// It is closed, and a call waits.
const CALLED: u32 = 2;

// The gate calls its target and does not jump to it, so that it sees the call end. It therefore copies 128 bytes of arguments
// from the stack, where CUDA's longest list takes 80.
#[cfg(target_arch = "x86_64")]
core::arch::global_asm!(
    ".pushsection .text.vramshare_stubs, \"ax\"",
    ".globl vramshare_stubs; .hidden vramshare_stubs; .balign {stub_bytes}",
    "vramshare_stubs:",
    ".cfi_startproc",
    ".set stub_number, 0",
    ".rept {stubs}",
    "mov r11, [rip + {targets} + 8 * stub_number]; jmp 2f; .balign {stub_bytes}",
    ".set stub_number, stub_number + 1",
    ".endr",
    "2: push rbp; .cfi_def_cfa_offset 16; .cfi_offset rbp, -16",
    "mov rbp, rsp; .cfi_def_cfa_register rbp",
    "push rbx; .cfi_offset rbx, -24",
    "sub rsp, 136",
    "mov r10, qword ptr fs:[0]",
    "imul eax, r10d, -1640531535; shr eax, 24; shl eax, 6",
    "lea rbx, [rip + {counters}]; add rbx, rax",
    "cmp [rbx], r10; je 4f",
    "xor eax, eax; cmp [rbx], rax; jne 5f",
    "lock cmpxchg [rbx], r10; je 4f",
    "5: lea rbx, [rip + {counters} + 64 * {shared}]",
    "lock add qword ptr [rbx + 8], {one_call}; jmp 6f",
    "4: add qword ptr [rbx + 8], {one_call}",
    "6:",
    "mov r10, r11; shr r10, {obstacle_shift}",
    "or r10d, dword ptr [rip + {gate}]",
    "jz 3f",
    ".irp n, 0, 1, 2, 3, 4, 5, 6, 7; movaps [rsp + 16 * \\n], xmm\\n; .endr",
    "push rdi; push rsi; push rdx; push rcx; push r8; push r9",
    "mov rdi, r11; mov rsi, [rbp + 8]; call {wait}; mov r11, rax",
    "pop r9; pop r8; pop rcx; pop rdx; pop rsi; pop rdi",
    ".irp n, 0, 1, 2, 3, 4, 5, 6, 7; movaps xmm\\n, [rsp + 16 * \\n]; .endr",
    "3:",
    ".irp n, 0, 1, 2, 3, 4, 5, 6, 7; movups xmm8, [rbp + 16 + 16 * \\n]; movaps [rsp + 16 * \\n], xmm8; .endr",
    "call r11",
    "cmp qword ptr [rbx], 0; jne 7f",
    "lock dec qword ptr [rbx + 8]; jmp 8f",
    "7: dec qword ptr [rbx + 8]",
    "8: mov rbx, [rbp - 8]",
    "leave; .cfi_def_cfa rsp, 8",
    "ret",
    ".cfi_endproc",
    ".popsection",
    stubs = const STUBS,
    stub_bytes = const STUB_BYTES,
    one_call = const ONE_CALL,
    obstacle_shift = const OBSTACLE_SHIFT,
    targets = sym TARGETS,
    counters = sym COUNTERS,
    shared = const SHARED,
    gate = sym GATE,
    wait = sym wait,
);

/// Only x86-64 has stubs.
fn first_stub() -> Option<usize> {
    #[cfg(target_arch = "x86_64")]
    {
        unsafe extern "C" {
            fn vramshare_stubs();
        }
        Some((vramshare_stubs as *const ()).expose_provenance())
    }
    #[cfg(not(target_arch = "x86_64"))]
    None
}

fn target_of(stub: *mut c_void) -> Option<usize> {
    TARGETS.get(stub.addr().checked_sub(first_stub()?)? / STUB_BYTES).map(|it| it.load(SeqCst) & ADDRESS)
}

pub fn without_stub(function: *mut c_void) -> *mut c_void {
    target_of(function).map_or(function, ptr::with_exposed_provenance_mut)
}

/// What a program is to get in place of one of the driver's functions.
pub fn stub(name: &CStr, function: *mut c_void) -> *mut c_void {
    if function.is_null() || !super::is_on() || target_of(function).is_some() {
        return function;
    }
    let obstacle = match name.to_bytes() {
        name if SHARING.iter().any(|start| name.starts_with(start)) => Obstacle::SharedMemory as usize,
        MANAGED => Obstacle::ManagedMemory as usize,
        _ => 0,
    };
    let target = function.expose_provenance() | obstacle << OBSTACLE_SHIFT;
    let is_its = |at: &usize| {
        TARGETS[*at].compare_exchange(0, target, SeqCst, SeqCst).err().is_none_or(|it| it == target)
    };
    let found = (0..STUBS).map(|step| (function.addr() / 16 + step) % STUBS).find(is_its);
    match found.zip(first_stub()) {
        Some((at, first)) => ptr::with_exposed_provenance_mut(first + at * STUB_BYTES),
        None => {
            forbid(Obstacle::Unwatched);
            function
        }
    }
}

/// Holds a call until the gate is open, and returns the address of its function. A forked child has no watcher to open it,
/// and the driver's libraries call each other while they checkpoint.
extern "C" fn wait(target: usize, caller: usize) -> usize {
    match target >> OBSTACLE_SHIFT {
        0 => {}
        it if it == Obstacle::ManagedMemory as usize => forbid(Obstacle::ManagedMemory),
        _ => forbid(Obstacle::SharedMemory),
    }
    while GATE.load(SeqCst) != OPEN && watcher::runs_here() && !exports::is_the_drivers(caller) {
        if GATE.compare_exchange(CLOSED, CALLED, SeqCst, SeqCst).is_ok() {
            system::wake_all(&GATE);
        }
        HELD.fetch_add(1, SeqCst);
        system::wait_while(&GATE, CALLED);
        HELD.fetch_sub(1, SeqCst);
    }
    target & ADDRESS
}

/// The driver cleans up as a process exits, and must be awake for that. So the exit is a call that never ends.
pub extern "C" fn enter_for_good() {
    COUNTERS[SHARED].calls.fetch_add(ONE_CALL, SeqCst);
    wait(0, 0);
}

/// A number that changes with each call. `None` while one is under way.
pub fn calls() -> Option<u64> {
    Some(count()).filter(|count| *count as u16 == 0)
}

fn count() -> u64 {
    COUNTERS.iter().map(|counter| counter.calls.load(SeqCst)).fold(0, u64::wrapping_add)
}

/// A number that changes whenever calls have been held.
pub fn reopenings() -> u64 {
    REOPENINGS.load(SeqCst)
}

/// It opens again when it is dropped.
pub struct Closed(());

impl Closed {
    /// `None` if a call has come since [`calls`] gave that number.
    pub fn since(count: u64) -> Option<Self> {
        GATE.store(CLOSED, SeqCst);
        system::sleep(SETTLING);
        Some(Self(())).filter(|_| calls() == Some(count))
    }

    /// For a process that is at work. `None` if its calls do not end within so many nanoseconds.
    pub fn once_empty(patience: u64) -> Option<Self> {
        GATE.store(CLOSED, SeqCst);
        let (closed, began) = (Self(()), system::now());
        while system::now() - began < patience {
            system::sleep(SETTLING);
            if HELD.load(SeqCst) == u64::from(count() as u16) {
                return Some(closed);
            }
        }
        None
    }

    pub fn is_called(&self) -> bool {
        GATE.load(SeqCst) == CALLED
    }

    pub fn wait_for_a_call(&self) {
        while !self.is_called() {
            system::wait_while(&GATE, CLOSED);
        }
    }
}

impl Drop for Closed {
    fn drop(&mut self) {
        REOPENINGS.fetch_add(1, SeqCst);
        GATE.store(OPEN, SeqCst);
        system::wake_all(&GATE);
    }
}
