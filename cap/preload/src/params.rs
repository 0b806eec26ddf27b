//! A struct that lies in the caller's memory. The driver writes to it too, so it is copied in and out, and never borrowed.

use core::ptr::NonNull;

pub struct Params<T>(NonNull<T>);

impl<T> Clone for Params<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Params<T> {}

impl<T> Params<T> {
    /// `None` for a null pointer.
    ///
    /// # Safety
    /// A `T` is there whenever the result is used, and may be written. Any bytes are a valid `T`.
    pub unsafe fn new(address: *mut T) -> Option<Self> {
        NonNull::new(address).map(Self)
    }

    pub fn read(self) -> T {
        // SAFETY: see `new`.
        unsafe { self.0.read_unaligned() }
    }

    pub fn update(self, change: impl FnOnce(&mut T)) {
        let mut value = self.read();
        change(&mut value);
        // SAFETY: see `new`.
        unsafe { self.0.write_unaligned(value) }
    }

    /// What follows `count` of these.
    ///
    /// # Safety
    /// As for [`Self::new`], of a `U` there.
    pub unsafe fn after<U>(self, count: usize) -> Params<U> {
        // SAFETY: it is within the caller's struct.
        Params(unsafe { self.0.add(count) }.cast())
    }

    /// This one and its successors.
    ///
    /// # Safety
    /// An array of at least `count` starts here.
    pub unsafe fn array(self, count: usize) -> impl Iterator<Item = Self> + Clone {
        // SAFETY: each is within that array.
        (0..count).map(move |at| unsafe { self.after(at) })
    }
}

/// Fails the build unless a struct has the size and the offsets that the driver's header gives it.
macro_rules! assert_layout {
    ($type:ty, $size:expr $(, $field:ident @ $offset:expr)*) => {
        const _: () = {
            assert!(size_of::<$type>() == $size);
            $(assert!(core::mem::offset_of!($type, $field) == $offset);)*
        };
    };
}

pub(crate) use assert_layout;
