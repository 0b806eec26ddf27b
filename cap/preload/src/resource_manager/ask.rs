//! Our own requests to the driver. Their structs are written as 32-bit words.

use core::ffi::{CStr, c_int, c_ulong};

use vramshare_cap::{Handle, Uuid};

use super::{CONTROL, FREE, MAGIC, Version};
use crate::{Call, system::Errno};

const CHECK_VERSION: u32 = 0xd2;
const ONLY_QUERY: u32 = b'2' as u32;

const GET_ATTACHED_IDS: u32 = 0x201;
const GET_ID_INFO_V2: u32 = 0x205;
const GET_UUID_FROM_GPU_ID: u32 = 0x275;

fn request<const N: usize>(descriptor: c_int, number: u32, start: &[u32]) -> Option<[u32; N]> {
    let (_errno, mut params) = (Errno::keep(), padded::<N>(start));
    let request = 3 << 30 | (4 * N as c_ulong) << 16 | MAGIC << 8 | c_ulong::from(number);
    (Call { descriptor, request, argument: params.as_mut_ptr().cast() }.forward() == 0).then_some(params)
}

fn control<const N: usize>(descriptor: c_int, client: u32, command: u32, start: &[u32]) -> Option<[u32; N]> {
    let mut params = padded::<N>(start);
    let address = params.as_mut_ptr().expose_provenance() as u64;
    let outer = [client, client, command, 0, address as u32, (address >> 32) as u32, 4 * N as u32];
    let [.., status] = request::<8>(descriptor, CONTROL, &outer)?;
    (status == 0).then_some(params)
}

fn padded<const N: usize>(start: &[u32]) -> [u32; N] {
    core::array::from_fn(|at| start.get(at).copied().unwrap_or(0))
}

fn with_text<T>(words: &[u32], read: impl FnOnce(&str) -> Option<T>) -> Option<T> {
    let bytes: [u8; 64] = core::array::from_fn(|at| words[at / 4].to_ne_bytes()[at % 4]);
    read(CStr::from_bytes_until_nul(&bytes).ok()?.to_str().ok()?)
}

pub fn version(descriptor: c_int) -> Option<Version> {
    with_text(&request::<18>(descriptor, CHECK_VERSION, &[ONLY_QUERY])?[2..], |text| {
        let mut parts = text.split('.').map(|part| part.parse().ok());
        Some([parts.next()??, parts.next()??, parts.next().flatten().unwrap_or(0)])
    })
}

/// The card that a device instance stands for.
pub fn card(descriptor: c_int, client: u32, instance: u32) -> Option<Uuid> {
    let is_it = |id: &u32| {
        control::<8>(descriptor, client, GET_ID_INFO_V2, &[*id]).is_some_and(|it| it[2] == instance)
    };
    let ids = control::<32>(descriptor, client, GET_ATTACHED_IDS, &[])?;
    let id = ids.into_iter().take_while(|id| *id != u32::MAX).find(is_it)?;
    with_text(&control::<67>(descriptor, client, GET_UUID_FROM_GPU_ID, &[id])?[2..], Uuid::parse)
}

pub fn free(descriptor: c_int, handle: Handle, parent: u32) {
    request::<4>(descriptor, FREE, &[handle.client, parent, handle.object]);
}
