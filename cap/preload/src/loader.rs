//! Finding the functions that ours stand in for, in the loader's list of objects.
//!
//! `dlsym` cannot do it. It is one of those functions, it may allocate, and before glibc 2.34 it is in a library that an
//! image need not have. The list is read with no lock: the search ends at the C library, and so before any object that
//! could be unloaded.

use core::{
    ffi::{CStr, c_char, c_int, c_void},
    iter,
    marker::PhantomData,
    mem, ptr,
    sync::atomic::{AtomicPtr, Ordering::Relaxed},
};

use crate::suspension;

pub const DT_STRTAB: i64 = 5;
pub const DT_SYMTAB: i64 = 6;
const DT_GNU_HASH: i64 = 0x6fff_fef5;
const STT_FUNC: u8 = 2;

/// The starts of `struct r_debug` and `struct link_map`, as `<link.h>` has them.
#[repr(C)]
struct Debug {
    _version: c_int,
    first: Option<&'static Object>,
}

#[repr(C)]
struct Object {
    base: usize,
    path: *const c_char,
    dynamic: *const Tag,
    next: Option<&'static Object>,
}

impl Object {
    fn dynamic(&self) -> Dynamic {
        Dynamic { base: self.base, tags: self.dynamic }
    }
}

#[repr(C)]
pub struct Tag {
    kind: i64,
    value: usize,
}

unsafe extern "C" {
    static _r_debug: Debug;
    static _DYNAMIC: Tag;
}

/// This library, then the objects that were loaded after it.
fn objects() -> impl Iterator<Item = &'static Object> {
    // SAFETY: the loader fills it in before any code runs.
    let all = iter::successors(unsafe { _r_debug.first }, |object| object.next);
    all.skip_while(|object| !ptr::eq(object.dynamic, &raw const _DYNAMIC))
}

/// The path by which this library was loaded.
pub fn own_path() -> Option<&'static CStr> {
    // SAFETY: it is the loader's string, and this library is never unloaded.
    objects().next().map(|object| unsafe { CStr::from_ptr(object.path) })
}

/// An object's dynamic section. Its methods are safe for as long as the object is loaded.
#[derive(Clone, Copy)]
pub struct Dynamic {
    pub base: usize,
    pub tags: *const Tag,
}

impl Dynamic {
    pub unsafe fn values(self, kind: i64) -> impl Iterator<Item = usize> {
        let tags = (0..).map(move |at| unsafe { &*self.tags.add(at) });
        tags.take_while(|tag| tag.kind != 0).filter(move |tag| tag.kind == kind).map(|tag| tag.value)
    }

    pub unsafe fn table<T>(self, kind: i64) -> Option<*const T> {
        let address = unsafe { self.values(kind) }.next()?;
        // The loader makes these absolute only where it can write to them.
        Some(ptr::with_exposed_provenance(if address < self.base { address + self.base } else { address }))
    }

    /// A handle of `dlopen` is the object's place in the loader's list.
    pub unsafe fn of_handle(handle: *mut c_void) -> Self {
        unsafe { &*handle.cast::<Object>() }.dynamic()
    }

    pub unsafe fn address(self, symbol: *const libc::Elf64_Sym) -> *mut c_void {
        let offset = unsafe { (&raw const (*symbol).st_value).read_volatile() };
        ptr::with_exposed_provenance_mut(self.base.wrapping_add(offset as usize))
    }

    pub unsafe fn function(self, name: &CStr) -> Option<*mut c_void> {
        let hash =
            name.to_bytes().iter().fold(5381u32, |sum, byte| sum.wrapping_mul(33).wrapping_add(*byte as u32));
        unsafe {
            let table = self.hash_table()?;
            let mut chain = table.chain((hash as usize).checked_rem(table.bucket_count)?);
            chain.find(|(own, _)| *own == name).map(|(_, symbol)| self.address(symbol))
        }
    }

    /// All that it defines.
    pub unsafe fn functions(self) -> Option<impl Iterator<Item = Function>> {
        let table = unsafe { self.hash_table() }?;
        Some((0..table.bucket_count).flat_map(move |bucket| unsafe { table.chain(bucket) }))
    }

    unsafe fn hash_table(self) -> Option<HashTable> {
        unsafe {
            let (table, symbols, names) =
                (self.table::<u32>(DT_GNU_HASH)?, self.table(DT_SYMTAB)?, self.table(DT_STRTAB)?);
            let [bucket_count, first_hashed, filter_words] =
                table.cast::<[u32; 3]>().read().map(|n| n as usize);
            Some(HashTable {
                symbols,
                names,
                buckets: table.add(4 + 2 * filter_words),
                bucket_count,
                first_hashed,
            })
        }
    }
}

/// Its name, and its symbol.
type Function = (&'static CStr, *const libc::Elf64_Sym);

#[derive(Clone, Copy)]
struct HashTable {
    symbols: *const libc::Elf64_Sym,
    names: *const c_char,
    buckets: *const u32,
    bucket_count: usize,
    first_hashed: usize,
}

impl HashTable {
    unsafe fn chain(self, bucket: usize) -> impl Iterator<Item = Function> {
        let first =
            Some(unsafe { *self.buckets.add(bucket) } as usize).filter(|it| *it >= self.first_hashed.max(1));
        // The lowest bit ends a chain.
        let next = move |at: &usize| {
            (unsafe { *self.buckets.add(self.bucket_count + at - self.first_hashed) } & 1 == 0)
                .then_some(at + 1)
        };
        iter::successors(first, next).filter_map(move |at| unsafe {
            let symbol = self.symbols.add(at);
            let is_function = (*symbol).st_info & 0xf == STT_FUNC && (*symbol).st_shndx != 0;
            is_function.then(|| (CStr::from_ptr(self.names.add((*symbol).st_name as usize)), symbol))
        })
    }
}

/// A function of the type `F` that is looked up once it is needed.
pub struct Lazy<F> {
    pub name: &'static CStr,
    address: AtomicPtr<c_void>,
    function: PhantomData<F>,
}

impl<F: Copy> Lazy<F> {
    pub const fn new(name: &'static CStr) -> Self {
        Self { name, address: AtomicPtr::new(ptr::null_mut()), function: PhantomData }
    }

    /// The definition that the program would have got without this library.
    pub fn next(&self) -> Option<F> {
        // SAFETY: see the module's comment.
        let later = || objects().skip(1).map(Object::dynamic);
        self.get_or(|name| later().find_map(|object| unsafe { object.function(name) }))
    }

    pub fn get_or(&self, find: impl FnOnce(&CStr) -> Option<*mut c_void>) -> Option<F> {
        let mut address = self.address.load(Relaxed);
        if address.is_null() {
            address = find(self.name).filter(|found| !found.is_null())?;
            self.address.store(address, Relaxed);
        }
        // SAFETY: each `Lazy` is declared with its function's C type.
        Some(unsafe { mem::transmute_copy(&address) })
    }
}

pub type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

pub static DLSYM: Lazy<Dlsym> = Lazy::new(c"dlsym");
static DLOPEN: Lazy<unsafe extern "C" fn(*const c_char, c_int) -> *mut c_void> = Lazy::new(c"dlopen");

/// `None` until the program has loaded it. It then stays.
pub fn loaded(library: &CStr) -> Option<*mut c_void> {
    // SAFETY: it gets a C string.
    Some(unsafe { DLOPEN.next()?(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) })
        .filter(|it| !it.is_null())
}

/// One of libcuda's own functions, or its stub where it has one.
pub fn in_libcuda(name: &CStr) -> Option<*mut c_void> {
    suspension::install(name);
    // SAFETY: it gets a C string, and a handle that is open.
    Some(unsafe { DLSYM.next()?(loaded(c"libcuda.so.1")?, name.as_ptr()) })
}
