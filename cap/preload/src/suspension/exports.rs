//! Putting the stubs into the tables of symbols of libcuda and NVML, which the driver suspends together. Every later lookup
//! then finds them, whether `dlsym` or the loader makes it.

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

const NAMES: [&CStr; 2] = [c"libcuda.so.1", c"libnvidia-ml.so.1"];
/// The loader's handle of each, once its table has the stubs.
static LIBRARIES: [AtomicPtr<c_void>; 2] = [const { AtomicPtr::new(ptr::null_mut()) }; _];

/// The position of the library that a function is from.
fn home(name: &CStr) -> Option<usize> {
    match name.to_bytes() {
        [b'c', b'u', b'A'..=b'Z', ..] => Some(0),
        [b'n', b'v', b'm', b'l', b'A'..=b'Z', ..] => Some(1),
        _ => None,
    }
}

fn installed(at: usize) -> Option<Dynamic> {
    // SAFETY: the handle stays open.
    Some(LIBRARIES[at].load(Acquire)).filter(|it| !it.is_null()).map(|it| unsafe { Dynamic::of_handle(it) })
}

pub fn is_installed() -> bool {
    installed(0).is_some()
}

/// Whether this code is in one of the two. The dynamic section lies after the code.
pub fn is_the_drivers(address: usize) -> bool {
    (0..NAMES.len())
        .filter_map(installed)
        .any(|library| (library.base..library.tags.addr()).contains(&address))
}

/// Call it before this name is looked up. Threads that race here all write the same.
pub fn install(name: &CStr) {
    let Some(at) = home(name).filter(|at| installed(*at).is_none() && is_on()) else { return };
    let _errno = Errno::keep();
    let Some(library) = loader::loaded(NAMES[at]) else { return };
    // SAFETY: the handle stays open.
    if unsafe { replace_all(Dynamic::of_handle(library), at) }.is_none() {
        forbid(Obstacle::Unwatched);
    }
    watcher::prepare();
    LIBRARIES[at].store(library, Release);
}

unsafe fn replace_all(library: Dynamic, at: usize) -> Option<()> {
    // The table is read-only, and changing that could race with other threads.
    let memory = File::open(c"/proc/self/mem", libc::O_WRONLY)?;
    for (name, symbol) in unsafe { library.functions() }?.filter(|(name, _)| home(name) == Some(at)) {
        let stub = gate::stub(name, unsafe { library.address(symbol) });
        let offset = stub.addr().wrapping_sub(library.base);
        memory.write(&offset.to_ne_bytes(), symbol.addr() + offset_of!(libc::Elf64_Sym, st_value));
        (unsafe { library.address(symbol) } == stub).then_some(())?;
    }
    Some(())
}

/// For an object that the loader had bound to the driver before the stubs were there.
pub fn stub_for_import(name: &CStr) -> Option<*mut c_void> {
    // SAFETY: the library stays loaded.
    unsafe { installed(home(name)?)?.function(name) }
}
