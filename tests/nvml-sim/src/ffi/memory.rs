//! The part of CUDA's driver interface that takes memory. An address is the kernel driver's first handle, and a pool keeps
//! nothing back.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::slice;

use super::cuda::{INVALID_VALUE, with_context};
use super::*;

/// By address, what has been copied to the card.
static CONTENTS: Mutex<BTreeMap<u64, Vec<u32>>> = Mutex::new(BTreeMap::new());
/// By handle, for virtual memory: whether the handle is still held, and where it is mapped.
static VIRTUAL: Mutex<BTreeMap<u64, (bool, Option<u64>)>> = Mutex::new(BTreeMap::new());
static NEXT_ADDRESS: AtomicUsize = AtomicUsize::new(1 << 40);

/// What the probe's kernel does.
pub(super) fn triple_and_add(address: u64) {
    checkpoint::crash_unless_on_card();
    for (index, number) in (0..).zip(lock(&CONTENTS).entry(address).or_default()) {
        *number = 3 * *number + index;
    }
}

fn allocate(function: &str, address: Out<u64>, bytes: usize, note: impl FnOnce(u64)) -> c_uint {
    with_context(function, |context| {
        let handle = context.take(bytes as u64)?;
        note(handle);
        put(address, handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(address: Out<u64>, bytes: usize) -> c_uint {
    allocate("cuMemAlloc", address, bytes, drop)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocAsync(address: Out<u64>, bytes: usize, _stream: usize) -> c_uint {
    allocate("cuMemAllocAsync", address, bytes, drop)
}

fn free(address: u64) -> c_uint {
    with_context("cuMemFree", |context| context.free(address))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: u64) -> c_uint {
    free(address)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeAsync(address: u64, _stream: usize) -> c_uint {
    free(address)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetDefaultMemPool(pool: Out<usize>, _device: c_int) -> c_uint {
    status(|| put(pool, 1))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemPoolTrimTo(_pool: usize, _bytes: usize) -> c_uint {
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuMemCreate(handle: Out<u64>, bytes: usize, _properties: usize, _flags: u64) -> c_uint {
    allocate("cuMemCreate", handle, bytes, |handle| _ = lock(&VIRTUAL).insert(handle, (true, None)))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAddressReserve(address: Out<usize>, bytes: usize, _: usize, _: u64, _: u64) -> c_uint {
    status(|| put(address, NEXT_ADDRESS.fetch_add(bytes, Ordering::SeqCst)))
}

/// Changes what refers to virtual memory, and frees what nothing refers to any more.
fn refer(change: impl Fn(u64, &mut (bool, Option<u64>))) -> c_uint {
    let mut all = lock(&VIRTUAL);
    all.iter_mut().for_each(|(handle, references)| change(*handle, references));
    all.extract_if(.., |_, it| *it == (false, None)).map(|(handle, _)| free(handle)).max().unwrap_or(SUCCESS)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemMap(address: u64, _bytes: usize, _offset: usize, handle: u64, _flags: u64) -> c_uint {
    refer(|own, (_, place)| *place = (own == handle).then_some(address).or(*place))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemSetAccess(_address: u64, _bytes: usize, _access: usize, _count: usize) -> c_uint {
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuMemUnmap(address: u64, _bytes: usize) -> c_uint {
    refer(|_, (_, place)| _ = place.take_if(|own| *own == address))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemRelease(handle: u64) -> c_uint {
    refer(|own, (is_held, _)| *is_held &= own != handle)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoD_v2(address: u64, source: *const u32, bytes: usize) -> c_uint {
    checkpoint::crash_unless_on_card();
    // SAFETY: the caller's buffer has that size.
    lock(&CONTENTS).insert(address, unsafe { slice::from_raw_parts(source, bytes / 4) }.into());
    SUCCESS
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoH_v2(target: *mut u32, address: u64, bytes: usize) -> c_uint {
    checkpoint::crash_unless_on_card();
    let contents = lock(&CONTENTS);
    let Some(numbers) = contents.get(&address).and_then(|all| all.get(..bytes / 4)) else {
        return INVALID_VALUE;
    };
    // SAFETY: the caller's buffer has that size.
    unsafe { slice::from_raw_parts_mut(target, numbers.len()) }.copy_from_slice(numbers);
    SUCCESS
}
