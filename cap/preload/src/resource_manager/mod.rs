//! The requests on `/dev/nvidiactl`. A request's number and size say which of the [structs](abi) it has.

mod abi;
mod allocate;
mod ask;
mod control;
mod free_memory;

use core::ffi::{c_int, c_ulong, c_void};

use vramshare_cap::Handle;

pub use self::free_memory::Gauge;
use self::{
    abi::{
        Alloc, AllocMemory, AllocSize, AllocSizeRange, AllocTiledPitchHeight, AllocWithRights, Control,
        DeviceParams, Duplicate, Free, HEAP_SIZE, Heap, MAGIC, MemoryParams, NewObject, Transfer, number,
    },
    allocate::{CARD_MEMORY, WithParams},
};
use crate::{
    call::{Answer, Call},
    descriptors::{self, Role},
    linked,
    params::Params,
    process,
    version::{self, Version},
};

const CLIENT_CLASSES: [u32; 3] = [0x00, 0x01, 0x41];
const DEVICE: u32 = 0x80;
const SUBDEVICE: u32 = 0x2080;

const HEAP_ALLOC_SIZE: u32 = 2;
const HEAP_FREE: u32 = 3;
const HEAP_INFO: u32 = 5;
const HEAP_ALLOC_TILED_PITCH_HEIGHT: u32 = 6;
const HEAP_ALLOC_SIZE_RANGE: u32 = 14;

/// Older drivers have the status elsewhere.
const OLDEST: Version = [535, 0, 0];

/// The requests that bear on memory.
enum Request {
    Alloc(Params<Alloc>),
    AllocWithRights(Params<AllocWithRights>),
    AllocMemory(Params<AllocMemory>),
    Heap(Params<Heap>),
    Free(Params<Free>),
    Duplicate(Params<Duplicate>),
    Control(Params<Control>),
}

impl Request {
    /// Until the driver's version is known, only a request that may make a client.
    ///
    /// # Safety
    /// `address` is null, or has the `size` bytes of the request's struct.
    unsafe fn of(number: u32, size: u32, address: *mut c_void) -> Option<Self> {
        macro_rules! params {
            () => {
                // SAFETY: each arm has checked the size, and all these structs are plain data.
                unsafe { Params::new(address.cast()) }?
            };
        }
        let size = size as usize;
        Some(match number {
            number::ALLOC if size == size_of::<Alloc>() => Self::Alloc(params!()),
            number::ALLOC if size == size_of::<AllocWithRights>() => Self::AllocWithRights(params!()),
            _ if version::get().is_none() => return None,
            number::ALLOC_MEMORY if size == size_of::<AllocMemory>() => Self::AllocMemory(params!()),
            number::HEAP if size == HEAP_SIZE => Self::Heap(params!()),
            number::FREE if size == size_of::<Free>() => Self::Free(params!()),
            number::DUP_OBJECT if size == size_of::<Duplicate>() => Self::Duplicate(params!()),
            number::CONTROL if size == size_of::<Control>() => Self::Control(params!()),
            number::TRANSFER if size == size_of::<Transfer>() => {
                let outer: Params<Transfer> = params!();
                let inner = Some(outer.read()).filter(|inner| inner.number != number::TRANSFER)?;
                // SAFETY: it names the request that it wraps.
                return unsafe { Self::of(inner.number, inner.size, inner.params) };
            }
            _ => return None,
        })
    }
}

pub fn is_request(request: c_ulong) -> bool {
    request as u32 >> 8 & 0xff == MAGIC
}

/// `None` if it has not called the driver, and has no need to.
///
/// # Safety
/// The call's argument is the struct that its request names, and so are those that the struct points to.
pub unsafe fn intercept(call: Call) -> Option<c_int> {
    let (number, size) = (call.request as u32 & 0xff, call.request as u32 >> 16 & 0x3fff);
    // SAFETY: all this is the caller's promise.
    unsafe {
        match Request::of(number, size, call.argument)? {
            Request::Alloc(params) => alloc(call, params),
            Request::AllocWithRights(params) => alloc(call, params),
            Request::AllocMemory(params) if params.read().new.class == CARD_MEMORY => {
                allocate::charge(call, params, || params.read().limit.saturating_add(1))
            }
            Request::AllocMemory(_) => None,
            Request::Heap(params) => heap(call, params),
            Request::Free(params) => {
                let Free { client, object, .. } = params.read();
                free(call, params, Handle { client, object })
            }
            Request::Duplicate(params) => call.then(params, duplicate),
            Request::Control(params) => call.then(params, |answer| control::follow(answer)),
        }
    }
}

/// # Safety
/// The request points to the struct of its class.
unsafe fn alloc<T: WithParams>(call: Call, params: Params<T>) -> Option<c_int> {
    let memory = version::get().map(|_| params.read()).filter(|asked| asked.object().class == CARD_MEMORY);
    if let Some(asked) = memory {
        // SAFETY: it is the struct of that class.
        let memory = unsafe { Params::<MemoryParams>::new(asked.params().cast()) }?;
        return allocate::charge(call, params, || memory.read().size);
    }
    call.then(params, |answer| {
        let NewObject { client, parent, object, class } = answer.object();
        let handle = Handle { client, object };
        match class {
            _ if CLIENT_CLASSES.contains(&class) => add_client(call.descriptor, object),
            _ if version::get().is_none() => None,
            DEVICE => {
                // SAFETY: it is the struct of that class.
                let device = unsafe { Params::<DeviceParams>::new(answer.params().cast()) };
                let card = ask::card(call.descriptor, client, device.map_or(0, |it| it.read().instance))?;
                process::with(|process| process.objects.add_device(handle, card))
            }
            SUBDEVICE => process::with(|process| process.objects.add(handle, parent, None)),
            _ => None,
        }
    })
}

fn add_client(descriptor: c_int, client: u32) -> Option<()> {
    linked::note_driver();
    let known = version::get().or_else(|| ask::version(descriptor)).filter(|found| *found >= OLDEST)?;
    process::with(|process| process.objects.add_client(descriptor, client))?;
    descriptors::set_role(descriptor, Role::ResourceManager);
    version::set(known);
    Some(())
}

/// # Safety
/// The struct has [`HEAP_SIZE`] bytes.
unsafe fn heap(call: Call, params: Params<Heap>) -> Option<c_int> {
    let Heap { client, function, object, .. } = params.read();
    // SAFETY: the function says which member of the union follows, and each is within that size.
    unsafe {
        match function {
            HEAP_ALLOC_SIZE => allocate::from_heap(call, params, params.after::<AllocSize>(1)),
            HEAP_ALLOC_TILED_PITCH_HEIGHT => {
                allocate::from_heap(call, params, params.after::<AllocTiledPitchHeight>(1))
            }
            HEAP_ALLOC_SIZE_RANGE => allocate::from_heap(call, params, params.after::<AllocSizeRange>(1)),
            HEAP_FREE => free(call, params, Handle { client, object }),
            HEAP_INFO => call.then(params, |_| control::show_heap(params)),
            _ => None,
        }
    }
}

fn duplicate(answer: Duplicate) -> Option<()> {
    let source = Handle { client: answer.source_client, object: answer.source_object };
    let copy = Handle { client: answer.client, object: answer.object };
    process::with(|process| process.objects.duplicate(source, copy, answer.parent))
}

fn free<T: Answer>(call: Call, params: Params<T>, handle: Handle) -> Option<c_int> {
    let freed = process::with(|process| process.objects.free(handle))?;
    let (result, answer) = call.ask(params);
    process::with(move |process| match answer {
        Some(_) => process.objects.forget(handle, freed),
        None => process.objects.restore(freed),
    });
    Some(result)
}
