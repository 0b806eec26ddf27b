//! Our own requests to the driver.

use core::{
    ffi::{CStr, c_int},
    ptr,
};

use vramshare_cap::{Handle, Uuid};

use super::abi::{
    AllocWithRights, AttachedIds, CheckVersion, Control, Free, IdInfo, MAGIC, NewObject, UuidOfId, number,
};
use crate::{call::Call, system::Errno, version::Version};

const READ_AND_WRITE: u32 = 3 << 30;
const ONLY_QUERY: u32 = b'2' as u32;

const GET_ATTACHED_IDS: u32 = 0x201;
const GET_ID_INFO_V2: u32 = 0x205;
const GET_UUID_FROM_GPU_ID: u32 = 0x275;

fn request<T>(descriptor: c_int, number: u32, mut params: T) -> Option<T> {
    let _errno = Errno::keep();
    let request = READ_AND_WRITE | (size_of::<T>() as u32) << 16 | MAGIC << 8 | number;
    let call = Call { descriptor, request: request.into(), argument: (&raw mut params).cast() };
    (call.forward() == 0).then_some(params)
}

fn control<T>(descriptor: c_int, client: u32, command: u32, inner: T) -> Option<T> {
    control_of(descriptor, Handle { client, object: client }, command, inner, size_of::<T>() as u32)
}

/// `size` is at most that of `T`.
pub fn control_of<T>(
    descriptor: c_int,
    Handle { client, object }: Handle,
    command: u32,
    mut inner: T,
    size: u32,
) -> Option<T> {
    let outer =
        Control { client, object, command, flags: 0, params: (&raw mut inner).cast(), size, status: 0 };
    (request(descriptor, number::CONTROL, outer)?.status == 0).then_some(inner)
}

/// Makes an object whose struct, if it has one, is all zeros after its first word. Returns its handle.
pub fn alloc(
    descriptor: c_int,
    [client, parent, object, class]: [u32; 4],
    first: Option<u32>,
) -> Option<u32> {
    let mut inner = [0u32; 32];
    inner[0] = first.unwrap_or(0);
    let params = first.map_or(ptr::null_mut(), |_| (&raw mut inner).cast());
    let asked = AllocWithRights::new(NewObject { client, parent, object, class }, params);
    request(descriptor, number::ALLOC, asked)
        .filter(|answer| answer.status == 0)
        .map(|answer| answer.new.object)
}

fn text(bytes: &[u8]) -> Option<&str> {
    CStr::from_bytes_until_nul(bytes).ok()?.to_str().ok()
}

pub fn version(descriptor: c_int) -> Option<Version> {
    let asked = CheckVersion { command: ONLY_QUERY, reply: 0, text: [0; _] };
    let answer = request(descriptor, number::CHECK_VERSION, asked)?;
    let mut parts = text(&answer.text)?.split('.').map(|part| part.parse().ok());
    Some([parts.next()??, parts.next()??, parts.next().flatten().unwrap_or(0)])
}

/// The card that a device instance stands for.
pub fn card(descriptor: c_int, client: u32, instance: u32) -> Option<Uuid> {
    let is_it = |&id: &u32| {
        let info = control(descriptor, client, GET_ID_INFO_V2, IdInfo { id, ..Default::default() });
        info.is_some_and(|info| info.device_instance == instance)
    };
    let attached = control(descriptor, client, GET_ATTACHED_IDS, AttachedIds { ids: [0; _] })?;
    let id = attached.ids.into_iter().take_while(|id| *id != u32::MAX).find(is_it)?;
    let asked = UuidOfId { id, flags: 0, text: [0; _], length: 0 };
    Uuid::parse(text(&control(descriptor, client, GET_UUID_FROM_GPU_ID, asked)?.text)?)
}

pub fn free(descriptor: c_int, Handle { client, object }: Handle, parent: u32) {
    request(descriptor, number::FREE, Free { client, parent, object, status: 0 });
}
