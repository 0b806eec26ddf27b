//! MIG. A slice has one compute instance, and one handle stands for the slice and for both its instances.

use nvml_wrapper_sys::bindings::{
    nvmlComputeInstanceInfo_t, nvmlComputeInstanceProfileInfo_t, nvmlDeviceAttributes_t,
    nvmlGpuInstanceInfo_t, nvmlGpuInstanceProfileInfo_t,
};

use super::*;
use crate::Slice;

const MOST_SLICES: c_uint = 7;
/// The sevenths of each of NVML's first profiles. They also serve as the profiles' IDs.
const PROFILES: [c_uint; 5] = [1, 2, 3, 4, 7];

fn with_slice(
    function: &str,
    device: nvmlDevice_t,
    call: impl FnOnce(&Card, &Slice, nvmlDevice_t) -> Outcome,
) -> nvmlReturn_t {
    with_card(function, device, |driver, card| {
        let slice = card.slice.as_ref().ok_or(INVALID_ARGUMENT)?;
        let parent = driver.cards.iter().find(|card| card.uuid == slice.parent).ok_or(GPU_IS_LOST)?;
        call(card, slice, handle_of(parent))
    })
}

/// Fills in some fields of one of NVML's structs, and zeroes the others.
fn fill<T>(out: Out<T>, set: impl FnOnce(&mut T)) -> Outcome {
    // SAFETY: those structs have only numbers and pointers.
    let mut value = unsafe { mem::zeroed() };
    set(&mut value);
    put(out, value)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceIsMigDeviceHandle(device: nvmlDevice_t, is_slice: Out<c_uint>) -> nvmlReturn_t {
    with_card("nvmlDeviceIsMigDeviceHandle", device, |_, card| put(is_slice, card.slice.is_some().into()))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMaxMigDeviceCount(device: nvmlDevice_t, count: Out<c_uint>) -> nvmlReturn_t {
    with_card("nvmlDeviceGetMaxMigDeviceCount", device, |_, card| {
        put(count, if card.mig { MOST_SLICES } else { 0 })
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMigDeviceHandleByIndex(
    device: nvmlDevice_t,
    index: c_uint,
    slice: Out<nvmlDevice_t>,
) -> nvmlReturn_t {
    with_card("nvmlDeviceGetMigDeviceHandleByIndex", device, |driver, card| {
        put(slice, handle_of(driver.slices_of(&card.uuid).nth(index as usize).ok_or(NOT_FOUND)?))
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetDeviceHandleFromMigDeviceHandle(
    device: nvmlDevice_t,
    out: Out<nvmlDevice_t>,
) -> nvmlReturn_t {
    with_slice("nvmlDeviceGetDeviceHandleFromMigDeviceHandle", device, |_, _, parent| put(out, parent))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetGpuInstanceId(device: nvmlDevice_t, id: Out<c_uint>) -> nvmlReturn_t {
    with_slice("nvmlDeviceGetGpuInstanceId", device, |card, _, _| put(id, card.minor))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetComputeInstanceId(device: nvmlDevice_t, id: Out<c_uint>) -> nvmlReturn_t {
    with_slice("nvmlDeviceGetComputeInstanceId", device, |_, _, _| put(id, 0))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetAttributes_v2(
    device: nvmlDevice_t,
    out: Out<nvmlDeviceAttributes_t>,
) -> nvmlReturn_t {
    with_slice("nvmlDeviceGetAttributes", device, |card, slice, _| {
        fill(out, |it| {
            (it.gpuInstanceSliceCount, it.computeInstanceSliceCount) = (slice.sevenths, slice.sevenths);
            it.memorySizeMB = card.mib;
        })
    })
}

// NVIDIA's container toolkit needs the rest.

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetGpuInstanceById(
    device: nvmlDevice_t,
    id: c_uint,
    out: Out<nvmlDevice_t>,
) -> nvmlReturn_t {
    with_card("nvmlDeviceGetGpuInstanceById", device, |driver, card| {
        put(out, handle_of(driver.slices_of(&card.uuid).find(|slice| slice.minor == id).ok_or(NOT_FOUND)?))
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlGpuInstanceGetComputeInstanceById(
    device: nvmlDevice_t,
    id: c_uint,
    out: Out<nvmlDevice_t>,
) -> nvmlReturn_t {
    with_slice("nvmlGpuInstanceGetComputeInstanceById", device, |_, _, _| {
        put(out, (id == 0).then_some(device).ok_or(NOT_FOUND)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlGpuInstanceGetInfo(device: nvmlDevice_t, out: Out<nvmlGpuInstanceInfo_t>) -> nvmlReturn_t {
    with_slice("nvmlGpuInstanceGetInfo", device, |card, slice, parent| {
        fill(out, |it| (it.device, it.id, it.profileId) = (parent, card.minor, slice.sevenths))
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlComputeInstanceGetInfo_v2(
    device: nvmlDevice_t,
    out: Out<nvmlComputeInstanceInfo_t>,
) -> nvmlReturn_t {
    with_slice("nvmlComputeInstanceGetInfo", device, |_, slice, parent| {
        fill(out, |it| (it.device, it.gpuInstance, it.profileId) = (parent, device.cast(), slice.sevenths))
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetGpuInstanceProfileInfo(
    device: nvmlDevice_t,
    profile: c_uint,
    out: Out<nvmlGpuInstanceProfileInfo_t>,
) -> nvmlReturn_t {
    with_card("nvmlDeviceGetGpuInstanceProfileInfo", device, |_, _| {
        let sevenths = *PROFILES.get(profile as usize).ok_or(NOT_SUPPORTED)?;
        fill(out, |it| (it.id, it.sliceCount) = (sevenths, sevenths))
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlGpuInstanceGetComputeInstanceProfileInfo(
    device: nvmlDevice_t,
    profile: c_uint,
    _engines: c_uint,
    out: Out<nvmlComputeInstanceProfileInfo_t>,
) -> nvmlReturn_t {
    with_slice("nvmlGpuInstanceGetComputeInstanceProfileInfo", device, |_, _, _| {
        let sevenths = *PROFILES.get(profile as usize).ok_or(NOT_SUPPORTED)?;
        fill(out, |it| (it.id, it.sliceCount) = (sevenths, sevenths))
    })
}
