//! System calls. They are made directly, since the C library's wrappers are cancellation points, may be
//! hooked by others, and have newer symbol versions than an old image has.

use core::{
    ffi::{CStr, c_int, c_long, c_short},
    mem,
    ptr::{self, NonNull},
    sync::atomic::AtomicU32,
};

/// Makes a system call, and leaves `errno` as it was.
macro_rules! syscall {
    ($name:ident $(, $argument:expr)*) => {{
        let _errno = Errno::keep();
        // SAFETY: each use passes what the call's manual page asks for.
        let result = unsafe { libc::syscall(libc::$name $(, $argument)*) };
        (result >= 0).then_some(result)
    }};
}

/// Puts `errno` back when it is dropped.
pub struct Errno(c_int);

impl Errno {
    pub fn keep() -> Self {
        // SAFETY: it is this thread's own.
        Self(unsafe { *libc::__errno_location() })
    }
}

impl Drop for Errno {
    fn drop(&mut self) {
        // SAFETY: as above.
        unsafe { *libc::__errno_location() = self.0 }
    }
}

pub fn pid() -> c_long {
    syscall!(SYS_getpid).unwrap_or(1)
}

/// It may also return early.
pub fn wait_while(word: &AtomicU32, value: u32) {
    syscall!(SYS_futex, word.as_ptr(), libc::FUTEX_WAIT | libc::FUTEX_PRIVATE_FLAG, value, 0usize);
}

pub fn wake_all(word: &AtomicU32) {
    syscall!(SYS_futex, word.as_ptr(), libc::FUTEX_WAKE | libc::FUTEX_PRIVATE_FLAG, c_int::MAX);
}

/// Unlike a yield, it also lets a thread of lower priority run.
pub fn pause() {
    sleep(1000);
}

/// For less than a second. A signal ends it early.
pub fn sleep(nanoseconds: u64) {
    syscall!(SYS_nanosleep, &libc::timespec { tv_sec: 0, tv_nsec: nanoseconds as c_long }, 0usize);
}

/// In nanoseconds. Only the C library can read the clock with no system call.
pub fn now() -> u64 {
    read_clock(libc::CLOCK_MONOTONIC)
}

/// The same clock as of the last tick, at a quarter of the cost.
pub fn coarse_now() -> u64 {
    read_clock(libc::CLOCK_MONOTONIC_COARSE)
}

fn read_clock(clock: libc::clockid_t) -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it is a live buffer.
    unsafe { libc::clock_gettime(clock, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// Holds this thread's signals back until it is dropped.
pub struct BlockedSignals(u64);

impl BlockedSignals {
    pub fn all() -> Self {
        Self::block(u64::MAX)
    }

    /// Not those that a thread raises by itself, nor the C library's two.
    pub fn of_the_program() -> Self {
        let own = [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGSYS, 32, 33];
        Self::block(own.into_iter().fold(u64::MAX, |mask, signal| mask & !(1 << (signal - 1))))
    }

    fn block(mask: u64) -> Self {
        let mut before = 0u64;
        syscall!(SYS_rt_sigprocmask, libc::SIG_BLOCK, &mask, &mut before, 8usize);
        Self(before)
    }
}

impl Drop for BlockedSignals {
    fn drop(&mut self) {
        syscall!(SYS_rt_sigprocmask, libc::SIG_SETMASK, &self.0, 0usize, 8usize);
    }
}

pub struct File(c_long);

impl File {
    pub fn open(path: &CStr, access: c_int) -> Option<Self> {
        syscall!(SYS_openat, libc::AT_FDCWD, path.as_ptr(), access | libc::O_CLOEXEC).map(Self)
    }

    pub fn descriptor(&self) -> c_int {
        self.0 as c_int
    }

    pub fn exists(path: &CStr) -> bool {
        syscall!(SYS_faccessat, libc::AT_FDCWD, path.as_ptr(), libc::F_OK).is_some()
    }

    pub fn size(&self) -> Option<usize> {
        syscall!(SYS_lseek, self.0, 0usize, libc::SEEK_END).map(|size| size as usize)
    }

    pub fn read<'a>(&self, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        let length = syscall!(SYS_pread64, self.0, buffer.as_mut_ptr(), buffer.len(), 0usize)?;
        buffer.get(..length as usize)
    }

    pub fn write(&self, bytes: &[u8], offset: usize) {
        syscall!(SYS_pwrite64, self.0, bytes.as_ptr(), bytes.len(), offset);
    }

    /// Writes to a pipe.
    pub fn send(&self, bytes: &[u8]) {
        syscall!(SYS_write, self.0, bytes.as_ptr(), bytes.len());
    }

    pub fn map(&self, length: usize, protection: c_int) -> Option<Mapping> {
        map(length, protection, libc::MAP_SHARED, self.0).map(|address| Mapping { address, length })
    }

    /// Sets the open file's lock on one byte, without waiting.
    pub fn lock(&self, byte: usize, kind: c_int) -> bool {
        // SAFETY: `flock` is plain data.
        let empty = unsafe { mem::zeroed() };
        let lock = libc::flock { l_type: kind as c_short, l_start: byte as i64, l_len: 1, ..empty };
        syscall!(SYS_fcntl, self.0, libc::F_OFD_SETLK, &lock).is_some()
    }
}

impl Drop for File {
    fn drop(&mut self) {
        syscall!(SYS_close, self.0);
    }
}

/// It keeps its file open, and so keeps the file's locks.
pub struct Mapping {
    pub address: NonNull<u8>,
    length: usize,
}

impl Mapping {
    /// For good.
    pub fn keep(self) -> NonNull<u8> {
        mem::ManuallyDrop::new(self).address
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        syscall!(SYS_munmap, self.address.as_ptr(), self.length);
    }
}

pub fn new_pages(length: usize) -> Option<NonNull<u8>> {
    map(length, libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1)
}

fn map(length: usize, protection: c_int, flags: c_int, descriptor: c_long) -> Option<NonNull<u8>> {
    let address = syscall!(
        SYS_mmap,
        0usize,
        length,
        c_long::from(protection),
        c_long::from(flags),
        descriptor,
        0usize
    )?;
    NonNull::new(ptr::with_exposed_provenance_mut(address as usize))
}

pub fn abort(message: &str) -> ! {
    syscall!(SYS_write, 2, message.as_ptr(), message.len());
    // SAFETY: it takes no arguments.
    unsafe { libc::abort() }
}

#[cfg(panic = "abort")]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    abort("vramshare: its library has run out of host memory, or has a bug\n")
}
