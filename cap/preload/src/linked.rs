//! Giving our CUDA functions to programs and libraries that are linked to libcuda, and so look nothing up.
//!
//! Their tables of addresses are changed when the driver starts, and whenever the program has loaded more since and looks
//! a name up, as it must to use what it has loaded.

use core::{
    ffi::{CStr, c_char, c_int, c_void},
    mem, ptr, slice,
    sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed},
};

use crate::{
    cuda,
    loader::{DT_STRTAB, DT_SYMTAB, Dynamic},
    suspension,
    system::{self, Errno, File},
};

const DT_NEEDED: i64 = 1;
const DT_PLTRELSZ: i64 = 2;
const DT_RELA: i64 = 7;
const DT_RELASZ: i64 = 8;
const DT_JMPREL: i64 = 23;
const DT_RELACOUNT: i64 = 0x6fff_fff9;
/// The relocations that store a function's address: `GLOB_DAT` and `JUMP_SLOT`.
const ADDRESSES: [u32; 2] = if cfg!(target_arch = "x86_64") { [6, 7] } else { [1025, 1026] };

/// The process that has started the driver. A forked child cannot use it, and may find the loader's list locked for good.
static DRIVER_PID: AtomicI64 = AtomicI64::new(0);
/// How many objects the loader had ever loaded by the last look.
static LOADED: AtomicU64 = AtomicU64::new(0);

struct Look {
    is_first: bool,
    /// For [`LOADED`]. Zero where something is left for the next look.
    loaded: u64,
}

pub fn note_driver() {
    [c"cuInit", c"nvmlInit"].into_iter().for_each(suspension::install);
    DRIVER_PID.store(system::pid(), Relaxed);
    redirect();
}

pub fn redirect() {
    let pid = DRIVER_PID.load(Relaxed);
    if pid != 0 && pid == system::pid() {
        let _errno = Errno::keep();
        let mut look = Look { is_first: true, loaded: LOADED.load(Relaxed) };
        // SAFETY: the loader unloads nothing meanwhile, and `visit` gets what it expects.
        unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut look).cast()) };
        LOADED.store(look.loaded, Relaxed);
    }
}

unsafe extern "C" fn visit(object: *mut libc::dl_phdr_info, _: usize, look: *mut c_void) -> c_int {
    let (object, look) = unsafe { (&*object, &mut *look.cast::<Look>()) };
    if mem::take(&mut look.is_first) && mem::replace(&mut look.loaded, object.dlpi_adds) == object.dlpi_adds {
        return 1;
    }
    let headers = unsafe { slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into()) };
    if let Some(header) = headers.iter().find(|header| header.p_type == libc::PT_DYNAMIC) {
        let base = object.dlpi_addr as usize;
        let dynamic = Dynamic { base, tags: ptr::with_exposed_provenance(base + header.p_vaddr as usize) };
        if unsafe { redirect_in(dynamic) } == Some(false) {
            look.loaded = 0;
        }
    }
    0
}

/// False if another thread has yet to finish loading the object.
unsafe fn redirect_in(object: Dynamic) -> Option<bool> {
    unsafe {
        let (symbols, names) =
            (object.table::<libc::Elf64_Sym>(DT_SYMTAB)?, object.table::<c_char>(DT_STRTAB)?);
        let name = |offset: usize| CStr::from_ptr(names.add(offset));
        object
            .values(DT_NEEDED)
            .find(|needed| [c"libcuda.so.1", c"libnvidia-ml.so.1"].contains(&name(*needed)))?;
        let list = |table, size| {
            let length = object.values(size).next()? / size_of::<libc::Elf64_Rela>();
            Some(slice::from_raw_parts(object.table::<libc::Elf64_Rela>(table)?, length))
        };
        let nameless = object.values(DT_RELACOUNT).next().unwrap_or(0);
        let data = list(DT_RELA, DT_RELASZ).and_then(|all| all.get(nameless..));
        for relocation in list(DT_JMPREL, DT_PLTRELSZ).into_iter().chain(data).flatten() {
            let symbol = &*symbols.add((relocation.r_info >> 32) as usize);
            let is_imported = ADDRESSES.contains(&(relocation.r_info as u32)) && symbol.st_shndx == 0;
            let stand_in = |name| cuda::hook(name).or_else(|| suspension::stub_for_import(name));
            let Some(ours) = is_imported.then(|| stand_in(name(symbol.st_name as usize))).flatten() else {
                continue;
            };
            let place = object.base + relocation.r_offset as usize;
            match ptr::with_exposed_provenance::<usize>(place).read_volatile() {
                address if address == ours.addr() => {}
                // Until the loader has been here, it is an offset within the object.
                address if object.base != 0 && address >> 32 == 0 => return Some(false),
                // The table may be read-only, and changing that could race with the loader.
                _ => File::open(c"/proc/self/mem", libc::O_WRONLY)?.write(&ours.addr().to_ne_bytes(), place),
            }
        }
        Some(true)
    }
}
