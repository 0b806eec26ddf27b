//! The caller's struct, by byte offset.

use core::{ffi::c_void, ptr};

#[derive(Clone, Copy)]
pub struct Params(*mut c_void);

impl Params {
    /// # Safety
    /// Whoever uses it keeps to the offsets of the struct that is there.
    pub unsafe fn new(address: *mut c_void) -> Self {
        Self(address)
    }

    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    pub fn get<T: Copy>(self, offset: usize) -> T {
        // SAFETY: see `new`. It is used only for integers and arrays of them.
        unsafe { self.0.byte_add(offset).cast::<T>().read_unaligned() }
    }

    pub fn set<T: Copy>(self, offset: usize, value: T) {
        // SAFETY: see `new`. The driver writes to these fields too.
        unsafe { self.0.byte_add(offset).cast::<T>().write_unaligned(value) }
    }

    /// The part that starts there.
    pub fn at(self, offset: usize) -> Self {
        Self(self.0.wrapping_byte_add(offset))
    }

    /// The struct that a field points to.
    pub fn follow(self, offset: usize) -> Option<Self> {
        Some(Self(ptr::with_exposed_provenance_mut(self.get(offset)))).filter(|params| !params.is_null())
    }
}
