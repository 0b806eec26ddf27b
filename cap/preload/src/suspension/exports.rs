//! Putting the stubs into libcuda's own table of symbols. Every later lookup then finds them, whether `dlsym` or the
//! loader makes it.

use core::{
    ffi::{CStr, c_void},
    mem::offset_of,
    ptr,
    sync::atomic::{
        AtomicPtr,
        Ordering::{Acquire, Release},
    },
};

use vramshare_cap::sleep::Obstacle;

use super::{forbid, gate, is_on, watcher};
use crate::{
    loader::{self, Dynamic},
    system::{Errno, File},
};

/// The loader's handle of libcuda, once its table has the stubs.
static LIBRARY: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());

fn is_cudas(name: &CStr) -> bool {
    matches!(name.to_bytes(), [b'c', b'u', b'A'..=b'Z', ..])
}

pub fn is_installed() -> bool {
    !LIBRARY.load(Acquire).is_null()
}

/// Call it before this name is looked up. Threads that race here all write the same.
pub fn install(name: &CStr) {
    if !is_cudas(name) || is_installed() || !is_on() {
        return;
    }
    let _errno = Errno::keep();
    let Some(library) = loader::libcuda() else { return };
    // SAFETY: the handle stays open.
    if unsafe { replace_all(Dynamic::of_handle(library)) }.is_none() {
        forbid(Obstacle::Unwatched);
    }
    watcher::prepare();
    LIBRARY.store(library, Release);
}

unsafe fn replace_all(library: Dynamic) -> Option<()> {
    // The table is read-only, and changing that could race with other threads.
    let memory = File::open(c"/proc/self/mem", libc::O_WRONLY)?;
    for (name, symbol) in unsafe { library.functions() }?.filter(|(name, _)| is_cudas(name)) {
        let stub = gate::stub(name, unsafe { library.address(symbol) });
        let offset = stub.addr().wrapping_sub(library.base);
        memory.write(&offset.to_ne_bytes(), symbol.addr() + offset_of!(libc::Elf64_Sym, st_value));
        (unsafe { library.address(symbol) } == stub).then_some(())?;
    }
    Some(())
}

/// For an object that the loader had bound to libcuda before the stubs were there.
pub fn stub_for_import(name: &CStr) -> Option<*mut c_void> {
    let library = Some(LIBRARY.load(Acquire)).filter(|it| !it.is_null() && is_cudas(name))?;
    // SAFETY: the handle stays open.
    unsafe { Dynamic::of_handle(library).function(name) }
}
