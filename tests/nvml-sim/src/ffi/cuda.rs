//! The part of CUDA's driver interface that finds cards and makes contexts. A process has one current card, and a context is memory.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

use driver_sim::abi::status::NO_MEMORY;

use super::*;

pub(super) const INVALID_VALUE: c_uint = 1;
pub(super) const OUT_OF_MEMORY: c_uint = 2;
const NO_DEVICE: c_uint = 100;
pub(super) const INVALID_CONTEXT: c_uint = 201;
const UNKNOWN: c_uint = 999;
const CONTEXT_BYTES: u64 = 300 << 20;

pub(super) struct Context {
    card: Card,
    client: Client,
    /// By address: the kernel driver's handle, and the size.
    blocks: BTreeMap<u64, (u32, u64)>,
}

impl Context {
    fn open(card: &Card) -> Outcome<Self> {
        let client = Client::open(card).map_err(error)?;
        client.sizes().map_err(error)?;
        let mut context = Self { card: card.clone(), client, blocks: BTreeMap::new() };
        context.take(CONTEXT_BYTES).map(|_| context)
    }

    pub fn take(&mut self, bytes: u64) -> Outcome<u64> {
        let handle = self.client.take(bytes).map_err(error)?;
        self.blocks.insert(handle.into(), (handle, bytes));
        Ok(handle.into())
    }

    pub fn free(&mut self, address: u64) -> Outcome {
        self.client.free(self.blocks.remove(&address).ok_or(INVALID_VALUE)?.0).map_err(error)
    }
}

pub(super) fn bytes_held() -> u64 {
    lock(&CONTEXTS).values().flat_map(|context| context.blocks.values()).map(|(_, bytes)| bytes).sum()
}

/// NVIDIA's libcuda takes this much more for a moment, both ways.
pub(super) fn use_scratch() -> Outcome {
    lock(&CONTEXTS).values_mut().try_for_each(|context| context.take(4 << 20).and_then(|it| context.free(it)))
}

pub(super) fn leave_cards() {
    lock(&CONTEXTS).values().for_each(|context| _ = context.client.free(context.client.root));
}

/// With new descriptors and handles, and the old addresses.
pub(super) fn return_to_cards() -> Outcome {
    for Context { card, client, blocks } in lock(&CONTEXTS).values_mut() {
        *client = Client::open(card)?;
        blocks.values_mut().try_for_each(|(handle, bytes)| client.take(*bytes).map(|new| *handle = new))?;
    }
    Ok(())
}

/// By ordinal. A context's address is its ordinal, plus one.
static CONTEXTS: Mutex<BTreeMap<c_int, Context>> = Mutex::new(BTreeMap::new());
static CURRENT: AtomicUsize = AtomicUsize::new(0);
/// By ordinal, for the cards that have a context.
static MINORS: [OnceLock<u32>; 64] = [const { OnceLock::new() }; _];

/// The current context's ordinal and minor number. Unlike the others it reads no state, so launches are as cheap as real ones.
pub(super) fn current() -> Outcome<(usize, u32)> {
    let ordinal = CURRENT.load(Ordering::SeqCst).wrapping_sub(1);
    Ok((ordinal, *MINORS.get(ordinal).and_then(OnceLock::get).ok_or(INVALID_CONTEXT)?))
}

fn cards(function: &str) -> Outcome<Vec<Card>> {
    let mut cards = enter(function, None)?.cards;
    cards.retain(|card| !card.mig);
    if let Ok(wanted) = std::env::var("CUDA_VISIBLE_DEVICES") {
        let find = |name: &str| {
            name.parse().map_or(cards.iter().find(|card| card.uuid == name), |at: usize| cards.get(at))
        };
        // As in CUDA, the list ends at the first name that means no card.
        cards = wanted.split(',').map_while(find).cloned().collect();
    }
    if cards.is_empty() || !has_kernel() { Err(NO_DEVICE) } else { Ok(cards) }
}

fn with_device(function: &str, ordinal: c_int, call: impl FnOnce(&Card) -> Outcome) -> c_uint {
    status(|| call(cards(function)?.get(ordinal as usize).ok_or(INVALID_VALUE)?))
}

pub(super) fn with_context(function: &str, call: impl FnOnce(&mut Context) -> Outcome) -> c_uint {
    checkpoint::wait_until_running();
    let ordinal = CURRENT.load(Ordering::SeqCst) as c_int - 1;
    status(|| cards(function).and_then(|_| call(lock(&CONTEXTS).get_mut(&ordinal).ok_or(INVALID_CONTEXT)?)))
}

fn error(status: u32) -> c_uint {
    if status == NO_MEMORY { OUT_OF_MEMORY } else { UNKNOWN }
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(_flags: c_uint) -> c_uint {
    status(|| cards("cuInit").map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: Out<c_int>) -> c_uint {
    status(|| put(count, cards("cuDeviceGetCount")?.len() as c_int))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(device: Out<c_int>, ordinal: c_int) -> c_uint {
    with_device("cuDeviceGet", ordinal, |_| put(device, ordinal))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid(uuid: Out<[u8; 16]>, device: c_int) -> c_uint {
    with_device("cuDeviceGetUuid", device, |card| put(uuid, card.binary_uuid()))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceTotalMem_v2(total: Out<usize>, device: c_int) -> c_uint {
    with_device("cuDeviceTotalMem", device, |card| {
        put(total, Client::sizes_of(card).map_err(error)?[1] as usize)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(context: Out<*mut c_void>, device: c_int) -> c_uint {
    with_device("cuDevicePrimaryCtxRetain", device, |card| {
        let mut contexts = lock(&CONTEXTS);
        if let std::collections::btree_map::Entry::Vacant(place) = contexts.entry(device) {
            place.insert(Context::open(card)?);
            MINORS[device as usize].get_or_init(|| card.minor);
        }
        put(context, ptr::without_provenance_mut(device as usize + 1))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(context: *mut c_void) -> c_uint {
    CURRENT.store(context.addr(), Ordering::SeqCst);
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetDevice(device: Out<c_int>) -> c_uint {
    status(|| put(device, current()?.0 as c_int))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetId(_current: *mut c_void, id: Out<u64>) -> c_uint {
    // Every launch asks, so the driver's file is read only once.
    static FAULT: std::sync::LazyLock<Outcome> =
        std::sync::LazyLock::new(|| enter("cuCtxGetId", None).map(drop));
    status(|| FAULT.and_then(|()| put(id, current()?.0 as u64)))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) -> c_uint {
    with_context("cuMemGetInfo", |context| {
        let [_, heap, left] = context.client.sizes().map_err(error)?;
        put(free, left as usize).and(put(total, heap as usize))
    })
}

/// Every card has every feature.
#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(value: Out<c_int>, _attribute: c_int, device: c_int) -> c_uint {
    with_device("cuDeviceGetAttribute", device, |_| put(value, 1))
}
