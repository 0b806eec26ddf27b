//! One call of `ioctl`, and passing it on.

use core::ffi::{c_int, c_ulong, c_void};

use crate::{loader::Lazy, params::Params};

#[derive(Clone, Copy)]
pub struct Call {
    pub descriptor: c_int,
    pub request: c_ulong,
    pub argument: *mut c_void,
}

/// A request in which the driver says how it went. `ioctl` returns 0 even where that tells of an error.
pub trait Answer {
    fn status(&self) -> u32;
}

/// Implements [`Answer`] for structs that have the field `status`.
macro_rules! answers {
    ($($type:ty),*) => {$(
        impl $crate::call::Answer for $type {
            fn status(&self) -> u32 {
                self.status
            }
        }
    )*};
}

pub(crate) use answers;

impl Call {
    pub fn forward(self) -> c_int {
        static IOCTL: Lazy<unsafe extern "C" fn(c_int, c_ulong, ...) -> c_int> = Lazy::new(c"ioctl");
        let Self { descriptor, request, argument } = self;
        // SAFETY: these are the caller's own arguments, or a struct of ours that fits the request.
        unsafe {
            match IOCTL.next() {
                Some(ioctl) => ioctl(descriptor, request, argument),
                None => libc::syscall(libc::SYS_ioctl, descriptor, request, argument) as c_int,
            }
        }
    }

    /// Calls the driver. The answer is there if the request succeeded.
    pub fn ask<T: Answer>(self, params: Params<T>) -> (c_int, Option<T>) {
        let result = self.forward();
        (result, (result == 0).then(|| params.read()).filter(|answer| answer.status() == 0))
    }

    /// Calls the driver, and then `note` if the request succeeded.
    pub fn then<T: Answer>(self, params: Params<T>, note: impl FnOnce(T) -> Option<()>) -> Option<c_int> {
        let (result, answer) = self.ask(params);
        answer.and_then(note);
        Some(result)
    }
}
