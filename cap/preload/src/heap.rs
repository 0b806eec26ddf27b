//! The library's own memory. With the program's malloc it could wait for a thread that a signal has stopped there.
//!
//! Each power of two has a list of free blocks. It is used only under [the process's lock](crate::process::with).

use core::{
    alloc::{GlobalAlloc, Layout},
    ptr,
    sync::atomic::{AtomicPtr, Ordering::Relaxed},
};

use crate::system;

const PAGE: usize = 4096;

/// A free block starts with the address of the next.
pub struct Heap([AtomicPtr<u8>; 64]);

#[global_allocator]
pub static HEAP: Heap = Heap([const { AtomicPtr::new(ptr::null_mut()) }; _]);

fn block_size(layout: Layout) -> usize {
    layout.size().max(layout.align()).max(size_of::<usize>()).next_power_of_two()
}

impl Heap {
    /// For a child whose parent was changing the lists as it forked.
    pub fn forget_free_blocks(&self) {
        self.0.iter().for_each(|list| list.store(ptr::null_mut(), Relaxed));
    }

    fn list(&self, layout: Layout) -> &AtomicPtr<u8> {
        &self.0[block_size(layout).ilog2() as usize]
    }
}

// SAFETY: blocks are cut from whole pages at multiples of their size, and the lock keeps other threads out.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let (list, size) = (self.list(layout), block_size(layout));
        if list.load(Relaxed).is_null() {
            let length = size.max(4 * PAGE);
            let Some(pages) = system::new_pages(length).filter(|_| layout.align() <= PAGE) else {
                return ptr::null_mut();
            };
            (0..length)
                .step_by(size)
                .for_each(|offset| unsafe { self.dealloc(pages.as_ptr().add(offset), layout) });
        }
        let block = list.load(Relaxed);
        list.store(unsafe { block.cast::<*mut u8>().read() }, Relaxed);
        block
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        unsafe { block.cast::<*mut u8>().write(self.list(layout).swap(block, Relaxed)) }
    }
}
